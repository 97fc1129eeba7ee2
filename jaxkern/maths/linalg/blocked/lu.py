"""The LU factorisation in Crout's order: a few columns of L, and then as many rows of U.

No row is moved until the end. Each keeps its position, and those before the step's are done.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.blocked.strips import (
    HEIGHT,
    WIDTH,
    leading_product,
    over_tiles,
    some_columns,
    substituted,
    width_of,
)
from jaxkern.maths.linalg.lu import pivot_size, reciprocal
from jaxkern.maths.linalg.steps import columns, in_blocks, put, repeat, rows, take, tile, with_tile

# With more rows than this, it pays to skip the first few if they are all done.
_FEW_ROWS = 48


class _Rows(NamedTuple):
    """The position that each step swapped in, the row at each position, and each row's position."""

    pivots: Array
    order: Array
    positions: Array

    def pivoted(self, column: Array, k: Array) -> tuple["_Rows", Array]:
        """After step `k`, and the row that it chose. A NaN is chosen only if it comes first."""
        size = pivot_size(column)
        size = jnp.where(size == size, size, jnp.where(self.positions == k, jnp.inf, -1))
        size = jnp.where(self.positions >= k, size, -1)
        # As integers, which compare in one instruction.
        size = lax.bitcast_convert_type(size, f"i{size.dtype.itemsize}")
        chosen = jnp.min(jnp.where(size == jnp.max(size), self.positions, len(column) - 1))
        row, displaced = take(self.order, chosen), take(self.order, k)
        order = put(put(self.order, chosen, displaced), k, row)
        positions = put(put(self.positions, displaced, chosen), row, k)
        return _Rows(put(self.pivots, k, chosen), order, positions), row


# L's transpose, with the rows in their first order; U; and the rows.
State = tuple[Array, Array, _Rows]


def _column_sums(upper: Array, lower: Array, positions: Array, i: ArrayLike) -> Array:
    """What the first `i` steps take from a strip's columns, in all rows that are not done."""
    size = len(positions)
    if size <= _FEW_ROWS:
        return leading_product(upper, lower, i)

    def add(j: Array, _: Array, total: Array) -> Array:
        return with_tile(total, (0, j), leading_product(upper, some_columns(lower, j, WIDTH), i))

    first = jnp.min(jnp.where(positions >= i, rows(positions), size - 1))
    return over_tiles(first & -WIDTH, size, add, jnp.zeros((upper.shape[1], size), lower.dtype))


def lu(a: Array) -> tuple[Array, Array, Array]:
    count, width = min(a.shape), width_of(a.shape[1])

    def factor_strip(i: ArrayLike, height: int, state: State) -> State:
        lower, upper, order = state
        total = _column_sums(some_columns(upper, i, height), lower, order.positions, i)
        factors, chosen = list[Array](), list[Array]()

        def corner(row: int, column: int) -> Array:
            return take(factors[column], chosen[row])

        for k, column in enumerate(jnp.unstack(some_columns(a, i, height).T - total)):
            above = jnp.stack([take(column, x) for x in chosen]) if k else jnp.zeros(0)
            for factor, entry in zip(factors, substituted(corner, above, None), strict=True):
                column = fma(-factor, entry, column)
            order, row = order.pivoted(column, jnp.asarray(i + k, np.int32))
            factors.append(column * reciprocal(take(column, row)))
            chosen.append(row)

        def solve_tile(j: Array, _: Array, upper: Array) -> Array:
            known = some_columns(upper, j, width)
            total = leading_product(jnp.stack([take(lower, x, 1) for x in chosen], 1), known, i)
            rest = jnp.concatenate([tile(a, (x, j), (1, width)) for x in chosen]) - total
            for k, row in enumerate(substituted(corner, rest, None)):
                upper = with_tile(upper, (i + k, j), row[None])
            return upper

        upper = over_tiles(i, a.shape[1], solve_tile, upper)
        for k, factor in enumerate(factors):
            lower = with_tile(lower, (i + k, 0), factor[None])
        return lower, upper, order

    each = lax.iota(np.int32, len(a))
    lower, upper = (jnp.zeros((count, n), a.dtype) for n in a.shape)
    start = lower, upper, _Rows(each[:count], each, each)
    lower, upper, (pivots, order, _) = in_blocks(count, HEIGHT, factor_strip, start)
    lower = lower.T.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
    lower, upper = (
        jnp.pad(x, [(0, n - m) for n, m in zip(a.shape, x.shape, strict=True)])
        for x in (lower, upper)
    )
    return jnp.where(rows(a) > columns(a), lower, upper), pivots, order


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    def swap(k: Array, order: Array) -> Array:
        other = take(pivots, k)
        other = jnp.where(other < 0, other + permutation_size, other)
        moved, is_inside = (
            put(order, k, take(order, other)),
            (other >= 0) & (other < permutation_size),
        )
        return put(moved, other, jnp.where(is_inside, take(order, k), take(moved, other)))

    return repeat(0, len(pivots), swap, lax.iota(np.int32, permutation_size))
