"""A call as kernels on a GPU or in the interpreter, with the little that XLA does around them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call
from jaxkern.gpu import prices
from jaxkern.gpu.groups import run_grids, run_groups
from jaxkern.gpu.insulation import insulated
from jaxkern.gpu.running import Runner, folded, run_kernel, runner_of
from jaxkern.gpu.target import TARGET
from jaxkern.ir.graph import Graph
from jaxkern.ir.loops import WARP, Kernel, Use
from jaxkern.ir.ops import Op
from jaxkern.ir.text import text_of
from jaxkern.schedule import groups, lanes
from jaxkern.schedule.back_end import Alone
from jaxkern.schedule.groups.grids import phases_of
from jaxkern.schedule.groups.on_threads import Job
from jaxkern.schedule.lanes.stages import Array, Output
from jaxkern.schedule.lanes.threads import Stage
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE, Launch
from jaxkern.schedule.price import Price

T = TypeVar("T")


def platform_of(call: Call) -> str:
    return jax.default_backend() if call.backend == "interpret" else "cuda"


def width_of(graph: Graph) -> int:
    return WARP


def remembered(call: Call, operands: Sequence[Any], choose: Callable[[], T]) -> T:
    """Nothing is kept: Mosaic needs the kernel itself each time."""
    return choose()


def in_lanes(call: Call, operands: Sequence[Any]) -> Launch:
    stages = lanes.on_threads(call, graph_of(call, platform_of(call)), operands, TARGET)
    summary = "; then ".join(str(x.tiling) for x in stages)
    found = launch_of(call, summary, [x.kernel for x in stages], functools.partial(_run, stages))
    return found.noted(ITEM_IN_EACH_LANE) if call.has_arrays else found


def alone(job: Alone, threads: int) -> Launch:
    call, item = job.call, job.item
    graph = job.laid_out(threads or TARGET.busy_threads)
    if not threads:
        phases = [(x, groups.on_threads(x.job, TARGET)) for x in phases_of(graph, TARGET)]
        summary = "all items as one, with the whole grid for each nest"
        run = functools.partial(run_grids, call, graph, phases)
        return launch_of(call, summary, [bound.kernel for _, bound in phases], run)
    one = Job(graph, call.shape, item.layouts, call.really_summed, threads)
    bound = groups.on_threads(one, TARGET)
    who = "a warp" if threads == WARP else f"a block of {threads:,} threads"
    run = functools.partial(run_groups, call, bound)
    return launch_of(call, f"{who} for each item", [bound.kernel], run)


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
        price=Price(sum(map(prices.of_kernel, kernels))),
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
