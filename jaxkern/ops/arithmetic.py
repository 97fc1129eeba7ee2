"""Arithmetic, with jax.numpy's types and NumPy's values."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.ops.helpers import divided, elementwise, is_float, partials, promoted


@elementwise
def add(x: Array, y: Array, /) -> Array:
    """`x + y`."""
    return jnp.add(x, y)


@elementwise
def subtract(x: Array, y: Array, /) -> Array:
    """`x - y`."""
    return jnp.subtract(x, y)


@elementwise
def multiply(x: Array, y: Array, /) -> Array:
    """`x * y`."""
    return jnp.multiply(x, y)


@elementwise
def divide(x: Array, y: Array, /) -> Array:
    """`x / y`."""
    top, bottom = promoted(jnp.divide, x, y)
    return divided(top, bottom) if is_float(top) else jnp.divide(x, y)


@elementwise
def squared_difference(x: Array, y: Array, /) -> Array:
    """`(x - y) ** 2`."""
    difference = jnp.subtract(x, y)
    return difference * difference


@elementwise
def divide_no_nan(x: Array, y: Array, /) -> Array:
    """`x / y`, or 0 where `y` is 0. The gradient there is 0 too."""
    x, y = promoted(jnp.divide, x, y)
    safe = jnp.where(y == 0, 1, y)
    return jnp.where(y == 0, 0, divided(x, safe) if is_float(x) else x / safe)


@elementwise
def floor_divide(x: Array, y: Array, /) -> Array:
    """`x // y`. An integer divided by 0 gives 0."""
    x, y = promoted(jnp.floor_divide, x, y)
    if is_float(x):
        return _floor_quotient(x, y)
    quotient = lax.div(x, y)
    return jnp.where(y == 0, 0, jnp.where(_overshoots(x - quotient * y, y), quotient - 1, quotient))


@elementwise
def remainder(x: Array, y: Array, /) -> Array:
    """`x % y`, with the sign of `y`. An integer modulo 0 gives 0."""
    x, y = promoted(jnp.remainder, x, y)
    return _float_remainder(x, y) if is_float(x) else jnp.where(y == 0, 0, _floor_remainder(x, y))


@elementwise
def fmod(x: Array, y: Array, /) -> Array:
    """The remainder with the sign of `x`, exact for any quotient. An integer modulo 0 gives 0."""
    x, y = promoted(jnp.fmod, x, y)
    return lax.rem(x, y) if is_float(x) else jnp.where(y == 0, 0, lax.rem(x, y))


@elementwise
def pow(x: Array, y: Array, /) -> Array:
    """`x ** y`. An integer to a negative power truncates toward zero."""
    base, exponent = promoted(jnp.power, x, y)
    if jnp.issubdtype(base.dtype, jnp.integer):
        return _integer_power(base, exponent)
    if not is_float(base):
        return jnp.power(x, y)
    return _float_power(base, y if jnp.issubdtype(y.dtype, jnp.signedinteger) else exponent)


def _overshoots(rest: Array, y: Array) -> Array:
    """Whether the truncated quotient that leaves `rest` is above the floored one."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def _floor_remainder(x: Array, y: Array) -> Array:
    rest = lax.rem(x, y)
    return jnp.where(_overshoots(rest, y), rest + y, rest)


def _floor_quotient(x: Array, y: Array) -> Array:
    """floor(x / y) is wrong where the division rounds up to a whole number, as in 1 // 0.1."""
    x, y = lax.stop_gradient(x), lax.stop_gradient(y)
    rest = lax.rem(x, y)
    quotient = jnp.where(y == 0, x, x - rest) / y
    quotient = jnp.where(_overshoots(rest, y), quotient - 1, quotient)
    whole = jnp.floor(quotient)
    size = jnp.abs(jnp.where(quotient - whole > 0.5, whole + 1, whole))
    return jnp.where(jnp.signbit(x) != jnp.signbit(y), -size, size)


@partials(lambda x, y: jnp.ones_like(x), lambda x, y: -_floor_quotient(x, y))
def _float_remainder(x: Array, y: Array) -> Array:
    return jnp.copysign(_floor_remainder(x, y), y)


def _power_by_base(x: Array, y: Array) -> Array:
    # The slope of x ** 0 is 0 * x ** -1, which must not be 0 * inf.
    exponent = jnp.where((x == 0) & (y == 0), 1, y - 1)
    return y.astype(x.dtype) * _float_power(x, exponent)


@partials(_power_by_base, lambda x, y: _float_power(x, y) * jnp.log(jnp.where(x == 0, 1, x)))
def _float_power(x: Array, y: Array) -> Array:
    if is_float(y):
        return lax.pow(x, y)
    # A Python int is an operand like any other, so `pow(x, 2)` can only be seen at run time.
    return lax.cond(y == 2, lambda x, y: x * x, lax.pow, x, y)


def _integer_power(x: Array, y: Array) -> Array:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, left = state
        return jnp.where(left & 1 == 1, result * square, result), square * square, left >> 1

    # Only 1 and -1 have an integer reciprocal, and for them only the exponent's last bit counts.
    start = jnp.ones_like(x), x, jnp.where(y < 0, y & 1, y)
    result, _, _ = lax.while_loop(lambda state: state[2] > 0, step, start)
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)
