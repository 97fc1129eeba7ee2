"""What the built-ins share: jax.numpy's result types, and a short way to give derivatives."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxkern import kernel
from jaxkern.jaxprs import has_64_bits

Binary = Callable[[Array, Array], Array]

_WEAK_ONES = {"i": 1, "f": 1.0}


def _in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """An array may be float64 while x64 is off. JAX would cut constants beside it to float32."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        dtypes = [x.dtype for x in jax.tree.leaves(args)]
        with jax.enable_x64(jax.enable_x64.value or has_64_bits(dtypes)):
            return function(*args, **kwargs)

    return traced


class BinaryOp(Protocol):
    """How a caller's type checker sees a built-in, whose definition takes only JAX's scalars."""

    def __call__(self, x: ArrayLike, y: ArrayLike, /, *, donate: bool = False) -> Array: ...

    def explain(self, /, *operands: Any, **keywords: Any) -> str: ...


def elementwise(function: Binary) -> BinaryOp:
    return kernel.elementwise(_in_full_precision(function))


def rowwise(function: Callable[..., Any]) -> kernel.Kernel[..., Array]:
    return kernel.rowwise(_in_full_precision(function))


def promoted(twin: Callable[..., Any], *args: Array) -> list[Array]:
    """The arguments in the type of `twin`'s result. It raises what `twin` would for bad types."""
    result = jax.eval_shape(twin, *args)
    if result.weak_type and result.dtype.kind in _WEAK_ONES:
        # No public cast makes a type weak. The builder drops this product again.
        return [x * _WEAK_ONES[result.dtype.kind] for x in args]
    return [lax.convert_element_type(x, result.dtype) for x in args]


def is_half(x: Array) -> bool:
    return is_float(x) and x.dtype.itemsize < 4


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wide(x: Array) -> Array:
    """A half type as float32, so that the constants beside it are not rounded to a half type."""
    return x.astype(jnp.float32) if is_half(x) else x


def narrowed(result: Array, x: Array) -> Array:
    """The inverse of `wide`."""
    return result.astype(x.dtype) if is_half(x) else result


@jax.custom_jvp
def divided(x: Array, y: Array) -> Array:
    """`x / y` for floats of one type. Its derivative never squares `y`, which could overflow."""
    return x / y


def _divided_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result, (dx, dy) = divided(*primals), tangents
    if type(dy) is not SymbolicZero:
        dx = -result * dy if type(dx) is SymbolicZero else dx - result * dy
    return result, jnp.zeros_like(result) if type(dx) is SymbolicZero else dx / primals[1]


divided.defjvp(_divided_jvp, symbolic_zeros=True)


def partials(by_x: Binary, by_y: Binary) -> Callable[[Binary], Binary]:
    """Gives a function of two scalars these partial derivatives.

    Differentiating a formula's guards gives wrong numbers exactly where the guards were needed.
    And where JAX's own rule differs between versions, a prebuilt gradient would fit only one.
    """

    def decorate(formula: Binary) -> Binary:
        function = jax.custom_jvp(formula)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            # A zero tangent is left out, because its partial may be infinite.
            terms = [
                tangent * partial(*primals)
                for tangent, partial in zip(tangents, (by_x, by_y), strict=True)
                if type(tangent) is not SymbolicZero
            ]
            result = function(*primals)
            return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)

        function.defjvp(jvp, symbolic_zeros=True)
        return function

    return decorate
