"""Complex arithmetic on pairs of reals, with NumPy's values."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import copy_sign, is_inf, is_nan, select
from jaxkern.maths.fma import fma
from jaxkern.maths.registry import REALS, Bound, complex_composite


def parts(z: Array) -> tuple[Array, Array]:
    return lax.real(z), lax.imag(z)


def _rescale(x: Array, y: Array, limit: int, step: int) -> tuple[Array, Array, Array]:
    """Moves x + iy by `2**step` toward 1 if it lies beyond `2**±limit`.

    Returns the new parts and the factor that restores them.
    """
    size, one = lax.max(abs(x), abs(y)), jnp.ones_like(x)
    large, small = size > 2.0**limit, size < 2.0**-limit
    scale = select(large, 2.0**-step, select(small, 2.0**step, one))
    return x * scale, y * scale, select(large, 2.0**step, select(small, 2.0**-step, one))


def rescale_for_squares(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Scales by an even power of two, so that x² + y² neither overflows nor loses digits."""
    half_range = jnp.finfo(x.dtype).maxexp // 2
    return _rescale(x, y, limit=half_range * 3 // 4, step=half_range + 6)


def modulus(x: Array, y: Array) -> Array:
    u, v, restore = rescale_for_squares(x, y)
    return select(is_inf(x) | is_inf(y), math.inf, lax.sqrt(fma(u, u, v * v)) * restore)


@complex_composite("sub")
def subtract(z: Array, w: Array) -> Array:
    return lax.complex(lax.real(z) - lax.real(w), lax.imag(z) - lax.imag(w))


@complex_composite("neg")
def negate(z: Array) -> Array:
    return lax.complex(-lax.real(z), -lax.imag(z))


@complex_composite("conj")
def conjugate(z: Array, *, input_dtype: Any = None) -> Array:
    return lax.complex(lax.real(z), -lax.imag(z))


@complex_composite("mul", Bound(2.5, 2.5, ((-1e18, 1e18),) * 2))
def multiply(z: Array, w: Array) -> Array:
    (a, b), (c, d) = parts(z), parts(w)
    return lax.complex(a * c - b * d, a * d + b * c)


@complex_composite("square", Bound(2.5, 2.5))
def square(z: Array) -> Array:
    x, y = parts(z)
    # Adding zero gives a zero the plus sign of x² - y².
    return lax.complex(fma(x - y, x + y, 0), 2 * (x * y))


@complex_composite("div", Bound(4, 4, (REALS, REALS)))
def divide(z: Array, w: Array) -> Array:
    """Smith's method, on operands moved away from the ends of the exponent range."""
    info = jnp.finfo(z.dtype)
    step = info.nmant + 3
    a, b, z_scale = _rescale(*parts(z), limit=info.maxexp - step, step=step)
    c, d, w_scale = _rescale(*parts(w), limit=info.maxexp - step, step=step)

    upright = abs(c) >= abs(d)
    major, minor = select(upright, c, d), select(upright, d, c)
    by_zero = (c == 0) & (d == 0)
    ratio = minor / major
    inverse = select(by_zero, math.inf, 1 / fma(minor, ratio, major))
    real = select(by_zero, a, select(upright, fma(b, ratio, a), fma(a, ratio, b)))
    imag = select(by_zero, b, select(upright, fma(-a, ratio, b), fma(b, ratio, -a)))
    restore = z_scale / w_scale
    return lax.complex(real * inverse * restore, imag * inverse * restore)


@complex_composite("abs", Bound(1.5, 1.5))
def absolute(z: Array) -> Array:
    return modulus(*parts(z))


@complex_composite("sign", Bound(2.5, 2.5))
def sign(z: Array) -> Array:
    x, y, _ = rescale_for_squares(*parts(z))
    size, one = lax.sqrt(fma(x, x, y * y)), jnp.ones_like(x)

    def part(this: Array, other: Array) -> Array:
        finite = select(is_inf(other) | (size == 0), 0.0, this / size)
        return select(is_inf(this), select(is_inf(other), math.nan, copy_sign(one, this)), finite)

    return lax.complex(part(x, y), part(y, x))


@complex_composite("eq")
@complex_composite("eq_to")
def equal(z: Array, w: Array) -> Array:
    return (lax.real(z) == lax.real(w)) & (lax.imag(z) == lax.imag(w))


@complex_composite("ne")
def not_equal(z: Array, w: Array) -> Array:
    return ~equal(z, w)


def _has_nan(z: Array) -> Array:
    return is_nan(lax.real(z)) | is_nan(lax.imag(z))


@complex_composite("le")
def less_equal(z: Array, w: Array) -> Array:
    """Lexicographic order. A NaN in any part makes the pair unordered."""
    (a, b), (c, d) = parts(z), parts(w)
    return ((a < c) & ~is_nan(b) & ~is_nan(d)) | ((a == c) & (b <= d))


@complex_composite("lt")
def less(z: Array, w: Array) -> Array:
    return less_equal(z, w) & ~equal(z, w)


@complex_composite("ge")
def greater_equal(z: Array, w: Array) -> Array:
    return less_equal(w, z)


@complex_composite("gt")
def greater(z: Array, w: Array) -> Array:
    return less(w, z)


@complex_composite("max")
def maximum(z: Array, w: Array) -> Array:
    return lax.select(_has_nan(z) | less_equal(w, z), z, w)


@complex_composite("min")
def minimum(z: Array, w: Array) -> Array:
    return lax.select(_has_nan(z) | less_equal(z, w), z, w)
