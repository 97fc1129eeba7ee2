"""Writes the chosen axes into a graph: each buffer's order, and each nest's axis for lanes."""

from collections.abc import Sequence
from typing import TypeVar

from jaxkern.ir.attributes import Traits
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.ops import I32, Op
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.axes import Axes

T = TypeVar("T")


def lay_out(graph: Graph, axes: Axes) -> Graph:
    return _Layouts(graph, axes).graph()


def _with_last(entries: Sequence[T], axis: int | None) -> tuple[T, ...]:
    return (*entries,) if axis is None else (*entries[:axis], *entries[axis + 1 :], entries[axis])


class _Layouts(Rewriter):
    def __init__(self, graph: Graph, axes: Axes) -> None:
        super().__init__(graph)
        self._axes = axes
        self._copies: dict[tuple[Node, int], Node] = {}

    def _like(self, x: Node, new: Node, model: Node) -> Node:
        """An empty buffer is one node for all arrays of its shape, so each user lays it out."""
        if not x.is_ambient or not x.shape:
            return new
        if self._axes.is_result(model):
            # Two results whose nests turn out alike must still be two.
            return self.b.fresh(x.op, x.dtype, x.shape)
        axis = self._axes.last_of(model)
        return self.b.node(x.op, x.dtype, shape=_with_last(x.shape, axis))

    def starts(self, node: Node) -> list[Node]:
        return list(map(self._like, node.args[1:], super().starts(node), node.attr.carries))

    def step(self, node: Node, positions: Sequence[Node], carries: Sequence[Node]) -> list[Node]:
        region, results = node.attr, super().step(node, positions, carries)
        if carries:
            results[-len(carries) :] = map(
                self._like, region.results, results[-len(carries) :], region.carries
            )
        return results

    def nest(self, x: Node) -> list[Node]:
        along = self._axes.along.get(x.attr)
        return self.remade(x, x.attr.shape, lambda *args: self.step(x, *args), along=along)

    def write(self, x: Node) -> Node:
        buffer, mask, value, *index = self.values(x.args)
        index = list(_with_last(index, self._axes.last_of(x)))
        return self.b.write(x.op, self._like(x.args[0], buffer, x), mask, value, index)

    def load(self, x: Node) -> Node:
        buffer, *index = self.values(x.args)
        last = self._axes.last_of(x.args[0])
        index = list(_with_last(index, last))
        if (axis := self._axes.packed.get(x)) is None:
            return self.b.load(buffer, index)
        axis = _with_last(range(len(index)), last).index(axis)
        if (buffer, axis) not in self._copies:
            self._copies[buffer, axis] = copy_of(self.b, buffer, axis, has_lanes=True)
        return self.b.load(self._copies[buffer, axis], _with_last(index, axis))


def copy_of(b: Builder, array: Node, axis: int, has_lanes: bool = False) -> Node:
    """A copy with this axis last. It reads nothing else, so it leaves all loops that it can."""
    shape = _with_last(array.shape, axis)
    sizes = tuple(n for n in shape if n != 1)

    def step(axes: Sequence[Node], buffers: list[Node]) -> list[Node]:
        rest = iter(axes)
        index = [b.const(0, I32) if n == 1 else next(rest) for n in shape]
        entry = b.load(array, [*index[:axis], index[-1], *index[axis:-1]])
        return [b.write(Op.STORE, buffers[0], b.true, entry, index)]

    traits = Traits((None,), along=len(sizes) - 1 if has_lanes else None)
    return b.nest(sizes, b.true, [b.fresh(Op.EMPTY, array.dtype, shape)], step, traits)[0]
