"""Exact scaling, so that sums of squares neither overflow nor underflow."""

import jax.numpy as jnp
from jax import Array

from jaxkern.maths.floats import exponent, power_of_two


def factors(largest: Array, target: int = 0) -> tuple[Array, Array]:
    """A power of two that takes `largest` towards `2**target`, and its inverse. Both are normal."""
    limit = jnp.finfo(largest.dtype).maxexp - 2
    excess = jnp.clip(exponent(largest) - target, -limit, limit)
    return power_of_two(-excess), power_of_two(excess)


def scaled(a: Array) -> tuple[Array, Array, Array]:
    """`a` with its largest entry made safe to square, the way back, and whether `a` is finite."""
    largest = jnp.max(abs(a))
    # Far above 1, which leaves more of the range to the squares of small entries. The squares of
    # sums of thousands of large entries still fit.
    scale, unscale = factors(largest, jnp.finfo(a.dtype).maxexp * 3 // 8)
    return a * scale, unscale, largest < jnp.inf
