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
    """Rows `x` and `y` become `cos x - back y` and `cos y + forth x`. Each pair has an entry.

    Both `forth` and `back` are the sine, unless the two rows are held in different units.
    """

    cos: Array
    forth: Array
    back: Array


def angle(gap: Array, rise: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The smaller rotation that makes `[[0, rise / 2], [rise / 2, gap]]` diagonal, where `wanted`.

    Returns its cosine, its sine over `rise`, and the gap after it. With `radius = hypot(gap, rise)`
    the tangent is `rise / (|gap| + radius)`, signed by `gap`. Normalising that fraction's two
    parts, rather than dividing them, takes two square roots and one division in all. The square of
    `radius` must be in range.
    """
    square = rise * rise
    radius = lax.sqrt(fma(gap, gap, square))
    run = abs(gap) + radius
    inverse = lax.rsqrt(fma(run, run, square))
    slope = jnp.where(wanted, flip_sign(inverse, gap), 0)
    return jnp.where(wanted, run * inverse, 1), slope, flip_sign(radius, gap)


def pairs(x: Array) -> tuple[Array, Array, Array]:
    """The first row of each pair, the second of each, and the odd row if there is one."""
    half = len(x) // 2
    return x[:half], x[half : 2 * half], x[2 * half :]


def rotate(x: Array, by: Rotation) -> Array:
    first, second, odd = pairs(x)
    cos, forth, back = (y[:, None] for y in by)
    return _join(fma(first, cos, -back * second), fma(second, cos, forth * first), odd)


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


def shifted(diagonal: Array, shift: Array) -> Array:
    """A diagonal, with `shift` moved from the first entry of each pair to the second."""
    first, second, odd = pairs(diagonal)
    return _join(first - shift, second + shift, odd)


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
