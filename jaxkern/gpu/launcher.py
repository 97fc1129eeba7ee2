"""A call as kernels on a GPU or in the interpreter, with the little that XLA does around them."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkern import schedule
from jaxkern.errors import UnsupportedHere
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call
from jaxkern.gpu.insulation import insulated
from jaxkern.gpu.target import TARGET
from jaxkern.ir.loops import Buffer, Use
from jaxkern.ir.ops import Op
from jaxkern.ir.text import text_of
from jaxkern.schedule.stages import Array, Output
from jaxkern.schedule.threads import Stage

# `run` of mosaic.py or of interpreter.py.
Runner = Callable[..., Sequence[jax.Array]]

_REDUCERS = {
    Op.ADD: lax.reduce_sum,
    Op.MAX: lax.reduce_max,
    Op.MIN: lax.reduce_min,
    Op.AND: lax.reduce_and,
    Op.OR: lax.reduce_or,
}


def launch(call: Call, operands: Sequence[Any], interpret: bool) -> Launch:
    runner = _runner(interpret)
    graph = graph_of(call, jax.default_backend() if interpret else "cuda")
    stages = schedule.on_threads(call, graph, operands, TARGET)
    where = "GPU code in the interpreter" if interpret else "Mosaic on GPU"
    summary = f"{where}, {'; then '.join(str(x.tiling) for x in stages)}"
    if any(x.use is Use.SUM for stage in stages for x in stage.kernel.arguments):
        summary += ", with atomic sums"
    function = functools.partial(_run, runner, call.program.name, stages)
    return Launch(
        functools.partial(insulated, function, call.results()),
        summary,
        lambda: "\n".join(text_of(x.kernel) for x in stages),
    )


def _runner(interpret: bool) -> Runner:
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


def _run(runner: Runner, name: str, stages: Sequence[Stage], *operands: jax.Array) -> list[Any]:
    whole = stages[0].tiling.task
    arrays: dict[Array, Any] = dict(zip(whole.operands, operands, strict=True))
    for stage in stages:
        task, arguments = stage.tiling.task, stage.kernel.arguments
        arrays |= {
            x: node.attr.values for node, (x, _) in task.sources.items() if node.op is Op.TABLE
        }
        given = {stage.buffers[x]: arrays[x] for x, _ in task.sources.values()}
        started = [_start(x, given.get(x)) for x in arguments if x.use is not Use.WRITE]
        fresh = [_struct(x) for x in arguments if x.use is Use.WRITE]
        made = runner(stage.kernel, name, started, fresh)
        written = dict(zip((x for x in arguments if x.use is not Use.READ), made, strict=True))
        for output in task.outputs:
            partials = stage.tiling.partials(output)
            arrays[output.array] = _finished(output, partials, written[stage.buffers[output.array]])
    return [arrays[x] for x in whole.results]


def _struct(buffer: Buffer) -> jax.ShapeDtypeStruct:
    """No argument may be empty."""
    shape = (max((buffer.size or 0) // buffer.parts, 1),)
    return jax.ShapeDtypeStruct(shape, buffer.dtype, manual_axis_type=jax.sharding.ManualAxisType())


def _start(buffer: Buffer, operand: jax.Array | np.ndarray | None) -> Any:
    """Blocks run in any order, so none of them could clear a sum that they share."""
    if operand is None or not operand.size:
        return lax.full(_struct(buffer).shape, 0, buffer.dtype)
    return operand.reshape(-1)


def _finished(output: Output, partials: int, flat: jax.Array) -> jax.Array:
    shape = output.array.layout.shape
    x = flat[: partials * math.prod(shape)]
    if partials > 1:
        # There may be thousands, and XLA may add them in sequence.
        if output.fold is Op.ADD and x.dtype.kind in "fc":
            x = lax.convert_element_type(x, np.promote_types(x.dtype, np.float64))
        x = _REDUCERS[output.fold](x.reshape(partials, -1), (0,))
    return lax.convert_element_type(x, output.array.dtype).reshape(shape)
