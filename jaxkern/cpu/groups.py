"""Prints a kernel in which a thread takes one item, over csrc/kernel/group.h.

A uniform value is a plain scalar here, and becomes a vector only where a vector reads it.
"""

from jaxkern.cpu.expressions import EXPRESSIONS, expression, lane_type, literal, vector_type
from jaxkern.cpu.statements import Printer
from jaxkern.ir import loops
from jaxkern.ir.loops import Buffer, Pattern, Place, Use, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import BOOL, F64, Op

# Any other operation is that of a short vector, which gives the same bits as a long one.
_SCALARS = {
    **{op: EXPRESSIONS[op] for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL, Op.SHR)},
    **{op: EXPRESSIONS[op] for op in (Op.AND, Op.OR, Op.XOR, Op.NOT)},
    Op.DIV: "{0} / {1}",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.MAX: "scalar_max({0}, {1})",
    Op.MIN: "scalar_min({0}, {1})",
    Op.FMA: "scalar_fma({0}, {1}, {2})",
    Op.SELECT: "{0} ? {1} : {2}",
    Op.CAST: "{0}",
    Op.BITCAST: "bit_cast<{lane}>({0})",
    Op.UNIFORM: "{0}[0]",
}
_USING = "using G [[maybe_unused]] = Arrays<Mask>;"


def _scalar_type(x: Value) -> str:
    return "bool" if x.dtype == BOOL else lane_type(x.dtype)


