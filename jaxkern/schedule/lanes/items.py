"""A CPU's kernel of items that are arrays: one loop, with an item in each lane."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkern.errors import Unsupported
from jaxkern.frontend.program import Layout
from jaxkern.ir.graph import Graph, Node, Shape, buffers_read, cost, flattened, ordered
from jaxkern.ir.loops import (
    Buffer,
    Kernel,
    Kind,
    Loop,
    Place,
    Store,
    Sum,
    Use,
    Value,
    Vectors,
    is_varying,
)
from jaxkern.ir.memory import Storage, memory_of
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import I32, Form, Op
from jaxkern.schedule.lanes.vectors import VectorStatements, together
from jaxkern.schedule.statements import View
from jaxkern.schedule.target import VectorTarget


@dataclasses.dataclass(frozen=True)
class Domain:
    """A call's domain in as few axes as can be. Lanes run along the last.

    Attributes:
      tables: the constants that are passed after the operands.
      layouts: those of the operands, the tables and the results.
      strides: for each of those, along each axis.
    """

    shape: Shape
    tables: Sequence[Node]
    layouts: Sequence[Layout]
    strides: Sequence[Shape]


def passed_tables(graph: Graph, longer_than: int) -> list[Node]:
    tables = (x for x in buffers_read(graph.nodes()) if x.op is Op.TABLE)
    return [x for x in tables if x.attr.values.size > longer_than]


def choose_lanes(
    shape: Shape,
    operands: Sequence[Layout],
    results: Sequence[Layout],
    tables: Sequence[Node],
    target: VectorTarget,
) -> Domain:
    layouts = [*operands, *(Layout((), (1,) * len(shape), x.shape) for x in tables), *results]
    axes: list[tuple[int, Shape]] = []
    columns = zip(*(x.domain_strides for x in layouts), strict=True)
    for size, strides in zip(shape, columns, strict=True):
        if axes and axes[-1][1] == tuple(size * n for n in strides):
            size *= axes.pop()[0]
        if size != 1:
            axes.append((size, strides))
    axes = axes or [(1, (0,) * len(layouts))]
    if axes[-1][0] < target.long_run:
        axes.sort(key=lambda axis: axis[0])
    sizes, along = zip(*axes, strict=True)
    return Domain(sizes, tables, layouts, list(zip(*along, strict=True)))


class ItemArguments:
    """An item's part of each argument of a CPU's kernel.

    Attributes:
      results: that of each storage that is a result.
    """

    def __init__(self, graph: Graph, domain: Domain, summed: Sequence[bool]) -> None:
        """`summed` is for each result."""
        count = len(graph.inputs) + len(domain.tables)
        uses = [Use.READ] * count + [Use.SUM if flag else Use.WRITE for flag in summed]
        dtypes = (x.dtype for xs in (graph.inputs, domain.tables, graph.outputs) for x in xs)
        self._graph, self._views = (
            graph,
            list(map(_argument, dtypes, uses, domain.layouts, domain.strides)),
        )
        self.buffers = [x.buffer for x in self._views]
        self.tables = dict(zip(domain.tables, self._views[len(graph.inputs) :], strict=False))
        self.outputs = self._views[count:]
        self.results = {
            storage: _part(self.outputs[i], part)
            for storage, (i, part) in memory_of(graph).results().items()
        }

    def array(self, node: Node) -> View:
        """An operand's, or that of a table that is passed."""
        return self.tables.get(node) or _part(self._views[node.attr.port], node.attr.part)

    def scalar_results(self) -> Iterator[tuple[View, int, Node]]:
        for view, parts in zip(self.outputs, self._graph.results, strict=True):
            yield from ((view, part, x) for part, x in enumerate(parts) if not x.shape)


def item_in_each_lane(
    graph: Graph, domain: Domain, summed: Sequence[bool], target: VectorTarget
) -> Kernel:
    return _Items(graph, domain, ItemArguments(graph, domain, summed), target).kernel()


