"""Trigonometry in units of pi, where reducing the argument is exact."""

import math

from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.floats import flip_sign, nearest, polynomial, select
from jaxkern.maths.fma import fma
from jaxkern.maths.registry import REALS, Bound, composite


def is_odd(n: Array) -> Array:
    """Whether a whole float is odd."""
    return 2 * lax.floor(0.5 * n) != n


def _sine_and_cosine(x: Array) -> tuple[Array, Array]:
    whole = nearest(abs(x))
    rest = abs(x) - whole
    steep = abs(rest) > 0.25
    u = select(steep, 0.5 - abs(rest), abs(rest))
    # The exact 2u carries most of the value, and what is left is too large to flush.
    near = fma(u, polynomial(u * u, coefficients.SINPI) + 1, 2 * u)
    far = fma(u * u, polynomial(u * u, coefficients.COSPI), 1)
    sine, cosine = select(steep, far, near), select(steep, near, far)
    # IEEE 754 gives a zero of the sine the sign of x, and a zero of the cosine a plus.
    sine = select((is_odd(whole) ^ (rest < 0)) & (sine != 0), -sine, sine)
    cosine = select(is_odd(whole) & (cosine != 0), -cosine, cosine)
    return flip_sign(sine, x), cosine


@composite("sinpi", Bound(2, 2))
def sinpi(x: Array) -> Array:
    return _sine_and_cosine(x)[0]


@composite("cospi", Bound(2, 2))
def cospi(x: Array) -> Array:
    return _sine_and_cosine(x)[1]


@composite("tanpi", Bound(3.5, 3.5))
def tanpi(x: Array) -> Array:
    sine, cosine = _sine_and_cosine(x)
    tangent = sine / cosine
    return select(abs(x - nearest(x)) == 0.25, lax.sign(tangent), tangent)


# Dividing by the rounded pi maps the rounded pi / 2 to exactly one half.


@composite("asinpi", Bound(3.5, 3.5, ((-1.0, 1.0),)))
def asinpi(x: Array) -> Array:
    return lax.asin(x) / math.pi


@composite("acospi", Bound(3.5, 3.5, ((-1.0, 1.0),)))
def acospi(x: Array) -> Array:
    return lax.acos(x) / math.pi


@composite("atanpi", Bound(3.5, 3.5))
def atanpi(x: Array) -> Array:
    return lax.atan(x) / math.pi


@composite("atan2pi", Bound(3.5, 3.5, (REALS, REALS)))
def atan2pi(y: Array, x: Array) -> Array:
    return lax.atan2(y, x) / math.pi
