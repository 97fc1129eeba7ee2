"""Elementary functions of a complex argument.

Infinities and NaNs follow Annex G of C99, as in NumPy, and the sign of a zero picks the side of a
branch cut. The inverse functions use the formulas of Kahan's "Branch cuts for complex elementary
functions", which cancel nowhere.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.complex_arithmetic import modulus, parts, rescale_for_squares
from jaxkern.maths.floats import (
    copy_sign,
    flip_sign,
    is_inf,
    is_nan,
    nearest,
    select,
)
from jaxkern.maths.fma import fma
from jaxkern.maths.registry import Bound, complex_composite
from jaxkern.maths.series import State

_LN2 = math.log(2)
# Beyond this, exp(-2x) is lost beside 1 in either precision.
_SATURATED = 20.0
# Beyond this, 1 is lost beside z² in either precision, and z² does not yet overflow.
_ASYMPTOTIC = 2.0**30
# NumPy multiplies out whole exponents below this, so that 1j ** 2 is exactly -1.
_MULTIPLIED_EXPONENTS = 100


def _times_i(z: Array) -> Array:
    return lax.complex(-lax.imag(z), lax.real(z))


def _over_i(z: Array) -> Array:
    return lax.complex(lax.imag(z), -lax.real(z))


def _polar(x: Array, first: Array, second: Array, angle: Array) -> Array:
    """`first * second * exp(i angle)`: a modulus that is exponential in `x`, given in two factors.

    A part can be finite even when the modulus is not.
    """
    real, imag = first * lax.cos(angle) * second, first * lax.sin(angle) * second
    no_angle = is_inf(x) & ~lax.is_finite(angle)
    real = select(no_angle, first, real)
    imag = select(no_angle & (x < 0), 0.0, select(angle == 0, angle, imag))
    return lax.complex(real, imag)


@complex_composite("exp", Bound(4, 4))
def exp(z: Array) -> Array:
    x, y = parts(z)
    halve = x > _SATURATED
    first = lax.exp(select(halve, 0.5 * x, x))
    return _polar(x, first, select(halve, first, 1.0), y)


@complex_composite("exp2", Bound(16, 16, ((-16.0, 16.0),)))
def exp2(z: Array) -> Array:
    x, y = parts(z)
    halve = x > _SATURATED
    first = lax.exp2(select(halve, 0.5 * x, x))
    return _polar(x, first, select(halve, first, 1.0), y * _LN2)


@complex_composite("expm1", Bound(6, 6))
def expm1(z: Array) -> Array:
    x, y = parts(z)
    real, imag = parts(exp(z))
    half_sine = lax.sin(0.5 * y)
    near_zero = lax.expm1(x) * lax.cos(y) - 2 * half_sine * half_sine
    return lax.complex(select(abs(x) < 1, near_zero, real - 1), imag)


@complex_composite("logistic", Bound(8, 8, ((-2.0, 2.0),)))
def logistic(z: Array) -> Array:
    left = lax.real(z) < 0
    decaying = exp(lax.select(left, z, -z))
    return lax.select(left, decaying, jnp.ones_like(z)) / (1 + decaying)


def _log_modulus(x: Array, y: Array) -> Array:
    u, v, restore = rescale_for_squares(x, y)
    squared = fma(u, u, v * v)
    major, minor = lax.max(abs(x), abs(y)), lax.min(abs(x), abs(y))
    near_one = 0.5 * lax.log1p(fma(minor, minor, (major - 1) * (major + 1)))
    elsewhere = fma(lax.log(squared), 0.5, lax.log(restore))
    result = select((restore == 1) & (squared > 0.5) & (squared < 2), near_one, elsewhere)
    return select(is_inf(x) | is_inf(y), math.inf, result)


@complex_composite("log", Bound(4, 4))
def log(z: Array) -> Array:
    x, y = parts(z)
    return lax.complex(_log_modulus(x, y), lax.atan2(y, x))


@complex_composite("log2", Bound(5, 5))
def log2(z: Array) -> Array:
    real, imag = parts(log(z))
    return lax.complex(real * math.log2(math.e), imag * math.log2(math.e))


@complex_composite("log1p", Bound(4, 4))
def log1p(z: Array) -> Array:
    x, y = parts(z)
    near_zero = 0.5 * lax.log1p(fma(y, y, x * (2 + x)))
    real = select((abs(x) < 0.5) & (abs(y) < 1), near_zero, _log_modulus(1 + x, y))
    return lax.complex(real, lax.atan2(y, 1 + x))


@complex_composite("sqrt", Bound(2.5, 2.5))
def sqrt(z: Array) -> Array:
    x, y = parts(z)
    u, v, restore = rescale_for_squares(x, y)
    size = select(is_inf(x), math.inf, lax.sqrt(fma(u, u, v * v)))
    major = lax.sqrt(0.5 * (abs(u) + size)) * lax.sqrt(restore)
    minor = select(major == 0, 0.0, abs(y) / (2 * major))
    real = select(is_inf(y), math.inf, select(x < 0, minor, major))
    imag = select(is_inf(y), math.inf, select(x < 0, major, minor))
    return lax.complex(real, copy_sign(imag, y))


@complex_composite("rsqrt", Bound(5, 5))
def rsqrt(z: Array) -> Array:
    return 1 / sqrt(z)


def _whole_power(z: Array, n: Array) -> Array:
    """Square and multiply. The first factor is taken as it is, since 1 * inf has a NaN part."""

    def step(state: State) -> State:
        rest, base, product, started = state
        use = (rest & 1) == 1
        product = lax.select(use, lax.select(started, product * base, base), product)
        return (
            lax.shift_right_logical(rest, jnp.ones_like(rest)),
            base * base,
            product,
            started | use,
        )

    start: State = (select(n < 0, -n, n), z, jnp.ones_like(z), jnp.zeros_like(n, bool))
    product = lax.while_loop(lambda state: state[0] != 0, step, start)[2]
    return lax.select(n < 0, 1 / product, product)


@complex_composite("pow", Bound(64, 64, ((0.125, 4.0), (-4.0, 4.0))))
def power(z: Array, w: Array) -> Array:
    if jnp.issubdtype(w.dtype, jnp.integer):
        result, real = _whole_power(z, w), w
    else:
        real, imag = parts(w)
        whole = (imag == 0) & (real == nearest(real)) & (abs(real) < _MULTIPLIED_EXPONENTS)
        count = select(whole, real, 0.0).astype("int32")
        result = lax.cond(whole, lambda: _whole_power(z, count), lambda: exp(w * log(z)))
    of_zero = select(real > 0, jnp.zeros_like(lax.real(z)), math.nan)
    return lax.select((z == 0) & (w != 0), lax.complex(of_zero, of_zero), result)


def _hyperbolic(z: Array, *, odd: bool) -> Array:
    """sinh or cosh. Past saturation both are exp(|x|) / 2, which is applied in two factors."""
    x, y = parts(z)
    saturated = abs(x) > _SATURATED
    t = lax.expm1(select(saturated, 0.5 * abs(x), abs(x)))
    growth = t + 1
    sinh_x = flip_sign(0.5 * select(saturated, growth, t + t / growth), x)
    cosh_x = select(saturated, 0.5 * growth, fma(0.5 * t, t / growth, 1))
    second = select(saturated, growth, 1.0)
    a, b = (sinh_x, cosh_x) if odd else (cosh_x, sinh_x)
    no_angle = ~lax.is_finite(y)
    real = select(no_angle & (is_inf(x) | (a == 0)), a, a * lax.cos(y) * second)
    imag = select(no_angle & (b == 0), b, b * lax.sin(y) * second)
    return lax.complex(real, select(y == 0, flip_sign(y, b), imag))


@complex_composite("sinh", Bound(5, 5))
def sinh(z: Array) -> Array:
    return _hyperbolic(z, odd=True)


@complex_composite("cosh", Bound(5, 5))
def cosh(z: Array) -> Array:
    return _hyperbolic(z, odd=False)


@complex_composite("tanh", Bound(8, 8))
def tanh(z: Array) -> Array:
    x, y = parts(z)
    saturated = abs(x) > _SATURATED
    tangent, s = lax.tan(y), lax.sinh(x)
    secant_squared = fma(tangent, tangent, 1)
    # Dividing through by the secant keeps every term in range beside a pole.
    denominator = fma(s, s, 1 / secant_squared)
    real = select(
        saturated, copy_sign(jnp.ones_like(x), x), s * lax.sqrt(fma(s, s, 1)) / denominator
    )
    imag = tangent / secant_squared * select(saturated, 4 * lax.exp(-2 * abs(x)), 1 / denominator)
    real = select(x == 0, x, select(is_inf(x) | lax.is_finite(y), real, math.nan))
    imag = select(y == 0, y, select(is_inf(x) & ~lax.is_finite(y), 0.0, imag))
    return lax.complex(real, imag)


@complex_composite("sin", Bound(5, 5))
def sin(z: Array) -> Array:
    return _over_i(sinh(_times_i(z)))


@complex_composite("cos", Bound(5, 5))
def cos(z: Array) -> Array:
    return cosh(_times_i(z))


@complex_composite("tan", Bound(8, 8))
def tan(z: Array) -> Array:
    return _over_i(tanh(_times_i(z)))


def _is_asymptotic(x: Array, y: Array) -> Array:
    return (abs(x) > _ASYMPTOTIC) | (abs(y) > _ASYMPTOTIC)


def _arcsine_parts(z: Array) -> tuple[Array, Array, Array]:
    """The real parts of asin(z) and acos(z), and the size of the imaginary part that they share."""
    x, y = parts(z)
    far = _is_asymptotic(x, y)
    a, b = parts(sqrt(lax.complex(1 - x, -abs(y))))
    c, d = parts(sqrt(lax.complex(1 + x, abs(y))))
    sine = lax.atan2(x, select(far, abs(y), a * c - b * d))
    cosine = lax.atan2(select(far, abs(y), a), select(far, x, c))
    cosine = select(far, cosine, 2 * cosine)
    size = select(far, _log_modulus(x, y) + _LN2, lax.asinh(a * d - b * c))
    return select(x == 0, x, sine), select(x == 0, math.pi / 2, cosine), size


@complex_composite("asin", Bound(6, 6))
def asin(z: Array) -> Array:
    real, _cosine, size = _arcsine_parts(z)
    return lax.complex(real, copy_sign(size, lax.imag(z)))


@complex_composite("acos", Bound(6, 6))
def acos(z: Array) -> Array:
    _sine, real, size = _arcsine_parts(z)
    return lax.complex(real, -copy_sign(size, lax.imag(z)))


@complex_composite("asinh", Bound(6, 6))
def asinh(z: Array) -> Array:
    return _over_i(asin(_times_i(z)))


@complex_composite("acosh", Bound(6, 6))
def acosh(z: Array) -> Array:
    _sine, angle, size = _arcsine_parts(z)
    return lax.complex(size, copy_sign(angle, lax.imag(z)))


@complex_composite("atanh", Bound(6, 6))
def atanh(z: Array) -> Array:
    x, y = parts(z)
    size, gap = abs(x), 1 - abs(x)
    real = 0.25 * lax.log1p(4 * size / fma(gap, gap, y * y))
    imag = 0.5 * lax.atan2(2 * y, fma(-y, y, gap * (1 + size)))
    # Beside a pole y² underflows.
    real = select((gap == 0) & (abs(y) < 1 / _ASYMPTOTIC), 0.5 * (_LN2 - lax.log(abs(y))), real)

    far, radius = _is_asymptotic(x, y), modulus(x, y)
    real = select(far, select(is_inf(radius), 0.0, size / radius / radius), real)
    shortfall = select(is_inf(radius), 0.0, abs(y) / radius / radius)
    imag = select(far & ~is_nan(y), math.pi / 2 - shortfall, imag)
    return lax.complex(select(x == 0, x, copy_sign(real, x)), copy_sign(imag, y))


@complex_composite("atan", Bound(6, 6))
def atan(z: Array) -> Array:
    return _over_i(atanh(_times_i(z)))


@complex_composite("atan2")
def atan2(y: Array, x: Array) -> Array:
    """XLA's definition; NumPy has none."""
    return _over_i(log((x + _times_i(y)) / sqrt(x * x + y * y)))
