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
from jaxkern.primitive import entries, forms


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
    import os

    if os.environ.get("ALONE"):
        return _noted(back_end(call, operands, alone=True), "alone")
    if refusal:
        raise refusal
    return _noted(back_end(call, operands), "an item in each lane")


def _noted(found: Launch, lanes: str) -> Launch:
    return dataclasses.replace(found, summary=f"{found.summary}, {lanes}")
