"""Gives each nest the axes that suit it: it factors a flattened one, and unrolls the short ones."""

import math
from collections.abc import Sequence

import numpy as np

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node, flattened
from jaxkern.ir.offsets import offset_of
from jaxkern.ir.ops import I32, Op
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.dependence import accesses, is_parallel, moving_with
from jaxkern.schedule.groups.edges import edges
from jaxkern.schedule.groups.tiles import is_product
from jaxkern.schedule.target import GroupTarget


def _nests(graph: Graph) -> list[Nest]:
    """Those whose steps may be taken in any order."""
    nests = (x.attr for x in graph.every if x.op is Op.NEST)
    return [x for x in nests if is_parallel(x) and not x.traits.in_order]


def factor_axes(graph: Graph) -> Graph:
    """An axis that the body divides by `n`, as after a `ravel`, becomes two that it need not."""
    while factors := {x: found for x in _nests(graph) if (found := _factor(x))}:
        graph = _Factoring(graph, factors).graph()
    return graph


def _factor(nest: Nest) -> tuple[int, int] | None:
    for x in flattened(nest.nodes):
        if x.op in (Op.DIV, Op.SHR) and x.dtype.kind == "i" and x.args[1].op is Op.CONST:
            n = int(x.args[1].attr) if x.op is Op.DIV else 1 << int(x.args[1].attr)
            form = offset_of(x.args[:1], [1])
            for k, (axis, size) in enumerate(zip(nest.axes, nest.shape, strict=True)):
                is_plain = form.terms == ((axis, 1),) and 1 < n < size
                if is_plain and not (size % n or form.constant % n):
                    return k, n
    return None


class _Factoring(Rewriter):
    def __init__(self, graph: Graph, factors: dict[Nest, tuple[int, int]]) -> None:
        super().__init__(graph)
        self._factors = factors

    def nest(self, x: Node) -> list[Node]:
        if x.attr not in self._factors:
            return super().nest(x)
        b, shape, (k, n) = self.b, x.attr.shape, self._factors[x.attr]

        def step(axes: Sequence[Node], carries: list[Node]) -> list[Node]:
            whole = b(Op.ADD, b(Op.MUL, axes[k], n), axes[k + 1])
            return self.step(x, (*axes[:k], whole, *axes[k + 2 :]), carries)

        return self.remade(x, (*shape[:k], shape[k] // n, n, *shape[k + 1 :]), step)


def unroll_short_axes(graph: Graph, target: GroupTarget) -> Graph:
    """The components of a point, or a lattice's directions, then share their work in registers."""
    chosen = {x: found for x in _nests(graph) if (found := _short_axes(x, target))}
    return _Unrolling(graph, chosen).graph() if chosen else graph


def _short_axes(nest: Nest, target: GroupTarget) -> list[int]:
    size, found = len(list(flattened(nest.nodes))), list[int]()
    if is_product(nest, target):
        return found
    for k in sorted(range(len(nest.shape)), key=nest.shape.__getitem__)[:-1]:
        n, rest = nest.shape[k], math.prod(x for d, x in enumerate(nest.shape) if d not in found)
        may_gain = n <= target.short_axis and rest >= n * target.long_rest
        is_wanted = n <= target.tiny_axis or (may_gain and (edges(nest)[k] or _shares(nest, k)))
        if is_wanted and size * n <= target.unrolled_nodes:
            found.append(k)
            size *= n
    return found


def _shares(nest: Nest, k: int) -> bool:
    """Whether all the steps along an axis load some entry that changes along every other axis."""
    along = [moving_with(nest, d) for d in range(len(nest.shape))]
    loads = (x.node for x in accesses(nest) if not x.writes)
    return any(all((x in each) != (d == k) for d, each in enumerate(along)) for x in loads)


class _Unrolling(Rewriter):
    def __init__(self, graph: Graph, chosen: dict[Nest, list[int]]) -> None:
        super().__init__(graph)
        self._chosen = chosen

    def nest(self, x: Node) -> list[Node]:
        shape, short = x.attr.shape, self._chosen.get(x.attr, [])
        kept = [d for d in range(len(shape)) if d not in short]

        def step(axes: Sequence[Node], carries: list[Node]) -> list[Node]:
            for index in np.ndindex(*(shape[d] for d in short)):
                known = (self.b.const(i, I32) for i in index)
                places = dict(zip((*kept, *short), (*axes, *known), strict=True))
                carries = self.step(x, [places[d] for d in range(len(shape))], carries)
            return carries

        return self.remade(x, tuple(shape[d] for d in kept), step)
