"""The scheduler: one list of passes from a call to its kernels, for every way and every machine."""

from collections.abc import Sequence
from typing import Any

from jaxkern.collector import paused_collector
from jaxkern.frontend.program import Call
from jaxkern.ir.verify_loops import verify_loops
from jaxkern.schedule import groups, lanes
from jaxkern.schedule.back_end import Alone
from jaxkern.schedule.gathers import write_out_gathers
from jaxkern.schedule.groups.barriers import add_barriers
from jaxkern.schedule.groups.tiles import park_totals
from jaxkern.schedule.neighbours import join_neighbours
from jaxkern.schedule.outlining import outline_maths
from jaxkern.schedule.pieces import cut_into_pieces
from jaxkern.schedule.pruning import drop_unread_values
from jaxkern.schedule.reuse import reuse_scratch
from jaxkern.schedule.stages import Scheduled
from jaxkern.schedule.target import Target


@paused_collector()
def in_lanes(call: Call, operands: Sequence[Any], platform: str, target: Target) -> Scheduled:
    """With an element or an item in each lane."""
    return _finished(lanes.lowered(call, operands, platform, target), target, is_alone=False)


@paused_collector()
def alone(job: Alone, threads: int) -> Scheduled:
    """With so many of a GPU's threads for each item. For 0, with as many as it can use."""
    target = job.back.TARGET
    return _finished(groups.lowered(job.item, job.axes, threads, target), target, is_alone=True)


def _finished(scheduled: Scheduled, target: Target, is_alone: bool) -> Scheduled:
    for kernel in (x.kernel for x in scheduled.stages):
        # First, as a run may have an entry that nothing reads.
        join_neighbours(kernel, target)
        drop_unread_values(kernel)
        write_out_gathers(kernel, target)
        reuse_scratch(kernel)
        outline_maths(kernel, target)
        park_totals(kernel, target.groups)
        if is_alone and not kernel.vectors:
            # After scratch is reused, as buffers that share memory can then collide.
            add_barriers(kernel)
        else:
            cut_into_pieces(kernel, target)
        verify_loops(kernel)
    return scheduled
