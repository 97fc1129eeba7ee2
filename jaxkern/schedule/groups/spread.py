"""Which nodes of an item's graph differ between the items that are to be joined."""

import collections
from collections.abc import Sequence

from jaxkern.frontend.batches import long_axes
from jaxkern.frontend.program import Axes, Layout
from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node, Shape, buffers_read, flattened, ordered
from jaxkern.ir.ops import BOOL, Op
from jaxkern.schedule.groups.dependence import arrays_of, index_of


def read_by(x: Node) -> Sequence[Node]:
    """Less the mask that a nest runs under, of which only what all items share is kept."""
    return x.args[x.op is Op.NEST and x.args[0].dtype == BOOL :]


def holds_arrays(x: Node) -> bool:
    """Whether it is a loop that stays outside the nests over items."""
    if x.op not in (Op.FOR, Op.WHILE):
        return False
    return any(y.shape or y.op is Op.NEST for y in (*x.attr.carries, *flattened(x.attr.nodes)))


class Spread:
    """The batch axes of each node outside the nests. All versions of a buffer have the same.

    Attributes:
      users: those of each such node, with None for a body's or the graph's result.
    """

    def __init__(self, graph: Graph, shape: Shape, layouts: Sequence[Layout]) -> None:
        self.shape, self._layouts, self._arrays = shape, layouts, arrays_of(graph)
        given = zip(graph.results, layouts[len(graph.inputs) :], strict=True)
        self._results = {self._key(x): layout for parts, layout in given for x in parts}
        # Each item writes to a result, even if they all have the same to write.
        self._axes = dict.fromkeys(self._results, frozenset(long_axes(shape)))
        self.users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        self._find_users(graph.nodes(), graph.roots)
        before = None
        while before != (before := dict(self._axes)):
            self._through(graph.nodes())

    def _key(self, x: Node) -> Node:
        return self._arrays.get(x, x)

    def of(self, *nodes: Node) -> Axes:
        found = set[int]()
        for x in nodes:
            if x.op is Op.INPUT:
                found.update(long_axes(self._layouts[x.attr.port].domain))
            elif not x.is_ambient:
                found.update(self._axes.get(self._key(x), ()))
        return tuple(sorted(found))

    def is_result(self, x: Node) -> bool:
        return self._key(x) in self._results

    def held(self, x: Node) -> tuple[int, Axes]:
        """Where an array's batch axes start, and which they are. A sum lacks some."""
        layout = self._layouts[x.attr.port] if x.op is Op.INPUT else self._results.get(self._key(x))
        return (len(layout.before), long_axes(layout.domain)) if layout else (0, self.of(x))

    def shape_of(self, x: Node) -> Shape:
        lead, axes = self.held(x)
        return (*x.shape[:lead], *(self.shape[d] for d in axes), *x.shape[lead:])

    def summed_inside(self, x: Node, nest: Nest) -> Axes:
        """The axes of a nest's sums, if the items along them all add to the same entries."""
        axes = tuple(d for d in self.of(x) if d not in self.held(nest.results[0])[1])
        inner, every = set(nest.nodes), flattened(nest.nodes if axes else ())
        writes = [y for y in every if y.writes and self.is_result(y)]
        index = [i for y in writes for i in index_of(y)]
        read = (z for y in flattened(ordered(index, lambda y: y not in inner)) for z in y.args)
        if inner.issuperset(writes) and set(axes).isdisjoint(self.of(*index, *read)):
            return axes
        assert all(y.op is Op.ACCUMULATE for y in writes), "items would write over each other"
        return ()

    def _find_users(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        for x in nodes:
            for arg in x.args:
                self.users[arg].append(x)
            if holds_arrays(x):
                self._find_users(x.attr.nodes, x.attr.roots)
        for x in roots:
            self.users[x].append(None)

    def _add(self, x: Node, *sources: Node) -> None:
        if not x.is_ambient and (axes := self.of(x, *sources)):
            self._axes[self._key(x)] = frozenset(axes)

    def _through(self, nodes: Sequence[Node]) -> None:
        for x in nodes:
            if holds_arrays(x):
                loop = x.attr
                for flow in zip(loop.carries, x.starts, loop.results, strict=True):
                    self._add(*flow)
                self._add(loop.head, x.args[0], loop.test or loop.head)
                self._through(loop.nodes)
            elif x.op is Op.GET and holds_arrays(x.args[0]):
                self._add(x, x.args[0].attr.carries[x.attr])
            else:
                self._add(x, *read_by(x), *buffers_read([x]))
                for carry in x.attr.carries if x.op is Op.NEST else ():
                    self._add(carry, x)
                    self._add(x, carry)
