"""Prints graph nodes as C++ statements: what kernels of rows and of items have in common.

The text holds no name of the user's and nothing about the instruction set, so equal maths gives
equal text.
"""

import abc
import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.cpu import tuning
from jaxkern.cpu.expressions import LIBRARY, constant, expression, lane_type, literal, vector_type
from jaxkern.cpu.offsets import Offset, offset_of
from jaxkern.ir.graph import Graph, Node, Port, dependents, flattened, ordered
from jaxkern.ir.memory import Copy, Memory, Storage
from jaxkern.ir.ops import BOOL, Form, Op

# Marks a name that has a copy for each of the vectors that run together. A line with one is written
# for each.
EACH = "@"
_MOST_COST = 2**30
_LONG_BUFFER, _GAP = 64, 40


class Printer(abc.ABC):
    """A subclass has the loop around the statements, and the operands' loads and stores."""

    # The C++ object that has the scratch.
    FRAME: str

    def __init__(self, graph: Graph, memory: Memory, differs: Callable[[Node], bool]) -> None:
        """`differs` says which sources are not the same in all lanes."""
        self.graph = graph
        self.memory = memory
        self.nodes = list(flattened(top := graph.nodes()))
        ports = (*graph.inputs, *graph.outputs)
        sizes = [node.dtype.itemsize for node in self.nodes]
        self.widest = max(sizes + [part_dtype(port).itemsize for port in ports])
        self.varying = dependents(top, differs)
        self.lines: list[str] = []
        self.copies = [""]
        self.names: collections.ChainMap[Node | Storage, str] = collections.ChainMap()
        self._copied = dependents(top, lambda x: differs(x) or x.is_scratch)
        self._outlines = tuning.outlines_maths(top)
        self._inlined: set[Node] = set()
        self._tables: dict[Node, str] = {}
        self._counters: dict[Node, str] = {}
        self._results = memory.results()
        self._scratch_bytes = 0
        self._indent = 1
        self._count = 0

    @abc.abstractmethod
    def input(self, node: Node) -> None: ...

    def unit(self, includes: Sequence[str], vector_bytes: str, opening: Sequence[str]) -> list[str]:
        """The file, up to the end of the statements."""
        maths = ["math.h"] * any(node.op in LIBRARY for node in self.nodes)
        tables = [
            f"static const Lane<{vector_type(node.dtype)}> {name}[] = "
            f"{{{', '.join(map(literal, node.attr.values.flat))}}};"
            for node, name in self._tables.items()
        ]
        return [
            *(f'#include "kernel/{name}"' for name in (*includes, *maths)),
            "",
            "namespace jk::JK_KERNEL {",
            "",
            "template <class T>",
            f"using V = Vec<T, {vector_bytes} / {self.widest}>;",
            f"using Mask = V<i{8 * self.widest}>;",
            *tables,
            *opening,
            *self.lines,
            "}",
            "",
        ]

    def description(
        self, inputs: Sequence[Port], together: int, work: int, rows: str, rest: str
    ) -> list[str]:
        """The `jk_kernel`. `rows` starts at its field `rowwise`; `rest` at `reduction_count`."""
        outputs = self.graph.outputs
        ports = (
            f"{{JK_{lane_type(x.dtype).upper()}, {int(x.per_row)}}}" for x in (*inputs, *outputs)
        )
        rows = rows.format(
            cost=min(work, _MOST_COST), scratch=f"i64({self._scratch_bytes}) * lanes<Mask>"
        )
        return [
            f"static const jk_port kPorts[] = {{{', '.join(ports)}}};",
            "JK_EXPORT const jk_kernel JK_KERNEL = {",
            f"    JK_ABI_VERSION, lanes<Mask>, /*together=*/{together}, {rows},",
            f"    {len(inputs)}, {len(outputs)}, kPorts, {rest}}};",
            "",
            "}  // namespace jk::JK_KERNEL",
            "",
        ]

    def each(self, text: str) -> list[str]:
        return list(dict.fromkeys(text.replace(EACH, copy) for copy in self.copies))

    def line(self, text: str) -> None:
        self.lines += ["  " * self._indent + line for line in self.each(text)]

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(opening)
        self._indent, self.names = self._indent + 1, self.names.new_child()
        yield
        self._indent, self.names = self._indent - 1, self.names.parents
        self.line(closing)

    @contextlib.contextmanager
    def side_by_side(self, count: int) -> Iterator[str]:
        """Gives the parameters of a body that takes this many vectors."""
        self.copies = list("abcd"[:count]) if count > 1 else [""]
        self._inlined = tuning.inlined_accesses(self.graph.nodes(), self.goes_by_lanes, count)
        yield ", ".join(self.each(f"auto at{EACH}"))
        self.copies = [""]

    def fresh(self, node: Node | None = None) -> str:
        """A new name; with a copy for each vector if the node needs one."""
        self._count += 1
        return f"v{self._count}{EACH * (len(self.copies) > 1 and node in self._copied)}"

    def name(self, node: Node) -> str:
        return constant(node) if node.op is Op.CONST else self.names[node]

    def define(self, node: Node, text: str) -> None:
        name = self.names[node] = self.fresh(node)
        self.line(
            f"const auto {name} = {text if EACH in name else text.replace(EACH, self.copies[0])};"
        )

    def compute(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.is_ambient or node in self.names.maps[0]:
                continue
            for copy in self.memory.opening.get(node, ()):
                self._copy(copy)
            if method := STATEMENTS.get(node.op):
                getattr(self, method)(node)
            else:
                self.define(node, expression(node, list(map(self.name, node.args)), self._outlines))

    def declare(self, dtype: np.dtype, size: int, mark: str) -> str:
        """A new buffer in scratch."""
        name = self.fresh() + mark
        lane_bytes = self.widest if dtype == BOOL else dtype.itemsize
        for each in self.each(name):
            place = f"{self.FRAME}.scratch(), {self._scratch_bytes}"
            self.line(f"auto* const {each} = buffer<{vector_type(dtype)}>({place});")
            # Keeps every vector aligned, and long buffers out of each other's sets in the cache.
            self._scratch_bytes += -(-size * lane_bytes // 8) * 8 + _GAP * (size >= _LONG_BUFFER)
        return name

    def _copy(self, copy: Copy) -> None:
        to, source = copy.to, copy.source
        if to in self._results:
            return
        if to not in self.names:
            self.names[to] = self.declare(to.dtype, to.size, EACH * (len(self.copies) > 1))
        if isinstance(source, Storage):
            self.line(f"copy({self.names[to]}, {self.names[source]}, {to.size});")
        elif source is Op.ZEROS:
            self.line(f"clear({self.names[to]}, {to.size});")

    def scalar(self, node: Node) -> str:
        """An integer that all lanes share."""
        if node.op is Op.CONST:
            return str(node.attr)
        if node.op in (Op.DIV, Op.SHR) and node.args[1].op is Op.CONST:
            whole = self.shared_offset(offset_of(node.args[:1], [1]))
            return f"({whole} {'/' if node.op is Op.DIV else '>>'} {node.args[1].attr})"
        return self._counters.get(node) or f"i64({self.name(node)}[0])"

    def shared_offset(self, offset: Offset) -> str:
        terms = [self.scalar(x) + f" * {n}" * (n != 1) for x, n in offset.terms]
        return f"i64({' + '.join([*terms, str(offset.constant)])})"

    def offset(self, index: Sequence[Node], strides: Sequence[int], start: int = 0) -> str:
        if self.varying.isdisjoint(index):
            return self.shared_offset(offset_of(index, strides, start))
        terms = (self.name(i) + f" * {n}" * (n != 1) for i, n in zip(index, strides, strict=True))
        return " + ".join([*terms, *[str(start)] * bool(start)])

    def _entry(self, buffer: Node, index: Sequence[Node]) -> str:
        shape = buffer.shape
        return self.offset(index, [math.prod(shape[d + 1 :]) for d in range(len(shape))])

    def goes_by_lanes(self, node: Node) -> bool:
        """Whether it is an access that takes some instructions for each lane."""
        first = {Form.READ: 1, Form.WRITE: 3}.get(node.op.spec.form)
        return first is not None and not self.varying.isdisjoint(node.args[first:])

    def inlines(self, node: Node) -> str:
        return str(node in self._inlined).lower()

    def load(self, node: Node) -> None:
        buffer, *index = node.args
        if buffer.op is Op.TABLE:
            table = self._tables.setdefault(buffer, f"kTable{len(self._tables)}")
            reader = f"lookup<{vector_type(node.dtype)}, {self.inlines(node)}>({table}"
        else:
            reader = f"get<{self.inlines(node)}>({self.names[self.memory.home[buffer]]}"
        self.define(node, f"{reader}, {self._entry(buffer, index)})")

    def write(self, node: Node) -> None:
        buffer, mask, value, *index = node.args
        place = f"{self.names[self.memory.home[node]]}, {self._entry(buffer, index)}"
        old = f"get<{self.inlines(node)}>({place})"
        new = self.name(value) if node.op is Op.STORE else f"{old} + {self.name(value)}"
        if mask.op is not Op.CONST:
            new = f"where({self.name(mask)}, {new}, {old})"
        self.line(f"put<{self.inlines(node)}>({place}, {new});")

    def get(self, node: Node) -> None:
        if not node.shape:
            self.names[node] = self.names[node.args[0]].split()[node.attr]

    def _variable(self, like: Node, start: Node | None) -> str:
        if like.shape:
            return "-"
        name = self.fresh(like)
        self.line(f"{vector_type(like.dtype)} {name} = {self.name(start) if start else '{}'};")
        return name

    def _anywhere(self, mask: str) -> str:
        return " || ".join(self.each(f"at{EACH}.any({mask})"))

    def region(self, node: Node) -> None:
        region, first = node.attr, node.args[0]
        if node.op is Op.WHEN:
            variables = [self._variable(x, None) for x in region.results]
            opening = f"if ({self._anywhere(self.name(first))}) {{"
        else:
            variables = list(map(self._variable, region.carries, node.args[1:]))
            head = self._variable(region.head, first) if region.test else self.fresh()
            opening = (
                f"while ({self._anywhere(head)}) {{"
                if region.test
                else f"for (i64 {head} = 0; {head} < {self.scalar(first)}; ++{head}) {{"
            )
        self.names[node] = " ".join(variables)
        with self.block(opening):
            if node.op is Op.FOR:
                self._counters[region.head] = head
                self.define(region.head, f"splat<{vector_type(first.dtype)}>({head})")
            elif region.test:
                self.define(region.head, head)
            # Copies, because the results replace all the carries at once.
            for carry, variable in zip(region.carries, variables, strict=False):
                if not carry.shape:
                    self.define(carry, variable)
            inside = set(region.nodes)
            self.compute(ordered(region.roots, lambda x: x not in inside, self.memory.after))
            for copy in self.memory.closing.get(node, ()):
                self._copy(copy)
            for variable, result in zip(variables, region.results, strict=True):
                if not result.shape:
                    self.line(f"{variable} = {self.name(result)};")
            if region.test:
                self.line(f"{head} = {self.name(region.test)};")


def part_dtype(port: Port) -> np.dtype:
    """The type of the real numbers that an operand is made of."""
    return np.finfo(port.dtype).dtype if port.dtype.kind == "c" else port.dtype


# The method that prints each operation that is not an expression. Those with none are never
# printed by themselves.
STATEMENTS: dict[Op, str | None] = {
    Op.INPUT: "input",
    Op.LOAD: "load",
    Op.STORE: "write",
    Op.ACCUMULATE: "write",
    Op.FOR: "region",
    Op.WHILE: "region",
    Op.WHEN: "region",
    Op.GET: "get",
    **dict.fromkeys([Op.CONST, Op.PARAM, Op.TABLE, Op.EMPTY, Op.ZEROS, Op.REDUCE]),
}
