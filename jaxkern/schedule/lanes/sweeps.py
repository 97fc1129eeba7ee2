"""Takes lanes through a task: a sweep for each round of a row's reductions, and one that stores.

Elements and items are the case with no reduction. A machine says only how its lanes make a sweep.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from jaxkern.frontend.program import Layout
from jaxkern.ir.graph import Shape, buffers_read, ordered
from jaxkern.ir.loops import Value
from jaxkern.ir.passes import Pass
from jaxkern.schedule.statements import Statements
from jaxkern.schedule.task import Array, Output, Task


class Lanes(Protocol):
    @property
    def rows(self) -> Sequence[Statements]:
        """For what is computed once for each row that a lane has a part of."""

    def reduce(self, each: Pass) -> Sequence[Sequence[Value]]:
        """For each of those rows, the totals of a pass."""

    def store_elements(self, outputs: Sequence[Output]) -> None: ...

    def store_rows(self, outputs: Sequence[Output]) -> None: ...


def sweep(lanes: Lanes, passes: Sequence[Pass], outputs: Sequence[Output]) -> None:
    for each in passes:
        for row in lanes.rows:
            row.values(each.before)
        if each.reductions:
            for row, totals in zip(lanes.rows, lanes.reduce(each), strict=True):
                row.known.update(zip(each.reductions, totals, strict=True))
    for store, per_row in (lanes.store_elements, False), (lanes.store_rows, True):
        if chosen := [x for x in outputs if x.per_row == per_row]:
            store(chosen)


def in_stages(task: Task) -> list[Task]:
    """One task for each pass. Reductions go through memory, so blocks can share a row."""
    one_per_row = tuple(1 if d in task.row else n for d, n in enumerate(task.shape))
    known = dict(task.sources)

    def stage(shape: Shape, outputs: Sequence[Output]) -> Task:
        roots = [x for output in outputs for x in output.nodes]
        nodes = ordered(roots, known.__contains__)
        read = {*roots, *(x for node in nodes for x in node.args), *buffers_read(nodes)}
        sources = {x: known[x] for x in known if x in read}
        return dataclasses.replace(task, shape=shape, sources=sources, outputs=outputs, passes=())

    stages = []
    for each in task.passes[:-1]:
        arrays = {x: Array(x.dtype, Layout((), one_per_row, ())) for x in each.reductions}
        totals = [Output(array, x.args, tuple(task.row), x.attr) for x, array in arrays.items()]
        stages.append(stage(task.shape, totals))
        known |= {x: (array, 0) for x, array in arrays.items()}
    for shape, per_row in ((one_per_row, True), (task.shape, False)):
        if outputs := [x for x in task.outputs if x.per_row == per_row]:
            stages.append(stage(shape, outputs))
    return stages
