"""The Cholesky factorisation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import columns, for_each, put, rows, take


def cholesky(a: Array) -> Array:
    """The factor of the lower triangle of `a`, in place of that triangle.

    A pivot that is zero or negative makes the whole result NaN. As in JAX, a NaN in `a` spoils
    only the entries that depend on it.
    """

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, failed = state
        column = take(rest, k, axis=1)
        pivot = take(column, k)
        root = lax.sqrt(pivot)
        column = put(column * (1 / root), k, root)
        rest = jnp.where(columns(a) > k, fma(-column[:, None], column[None, :], rest), rest)
        # Without this mask, a real loop would update the upper triangle too.
        return jnp.where(lower, put(rest, k, column, axis=1), a), failed | (pivot <= 0)

    lower = rows(a) >= columns(a)
    factor, failed = for_each(range(len(a)), eliminate, (a, jnp.bool(False)), entries=a.size)
    return jnp.where(failed, jnp.nan, factor)
