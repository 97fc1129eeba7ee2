"""Runs one kernel on flat arrays, on a GPU or in the interpreter."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkern.errors import UnsupportedHere
from jaxkern.ir.loops import Buffer, Kernel, Use
from jaxkern.ir.ops import Op

# `run` of mosaic.py or of interpreter.py.
Runner = Callable[..., Sequence[jax.Array]]

_REDUCERS = {
    Op.ADD: lax.reduce_sum,
    Op.MUL: lax.reduce_prod,
    Op.MAX: lax.reduce_max,
    Op.MIN: lax.reduce_min,
    Op.AND: lax.reduce_and,
    Op.OR: lax.reduce_or,
    Op.XOR: lax.reduce_xor,
}


def runner_of(interpret: bool) -> Runner:
    """Pallas and MLIR's dialects are slow to import, so they wait for the first kernel."""
    try:
        return importlib.import_module(
            f"jaxkern.gpu.{'interpreter' if interpret else 'mosaic'}"
        ).run
    except ImportError as error:
        raise UnsupportedHere(
            f"JAX {jax.__version__} lacks a part of Mosaic GPU ({error})",
            "install absl-py, and a JAX from 0.10.2 to 0.12.2",
        ) from error


def run_kernel(
    runner: Runner, name: str, kernel: Kernel, given: Mapping[Buffer, Any]
) -> dict[Buffer, jax.Array]:
    """Gives the arguments that it writes. One that needs first values and has none is zeros."""
    arguments = kernel.arguments
    started = [_start(x, given.get(x)) for x in arguments if x.use is not Use.WRITE]
    fresh = [_struct(x) for x in arguments if x.use is Use.WRITE]
    made = runner(kernel, name, started, fresh)
    return dict(zip((x for x in arguments if x.use is not Use.READ), made, strict=True))


def _struct(buffer: Buffer) -> jax.ShapeDtypeStruct:
    """No argument may be empty."""
    shape = (max((buffer.size or 0) // buffer.parts, 1),)
    return jax.ShapeDtypeStruct(shape, buffer.dtype, manual_axis_type=jax.sharding.ManualAxisType())


def _start(buffer: Buffer, operand: jax.Array | np.ndarray | None) -> Any:
    """Blocks run in any order, so none of them could clear a sum that they share."""
    if operand is None or not operand.size:
        return lax.full(_struct(buffer).shape, 0, buffer.dtype)
    return operand.reshape(-1)


def folded(op: Op, partials: jax.Array) -> jax.Array:
    """Over the first axis. There may be thousands, and XLA may add them in sequence."""
    if op is Op.ADD and partials.dtype.kind in "fc":
        partials = lax.convert_element_type(partials, np.promote_types(partials.dtype, np.float64))
    return _REDUCERS[op](partials, (0,))
