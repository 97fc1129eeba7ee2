"""A CPU's kernel of elements or rows: a loop over lanes for each pass. It holds no shape."""

import dataclasses
from collections.abc import Sequence

from jaxkern.ir.code import variable
from jaxkern.ir.graph import Graph, Node, cost, flattened
from jaxkern.ir.loops import (
    Buffer,
    Fetch,
    Kernel,
    Kind,
    Loop,
    Place,
    Prefetch,
    Store,
    Total,
    Use,
    Value,
    Vectors,
)
from jaxkern.ir.memory import Memory, Storage
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op
from jaxkern.ir.passes import Pass, passes_of, varying_nodes
from jaxkern.schedule.lanes.vectors import VectorStatements, together
from jaxkern.schedule.target import VectorTarget, climb


def hoist_scalars(graph: Graph, scalars: Sequence[bool], target: VectorTarget) -> Graph:
    """Marks the operands that have one element as one for a row, if much depends on them alone."""
    if all(scalars) or not any(scalars):
        return graph
    pairs = zip(graph.inputs, scalars, strict=True)
    inputs = tuple(dataclasses.replace(port, per_row=is_scalar) for port, is_scalar in pairs)
    hoisted = dataclasses.replace(graph, inputs=inputs)
    varying = varying_nodes(hoisted)
    saved = cost(node for node in hoisted.nodes() if node not in varying)
    return hoisted if saved >= target.worth_hoisting else graph


def sweep_rows(graph: Graph, rowwise: bool, target: VectorTarget) -> Kernel:
    return _Sweeps(graph, target).kernel(rowwise)


class _Sweeps(VectorStatements):
    def __init__(self, graph: Graph, target: VectorTarget) -> None:
        arguments = [
            Buffer(Place.GLOBAL, port.dtype, None, use, None, port.per_row)
            for ports, use in ((graph.inputs, Use.READ), (graph.outputs, Use.WRITE))
            for port in ports
        ]

        # The runtime may put a row in each lane, and then a row's own values differ too.
        def differs(x: Node) -> bool:
            return x.op in (Op.INPUT, Op.INDEX, Op.REDUCE)

        super().__init__(graph, Memory(graph, varying_nodes(graph)), differs, arguments, target)
        self._passes = passes_of(graph, target.worth_keeping)
        self._kept: dict[Node, Buffer] = {}

    def kernel(self, rowwise: bool) -> Kernel:
        *reducing, storing = self._passes
        for each in reducing:
            self.compute(each.before)
            self._reduce(each)
        self.compute(storing.before)
        if not all(port.per_row for port in self.graph.outputs):
            self._map(storing, 1 if rowwise else together(storing.body, self.target))
        self._store(per_row=True)
        work = sum(cost(each.body) + len(each.reductions) for each in self._passes)
        return Kernel(self.arguments, self.code.body, Vectors(self.widest, None, work, rowwise))

    def source(self, node: Node) -> Value:
        if node.op is not Op.INPUT:
            return self.code.op(node.op, node.dtype)
        return self.code.load(self.arguments[node.attr.port], Offset((), node.attr.part), True)[0]

    def result(self, storage: Storage) -> None:
        return None

    def _reduce(self, each: Pass) -> None:
        with self.side_by_side(1) as body:
            self._sweep(each)
            totals = tuple(
                Total(variable(x.dtype, True), x.attr, self.value(x.args[0]))
                for x in each.reductions
            )
        self.known.update(zip(each.reductions, (x.result for x in totals), strict=True))
        ways = self._ways(each)
        self.code.add(Loop(Kind.LANES, body, totals=totals, unroll=ways or 1, peeled=bool(ways)))

    def _map(self, each: Pass, copies: int) -> None:
        """Loops in the body set `copies`. Without them, vectors interleave only in a long chain."""
        ways = 0
        if copies == 1:
            copies = self._abreast(each)
            ways = 1 if copies > 1 else min(self._ways(each), self.target.unrolled_stores)
        with self.side_by_side(copies) as body:
            self._sweep(each)
            self._store(per_row=False)
        self.code.add(
            Loop(Kind.LANES, body, unroll=ways or 1, interleave=copies, peeled=bool(ways))
        )

    def _ways(self, each: Pass) -> int:
        """How many whole vectors one turn takes. With 0, the tail's masked body serves them all."""
        if len(self._passes) > self.target.unrolled_passes:
            return 0
        if any(x.region or x.shape for x in each.body):
            return 0
        return climb(self.target.unrolling, cost(each.body) + 2 * len(each.reductions), 0)

    def _abreast(self, each: Pass) -> int:
        if len(self._passes) > self.target.unrolled_passes:
            return 1
        is_chain = cost(each.body) in self.target.long_chain
        return (
            self.target.abreast
            if is_chain and not any(x.shape for x in flattened(each.body))
            else 1
        )

    def _sweep(self, each: Pass) -> None:
        for node in each.recalls:
            (self.known[node],) = self.code.load(self._kept[node], Offset(), node in self.varying)
        self.compute(each.body)
        if each is max(self._passes[:-1] or self._passes, key=lambda x: cost(x.body)):
            self._prefetch(each)
        for node in each.keeps:
            start, room = sum(x.room for x in self._kept.values()), self.bytes_of(node.dtype)
            self._kept[node] = Buffer(Place.ROW, node.dtype, 1, start=start, room=room)
            self.code.add(Store((self.value(node),), self._kept[node], Offset()))

    def _prefetch(self, each: Pass) -> None:
        """Memory is idle in the costliest pass, unless that fetches what later ones will touch."""
        later = {Use.READ: Fetch.NEXT_ROW, Use.WRITE: Fetch.OUTPUT}
        wanted = tuple(
            (x, later[x.use] if each.reductions else Fetch.AHEAD)
            for x in self.arguments
            if not x.per_row
        )
        is_hidden = cost(each.body) >= self.target.hides_prefetch
        if wanted and (is_hidden or each.reductions):
            self.code.add(Prefetch(wanted, always=is_hidden))

    def _store(self, per_row: bool) -> None:
        outputs = self.arguments[len(self.graph.inputs) :]
        for buffer, parts in zip(outputs, self.graph.results, strict=True):
            if buffer.per_row == per_row:
                self.code.add(Store(tuple(map(self.value, parts)), buffer, Offset()))
