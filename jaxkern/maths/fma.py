"""A multiply-add that may round once, for the polynomials in composite operations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

# Rules go by name, and from 0.12.2 JAX has a primitive `fmuladd` of its own.
fma_p = Primitive("jaxkern_fma")


def fma(a: jax.Array, b: ArrayLike, c: ArrayLike) -> jax.Array:
    """`a * b + c` in the dtype of `a`. SSE2 rounds twice, so no result may depend on the fusion."""
    p, q, r = jnp.broadcast_arrays(*(jnp.asarray(x, a.dtype) for x in (a, b, c)))
    if a.dtype.kind != "c":
        return fma_p.bind(p, q, r)
    real = fma(-p.imag, q.imag, fma(p.real, q.real, r.real))
    return jax.lax.complex(real, fma(p.imag, q.real, fma(p.real, q.imag, r.imag)))


def horner(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """The polynomial with these coefficients, lowest power first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _unfused(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    return a * b + c


fma_p.def_impl(_unfused)
fma_p.def_abstract_eval(lambda *avals: max(avals, key=lambda aval: aval.ndim))
mlir.register_lowering(fma_p, mlir.lower_fun(_unfused, multiple_results=False))
batching.defbroadcasting(fma_p)
