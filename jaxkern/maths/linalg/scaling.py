"""Exact scaling, so that sums of squares neither overflow nor underflow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import exponent, power_of_two, to_signed, to_unsigned


def factors(largest: Array, target: int = 0) -> tuple[Array, Array]:
    """A power of two that takes `largest` towards `2**target`, and its inverse. Both are normal."""
    limit = jnp.finfo(largest.dtype).maxexp - 2
    excess = jnp.clip(exponent(largest) - target, -limit, limit)
    return power_of_two(-excess), power_of_two(excess)


def leading_power(x: Array) -> tuple[Array, Array]:
    """The power of two at or just under `x`, and its inverse, in two operations.

    `x` must not be negative, nor in the top binade. For 0 they are 0 and a finite number.
    """
    info = jnp.finfo(x.dtype)
    field = to_signed(x) & -(1 << info.nmant)
    inverse = (2 * (info.maxexp - 1) << info.nmant) - field
    return lax.bitcast_convert_type(field, x.dtype), lax.bitcast_convert_type(inverse, x.dtype)


def geometric_mean(x: Array, y: Array) -> Array:
    """Of numbers that are not negative, to within 7%. It cannot overflow or underflow."""
    return lax.bitcast_convert_type((to_unsigned(x) + to_unsigned(y)) >> 1, x.dtype)
