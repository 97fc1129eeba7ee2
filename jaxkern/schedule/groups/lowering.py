"""Turns a graph's outermost nests into loops over lanes: the part that every machine shares."""

import abc
import functools
from collections.abc import Callable, Sequence

from jaxkern.frontend.folding import SUM_BLOCK
from jaxkern.ir.attributes import Nest, Sharing
from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.ops import BOOL, I32, Op, identity
from jaxkern.ir.rewriting import Rewriter

# A nest's buffers, and then one or more sets of its totals.
State = list[Node]
Turn = Callable[[Node, State], State]


class Lowering(Rewriter, abc.ABC):
    """The nests inside them are left for the next run.

    Attributes:
      width: how many lanes can exchange values.
      mask: the lanes whose writes count.
    """

    def __init__(self, graph: Graph, width: int) -> None:
        super().__init__(graph)
        self.width, self.mask = width, self.b.true
        self._is_inside = False
        self._running: dict[Node, Node | None] = {}

    @abc.abstractmethod
    def lowered(self, x: Node) -> list[Node]:
        """The results of a nest."""

    def nest(self, x: Node) -> list[Node]:
        if self._is_inside:
            return self.inner_nest(x)
        self._is_inside = True
        results = self.lowered(x) if x.args[0].dtype == BOOL else self._counted(x)
        self._is_inside = False
        return results

    def _counted(self, x: Node) -> list[Node]:
        count = self.b.clamp(self.value(x.args[0]), x.attr.most)
        return self.b.for_loop(count, self.starts(x), lambda i, totals: self.step(x, [i], totals))

    def inner_nest(self, x: Node) -> list[Node]:
        return super().nest(x)

    def write(self, x: Node) -> Node:
        buffer, mask, value, *index = self.values(x.args)
        return self.b.write(x.op, buffer, self.b(Op.AND, mask, self.mask), value, index)

    def node(self, x: Node) -> Node:
        if x not in self._running:
            return super().node(x)
        b, (earlier, term) = self.b, self.values(x.args)
        prefix = total = b.select(self.mask, term, b.const(identity(x.op, x.dtype), x.dtype))
        for distance in _distances(self.width):
            other, is_later = self.exchanged(total, distance), b(Op.AND, self.lane(), distance)
            prefix = b.select(b(Op.NE, is_later, 0), b(x.op, other, prefix), prefix)
            total = b(x.op, total, other)
        self._running[x] = b(x.op, earlier, total)
        return b(x.op, earlier, prefix)

    @abc.abstractmethod
    def lane(self) -> Node: ...

    def exchanged(self, x: Node, distance: int) -> Node:
        return self.b.node(Op.EXCHANGE, x.dtype, x, attr=distance)

    def across(self, op: Op, x: Node, lanes: int) -> Node:
        """The total of so many neighbouring lanes, with the same bits in each of them."""
        for distance in reversed(_distances(lanes)):
            x = self.b(op, x, self.exchanged(x, distance))
        return x

    def run_step(self, x: Node, positions: Sequence[Node], carries: State, mask: Node) -> State:
        """One step in the lanes of a mask."""
        nest, outer = x.attr, self.mask
        is_scan = nest.traits.is_running and nest.traits.along is not None
        flows = list(zip(nest.traits.folds, nest.results, carries, strict=True))
        self._running = dict.fromkeys(y for op, y, _ in flows if op and is_scan)
        self.mask = mask
        results = self.step(x, positions, carries)
        self.mask, scanned, self._running = outer, self._running, {}
        return [
            scanned.get(y) or (self.b.select(mask, new, old) if op else new)
            for new, (op, y, old) in zip(results, flows, strict=True)
        ]


def _distances(lanes: int) -> list[int]:
    return [1 << i for i in range(lanes.bit_length() - 1)]