class _Items(VectorStatements):
    def __init__(
        self, graph: Graph, domain: Domain, given: ItemArguments, target: VectorTarget
    ) -> None:
        def differs(x: Node) -> bool:
            return x.op is Op.INPUT and given.buffers[x.attr.port].step != 0

        super().__init__(graph, memory_of(graph), differs, given.buffers, target)
        self._domain, self._given = domain, given
        self._runs: dict[Node, list[Node]] = {}
        self._lane_sums: dict[Buffer, Buffer] = {}

    def kernel(self) -> Kernel:
        target, nodes = self.target, ordered(self.graph.roots, after=self.memory.after)
        group = self._group_bytes(cost(nodes))
        copies = min(together(nodes, target), max(group // target.widest_vector, 1))
        self._start_lane_sums()
        self._find_runs(nodes)
        with self.side_by_side(copies) as body:
            self.compute(nodes)
            for view, part, node in self._given.scalar_results():
                self.put(node, view.buffer, Offset((), part), self.value(node), None)
        peeled = copies * len(list(flattened(nodes))) <= target.peeled_operations
        self.code.add(Loop(Kind.LANES, body, interleave=copies, peeled=peeled))
        for output, sums in self._lane_sums.items():
            with self.code.loop(Kind.SERIAL, self.code.const(sums.size, I32)) as i:
                entry = Offset(((i, 1),))
                self.code.add(Sum(self.code.load(sums, entry, True)[0], output, entry))
        most = group if group < target.widest_vector else None
        return Kernel(self.arguments, self.code.body, Vectors(self.widest, most, cost(nodes)))

    def _group_bytes(self, work: int) -> int:
        """The most bytes that the lanes of a turn should have, so that few items waste few lanes.

        It stops growing where it no longer limits anything, so large batches share their code.
        """
        target, shape = self.target, self._domain.shape
        lanes = min(shape[-1], -(-math.prod(shape) // target.least_groups))
        pairs = zip(self.arguments, self._domain.layouts, self._domain.strides, strict=True)
        apart = [(x, layout, along[-1]) for x, layout, along in pairs if along[-1] > 1]
        entries = sum(math.prod(layout.before + layout.after) for _, layout, _ in apart)
        # Items that lie a large power of two apart share few sets of the cache.
        if work < target.hides_misses * max(entries, 1):
            for x, _, step in apart:
                pitch, way = step * x.dtype.itemsize, target.cache_way_bytes
                sets = way // math.gcd(pitch, way)
                lanes = min(lanes, max(target.cache_ways, sets * target.cache_ways // 2))
        wanted = 1 << (lanes * self.widest - 1).bit_length()
        most = target.widest_vector * target.together[0][1]
        return min(max(wanted, target.narrowest_vector), most)

    def source(self, node: Node) -> Value:
        view, inlined = self.array(node), node in self.inlined
        return self.code.load(view.buffer, view.start, node in self.varying, inlined=inlined)[0]

    def array(self, node: Node) -> View:
        is_passed = node.op is Op.INPUT or node in self._given.tables
        return self._given.array(node) if is_passed else super().array(node)

    def result(self, storage: Storage) -> View | None:
        return self._given.results.get(storage)

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = False) -> Offset:
        offset = super().offset(view, index, opens_sums)
        if is_varying(offset) and (view.buffer.size or 0) >= 2**31:
            raise Unsupported(
                "it reads at traced positions in an array of over 2**31 entries", "split it"
            )
        return offset

    def _access(self, node: Node) -> tuple[View, Sequence[Node]] | None:
        """The array and the index of a load or a write, if it is to an argument."""
        if node.op.spec.form is Form.WRITE and (view := self.result(self.memory.home[node])):
            return view, node.args[3:]
        if node.op is Op.LOAD and (
            node.args[0].op is Op.INPUT or node.args[0] in self._given.tables
        ):
            return self.array(node.args[0]), node.args[1:]
        return None

    def goes_by_lanes(self, node: Node) -> bool:
        if node.op is Op.INPUT:
            return not node.shape and _is_strided(self.array(node))
        is_strided = (access := self._access(node)) and _is_strided(access[0])
        return super().goes_by_lanes(node) or bool(
            is_strided and self._runs.get(node, [node])[0] is node
        )

    def _find_runs(self, nodes: Sequence[Node]) -> None:
        """Neighbouring entries of an item are loaded and stored together, and transposed."""
        accesses: dict[tuple[Buffer, object], dict[Node, Offset]] = collections.defaultdict(dict)
        for node in nodes:
            if node.op in (Op.FOR, Op.WHILE):
                self._find_runs(node.attr.nodes)
            if not (access := self._access(node)) or node.op is Op.ACCUMULATE:
                continue
            view, index = access
            is_uniform = not any(x in self.varying for x in index)
            if is_uniform and _is_strided(view) and view.buffer.real.itemsize >= 4:
                offset = view.start + offset_of(index, view.strides)
                alike = offset.terms if node.op is Op.LOAD else view.start
                accesses[view.buffer, alike][node] = offset
        for (buffer, _), offsets in accesses.items():
            if is_read := buffer.use is Use.READ:
                offsets = dict(sorted(offsets.items(), key=lambda item: item[1].constant))
            for run in _runs(offsets, self.target.run_bytes // buffer.real.itemsize):
                # A store can wait for its run only if no other store comes in between.
                is_chain = all(x.args[0] is last for last, x in itertools.pairwise(run))
                if is_read or (is_chain and all(x.args[1].op is Op.CONST for x in run)):
                    self._runs.update(dict.fromkeys(run, run))

    def load(self, node: Node) -> Value:
        run = self._runs.get(node, [node])
        if not (access := self._access(run[0])):
            return super().load(node)
        view, index = access
        offset = self.offset(view, index)
        varying, inlined = node in self.varying, run[0] in self.inlined
        values = self.code.load(view.buffer, offset, varying, len(run), inlined)
        self.known.update(zip(run, values, strict=True))
        return self.known[node]

    def write(self, node: Node) -> None:
        if not (run := self._runs.get(node)):
            super().write(node)
        elif node is run[-1]:
            view, values = self.view(node), tuple(self.value(x.args[2]) for x in run)
            offset = self.offset(view, run[0].args[3:])
            self.code.add(Store(values, view.buffer, offset, inlined=run[0] in self.inlined))

    def put(self, node: Node, buffer: Buffer, offset: Offset, x: Value, mask: Value | None) -> None:
        if buffer.use is Use.SUM:
            self.code.add(Sum(x, self._lane_sums.get(buffer, buffer), offset, mask))
        elif buffer.place is Place.GLOBAL and not node.shape:
            self.code.add(Store((x,), buffer, offset, inlined=True))
        else:
            super().put(node, buffer, offset, x, mask)

    def _start_lane_sums(self) -> None:
        """Adding across lanes is slow, so it is left until a call's last group is done."""
        accesses = filter(None, map(self._access, flattened(self.top)))
        scattered = {x.buffer for x, index in accesses if any(i in self.varying for i in index)}
        for view, (result, *_) in zip(self._given.outputs, self.graph.results, strict=True):
            buffer, size = view.buffer, math.prod(result.shape) * view.buffer.parts
            is_dense = buffer.size == size and 0 < size <= self.target.lane_sums
            if buffer.use is Use.SUM and not buffer.step and is_dense and buffer not in scattered:
                sums = self.allocate(storage := Storage(result.dtype, (size,)))
                self.fill(sums, None, storage)
                self._lane_sums[buffer] = sums.buffer


def _argument(dtype: np.dtype, use: Use, layout: Layout, along: Shape) -> View:
    buffer = Buffer(Place.GLOBAL, dtype, 0, use)
    shape, strides = layout.before + layout.after, layout.item_strides
    span = 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    buffer.size, buffer.step = span * buffer.parts, along[-1] * buffer.parts
    return View(buffer, tuple(n * buffer.parts for n in strides))


def _part(view: View, part: int) -> View:
    return View(view.buffer, view.strides, Offset((), part))


def _is_strided(view: View) -> bool:
    """Whether the lanes' entries are neither one and the same, nor neighbours."""
    return (view.buffer.step or 0) > 1


def _runs(offsets: dict[Node, Offset], longest: int) -> Iterator[list[Node]]:
    """Cuts accesses, in their order, into runs of two or more neighbouring entries."""
    found: list[list[Node]] = []
    for node, offset in offsets.items():
        if found and len(found[-1]) < longest and offset == offsets[found[-1][-1]] + 1:
            found[-1].append(node)
        else:
            found.append([node])
    return (run for run in found if len(run) > 1)
