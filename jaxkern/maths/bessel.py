"""Modified Bessel functions of the first kind, scaled by exp(-|x|)."""

from collections.abc import Callable, Mapping, Sequence

from jax import Array, lax

from jaxkern.maths import coefficients
from jaxkern.maths.floats import flip_sign, polynomial
from jaxkern.maths.registry import Bound, composite


def _scaled(size: Array, near: Callable[[], Array], far: Mapping[int, Sequence[float]]) -> Array:
    return lax.cond(
        size < coefficients.BESSEL_FAR_FROM,
        lambda: near() * lax.exp(-size),
        lambda: polynomial(1 / size - 0.5 / coefficients.BESSEL_FAR_FROM, far) / lax.sqrt(size),
    )


@composite("bessel_i0e", Bound(7, 7))
def bessel_i0e(x: Array) -> Array:
    return _scaled(abs(x), lambda: polynomial(x * x, coefficients.I0_NEAR), coefficients.I0_FAR)


@composite("bessel_i1e", Bound(7, 7))
def bessel_i1e(x: Array) -> Array:
    def near() -> Array:
        return abs(x) * polynomial(x * x, coefficients.I1_NEAR)

    return flip_sign(_scaled(abs(x), near, coefficients.I1_FAR), x)
