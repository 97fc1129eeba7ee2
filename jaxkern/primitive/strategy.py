"""The form that a call runs in: elements or rows on lanes, or items, each on a lane or alone."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxkern import cpu, gpu, jaxprs
from jaxkern.errors import ByDesign, NotARow, Unsupported
from jaxkern.frontend import steps
from jaxkern.frontend.program import Call
from jaxkern.gpu import groups
from jaxkern.gpu.target import TARGET
from jaxkern.primitive import blocks, entries, forms
from jaxkern.schedule import choice
from jaxkern.schedule.choice import Offer
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price


def launch(call: Call, operands: Sequence[Any], platform: str) -> Launch:
    """The call on one device, in the best form that its back end can take."""
    on_gpu = call.backend == "interpret" or platform in ("cuda", "gpu")
    if not on_gpu and platform != "cpu":
        raise ByDesign(f"there is no back end for {platform}", "use a CPU or a CUDA GPU")
    in_lanes = functools.partial(forms.summed_by_xla, gpu.launch) if on_gpu else cpu.launch
    of_items = functools.partial(_on_gpu, in_lanes) if on_gpu else cpu.launch_items
    with contextlib.suppress(NotARow):
        if not call.has_arrays and (
            call.axes or not choice.may_gain_alone(call, TARGET if on_gpu else cpu.TARGET)
        ):
            return in_lanes(call, operands)
        if call.axes and (found := entries.without_tables(in_lanes, call, operands)):
            return found
        if not call.axes and (found := entries.as_rows(in_lanes, call, operands)):
            return found
    if call.axes:
        return forms.row_in_each_lane(of_items, call, operands)
    with contextlib.suppress(Unsupported):
        if not on_gpu and (found := blocks.in_blocks(of_items, call, operands)):
            return found
    return of_items(call, operands)


def _on_gpu(in_lanes: forms.Launcher, call: Call, operands: Sequence[Any]) -> Launch:
    def in_threads() -> Launch:
        found = call.has_arrays and entries.without_tables(in_lanes, call, operands)
        return found or in_lanes(call, operands)

    def priced() -> Iterator[Offer[Launch]]:
        item = groups.item_of(call, operands)
        # With more items, or with the whole grid, a kernel has as many threads as XLA's would.
        is_narrow = call.size < TARGET.few_blocks and jaxprs.has_loops(call.program.jaxpr)
        xla = groups.as_xla(item) * TARGET.xla_doubt if is_narrow else math.inf
        first = Offer(choice.in_threads(item, TARGET) * TARGET.sure_gain, in_threads)
        for x in (first, *_alone(call, operands, item)):
            price = Price(x.price * TARGET.cycle, xla * TARGET.cycle)
            yield Offer(x.price, functools.partial(_at_price, x, price))

    return choice.cheapest(call, TARGET, in_threads, priced)


def _at_price(offer: Offer[Launch], price: Price) -> Launch:
    return dataclasses.replace(offer.make(), price=price)


def _alone(call: Call, operands: Sequence[Any], item: Item) -> Iterator[Offer[Launch]]:
    def in_group(inner: Call, operands: Sequence[Any]) -> Launch:
        own = item if inner is call else groups.item_of(inner, operands)
        return groups.in_groups(inner, own).make()

    yield Offer(
        groups.in_groups(call, item).price,
        lambda: forms.summed_by_xla(in_group, call, operands, scalars=True),
    )
    if jaxprs.has_loops(call.program.jaxpr) or steps.has_checks(call.program):
        return
    with contextlib.suppress(Unsupported):
        whole = forms.as_one_item(call, operands)
        if offer := groups.on_grids(whole, groups.item_of(whole, operands)):
            yield offer
