"""Chooses the axis that lanes run along in each nest, and the axis that is last in each buffer."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Node, flattened, steps_of
from jaxkern.ir.ops import Form, Op
from jaxkern.schedule.groups.dependence import (
    accesses,
    arrays_of,
    free_axes,
    has_own_scratch,
    index_of,
    moving_with,
)
from jaxkern.schedule.groups.edges import choices
from jaxkern.schedule.groups.item import Item, instructions
from jaxkern.schedule.target import GroupTarget

# Between two axes that cost the same, the one whose entries lie closer wins.
_TIE = 0.125
# Instructions to start a loop, and to take one step towards the total of all lanes.
_LOOP, _EXCHANGE = 4, 4


@dataclasses.dataclass(frozen=True)
class _Way:
    """How a nest might run.

    Attributes:
      along: the axis of each nest that has lanes: this one, or some inside it.
      runs: the accesses whose lanes are neighbours along some axis of their buffer, and how often.
    """

    cost: float = 0
    along: tuple[tuple[Nest, int], ...] = ()
    runs: tuple[tuple[Node, int, float], ...] = ()

    def __add__(self, other: "_Way") -> "_Way":
        return _Way(self.cost + other.cost, self.along + other.along, self.runs + other.runs)


def last_axis(buffer: Node) -> int:
    """The one whose entries are neighbours."""
    return max((d for d, n in enumerate(buffer.shape) if n != 1), default=0)


class Axes:
    """The choices for one graph, and what it then costs.

    Attributes:
      along: the axis of each nest that has lanes.
      packed: the loads that read a copy of their array, with this axis last. An operand's copy is
        in scratch, which on a GPU is shared memory.
      cost: rough instructions for a lane.
    """

    def __init__(self, item: Item, width: int, group: int, target: GroupTarget) -> None:
        """`width` lanes read neighbouring entries at once, and a `group` may have several such."""
        self.width, self._target, graph = width, target, item.graph
        self._pitches = item.pitches
        self._arrays = arrays_of(graph)
        self._fixed = {self._arrays[x] for x in graph.roots if x in self._arrays}
        self._strided = {self._arrays.get(x, x) for x in item.strided}
        # How often the body of each loop runs, by its level. A copy is made where its array is.
        self._runs: dict[int, float] = {0: 1}
        self._last: dict[Node, int] | None = None
        votes: dict[Node, dict[int, float]] = collections.defaultdict(
            lambda: collections.defaultdict(float)
        )
        for node, axis, count in self._body(graph.nodes(), 1, group).runs:
            if array := self._arrays.get(node if node.shape else node.args[0]):
                votes[array][axis] += count
        self._last = {
            x: max(v, key=v.__getitem__) for x, v in votes.items() if x not in self._fixed
        }
        way = self._body(graph.nodes(), 1, group)
        self.along, self.cost = dict(way.along), way.cost
        self.packed = {x: d for x, d, steps in way.runs if self._is_packed(x, d, steps)}

    def is_result(self, buffer: Node) -> bool:
        return self._arrays.get(buffer) in self._fixed

    def last_of(self, buffer: Node) -> int | None:
        """The axis that a buffer in scratch is to have last, unless that is its own last."""
        axis = (self._last or {}).get(self._arrays.get(buffer, buffer))
        return None if axis in (None, len(buffer.shape) - 1) else axis

    def _body(self, nodes: Sequence[Node], count: float, lanes: int) -> _Way:
        """Nodes that all lanes share, `count` times."""
        way = _Way(count * sum(instructions(x) for x in nodes))
        for x in (x for x in nodes if x.region):
            if x.op is Op.NEST:
                way += min(self._ways(x.attr, count, lanes), key=lambda way: way.cost)
            else:
                runs = count * steps_of(x)
                self._runs.update((y.level, runs) for y in x.attr.variables)
                way += self._body(x.attr.nodes, runs, lanes)
        return way

    def _ways(self, nest: Nest, count: float, lanes: int) -> Iterator[_Way]:
        totals, free = sum(map(bool, nest.traits.folds)), free_axes(nest)
        for k in reversed(lane_axes(nest, self._target)):
            spread = free if self._target.spreads_nests and not nest.traits.is_running else [k]
            turns = count * _turns(nest, spread, self.width if nest.traits.is_running else lanes)
            varying = moving_with(nest, k)
            exchanges = (turns if nest.traits.is_running else count) * totals * math.log2(lanes)
            rows = count * math.prod(nest.shape) / nest.shape[k] * (len(spread) == 1)
            own = _Way(_EXCHANGE * exchanges + _LOOP * rows, ((nest, k),))
            yield own + self._on_lanes(
                nest.nodes, turns, varying, nest.axes[k], count * math.prod(nest.shape)
            )
        has_nests = any(x.op is Op.NEST for x in flattened(nest.nodes))
        warps = lanes // self.width if has_nests and not nest.traits.in_order else 1
        turns = count * _turns(nest, free, warps)
        yield _Way(_LOOP * count + turns) + self._body(nest.nodes, turns, self.width)

    def _on_lanes(
        self, nodes: Sequence[Node], turns: float, varying: set[Node], axis: Node, steps: float
    ) -> _Way:
        cost, runs, inner = 0.0, [], _Way()
        for x in nodes:
            if x.region:
                inner += self._on_lanes(
                    x.attr.nodes, turns * steps_of(x), varying, axis, steps * steps_of(x)
                )
            cost += instructions(x)
            if x.op.spec.form not in (Form.READ, Form.WRITE):
                continue
            moving = [(d, i) for d, i in enumerate(index_of(x)) if i in varying]
            counts = len(moving) == 1 and _counts(moving[0][1], axis, varying)
            if counts and (extra := self._to_lie_last(x, d := moving[0][0], steps)) is not None:
                cost += extra
                runs.append((x, d, steps))
            elif moving or x.shape:
                shape = (x if x.shape else x.args[0]).shape
                is_far = any(math.prod(shape[d + 1 :]) > self.width for d, _ in moving)
                # To add to an entry, each lane loads it and stores it again.
                trips = 1 + (x.op is Op.ACCUMULATE)
                cost += (trips * self._target.scattered_access + _TIE * is_far) * self.width
            elif self._is_scattered_operand(x, steps):
                runs.append((x, last_axis(x.args[0]), steps))
        return inner + _Way(turns * cost, runs=tuple(runs))

    def _lies_last(self, buffer: Node, d: int) -> bool:
        array = self._arrays.get(buffer, buffer)
        if not buffer.is_scratch or array in self._fixed:
            return d == last_axis(buffer) and array not in self._strided
        return self._last is None or d == self._last.get(array, last_axis(buffer))

    def _reuse(self, access: Node, steps: float) -> float:
        """How often a load would read each entry of a copy. What a nest changes has no copy."""
        buffer = access.args[0]
        if access.shape or buffer.level not in self._runs:
            return 0
        return steps / self._runs[buffer.level] / math.prod(buffer.shape)

    def _to_lie_last(self, access: Node, d: int, steps: float) -> float | None:
        """What it adds to an access if its lanes are to be neighbours along an axis."""
        buffer, target = access if access.shape else access.args[0], self._target
        if self._lies_last(buffer, d):
            return _TIE * (d != last_axis(buffer))
        reuse = self._reuse(access, steps)
        if reuse and reuse >= target.worth_turning:
            return _TIE + target.turned_access * self.width / reuse
        return None

    def _is_scattered_operand(self, load: Node, steps: float) -> bool:
        """Whether it is much read, and has others' entries between its rows, as a head has."""
        buffer = load.args[0]
        has_gaps = self._pitches.get(buffer, 0) > buffer.shape[last_axis(buffer)]
        is_input = buffer.op is Op.INPUT and has_gaps
        return is_input and self._reuse(load, steps) >= self._target.worth_packing

    def _is_packed(self, access: Node, d: int, steps: float) -> bool:
        buffer, target = access if access.shape else access.args[0], self._target
        if not self._lies_last(buffer, d):
            return True
        if buffer.op is not Op.INPUT:
            return False
        pitch, is_ragged = self._pitches[buffer], buffer.shape[d] % self.width
        is_awkward = is_ragged or not pitch * buffer.dtype.itemsize % target.packed_pitch
        return bool(pitch and is_awkward) and self._reuse(access, steps) >= target.worth_packing


