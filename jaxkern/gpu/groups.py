"""Runs the kernels of an item that has a warp, a block or the whole grid."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxkern.frontend.program import Call
from jaxkern.gpu.running import Runner, folded, run_kernel
from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.ops import Op
from jaxkern.schedule.groups.grids import Phase
from jaxkern.schedule.groups.on_threads import Bound


def run_groups(call: Call, bound: Bound, runner: Runner, name: str, *operands: Any) -> list[Any]:
    return list(map(_shaped, _run(runner, name, bound, operands, {}), call.results()))


def run_grids(
    call: Call,
    graph: Graph,
    phases: Sequence[tuple[Phase, Bound]],
    runner: Runner,
    name: str,
    *operands: Any,
) -> list[Any]:
    values: dict[Node, Any] = {}
    for phase, bound in phases:
        seeds = {i: values[x] for i, x in phase.seeds.items() if x.op is not Op.ZEROS}
        made = _run(runner, name, bound, [*operands, *map(values.get, phase.reads)], seeds)
        values |= {x: _whole(phase, x, y) for x, y in zip(phase.makes, made, strict=True)}
    planes = ([values[x] for x in parts] for parts in graph.results)
    joined = (lax.complex(*x) if len(x) > 1 else x[0] for x in planes)
    return list(map(_shaped, joined, call.results()))


def _whole(phase: Phase, node: Node, flat: jax.Array) -> jax.Array:
    if node.shape or not phase.job.is_grid:
        return flat
    total = folded(node.args[0].attr.traits.folds[node.attr], flat.reshape(-1, 1))
    return lax.convert_element_type(total, node.dtype)


def _run(
    runner: Runner, name: str, bound: Bound, operands: Sequence[Any], seeds: dict[int, Any]
) -> list[Any]:
    given = {x: operands[i] for x, i in bound.operands.items()} | {**bound.tables}
    given |= {bound.results[i]: x for i, x in seeds.items()}
    written = run_kernel(runner, name, bound.kernel, given)
    return [written[x] for x in bound.results]


def _shaped(flat: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return lax.convert_element_type(flat[: math.prod(like.shape)], like.dtype).reshape(like.shape)
