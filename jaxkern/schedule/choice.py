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
from jaxkern.ir.graph import steps_of
from jaxkern.ir.loops import WARP
from jaxkern.ir.ops import Op
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.grids import writes_alone
from jaxkern.schedule.groups.item import Item, runs_of
from jaxkern.schedule.target import Target, ThreadTarget, VectorTarget, climb

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Offer(Generic[T]):
    """A way to run a call. `make` schedules it, or raises `Unsupported`."""

    price: float
    make: Callable[[], T]


def cheapest(
    call: Call, target: Target, in_lanes: Callable[[], T], priced: Callable[[], Iterable[Offer[T]]]
) -> T:
    """The first way that can be made. `priced` gives all, with `in_lanes`."""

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
            return offer.make()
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
