"""Forward and back substitution."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.linalg import triangular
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

# With so few right-hand sides, vectors run along the matrix, and a strip has the second height.
_FEW_SIDES, _TALL = 2, 8


def _forwards(a: Array, b: Array, unit_diagonal: bool) -> Array:
    (size, sides), is_narrow = b.shape, b.shape[1] <= _FEW_SIDES
    height, width = min(_TALL if is_narrow else HEIGHT, size), width_of(sides)

    def solve_strip(i: Array, x: Array) -> Array:
        strip, corner = tile(a, (i, 0), (height, size)), tile(a, (i, i), (height, height))
        scales = None if unit_diagonal else [1 / corner[k, k] for k in range(height)]

        def solve_tile(j: Array, _: Array, x: Array) -> Array:
            known = some_columns(x, j, width)
            if is_narrow:
                # Whole rows suit a matrix that lies either way, where the first few would not.
                total = lax.dot(
                    jnp.where(columns(strip) < i, strip, 0), jnp.where(rows(x) < i, known, 0)
                )
            else:
                total = leading_product(strip.T, known, i)
            rest = tile(b, (i, j), (height, width)) - total
            for k, row in enumerate(substituted(lambda *place: corner[place], rest, scales)):
                x = with_tile(x, (i + k, j), row[None])
            return x

        return over_tiles(0, sides, solve_tile, x)

    return over_rows(size, height, solve_strip, jnp.zeros_like(b))


triangular_solve = functools.partial(triangular.solved_by, _forwards)
