"""Forward and back substitution."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import (
    for_each,
    in_blocks,
    put,
    repeat,
    rows,
    take,
    tile,
    unrolls,
    with_tile,
)

# The rows and columns of a tile of the solution, which stays in registers.
_HEIGHT, _WIDTH = 4, 3


def solved_by(
    forwards: Callable[[Array, Array, bool], Array],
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
    a = a.conj() if conjugate_a else a
    # x a = b is a.T x.T = b.T.
    if transpose_a == left_side:
        a, lower = a.T, not lower
    b = b if left_side else b.T
    x = (
        forwards(a, b, unit_diagonal)
        if lower
        else forwards(a[::-1, ::-1], b[::-1], unit_diagonal)[::-1]
    )
    return x if left_side else x.T


def _forwards(a: Array, b: Array, unit_diagonal: bool) -> Array:
    if unrolls(len(a), b.size):
        return substitute(a, b, unit_diagonal)

    def solve_rows(i: ArrayLike, height: int, x: Array) -> Array:
        def solve_tile(j: ArrayLike, width: int, x: Array) -> Array:
            rest = less_product(tile(x, (i, j), (height, width)), a, x, (i, j), i)
            corner = tile(a, (i, i), (height, height))
            return with_tile(x, (i, j), substitute(corner, rest, unit_diagonal))

        return in_blocks(b.shape[1], _WIDTH, solve_tile, x)

    return in_blocks(len(a), _HEIGHT, solve_rows, b)


def less_product(
    piece: Array, a: Array, b: Array, corner: tuple[ArrayLike, ArrayLike], terms: ArrayLike
) -> Array:
    """`piece`, less the tile of `a[:, :terms] @ b[:terms]` that starts at `corner`."""
    (i, j), (height, width) = corner, piece.shape

    def subtract(k: Array, piece: Array) -> Array:
        return fma(-tile(a, (i, k), (height, 1)), tile(b, (k, j), (1, width)), piece)

    return repeat(0, terms, subtract, piece)


def substitute(a: Array, b: Array, unit_diagonal: bool = False) -> Array:
    """Solves with the lower triangle of a small matrix."""

    def eliminate(k: Array, x: Array) -> Array:
        column, solved = take(a, k, axis=1), take(x, k)
        if not unit_diagonal:
            # Every column of `b`, and every solve with the same factor, shares the reciprocal.
            solved *= 1 / take(column, k)
        return put(jnp.where(rows(x) > k, fma(-column[:, None], solved[None, :], x), x), k, solved)

    return for_each(range(len(a)), eliminate, b, entries=b.size)


triangular_solve = functools.partial(solved_by, _forwards)
