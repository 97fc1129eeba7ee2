"""Lowers an item that runs alone, on a group of lanes or on the whole machine.

The passes start from a graph with nests, and all but the last give a graph again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern.collector import paused_collector
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import WARP, Vectors
from jaxkern.ir.ops import Op
from jaxkern.ir.verify import verify, verify_results
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.blocking import run_in_blocks
from jaxkern.schedule.groups.grids import jobs_of
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.joining import joined_item
from jaxkern.schedule.groups.layouts import lay_out
from jaxkern.schedule.groups.merging import merge_nests
from jaxkern.schedule.groups.on_threads import Job, item_on_each_group
from jaxkern.schedule.groups.on_vectors import item_on_each_thread
from jaxkern.schedule.groups.reshaping import factor_axes, unroll_short_axes
from jaxkern.schedule.groups.strips import run_in_strips
from jaxkern.schedule.groups.threads import spread
from jaxkern.schedule.groups.vectors import sharers, vectorise, widest_lane
from jaxkern.schedule.stages import Scheduled, Stage
from jaxkern.schedule.target import GroupTarget, Target, ThreadTarget, VectorTarget
from jaxkern.schedule.task import arrays_for


@paused_collector()
def item_of(
    call: Call, operands: Sequence[Any], block: Shape, platform: str, target: GroupTarget
) -> Item:
    """With the nests that are to run, before any is given lanes. See `Alone` for `block`."""
    if block:
        item = joined_item(call, operands, block, platform)
    else:
        graph = graph_of(call, platform, alone=True)
        layouts = [*call.operand_layouts(operands), *call.result_layouts()]
        item = Item(graph, call.shape, arrays_for(graph, layouts))
    graph = factor_axes(item.graph)
    # Early, while each sum has a nest that only stores it.
    graph = run_in_blocks(graph, target)
    # Before merging: an array of points, and one of a number for each point, then have one shape.
    graph = unroll_short_axes(graph, target)
    graph = merge_nests(graph, target)
    graph = run_in_strips(graph, target)
    return dataclasses.replace(item, graph=graph)


def lowered(item: Item, axes_for: Callable[[int], Axes], threads: int, target: Target) -> Scheduled:
    """`axes_for` gives the choices for a group of so many lanes, or for 0, of a vector's."""
    work = item.items * item.graph.cost
    if isinstance(target, VectorTarget):
        stage = _on_vectors(item, axes := axes_for(0), target)
        assert stage.kernel.vectors
        who = "all threads" if stage.kernel.vectors.sharers else "a thread"
        how = "vectors along its own axes" if axes.along else "scalar code"
        return Scheduled.of([stage], f"{who} for each item, with {how}", work)
    assert isinstance(target, ThreadTarget)
    axes = axes_for(threads or target.busy_threads)
    item = dataclasses.replace(item, graph=lay_out(item.graph, axes))
    if threads:
        who = "a warp" if threads == WARP else f"a block of {threads:,} threads"
        return Scheduled.of([_on_threads(Job(item, threads), target)], f"{who} for each item", work)
    jobs, results = jobs_of(item, target)
    words = "all items as one, with the whole grid for each nest"
    operands = item.arrays[: len(item.graph.inputs)]
    return Scheduled([_on_threads(x, target) for x in jobs], operands, results, words, work)


def _on_vectors(item: Item, axes: Axes, target: VectorTarget) -> Stage:
    groups, has_threads = target.groups, item.items <= target.few_items
    graph = vectorise(lay_out(item.graph, axes), axes.width, groups, has_threads)
    graph = _without_nests(graph, lambda graph: vectorise(graph, axes.width, groups, False), groups)
    threads, widest = sharers(graph, groups) * has_threads, widest_lane(item.graph)
    vectors = Vectors(widest, None, int(axes.cost), lanes=axes.width, sharers=threads)
    return item_on_each_thread(dataclasses.replace(item, graph=graph), vectors, target)


def _on_threads(job: Job, target: ThreadTarget) -> Stage:
    def lowered(graph: Graph) -> Graph:
        return spread(graph, job.threads, target.groups, job.is_grid)

    graph = _without_nests(lowered(job.item.graph), lowered, target.groups)
    item = dataclasses.replace(job.item, graph=graph)
    return item_on_each_group(dataclasses.replace(job, item=item), target)


def _without_nests(graph: Graph, lowered: Callable[[Graph], Graph], target: GroupTarget) -> Graph:
    while any(x.op is Op.NEST for x in graph.every):
        # The steps of a tile each have the nests that were inside it, and those become one.
        graph = lowered(merge_nests(graph, target, only_totals=True))
    verify(graph)
    verify_results(graph)
    return graph