class Totals:
    """The carries of one nest's loops. Several sets of totals keep an addition from waiting."""

    def __init__(self, lowering: Lowering, x: Node, sets: int = 1) -> None:
        self._lowering, self._b, self._node, self._sets = lowering, lowering.b, x, sets
        nest: Nest = x.attr
        folds, starts = nest.traits.folds, lowering.starts(x)
        self._buffers = [k for k, op in enumerate(folds) if not op]
        self._totals = [k for k, op in enumerate(folds) if op]
        self.ops = [op for op in folds if op]
        for op, k in zip(self.ops, self._totals, strict=True):
            is_neutral = starts[k].op is Op.CONST and starts[k].attr == identity(
                op, starts[k].dtype
            )
            assert is_neutral or nest.traits.in_order, "each lane would add the start to its total"
        self.start: State = [starts[k] for k in self._buffers + self._totals * sets]
        self.first = len(self._buffers)
        is_sum = [
            op is Op.ADD and starts[k].dtype.kind == "f"
            for k, op in zip(self._totals, self.ops, strict=True)
        ]
        self._sums = [
            self.first + i
            for i, flag in enumerate(is_sum * sets)
            if flag and not nest.traits.is_running
        ]

    def step(self, state: State, positions: Sequence[Node], mask: Node, way: int = 0) -> State:
        first = self.first + way % self._sets * len(self._totals)
        places = {k: i for i, k in enumerate(self._buffers)} | {
            k: first + i for i, k in enumerate(self._totals)
        }
        order, state = [places[k] for k in sorted(places)], list(state)
        results = self._lowering.run_step(self._node, positions, [state[i] for i in order], mask)
        for i, new in zip(order, results, strict=True):
            state[i] = new
        return state

    def joined(self, state: State) -> list[Node]:
        """Each total, from all its sets."""
        sets = [state[self.first + i :: len(self.ops)] for i in range(len(self.ops))]
        return [
            functools.reduce(functools.partial(self._b, op), xs)
            for op, xs in zip(self.ops, sets, strict=True)
        ]

    def results(self, state: State, totals: Sequence[Node]) -> list[Node]:
        found = dict(
            zip(self._buffers + self._totals, (*state[: self.first], *totals), strict=True)
        )
        return [found[k] for k in sorted(found)]

    def guarded(self, loops: Callable[[State], State], sharing: Sharing = Sharing.NOBODY) -> State:
        """Skips the loops unless the nest runs.

        It also keeps the writes together. Those of a constant edge would leave the loop around the
        nest, and each step of that would then start with a copy of the whole array.
        """
        b, runs = self._b, self._lowering.value(self._node.args[0])
        may_part = self._buffers and self._node.level
        if runs is b.true and sharing is Sharing.NOBODY and not may_part:
            return loops(self.start)
        assert runs.dtype == BOOL
        return b.for_loop(
            b.cast(runs, I32), self.start, lambda _, state: loops(state), sharing=sharing
        )

    def loop(self, count: int, state: State, turn: Turn, depth: int = 1) -> State:
        """`depth` is how many terms a turn adds to each total."""
        if self._sums and depth > SUM_BLOCK // 2:
            return self.loop(
                count, state, lambda i, state: self._afresh(state, functools.partial(turn, i))
            )
        if not self._sums or count * depth <= 2 * SUM_BLOCK:
            return self._b.for_loop(self._b.const(count, I32), state, turn)
        size = SUM_BLOCK // depth
        return self.loop(-(-count // size), state, self.block(count, size, turn), SUM_BLOCK)

    def block(self, count: int, size: int, turn: Turn) -> Turn:
        """A turn that takes `size` of these, or those that are left."""
        b = self._b

        def several(i: Node, state: State) -> State:
            first = b(Op.MUL, i, size)
            left = b(Op.MIN, b(Op.SUB, b.const(count, I32), first), size)
            return b.for_loop(
                left, state, lambda j, state: turn(b(Op.MIN, b(Op.ADD, first, j), count - 1), state)
            )

        return several

    def _afresh(self, state: State, more: Callable[[State], State]) -> State:
        new = more([self.start[i] if i in self._sums else x for i, x in enumerate(state)])
        return [self._b(Op.ADD, state[i], x) if i in self._sums else x for i, x in enumerate(new)]
