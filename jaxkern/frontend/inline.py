"""A call as plain XLA: the program under vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import jaxprs
from jaxkern.frontend.program import Call


def run(call: Call, *operands: jax.Array) -> list[jax.Array]:
    program = call.program
    jaxpr = program.jaxpr
    row_shape = [call.shape[d] for d in call.axes]
    batch = [d for d in range(len(call.shape)) if d not in call.axes]

    def one_item(*args: jax.Array) -> list[jax.Array]:
        inputs = [
            lax.reshape(jnp.broadcast_to(x, row_shape) if is_row else x, aval.shape)
            for x, is_row, aval in zip(args, program.row_inputs, jaxpr.in_avals, strict=True)
        ]
        outputs = zip(program.row_outputs, program.output_shapes, call.result_leads, strict=True)
        return [
            lax.reshape(y, row_shape if is_row else (*own[:n], *[1] * len(row_shape), *own[n:]))
            for y, (is_row, own, n) in zip(jaxprs.run(jaxpr, inputs), outputs, strict=True)
        ]

    function: Callable[..., Any] = one_item
    layouts = call.operand_layouts(operands)
    for position, d in reversed(list(enumerate(batch))):
        function = _over_axis(
            function, call, d - position, call.shape[d], [x.domain[d] != 1 for x in layouts]
        )
    return sums(call, function(*operands))


def sums(call: Call, results: Sequence[jax.Array]) -> list[jax.Array]:
    """A call's results, from those of `call.unsummed()`."""
    return [
        jnp.sum(y, [lead + d for d in axes], keepdims=True) if axes else y
        for y, axes, lead in zip(results, call.summed, call.result_leads, strict=True)
    ]


def run_apart(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """Keeps the product that made a row out of `row - max(row)`, which an FMA would take off 0."""
    sealed = [
        jnp.where(x == x, x, jnp.nan) if is_row and jnp.issubdtype(x.dtype, jnp.floating) else x
        for x, is_row in zip(operands, call.program.row_inputs, strict=True)
    ]
    return run(call, *sealed)


def _over_axis(
    function: Callable[..., Any], call: Call, axis: int, size: int, mapped: Sequence[bool]
) -> Callable[..., Any]:
    axes = [lead + axis for lead in call.operand_leads]
    in_axes = tuple(d if flag else None for d, flag in zip(axes, mapped, strict=True))
    out_axes = tuple(lead + axis for lead in call.result_leads)
    batched = jax.vmap(lambda args: tuple(function(*args)), (in_axes,), out_axes, axis_size=size)
    return lambda *args: batched(
        tuple(
            x if flag else lax.squeeze(x, [d])
            for x, d, flag in zip(args, axes, mapped, strict=True)
        )
    )
