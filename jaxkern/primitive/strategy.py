"""What a lane holds: an element of a row, an entry of a result, or a whole item."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxkern import cpu, gpu
from jaxkern.errors import ByDesign, NotARow, Unsupported
from jaxkern.frontend import gain
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call
from jaxkern.primitive import checks, entries, forms, sampling


def launch(call: Call, operands: Sequence[Any], platform: str) -> Launch:
    """The call on one device, in the best form that its back end can take."""
    on_gpu = call.backend == "interpret" or platform in ("cuda", "gpu")
    if not on_gpu and platform != "cpu":
        raise ByDesign(f"there is no back end for {platform}", "use a CPU or a CUDA GPU")
    back_end: forms.Launcher = cpu.launch
    if on_gpu:
        back_end = functools.partial(gpu.launch, interpret=call.backend == "interpret")
        back_end = functools.partial(forms.summed_by_xla, back_end)
    with contextlib.suppress(NotARow):
        if not call.has_arrays:
            return back_end(call, operands)
        if (on_gpu or call.axes) and (found := entries.without_tables(back_end, call, operands)):
            return found
    of_items = functools.partial(_of_items, back_end, "cuda" if platform == "gpu" else platform)
    if call.axes:
        return forms.row_in_each_lane(of_items, call, operands)
    return of_items(call, operands, refusal=gain.too_few_items(call.program.jaxpr, call.size))


def _of_items(
    back_end: forms.Launcher,
    platform: str,
    call: Call,
    operands: Sequence[Any],
    refusal: Unsupported | None = None,
) -> Launch:
    # The flag of a run-time check is for a whole item.
    if not checks.has_checks(call.program):
        with contextlib.suppress(Unsupported):
            if found := entries.long_axis_as_row(back_end, call, operands):
                return _noted(found, "lanes along an item's longest axis")
        with contextlib.suppress(Unsupported):
            if found := sampling.entry_in_each_lane(back_end, call, operands, platform):
                return _noted(found, "an entry of a result in each lane")
    if refusal:
        raise refusal
    return _noted(back_end(call, operands), "an item in each lane")


def _noted(found: Launch, lanes: str) -> Launch:
    return dataclasses.replace(found, summary=f"{found.summary}, {lanes}")
