"""The form that a call runs in: elements or rows on lanes, or items, each on a lane or alone."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from jaxkern.errors import NotARow
from jaxkern.frontend.program import Call
from jaxkern.schedule import choice, passes
from jaxkern.schedule.back_end import Alone, BackEnd
from jaxkern.schedule.choice import Way, Who
from jaxkern.schedule.forms import Launcher, blocks, entries, rows, sums
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price, xla
from jaxkern.schedule.stages import Scheduled


def launch(back: BackEnd, call: Call, operands: Sequence[Any]) -> Launch:
    """The call on one device, in the best form that its back end can take."""
    in_lanes = _with_sums(back, functools.partial(_in_lanes, back))
    of_items = functools.partial(_of_items, back)
    with contextlib.suppress(NotARow):
        if not call.has_arrays and (call.axes or not choice.may_gain_alone(call, back.TARGET)):
            return in_lanes(call, operands)
        if call.axes and (found := entries.without_tables(in_lanes, call, operands)):
            return found
        if not call.axes and (found := entries.as_rows(in_lanes, call, operands)):
            return found
    if call.axes:
        return rows.row_in_each_lane(of_items, call, operands)
    flat = back.TARGET.joins_items and blocks.on_one_axis(of_items, call, operands)
    return flat or of_items(call, operands)


def _in_lanes(back: BackEnd, call: Call, operands: Sequence[Any]) -> Launch:
    def scheduled() -> Scheduled:
        return passes.in_lanes(call, operands, back.platform_of(call), back.TARGET)

    return back.launch(call, operands, "lanes", scheduled)


def _alone(job: Alone, threads: int) -> Launch:
    way = f"alone {job.block} {threads}"
    return job.back.launch(job.call, job.operands, way, lambda: passes.alone(job, threads))


def _with_sums(back: BackEnd, launch: Launcher, scalars: bool = False) -> Launcher:
    copying = functools.partial(sums.summed_by_xla, launch, scalars=scalars)
    return copying if back.TARGET.copies_sums else launch


def _of_items(back: BackEnd, call: Call, operands: Sequence[Any]) -> Launch:
    """With each item in a lane or alone, whichever is cheaper, and with XLA's price beside it."""
    ways = choice.Choice(job := Alone(back, call, operands))

    def in_groups(threads: int, inner: Call, operands: Sequence[Any]) -> Launch:
        return _alone(job if inner is call else Alone(back, inner, operands), threads)

    @functools.cache
    def made(way: Way) -> Launch:
        if way.who is Who.MACHINE:
            return _alone(ways.whole, 0)
        if way.block:
            joined = _alone(Alone(back, call, operands, way.block), 0)
            return joined.noted(f"in blocks of {math.prod(way.block)} items")
        if way.who is Who.GROUP:
            return _with_sums(back, functools.partial(in_groups, way.threads), True)(call, operands)
        in_lanes = _with_sums(back, functools.partial(_in_lanes, back))
        splits = back.TARGET.splits_tables and call.has_arrays
        found = splits and entries.without_tables(in_lanes, call, operands)
        return found or in_lanes(call, operands)

    def choose() -> tuple[Way, float]:
        way = ways.first(made)
        return way, back.prices.of_xla(xla.work_of(call, operands, back.prices.Schedule))

    way, theirs = back.remembered(call, operands, choose)
    return dataclasses.replace(made(way), price=Price(made(way).price.ours, theirs))
