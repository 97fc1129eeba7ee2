"""Lowers a call with an element or an item in each lane: of a CPU's vectors, or a GPU's threads.

`sweeps.py` takes the lanes through a task on either machine.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call
from jaxkern.schedule.lanes.on_threads import assign_threads
from jaxkern.schedule.lanes.on_vectors import assign_vectors
from jaxkern.schedule.lanes.tiling import cut_into_tiles
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE
from jaxkern.schedule.stages import Scheduled
from jaxkern.schedule.target import Target, ThreadTarget, VectorTarget
from jaxkern.schedule.task import Task, arrays_for, task_of


def lowered(call: Call, operands: Sequence[Any], platform: str, target: Target) -> Scheduled:
    task = _task(call, operands, platform)
    if isinstance(target, VectorTarget):
        stages = [assign_vectors(task, target)]
        words = [ITEM_IN_EACH_LANE] * bool(stages[0].domain)
    else:
        assert isinstance(target, ThreadTarget)
        tilings = cut_into_tiles(task, target)
        stages = [assign_threads(x, target) for x in tilings]
        words = ["; then ".join(map(str, tilings)), *[ITEM_IN_EACH_LANE] * call.has_arrays]
    return Scheduled.of(stages, ", ".join(words), call.size * task.graph.cost)


def _task(call: Call, operands: Sequence[Any], platform: str) -> Task:
    graph = graph_of(call, platform)
    arrays = arrays_for(graph, [*call.operand_layouts(operands), *call.result_layouts()])
    task = task_of(graph, call.shape, arrays, call.axes)
    donated = {result: arrays[i] for i, result in call.aliases(operands).items()}
    # Other lanes still read the operand that has a sum's shape.
    outputs = [
        x if x.folded else dataclasses.replace(x, over=donated.get(i))
        for i, x in enumerate(task.outputs)
    ]
    return dataclasses.replace(task, outputs=outputs)
