"""The Hurwitz zeta function and the polygamma functions, which are multiples of it."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.floats import is_nan, select, width
from jaxkern.maths.fma import fma
from jaxkern.maths.gamma import digamma
from jaxkern.maths.half_turns import is_odd
from jaxkern.maths.registry import POSITIVE, Bound, composite
from jaxkern.maths.series import State

# The Euler-Maclaurin terms reach full precision once q exceeds s by this much.
_MARGIN = {32: 4, 64: 8}
# Short of that margin the terms fall about e-fold each, so they are spent well before this.
_MAX_TERMS = 64
# 171! overflows in either precision.
_MAX_FACTORIAL = 171


def _zeta_of_positive(s: Array, q: Array) -> Array:
    """Sums terms until they vanish or the Euler-Maclaurin formula can give the rest."""
    negligible = float(jnp.finfo(s.dtype).eps) / 8

    def is_short(k: Array) -> Array:
        return q + k < s + _MARGIN[width(s)]

    def unfinished(state: State) -> Array:
        k, term, total = state
        return is_short(k) & (term > negligible * total) & (k < _MAX_TERMS)

    def add_term(state: State) -> State:
        k, term, total = state
        return k + 1, lax.pow(q + (k + 1), -s), total + term

    zero = jnp.zeros_like(s)
    start: State = (zero, lax.pow(q, -s), zero)
    k, _, total = lax.while_loop(unfinished, add_term, start)

    inverse = 1 / (q + k)
    *earlier, last = coefficients.EULER_MACLAURIN[width(s)]
    series = jnp.full_like(s, last)
    for j, coefficient in reversed(list(enumerate(earlier))):
        growth = ((s + (2 * j + 1)) * inverse) * ((s + (2 * j + 2)) * inverse)
        series = fma(series, growth, coefficient)
    # If the terms vanished first the series may diverge, but near s = 1 the integral still counts.
    correction = select(is_short(k), 0.5, fma(s * inverse, series, 0.5))
    # The integral's power is taken whole, because the term itself can underflow before it.
    return fma(lax.pow(q + k, 1 - s), fma(inverse, correction, 1 / (s - 1)), total)


@composite("zeta", Bound(12, 12, ((1.0, 40.0), POSITIVE), floor=1e-30))
def zeta(s: Array, q: Array) -> Array:
    whole_s, whole_q = s == lax.floor(s), q == lax.floor(q)
    valid = (s > 1) & ((q > 0) | (whole_s & ~whole_q)) & ~is_nan(q)
    # Invalid lanes get arguments that need no terms.
    t, p = select(valid, s, 2.0), select(valid, q, 64.0)
    direct = _zeta_of_positive(t, select(p < 0, p - lax.floor(p), p))

    def with_negative_terms() -> Array:
        # They are a difference of two tails, however many they are.
        near, far = _zeta_of_positive(t, lax.ceil(p) - p), _zeta_of_positive(t, 1 - p)
        return select(is_odd(t), (direct - near) + far, direct + (near - far))

    result = lax.cond(p < 0, with_negative_terms, lambda: direct)
    pole = (s == 1) | (~(s < 1) & (q <= 0) & whole_q)
    return select(pole, math.inf, select(valid, result, math.nan))


@composite("polygamma", Bound(12, 12, (range(1, 11), POSITIVE), floor=1e-25))
def polygamma(n: Array, x: Array) -> Array:
    def through_zeta() -> Array:
        start = (lax.min(n, jnp.full_like(n, _MAX_FACTORIAL)), jnp.ones_like(n))
        _, factorial = lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] - 1, s[0] * s[1]), start)
        size = factorial * zeta(n + 1, x)
        return select(n == lax.floor(n), select(is_odd(n), size, -size), math.nan)

    return lax.cond(n == 0, lambda: digamma(x), through_zeta)
