"""The Cholesky factorisation, by strips of the factor's transpose."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.blocked.strips import (
    HEIGHT,
    leading_product,
    over_rows,
    over_tiles,
    some_columns,
    substituted,
    width_of,
)
from jaxkern.maths.linalg.steps import columns, rows, tile, with_tile

# The upper factor so far, room for a strip, and whether a pivot was not positive.
State = tuple[Array, Array, Array]


def cholesky(a: Array) -> Array:
    size, height, width = len(a), min(HEIGHT, len(a)), width_of(len(a))

    def factor_strip(i: Array, state: State) -> State:
        upper, strip, failed = state

        def update(j: Array, _: Array, strip: Array) -> Array:
            total = leading_product(
                some_columns(upper, i, height), some_columns(upper, j, width), i
            )
            return with_tile(strip, (0, j), tile(a, (j, i), (width, height)).T - total)

        def solve(j: Array, _: Array, upper: Array) -> Array:
            solved = substituted(
                lambda *place: corner[place], some_columns(strip, j, width), scales
            )
            for k, row in enumerate(solved):
                row = jnp.where(j + rows(row) == i + k, corner[k, k], row)
                upper = with_tile(upper, (i + k, j), row[None])
            return upper

        strip = over_tiles(i, size, update, strip)
        corner, scales, is_bad = _factored(some_columns(strip, i, height))
        return over_tiles(i, size, solve, upper), strip, failed | is_bad

    start = jnp.zeros_like(a), jnp.zeros((height, size), a.dtype), jnp.bool(False)
    upper, _, failed = over_rows(size, height, factor_strip, start)
    return jnp.where(failed, jnp.nan, jnp.where(rows(a) >= columns(a), upper.T, a))


def _factored(corner: Array) -> tuple[dict[tuple[int, int], Array], list[Array], Array]:
    """From an upper triangle: the lower factor, its diagonal's reciprocals, and if it failed."""
    lower, scales, failed = dict[tuple[int, int], Array](), list[Array](), jnp.bool(False)
    for i in range(len(corner)):
        for j in range(i + 1):
            rest = corner[j, i]
            for k in range(j):
                rest = fma(-lower[j, k], lower[i, k], rest)
            lower[i, j] = rest * scales[j] if j < i else lax.sqrt(rest)
        scales.append(1 / lower[i, i])
        failed |= ~(rest > 0)
    return lower, scales, failed
