"""Other forms of a call, for a back end that cannot take it as it is, or is faster so."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern import jaxprs
from jaxkern.frontend.program import Call
from jaxkern.schedule.launch import Launch

Launcher = Callable[[Call, Sequence[Any]], Launch]
Rearrange = Callable[[Sequence[Any]], Sequence[Any]]


def through(
    launch: Launcher, call: Call, operands: Sequence[Any], before: Rearrange, after: Rearrange
) -> Launch:
    """Launches `call` in place of another, whose operands are given."""
    with call.program.settings():
        inner = launch(call, jaxprs.trace(lambda *args: before(args), operands).out_avals)
    return dataclasses.replace(inner, run=lambda *args: after(inner.run(*before(args))))
