"""A CPU's loops for each nest: vectors along one axis, a body for each edge, and tasks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from jaxkern.frontend.folding import SUM_BLOCK
from jaxkern.ir.attributes import Nest, Sharing, Traits
from jaxkern.ir.graph import Graph, Node, flattened, has_tasks, in_tasks, steps_of
from jaxkern.ir.ops import I32, Op
from jaxkern.schedule.groups.dependence import accesses, free_axes
from jaxkern.schedule.groups.edges import edges
from jaxkern.schedule.groups.item import instructions, runs_of
from jaxkern.schedule.groups.lowering import Lowering, State, Totals, Turn
from jaxkern.schedule.groups.tiles import best_tile
from jaxkern.schedule.target import GroupTarget, climb

# A position along an axis, and the lanes that it is real in.
Slot = tuple[Node, Node]


def vectorise(graph: Graph, width: int, target: GroupTarget, has_threads: bool) -> Graph:
    return _Vectors(graph, width, target, has_threads).graph()


def widest_lane(graph: Graph) -> int:
    """The size of the widest type in any nest, which sets how many lanes a vector has."""
    inner = (y for x in graph.every if x.op is Op.NEST for y in x.attr.nodes)
    return max([I32.itemsize, *(x.dtype.itemsize for x in flattened(inner))])


def _work(nodes: Sequence[Node], width: int) -> int:
    """Rough instructions."""
    total = sum(map(instructions, nodes))
    for x in (x for x in nodes if x.region):
        along = x.attr.traits.along if x.op is Op.NEST else None
        total += -(-steps_of(x) // (1 if along is None else width)) * _work(x.attr.nodes, width)
    return total


def _shared_nests(graph: Graph, width: int, target: GroupTarget) -> set[Node]:
    """If one nest is worth it, so are the others in its loop, whose arrays then stay put.

    None is, if most of that loop is serial: its arrays would go back and forth between the cores.
    """
    nodes, found = graph.nodes(), set[Node]()
    loops = [[x] for x in nodes if x.region and x.op is not Op.NEST and not has_tasks(x)]
    taken = in_tasks(graph)
    for part in ([x for x in nodes if x.op is Op.NEST or has_tasks(x)], *loops):
        runs = (pair for pair in runs_of(part, inside_nests=False) if _may_be_shared(pair[0]))
        nests = [(x, count, _work([x], width)) for x, count in runs if x not in taken]
        shared = sum(count * work for _, count, work in nests if work >= target.least_shared)
        is_worth = any(work >= target.worth_sharing for *_, work in nests)
        if is_worth and shared >= max(target.shared_part * _work(part, width), target.worth_waking):
            found.update(x for x, *_ in nests)
    return found


def _may_be_shared(node: Node) -> bool:
    """Not around a traced count, as in a decomposition, where the next step waits for this one."""
    if node.op is not Op.NEST:
        return has_tasks(node)
    return not any(x.op is Op.NEST and x.args[0].dtype.kind == "i" for x in node.attr.nodes)


def sharers(graph: Graph, target: GroupTarget) -> int:
    """How many threads its costliest loop of tasks can keep busy."""
    shared = filter(has_tasks, graph.every)
    most = (min(max(2 * _work([x], 1) // target.worth_sharing, 2), x.attr.most) for x in shared)
    return max(most, default=0)


@dataclasses.dataclass
class _Axis:
    """One loop of a nest. It counts units, which are vectors or single positions.

    Attributes:
      cuts: where a unit's body is another than the last one's.
      copies: the units in a turn.
    """

    number: int
    size: int
    lanes: int
    cuts: Sequence[int] = ()
    copies: int = 1
    is_shared: bool = False

    @property
    def units(self) -> int:
        return -(-self.size // self.lanes)

    @property
    def turns(self) -> int:
        return -(-self.units // self.copies)

    def stretches(self) -> list[tuple[int, int]]:
        ends = sorted({0, *self.cuts, self.size // self.lanes, self.units})
        return list(itertools.pairwise(ends))


class _Plan:
    """A nest's loops, from the outermost."""

    def __init__(self, nest: Nest, width: int, target: GroupTarget, has_threads: bool) -> None:
        self._nest, self._target, along = nest, target, nest.traits.along
        self._width = width
        self.axes = [_Axis(k, n, width if k == along else 1) for k, n in enumerate(nest.shape)]
        self.axes.sort(key=lambda x: x.number == along)
        self.size, self.cost = len(list(flattened(nest.nodes))), max(_work(nest.nodes, width), 1)
        self.free, self.sets = free_axes(nest), 1
        self.has_loops = any(x.region for x in nest.nodes)
        if not nest.traits.in_order:
            self._tile()
            self._cut()
            if has_threads and not nest.traits.is_running:
                self._share()

    def _tile(self) -> None:
        """Steps that are taken together share the loops inside them, and what those load."""
        nest, last, target = self._nest, self.axes[-1], self._target
        inner = [x.attr for x in nest.nodes if x.op is Op.NEST and all(x.attr.traits.folds)]
        own = sum(map(bool, nest.traits.folds))
        has_maths = any(
            x.op.spec.is_maths and x.op.spec.cost > Op.DIV.spec.cost for x in nest.nodes
        )
        if inner and len(self.free) == len(self.axes):
            totals = sum(len(x.carries) for x in inner)
            most = climb(target.tiles, sum(_work(x.nodes, 1) for x in inner), 1)
            room = max(min(most, target.merged_totals // totals), 1)
            self._tile_of_totals(room)
        elif own and not nest.traits.is_running and last.lanes > 1:
            most = min(
                climb(target.sets_of_totals, self.cost // own, 1), target.merged_totals // own
            )
            self.sets = last.copies = max(min(most, last.units // 2), 1)
        elif not self.has_loops and last.lanes > 1 and (across := self._gathered_axis()):
            across.copies = min(target.gathered_run, across.size)
        if has_maths and not inner and not nest.traits.is_running and last.lanes > 1:
            last.copies = max(
                last.copies, min(climb(target.abreast, self.cost, 1), last.units // 2)
            )

    def _tile_of_totals(self, room: int) -> None:
        last, target = self.axes[-1], self._target
        if last.lanes == 1 or len(self.axes) == 1:
            widest = target.tile_side * (1 + (last.lanes > 1))
            last.copies = _even_share(last.units, min(room, widest))
            return
        axes = sorted(self.axes, key=lambda x: x.number)
        tile = best_tile(self._nest, [x.units for x in axes], room, target)
        rows = axes[tile.axis]
        rows.copies, last.copies = tile.height, tile.width
        # A panel of vectors then stays in the first cache, while the rows go by.
        if tile.height > 1:
            self.axes.sort(key=lambda x: x is rows)

    def _gathered_axis(self) -> _Axis | None:
        """One along which a gather's or a scatter's entries are neighbours."""
        *others, last = self.axes
        for x in accesses(self._nest):
            *outer, inner = ({k for k, _ in y.steps.terms} if y else set() for y in x.index)
            for axis in (axis for axis in others if axis.number in self.free):
                if inner == {axis.number} and any(last.number in y for y in outer):
                    return axis
        return None

    def _cut(self) -> None:
        """A test of an outer axis is made once for a whole row, so it is left in first."""
        found = edges(self._nest)
        size = self.size * math.prod(x.copies for x in self.axes)
        for axis in reversed(self.axes):
            ends = {
                *(p // axis.lanes for p in found[axis.number]),
                *(-(-p // axis.lanes) for p in found[axis.number]),
            }
            count = len(dataclasses.replace(axis, cuts=sorted(ends)).stretches())
            if size * count <= self._target.cut_nodes[axis.lanes > 1 or axis is self.axes[-1]]:
                axis.cuts = sorted(ends)
            size *= len(axis.stretches())

    def _share(self) -> None:
        target = self._target
        if self.cost * math.prod(x.units for x in self.axes) < target.least_shared:
            return
        # The first that will do, so that from nest to nest a thread has the same rows. But with
        # few rows, each thread would read all of a product's much larger operand.
        free = [x for x in self.axes if x.number in self.free]
        # Threads that keep adding to one short row would fight over its lines of the cache.
        if len(free) < len(self.axes) and not all(self._nest.traits.folds):
            last, least = len(self.axes) - 1, 2 * target.least_tasks * self._width
            free = [x for x in free if (x.lanes == 1 and x.number != last) or x.size >= least]
        if free and free[0].size < target.least_tasks * free[-1].size:
            free.sort(key=lambda x: (x.lanes > 1, x.number))
        enough = (x for x in free if x.turns * (1 + (x.copies > 1)) >= target.least_tasks)
        if axis := next(enough, max(free, key=lambda x: x.turns, default=None)):
            axis.is_shared = True
            self.axes.sort(key=lambda x: x is not axis)


def _even_share(units: int, most: int) -> int:
    return -(-units // -(-units // most))


class _Vectors(Lowering):
    def __init__(self, graph: Graph, width: int, target: GroupTarget, has_threads: bool) -> None:
        super().__init__(graph, width)
        self._target = target
        self._shared = _shared_nests(graph, width, target) if has_threads else set()

    def lane(self) -> Node:
        return self.b.lane(self.width)

    def lowered(self, x: Node) -> list[Node]:
        plan = _Plan(x.attr, self.width, self._target, x in self._shared)
        totals = Totals(self, x, plan.sets)
        state = totals.guarded(functools.partial(self._loops, x, plan, totals, {}))
        return totals.results(state, self._finished(x.attr, totals, state))

    def _finished(self, nest: Nest, totals: Totals, state: State) -> list[Node]:
        joined = totals.joined(state)
        if nest.traits.along is None:
            return joined
        lanes = 1 if nest.traits.is_running else self.width
        whole = (self.across(op, x, lanes) for op, x in zip(totals.ops, joined, strict=True))
        return [self.b.node(Op.UNIFORM, x.dtype, x) for x in whole]

    def _loops(
        self, x: Node, plan: _Plan, totals: Totals, slots: dict[int, list[Slot]], state: State
    ) -> State:
        b, target = self.b, self._target
        if len(slots) == len(plan.axes):
            for way, each in enumerate(itertools.product(*(slots[k] for k in sorted(slots)))):
                positions, masks = zip(*each, strict=True)
                mask = functools.reduce(functools.partial(b, Op.AND), masks)
                state = totals.step(state, positions, mask, way)
            return state
        axis, inner = plan.axes[len(slots)], plan.axes[len(slots) + 1 :]
        units = math.prod(y.units for y in inner) * axis.copies

        def turn(first: int, copies: int, i: Node, state: State) -> State:
            start = b(Op.ADD, b(Op.MUL, i, copies), first)
            here = [self._slot(axis, b(Op.ADD, start, k), plan) for k in range(copies)]
            return self._loops(x, plan, totals, {**slots, axis.number: here}, state)

        for first, end in axis.stretches():
            count, left = divmod(end - first, axis.copies)
            whole = functools.partial(turn, first, axis.copies)
            if count <= 1 or (
                count * units * plan.size <= target.small_nodes and not plan.has_loops
            ):
                for i in range(count):
                    state = whole(b.const(i, I32), state)
            elif axis.is_shared and 2 * count * units * plan.cost >= target.least_shared:
                state = self._tasks(x.attr, totals, count, state, whole, units)
            else:
                state = totals.loop(count, state, whole, units // plan.sets or 1)
            if left:
                state = turn(end - left, left, b.const(0, I32), state)
        return state

    def _slot(self, axis: _Axis, unit: Node, plan: _Plan) -> Slot:
        b = self.b
        if axis.lanes == 1:
            return unit, b.true
        position = b(Op.ADD, b(Op.MUL, unit, axis.lanes), self.lane())
        is_real = b(Op.LT, position, axis.size)
        if axis.number not in plan.free and is_real is b.true:
            # Lanes may all add one value to one entry. A mask that is not known keeps them apart.
            is_real = b(Op.LT, b.lane(axis.lanes + 1), axis.lanes)
        return b.fit(position, axis.size - 1), is_real

    def _tasks(
        self, nest: Nest, totals: Totals, count: int, state: State, turn: Turn, depth: int
    ) -> State:
        """Each block of turns has totals of its own, so the number of threads changes no bit."""
        b, first = self.b, totals.first
        if not totals.ops:
            return b.for_loop(b.const(count, I32), state, turn, sharing=Sharing.THREADS)
        size = max(min(SUM_BLOCK // depth, count // self._target.least_tasks), 1)
        tasks, block = -(-count // size), totals.block(count, size, turn)

        def task(i: Node, buffers: State) -> State:
            state = block(i, [*buffers[:first], *totals.start[first:]])
            shares = zip(buffers[first:], self._finished(nest, totals, state), strict=True)
            return [*state[:first], *(b.write(Op.STORE, x, b.true, y, [i]) for x, y in shares)]

        def add(axes: Sequence[Node], sums: State) -> State:
            return [
                b(op, y, b.load(x, axes))
                for op, x, y in zip(totals.ops, made[first:], sums, strict=True)
            ]

        zeros = totals.start[first : first + len(totals.ops)]
        empty = [b.node(Op.EMPTY, x.dtype, shape=(tasks,)) for x in zeros]
        made = b.for_loop(
            b.const(tasks, I32), [*state[:first], *empty], task, sharing=Sharing.THREADS
        )
        sums = b.nest((tasks,), b.true, zeros, add, Traits(tuple(totals.ops), along=0))
        is_first = b.true if nest.traits.along is None else b(Op.EQ, self.lane(), 0)
        pairs = zip(totals.ops, state[first:], sums, strict=False)
        own = [b.select(is_first, b(op, old, new), old) for op, old, new in pairs]
        return [*made[:first], *own, *state[first + len(own) :]]
