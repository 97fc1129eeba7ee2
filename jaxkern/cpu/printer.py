"""Prints the loop IR as C++, over the loops of csrc/kernel/row.h or of items.h."""

from jaxkern.cpu.expressions import lane_type, vector_type
from jaxkern.cpu.groups import GroupPrinter
from jaxkern.cpu.statements import EACH, Printer, flag
from jaxkern.ir import loops
from jaxkern.ir.loops import Buffer, Kernel, Kind, Place


def source_of(kernel: Kernel) -> str:
    """A kernel that serves every shape is one of rows."""
    if kernel.vectors and kernel.vectors.lanes:
        return GroupPrinter(kernel).source()
    return (_Items if kernel.holds_shapes else _Rows)(kernel).source()


class _Rows(Printer):
    FRAME = "row"

    def source(self) -> str:
        sweeps = [x for x in self.kernel.body if isinstance(x, loops.Loop) and x.kind is Kind.LANES]
        reducing = [x.totals for x in sweeps if x.totals]
        reductions = [
            f"{{{i}, {_total(x)}::merge_slots}}" for i, each in enumerate(reducing) for x in each
        ]
        together = max((x.interleave for x in sweeps if not x.peeled), default=1)
        row = f"Row<Mask, {len(self.numbers)}, {flag(self.vectors.rowwise)}>"
        self.line(f"using Loops = {row};")
        opening = "static JK_INLINE void maths(Loops& row) {"
        rest = f"{len(reductions)}, kReductions, run, nullptr, nullptr, 0, 0"
        lines = [
            *self.unit("kernel.h", opening, "const auto at = row.once();"),
            f"static void run(const jk_block* b) {{ Loops::run<maths>(*b, {len(reductions)}); }}",
            f"static const jk_reduction kReductions[] = {{{', '.join(reductions) or '{}'}}};",
            *self.description(together, len(reducing), rest),
        ]
        return "\n".join(lines)

    def sweep(self, loop: loops.Loop) -> None:
        ways, count, left = loop.unroll * loop.peeled, loop.interleave, ""
        if loop.totals:
            return self._reduce(loop, ways)
        if count > 1 and not loop.peeled:
            with self.vectors_of(count, f"if (!row.map_together<{count}>(", ")) return;"):
                return self.body(loop.body)
        if count > 1:
            name = self.fresh()
            with self.vectors_of(
                count, f"const i64 {name} = row.abreast(Range<{count}>{{}}, ", ");"
            ):
                self.body(loop.body)
            ways, left = 0, f", {name}"
        with self.vectors_of(1, f"if (!row.map<{ways}>(", f"{left})) return;"):
            return self.body(loop.body)

    def _reduce(self, loop: loops.Loop, ways: int) -> None:
        totals = {x: self.fresh() for x in loop.totals}
        for x, name in totals.items():
            self.line(f"{_total(x)} {name};")
        keeps = any(isinstance(x, loops.Store) and x.buffer.place is Place.ROW for x in loop.body)
        opening = f"if (!row.reduce<{ways}{', true' * keeps}>("
        params = "".join(f", auto& {name}" for name in totals.values())
        with self.vectors_of(1, opening, f", {', '.join(totals.values())})) return;", params):
            self.body(loop.body)
            for x, name in totals.items():
                self.line(f"{name}.add(at, {self.name(x.term)});")
        self.names |= {x.result: f"{name}.value" for x, name in totals.items()}

    def _operand(self, buffer: Buffer) -> str:
        return f"{lane_type(buffer.dtype)}{{}}, {self.numbers[buffer]}"

    def load_argument(self, x: loops.Load) -> None:
        field = (".real", ".imag")[x.offset.constant] if x.buffer.parts == 2 else ""
        self.define(x.results[0], f"at{EACH}.load({self._operand(x.buffer)}){field}")

    def write_argument(self, x: loops.Store | loops.Sum) -> None:
        assert isinstance(x, loops.Store)
        value = ", ".join(map(self.name, x.values))
        if x.buffer.parts == 2:
            value = f"Complex<{vector_type(x.buffer.real)}>{{{value}}}"
        self.line(f"at{EACH}.store({self._operand(x.buffer)}, {value});")


def _total(x: loops.Total) -> str:
    return f"Total<{x.op.name.capitalize()}, {vector_type(x.result.dtype)}>"


class _Items(Printer):
    FRAME = "items"
    _in_sweep = False

    def source(self) -> str:
        (sweep,) = (
            x for x in self.kernel.body if isinstance(x, loops.Loop) and x.kind is Kind.LANES
        )
        first = f"const Items<Mask, {len(self.numbers)}> items(*given);"
        return self.item_source("items.h", first, sweep.interleave)

    def sweep(self, loop: loops.Loop) -> None:
        self._in_sweep = True
        opening = f"items.for_each<{loop.interleave}, {flag(loop.peeled)}>("
        with self.vectors_of(loop.interleave, opening, ");"):
            self.body(loop.body)
        self._in_sweep = False

    def piece(self, x: loops.Piece) -> None:
        is_new, items = x not in self.names, f"Items<Mask, {len(self.numbers)}>"
        name = self.names.setdefault(x, f"piece{len(self.pieces)}")
        self.line(f"{name}(at);")
        if not is_new:
            return
        with self.apart(f"void {name}(const Group<{items}, First, true>& given) {{"):
            self.line("const auto at = given;")
            self.line("const auto& items = at.items;")
            for buffer in x.buffers:
                if buffer.place is Place.LANE:
                    self.allocate(buffer)
            self.body(x.body)

    def _port(self, buffer: Buffer, inlined: bool = False) -> str:
        return f"Port<{self.numbers[buffer]}, {buffer.step}, {flag(inlined)}>{{}}"

    def _operand(self, x: loops.Load | loops.Store) -> str:
        return f"{lane_type(x.buffer.real)}{{}}, {self._port(x.buffer, x.inlined)}"

    def load_argument(self, x: loops.Load) -> None:
        operand, result = self._operand(x), x.results[0]
        if len(x.results) == 1:
            self.define(result, f"at{EACH}.load({operand}, {self.offset(x.offset)})")
        else:
            count = f"Indices<{len(x.results)}>{{}}"
            self.define(result, f"at{EACH}.load_run({operand}, {self.offset(x.offset)}, {count})")
            self.names |= {y: f"{self.names[result]}.rows[{i}]" for i, y in enumerate(x.results)}

    def write_argument(self, x: loops.Store | loops.Sum) -> None:
        if isinstance(x, loops.Sum):
            return self._sum(x)
        args = ", ".join([self._operand(x), self.offset(x.offset), *map(self.name, x.values)])
        if x.mask:
            return self.line(f"at{EACH}.store_where({args}, {self.name(x.mask)});")
        return self.line(f"at{EACH}.store{'_run' * (len(x.values) > 1)}({args});")

    def _sum(self, x: loops.Sum) -> None:
        """Vectors that add to the same entry meet each other first."""
        buffer, place, term = x.buffer, self.offset(x.offset), self.name(x.value)
        if x.mask:
            term = f"where({self.name(x.mask)}, {term}, {vector_type(x.value.dtype)}{{}})"
        total = " + ".join(self.each(f"at{EACH}.real({term})")) if self._in_sweep else term
        if buffer.place is Place.LANE:
            self.line(f"{self.names[buffer]}[{place}] += {total};")
        elif buffer.step or loops.is_varying(x.offset):
            self.line(f"at{EACH}.add({self._port(buffer)}, {place}, {term});")
        else:
            self.line(f"items.add_lanes({self._port(buffer)}, {place}, {total});")
