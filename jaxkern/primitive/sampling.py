"""Gives each lane one entry of an item's result, in place of a whole item.

That suits a program that only moves and combines entries, such as a stencil or a rotary embedding.
Its results' axes join the domain, and the program takes its position along each as an operand.
Neighbouring lanes then read neighbouring entries, and nothing is transposed.
"""

import contextlib
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxkern.errors import Unsupported
from jaxkern.frontend import gain, jaxprs
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.ir.graph import Shape
from jaxkern.ir.memory import memory_of
from jaxkern.primitive.forms import Launcher, through

# A shorter last axis would leave many lanes idle.
_LONG_AXIS = 32
# An entry that costs more than this has long loops, whose work the entries of an item share.
_COST_PER_EQUATION, _MOST_COST = 24, 2000


@per_program
def _one_entry(program: Program, shape: Shape) -> Program:
    """From the operands and a position, to that entry of each result of this shape."""
    wanted = [own == shape for own in program.output_shapes]
    jaxpr, _ = jaxprs.prune(program.jaxpr, wanted, keep_inputs=True)
    count = len(jaxpr.in_avals)

    def function(*args: Any) -> list[Any]:
        def entry(y: Any) -> Any:
            ones = (1,) * len(shape)
            return lax.dynamic_slice(y, args[count:], ones, allow_negative_indices=False).reshape(
                ()
            )

        return list(map(entry, jaxprs.run(jaxpr, args[:count])))

    return program.derive(
        function,
        [*jaxpr.in_avals, *[ShapedArray((), np.dtype(np.int32))] * len(shape)],
        row_inputs=(False,) * (count + len(shape)),
        row_outputs=(False,) * sum(wanted),
        sampled=shape,
    )


def _call_for(call: Call, shape: Shape) -> Call:
    wanted = [own == shape for own in call.program.output_shapes]
    inner = Call.of(_one_entry(call.program, shape), call.shape + shape, (), call.backend)
    return inner.replace(
        summed=tuple(compress(call.summed, wanted)),
        operand_leads=call.operand_leads + (0,) * len(shape),
    )


def _is_cheap(call: Call, platform: str) -> bool:
    graph = graph_of(call, platform)
    equations = sum(1 for _ in jaxprs.equations(call.program.jaxpr.jaxpr))
    limit = min(_COST_PER_EQUATION * equations, _MOST_COST)
    return not memory_of(graph).scratch() and graph.cost <= limit


def _adds_few_terms(call: Call, platform: str) -> bool:
    """The gradient of a table is as long as the table, but an item adds to little of it."""
    summed = compress(call.program.output_shapes, call.really_summed)
    with contextlib.suppress(Unsupported):
        entries = sum(map(math.prod, summed))
        return bool(entries) and graph_of(call, platform).cost < entries
    return False


def _launch_for(launch: Launcher, call: Call, operands: Sequence[Any], shape: Shape) -> Launch:
    ones, rank = (1,) * len(shape), len(call.shape) + len(shape)

    def position(d: int) -> Any:
        sizes = [n if k == d else 1 for k, n in enumerate(call.shape + shape)]
        return lax.broadcasted_iota(np.int32, sizes, d)

    def before(args: Sequence[Any]) -> list[Any]:
        pairs = zip(args, call.operand_layouts(operands), strict=True)
        widened = [x.reshape(y.before + y.domain + ones + y.after) for x, y in pairs]
        return [*widened, *map(position, range(len(call.shape), rank))]

    return through(launch, _call_for(call, shape), operands, before, lambda results: results)


def entry_in_each_lane(
    launch: Launcher, call: Call, operands: Sequence[Any], platform: str
) -> Launch | None:
    """There is a kernel for each shape of result."""
    own_shapes = call.program.output_shapes
    shapes = list(dict.fromkeys(own_shapes))
    is_long = all(shape and shape[-1] >= _LONG_AXIS and math.prod(shape) for shape in shapes)
    if not is_long or any(call.result_leads) or gain.is_sequential(call.program.jaxpr):
        return None
    if any(x.before and math.prod(x.domain) > 1 for x in call.operand_layouts(operands)):
        return None
    if not all(_is_cheap(_call_for(call, shape), platform) for shape in shapes):
        return None
    if _adds_few_terms(call, platform):
        return None
    launches = {shape: _launch_for(launch, call, operands, shape) for shape in shapes}

    def run(*args: Any) -> list[Any]:
        results = {shape: iter(each.run(*args)) for shape, each in launches.items()}
        return [next(results[shape]) for shape in own_shapes]

    summary = "; then ".join(dict.fromkeys(each.summary for each in launches.values()))
    return Launch(run, summary, lambda: "\n".join(each.source() for each in launches.values()))
