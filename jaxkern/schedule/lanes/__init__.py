"""Schedules an element or an item in each lane: of a CPU's vectors, or a GPU's threads.

Each function that gives a kernel is a list of passes.
"""

from collections.abc import Sequence
from typing import Any

from jaxkern.collector import paused_collector
from jaxkern.errors import NotARow
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Graph
from jaxkern.ir.loops import Kernel, Place
from jaxkern.ir.ops import Op
from jaxkern.ir.verify_loops import verify_loops
from jaxkern.schedule.lanes.items import Domain, choose_lanes, item_in_each_lane, passed_tables
from jaxkern.schedule.lanes.stages import whole_task
from jaxkern.schedule.lanes.sweeps import hoist_scalars, sweep_rows
from jaxkern.schedule.lanes.threads import Stage, assign_threads
from jaxkern.schedule.lanes.tiling import cut_into_tiles
from jaxkern.schedule.outlining import outline_maths
from jaxkern.schedule.pieces import cut_into_pieces
from jaxkern.schedule.reuse import reuse_scratch
from jaxkern.schedule.target import Target, ThreadTarget, VectorTarget


def needs_shapes(call: Call, graph: Graph, target: VectorTarget) -> bool:
    """Whether it must be a kernel of items. One of elements or rows serves every shape."""
    # Only a kernel of items is cut into pieces.
    most = target.longest_row_program if call.axes else target.whole_statements
    has_pieces = len(graph.every) > most or any(x.op is Op.CALL for x in graph.every)
    found = bool(call.has_arrays or passed_tables(graph, target.longest_table) or has_pieces)
    if found and call.axes:
        raise NotARow("it has a long table or a long program as well as a row")
    return found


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
