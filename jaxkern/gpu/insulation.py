"""Traces and lowers a function apart from its caller's settings.

Pallas reads JAX's settings while it lowers. That is after the caller's trace has ended, so only a
lowering rule can wrap it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern.gpu.devices import compiling_for

_insulated_p = Primitive("jaxkern_gpu")
_insulated_p.multiple_results = True


def insulated(
    function: Callable[..., Sequence[jax.Array]], results: Sequence[Any], *operands: jax.Array
) -> list[jax.Array]:
    """Calls `function` with 64-bit types on, on arrays whose types say nothing of any mesh."""
    return _insulated_p.bind(*operands, function=function, results=tuple(map(_bare, results)))


def _bare(x: Any) -> ShapedArray:
    return ShapedArray(x.shape, x.dtype)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, function: Any, results: Any) -> Any:
    backend = ctx.module_context.backend
    bare = ctx.replace(avals_in=list(map(_bare, ctx.avals_in)))
    with (
        compiling_for([x for x in (backend.devices() if backend else ()) if x.platform == "gpu"]),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return mlir.lower_fun(function, multiple_results=True)(bare, *args)


_insulated_p.def_abstract_eval(lambda *_, results, **params: results)
mlir.register_lowering(_insulated_p, _lower)
