"""The Cholesky factorisation."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import (
    columns,
    for_each,
    put,
    repeat,
    rows,
    take,
    tile,
    unrolls,
    with_tile,
)
from jaxkern.maths.linalg.triangular import less_product, substitute

# The side of a tile. With a column and a row of factors, it fills AVX2's registers.
_SIDE = 3

# The factor so far, and whether a pivot was not positive.
State = tuple[Array, Array]


def cholesky(a: Array) -> Array:
    """The factor of the lower triangle of `a`, in place of that triangle.

    A pivot that is not positive makes the whole result NaN.
    """
    factor, failed = (_whole if unrolls(len(a), a.size) else _in_tiles)(a, jnp.bool(False))
    return jnp.where(failed, jnp.nan, factor)


def _whole(a: Array, failed: Array) -> State:
    def eliminate(k: Array, state: State) -> State:
        rest, failed = state
        column = take(rest, k, axis=1)
        pivot = take(column, k)
        root = lax.sqrt(pivot)
        column = put(column * (1 / root), k, root)
        rest = jnp.where(columns(a) > k, fma(-column[:, None], column[None, :], rest), rest)
        return jnp.where(lower, put(rest, k, column, axis=1), a), failed | ~(pivot > 0)

    lower = rows(a) >= columns(a)
    return for_each(range(len(a)), eliminate, (a, failed), entries=a.size)


def _in_tiles(a: Array, failed: Array) -> State:
    """Some columns at a time, from the left. After the first few, the rest are whole tiles."""
    count, rest = divmod(len(a), _SIDE)

    def factor_columns(j: ArrayLike, width: int, below: ArrayLike, state: State) -> State:
        def updated(x: Array, i: ArrayLike, height: int) -> Array:
            return less_product(tile(x, (i, j), (height, width)), x, x.T, (i, j), j)

        def solve_tile(block: Array, x: Array) -> Array:
            i = rest + _SIDE * block
            return with_tile(x, (i, j), substitute(corner, updated(x, i, _SIDE).T).T)

        x, failed = state
        corner, failed = _whole(updated(x, j, width), failed)
        above = tile(x, (j, j), (width, width))
        x = with_tile(x, (j, j), jnp.where(rows(corner) >= columns(corner), corner, above))
        return repeat(below, count, solve_tile, x), failed

    state = factor_columns(0, rest, 0, (a, failed)) if rest else (a, failed)
    return repeat(0, count, lambda k, s: factor_columns(rest + _SIDE * k, _SIDE, k + 1, s), state)
