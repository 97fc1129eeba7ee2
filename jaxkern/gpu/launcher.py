"""A call as kernels on a GPU or in the interpreter, with the little that XLA does around them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxkern import schedule
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call
from jaxkern.gpu.insulation import insulated
from jaxkern.gpu.running import Runner, folded, run_kernel, runner_of
from jaxkern.gpu.target import TARGET
from jaxkern.ir.loops import Kernel, Use
from jaxkern.ir.ops import Op
from jaxkern.ir.text import text_of
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE, Launch
from jaxkern.schedule.stages import Array, Output
from jaxkern.schedule.threads import Stage


def platform_of(call: Call) -> str:
    return jax.default_backend() if call.backend == "interpret" else "cuda"


def launch(call: Call, operands: Sequence[Any]) -> Launch:
    """With an element or an item in each thread."""
    stages = schedule.on_threads(call, graph_of(call, platform_of(call)), operands, TARGET)
    summary = "; then ".join(str(x.tiling) for x in stages)
    found = launch_of(call, summary, [x.kernel for x in stages], functools.partial(_run, stages))
    return found.noted(ITEM_IN_EACH_LANE) if call.has_arrays else found


def launch_of(
    call: Call, summary: str, kernels: Sequence[Kernel], run: Callable[..., list[Any]]
) -> Launch:
    """`run` maps a runner, a name and the operands to the results."""
    interpret = call.backend == "interpret"
    where = "GPU code in the interpreter" if interpret else "Mosaic on GPU"
    if any(x.use is Use.SUM for kernel in kernels for x in kernel.arguments):
        summary += ", with atomic sums"
    function = functools.partial(run, runner_of(interpret), call.program.name)
    return Launch(
        functools.partial(insulated, function, call.results()),
        f"{where}, {summary}",
        lambda: "\n".join(map(text_of, kernels)),
    )


def _run(stages: Sequence[Stage], runner: Runner, name: str, *operands: jax.Array) -> list[Any]:
    whole = stages[0].tiling.task
    arrays: dict[Array, Any] = dict(zip(whole.operands, operands, strict=True))
    for stage in stages:
        task = stage.tiling.task
        arrays |= {
            x: node.attr.values for node, (x, _) in task.sources.items() if node.op is Op.TABLE
        }
        given = {stage.buffers[x]: arrays[x] for x, _ in task.sources.values()}
        written = run_kernel(runner, name, stage.kernel, given)
        for output in task.outputs:
            partials = stage.tiling.partials(output)
            arrays[output.array] = _finished(output, partials, written[stage.buffers[output.array]])
    return [arrays[x] for x in whole.results]


def _finished(output: Output, partials: int, flat: jax.Array) -> jax.Array:
    shape = output.array.layout.shape
    x = flat[: partials * math.prod(shape)]
    x = folded(output.fold, x.reshape(partials, -1)) if partials > 1 else x
    return lax.convert_element_type(x, output.array.dtype).reshape(shape)
