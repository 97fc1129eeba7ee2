"""The LU factorisation with partial pivoting."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import columns, for_each, put, rows, take

_Triple = tuple[Array, Array, Array]


def lu(a: Array) -> _Triple:
    """Both factors in one matrix, the row that each step swapped in, and the final order of rows.

    As in LAPACK, the pivot is the first of the largest entries, and one that is zero is not divided
    by. Where two candidates differ only by rounding, LAPACK may choose the other.
    """

    def eliminate(k: Array, state: _Triple) -> _Triple:
        a, pivots, order = state
        chosen, pivot_row, origin = _find_pivot(a, order, k)
        # Each lane has a pivot of its own, so the swap is a select.
        displaced = jnp.where(rows(order) > k, rows(order) == chosen, False)
        a = put(jnp.where(displaced[:, None], take(a, k)[None, :], a), k, pivot_row)
        order = put(jnp.where(displaced, take(order, k), order), k, origin)

        pivot, column = take(pivot_row, k), take(a, k, axis=1)
        column = jnp.where(rows(column) > k, column * reciprocal(pivot), column)
        trailing = (rows(a) > k) & (columns(a) > k)
        a = jnp.where(trailing, fma(-column[:, None], pivot_row[None, :], a), a)
        return put(a, k, column, axis=1), put(pivots, k, chosen), order

    count = min(a.shape)
    start = a, jnp.zeros(count, np.int32), lax.iota(np.int32, len(a))
    return for_each(range(count), eliminate, start, entries=a.size)


def pivot_size(x: Array) -> Array:
    """What LAPACK compares."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def reciprocal(pivot: Array) -> Array:
    return jnp.where(pivot == 0, 1, 1 / pivot)


def _find_pivot(a: Array, order: Array, k: Array) -> _Triple:
    """The index of step `k`'s pivot row, that row, and its entry in `order`."""
    sizes = pivot_size(take(a, k, axis=1))

    def candidate(i: Array) -> tuple[Array, ...]:
        return take(sizes, i), i, take(a, i), take(order, i)

    def compare(i: Array, best: tuple[Array, ...]) -> tuple[Array, ...]:
        better = jnp.where(i > k, take(sizes, i) > best[0], False)
        return tuple(jnp.where(better, *pair) for pair in zip(candidate(i), best, strict=True))

    _, chosen, row, origin = for_each(range(1, len(a)), compare, candidate(k), entries=a.shape[1])
    return chosen, row, origin


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """The order of the rows after each row `k` is swapped in turn with row `pivots[k]`."""

    def swap(k: Array, order: Array) -> Array:
        other = take(pivots, k)
        other = jnp.where(other < 0, other + permutation_size, other)
        return jnp.where(rows(order) == other, take(order, k), put(order, k, take(order, other)))

    start = lax.iota(np.int32, permutation_size)
    return for_each(range(len(pivots)), swap, start, entries=permutation_size)
