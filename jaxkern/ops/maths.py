"""Maths functions of two arguments."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern.ops.helpers import elementwise, is_float, narrowed, partials, promoted, wide


@elementwise
def atan2(y: Array, x: Array, /) -> Array:
    """The angle of the point `(x, y)`."""
    rise, run = promoted(jnp.atan2, y, x)
    return narrowed(_atan2(wide(rise), wide(run)), rise) if is_float(rise) else jnp.atan2(y, x)


@elementwise
def hypot(x: Array, y: Array, /) -> Array:
    """`sqrt(x**2 + y**2)`, without overflow. The gradient at the origin is 0."""
    x, y = promoted(jnp.hypot, x, y)
    return narrowed(_hypot(wide(x), wide(y)), x)


@elementwise
def logaddexp(x: Array, y: Array, /) -> Array:
    """`log(exp(x) + exp(y))`, without overflow."""
    x, y = promoted(jnp.logaddexp, x, y)
    return _logaddexp(x, y) if is_float(x) else jnp.logaddexp(x, y)


@elementwise
def copysign(x: Array, y: Array, /) -> Array:
    """The size of `x` with the sign of `y`."""
    return jnp.copysign(x, y)


@elementwise
def nextafter(x: Array, y: Array, /) -> Array:
    """The neighbour of `x` in the direction of `y`."""
    return jnp.nextafter(x, y)


@elementwise
def xlogy(x: Array, y: Array, /) -> Array:
    """`x * log(y)`, or 0 where `x` is 0 and `y` is not NaN."""
    return _xlogy(*promoted(jnp.divide, x, y))


@elementwise
def xlog1py(x: Array, y: Array, /) -> Array:
    """`x * log1p(y)`, or 0 where `x` is 0 and `y` is not NaN."""
    return _xlog1py(*promoted(jnp.divide, x, y))


@elementwise
def prelu(x: Array, slope: Array, /) -> Array:
    """`x` where it is not negative, and `slope * x` elsewhere."""
    return jnp.where(x >= 0, x, slope * x)


def _ratio(x: Array, y: Array) -> Array:
    """`x / y`, with 0 for 0 / 0."""
    return x / jnp.where((x == 0) & (y == 0), 1, y)


@partials(lambda x, y: _ratio(x, _hypot(x, y)), lambda x, y: _ratio(y, _hypot(x, y)))
def _hypot(x: Array, y: Array) -> Array:
    # A power of two brings both squares into range, and rounds nothing.
    top = jnp.finfo(x.dtype).maxexp
    limit, factor = 2.0 ** (2 * top // 5), 2.0 ** (3 * top // 5)
    size = jnp.abs(x) + jnp.abs(y)

    def scaled(z: Array, large: float) -> Array:
        small = jnp.where(size < 1 / limit, 1 / large, jnp.ones_like(z))
        return z * jnp.where(size > limit, large, small)

    result = scaled(jnp.sqrt(scaled(x, 1 / factor) ** 2 + scaled(y, 1 / factor) ** 2), factor)
    return jnp.where(jnp.isinf(x) | jnp.isinf(y), jnp.inf, result)


def _over_squared_length(x: Array, y: Array) -> Array:
    """`x / (x**2 + y**2)`, without overflow."""
    inverse = 1 / _hypot(x, y)
    return x * inverse * inverse


@partials(lambda y, x: _over_squared_length(x, y), lambda y, x: -_over_squared_length(y, x))
def _atan2(y: Array, x: Array) -> Array:
    return jnp.atan2(y, x)


def _lead(x: Array, y: Array) -> Array:
    """`x - y`, with 0 for equal infinities."""
    return jnp.where((x == y) & jnp.isinf(x), 0, x - y)


def _share(x: Array, y: Array) -> Array:
    return jnp.where((x == -jnp.inf) & (x == y), 0, jax.nn.sigmoid(_lead(x, y)))


@partials(_share, lambda x, y: _share(y, x))
def _logaddexp(x: Array, y: Array) -> Array:
    return jnp.where(x > y, x, y) + jnp.log1p(jnp.exp(-jnp.abs(_lead(x, y))))


@partials(lambda x, y: jnp.log(y), _ratio)
def _xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log(y))


@partials(lambda x, y: jnp.log1p(y), lambda x, y: _ratio(x, 1 + y))
def _xlog1py(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log1p(y))
