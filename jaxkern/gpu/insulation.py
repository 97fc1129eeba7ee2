"""Traces and lowers a function apart from its caller's settings.

Pallas reads JAX's settings, and may warn, while it lowers. That is after the caller's trace has
ended, so only a lowering rule can wrap it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern.gpu.machine import Machine

_insulated_p = Primitive("jaxkern_pallas")
_insulated_p.multiple_results = True


@contextlib.contextmanager
def settings(machine: Machine) -> Iterator[None]:
    """Every dtype in a kernel is explicit, and its offsets may need 64 bits."""
    with (
        machine.quiet(),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def insulated(
    machine: Machine,
    function: Callable[..., Sequence[jax.Array]],
    results: Sequence[Any],
    *operands: jax.Array,
) -> list[jax.Array]:
    """Calls `function` under `settings`, on arrays whose types say nothing of any mesh."""
    return _insulated_p.bind(
        *operands, machine=machine, function=function, results=tuple(map(_bare, results))
    )


def _bare(x: Any) -> ShapedArray:
    return ShapedArray(x.shape, x.dtype)


def _lower(
    ctx: mlir.LoweringRuleContext, *args: Any, machine: Machine, function: Any, results: Any
) -> Any:
    bare = ctx.replace(avals_in=list(map(_bare, ctx.avals_in)))
    with settings(machine):
        return mlir.lower_fun(function, multiple_results=True)(bare, *args)


_insulated_p.def_abstract_eval(lambda *_, results, **params: results)
mlir.register_lowering(_insulated_p, _lower)
