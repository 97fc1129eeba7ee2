"""Forward and back substitution."""

import jax.numpy as jnp
from jax import Array

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import for_each, put, rows, take, upwards_or_down


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Solves `a x = b` or `x a = b`. A zero on the diagonal gives infinities and NaN."""
    del conjugate_a  # The matrix is real.
    # x a = b is a.T x.T = b.T.
    if transpose_a == left_side:
        a, lower = a.T, not lower
    if left_side:
        return _substitute(a, b, lower, unit_diagonal)
    return _substitute(a, b.T, lower, unit_diagonal).T


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    def eliminate(k: Array, x: Array) -> Array:
        column, solved = take(a, k, axis=1), take(x, k)
        if not unit_diagonal:
            # Every column of `b`, and every solve with the same factor, shares the reciprocal.
            solved *= 1 / take(column, k)
        unsolved = rows(x) > k if lower else rows(x) < k
        return put(jnp.where(unsolved, fma(-column[:, None], solved[None, :], x), x), k, solved)

    return for_each(upwards_or_down(len(a), lower), eliminate, b, entries=b.size)
