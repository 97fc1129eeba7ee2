"""The signatures of the row built-ins. They check and shape the arguments for the kernels."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern.api.operands import Axis, broadcast_shape, row_axes
from jaxkern.ops import rows
from jaxkern.ops.row_op import RowOp


@RowOp
def softmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, donate: bool = False
) -> Array:
    """`exp(x) / sum(exp(x))` over `axis`. Elements outside `where` are left out, and give 0."""
    return rows.softmax(x, where, axis=axis, donate=donate)


@RowOp
def log_softmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, donate: bool = False
) -> Array:
    """The logarithm of `softmax`, accurate near 0 too. Elements outside `where` give -inf."""
    return rows.log_softmax(x, where, axis=axis, donate=donate)


@RowOp
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    donate: bool = False,
) -> Array:
    """`log(sum(exp(a)))` over `axis`, or over all axes. Elements outside `where` are left out."""
    shape = broadcast_shape("logsumexp", [jnp.shape(x) for x in (a, where) if x is not None])
    result = rows.logsumexp(a, where, axis=axis, donate=donate)
    return jnp.expand_dims(result, row_axes("logsumexp", axis, shape)) if keepdims else result


@RowOp
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, axis: Axis = -1, donate: bool = False
) -> Array:
    """`-log_softmax(logits)[label]` for each row. A label out of range gives NaN, and no gradient.

    `labels` are integers, shaped as `logits` without `axis`.
    """
    name, shape, labels = "softmax_cross_entropy", jnp.shape(logits), jnp.asarray(labels)
    axes = row_axes(name, axis, shape)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(
            f"{name}() got labels of dtype {labels.dtype}. Labels are integer class numbers: "
            "cast them with astype(int), or take the argmax of one-hot ones."
        )
    batch = tuple(n for d, n in enumerate(shape) if d not in axes)
    sizes = (1,) * (len(batch) - labels.ndim) + labels.shape
    if len(sizes) != len(batch) or any(
        1 not in (a, b) and a != b for a, b in zip(sizes, batch, strict=True)
    ):
        raise ValueError(
            f"{name}() got labels of shape {labels.shape} for logits of shape {shape}. "
            f"Give one label for each row: shape {batch}."
        )
    # A wider label would halve the lanes. One that does not fit must stay out of range.
    narrow = labels.astype(jnp.int32)
    if labels.dtype.itemsize > 4:
        narrow = jnp.where(narrow.astype(labels.dtype) == labels, narrow, -1)
    label = jnp.expand_dims(narrow.reshape(sizes), axes)
    return rows.softmax_cross_entropy(logits, label, axis=axis, donate=donate)


@RowOp
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: ArrayLike = 1e-5,
    axis: Axis = -1,
    donate: bool = False,
) -> Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over `axis`.

    `weight` and `bias` have the sizes of those axes, in ascending order.
    """
    weight = _on_row("layer_norm", "weight", weight, x, axis)
    bias = _on_row("layer_norm", "bias", bias, x, axis)
    return rows.layer_norm(x, weight, bias, eps, axis=axis, donate=donate)


@RowOp
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: ArrayLike = 1e-6,
    axis: Axis = -1,
    donate: bool = False,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight` over `axis`. `weight` is as in `layer_norm`."""
    weight = _on_row("rms_norm", "weight", weight, x, axis)
    return rows.rms_norm(x, weight, eps, axis=axis, donate=donate)


def _on_row(
    name: str, role: str, weight: ArrayLike | None, x: ArrayLike, axis: Axis
) -> ArrayLike | None:
    """A weight with its axes in the places of the row's. One of full rank has them there."""
    if weight is None:
        return None
    shape, given = jnp.shape(x), jnp.shape(weight)
    axes = row_axes(name, axis, shape)
    row = tuple(shape[d] for d in axes)
    if given == row:
        return jnp.expand_dims(weight, [d for d in range(len(shape)) if d not in axes])
    if not given or (len(given) == len(shape) and tuple(given[d] for d in axes) == row):
        return weight
    raise ValueError(
        f"{name}() got a {role} of shape {given} for x of shape {shape} and axis={axis}. "
        f"Give it the shape of a row: {row}."
    )
