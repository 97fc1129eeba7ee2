"""A buffer for each array of a task, and their order among a kernel's arguments."""

from collections.abc import Iterable, Mapping

import numpy as np

from jaxkern.ir.graph import has_loops
from jaxkern.ir.loops import Buffer, Place, Use
from jaxkern.ir.ops import F32, F64, is_half
from jaxkern.schedule.domain import Domain
from jaxkern.schedule.task import Array, Output, Task

Buffers = dict[Array, Buffer]


def of_any_shape(task: Task) -> Buffers:
    """On a CPU, whose runtime then gives each lane its element."""
    graph, buffers = task.graph, Buffers()
    sides = (task.operands, graph.inputs, Use.READ), (task.results, graph.outputs, Use.WRITE)
    for arrays, ports, use in sides:
        for x, port in zip(arrays, ports, strict=True):
            buffers[x] = Buffer(Place.GLOBAL, x.dtype, None, use, None, port.per_row)
    return _with_tables(task, buffers)


def of_one_item(task: Task, domain: Domain) -> Buffers:
    """On a CPU, whose runtime gives where the first lane's item starts."""
    uses = {x.array: Use.SUM if x.is_summed else Use.WRITE for x in task.outputs}
    buffers = Buffers()
    for x, strides in domain.strides.items():
        own = zip(x.layout.before + x.layout.after, x.layout.item_strides, strict=True)
        span = 1 + sum((n - 1) * stride for n, stride in own) if x.size else 0
        buffers[x] = buffer = flat_buffer(x.dtype, span, uses.get(x, Use.READ))
        buffer.step = strides[-1] * buffer.parts
    return _with_tables(task, buffers)


def _with_tables(task: Task, buffers: Buffers) -> Buffers:
    written = (x for x in task.read if x not in buffers)
    return buffers | {
        x: Buffer(Place.CONSTANT, x.dtype, x.size, Use.READ, values=x.values) for x in written
    }


def of_all_items(task: Task, partials: Mapping[Output, int]) -> Buffers:
    """On a GPU, where each thread finds its own place in them."""
    buffers = {x: flat_buffer(x.dtype, x.size, Use.READ) for x in task.read}
    # A slot past the end may load what is already a result, on which a loop need not end.
    may_overwrite = not (task.is_cooperative and has_loops(task.nodes))
    for output in task.outputs:
        if may_overwrite and output.over and output.over in buffers:
            buffers[output.array] = buffers[output.over]
            buffers[output.array].use = Use.UPDATE
        else:
            buffers[output.array] = _written(output, partials.get(output, 1))
    return buffers


def _written(output: Output, partials: int) -> Buffer:
    dtype, size = output.array.dtype, output.array.size
    # A long run of atomic additions would lose float32's digits, and show its order.
    if output.is_shared:
        return flat_buffer(np.dtype(np.complex128) if dtype.kind == "c" else F64, size, Use.SUM)
    wide = F32 if partials > 1 and is_half(dtype) else dtype
    return flat_buffer(wide, partials * size, Use.UPDATE if output.seed else Use.WRITE)


def flat_buffer(dtype: np.dtype, entries: int, use: Use) -> Buffer:
    return Buffer(Place.GLOBAL, dtype, entries * (1 + (dtype.kind == "c")), use)


def on_cpu(buffers: Buffers) -> list[Buffer]:
    return [x for x in buffers.values() if x.place is Place.GLOBAL]


def on_gpu(buffers: Buffers, scratch: Iterable[Buffer]) -> list[Buffer]:
    return sorted(dict.fromkeys([*buffers.values(), *scratch]), key=lambda x: x.use is Use.WRITE)
