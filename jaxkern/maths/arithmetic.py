"""Signs, powers, rounding and other short formulas on real numbers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import (
    copy_sign,
    exponent,
    is_inf,
    power_of_two,
    select,
    to_signed,
    two_product,
    two_sum,
)
from jaxkern.maths.fma import fma
from jaxkern.maths.registry import Bound, complex_composite, composite


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


@composite("sign")
def sign(x: Array) -> Array:
    if _is_float(x):
        return select(abs(x) > 0, copy_sign(jnp.ones_like(x), x), x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@composite("square")
def square(x: Array) -> Array:
    return x * x


@composite("one_minus_square")
@complex_composite("one_minus_square")
def one_minus_square(x: Array) -> Array:
    return (1 + x) * (1 - x)


@composite("integer_pow")
@complex_composite("integer_pow")
def integer_pow(x: Array, *, y: int) -> Array:
    if y == 0:
        return jnp.ones_like(x)
    if y < 0:
        return lax.div(jnp.ones_like(x), integer_pow(x, y=-y))
    if y == 1:
        return x
    rest = integer_pow(x * x, y=y // 2)
    return x * rest if y % 2 else rest


@composite("polynomial")
@complex_composite("polynomial")
def polynomial(x: Array, *coefficients: Array, unroll: int | None = None) -> Array:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient) if _is_float(x) else total * x + coefficient
    return total


@composite("is_finite")
def is_finite(x: Array) -> Array:
    return abs(x) < math.inf


@composite("clamp")
@complex_composite("clamp")
def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(low, x), high)


def round_away_from_zero(x: Array) -> Array:
    # Adding a half first would round the float just under 0.5 up to 1.
    whole = lax.floor(abs(x))
    return copy_sign(select(abs(x) - whole >= 0.5, whole + 1, whole), x)


@composite("exp2m1", Bound(3.5, 3.5))
def exp2m1(x: Array) -> Array:
    # From 1 on nothing cancels, and exp2 is exact at the integers.
    return select(abs(x) < 1, lax.expm1(x * math.log(2)), lax.exp2(x) - 1)


@composite("log2p1", Bound(3.5, 3.5, ((-1.0, math.inf),)))
def log2p1(x: Array) -> Array:
    # Whole binades come out first, which makes the result exact where 1 + x is a power of two.
    total, error = two_sum(jnp.ones_like(x), x)
    binades = exponent(total * math.sqrt(0.5)) + 1
    reduce = (binades != 0) & (total > 0) & ~is_inf(x)
    scale = power_of_two(2 - binades)
    rest = select(reduce, 0.25 * ((total * scale - 4) + error * scale), x)
    fraction = lax.log1p(rest) * math.log2(math.e)
    return select(reduce, binades.astype(x.dtype) + fraction, fraction)


def _add_rounding_to_odd(a: Array, b: Array) -> Array:
    """An inexact sum takes the neighbour whose last bit is set, so it can be rounded again."""
    total, error = two_sum(a, b)
    bits = to_signed(total)
    toward_zero = select((bits ^ to_signed(error)) < 0, bits - 1, bits)
    return select(error == 0, total, lax.bitcast_convert_type(toward_zero | 1, a.dtype))


def _half_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """The product of two halves is exact in float32, so only the sum must avoid a rounding."""
    x, y, z = (v.astype(jnp.float32) for v in (a, b, c))
    # A bfloat16 product may overflow, and be brought back by c.
    scale = select(abs(x * y) > 2.0**126, jnp.full_like(x, 0.25), 1.0)
    product, addend = x * scale * y, z * scale
    plain = product + addend
    total = select(is_finite(plain), _add_rounding_to_odd(product, addend), plain)
    return select(is_inf(z) & is_finite(x) & is_finite(y), z, total / scale).astype(a.dtype)


@composite("fma", Bound(0.5, 0.5, ((-math.inf, math.inf),) * 3), takes_halves=True)
def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` rounded once on any target, by Boldo and Melquiond's rounding to odd.

    The factors are scaled to [1, 2) first, so that no partial product leaves the range.
    """
    if a.dtype.itemsize == 2:
        return _half_multiply_add(a, b, c)
    info = jnp.finfo(a.dtype)
    digits = info.nmant + 1

    def significand(x: Array) -> Array:
        fraction = to_signed(x) & ~((2 * info.maxexp - 1) << info.nmant)
        return lax.bitcast_convert_type(fraction | ((info.maxexp - 1) << info.nmant), x.dtype)

    scale = exponent(a) + exponent(b)
    gap = exponent(c) - scale
    # Far below the product, only the sign of c can matter.
    addend = significand(c) * power_of_two(jnp.clip(gap, -3 * digits, 2 * digits))
    product, product_error = two_product(significand(a), significand(b))
    total, total_error = two_sum(addend, product)
    result = total + _add_rounding_to_odd(total_error, product_error)
    scale = jnp.clip(scale, 2 * info.minexp, -2 * info.minexp)
    result = result * power_of_two(scale >> 1) * power_of_two(scale - (scale >> 1))

    result = select((gap > 2 * digits) | ~is_finite(c), c, select(c == 0, a * b, result))
    return select(is_finite(a) & is_finite(b) & (a != 0) & (b != 0), result, a * b + c)
