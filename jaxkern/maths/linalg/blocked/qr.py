"""The QR factorisation. A few reflectors at a time meet each tile of columns."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg import qr as in_lane
from jaxkern.maths.linalg.blocked.strips import HEIGHT, over_tiles, some_columns, width_of
from jaxkern.maths.linalg.steps import columns, identity, in_blocks, put, rows, take, with_tile

# A reflector's number, its column as that is stored, and its `tau`.
Reflector = tuple[Any, Array, Array]


def geqrf(a: Array) -> tuple[Array, Array]:
    def eliminate(i: ArrayLike, height: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, taus), found = state, list[Reflector]()
        for k, column in enumerate(jnp.unstack(some_columns(a, i, height), axis=1)):
            column = _reflected(column[:, None], found)[:, 0] if found else column
            found.append((i + k, *in_lane.reflector(column, i + k, _largest_below, _squares_from)))
        a = _apply(a, found, i + height)
        for k, column, tau in found:
            a, taus = put(a, k, column, axis=1), put(taus, k, tau)
        return a, taus

    count = min(a.shape)
    return in_blocks(count, HEIGHT, eliminate, (a, jnp.zeros(count, a.dtype)))


def _largest_below(column: Array, k: Array) -> Array:
    return jnp.max(jnp.where(rows(column) > k, abs(column), 0))


def _squares_from(column: Array, k: Array) -> Array:
    rest = jnp.where(rows(column) >= k, column, 0)
    return lax.dot(rest, rest)


def householder_product(a: Array, taus: Array) -> Array:
    return form_q(a, taus, a.shape[1])


def form_q(a: Array, taus: Array, width: int) -> Array:
    # The later reflectors have left the columns before a strip's as they are in the identity.
    return _apply_all(a, taus, identity((len(a), width), a.dtype), upwards=False, skips=True)


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    product = _apply_all(a, taus, c if left else c.T, upwards=left == transpose, skips=False)
    return product if left else product.T


def _apply_all(a: Array, taus: Array, c: Array, upwards: bool, skips: bool) -> Array:
    def apply(i: ArrayLike, height: int, c: Array) -> Array:
        i = jnp.asarray(i if upwards else len(taus) - height - i, jnp.int32)
        strip = jnp.unstack(some_columns(a, i, height), axis=1)
        found = [(i + k, column, take(taus, i + k)) for k, column in enumerate(strip)]
        return _apply(c, found if upwards else found[::-1], i * skips, skips)

    return in_blocks(len(taus), HEIGHT, apply, c)


def _apply(
    c: Array, reflectors: Sequence[Reflector], first: ArrayLike, skips: bool = False
) -> Array:
    """To the columns from `first` on. With `skips`, none meets a column before its own."""
    vectors = _vectors(reflectors)
    overlaps = lax.dot(vectors, vectors.T)

    def reflect(j: Array, new: Array, c: Array) -> Array:
        old = some_columns(c, j, width_of(c.shape[1]))
        changed = _reflected(old, reflectors, vectors, overlaps, j if skips else None)
        return with_tile(c, (0, j), jnp.where(j + columns(old) >= new, changed, old))

    return over_tiles(first, c.shape[1], reflect, c)


def _vectors(reflectors: Sequence[Reflector]) -> Array:
    return jnp.stack([jnp.where(rows(v) > k, v, rows(v) == k) for k, v, _ in reflectors])


def _reflected(
    c: Array,
    reflectors: Sequence[Reflector],
    vectors: Array | None = None,
    overlaps: Array | None = None,
    place: Array | None = None,
) -> Array:
    """All meet `c` as it was. What the earlier would have changed follows from their overlaps.

    If `c` has a `place` among the columns, those before a reflector's get none of its NaNs.
    """
    vectors = _vectors(reflectors) if vectors is None else vectors
    overlaps = lax.dot(vectors, vectors.T) if overlaps is None else overlaps
    is_met = rows(c) >= lax.min(*(jnp.asarray(reflectors[i][0], jnp.int32) for i in (0, -1)))
    changes, new = list[Array](), c
    meets = [True if place is None else place + columns(c)[0] >= k for k, _, _ in reflectors]
    for i, along in enumerate(jnp.unstack(lax.dot(vectors, jnp.where(is_met, c, 0)))):
        for k, change in enumerate(changes):
            along = jnp.where(meets[k], fma(change, overlaps[i, k], along), along)
        tau = reflectors[i][2]
        # A tau of zero means the identity, even for an infinite entry.
        changes.append(jnp.where(tau == 0, 0, -tau * along))
        new = jnp.where(meets[i], fma(vectors[i][:, None], changes[i][None], new), new)
    return jnp.where(is_met, new, c)


qr = functools.partial(in_lane.factors_by, geqrf, form_q)
