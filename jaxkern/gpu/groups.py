"""A call whose item has a warp, a block or the whole grid, if that beats a thread for each."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxkern.frontend.program import Call
from jaxkern.gpu import launcher
from jaxkern.gpu.running import Runner, folded, run_kernel
from jaxkern.gpu.target import TARGET
from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.loops import WARP
from jaxkern.ir.ops import Op
from jaxkern.schedule import choice, groups
from jaxkern.schedule.choice import Offer
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.grids import Phase, fits_grids, phases_of
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.layouts import lay_out
from jaxkern.schedule.groups.on_threads import Bound, Job
from jaxkern.schedule.launch import Launch


def item_of(call: Call, operands: Sequence[Any]) -> Item:
    return groups.item_of(call, operands, launcher.platform_of(call), TARGET.groups)


def _axes(item: Item, threads: int) -> Axes:
    return Axes(item, WARP, threads, TARGET.groups)


def in_groups(call: Call, item: Item) -> Offer[Launch]:
    """The best. Items that share a block must go the same way, as they share its barriers too."""

    def offer(threads: int) -> Offer[Launch]:
        axes = _axes(item, threads)
        price = choice.in_groups(item, axes, threads, TARGET)
        return Offer(price, functools.partial(_of_groups, call, item, axes, threads))

    sizes = (n for n in TARGET.group_sizes if n >= TARGET.least_threads or not item.diverges)
    return min(map(offer, sizes), key=lambda x: x.price)


def _of_groups(call: Call, item: Item, axes: Axes, threads: int) -> Launch:
    job = Job(lay_out(item.graph, axes), call.shape, item.layouts, call.really_summed, threads)
    bound = groups.on_threads(job, TARGET)

    def run(runner: Runner, name: str, *operands: jax.Array) -> list[Any]:
        made = zip(_run(runner, name, bound, operands, {}), call.results(), strict=True)
        return [_shaped(x, like) for x, like in made]

    who = "a warp" if threads == WARP else f"a block of {threads:,} threads"
    return launcher.launch_of(call, f"{who} for each item", [bound.kernel], run)


def as_xla(item: Item) -> float:
    """The price of a kernel for each nest, with the items side by side."""
    share = max(TARGET.busy_threads // item.items // WARP, 1) * WARP
    return choice.on_grids(
        item, _axes(item, share), TARGET, max(item.items * share / TARGET.busy_threads, 1)
    )


def on_grids(call: Call, item: Item) -> Offer[Launch] | None:
    """For a call of one item."""
    axes = _axes(item, TARGET.busy_threads)
    if not fits_grids(graph := lay_out(item.graph, axes)):
        return None
    return Offer(choice.on_grids(item, axes, TARGET), functools.partial(_of_grids, call, graph))


def _of_grids(call: Call, graph: Graph) -> Launch:
    phases = [(x, groups.on_threads(x.job, TARGET)) for x in phases_of(graph, TARGET)]

    def run(runner: Runner, name: str, *operands: jax.Array) -> list[Any]:
        values: dict[Node, Any] = {}
        for phase, bound in phases:
            seeds = {i: values[x] for i, x in phase.seeds.items() if x.op is not Op.ZEROS}
            made = _run(runner, name, bound, [*operands, *map(values.get, phase.reads)], seeds)
            values |= {x: _whole(phase, x, y) for x, y in zip(phase.makes, made, strict=True)}
        planes = ([values[x] for x in parts] for parts in graph.results)
        joined = (lax.complex(*x) if len(x) > 1 else x[0] for x in planes)
        return list(map(_shaped, joined, call.results()))

    summary = "all items as one, with the whole grid for each nest"
    return launcher.launch_of(call, summary, [bound.kernel for _, bound in phases], run)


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
