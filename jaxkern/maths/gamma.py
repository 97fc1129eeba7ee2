"""The logarithm of the gamma function, its derivative, and the factors of gamma densities.

Small arguments move by the recurrence gamma(x + 1) = x gamma(x) to an interval that holds the
function's roots, where a fit with the root divided out keeps the error relative. Large arguments
use Stirling's series, and negative ones the reflection formula.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.coefficients import STIRLING_FROM
from jaxkern.maths.floats import is_inf, polynomial, select, width
from jaxkern.maths.fma import fma
from jaxkern.maths.half_turns import cospi, sinpi
from jaxkern.maths.registry import POSITIVE, Bound, composite

_NEGATIVE = (-math.inf, 0.0)


def _near_two(x: Array) -> tuple[Array, Array]:
    """The whole n that puts t = x - n in [-3/4, 1/4), and lgamma(2 + t)."""
    n = lax.floor(x + 0.75)
    t = x - n
    return n, t * polynomial(t, coefficients.LGAMMA_NEAR)


def _falling_product(x: Array, n: Array) -> Array:
    """(x - 1) (x - 2) ... (x - n + 2): the steps from gamma(2 + t) up to gamma(x)."""
    product = jnp.ones_like(x)
    for k in range(1, int(STIRLING_FROM) - 1):
        product = select(n >= k + 2, product * (x - k), product)
    return product


def _stirling_rest(x: Array) -> Array:
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, coefficients.STIRLING)


@composite("lgamma", Bound(6, 6, (POSITIVE,)), Bound(16, 16, (_NEGATIVE,), floor=4.0))
def lgamma(x: Array) -> Array:
    reflect = x < -0.25
    y = select(reflect, -x, x)
    large = y >= STIRLING_FROM
    n, near_two = _near_two(y)
    steps = select(n >= 2, _falling_product(y, n), select(n == 1, y, abs(fma(y, y, y))))
    log = lax.log(select(large, y, steps))
    stirling = fma(y - 0.5, log - 1, _stirling_rest(y) + 0.5 * (math.log(2 * math.pi) - 1))
    direct = select(large, stirling, select(n >= 2, near_two + log, near_two - log))

    def reflected() -> Array:
        sine = abs(sinpi(y))
        return select(sine > 0, -lax.log(y * sine * (1 / math.pi)) - direct, math.inf)

    return select(is_inf(x), x, lax.cond(reflect, reflected, lambda: direct))


@composite("digamma", Bound(6, 6, (POSITIVE,)), Bound(16, 16, (_NEGATIVE,), floor=4.0))
def digamma(x: Array) -> Array:
    y = select(x < 0, 1 - x, x)

    def small() -> Array:
        n = lax.floor(y)
        # The recurrence's sum of reciprocals is kept as one fraction.
        top, bottom = select(n == 0, -jnp.ones_like(y), 0.0), select(n == 0, y, 1.0)
        for k in range(1, int(STIRLING_FROM)):
            top = select(n > k, fma(top, y - k, bottom), top)
            bottom = select(n > k, bottom * (y - k), bottom)
        head, tail = coefficients.DIGAMMA_ROOT[width(x)]
        fraction = y - n
        slope = polynomial(fraction - 0.5, coefficients.DIGAMMA_NEAR) / (fraction + 1)
        return fma(fraction - (jnp.full_like(y, head) - 1), slope, fma(slope, -tail, top / bottom))

    def large() -> Array:
        inverse = 1 / y
        rest = fma(inverse, polynomial(inverse * inverse, coefficients.DIGAMMA_FAR), 0.5)
        return fma(-inverse, rest, lax.log(y))

    def reflected() -> Array:
        return select(x == lax.floor(x), math.nan, direct - math.pi * cospi(x) / sinpi(x))

    direct = lax.cond(y < STIRLING_FROM, small, large)
    return lax.cond(x < 0, reflected, lambda: direct)


def lgamma1p(a: Array) -> Array:
    """lgamma(1 + a) for a in [0, 1], without rounding the sum."""
    n, near_two = _near_two(a)
    return select(n == 0, near_two - lax.log1p(a), near_two)


def poisson_peak(a: Array) -> tuple[Array, Array]:
    """a**a exp(-a) / gamma(a + 1), as (e, d) with the value exp(e) / d.

    With `deviance`, this gives gamma and beta densities without the cancellation between huge
    values of lgamma (Loader, "Fast and accurate computation of binomial probabilities").
    """

    def small() -> tuple[Array, Array]:
        return fma(a, lax.log(a) - 1, -lgamma1p(a)), jnp.ones_like(a)

    def large() -> tuple[Array, Array]:
        inverse = 1 / (a + 1)
        rest = inverse * polynomial(inverse - 0.25, coefficients.STIRLING_FROM_ONE)
        return -rest, math.sqrt(2 * math.pi) * lax.sqrt(a)

    return lax.cond(a < 1, small, large)


def deviance(a: Array, ratio: Array, gap: Array) -> Array:
    """a log(ratio) - gap for a / mean and a - mean. The terms cancel when the gap is small."""
    v = 0.5 * gap / (a - 0.5 * gap)
    near = v * fma(a, 2 * v * v * polynomial(v * v, coefficients.ATANH_REST), gap)
    ratio = lax.max(ratio, jnp.full_like(a, jnp.finfo(a.dtype).tiny))
    return select(abs(v) < 0.5, near, fma(a, lax.log(ratio), -gap))
