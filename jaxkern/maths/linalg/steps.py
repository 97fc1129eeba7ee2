"""The loop and the indexing that the algorithms share.

Step `k` of an algorithm updates a whole matrix, under a mask such as `rows(a) > k`. In an unrolled
loop the masks are constants, and what remains is the arithmetic of a hand-written routine. In a
real loop the code is that of one step. A mask is always a select: a product with zero would not
fold away, and would turn an infinity into NaN.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

State = TypeVar("State")

# Steps times the entries that each updates. This unrolls a factorisation up to 8 x 8, which is
# about 1,000 scalar operations, or half a second of compiling.
_MOST_UNROLLED = 512


def unrolls(count: int, entries: int) -> bool:
    """Whether to unroll `count` steps that each update `entries` numbers."""
    return count * entries <= _MOST_UNROLLED


def for_each(
    indices: range, step: Callable[[Array, State], State], state: State, *, entries: int
) -> State:
    """`state = step(k, state)` for each `k`, an int32. A step updates about `entries` numbers."""
    if not indices:
        return state

    def counted(i: Array, state: State) -> State:
        return step(np.int32(indices.start) + np.int32(indices.step) * i, state)

    unroll = unrolls(len(indices), entries)
    return lax.fori_loop(np.int32(0), np.int32(len(indices)), counted, state, unroll=unroll)


def repeat(
    first: ArrayLike, end: ArrayLike, step: Callable[[Array, State], State], state: State
) -> State:
    """The same as a real loop, whose bounds may depend on the counters of those around it."""
    first, end = (jnp.asarray(x, np.int32) for x in (first, end))
    return lax.while_loop(lambda s: s[0] < end, lambda s: (s[0] + 1, step(*s)), (first, state))[1]


def tile(x: Array, corner: tuple[ArrayLike, ArrayLike], shape: tuple[int, int]) -> Array:
    return lax.dynamic_slice(x, _positions(corner), shape, allow_negative_indices=False)


def with_tile(x: Array, corner: tuple[ArrayLike, ArrayLike], value: Array) -> Array:
    return lax.dynamic_update_slice(x, value, _positions(corner), allow_negative_indices=False)


def _positions(corner: tuple[ArrayLike, ArrayLike]) -> list[Array]:
    return [jnp.asarray(i, np.int32) for i in corner]


def in_blocks(
    size: int, width: int, step: Callable[[ArrayLike, int, State], State], state: State
) -> State:
    """`step` takes where a block starts and its width. Only the first may be narrower."""
    count, rest = divmod(size, width)
    state = step(0, rest, state) if rest else state
    return (
        repeat(0, count, lambda i, s: step(rest + width * i, width, s), state) if count else state
    )


def upwards_or_down(count: int, upwards: bool) -> range:
    return range(count) if upwards else range(count)[::-1]


def rows(x: Array) -> Array:
    """The row of each entry of a matrix, or the position of each entry of a vector."""
    return lax.broadcasted_iota(np.int32, x.shape, 0)


def columns(x: Array) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, 1)


def take(x: Array, k: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(x, k, axis, keepdims=False, allow_negative_indices=False)


def put(x: Array, k: Array, value: Array, axis: int = 0) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, k, axis, allow_negative_indices=False)


def diagonal(x: Array) -> Array:
    """Of a square matrix."""
    return lax.slice(x.reshape(-1), (0,), (x.size,), (len(x) + 1,))


def identity(shape: tuple[int, int], dtype: np.dtype) -> Array:
    zeros = jnp.zeros(shape, dtype)
    return jnp.where(rows(zeros) == columns(zeros), 1, zeros)
