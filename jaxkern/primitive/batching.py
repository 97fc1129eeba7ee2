"""vmap adds an axis to the domain. Operands without it get size 1 there, not a broadcast."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.interpreters import batching

from jaxkern.frontend.program import Axes, Call
from jaxkern.primitive.core import bind, kernel_p


def _batch(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int | None]]:
    given = list(zip(operands, dims, call.operand_leads, strict=True))
    batched = [(x, d - lead) for x, d, lead in given if d is not None]
    if not batched:
        return bind(call, operands), [None] * len(call.summed)
    # Where the largest operand has it, so that it is the small ones that are transposed.
    new = max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))[1]
    new = min(max(new, 0), len(call.shape))

    def shifted(axes: Axes) -> Axes:
        return tuple(d + (d >= new) for d in axes)

    operands = [
        jnp.expand_dims(x, lead + new) if d is None else jnp.moveaxis(x, d, lead + new)
        for x, d, lead in given
    ]
    call = call.replace(
        shape=(*call.shape[:new], axis_data.size, *call.shape[new:]),
        axes=shifted(call.axes),
        summed=tuple(map(shifted, call.summed)),
    )
    return bind(call, operands), [lead + new for lead in call.result_leads]


batching.fancy_primitive_batchers[kernel_p] = _batch
