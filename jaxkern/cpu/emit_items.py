"""A graph whose items are arrays as C++, over the loop of csrc/kernel/items.h."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence

from jaxkern.cpu import tuning
from jaxkern.cpu.expressions import lane_type, vector_type
from jaxkern.cpu.offsets import Offset, offset_of, runs
from jaxkern.cpu.statements import EACH, Printer, part_dtype
from jaxkern.errors import Unsupported
from jaxkern.ir.graph import Graph, Node, Port, Shape, cost, flattened, ordered
from jaxkern.ir.memory import Memory
from jaxkern.ir.ops import Form, Op

# A table of more entries than this is passed as an operand, and not written into the source.
_WRITTEN_TABLE = 256
_PIECE_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Spacing:
    """Where an operand's entries lie, in elements.

    Attributes:
      step: from one lane's item to the next; 0 if they share it.
    """

    step: int
    strides: Shape
    is_summed: bool = False


def passed_tables(graph: Graph) -> list[Node]:
    """The constants that follow the operands in a call."""
    read = (x.args[0] for x in flattened(graph.nodes()) if x.op is Op.LOAD)
    return [
        x for x in dict.fromkeys(read) if x.op is Op.TABLE and x.attr.values.size > _WRITTEN_TABLE
    ]


def emit_items(
    graph: Graph, spacings: Sequence[Spacing], run: int, items: int, positions: int
) -> str:
    """`spacings` is for the operands, the passed tables and the results. `run` items fill lanes.

    The last `positions` operands count along axes of the domain, so that neighbouring lanes mostly
    read neighbouring entries of the arrays that they share.
    """
    return _ItemPrinter(graph, spacings, positions).source(run, items)


class _ItemPrinter(Printer):
    FRAME = "items"

    def __init__(self, graph: Graph, spacings: Sequence[Spacing], positions: int) -> None:
        super().__init__(
            graph, Memory(graph), lambda x: x.op is Op.INPUT and spacings[x.attr.port].step != 0
        )
        tables = passed_tables(graph)
        self._inputs = [*graph.inputs, *(Port(x.dtype, shape=x.shape) for x in tables)]
        self._ports = [*self._inputs, *graph.outputs]
        self._spacings = spacings
        self._positions = range(len(graph.inputs) - positions, len(graph.inputs))
        self._passed = {x: len(graph.inputs) + i for i, x in enumerate(tables)}
        self._outputs = {
            storage: (len(self._inputs) + i, part)
            for storage, (i, part) in self.memory.results().items()
        }
        self._runs: dict[Node, list[Node]] = {}
        self._lane_sums: dict[int, str] = {}

    def source(self, run: int, items: int) -> str:
        nodes = ordered(self.graph.roots, after=self.memory.after)
        group = tuning.group_bytes(self._most_lanes(nodes, run), items, self.widest)
        together = min(tuning.together(nodes), tuning.vectors_in(group))
        self.line(f"const Items<Mask, {len(self._ports)}> items(*given);")
        self._start_lane_sums()
        self._find_runs(nodes)
        loop = f"for_each<{together}, {str(tuning.has_second_body(nodes, together)).lower()}>"
        with (
            self.side_by_side(together) as params,
            self.block(f"items.{loop}([&]({params}) JK_BODY {{", "});"),
        ):
            self.compute(nodes)
            self._store_scalars()
        for number, sums in self._lane_sums.items():
            with self.block(f"for (i64 i = 0; i < {self._reals(number)}; ++i) {{"):
                self.line(f"items.add_lanes({self._port(number)}, i, {sums}[i]);")

        layouts = (
            f"{{{x.step}, {self._span(number)}, {int(x.is_summed)}}}"
            for number, x in enumerate(self._spacings)
        )
        vector_bytes = (
            f"(kVectorBytes < {group} ? kVectorBytes : {group})" if group < 64 else "kVectorBytes"
        )
        rows = "0, /*cost=*/{cost}, 0, /*scratch_bytes=*/{scratch}, 0"
        rest = "0, nullptr, nullptr, kItemPorts, run"
        lines = [
            *self.unit(["items.h"], vector_bytes, ["", "static void run(const jk_items* given) {"]),
            f"static const jk_item_port kItemPorts[] = {{{', '.join(layouts)}}};",
            *self.description(self._inputs, together, cost(nodes), rows, rest),
        ]
        return "\n".join(lines)

    def _most_lanes(self, nodes: Sequence[Node], run: int) -> int:
        apart = [k for k, x in enumerate(self._spacings) if x.step > 1]
        work = cost(nodes) / max(sum(math.prod(self._ports[k].shape) for k in apart), 1)
        pitches = (self._spacings[k].step * self._ports[k].dtype.itemsize for k in apart)
        return int(min([run, *(tuning.most_lanes(pitch, work) for pitch in pitches)]))

    def _parts(self, number: int) -> int:
        return 2 if self._ports[number].dtype.kind == "c" else 1

    def _span(self, number: int) -> int:
        shape, strides = self._ports[number].shape, self._spacings[number].strides
        return (
            0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        )

    def _reals(self, number: int) -> int:
        return self._span(number) * self._parts(number)

    def _step(self, number: int) -> int:
        return self._spacings[number].step * self._parts(number)

    def _port(self, number: int, inlines: str = "false") -> str:
        return f"Port<{number}, {self._step(number)}, {inlines}>{{}}"

    def _typed_port(self, number: int, inlines: str = "false") -> str:
        return f"{lane_type(part_dtype(self._ports[number]))}{{}}, {self._port(number, inlines)}"

    def goes_by_lanes(self, node: Node) -> bool:
        if node.op is Op.INPUT:
            return not node.shape and self._step(node.attr.port) > 1
        is_apart = (access := self._access(node)) and self._step(access[0]) > 1
        return super().goes_by_lanes(node) or bool(
            is_apart and self._runs.get(node, [node])[0] is node
        )

    def _access(self, node: Node) -> tuple[int, int, Sequence[Node]] | None:
        """The operand, the part and the index of a load or a write that is not to scratch."""
        if node.op.spec.form is Form.WRITE and (
            output := self._outputs.get(self.memory.home[node])
        ):
            return *output, node.args[3:]
        if node.op is Op.LOAD and (buffer := node.args[0]).op is Op.INPUT:
            return buffer.attr.port, buffer.attr.part, node.args[1:]
        if node.op is Op.LOAD and node.args[0] in self._passed:
            return self._passed[node.args[0]], 0, node.args[1:]
        return None

    def _strides(self, number: int) -> list[int]:
        return [n * self._parts(number) for n in self._spacings[number].strides]

    def _place(self, number: int, part: int, index: Sequence[Node]) -> str:
        if self._reals(number) >= 2**31 and not self.varying.isdisjoint(index):
            raise Unsupported(
                "it reads at traced positions in an array of over 2**31 entries", "split it"
            )
        return self.offset(index, self._strides(number), part)

    def _near_load(self, port: str, number: int, part: int, index: Sequence[Node]) -> str:
        """The part of the place that lanes share stands apart, so that loads can share the rest."""
        terms, constant = offset_of(index, self._strides(number), part)
        shared = Offset(tuple(term for term in terms if term[0] not in self.varying), constant)
        (x, factor), *others = own = [term for term in terms if term[0] in self.varying]
        counts = x.op is Op.INPUT and x.attr.port in self._positions and factor == 1 and not others
        rest = " + ".join(f"{self.name(x)} * {n}" for x, n in own)
        method = "load_along" if counts else "load_near"
        return f"at{EACH}.{method}({port}, {self.shared_offset(shared)}, {rest})"

    def _find_runs(self, nodes: Sequence[Node]) -> None:
        """Neighbouring entries of an item are loaded and stored together, and transposed."""
        accesses: dict[tuple[int, object], dict[Node, Offset]] = collections.defaultdict(dict)
        for node in nodes:
            if node.op in (Op.FOR, Op.WHILE):
                self._find_runs(node.attr.nodes)
            access = self._access(node)
            if not access or node.op is Op.ACCUMULATE or not self.varying.isdisjoint(access[2]):
                continue
            number, part, index = access
            if self._step(number) > 1 and part_dtype(self._ports[number]).itemsize >= 4:
                offset = offset_of(index, self._strides(number), part)
                accesses[number, offset.terms if node.op is Op.LOAD else part][node] = offset
        for (number, _), offsets in accesses.items():
            is_input = number < len(self._inputs)
            if is_input:
                offsets = dict(sorted(offsets.items(), key=lambda item: item[1].constant))
            for run in runs(offsets, _PIECE_BYTES // part_dtype(self._ports[number]).itemsize):
                # A store can wait for its run only if no other store comes in between.
                is_chain = all(x.args[0] is last for last, x in itertools.pairwise(run))
                if is_input or (is_chain and all(x.args[1].op is Op.CONST for x in run)):
                    self._runs.update(dict.fromkeys(run, run))

    def input(self, node: Node) -> None:
        number = node.attr.port
        self.define(
            node,
            f"at{EACH}.load({self._typed_port(number, self.inlines(node))}, i64({node.attr.part}))",
        )

    def load(self, node: Node) -> None:
        run = self._runs.get(node, [node])
        if not (access := self._access(run[0])):
            return super().load(node)
        port = self._typed_port(access[0], self.inlines(run[0]))
        where = f"{port}, {self._place(*access)}"
        if self._positions and not self._step(access[0]) and not self.varying.isdisjoint(access[2]):
            return self.define(node, self._near_load(port, *access))
        if len(run) == 1:
            return self.define(node, f"at{EACH}.load({where})")
        square = self.fresh(node)
        self.line(f"const auto {square} = at{EACH}.load_run({where}, Indices<{len(run)}>{{}});")
        self.names.update({x: f"{square}.rows[{i}]" for i, x in enumerate(run)})
        return None

    def write(self, node: Node) -> None:
        run, mask, value = self._runs.get(node, [node]), node.args[1], self.name(node.args[2])
        if not (access := self._access(run[0])):
            return super().write(node)
        number, place = access[0], self._place(*access)
        if node.op is Op.ACCUMULATE:
            zero = f"{vector_type(node.dtype)}{{}}"
            term = value if mask.op is Op.CONST else f"where({self.name(mask)}, {value}, {zero})"
            return self._add(number, place, term, self.varying.isdisjoint(access[2]))
        where = f"{self._typed_port(number, self.inlines(run[0]))}, {place}"
        if mask.op is not Op.CONST:
            self.line(f"at{EACH}.store_where({where}, {value}, {self.name(mask)});")
        elif len(run) == 1:
            self.line(f"at{EACH}.store({where}, {value});")
        elif node is run[-1]:
            self.line(
                f"at{EACH}.store_run({where}, {', '.join(self.name(x.args[2]) for x in run)});"
            )
        return None

    def _add(self, number: int, place: str, term: str, is_shared: bool = True) -> None:
        """Vectors that add to the same place meet each other first."""
        total = " + ".join(self.each(f"at{EACH}.real({term})"))
        once = place.replace(EACH, self.copies[0])
        if sums := self._lane_sums.get(number):
            self.line(f"{sums}[{once}] += {total};")
        elif is_shared and not self._step(number):
            self.line(f"items.add_lanes({self._port(number)}, {once}, {total});")
        else:
            self.line(f"at{EACH}.add({self._port(number)}, {place}, {term});")

    def _start_lane_sums(self) -> None:
        """Adding across lanes is slow, so it is left until a call's last group is done."""
        accesses = filter(None, map(self._access, self.nodes))
        scattered = {number for number, _, index in accesses if not self.varying.isdisjoint(index)}
        for i, (result, *_) in enumerate(self.graph.results):
            number = len(self._inputs) + i
            spacing, size = self._spacings[number], self._reals(number)
            is_dense = (
                self._span(number) == math.prod(result.shape) and 0 < size <= tuning.LANE_SUMS
            )
            if spacing.is_summed and not spacing.step and is_dense and number not in scattered:
                sums = self._lane_sums[number] = self.declare(result.dtype, size, "")
                self.line(f"clear({sums}, {size});")

    def _store_scalars(self) -> None:
        for i, parts in enumerate(self.graph.results):
            number = len(self._inputs) + i
            for part, node in enumerate(() if parts[0].shape else parts):
                place, value = f"i64({part})", self.name(node)
                if self._spacings[number].is_summed:
                    self._add(number, place, value)
                else:
                    self.line(
                        f"at{EACH}.store({self._typed_port(number, 'true')}, {place}, {value});"
                    )
