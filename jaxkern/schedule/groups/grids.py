"""Gives each nest of one large item a GPU's whole grid. Blocks cannot meet, so each is a kernel."""

import math
from collections.abc import Sequence

from jaxkern.frontend.program import Layout
from jaxkern.ir.attributes import Nest, Part
from jaxkern.ir.graph import Graph, Node, Port, flattened, ordered
from jaxkern.ir.loops import WARP
from jaxkern.ir.ops import Op, is_half
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.dependence import free_axes
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.on_threads import Job
from jaxkern.schedule.groups.threads import by_warps, copies_of
from jaxkern.schedule.target import ThreadTarget
from jaxkern.schedule.task import Array

# The entries of an array that every block may make for itself.
_MOST_REPEATED = 1024


def writes_alone(x: Node) -> bool:
    """Whether it writes one entry of a large array, and so is a kernel of one block."""
    return x.writes and math.prod(x.shape) > _MOST_REPEATED


def _maker(x: Node) -> Node | None:
    """The nest or the write whose kernel gives it, if it has one."""
    if x.op is Op.GET and x.args[0].op is Op.NEST:
        return x.args[0]
    return x if writes_alone(x) else None


def fits_grids(graph: Graph) -> bool:
    """Whether all that lies between its nests is scalar work, which each kernel can do again."""
    made = set[Node]()
    for x in graph.nodes():
        starts = x.starts if x.region else x.args[:1] * (x.writes)
        if x.op is Op.NEST or writes_alone(x):
            if x.region and not _is_spread(x.attr):
                return False
            if not all(y.is_ambient or y in made for y in starts):
                return False
        elif any(y.op is Op.NEST for y in flattened([x])) or any(
            (y in made and y.shape) or math.prod(y.shape) > _MOST_REPEATED for y in starts
        ):
            return False
        made.update([x] * bool(_maker(x)))
    return bool(made)


def _is_spread(nest: Nest) -> bool:
    return (nest.traits.along is not None or by_warps(nest)) and not nest.traits.is_running


def jobs_of(item: Item, target: ThreadTarget) -> tuple[list[Job], list[list[Array]]]:
    """Its kernels, and the parts of its results. The last kernel gives whatever no other does."""
    graph, arrays = item.graph, dict[Node, Array]()
    results = [x for x in graph.nodes() if _maker(x)]
    makers = (x for x in graph.nodes() if x.op is Op.NEST or writes_alone(x))
    cuts = [_Cut(item, [y for y in results if _maker(y) is x], x) for x in makers]
    if rest := [x for x in dict.fromkeys(graph.roots) if not _maker(x)]:
        cuts.append(_Cut(item, rest, None))
    return [x.job(arrays, target) for x in cuts], [[arrays[x] for x in y] for y in graph.results]


class _Cut(Rewriter):
    """The part of a graph that gives some nodes, with earlier kernels' results as operands."""

    def __init__(self, item: Item, makes: Sequence[Node], maker: Node | None) -> None:
        super().__init__(item.graph)
        self._item, self._makes, self._maker = item, makes, maker

    def starts(self, node: Node) -> list[Node]:
        if node is not self._maker:
            return super().starts(node)
        given = zip(node.attr.carries, node.args[1:], strict=False)
        return [
            self.b.fresh(Op.EMPTY, x.dtype, x.shape) if x.shape else self.value(y) for x, y in given
        ]

    def write(self, x: Node) -> Node:
        if x is not self._maker:
            return super().write(x)
        mask, value, *index = self.values(x.args[1:])
        return self.b.write(x.op, self.b.fresh(Op.EMPTY, x.dtype, x.shape), mask, value, index)

    def _is_earlier(self, x: Node) -> bool:
        return _maker(x) not in (None, self._maker)

    def job(self, arrays: dict[Node, Array], target: ThreadTarget) -> Job:
        """It adds those that it makes to the arrays of the earlier ones."""
        old, makes, maker = self.old, self._makes, self._maker
        nest, nodes = maker if maker and maker.region else None, ordered(makes, self._is_earlier)
        reads = list(dict.fromkeys(y for x in nodes for y in x.args if self._is_earlier(y)))
        for i, x in enumerate(reads, len(old.inputs)):
            self.known[x] = self.b.node(Op.INPUT, x.dtype, attr=Part(i), shape=x.shape)
        self.body(nodes, makes)
        starts = [maker.args[1 + x.attr if nest else 0] for x in makes] if maker else []
        seeds = {i: x for i, x in enumerate(starts) if x.shape and x.op is not Op.EMPTY}
        halves = {
            x: port.dtype
            for port, (x, *_) in zip(old.outputs, old.results, strict=True)
            if is_half(port.dtype) and x.shape
        }
        outputs = tuple(
            Port(halves.get(x, x.dtype) if i not in seeds else x.dtype, shape=x.shape)
            for i, x in enumerate(makes)
        )
        inputs = (*old.inputs, *(Port(x.dtype, shape=x.shape) for x in reads))
        graph = Graph(inputs, outputs, tuple((x,) for x in self.values(makes)))
        threads = _threads(nest, target) if nest else target.least_threads

        def array(x: Node | Port) -> Array:
            return Array(x.dtype, Layout((), self._item.shape, x.shape))

        totals = {i: x.attr for i, x in enumerate(makes) if not x.shape}
        folds = {i: nest.attr.traits.folds[k] for i, k in totals.items()} if nest else {}
        started = {i: arrays.get(x) or array(x) for i, x in seeds.items()}
        arrays.update(zip(makes, map(array, outputs), strict=True))
        given = [*self._item.arrays[: len(old.inputs)], *(arrays[x] for x in (*reads, *makes))]
        return Job(Item(graph, self._item.shape, given), threads, bool(nest), folds, started)


def _threads(node: Node, target: ThreadTarget) -> int:
    """Steps are taken together only as far as that leaves the machine full."""
    nest, block = node.attr, target.grid_threads
    lanes = math.prod(nest.shape[k] for k in free_axes(nest)) * (WARP if by_warps(nest) else 1)
    copies = min(copies_of(nest, target.groups), max(lanes // target.busy_threads, 1))
    most = target.many_blocks * block if any(nest.traits.folds) else target.most_grid_threads
    return min(-(-lanes // (copies * block)) * block, most)
