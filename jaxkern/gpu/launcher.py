"""A call as kernels on a GPU or in the interpreter, with the little that XLA does around them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from jaxkern.frontend.program import Call
from jaxkern.gpu import prices
from jaxkern.gpu.insulation import insulated
from jaxkern.gpu.running import Runner, folded, run_kernel, runner_of
from jaxkern.gpu.target import TARGET as TARGET
from jaxkern.ir.graph import Graph
from jaxkern.ir.loops import WARP, Use
from jaxkern.ir.text import text_of
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price
from jaxkern.schedule.stages import Scheduled
from jaxkern.schedule.task import Array, Output

T = TypeVar("T")


def platform_of(call: Call) -> str:
    return jax.default_backend() if call.backend == "interpret" else "cuda"


def width_of(graph: Graph) -> int:
    return WARP


def remembered(call: Call, operands: Sequence[Any], choose: Callable[[], T]) -> T:
    """Nothing is kept: Mosaic needs the kernel itself each time."""
    return choose()


def launch(
    call: Call, operands: Sequence[Any], way: str, scheduled: Callable[[], Scheduled]
) -> Launch:
    found, interpret = scheduled(), call.backend == "interpret"
    kernels = [x.kernel for x in found.stages]
    summary = f"{'GPU code in the interpreter' if interpret else 'Mosaic on GPU'}, {found.words}"
    if any(x.use is Use.SUM for kernel in kernels for x in kernel.arguments):
        summary += ", with atomic sums"
    return Launch(
        functools.partial(
            insulated, functools.partial(_run, call, found, runner_of(interpret)), call.results()
        ),
        summary,
        lambda: "\n".join(map(text_of, kernels)),
        price=Price(prices.of_stages(found)),
    )


def _run(call: Call, scheduled: Scheduled, runner: Runner, *operands: jax.Array) -> list[Any]:
    arrays: dict[Array | None, Any] = dict(zip(scheduled.operands, operands, strict=True))
    for stage in scheduled.stages:
        task, buffers = stage.task, stage.buffers
        given = {buffers[x]: arrays[x] if x.values is None else x.values for x in task.read}
        given |= {buffers[x.array]: arrays[x.seed] for x in task.outputs if x.seed in arrays}
        written = run_kernel(runner, call.program.name, stage.kernel, given)
        for x in task.outputs:
            arrays[x.array] = _finished(x, stage.partials.get(x, 1), written[buffers[x.array]])
    planes = ([arrays[x] for x in parts] for parts in scheduled.results)
    joined = (lax.complex(*x) if len(x) > 1 else x[0] for x in planes)
    pairs = zip(joined, call.results(), strict=True)
    return [lax.convert_element_type(y, x.dtype).reshape(x.shape) for y, x in pairs]


def _finished(output: Output, partials: int, flat: jax.Array) -> jax.Array:
    x = flat[: partials * output.array.size]
    x = folded(output.fold, x.reshape(partials, -1)) if partials > 1 else x
    return lax.convert_element_type(x, output.array.dtype)
