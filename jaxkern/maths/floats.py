"""Small tools that composites share: selects, bit patterns and error-free arithmetic."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern.maths.fma import fma, horner

# Horner's rule waits on each step in turn, and past this length the CPU cannot hide the wait.
_LONGEST_CHAIN = 12


def select(condition: Array, a: Array | float, b: Array | float) -> Array:
    """`jnp.where` for one dtype. At least one side must be an array, which sets that dtype."""
    dtype = jnp.result_type(b if isinstance(a, int | float) else a)
    sides = (np.array(x, dtype) if isinstance(x, int | float) else x for x in (a, b))
    return lax.select(condition, *sides)


def width(x: Array) -> int:
    return 8 * x.dtype.itemsize


def polynomial(x: Array, coefficients: Mapping[int, Sequence[float]]) -> Array:
    """Evaluates the fit for the width of `x`."""
    fit = coefficients[width(x)]
    if len(fit) <= _LONGEST_CHAIN:
        return horner(x, fit)
    # Even and odd powers run side by side. The first terms set the error, so they stay in order.
    square = x * x
    rest = fma(horner(square, fit[3::2]), x, horner(square, fit[2::2]))
    return fma(fma(rest, x, fit[1]), x, fit[0])


def to_signed(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{width(x)}"))


def to_unsigned(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{width(x)}"))


def flip_sign(x: Array, by: Array) -> Array:
    """`x`, negated if the sign bit of `by` is set."""
    sign = to_signed(by) & -(1 << (width(by) - 1))
    return lax.bitcast_convert_type(to_signed(x) ^ sign, x.dtype)


def copy_sign(x: Array, source: Array) -> Array:
    return flip_sign(abs(x), source)


def is_inf(x: Array) -> Array:
    return abs(x) == np.inf


def is_nan(x: Array) -> Array:
    return x != x


def nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def exponent(x: Array) -> Array:
    """`floor(log2(|x|))` of a normal number, as an integer of the same width."""
    info = jnp.finfo(x.dtype)
    return (to_signed(abs(x)) >> info.nmant) - (info.maxexp - 1)


def power_of_two(n: Array) -> Array:
    """`2**n` for `n` in the normal range, as a float of the same width."""
    info = jnp.finfo(f"float{width(n)}")
    return lax.bitcast_convert_type((n + (info.maxexp - 1)) << info.nmant, info.dtype)


def truncate(x: Array) -> Array:
    """The leading half of the digits of `x`, whose square is exact."""
    dropped = jnp.finfo(x.dtype).nmant // 2 + 1
    return lax.bitcast_convert_type(to_signed(x) & -(1 << dropped), x.dtype)


def split(x: Array) -> tuple[Array, Array]:
    """`x` as a sum of two numbers short enough for their products to be exact."""
    dropped = jnp.finfo(x.dtype).nmant // 2 + 1
    rounded = (to_signed(x) + (1 << (dropped - 1))) & -(1 << dropped)
    high = lax.bitcast_convert_type(rounded, x.dtype)
    return high, x - high


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b` and its rounding error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """`a * b` and its rounding error (Dekker), with no need for a fused multiply-add."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    product = a * b
    error = fma(a_low, b_high, fma(a_high, b_low, fma(a_high, b_high, -product)))
    return product, fma(a_low, b_low, error)
