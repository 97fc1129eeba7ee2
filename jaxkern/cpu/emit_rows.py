"""A graph of elements or rows as C++, over the loops of csrc/kernel/row.h. It holds no shape."""

from jaxkern.cpu import tuning
from jaxkern.cpu.expressions import lane_type, vector_type
from jaxkern.cpu.statements import EACH, Printer
from jaxkern.ir.graph import Graph, Node, cost
from jaxkern.ir.memory import Memory
from jaxkern.ir.ops import BOOL, Op
from jaxkern.ir.passes import Pass, schedule, varying_nodes


def emit_rows(graph: Graph, rowwise: bool) -> str:
    return _RowPrinter(graph, rowwise).source()


class _RowPrinter(Printer):
    FRAME = "row"

    def __init__(self, graph: Graph, rowwise: bool) -> None:
        memory = Memory(graph, varying_nodes(graph))
        super().__init__(graph, memory, lambda x: x.op in (Op.INPUT, Op.INDEX, Op.REDUCE))
        self._rowwise = rowwise
        self._passes = schedule(graph)
        self._together = 1 if rowwise else tuning.together(self._passes[-1].body)
        self._kept: dict[Node, int] = {}
        self._kept_bytes = 0

    def source(self) -> str:
        *reducing, storing = self._passes
        self.line("const auto at = row.once();")
        for each in reducing:
            self.compute(each.before)
            self._reduce(each)
        self.compute(storing.before)
        if not all(port.per_row for port in self.graph.outputs):
            self._map(storing)
        self._store(per_row=True)
        operands = len(self.graph.inputs) + len(self.graph.outputs)
        opening = [
            f"using Loops = Row<Mask, {operands}, {str(self._rowwise).lower()}>;",
            "",
            "static JK_INLINE void maths(Loops& row) {",
        ]
        return "\n".join([*self.unit(["kernel.h"], "kVectorBytes", opening), *self._footer()])

    def _footer(self) -> list[str]:
        passes = self._passes
        reductions = [
            f"{{{i}, {_total(node)}::merge_slots}}"
            for i, each in enumerate(passes)
            for node in each.reductions
        ]
        work = sum(cost(each.body) + len(each.reductions) for each in passes)
        rows = (
            f"/*rowwise=*/{int(self._rowwise)}, /*cost=*/{{cost}},\n    /*kept_bytes=*/"
            f"{self._kept_bytes}, /*scratch_bytes=*/{{scratch}}, /*passes=*/{len(passes) - 1}"
        )
        rest = f"{len(reductions)}, kReductions, run, nullptr, nullptr"
        return [
            f"static void run(const jk_block* b) {{ Loops::run<maths>(*b, {len(reductions)}); }}",
            f"static const jk_reduction kReductions[] = {{{', '.join(reductions) or '{}'}}};",
            *self.description(self.graph.inputs, self._together, work, rows, rest),
        ]

    def input(self, node: Node) -> None:
        dtype = self.graph.inputs[node.attr.port].dtype
        field = (".real", ".imag")[node.attr.part] if dtype.kind == "c" else ""
        self.define(node, f"at{EACH}.load({lane_type(dtype)}{{}}, {node.attr.port}){field}")

    def _sweep(self, each: Pass) -> None:
        for node in each.recalls:
            self.define(node, f"at{EACH}.recall({vector_type(node.dtype)}{{}}, {self._kept[node]})")
        self.compute(each.body)
        if each is tuning.prefetching(self._passes):
            self._prefetch(each)
        for node in each.keeps:
            self._kept[node] = self._kept_bytes
            self._kept_bytes += self.widest if node.dtype == BOOL else node.dtype.itemsize
            self.line(f"at.keep({self._kept[node]}, {self.name(node)});")

    def _reduce(self, each: Pass) -> None:
        totals = {node: self.fresh() for node in each.reductions}
        for node, total in totals.items():
            self.line(f"{_total(node)} {total};")
        options = f"{tuning.ways(each, len(self._passes))}{', true' * bool(each.keeps)}"
        params = "".join(f", auto& {total}" for total in totals.values())
        opening = f"if (!row.reduce<{options}>([&](auto at{params}) JK_BODY {{"
        with (
            self.side_by_side(1),
            self.block(opening, f"}}, {', '.join(totals.values())})) return;"),
        ):
            self._sweep(each)
            for node, total in totals.items():
                self.line(f"{total}.add(at, {self.name(node.args[0])});")
        self.names.update({node: f"{total}.value" for node, total in totals.items()})

    def _map(self, each: Pass) -> None:
        ways, count = min(tuning.ways(each, len(self._passes)), 2), self._together
        if count > 1:
            self._storing(each, count, f"if (!row.map_together<{count}>(", ")) return;")
        elif (count := tuning.abreast(each, len(self._passes))) > 1:
            left = self.fresh()
            self._storing(each, count, f"const i64 {left} = row.abreast(Range<{count}>{{}}, ", ");")
            self._storing(each, 1, "if (!row.map<0>(", f", {left})) return;")
        else:
            self._storing(each, 1, f"if (!row.map<{ways}>(", ")) return;")

    def _storing(self, each: Pass, count: int, opening: str, closing: str) -> None:
        with (
            self.side_by_side(count) as params,
            self.block(f"{opening}[&]({params}) JK_BODY {{", "}" + closing),
        ):
            self._sweep(each)
            self._store(per_row=False)

    def _prefetch(self, each: Pass) -> None:
        inputs, calls = self.graph.inputs, []
        for i, port in enumerate((*inputs, *self.graph.outputs)):
            what = "ahead" if not each.reductions else "next_row" if i < len(inputs) else "output"
            calls += [f"at{EACH}.prefetch_{what}({i})"] * (not port.per_row)
        is_hidden = tuning.hides_prefetch(each)
        if calls and (is_hidden or each.reductions):
            self.line(f"{'' if is_hidden else 'if (row.far()) '}{', '.join(calls)};")

    def _store(self, per_row: bool) -> None:
        graph = self.graph
        for i, (port, parts) in enumerate(zip(graph.outputs, graph.results, strict=True)):
            if port.per_row == per_row:
                value = ", ".join(map(self.name, parts))
                if len(parts) == 2:
                    value = f"Complex<{vector_type(parts[0].dtype)}>{{{value}}}"
                operand = len(graph.inputs) + i
                self.line(f"at{EACH}.store({lane_type(port.dtype)}{{}}, {operand}, {value});")


def _total(node: Node) -> str:
    return f"Total<{node.attr.name.capitalize()}, {vector_type(node.dtype)}>"
