"""Comparisons."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.ops.helpers import Binary, elementwise, is_float, partials, promoted


@elementwise
def equal(x: Array, y: Array, /) -> Array:
    """`x == y`."""
    return _compare(jnp.equal, x, y)


@elementwise
def not_equal(x: Array, y: Array, /) -> Array:
    """`x != y`."""
    return _compare(jnp.not_equal, x, y)


@elementwise
def less(x: Array, y: Array, /) -> Array:
    """`x < y`."""
    return _compare(jnp.less, x, y)


@elementwise
def less_equal(x: Array, y: Array, /) -> Array:
    """`x <= y`."""
    return _compare(jnp.less_equal, x, y)


@elementwise
def greater(x: Array, y: Array, /) -> Array:
    """`x > y`."""
    return _compare(jnp.greater, x, y)


@elementwise
def greater_equal(x: Array, y: Array, /) -> Array:
    """`x >= y`."""
    return _compare(jnp.greater_equal, x, y)


@elementwise
def maximum(x: Array, y: Array, /) -> Array:
    """The larger operand, or NaN if either is."""
    a, b = promoted(jnp.maximum, x, y)
    return _maximum(a, b) if is_float(a) else jnp.maximum(x, y)


@elementwise
def minimum(x: Array, y: Array, /) -> Array:
    """The smaller operand, or NaN if either is."""
    a, b = promoted(jnp.minimum, x, y)
    return _minimum(a, b) if is_float(a) else jnp.minimum(x, y)


def _step(x: Array, y: Array) -> Array:
    """1 where `x` is the larger, and a half at a tie."""
    return jnp.where(x > y, 1, jnp.where(x == y, 0.5, jnp.zeros_like(x)))


@partials(_step, lambda x, y: _step(y, x))
def _maximum(x: Array, y: Array) -> Array:
    return jnp.maximum(x, y)


@partials(lambda x, y: _step(y, x), _step)
def _minimum(x: Array, y: Array) -> Array:
    return jnp.minimum(x, y)


def _compare(relation: Binary, x: Array, y: Array) -> Array:
    """jax.numpy may promote a signed and an unsigned integer to a type that cannot hold both."""
    result = relation(x, y)
    if {x.dtype.kind, y.dtype.kind} != {"i", "u"} or any(jax.typeof(z).weak_type for z in (x, y)):
        return result
    unsigned = f"uint{8 * max(x.dtype.itemsize, y.dtype.itemsize)}"
    by_size = relation(x.astype(unsigned), y.astype(unsigned))
    return jnp.where((x < 0) | (y < 0), relation(x >= 0, y >= 0), by_size)
