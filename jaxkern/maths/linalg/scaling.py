"""Exact scaling, so that sums of squares neither overflow nor underflow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import exponent, power_of_two, to_signed, width


def factors(largest: Array, target: int = 0) -> tuple[Array, Array]:
    """A power of two that takes `largest` towards `2**target`, and its inverse. Both are normal."""
    limit = jnp.finfo(largest.dtype).maxexp - 2
    excess = jnp.clip(exponent(largest) - target, -limit, limit)
    return power_of_two(-excess), power_of_two(excess)


def size(x: Array) -> Array:
    """The bits of `|x|`. Those are in the order of the numbers, and cheaper to compare."""
    return to_signed(abs(x))


def binades(count: int, like: Array) -> int:
    """What a `size` gains when its number is multiplied by `2**count`."""
    return count << jnp.finfo(f"float{width(like)}").nmant


def leading_power(size: Array) -> tuple[Array, Array]:
    """The power of two at or just under a `size`, and its inverse, in two operations.

    The size must not be in the top binade. For 0 they are 0 and a finite number.
    """
    info = jnp.finfo(f"float{width(size)}")
    field = size & -binades(1, size)
    inverse = binades(2 * (info.maxexp - 1), size) - field
    power, inverse = (lax.bitcast_convert_type(x, info.dtype) for x in (field, inverse))
    return power, inverse
