"""The maths of the row built-ins. Their derivatives come from these definitions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern.ops.helpers import divided, is_float, narrowed, promoted, rowwise, wide


@rowwise
def softmax(x: Array, where: Array | None) -> Array:
    x = _real(x)
    row = _masked(wide(x), where, -jnp.inf)
    weights = jnp.exp(row - _peak(row))
    total = jnp.sum(weights)
    return narrowed(_masked(weights * divided(jnp.ones_like(total), total), where, 0), x)


@rowwise
def log_softmax(x: Array, where: Array | None) -> Array:
    x = _real(x)
    row = _masked(wide(x), where, -jnp.inf)
    shifted = row - _peak(row)
    return narrowed(_masked(shifted - _log_mass(shifted), where, -jnp.inf), x)


@rowwise
def logsumexp(x: Array, where: Array | None) -> Array:
    x = _real(x)
    row = _masked(wide(x), where, -jnp.inf)
    peak = _peak(row)
    return narrowed(peak + _log_mass(row - jnp.where(jnp.isfinite(peak), peak, 0)), x)


@rowwise
def softmax_cross_entropy(logits: Array, label: Array) -> Array:
    logits = _real(logits)
    row = wide(logits)
    peak = _peak(row)
    position = lax.iota(label.dtype, row.size)
    chosen = jnp.sum(jnp.where(position == label, row, 0))
    loss = _log_mass(row - peak) + (peak - chosen)
    # Unlike `row.size`, the last position leaves the row's length out of the generated code.
    in_range = (label >= 0) & (label <= jnp.max(position, initial=-1))
    return narrowed(jnp.where(in_range.reshape(()), loss, jnp.nan), logits)


@rowwise
def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: Array) -> Array:
    x = _real(x)
    # Without the shift, mean(x**2) - mean(x)**2 would cancel. Any shift gives the same result, so
    # it has no derivative, which saves the backward pass a sweep.
    row = wide(x) - jnp.mean(lax.stop_gradient(wide(x)))
    mean = jnp.mean(row)
    variance = jnp.mean(row * row) - mean * mean
    scale = _rsqrt(jnp.where(variance < 0, 0, variance) + eps.astype(row.dtype))
    return _weighted(row * scale - mean * scale, x, weight, bias)


@rowwise
def rms_norm(x: Array, weight: Array | None, eps: Array) -> Array:
    x = _real(x)
    row = wide(x)
    return _weighted(row * _rsqrt(jnp.mean(row * row) + eps.astype(row.dtype)), x, weight, None)


def _weighted(y: Array, x: Array, weight: Array | None, bias: Array | None) -> Array:
    dtype = jnp.result_type(*(a for a in (x, weight, bias) if a is not None))
    y = y.astype(jnp.float32 if dtype.itemsize < 4 else dtype)
    if weight is not None:
        y = y * weight.astype(y.dtype)
    if bias is not None:
        y = y + bias.astype(y.dtype)
    return y.astype(dtype)


def _real(x: Array) -> Array:
    (x,) = promoted(jnp.exp, x)
    if not is_float(x):
        raise TypeError("it takes real numbers")
    return x


def _masked(row: Array, where: Array | None, outside: float) -> Array:
    return row if where is None else jnp.where(where, row, outside)


def _peak(row: Array) -> Array:
    """Subtracting it prevents overflow and changes no result, so it has no derivative."""
    return jnp.max(lax.stop_gradient(row), initial=-jnp.inf)


def _log_mass(shifted: Array) -> Array:
    """`log(sum(exp(shifted)))` for a row whose peak is 0. A row without mass gives 0."""
    weights = jnp.exp(shifted)
    return _log_total(jnp.sum(weights), jnp.sum(jnp.where(shifted < 0, weights, 0)))


@jax.custom_jvp
def _rsqrt(x: Array) -> Array:
    """JAX's own derivative differs between versions, and one prebuilt kernel must serve all."""
    return lax.rsqrt(x)


@_rsqrt.defjvp
def _rsqrt_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = _rsqrt(*primals)
    return result, tangents[0] * (-0.5 * result / primals[0])


@jax.custom_jvp
def _log_total(total: Array, below_peak: Array) -> Array:
    """A total near 1 has rounded its small terms away, so those are summed apart too."""
    return jnp.log1p(jnp.where(total < 2, below_peak, total - 1))


@_log_total.defjvp
def _log_total_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    total = primals[0]
    return _log_total(*primals), divided(tangents[0], jnp.where(total == 0, 1, total))
