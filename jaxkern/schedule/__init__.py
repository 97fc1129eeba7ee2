"""Turns a graph into the loop IR, for a `Target`. Each function here is a list of passes."""

from collections.abc import Sequence
from typing import Any

from jaxkern.collector import paused_collector
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Graph
from jaxkern.ir.loops import Kernel, Place, Vectors
from jaxkern.ir.ops import Op
from jaxkern.ir.verify import verify
from jaxkern.ir.verify_loops import verify_loops
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.layouts import lay_out
from jaxkern.schedule.groups.merging import merge_nests
from jaxkern.schedule.groups.on_vectors import item_on_each_thread
from jaxkern.schedule.groups.reshaping import factor_axes, unroll_short_axes
from jaxkern.schedule.groups.vectors import sharers, vectorise, widest_lane
from jaxkern.schedule.items import Domain, choose_lanes, item_in_each_lane, passed_tables
from jaxkern.schedule.outlining import outline_maths
from jaxkern.schedule.pieces import cut_into_pieces
from jaxkern.schedule.pruning import drop_unread_values
from jaxkern.schedule.reuse import reuse_scratch
from jaxkern.schedule.stages import whole_task
from jaxkern.schedule.sweeps import hoist_scalars, sweep_rows
from jaxkern.schedule.target import GroupTarget, Target, ThreadTarget, VectorTarget
from jaxkern.schedule.threads import Stage, assign_threads
from jaxkern.schedule.tiling import cut_into_tiles


def rows_on_vectors(
    graph: Graph, rowwise: bool, scalars: Sequence[bool], target: VectorTarget
) -> Kernel:
    """`scalars` says which operands have one element. It is empty for a kernel of any shapes."""
    graph = hoist_scalars(graph, scalars, target)
    kernel = sweep_rows(graph, rowwise, target)
    outline_maths(kernel, target)
    verify_loops(kernel)
    return kernel


@paused_collector()
def items_on_vectors(
    call: Call, graph: Graph, operands: Sequence[Any], target: VectorTarget
) -> tuple[Kernel, Domain]:
    layouts = call.operand_layouts(operands), call.result_layouts()
    domain = choose_lanes(call.shape, *layouts, passed_tables(graph, target.written_table), target)
    kernel = item_in_each_lane(graph, domain, call.really_summed, target)
    reuse_scratch(kernel, Place.LANE)
    _finish(kernel, target)
    return kernel, domain


def arranged(graph: Graph, target: GroupTarget) -> Graph:
    """The nests that are to run, before any is given lanes."""
    graph = factor_axes(graph)
    # Before merging: an array of points, and one of a number for each point, then have one shape.
    graph = unroll_short_axes(graph, target)
    return merge_nests(graph, target)


@paused_collector()
def groups_on_vectors(
    call: Call, graph: Graph, operands: Sequence[Any], vector_bytes: int, target: VectorTarget
) -> tuple[Kernel, Domain]:
    """`graph` is that of an item alone."""
    graph = arranged(graph, target.groups)
    widest = widest_lane(graph)
    lanes = vector_bytes // widest
    graph = lay_out(graph, axes := Axes(graph, lanes, lanes, target.groups))
    has_threads = call.size <= target.few_items
    while any(x.op is Op.NEST for x in graph.every):
        graph = vectorise(graph, lanes, target.groups, has_threads)
        # The steps of a tile now each have the loops inside them, which become one.
        graph = merge_nests(graph, target.groups, only_totals=True)
        has_threads = False
    verify(graph)
    layouts = call.operand_layouts(operands), call.result_layouts()
    domain = choose_lanes(call.shape, *layouts, passed_tables(graph, 0), target)
    vectors = Vectors(
        widest, None, int(axes.cost), lanes=lanes, sharers=sharers(graph, target.groups)
    )
    kernel = item_on_each_thread(graph, domain, call.really_summed, vectors, target)
    drop_unread_values(kernel)
    reuse_scratch(kernel, Place.GROUP)
    outline_maths(kernel, target)
    verify_loops(kernel)
    return kernel, domain


@paused_collector()
def on_threads(
    call: Call, graph: Graph, operands: Sequence[Any], target: ThreadTarget
) -> list[Stage]:
    """The kernels to launch in turn: one, unless rows are better shared among blocks."""
    task = whole_task(call, graph, operands)
    tilings = cut_into_tiles(task, target)
    stages = [assign_threads(tiling, target) for tiling in tilings]
    for stage in stages:
        _finish(stage.kernel, target)
    return stages


def _finish(kernel: Kernel, target: Target) -> None:
    outline_maths(kernel, target)
    cut_into_pieces(kernel, target)
    verify_loops(kernel)
