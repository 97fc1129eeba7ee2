"""What the blocked forms share. A strip is a few rows of a matrix, and a tile a part of a strip."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import repeat, tile

State = TypeVar("State")

# A tile of float32 is eight vectors of AVX2, which is as many as keep its multipliers busy.
HEIGHT, WIDTH = 4, 16

leading_product_p = Primitive("jaxkern_leading_product")
leading_product_p.def_abstract_eval(lambda a, b, _: ShapedArray((a.shape[1], b.shape[1]), a.dtype))


def leading_product(a: Array, b: Array, terms: ArrayLike) -> Array:
    """`a[:terms].T @ b[:terms]`, for a number of terms that is traced. Only a kernel has it."""
    return leading_product_p.bind(a, b, jnp.asarray(terms, np.int32))


def some_columns(x: Array, first: ArrayLike, count: int) -> Array:
    return tile(x, (0, first), (len(x), count))


def over_rows(size: int, height: int, step: Callable[[Array, State], State], state: State) -> State:
    """`step` takes where a strip starts. The last overlaps the one before, and computes it anew."""
    return repeat(
        0,
        -(-size // height),
        lambda i, s: step(lax.min(height * i, np.int32(size - height)), s),
        state,
    )


def over_tiles(
    first: ArrayLike, size: int, step: Callable[[Array, Array, State], State], state: State
) -> State:
    """Through the columns from `first` on, of `size`, with tiles of `width_of(size)`.

    `step` takes where a tile starts, and where its new columns do: the last tile is moved to fit.
    """
    width = width_of(size)

    def at(i: Array, state: State) -> State:
        new = jnp.asarray(first, np.int32) + width * i
        return step(lax.min(new, np.int32(size - width)), new, state)

    return repeat(
        0, lax.div(jnp.asarray(size + width - 1 - first, np.int32), np.int32(width)), at, state
    )


def width_of(size: int) -> int:
    return min(size, WIDTH)


def substituted(
    corner: Callable[[int, int], Array], rows: Array, scales: Sequence[Array] | None
) -> list[Array]:
    """Solves with a small lower triangle. `scales` has the reciprocals of its diagonal, or is 1."""
    solved: list[Array] = []
    for i, row in enumerate(jnp.unstack(rows)):
        for k, earlier in enumerate(solved):
            row = fma(-corner(i, k), earlier, row)
        solved.append(row * scales[i] if scales else row)
    return solved
