"""Schedules an item that runs alone, on a group of lanes or on the whole machine.

Each function here is a list of passes. They start from a graph with nests, and all but the last
give a graph again.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern.collector import paused_collector
from jaxkern.frontend.batches import Joined
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call, Layout
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel, Place, Vectors
from jaxkern.ir.ops import Op
from jaxkern.ir.verify import verify, verify_results
from jaxkern.ir.verify_loops import verify_loops
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.barriers import add_barriers
from jaxkern.schedule.groups.blocking import run_in_blocks
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.joining import join_items
from jaxkern.schedule.groups.layouts import lay_out
from jaxkern.schedule.groups.merging import merge_nests
from jaxkern.schedule.groups.on_threads import Bound, Job, item_on_each_group
from jaxkern.schedule.groups.on_vectors import item_on_each_thread
from jaxkern.schedule.groups.reshaping import factor_axes, unroll_short_axes
from jaxkern.schedule.groups.strips import run_in_strips
from jaxkern.schedule.groups.threads import spread
from jaxkern.schedule.groups.tiles import park_totals
from jaxkern.schedule.groups.vectors import sharers, vectorise, widest_lane
from jaxkern.schedule.lanes.items import Domain, choose_lanes, passed_tables
from jaxkern.schedule.outlining import outline_maths
from jaxkern.schedule.pieces import cut_into_pieces
from jaxkern.schedule.pruning import drop_unread_values
from jaxkern.schedule.reuse import reuse_scratch
from jaxkern.schedule.target import GroupTarget, Target, ThreadTarget, VectorTarget


@paused_collector()
def item_of(
    call: Call, operands: Sequence[Any], block: Shape, platform: str, target: GroupTarget
) -> Item:
    """With the nests that are to run, before any is given lanes. See `Alone` for `block`."""
    item = _joined(call, operands, block, platform) if block else _single(call, operands, platform)
    graph = item.graph
    graph = factor_axes(graph)
    # Early, while each sum has a nest that only stores it.
    graph = run_in_blocks(graph, target)
    # Before merging: an array of points, and one of a number for each point, then have one shape.
    graph = unroll_short_axes(graph, target)
    graph = merge_nests(graph, target)
    graph = run_in_strips(graph, target)
    return dataclasses.replace(item, graph=graph)


def _single(call: Call, operands: Sequence[Any], platform: str) -> Item:
    layouts = [*call.operand_layouts(operands), *call.result_layouts()]
    return Item(graph_of(call, platform, alone=True), call.shape, layouts, call.really_summed)


def _joined(call: Call, operands: Sequence[Any], block: Shape, platform: str) -> Item:
    results = [
        dataclasses.replace(x, after=x.after or (1,) * (not x.before))
        for x in call.result_layouts()
    ]
    whole = [*call.operand_layouts(operands), *results]
    own = [dataclasses.replace(x, domain=tuple(map(min, x.domain, block))) for x in whole]
    domains, count = tuple(x.domain for x in own), len(operands)
    graph = graph_of(call, platform, True, Joined(block, domains[:count], domains[count:]))
    layouts = [
        Layout(
            x.before,
            tuple(n // k for n, k in zip(x.domain, y, strict=True)),
            (*(n for n in y if n > 1), *x.after),
        )
        for x, y in zip(whole, domains, strict=True)
    ]
    rest = call.in_blocks(block)
    return Item(join_items(graph, block, own), rest.shape, layouts, rest.really_summed)


@paused_collector()
def on_vectors(item: Item, axes: Axes, target: VectorTarget) -> tuple[Kernel, Domain]:
    graph, count = item.graph, len(item.graph.inputs)
    layouts = item.layouts[:count], item.layouts[count:]
    domain = choose_lanes(item.shape, *layouts, passed_tables(graph, 0), target)
    groups, widest = target.groups, widest_lane(graph)
    graph = lay_out(graph, axes)
    has_threads = math.prod(domain.shape) <= target.few_items
    graph = vectorise(graph, axes.width, groups, has_threads)
    graph = _without_nests(graph, lambda graph: vectorise(graph, axes.width, groups, False), groups)
    threads = sharers(graph, groups) * has_threads
    vectors = Vectors(widest, None, int(axes.cost), lanes=axes.width, sharers=threads)
    kernel = item_on_each_thread(graph, domain, item.summed, vectors, target)
    _finish(kernel, target)
    reuse_scratch(kernel, Place.TASK)
    park_totals(kernel, groups)
    cut_into_pieces(kernel, target)
    verify_loops(kernel)
    return kernel, domain


@paused_collector()
def on_threads(job: Job, target: ThreadTarget) -> Bound:
    """Its graph is laid out already, since a large item's is cut into several jobs after that."""

    def lowered(graph: Graph) -> Graph:
        return spread(graph, job.threads, target.groups, job.is_grid)

    graph = _without_nests(lowered(job.graph), lowered, target.groups)
    bound = item_on_each_group(dataclasses.replace(job, graph=graph), target)
    _finish(bound.kernel, target)
    # After scratch is reused, as buffers that share memory can then collide.
    add_barriers(bound.kernel)
    verify_loops(bound.kernel)
    return bound


def _without_nests(graph: Graph, lowered: Callable[[Graph], Graph], target: GroupTarget) -> Graph:
    while any(x.op is Op.NEST for x in graph.every):
        # The steps of a tile each have the nests that were inside it, and those become one.
        graph = lowered(merge_nests(graph, target, only_totals=True))
    verify(graph)
    verify_results(graph)
    return graph


def _finish(kernel: Kernel, target: Target) -> None:
    drop_unread_values(kernel)
    reuse_scratch(kernel, Place.GROUP)
    outline_maths(kernel, target)
