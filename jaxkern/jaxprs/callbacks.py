"""Calls Python from a running computation, with NumPy arrays.

`jax.pure_callback` would narrow 64-bit operands on a thread that has those types off, and would
copy them on XLA's own pool, which may be waiting for it. Results are narrowed too, so are bytes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

_BYTE = np.dtype(np.uint8)


def call_back(
    function: Callable[..., Sequence[np.ndarray]], results: Sequence[Any], *operands: Any
) -> list[jax.Array]:
    """`function` gives arrays that hold the bytes of `results`."""

    def as_bytes(*given: np.ndarray) -> list[np.ndarray]:
        return [np.ascontiguousarray(x).reshape(-1).view(_BYTE) for x in function(*given)]

    sizes = tuple(math.prod(x.shape) * x.dtype.itemsize for x in results)
    raw = _callback_p.bind(*operands, callback=as_bytes, sizes=sizes)
    return [_typed(x, like.dtype).reshape(like.shape) for x, like in zip(raw, results, strict=True)]


def _typed(raw: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype.kind == "b":
        return raw != 0
    if dtype.kind == "c":
        parts = _typed(raw, np.finfo(dtype).dtype)
        return lax.complex(parts[::2], parts[1::2])
    return lax.bitcast_convert_type(raw.reshape(-1, dtype.itemsize), dtype).reshape(-1)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, callback: Any, sizes: Any) -> Any:
    avals: Any = ctx.avals_in, ctx.avals_out
    return mlir.emit_python_callback(ctx, callback, None, args, *avals, has_side_effect=False)[0]


_callback_p = Primitive("jaxkern_callback")
_callback_p.multiple_results = True
_callback_p.def_abstract_eval(lambda *_, sizes, **__: [ShapedArray((n,), _BYTE) for n in sizes])
mlir.register_lowering(_callback_p, _lower)
