"""Fixes the sign that an eigenvector, or a pair of singular vectors, is free to have.

A backward pass may decompose a matrix again, by another algorithm or from entries that were rounded
otherwise. With the other sign, its cotangents would belong to another forward pass. So each vector
is turned to the side of one fixed direction. "Make the largest entry positive" would not do: the
vectors of a symmetric problem have entries of equal size, and rounding would choose between them.

The functions take a primitive's results, with any batch axes.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array


def _faces_away(rows: Array) -> Array:
    # No vector of small integers is at right angles to this direction.
    direction = np.exp(np.sin(np.arange(1, rows.shape[-1] + 1))).astype(rows.dtype)
    return jnp.sum(rows * direction, -1, keepdims=True) < 0


def _turned(rows: Array, turns: Array) -> Array:
    return jnp.where(turns, -rows, rows)


def _eigh(vectors: Array, values: Array) -> Sequence[Array]:
    return _turned(vectors.mT, _faces_away(vectors.mT)).mT, values


def _svd(values: Array, *vectors: Array) -> Sequence[Array]:
    if not vectors:
        return (values,)
    (u, vt), pairs = vectors, values.shape[-1]
    turns = _faces_away(vt)
    # The columns that only fill out a square have no partner.
    u_turns = jnp.concatenate([turns[..., :pairs, :], _faces_away(u.mT[..., pairs:, :])], -2)
    return values, _turned(u.mT, u_turns).mT, _turned(vt, turns)


SIGNS: dict[str, Callable[..., Sequence[Array]]] = {"eigh": _eigh, "svd": _svd}
