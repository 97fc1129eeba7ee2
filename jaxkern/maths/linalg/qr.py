"""The QR factorisation by Householder reflectors, in LAPACK's layout and with its signs.

Reflector `k` is `I - tau v v.T`, where `v` is 0 above row `k` and 1 in it. The rest of `v` is
stored below the diagonal, in column `k`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import copy_sign
from jaxkern.maths.fma import fma
from jaxkern.maths.linalg import scaling
from jaxkern.maths.linalg.steps import (
    columns,
    for_each,
    identity,
    put,
    rows,
    take,
    upwards_or_down,
)

# From a column and a row's number, to a total over the rows from about there on.
_Total = Callable[[Array, Array], Array]


def refusal(*, pivoting: bool, **_: object) -> str | None:
    return "qr has no form with column pivoting" if pivoting else None


def factors_by(
    geqrf: Callable[..., tuple[Array, Array]],
    form_q: Callable[..., Array],
    a: Array,
    *,
    pivoting: bool,
    full_matrices: bool,
    use_magma: bool | None,
) -> tuple[Array, Array]:
    """Q and R. Past the rank of `a`, rounding decides the columns of Q, as it does in LAPACK."""
    del use_magma  # It chooses a library on GPU, and not a result.
    if cause := refusal(pivoting=pivoting):
        raise NotImplementedError(cause)
    width = len(a) if full_matrices else min(a.shape)
    packed, taus = geqrf(a)
    r = packed[:width]
    return form_q(packed, taus, width), jnp.where(rows(r) <= columns(r), r, 0)


def geqrf(a: Array) -> tuple[Array, Array]:
    """R with the reflectors below it, and each reflector's `tau`."""

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        column, tau = reflector(take(a, k, axis=1), k, _largest_below, _squares_from)
        a = jnp.where(columns(a) > k, _reflect(a, column, tau, k), a)
        return put(a, k, column, axis=1), put(taus, k, tau)

    count = min(a.shape)
    return for_each(range(count), eliminate, (a, jnp.zeros(count, a.dtype)), entries=a.size)


def householder_product(a: Array, taus: Array) -> Array:
    return form_q(a, taus, a.shape[1])


def form_q(a: Array, taus: Array, width: int) -> Array:
    """The first `width` columns of the product of the reflectors."""

    def prepend(k: Array, q: Array) -> Array:
        v, tau = take(a, k, axis=1), take(taus, k)
        # The later reflectors have left the columns up to k as they are in the identity.
        column = put(jnp.where(rows(v) > k, -tau * v, 0), k, 1 - tau)
        return put(jnp.where(columns(q) > k, _reflect(q, v, tau, k), q), k, column, axis=1)

    start = identity((len(a), width), a.dtype)
    return for_each(range(len(taus))[::-1], prepend, start, entries=start.size)


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    """The product of `c` with Q or its transpose, without forming Q."""

    def apply(k: Array, c: Array) -> Array:
        return _reflect(c, take(a, k, axis=1), take(taus, k), k)

    # c Q is the transpose of Q.T c.T, and Q.T is the same reflectors in the other order.
    order = upwards_or_down(len(taus), left == transpose)
    product = for_each(order, apply, c if left else c.T, entries=c.size)
    return product if left else product.T


def reflector(
    column: Array, k: Any, largest_below: _Total, squares_from: _Total
) -> tuple[Array, Array]:
    """The reflector that clears `column` below row `k`: the column as it is stored, and `tau`."""
    head = take(column, k)
    tail = largest_below(column, k)
    scale, unscale = scaling.factors(lax.max(abs(head), tail))
    x, head = column * scale, head * scale
    norm = lax.sqrt(squares_from(x, k))
    # With the head's own sign, the sum cannot cancel.
    norm = copy_sign(norm, head)
    lead = head + norm
    stored = put(x * (1 / lead), k, -norm * unscale)
    # A column that is already clear keeps its sign.
    clear = tail == 0
    stored = jnp.where(rows(x) >= k, jnp.where(clear, column, stored), column)
    return stored, jnp.where(clear, 0, lead / norm)


def _largest_below(column: Array, k: Array) -> Array:
    return _fold_below(
        k, lambda size, x: lax.max(size, abs(x)), jnp.zeros((), column.dtype), column
    )


def _squares_from(column: Array, k: Array) -> Array:
    return _fold_below(k, lambda total, x: fma(x, x, total), take(column, k) ** 2, column)


def _reflect(c: Array, v: Array, tau: Array, k: Array) -> Array:
    """Applies reflector `k` to each column of `c`."""
    head = take(c, k)
    along = _fold_below(k, lambda total, row, v: fma(row, v, total), head, c, v)
    # A tau of zero means the identity, even for an infinite entry.
    change = jnp.where(tau == 0, 0, -tau * along)
    return put(jnp.where(rows(c) > k, fma(v[:, None], change[None, :], c), c), k, head + change)


def _fold_below(k: Array, combine: Callable[..., Array], start: Array, *arrays: Array) -> Array:
    """Folds the rows of `arrays` below row `k` into `start`."""

    def step(i: Array, total: Array) -> Array:
        return jnp.where(i > k, combine(total, *(take(x, i) for x in arrays)), total)

    return for_each(range(1, len(arrays[0])), step, start, entries=start.size)


qr = functools.partial(factors_by, geqrf, form_q)
