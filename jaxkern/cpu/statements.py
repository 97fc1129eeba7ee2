"""Prints statements of the loop IR as C++: what kernels of rows and of items have in common.

The text holds no name of the user's and nothing about the instruction set, so equal maths gives
equal text.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence

from jaxkern.cpu.expressions import LIBRARY, constant, expression, lane_type, literal, vector_type
from jaxkern.ir import loops
from jaxkern.ir.loops import Buffer, Kernel, Kind, Place, Statement, Use, Value
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import Op

# Marks a name that has a copy for each of the interleaved vectors. A line with one is written for
# each.
EACH = "@"
# Starts text that can be compiled after the file's head alone, which ends at the first of these.
APART = "// Compiled apart.\n"
_NAMESPACE, _END = "namespace jk::JK_KERNEL {", "}  // namespace jk::JK_KERNEL"
# The ABI's field is an int.
_MOST_COST = 2**30


def flag(x: object) -> str:
    return str(bool(x)).lower()


class Printer(abc.ABC):
    """A subclass has the loop over lanes, and the accesses to the arguments."""

    # The C++ object that has the scratch.
    FRAME: str

    def __init__(self, kernel: Kernel) -> None:
        assert kernel.vectors
        self.kernel, self.vectors = kernel, kernel.vectors
        self.numbers = {x: i for i, x in enumerate(kernel.arguments)}
        self.names: dict[object, str] = {}
        self.lines: list[str] = []
        self.copies = [""]
        self._tables: dict[Buffer, str] = {}
        self.counters: dict[Value, str] = {}
        self.pieces: list[list[str]] = []
        self._indent = self._count = 0

    @abc.abstractmethod
    def sweep(self, loop: loops.Loop) -> None: ...

    def load_argument(self, x: loops.Load) -> None:
        raise NotImplementedError("an argument")

    def write_argument(self, x: loops.Store | loops.Sum) -> None:
        raise NotImplementedError("an argument")

    def tasks(self, loop: loops.Loop) -> None:
        raise NotImplementedError("tasks")

    def piece(self, x: loops.Piece) -> None:
        raise NotImplementedError("a piece")

    def unit(self, header: str, opening: str, first: str) -> list[str]:
        """The file, up to the end of the kernel's body."""
        for i, function in enumerate(self.kernel.functions):
            self._function(f"function{i}", function)
        functions, self.lines = self.lines, [""]
        with self.block(opening):
            self.line(first)
            self.body(self.kernel.body)
        bodies = [self.kernel.body, *(x.body for x in self.kernel.functions)]
        bodies += [x.body for x in self.kernel.shared_pieces()]
        every = (x for body in bodies for x in loops.walk(body))
        maths = ["math.h"] * any(isinstance(x, Value) and x.op in LIBRARY for x in every)
        size, most = "kVectorBytes", self.vectors.most_bytes
        size = f"({size} < {most} ? {size} : {most})" if most else size
        lanes = self.vectors.lanes or f"{size} / {self.vectors.lane_bytes}"
        return [
            *(f'#include "kernel/{name}"' for name in (header, *maths)),
            "",
            _NAMESPACE,
            "",
            "template <class T>",
            f"using V = Vec<T, {lanes}>;",
            f"using Mask = V<i{8 * self.vectors.lane_bytes}>;",
            *(_table(name, x) for x, name in self._tables.items()),
            *functions,
            *self._apart(),
            *self.lines,
            "",
        ]

    def _apart(self) -> Iterator[str]:
        if self.pieces:
            yield from (lines[0].replace(" {", ";") for lines in self.pieces)
            for lines in (*self.pieces, []):
                yield from (_END, APART + _NAMESPACE, *lines)

    @contextlib.contextmanager
    def apart(self, opening: str) -> Iterator[None]:
        """Opens a function that may be compiled by itself."""
        outer = self.lines, self._indent
        self.lines, self._indent = [], 0
        self.pieces.append(self.lines)
        with self.block(f"__attribute__((noinline)) {opening}"):
            yield
        self.lines, self._indent = outer

    @functools.cached_property
    def task_bytes(self) -> int:
        return self.kernel.bytes_in(Place.TASK)

    def item_source(
        self, header: str, first: str, together: int, lanes: str = "lanes<Mask>"
    ) -> str:
        """That of a kernel whose items are arrays. `lanes` is how many items a vector holds."""
        ports = (
            f"{{{(x.step or 0) // x.parts}, {(x.size or 0) // x.parts}, {int(x.use is Use.SUM)}}}"
            for x in self.kernel.arguments
        )
        rest = f"0, nullptr, nullptr, kItemPorts, run, /*sharers=*/{self.vectors.sharers}"
        rest += f", /*task_bytes=*/{self.task_bytes}"
        lines = [
            *self.unit(header, "static void run(const jk_items* given) {", first),
            f"static const jk_item_port kItemPorts[] = {{{', '.join(ports)}}};",
            *self.description(together, 0, rest, lanes),
        ]
        return "\n".join(lines)

    def description(
        self, together: int, passes: int, rest: str, lanes: str = "lanes<Mask>"
    ) -> list[str]:
        """The `jk_kernel` of csrc/abi.h. `rest` starts at its field `reduction_count`."""
        kernel, arguments = self.kernel, self.kernel.arguments
        ports = (f"{{JK_{lane_type(x.dtype).upper()}, {int(x.per_row)}}}" for x in arguments)
        scratch = kernel.bytes_in(Place.LANE) + kernel.bytes_in(Place.GROUP)
        inputs = sum(x.use is Use.READ for x in arguments)
        return [
            f"static const jk_port kPorts[] = {{{', '.join(ports)}}};",
            "JK_EXPORT const jk_kernel JK_KERNEL = {",
            f"    JK_ABI_VERSION, {lanes}, /*together=*/{together}, "
            f"/*rowwise=*/{int(self.vectors.rowwise)}, "
            f"/*cost=*/{min(self.vectors.cost, _MOST_COST)},",
            f"    /*kept_bytes=*/{kernel.bytes_in(Place.ROW)}, "
            f"/*scratch_bytes=*/i64({scratch}) * {lanes}, /*passes=*/{passes},",
            f"    {inputs}, {len(arguments) - inputs}, kPorts, {rest}}};",
            "",
            _END,
            "",
        ]

    def each(self, text: str) -> list[str]:
        return list(dict.fromkeys(text.replace(EACH, copy) for copy in self.copies))

    def first(self, text: str) -> str:
        return text.replace(EACH, self.copies[0])

    def line(self, text: str) -> None:
        self.lines += ["  " * self._indent + line for line in self.each(text)]

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(opening)
        self._indent += 1
        yield
        self._indent -= 1
        self.line(closing)

    @contextlib.contextmanager
    def vectors_of(self, count: int, opening: str, closing: str, more: str = "") -> Iterator[None]:
        """A lambda that takes this many vectors side by side, and then `more` parameters."""
        self.copies = list("abcd"[:count]) if count > 1 else [""]
        params = ", ".join(self.each(f"auto at{EACH}")) + more
        with self.block(f"{opening}[&]({params}) JK_BODY {{", "}" + closing):
            yield
        self.copies = [""]

    def fresh(self, varying: bool = False) -> str:
        self._count += 1
        return f"v{self._count}{EACH * (varying and len(self.copies) > 1)}"

    def name(self, x: Value) -> str:
        return constant(x) if x.op is Op.CONST else self.names[x]

    def type_of(self, x: Value) -> str:
        return vector_type(x.dtype)

    def like(self, x: Value, variable: Value) -> str:
        """A value, to assign to a variable."""
        return self.name(x)

    def value(self, x: Value) -> str:
        return expression(x, list(map(self.name, x.args)))

    def call(self, x: loops.Call) -> str:
        return f"{self.names[x.function]}({', '.join(map(self.name, x.args))})"

    def counted(self, index: Value) -> str:
        """A loop's counter, as a value."""
        return f"splat<{vector_type(index.dtype)}>({self.scalar(index)})"

    def define(self, x: Value, text: str) -> None:
        name = self.names[x] = self.fresh(x.varying)
        self.line(f"const auto {name} = {text if EACH in name else self.first(text)};")

    def scalar(self, x: Value) -> str:
        """An integer that all lanes share."""
        if x.op is Op.CONST:
            return str(x.attr)
        if x.op in (Op.DIV, Op.SHR) and x.args[1].op is Op.CONST:
            whole = self.shared_offset(offset_of(x.args[:1], [1]))
            return f"({whole} {'/' if x.op is Op.DIV else '>>'} {x.args[1].attr})"
        return self.counters.get(x) or f"i64({self.name(x)}[0])"

    def shared_offset(self, offset: Offset) -> str:
        terms = [self.scalar(x) + f" * {n}" * (n != 1) for x, n in offset.terms]
        return f"i64({' + '.join([*terms, str(offset.constant)])})"

    def offset(self, offset: Offset) -> str:
        """A scalar if all lanes share it, and otherwise a vector."""
        if not loops.is_varying(offset):
            return self.shared_offset(offset)
        terms = (self.name(x) + f" * {n}" * (n != 1) for x, n in offset.terms)
        return " + ".join([*terms, *[str(offset.constant)] * bool(offset.constant)])

    def body(self, body: Sequence[Statement]) -> None:
        for x in body:
            match x:
                case Value():
                    self.define(x, self.value(x))
                case loops.Call():
                    self.define(x.result, self.call(x))
                case loops.Allocate():
                    self.allocate(x.buffer)
                case loops.Copy(source=None):
                    self.line(f"clear({self.names[x.to]}, {x.to.size});")
                case loops.Copy():
                    self.line(f"copy({self.names[x.to]}, {self.names[x.source]}, {x.to.size});")
                case loops.Load():
                    self.load(x)
                case loops.Store() | loops.Sum():
                    self.write(x)
                case loops.Prefetch():
                    self._prefetch(x)
                case loops.Loop(kind=Kind.LANES | Kind.ITEMS):
                    self.sweep(x)
                case loops.Loop(kind=Kind.TASKS):
                    self.tasks(x)
                case loops.Loop() | loops.While():
                    self._loop(x)
                case loops.If():
                    self._branch(x)
                case loops.Piece():
                    self.piece(x)
                case loops.Run():
                    self.piece(x.piece)
                case _:
                    raise NotImplementedError(type(x).__name__)

    def _function(self, name: str, function: loops.Function) -> None:
        """As it is static, a caller need save only the registers that it really uses."""
        self.names |= {function: name} | {x: self.fresh() for x in function.params}
        params = ", ".join(f"{vector_type(x.dtype)} {self.names[x]}" for x in function.params)
        with self.block(f"__attribute__((noinline)) static auto {name}({params}) {{"):
            self.body(function.body)
            self.line(f"return {self.name(function.result)};")

    def allocate(self, buffer: Buffer) -> None:
        self.names[buffer] = self.names.get(buffer) or self.fresh(True)
        for copy, name in enumerate(self.each(self.names[buffer])):
            place = f"{self.FRAME}.scratch(), {buffer.start + copy * buffer.room}"
            self.line(f"auto* const {name} = buffer<{vector_type(buffer.dtype)}>({place});")

    def load(self, x: loops.Load) -> None:
        buffer, vector = x.buffer, vector_type(x.results[0].dtype)
        if buffer.place is Place.GLOBAL:
            return self.load_argument(x)
        if buffer.place is Place.ROW:
            return self.define(x.results[0], f"at{EACH}.recall({vector}{{}}, {buffer.start})")
        if buffer.place is Place.CONSTANT:
            table = self._tables.setdefault(buffer, f"kTable{len(self._tables)}")
            reader = f"lookup<{vector}, {flag(x.inlined)}>({table}"
        else:
            reader = f"get<{flag(x.inlined)}>({self.names[buffer]}"
        return self.define(x.results[0], f"{reader}, {self.offset(x.offset)})")

    def write(self, x: loops.Store | loops.Sum) -> None:
        if isinstance(x, loops.Sum) or x.buffer.place is Place.GLOBAL:
            return self.write_argument(x)
        (new,) = map(self.name, x.values)
        if x.buffer.place is Place.ROW:
            return self.line(f"at{EACH}.keep({x.buffer.start}, {new});")
        place = f"{self.names[x.buffer]}, {self.offset(x.offset)}"
        old = f"get<{flag(x.inlined)}>({place})"
        new = f"{old} + {new}" if x.adds else new
        new = f"where({self.name(x.mask)}, {new}, {old})" if x.mask else new
        return self.line(f"put<{flag(x.inlined)}>({place}, {new});")

    def _prefetch(self, x: loops.Prefetch) -> None:
        calls = (f"at{EACH}.prefetch_{f.name.lower()}({self.numbers[b]})" for b, f in x.wanted)
        self.line(f"{'' if x.always else 'if (row.far()) '}{', '.join(calls)};")

    def _variable(self, x: Value, start: str, is_parked: bool = False) -> str:
        name = self.names[x] = self.fresh(x.varying)
        self.line(f"{'volatile ' * is_parked}{self.type_of(x)} {name} = {start};")
        return name

    def anywhere(self, mask: Value) -> str:
        return " || ".join(self.each(f"at{EACH}.any({self.name(mask)})"))

    def _branch(self, x: loops.If) -> None:
        variables = [self._variable(result, "{}") for result, _ in x.results]
        with self.block(f"if ({self.anywhere(x.condition)}) {{"):
            self.body(x.body)
            for variable, (result, inner) in zip(variables, x.results, strict=True):
                self.line(f"{variable} = {self.like(inner, result)};")

    def _loop(self, x: loops.Loop | loops.While) -> None:
        # A flag is declared and assigned last.
        carries = (*x.carries[1:], x.carries[0]) if isinstance(x, loops.While) else x.carries
        for carry in carries:
            self._variable(carry.final, self.like(carry.start, carry.final), carry.is_parked)
        if isinstance(x, loops.While):
            opening = f"while ({self.anywhere(x.carries[0].final)}) {{"
        else:
            assert x.index
            assert x.count
            i = self.counters[x.index] = self.fresh()
            opening = f"for (i64 {i} = 0; {i} < {self.scalar(x.count)}; ++{i}) {{"
        with self.block(opening):
            if isinstance(x, loops.Loop) and x.index:
                self.define(x.index, self.counted(x.index))
            # Copies, because the results replace all the carries at once.
            for carry in x.carries:
                if carry.is_parked:
                    self.names[carry.variable] = self.name(carry.final)
                else:
                    self.define(carry.variable, self.name(carry.final))
            self.body(x.body)
            for carry in carries:
                self.line(f"{self.name(carry.final)} = {self.like(carry.following, carry.final)};")


def _table(name: str, table: Buffer) -> str:
    assert table.values is not None
    values = ", ".join(map(literal, table.values.flat))
    return f"static const Lane<{vector_type(table.dtype)}> {name}[] = {{{values}}};"
