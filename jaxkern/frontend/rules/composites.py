"""The rules of the primitives that `jaxkern.maths` writes in simpler ones."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jaxkern import jaxprs, maths
from jaxkern.frontend import halves, steps
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.registry import Numbers, register
from jaxkern.frontend.rules.elementwise import (
    cast_first,
    cost_of,
    elementwise_rule,
    mapped,
    on_elements,
    passes_on,
)
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Block, Step
from jaxkern.ir.ops import F32


@functools.cache
def block_of(
    function: Callable[..., Any], dtypes: tuple[np.dtype, ...], params: tuple[Any, ...] = ()
) -> Block:
    """That of a function of scalars. It depends on their types, and on no flag of JAX's."""
    with jaxprs.standard_settings(jaxprs.has_64_bits(dtypes)):
        avals = [ShapedArray((), dtype) for dtype in dtypes]
        block = steps.flatten(jaxprs.trace(functools.partial(function, **dict(params)), avals))
    steps.check(block)
    halves.mark_rounding(block)
    return block


def keywords_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]


def _register(entry: maths.Composite) -> None:
    understood = keywords_of(entry.function)

    def expand(scope: Scope, step: Step, *args: Array) -> Sequence[Array]:
        dtypes = (F32 if is_half(x.dtype) and not entry.takes_halves else x.dtype for x in args)
        params = tuple(item for item in step.params.items() if item[0] in understood)
        block = block_of(entry.function, tuple(dtypes), params)
        return mapped(scope, step, args, lambda *xs: on_elements(scope, block, xs), cost_of(block))

    rule = elementwise_rule(
        expand,
        params=[*understood, *["out_dtype"] * (entry.name == "mul")],
        inline=cast_first,
        sources=passes_on if entry.name == "clamp" else lambda step: (),
        is_bit_exact=entry.takes_halves or entry.name == "reduce_precision",
    )
    register(entry.name, rule, Numbers.COMPLEX if entry.is_complex else Numbers.REAL)


for _entry in maths.registered():
    _register(_entry)
