"""Settles once whether a call and its derivatives are kernels.

A derivative computes the function's values again, so both must come from one compiler.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.frontend.signs import has_free_signs
from jaxkern.gpu.target import TARGET
from jaxkern.primitive import route


def for_derivative(call: Call, primals: Sequence[Any]) -> Call:
    if call.backend != "auto" or call.is_chosen is not None:
        return call
    avals = tuple(jaxprs.bare(jax.typeof(x)) for x in primals)
    return call.replace(is_chosen=not _loses(call.program, call, avals, jax.default_backend()))


@per_program
def _loses(program: Program, call: Call, avals: tuple[Any, ...], platform: str) -> bool:
    with program.settings():
        if platform == "gpu" and _waits_on_memory(call):
            return True
        launch, _ = route.offer(call, avals, route.Site(platform, 1))
        return launch.price.loses and not route.must_be_native(call)


def _waits_on_memory(call: Call) -> bool:
    """XLA then makes one pass of the value and the gradient, where two kernels make two."""
    if call.axes or call.has_arrays or jaxprs.has_loops(call.program.jaxpr):
        return False
    try:
        return graph_of(call, "cuda").cost <= TARGET.cheap_cost
    except Unsupported:
        return False


def means_plain_jax(program: Program) -> bool:
    """Whether JAX may differentiate it directly: it has no rounding or signs of our own."""
    every = jaxprs.equations(program.jaxpr.jaxpr)
    return program.origin.rounds_every_step and not any(map(has_free_signs, every))
