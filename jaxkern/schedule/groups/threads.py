"""A GPU's loops for each nest: its steps go to threads, or to warps that share a fold."""

import functools
import math
from collections.abc import Sequence

from jaxkern.ir.attributes import Nest, Sharing
from jaxkern.ir.graph import Graph, Node, cost, flattened
from jaxkern.ir.loops import WARP
from jaxkern.ir.ops import I32, Op
from jaxkern.schedule.groups.dependence import free_axes
from jaxkern.schedule.groups.lowering import Lowering, State, Totals
from jaxkern.schedule.target import GroupTarget, climb


def spread(graph: Graph, threads: int, target: GroupTarget, is_grid: bool) -> Graph:
    """If the threads are a whole grid's, they cannot meet: a total is left as one for each warp."""
    return _Threads(graph, threads, target, is_grid).graph()


def by_warps(nest: Nest) -> bool:
    """Whether each of its steps has a warp, for the nests inside it."""
    inner = (x.attr.traits for x in flattened(nest.nodes) if x.op is Op.NEST)
    has_steps = bool(free_axes(nest)) and not (nest.traits.in_order or nest.traits.is_running)
    return has_steps and nest.traits.along is None and any(x.along is not None for x in inner)


def copies_of(nest: Nest, target: GroupTarget) -> int:
    """The steps that a thread takes together, to share their loads or to have several in flight."""
    inner = [x.attr for x in nest.nodes if x.op is Op.NEST]
    if len(free_axes(nest)) < len(nest.shape) or nest.traits.is_running:
        return 1
    if not inner:
        return (
            1
            if any(x.region for x in nest.nodes)
            else climb(target.sets_of_totals, cost(nest.nodes), 1)
        )
    if not all(all(x.traits.folds) for x in inner):
        return 1
    most = climb(target.tiles, sum(cost(x.nodes) for x in inner), 1)
    return max(min(most, target.merged_totals // sum(len(x.carries) for x in inner)), 1)


class _Threads(Lowering):
    def __init__(self, graph: Graph, threads: int, target: GroupTarget, is_grid: bool) -> None:
        super().__init__(graph, WARP)
        self._target, self._is_grid, self._threads = target, is_grid, threads
        self._thread = self.b.lane(threads)
        # Where a warp takes each step: the one of its threads that writes.
        self._writer = self.b.true
        self._in_warps = False

    def lane(self) -> Node:
        return self.b(Op.AND, self._thread, WARP - 1) if self._threads > WARP else self._thread

    def write(self, x: Node) -> Node:
        outer, self.mask = self.mask, self.b(Op.AND, self.mask, self._writer)
        new, self.mask = super().write(x), outer
        return new

    def inner_nest(self, x: Node) -> list[Node]:
        writer = self._writer
        self._writer = writer if x.attr.traits.along is None else self.b.true
        results = self.remade(
            x, x.attr.shape, lambda *args: self.step(x, *args), in_warp=self._in_warps
        )
        self._writer = writer
        return results

    def lowered(self, x: Node) -> list[Node]:
        b, nest, traits, totals = self.b, x.attr, x.attr.traits, Totals(self, x)
        self._in_warps, self._writer, sharing = traits.in_warp, b.true, Sharing.LANES
        if traits.along is not None and (traits.in_warp or traits.is_running):
            workers, own, sharing = WARP, self.lane(), Sharing.NOBODY if traits.in_warp else sharing
            # Each warp runs a scan that the whole block has.
            self._writer = b.true if traits.in_warp else b(Op.LT, self._thread, WARP)
        elif traits.along is not None:
            workers, own = self._threads, self._thread
        elif by_warps(nest) and not traits.in_warp:
            workers, own = self._threads // WARP, b(Op.DIV, self._thread, WARP)
            self._in_warps, self._writer = True, b(Op.EQ, self.lane(), 0)
        else:
            state = totals.guarded(functools.partial(self._in_turn, totals, nest, {}, b.true))
            return totals.results(state, totals.joined(state))
        state = totals.guarded(functools.partial(self._spread, totals, nest, workers, own), sharing)
        joined, self._writer = totals.joined(state), b.true
        return totals.results(
            state, [self._total(nest, *each) for each in zip(totals.ops, joined, strict=True)]
        )

    def _spread(self, totals: Totals, nest: Nest, workers: int, own: Node, state: State) -> State:
        b, axes = self.b, sorted(free_axes(nest), key=lambda k: k == nest.traits.along)
        size = math.prod(nest.shape[k] for k in axes)
        copies, (whole, left) = copies_of(nest, self._target), divmod(size, workers)

        def turn(first: int, count: int, i: Node, state: State) -> State:
            for k in range(count):
                flat = b(Op.ADD, b(Op.MUL, b(Op.ADD, b(Op.MUL, i, count), first + k), workers), own)
                rest, index = b.clamp(flat, size - 1), {}
                for d in reversed(axes):
                    outer = b(Op.DIV, rest, nest.shape[d])
                    rest, index[d] = outer, b(Op.SUB, rest, b(Op.MUL, outer, nest.shape[d]))
                state = self._in_turn(totals, nest, index, b(Op.LT, flat, size), state)
            return state

        count = whole // copies if whole + bool(left) > copies else 0
        state = totals.loop(count, state, functools.partial(turn, 0, copies), copies)
        return turn(count * copies, whole - count * copies + bool(left), b.const(0, I32), state)

    def _in_turn(
        self, totals: Totals, nest: Nest, index: dict[int, Node], mask: Node, state: State
    ) -> State:
        """The loops along the axes that have no position yet."""
        if not (rest := [k for k in range(len(nest.shape)) if k not in index]):
            return totals.step(state, [index[k] for k in sorted(index)], mask)

        def turn(i: Node, state: State) -> State:
            return self._in_turn(totals, nest, {**index, rest[0]: i}, mask, state)

        return totals.loop(
            nest.shape[rest[0]], state, turn, math.prod(nest.shape[k] for k in rest[1:])
        )

    def _total(self, nest: Nest, op: Op, x: Node) -> Node:
        b, traits, warps = self.b, nest.traits, self._threads // WARP
        if traits.along is not None and not traits.is_running:
            x = self.across(op, x, WARP)
        if traits.in_warp or warps == 1 or self._is_grid:
            return x
        if not traits.is_running:
            empty, warp = b.node(Op.EMPTY, x.dtype, shape=(warps,)), b(Op.DIV, self._thread, WARP)

            def give(_: Node, buffers: Sequence[Node]) -> list[Node]:
                return [b.write(Op.STORE, buffers[0], b(Op.EQ, self.lane(), 0), x, [warp])]

            (shares,) = b.for_loop(b.const(1, I32), [empty], give, sharing=Sharing.LANES)
            x = self.across(op, b.load(shares, [b(Op.AND, self._thread, warps - 1)]), warps)
        return b.node(Op.UNIFORM, x.dtype, x)
