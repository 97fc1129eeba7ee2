"""Tilings as Pallas calls, with the little that XLA does around them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxkern.frontend.program import Call
from jaxkern.gpu.body import Body
from jaxkern.gpu.folds import Fold
from jaxkern.gpu.machine import Machine
from jaxkern.gpu.task import Output
from jaxkern.gpu.tiling import Tiling
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op


def run(machine: Machine, call: Call, tilings: Sequence[Tiling], *operands: Array) -> list[Array]:
    arrays: dict[Any, Array] = {}
    for node in {x: None for t in tilings for x in t.task.sources if x.op is Op.INPUT}:
        operand, part = operands[node.attr.port], node.attr.part
        # The graph reads the parts, and XLA cannot view a complex array as pairs.
        arrays[node] = (lax.real, lax.imag)[part](operand) if operand.dtype.kind == "c" else operand
    name = "jaxkern_" + re.sub(r"\W", "_", call.program.name, flags=re.ASCII)
    for tiling in tilings:
        arrays |= _launch(machine, name, tiling, arrays, call.aliases(operands))
    return [
        lax.complex(arrays[i, 0], arrays[i, 1]) if result.dtype.kind == "c" else arrays[i, 0]
        for i, result in enumerate(call.results())
    ]


def _launch(
    machine: Machine,
    name: str,
    tiling: Tiling,
    arrays: Mapping[Any, Array],
    donated: Mapping[int, int],
) -> dict[Any, Array]:
    task = tiling.task
    aliases = _aliases(list(task.sources), task.outputs, donated)
    operands = [_flat(machine, arrays[x]) for x in task.sources]
    operands += [table.attr.values.reshape(-1) for table in task.tables()]
    results = [_buffer(machine, tiling, x) for x in task.outputs]
    results += [_struct(machine, tiling.scratch_size(x), x.dtype) for x in task.memory.scratch()]
    # Blocks run in any order, so none of them can clear a sum that they share.
    shared = [i for i, x in enumerate(task.outputs) if x.is_shared]
    zeros = [lax.full(results[i].shape, 0, results[i].dtype) for i in shared]

    def kernel(*refs: Any) -> None:
        Body(machine, tiling, bool(aliases), *refs[: len(operands)], *refs[-len(results) :]).run()

    buffers = pl.pallas_call(
        kernel,
        out_shape=results,
        grid=(tiling.programs,),
        input_output_aliases=aliases | dict(enumerate(shared, len(operands))),
        name=name,
        **machine.options(tiling.warps),
    )(*operands, *zeros)
    outputs = zip(task.outputs, buffers, strict=False)
    return {x.key: _finished(machine, tiling, x, y) for x, y in outputs}


def _aliases(
    sources: Sequence[Node], outputs: Sequence[Output], donated: Mapping[int, int]
) -> dict[int, int]:
    """A sum is left out: other programs still read the operand that has its shape."""
    return {
        i: o
        for i, source in enumerate(sources)
        for o, output in enumerate(outputs)
        if source.op is Op.INPUT
        and not output.folded
        and output.key == (donated.get(source.attr.port), source.attr.part)
    }


def _flat(machine: Machine, x: Array) -> Array:
    padding = machine.allocation(x.size, x.dtype) - x.size
    x = lax.reshape(x, (x.size,))
    return lax.pad(x, np.zeros((), x.dtype), [(0, padding, 0)]) if padding else x


def _buffer(machine: Machine, tiling: Tiling, output: Output) -> jax.ShapeDtypeStruct:
    partials = tiling.partials(output)
    dtype = output.dtype if partials == 1 else output.node.dtype
    # A long run of additions would lose float32's digits, and show its order.
    dtype = np.dtype(np.float64) if output.is_shared else dtype
    return _struct(machine, partials * math.prod(_shape(output)), dtype)


def _shape(output: Output) -> tuple[int, ...]:
    return output.layout.shape if output.layout else output.shape


def _struct(machine: Machine, size: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    size = machine.allocation(max(size, 1), dtype)
    return jax.ShapeDtypeStruct((size,), dtype, manual_axis_type=jax.sharding.ManualAxisType())


def _finished(machine: Machine, tiling: Tiling, output: Output, buffer: Array) -> Array:
    partials, size = tiling.partials(output), math.prod(_shape(output))
    if buffer.size != partials * size:
        buffer = lax.slice(buffer, (0,), (partials * size,))
    if partials > 1:
        fold = Fold(machine, output.fold, buffer.dtype)
        buffer = fold.finish(fold.terms(lax.reshape(buffer, (partials, size))), [0])
    return lax.reshape(lax.convert_element_type(buffer, output.dtype), _shape(output))
