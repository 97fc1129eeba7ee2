"""vmap adds an axis to the domain. Operands without it get size 1 there, not a broadcast."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import PartitionSpec

from jaxkern.frontend.program import Axes, Call
from jaxkern.primitive import parting
from jaxkern.primitive.core import bind, kernel_p
from jaxkern.primitive.flags import merged, only


def _batch(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int | None]]:
    if all(d is None for d in dims):
        return bind(call, operands), [None] * len(call.summed)
    marked = tuple(d is not None for d in dims)
    varies = parting.reached(call.program, marked)
    if parts := parting.parted(call, operands, marked):
        args = only(operands, parts.needed), only(dims, parts.needed)
        results, axes = _with_axis(axis_data.size, parts.rest, *args) if any(varies) else ([], [])
        return merged(varies, results, parts.free), merged(varies, axes, [None] * len(varies))
    results, axes = _with_axis(axis_data.size, call, operands, dims)
    for i in (i for i, flag in enumerate(varies) if not flag and axis_data.size != 0):
        results[i], axes[i] = _first(axis_data, [results[i]], [axes[i]])
    return results, axes


def _with_axis(
    size: Any, call: Call, operands: Sequence[Any], dims: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    rank = len(call.shape)
    given = list(zip(operands, dims, call.operand_leads, strict=True))
    batched = [(x, d - lead) for x, d, lead in given if d is not None]
    # Where the largest operand has it, so that it is the small ones that are transposed.
    new = min(max(max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))[1], 0), rank)

    def shifted(axes: Axes) -> Axes:
        return tuple(d + (d >= new) for d in axes)

    def placed(x: Any, d: int | None, lead: int) -> tuple[Any, int]:
        if d is None:
            return jnp.expand_dims(x, lead + new), lead
        sizes = (*x.shape[:d], *x.shape[d + 1 :])[lead : lead + rank]
        if lead <= d <= lead + rank or any(n != 1 for n in sizes):
            return jnp.moveaxis(x, d, lead + new), lead
        # The operand had no axis of the domain's yet, so the domain moves to where this one is.
        ones = [k + (k >= d) for k in range(lead, lead + rank)]
        lead = d if d < lead else d - rank
        others = [lead + k for k in range(rank + 1) if k != new]
        return lax.expand_dims(lax.squeeze(x, ones), others), lead

    operands, leads = zip(*(placed(*x) for x in given), strict=True)
    call = call.replace(
        shape=(*call.shape[:new], size, *call.shape[new:]),
        axes=shifted(call.axes),
        summed=tuple(map(shifted, call.summed)),
        operand_leads=leads,
    )
    return bind(call, operands), [lead + new for lead in call.result_leads]


def _first(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, None]:
    (x,), (d,) = operands, dims
    if d is None:
        return x, None
    if (aval := jax.typeof(x)).sharding.spec.partitions[d]:
        spec = [None if k == d else part for k, part in enumerate(aval.sharding.spec.partitions)]
        x = jax.sharding.reshard(x, aval.sharding.update(spec=PartitionSpec(*spec)))
    return lax.index_in_dim(x, 0, d, keepdims=False), None


# Takes the mapped axis off a value that is the same in each item of the innermost vmap.
_of_any_item_p = Primitive("jaxkern_of_any_item")
_of_any_item_p.def_abstract_eval(lambda x: x)
of_any_item = _of_any_item_p.bind

batching.fancy_primitive_batchers[kernel_p] = _batch
batching.fancy_primitive_batchers[_of_any_item_p] = _first
