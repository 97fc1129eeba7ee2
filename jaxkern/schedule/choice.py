"""Chooses who runs an item: a lane, a group, or the machine.

Only the chosen way is scheduled and priced, so this goes by estimates, in rough instructions.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxkern import jaxprs
from jaxkern.errors import TooLargeForLane, Unsupported, UnsupportedHere
from jaxkern.frontend import steps
from jaxkern.frontend.program import Call
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.scope import VECTOR_AXIS
from jaxkern.ir.builder import TooLarge
from jaxkern.ir.graph import Shape
from jaxkern.ir.loops import WARP
from jaxkern.schedule.back_end import Alone
from jaxkern.schedule.forms import blocks
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.grids import fits_grids, writes_alone
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.layouts import lay_out
from jaxkern.schedule.price.threads import cycles
from jaxkern.schedule.target import Target, ThreadTarget, VectorTarget, climb


class Who(enum.Enum):
    LANE = enum.auto()
    GROUP = enum.auto()  # On a CPU, its nests are also shared among threads where that gains.
    MACHINE = enum.auto()  # All the items as one, with a GPU's whole grid for each nest.


class Way(NamedTuple):
    who: Who
    threads: int = 0
    block: Shape = ()


_IN_LANES = Way(Who.LANE)


class Choice:
    """Estimates the ways to run one call, and tries them in turn."""

    def __init__(self, job: Alone) -> None:
        self._job = job

    @functools.cached_property
    def whole(self) -> Alone:
        job = self._job
        return Alone(job.back, job.call, job.operands, job.call.shape) if job.call.size > 1 else job

    def first(self, make: Callable[[Way], object]) -> Way:
        """The cheapest way for which `make` does not raise `Unsupported`."""
        errors: dict[Way | None, Unsupported] = {}

        def ways() -> Iterator[Way]:
            job, target = self._job, self._job.back.TARGET
            if target.joins_items and (block := blocks.block_of(job.call, job.operands)):
                yield Way(Who.GROUP, block=block)
            yield from [_IN_LANES] * (not may_gain_alone(job.call, target))
            try:
                found = [way for _, way in sorted(self._estimates(), key=lambda x: x[0])]
            except Unsupported as error:
                found, errors[None] = [_IN_LANES], error
            yield from found

        for way in (x for x in ways() if x not in errors):
            try:
                make(way)
                return way
            except (UnsupportedHere, TooLarge):
                raise
            except Unsupported as error:
                errors[way] = error
        raise min(errors.values(), key=lambda x: isinstance(x, TooLargeForLane))

    def _estimates(self) -> Iterator[tuple[float, Way]]:
        job, item, target = self._job, self._job.item, self._job.back.TARGET
        if isinstance(target, VectorTarget):
            yield job.axes().cost, Way(Who.GROUP)
            yield in_vector_lanes(item, job.axes().width, target), _IN_LANES
            return
        assert isinstance(target, ThreadTarget)
        yield in_threads(item, target) * target.sure_gain, _IN_LANES
        # Items that share a block must go the same way, as they share its barriers too.
        sizes = (n for n in target.group_sizes if n >= target.least_threads or not item.diverges)
        groups = ((in_groups(item, job.axes(n), n, target), Way(Who.GROUP, n)) for n in sizes)
        yield min(groups, key=lambda x: x[0])
        if jaxprs.has_loops(job.call.program.jaxpr) or steps.has_checks(job.call.program):
            return
        with contextlib.suppress(Unsupported):
            whole, lanes = self.whole, target.busy_threads
            if fits_grids(lay_out(whole.item.graph, whole.axes(lanes))):
                yield on_grids(whole.item, whole.axes(lanes), target), Way(Who.MACHINE)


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


def in_threads(item: Item, target: ThreadTarget) -> float:
    work = item.work
    extra = work["apart"] * target.groups.scattered_access * WARP + work["sums"] * target.atomic
    return cycles(item.items / WARP, work["instructions"] + extra, target)


def in_groups(item: Item, axes: Axes, threads: int, target: ThreadTarget) -> float:
    extra = item.nests * target.barrier + item.work["sums"] * target.atomic * WARP / threads
    return cycles(item.items * threads / WARP, axes.cost + extra, target, threads)


def on_grids(item: Item, axes: Axes, target: ThreadTarget) -> float:
    """Each nest is a kernel."""
    launches = item.nests + sum(map(writes_alone, item.graph.nodes()))
    return launches * target.launch + cycles(target.busy_threads / WARP, axes.cost, target)
