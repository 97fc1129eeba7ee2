"""Chooses who runs an item: a lane, a group, or the machine. Prices are in rough instructions."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from jaxkern.errors import TooLargeForLane, Unsupported, UnsupportedHere
from jaxkern.frontend import steps
from jaxkern.frontend.program import Call
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.scope import VECTOR_AXIS
from jaxkern.ir.builder import TooLarge
from jaxkern.ir.graph import Node, ordered, steps_of
from jaxkern.ir.loops import WARP
from jaxkern.ir.memory import memory_of
from jaxkern.ir.ops import Form, Op
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.dependence import index_of
from jaxkern.schedule.groups.grids import writes_alone
from jaxkern.schedule.groups.item import Item, instructions, runs_of
from jaxkern.schedule.target import Target, ThreadTarget, VectorTarget, climb

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Offer(Generic[T]):
    """A way to run a call.

    Attributes:
      make: schedules it, or raises `Unsupported`.
      loses: XLA is expected to be faster.
    """

    price: float
    make: Callable[[], T]
    loses: Callable[[], bool] = lambda: False


def cheapest(
    call: Call, target: Target, in_lanes: Callable[[], T], priced: Callable[[], Iterable[Offer[T]]]
) -> tuple[T, bool]:
    """The first way that can be made, and whether it loses. `priced` gives all, with `in_lanes`."""

    errors: dict[object, Unsupported] = {}

    def offers() -> Iterator[Offer[T]]:
        yield from [Offer(0, in_lanes)] * (not may_gain_alone(call, target))
        try:
            found = sorted(priced(), key=lambda x: x.price)
        except Unsupported as error:
            found, errors[priced] = [Offer(0, in_lanes)], error
        yield from found

    for offer in (x for x in offers() if x.make not in errors):
        try:
            return offer.make(), offer.loses()
        except (UnsupportedHere, TooLarge):
            raise
        except Unsupported as error:
            errors[offer.make] = error
    raise min(errors.values(), key=lambda x: isinstance(x, TooLargeForLane))


def may_gain_alone(call: Call, target: Target) -> bool:
    """A quick test, which spares most programs of small items a second expansion."""
    every = list(steps.opened(call.program).every_step())
    variables = (x for step in every for x in (*step.inputs, *step.outputs))
    longest = max((n for x in variables for n in x.shape), default=0)
    if call.size >= target.groups.enough_items:
        products = (product_sides(x) for x in every if x.name == "dot_general")
        has_tiles = any(min(sides) > target.groups.busy_totals for sides in products)
        return (longest >= target.groups.long_axis or has_tiles) and len(
            every
        ) <= target.groups.priced_steps
    is_scalar_loop = call.size <= target.groups.scalar_items and any(x.is_control for x in every)
    return longest >= VECTOR_AXIS or (is_scalar_loop and len(every) <= target.groups.priced_steps)


def in_vector_lanes(item: Item, lanes: int, target: VectorTarget) -> float:
    """Items in lanes are worth less than their number until every thread has several vectors."""
    filled = max(lanes * item.items / (item.items + target.least_groups * lanes), 1)
    slowing = [
        climb(target.misses, int(item.scratch_bytes * n), target.misses[-1][1]) for n in (lanes, 1)
    ]
    apart = item.work["apart"] * target.transposed_access * (filled > 1)
    work = item.work["instructions"]
    plain = target.plain_lanes if work >= target.long_nest * item.nests > 0 else 1
    in_lanes = work * plain * slowing[0] / slowing[1] / filled + apart
    return in_lanes * (1 if filled == 1 else target.sure_gain)


def loses_on_vectors(item: Item, axes: Axes, target: VectorTarget) -> bool:
    """Whether its nests are far from perfect vectors, or its steps copy whole arrays."""
    memory, best, copied = memory_of(item.graph), 0.0, 0.0
    for x, count in runs_of(item.graph.nodes(), inside_nests=False):
        copies = (y for y in memory.opening.get(x, ()) if not isinstance(y.source, Op))
        copied += count * sum(2 * y.to.size / axes.width for y in copies)
        best += count * (instructions(x) + target.xla_start * (x.op is Op.NEST))
        for y, turns in runs_of([x]) if x.op is Op.NEST else ():
            is_traced = y.op.spec.form in (Form.READ, Form.WRITE) and _is_traced(y)
            best += (
                count
                * turns
                * (instructions(y) / axes.width + is_traced * target.groups.scattered_access)
            )
    return axes.cost + copied > best * target.sure_loss


def _is_traced(access: Node) -> bool:
    """Whether its place comes from data, so that XLA too must go entry by entry."""
    return any(x.op is Op.LOAD for x in ordered(index_of(access), lambda x: x.level < access.level))


def cycles(warps: float, instructions: float, target: ThreadTarget, block: int = 0) -> float:
    """A warp waits for its last instruction, for its core's other warps, or for the machine's."""
    return instructions * max(
        target.latency, block / target.core_lanes, warps * WARP / target.lanes
    )


def in_threads(item: Item, target: ThreadTarget) -> float:
    work = item.work
    extra = work["apart"] * target.groups.scattered_access * WARP + work["sums"] * target.atomic
    return cycles(item.items / WARP, work["instructions"] + extra, target)


def in_groups(item: Item, axes: Axes, threads: int, target: ThreadTarget) -> float:
    extra = item.nests * target.barrier + item.work["sums"] * target.atomic * WARP / threads
    return cycles(item.items * threads / WARP, axes.cost + extra, target, threads)


def on_grids(item: Item, axes: Axes, target: ThreadTarget, rounds: float = 1) -> float:
    """Each nest is a kernel. So this is also XLA's price, for a graph with nests in its loops."""
    loops = (
        x for x in runs_of(item.graph.nodes(), inside_nests=False) if x[0].op in (Op.FOR, Op.WHILE)
    )
    launches = item.nests + sum(2 * count * steps_of(x) for x, count in loops)
    launches += sum(map(writes_alone, item.graph.nodes()))
    return launches * target.launch + cycles(target.busy_threads / WARP, rounds * axes.cost, target)
