"""A domain as a CPU's runtime goes through it, for a kernel that knows its shapes."""

import dataclasses
from collections.abc import Mapping

from jaxkern.ir.graph import Shape
from jaxkern.schedule.target import VectorTarget
from jaxkern.schedule.task import Array, Task


@dataclasses.dataclass(frozen=True)
class Domain:
    """In as few axes as can be. Lanes run along the last.

    Attributes:
      strides: along each axis, for the kernel's arguments: the operands, tables and results.
    """

    shape: Shape
    strides: Mapping[Array, Shape]


def domain_of(task: Task, written_table: int, target: VectorTarget) -> Domain:
    """A table with more entries than `written_table` is an argument, and not part of the code."""
    arrays = [*task.operands, *task.tables(written_table), *task.results]
    axes: list[tuple[int, Shape]] = []
    columns = zip(*(x.layout.domain_strides for x in arrays), strict=True)
    for size, strides in zip(task.shape, columns, strict=True):
        if axes and axes[-1][1] == tuple(size * n for n in strides):
            size *= axes.pop()[0]
        if size != 1:
            axes.append((size, strides))
    axes = axes or [(1, (0,) * len(arrays))]
    if axes[-1][0] < target.long_run:
        axes.sort(key=lambda axis: axis[0])
    sizes, along = zip(*axes, strict=True)
    return Domain(sizes, dict(zip(arrays, zip(*along, strict=True), strict=True)))