class GroupPrinter(Printer):
    FRAME = "item"

    def source(self) -> str:
        return self.item_source("group.h", _USING, 1, "1")

    def sweep(self, loop: loops.Loop) -> None:
        with self.block("for (i64 item = 0; item < given->count; ++item) {"):
            for x in self.numbers:
                self.allocate(x)
            self.body(loop.body)

    def piece(self, x: loops.Piece) -> None:
        name, own = f"piece{len(self.pieces)}", [y for y in x.buffers if y.place is Place.LANE]
        params = "".join(f", {lane_type(y.dtype)}* {self.names[y]}" for y in own)
        self.line(f"{name}({', '.join(['given', 'item', *map(self.names.__getitem__, own)])});")
        with self.apart(
            f"void {name}(const jk_items* given, [[maybe_unused]] i64 item{params}) {{"
        ):
            self.line(_USING)
            for buffer in x.buffers:
                if buffer not in own:
                    self.allocate(buffer)
            self.body(x.body)

    def allocate(self, x: Buffer) -> None:
        name = self.names.setdefault(x, self.fresh())
        kind = lane_type(F64 if x.use is Use.SUM else x.real)
        if x.place is Place.LANE:
            return self.line(f"{kind} {name}[{x.size}];")
        if x.place is Place.GROUP:
            return self.line(f"auto* const {name} = pointer<{kind}>(given->scratch + {x.start});")
        if x.place is Place.TASK:
            start = f"given->task_scratch + member * i64({self.task_bytes})"
            return self.line(f"auto* const {name} = pointer<{kind}>({start} + {x.start});")
        start = f"pointer<{kind}>(given->operands[{self.numbers[x]}])"
        return self.line(f"auto* const {name} = {start} + item * {x.step};")

    def type_of(self, x: Value) -> str:
        return vector_type(x.dtype) if x.varying else _scalar_type(x)

    def name(self, x: Value) -> str:
        return f"{_scalar_type(x)}({literal(x.attr)})" if x.op is Op.CONST else self.names[x]

    def vector(self, x: Value) -> str:
        if x.varying:
            return self.name(x)
        return f"splat<{vector_type(x.dtype)}>({'-' * (x.dtype == BOOL)}{self.name(x)})"

    def like(self, x: Value, variable: Value) -> str:
        return self.vector(x) if variable.varying else self.name(x)

    def scalar(self, x: Value) -> str:
        return self.counters.get(x) or f"i64({self.name(x)})"

    def counted(self, index: Value) -> str:
        return f"{_scalar_type(index)}({self.scalar(index)})"

    def anywhere(self, mask: Value) -> str:
        return f"any({self.name(mask)})" if mask.varying else self.name(mask)

    def value(self, x: Value) -> str:
        if x.varying:
            return expression(x, list(map(self.vector, x.args)), shifts=self._count_of(x))
        if x.op is Op.NOT and x.dtype == BOOL:
            return f"!{self.name(x.args[0])}"
        if x.op in _SCALARS:
            text = _SCALARS[x.op].format(*map(self.name, x.args), lane=lane_type(x.dtype))
            return f"{_scalar_type(x)}({text})"
        return f"({expression(x, [f'short_vector({self.name(y)})' for y in x.args])})[0]"

    def _count_of(self, x: Value) -> str | None:
        return self.name(x.args[1]) if x.op in (Op.SHL, Op.SHR) and not x.args[1].varying else None

    def call(self, x: loops.Call) -> str:
        text = f"{self.names[x.function]}({', '.join(map(self.vector, x.args))})"
        return text if x.result.varying else f"{text}[0]"

    def tasks(self, loop: loops.Loop) -> None:
        assert loop.index
        assert loop.count
        i = self.counters[loop.index] = self.fresh()
        step = f"[=](i64 {i}, int member) JK_BODY {{"
        with self.block(f"share(*given, {self.scalar(loop.count)}, {step}", "});"):
            self.define(loop.index, self.counted(loop.index))
            self.body(loop.body)

    def _entry(self, x: loops.Load | loops.Store | loops.Sum) -> tuple[str, str, str]:
        """The array, the part of the offset that lanes share, and the rest."""
        terms = x.offset.terms
        shared = Offset(tuple(term for term in terms if not term[0].varying), x.offset.constant)
        own = " + ".join(self.name(y) + f" * {n}" * (n != 1) for y, n in terms if y.varying)
        return (
            f"{lane_type(x.buffer.real)}{{}}, {self.names[x.buffer]}",
            self.shared_offset(shared),
            own or "V<i32>{}",
        )

    def load(self, x: loops.Load) -> None:
        (array, shared, own), (result, *others) = self._entry(x), x.results
        if others:
            name, count = self.fresh(), len(x.results)
            self.line(f"const auto {name} = G::gather_runs<{count}>({array} + {shared}, {own});")
            for i, each in enumerate(x.results):
                self.define(each, f"{name}.rows[{i}]")
            return None
        if x.pattern is Pattern.NEXT and x.guarded:
            return self.define(result, f"G::load_within({array}, {shared}, {x.buffer.size})")
        if x.pattern is Pattern.NEXT:
            return self.define(result, f"G::load({array} + {shared})")
        if result.varying:
            return self.define(result, f"G::gather({array} + {shared}, {own})")
        return self.define(result, f"G::get({array} + {shared})")

    def write(self, x: loops.Store | loops.Sum) -> None:
        array, shared, own = self._entry(x)
        if isinstance(x, loops.Store) and len(x.values) > 1:
            rows, place = ", ".join(map(self.vector, x.values)), f"{array} + {shared}"
            return self.line(f"G::scatter_runs({place}, {own}, {rows});")
        (value,), adds = (x.values, x.adds) if isinstance(x, loops.Store) else ((x.value,), True)
        place = f"{self.names[x.buffer] if adds else array} + {shared}"
        if x.pattern is Pattern.NEXT:
            name = "add" if isinstance(x, loops.Sum) else f"store<{x.first}>"
            return self.line(f"G::{name}({place}, {self.vector(value)});")
        if value.varying or x.mask or loops.is_varying(x.offset):
            mask = self.vector(x.mask) if x.mask else "~Mask{}"
            name = "scatter_add" if adds else "scatter"
            return self.line(f"G::{name}({place}, {own}, {self.vector(value)}, {mask});")
        return self.line(
            f"*({place}) += {self.name(value)};"
            if adds
            else f"G::set({place}, {self.name(value)});"
        )