def _turns(nest: Nest, spread: Sequence[int], lanes: int) -> int:
    shared = math.prod(nest.shape[d] for d in spread)
    return -(-shared // lanes) * math.prod(nest.shape) // shared


def _counts(position: Node, axis: Node, varying: set[Node]) -> bool:
    """Whether it goes up or down by one from lane to lane, but for the edges."""
    steps = [[term for term in x.terms if term[0] in varying] for x in choices(position)]
    # A remainder, as in `(i + 1) % n`, changes only at an edge.
    steps = [[term for term in each if not _is_wrap(term)] for each in steps]
    return any(steps) and all(x in ([], [(axis, 1)], [(axis, -1)]) for x in steps)


def _is_wrap(term: tuple[Node, int]) -> bool:
    x, factor = term
    return x.op in (Op.DIV, Op.SHR) and x.args[1].op is Op.CONST and factor <= -32


def lane_axes(nest: Nest, target: GroupTarget) -> list[int]:
    """Those that lanes may run along."""
    traits, free = nest.traits, free_axes(nest)
    if traits.in_order or has_own_scratch(nest):
        return []
    if traits.is_running:
        flows = zip(traits.folds, nest.carries, nest.results, strict=True)
        return free if all(y.op is op and y.args[0] is x for op, x, y in flows if op) else []
    own = [x.node for x in accesses(nest) if x.buffer in nest.carries]
    others = [k for k in range(len(nest.shape)) if k not in free]
    # A vector makes its lanes' writes one by one, and in their order.
    if target.spreads_nests or not all(x.is_direct for x in accesses(nest) if x.writes):
        return free
    if all(x.op is Op.ACCUMULATE for x in own):
        return sorted(free + others)
    is_one_store = all(x.op is Op.STORE for x in own) and len(own) == traits.folds.count(None)
    return sorted(free + others[-1:]) if is_one_store else free
