"""What the Jacobi methods for eigh and svd share.

A sweep rotates every pair of rows once. Visiting the pairs by index would need either a copy of the
code for each pair or a computed address for each entry. So the rows move instead, like players in
a round-robin tournament: every round pairs row `i` with row `i + n // 2`, and then all rows move on
by one seat. An odd row sits the round out. After a sweep, each row is back where it began.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern.maths.floats import flip_sign
from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import State, for_each, rows, take

# Convergence is quadratic in the end, and a 64 x 64 matrix takes about 10 sweeps, or 30 if its
# spectrum spans the whole precision. The limit only rules out a hang.
_MOST_SWEEPS = 60
# A round takes about this many times the operations of a step of elimination.
_ROUND_COST = 4


class Rotation(NamedTuple):
    """One entry for each pair. `shift` moves from the pair's first diagonal entry to its second."""

    cos: Array
    sin: Array
    shift: Array


def rotation(first: Array, second: Array, off: Array, wanted: Array) -> Rotation:
    """The smaller rotation that makes `[[first, off], [off, second]]` diagonal, where `wanted`.

    With `gap = second - first` and `radius = hypot(gap, 2 off)`, the tangent is
    `2 off / (|gap| + radius)`, signed by `gap`. Normalising that fraction's two parts, rather than
    dividing them, takes two square roots and one division in all. Their squares must be in range.
    """
    gap, rise = second - first, off + off
    square = rise * rise
    radius = lax.sqrt(fma(gap, gap, square))
    run = abs(gap) + radius
    inverse = lax.rsqrt(fma(run, run, square))
    sin = jnp.where(wanted, flip_sign(rise, gap) * inverse, 0)
    return Rotation(jnp.where(wanted, run * inverse, 1), sin, sin * sin * flip_sign(radius, gap))


def pairs(x: Array) -> tuple[Array, Array, Array]:
    """The first row of each pair, the second of each, and the odd row if there is one."""
    half = len(x) // 2
    return x[:half], x[half : 2 * half], x[2 * half :]


def rotate(x: Array, by: Rotation) -> Array:
    first, second, odd = pairs(x)
    cos, sin = by.cos[:, None], by.sin[:, None]
    return _join(fma(first, cos, -sin * second), fma(second, cos, sin * first), odd)


def row_products(x: Array, y: Array) -> Array:
    return lax.dot_general(x, y, (((1,), (1,)), ((0,), (0,))), lax.Precision.HIGHEST)


def move_on(x: Array) -> Array:
    """Seats the rows for the next round."""
    first, second, odd = pairs(x)
    if len(odd):
        return _join(second[:1], first[:-1], second[1:], odd, first[-1:])
    if len(first) == 1:
        return x
    # With an even number, row 0 keeps its seat and the others circle past it.
    return _join(first[:1], second[:1], first[1:-1], second[1:], first[-1:])


def shifted(diagonal: Array, by: Rotation) -> Array:
    """The diagonal of a symmetric matrix after the rotation."""
    first, second, odd = pairs(diagonal)
    return _join(first - by.shift, second + by.shift, odd)


def sweep(play_round: Callable[[State], State], state: State, shape: tuple[int, ...]) -> State:
    """As many rounds as it takes for all rows of a matrix of this shape to meet."""
    count, length = shape
    rounds = range(count if count % 2 else count - 1)
    entries = _ROUND_COST * count * length
    return for_each(rounds, lambda _, state: play_round(state), state, entries=entries)


def converge(
    unfinished: Callable[[State], Array], one_sweep: Callable[[State], State], state: State
) -> State:
    return lax.while_loop(
        lambda carry: unfinished(carry[1]) & (carry[0] < _MOST_SWEEPS),
        lambda carry: (carry[0] + 1, one_sweep(carry[1])),
        (np.int32(0), state),
    )[1]


def sort_rows(keys: Array, *arrays: Array) -> tuple[Array, ...]:
    """The arrays, with their rows in the ascending order of `keys`. Ties keep their order."""

    def place(k: Array, placed: tuple[Array, ...]) -> tuple[Array, ...]:
        key = take(keys, k)
        ahead = jnp.where(rows(keys) < k, keys <= key, keys < key)
        rank = jnp.sum(ahead, dtype=np.int32)
        moves = zip(arrays, placed, strict=True)
        return tuple(jnp.where(rows(x) == rank, take(x, k)[None], old) for x, old in moves)

    # Row 0 keeps whichever place no other row takes.
    start = tuple(jnp.broadcast_to(x[:1], x.shape) for x in arrays)
    return for_each(range(1, len(keys)), place, start, entries=sum(x.size for x in arrays))


def _join(*parts: Array) -> Array:
    return lax.concatenate([part for part in parts if len(part)], 0)
