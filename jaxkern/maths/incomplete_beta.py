"""The regularised incomplete beta function.

The tail away from the mean is the density times a continued fraction, in the contracted form of
DiDonato and Morris. That takes half the steps of the plain form, and its only cancellation is in
gap = a - (a + b) x, which is computed exactly here.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import copy_sign, is_inf, select, two_product, two_sum, width
from jaxkern.maths.fma import fma
from jaxkern.maths.gamma import deviance, poisson_peak
from jaxkern.maths.registry import Bound, composite
from jaxkern.maths.series import Series, State, fraction_step, total

# At the mean the fraction needs about 6 cbrt(min(a, b)) terms. Past these sizes a corrected normal
# distribution, whose error is about 1 / min(a, b), takes over, so the cap is never reached.
_NORMAL_FROM = {32: 2.0**17, 64: 2.0**32}
_MAX_TERMS = 2**14

_MODERATE = ((0.1, 1e4), (0.1, 1e4), (0.0, 1.0))


def _fraction(b: Array, x: Array, gap: Array) -> Series:
    """I(a, b, x) over x**a (1 - x)**b / (a B(a, b))."""

    def start(a: Array) -> State:
        # A factor a is cancelled between the first ratio and the first share, lest it be tiny.
        first, inverse = (a + 1) / (gap + 1), 1 / (a + 1)
        return first, first, inverse, inverse

    def step(a: Array, k: Array, state: State) -> State:
        term, ratio, inverse, share = state
        pull = (b - k) * x * k * inverse
        numerator = (a + b + (k - 1)) * x * share * pull
        inverse = 1 / (a + (2 * k + 1))
        share = (a + k) * inverse
        denominator = fma(share, fma(k, 2 - x, gap + 1), k + pull)
        return *fraction_step(numerator, denominator, (term, ratio)), inverse, share

    return Series(start, step, _MAX_TERMS)


def _interior(a: Array, b: Array, x: Array) -> Array:
    # Where a + b would overflow, the distribution is far narrower than the gap between two floats,
    # so only the ratio of a to b counts.
    shrink = select(a + b > float(jnp.finfo(x.dtype).max) / 16, jnp.full_like(x, 2.0**-5), 1.0)
    a, b = a * shrink, b * shrink
    size, size_error = two_sum(a, b)
    mean, mean_error = two_product(size, x)
    gap = (a - mean) - (mean_error + size_error * x)
    y = 1 - x
    distance = deviance(a, a / size / x, gap) + deviance(b, b / size / y, -gap)

    def normal() -> Array:
        skew = (b - a) / size * lax.sqrt(1 / a + 1 / b) / 3
        return 0.5 * lax.erfc(copy_sign(lax.sqrt(distance), gap) - math.sqrt(0.5) * skew)

    def summed() -> Array:
        (e_a, d_a), (e_b, d_b), (e_size, d_size) = map(poisson_peak, (a, b, size))
        binomial = lax.exp((e_a + e_b - e_size) - distance) * (d_size / d_a / d_b)
        # The usual threshold, x - y, lets gap + 1 vanish, and then the first terms cancel.
        swap = gap < 0.5 * (x - y)
        p, q = select(swap, b, a), select(swap, a, b)
        fraction = total(_fraction(q, select(swap, y, x), select(swap, -gap, gap)), p)
        tail = select(binomial == 0, 0.0, binomial * fraction * (q / size))
        tail = select(tail > 1, 1.0, tail)
        return select(swap, 1 - tail, tail)

    return lax.cond(lax.min(a, b) > _NORMAL_FROM[width(x)], normal, summed)


@composite(
    "regularized_incomplete_beta",
    Bound(128, 128, _MODERATE, floor=1e-3),
    Bound(400, 400, _MODERATE, floor=1e-30),
)
def regularized_incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    # A zero or infinite parameter puts all the mass at one end.
    at_start, at_end = (a == 0) | is_inf(b), (b == 0) | is_inf(a)
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~((a == b) & at_start)
    interior = valid & ~at_start & ~at_end & (x > 0) & (x < 1)
    # The other lanes get arguments that converge at once.
    result = _interior(select(interior, a, 1.0), select(interior, b, 1.0), select(interior, x, 0.5))
    limit = ((x == 1) | (at_start & (x > 0))).astype(x.dtype)
    return select(interior, result, select(valid, limit, math.nan))
