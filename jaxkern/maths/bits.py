"""Operations on bit patterns."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern.maths.floats import is_nan, select, to_signed, to_unsigned, width
from jaxkern.maths.registry import composite


def _doublings(start: int, stop: int) -> list[int]:
    return [start << i for i in range((stop // start).bit_length() - 1)]


@composite("population_count")
def population_count(x: Array) -> Array:
    def every_byte(byte: int) -> np.ndarray:
        return np.full(x.dtype.itemsize, byte, np.uint8).view(f"uint{width(x)}")[0]

    n = to_unsigned(x)
    n = n - ((n >> 1) & every_byte(0x55))
    n = (n & every_byte(0x33)) + ((n >> 2) & every_byte(0x33))
    n = (n + (n >> 4)) & every_byte(0x0F)
    for shift in _doublings(8, width(x)):
        n = n + (n >> shift)
    return (n & 0x7F).astype(x.dtype)


@composite("clz")
def count_leading_zeros(x: Array) -> Array:
    smeared = to_unsigned(x)
    for shift in _doublings(1, width(x)):
        smeared = smeared | (smeared >> shift)
    return population_count(~smeared).astype(x.dtype)


@composite("mulhi")
def multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the double-width product, by long multiplication of half words."""
    half = width(a) // 2
    mask = np.array((1 << half) - 1, f"uint{width(a)}")
    u, v = to_unsigned(a), to_unsigned(b)
    u_high, u_low, v_high, v_low = u >> half, u & mask, v >> half, v & mask
    first = u_high * v_low + ((u_low * v_low) >> half)
    second = u_low * v_high + (first & mask)
    high = lax.bitcast_convert_type(u_high * v_high + (first >> half) + (second >> half), a.dtype)
    if jnp.issubdtype(a.dtype, jnp.unsignedinteger):
        return high
    return high - select(a < 0, b, 0) - select(b < 0, a, 0)


@composite("nextafter", takes_halves=True)
def nextafter(x: Array, toward: Array) -> Array:
    """Steps in the integer domain, where subnormals are not flushed and half types are exact."""
    info = jnp.finfo(x.dtype)
    sign = -(1 << (info.bits - 1))
    infinity = ((1 << info.nexp) - 1) << info.nmant
    start, goal = to_signed(x), to_signed(toward)
    start_size, goal_size = start & ~sign, goal & ~sign

    shrinks = (start_size > goal_size) | ((start ^ goal) < 0)
    result = select(shrinks, start - 1, start + 1)
    result = select(start_size == 0, (goal & sign) | 1, result)
    result = select((start == goal) | ((start_size | goal_size) == 0), goal, result)
    quiet_nan = infinity | (1 << (info.nmant - 1))
    result = select((start_size > infinity) | (goal_size > infinity), quiet_nan, result)
    return lax.bitcast_convert_type(result, x.dtype)


@composite("reduce_precision")
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to nearest even in a narrower format, which has no subnormals."""
    info = jnp.finfo(x.dtype)
    sign = -(1 << (info.bits - 1))
    bits = to_signed(x)
    size = bits & ~sign
    if (dropped := info.nmant - mantissa_bits) > 0:
        size = (size + ((size >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
    if exponent_bits < info.nexp:
        bias, narrow_bias = info.maxexp - 1, (1 << (exponent_bits - 1)) - 1
        infinity = (2 * bias + 1) << info.nmant
        biased = size >> info.nmant
        size = select(biased > bias + narrow_bias, infinity, size)
        size = select(biased <= bias - narrow_bias, 0, size)
    return select(is_nan(x), x, lax.bitcast_convert_type(size | (bits & sign), x.dtype))


def _total_order_key(x: Array) -> Array:
    """An integer that sorts as -NaN < -inf < -0 < +0 < inf < NaN."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = to_signed(x)
    return select(bits < 0, bits ^ ((1 << (width(x) - 1)) - 1), bits)


@composite("eq_to")
def equal_in_total_order(a: Array, b: Array) -> Array:
    return _total_order_key(a) == _total_order_key(b)


@composite("lt_to")
def less_in_total_order(a: Array, b: Array) -> Array:
    return _total_order_key(a) < _total_order_key(b)


@composite("le_to")
def less_equal_in_total_order(a: Array, b: Array) -> Array:
    return _total_order_key(a) <= _total_order_key(b)
