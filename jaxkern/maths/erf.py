"""The error function, its complement and its inverse."""

import math

from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.floats import flip_sign, polynomial, select, truncate, width
from jaxkern.maths.fma import fma
from jaxkern.maths.registry import Bound, composite


def _at_most(x: Array, limit: float) -> Array:
    """Keeps NaN, and is cheaper than `minimum`, which must also order the zeros."""
    return select(x > limit, limit, x)


@composite("erf", Bound(3, 3))
def erf(x: Array) -> Array:
    """Needs no exponential and no division: the eighth root of erfc is nearly a polynomial."""
    size = _at_most(abs(x), coefficients.ERF_SATURATES[width(x)])
    near = fma(size, polynomial(x * x, coefficients.ERF_NEAR), size)
    root = polynomial(size - 1, coefficients.ERF_FAR)
    square = root * root
    fourth = square * square
    return flip_sign(select(size < 1, near, fma(-fourth, fourth, 1)), x)


@composite("erfc", Bound(6, 6))
def erfc(x: Array) -> Array:
    """One polynomial serves every x, in a variable that maps the half line to [-1, 1)."""
    size = _at_most(abs(x), coefficients.ERFC_VANISHES[width(x)])
    pole = coefficients.ERFC_POLE[width(x)]
    inverse = 1 / (size + pole)
    scaled = polynomial(fma(size * inverse, 2, -1), coefficients.ERFC) * inverse

    # The exponential would magnify the rounding of x² by x², so that is put back to first order.
    square, head = size * size, truncate(size)
    excess = fma(head - size, head + size, fma(-head, head, square))
    tail = lax.exp(-square) * fma(scaled, excess, scaled)
    return select(x < 0, 2 - tail, tail)


@composite("erf_inv", Bound(4, 4, ((-1.0, 1.0),)))
def erf_inv(x: Array) -> Array:
    """Polynomials in w = -log(1 - x²), after Giles. The tail takes 0.1% of uniform inputs."""
    w = -lax.log((1 - x) * (1 + x))

    def tail() -> Array:
        root = lax.sqrt(w)
        ratio = root * polynomial(1 / root - 0.25, coefficients.ERF_INV_TAIL)
        return select(abs(x) == 1, math.inf, ratio)

    return x * lax.cond(w > 6.25, tail, lambda: polynomial(w - 2, coefficients.ERF_INV_CENTRE))
