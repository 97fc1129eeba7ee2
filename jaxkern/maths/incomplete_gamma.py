"""The regularised incomplete gamma functions P(a, x) and Q(a, x) = 1 - P(a, x).

Each method gives the tail on the side of x away from the peak at a, as a multiple of the density
x**a exp(-x) / gamma(a + 1): a power series below the peak and Legendre's continued fraction above.
Both need about sqrt(a) terms beside it, so for large a Temme's uniform expansion takes over there.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.floats import copy_sign, is_inf, polynomial, select, width
from jaxkern.maths.gamma import deviance, lgamma1p, poisson_peak
from jaxkern.maths.registry import POSITIVE, Bound, composite
from jaxkern.maths.series import Series, State, fraction_step, total, total_and_slope

# The continued fraction needs about 90 / x terms for small a.
_FRACTION_FROM = 1.0
# The coefficients of Temme's expansion suffice for a above the first and |eta| below the second.
_UNIFORM_FROM, _UNIFORM_REACH = 50.0, 0.5
# Twice what the slowest arguments need.
_MAX_TERMS = 200

_WIDE = ((1e-6, 1e6), POSITIVE)


class _Point(NamedTuple):
    a: Array
    x: Array
    deviance: Array
    density: Array
    below: Array  # Whether the tail that gets computed is P.
    uniform: Array


def _locate(a: Array, x: Array) -> _Point:
    # Lanes whose answer is a limit get arguments that converge at once.
    regular = (a > 0) & (x > 0) & ~is_inf(a) & ~is_inf(x)
    a, x = select(regular, a, 1.0), select(regular, x, 2.0)
    distance = deviance(a, a / x, a - x)
    exponent, divisor = poisson_peak(a)
    return _Point(
        a,
        x,
        distance,
        density=lax.exp(exponent - distance) / divisor,
        below=(x < a) | (x < _FRACTION_FROM),
        uniform=(a > _UNIFORM_FROM) & (distance < 0.5 * _UNIFORM_REACH**2 * a),
    )


def _lower_series(x: Array) -> Series:
    """P / density, the sum of x**n / ((a + 1) ... (a + n)). Two terms share each division."""

    def step(a: Array, k: Array, state: State) -> State:
        second = a + 2 * k
        shared = state[1] * (x / ((a + (2 * k - 1)) * second))
        return shared * (second + x), shared * x

    return Series(lambda a: (jnp.ones_like(a),) * 2, step, _MAX_TERMS)


def _upper_fraction(x: Array) -> Series:
    """Q / (a density)."""

    def step(a: Array, k: Array, state: State) -> State:
        return fraction_step(k * (a - k), (x - a) + (2 * k + 1), state)

    return Series(lambda a: (1 / ((x - a) + 1),) * 2, step, _MAX_TERMS)


def _eta(p: _Point) -> Array:
    return copy_sign(lax.sqrt(2 * p.deviance / p.a), p.x - p.a)


def _uniform_rest(a: Array, eta: Array) -> Array:
    """(Q - erfc(eta sqrt(a / 2)) / 2) / density.

    Q is the integral of exp(-a t² / 2) f(t) from eta on. Integrating the Taylor series of f by
    parts leaves a polynomial in eta with b[m - 1] = f[m] + (m + 1) b[m + 1] / a.
    """
    taylor = coefficients.TEMME[width(a)]
    inverse = 1 / a
    result = this = following = jnp.zeros_like(a)
    for m in range(len(taylor) - 1, 0, -1):
        this, following = taylor[m] + (m + 1) * inverse * following, this
        result = result * eta + this
    return result


def _tail(p: _Point) -> Array:
    def uniform() -> Array:
        rest = p.density * _uniform_rest(p.a, _eta(p))
        return 0.5 * lax.erfc(lax.sqrt(p.deviance)) + select(p.below, -rest, rest)

    def summed() -> Array:
        return p.density * lax.cond(
            p.below,
            lambda: total(_lower_series(p.x), p.a),
            lambda: p.a * total(_upper_fraction(p.x), p.a),
        )

    return select(p.density == 0, 0.0, lax.cond(p.uniform, uniform, summed))


def _upper_of_small(a: Array, x: Array) -> Array:
    """Q for small a and x, where P is too near 1 to be subtracted."""

    def step(a: Array, k: Array, state: State) -> State:
        power = state[1] * (-x / (k + 1))
        return power / (a + (k + 1)), power

    log_leading = a * lax.log(x) - lgamma1p(a)
    rest = total(Series(lambda a: (x / (a + 1), x), step, _MAX_TERMS), a)
    return a * lax.exp(log_leading) * rest - lax.expm1(log_leading)


def _with_limits(a: Array, x: Array, result: Array, *, at_zero: float, at_infinity: float) -> Array:
    start, end = (x == 0) | is_inf(a), (a == 0) | is_inf(x)
    result = select(start, at_zero, select(end, at_infinity, result))
    undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & start)
    return select(undefined, math.nan, result)


@composite("igamma", Bound(48, 48, _WIDE, floor=1e-3), Bound(400, 400, _WIDE, floor=1e-30))
def igamma(a: Array, x: Array) -> Array:
    p = _locate(a, x)
    tail = _tail(p)
    lower = select(p.below, select(tail > 1, 1.0, tail), 1 - tail)
    return _with_limits(a, x, lower, at_zero=0.0, at_infinity=1.0)


@composite("igammac", Bound(48, 48, _WIDE, floor=1e-3), Bound(400, 400, _WIDE, floor=1e-30))
def igammac(a: Array, x: Array) -> Array:
    p = _locate(a, x)

    def from_tail() -> Array:
        tail = _tail(p)
        return select(p.below, 1 - tail, tail)

    upper = lax.cond(p.below & (p.a < 1), lambda: _upper_of_small(p.a, p.x), from_tail)
    return _with_limits(a, x, upper, at_zero=1.0, at_infinity=0.0)


@composite("igamma_grad_a", Bound(128, 128, ((1e-3, 1e4), POSITIVE), floor=1e-3))
def igamma_grad_a(a: Array, x: Array) -> Array:
    """The derivative of P in a, by differentiating each method term by term."""
    p = _locate(a, x)
    log_slope = lax.log(p.x) - lax.digamma(p.a + 1)  # Of the density.

    def uniform() -> Array:
        eta = _eta(p)
        stretch = 1 / polynomial(eta, coefficients.TEMME)  # (x / a - 1) / eta
        tangents = (jnp.ones_like(eta), -stretch / p.a)
        rest, slope = jax.jvp(_uniform_rest, (p.a, eta), tangents)
        normal = lax.exp(-p.deviance) * lax.rsqrt(p.a) * (2 * math.pi) ** -0.5
        return normal * (0.5 * eta - stretch) - p.density * (rest * log_slope + slope)

    def below() -> Array:
        value, slope = total_and_slope(_lower_series(p.x), p.a)
        return p.density * (value * log_slope + slope)

    def above() -> Array:
        value, slope = total_and_slope(_upper_fraction(p.x), p.a)
        return -p.density * (value + p.a * (value * log_slope + slope))

    result = lax.cond(p.uniform, uniform, lambda: lax.cond(p.below, below, above))
    result = select(p.density == 0, 0.0, result)
    return _with_limits(a, x, result, at_zero=0.0, at_infinity=0.0)
