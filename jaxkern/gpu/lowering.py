"""A call as Pallas kernels. Pallas is slow to import, so it waits for the first of them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxkern.errors import NotARow, Unsupported
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call
from jaxkern.gpu import insulation, task, tiling
from jaxkern.gpu.interpreter import Interpreter
from jaxkern.gpu.machine import Machine
from jaxkern.gpu.triton import Triton

# CUDA's limit on the first dimension of a grid.
_MOST_PROGRAMS = 2**31 - 1
# Each lane of the grid has its own, in the device's memory.
_MOST_SCRATCH = 4 << 30


def _machine(interpret: bool) -> Machine:
    return Interpreter() if interpret else Triton()


def check_devices(devices: Sequence[Any], interpret: bool) -> None:
    """Raises `UnsupportedHere` if no kernel can be compiled for these GPUs."""
    _machine(interpret).check_devices(devices)


def launch(call: Call, operands: Sequence[Any], interpret: bool) -> Launch:
    from jaxkern.gpu import calls

    machine = _machine(interpret)
    graph = graph_of(call, jax.default_backend() if interpret else "cuda")
    whole = task.whole(call, graph, call.operand_layouts(operands))
    if call.axes and whole.memory.scratch():
        raise NotARow("it needs scratch as well as a row")
    tilings = tiling.plan(whole)
    if (scratch := tilings[0].scratch_bytes) > _MOST_SCRATCH:
        raise Unsupported(
            f"its items need {scratch >> 30} GiB of scratch", "call it on smaller pieces"
        )
    if any(each.programs > _MOST_PROGRAMS for each in tilings):
        raise Unsupported("it needs more blocks than a CUDA grid has", "call it on smaller pieces")
    function = functools.partial(calls.run, machine, call, tilings)

    def source() -> str:
        structs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        with insulation.settings(machine):
            return str(jax.make_jaxpr(function)(*structs))

    where = "Pallas, interpreted" if interpret else "Pallas on GPU"
    summary = f"{where}, {'; then '.join(map(str, tilings))}"
    if any(x.is_shared for x in whole.outputs):
        summary += ", with atomic sums"
    run = functools.partial(insulation.insulated, machine, function, call.results())
    return Launch(run, summary, source)
