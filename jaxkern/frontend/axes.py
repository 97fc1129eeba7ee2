"""Finds the row: every axis that is combined with that of a row operand or result.

Sizes play no part. The coefficients of a polynomial are not the row just because there are as many
of them, and `jnp.arange(n)` is the row only if it meets one.
"""

from collections.abc import Iterable, Iterator

from jaxkern.errors import NotARow
from jaxkern.frontend.passages import Axis, classes, works_along
from jaxkern.frontend.steps import Block, Step, Var

# The sizes of their results come from elsewhere than an operand's long axis.
_RESIZING = ("dot_general", "top_k", "scatter-add")


def row_axes(block: Block, rows: Iterable[Var]) -> set[Axis]:
    """The axes that are the same as the one axis of these variables."""
    links = (link for step in block.every_step() if step.rule for link in step.rule.links(step))
    found = {(x, 0) for x in rows}
    return found.union(*[axes for axes in classes(links) if not found.isdisjoint(axes)])


def keeping_extent(block: Block, rows: Iterable[Var]) -> set[Var]:
    """The arrays that are made from the row, or meet it, without a reduction in between."""
    found = {var for var, _ in row_axes(block, rows)}
    for step in block.steps:
        if not found.isdisjoint(step.inputs) and step.name not in _RESIZING:
            found.update(x for x in step.outputs if x.size != 1)
    return found


def erase_row(block: Block, rows: Iterable[Var]) -> set[Step]:
    """Gives the row size 1, as one lane sees it. Returns the steps that work along it."""
    found = row_axes(block, rows)
    along = {step for step in block.every_step() if works_along(step, found)}
    for var, axis in found:
        if var.row is not None:
            raise NotARow("it pairs each element of the row with every other")
        var.row, var.shape = axis, (*var.shape[:axis], 1, *var.shape[axis + 1 :])
    return along


def same_axes(*variables: Var) -> Iterator[list[Axis]]:
    """Links arrays of one shape."""
    return ([(x, d) for x in variables] for d in range(variables[0].ndim))


def broadcast_axes(step: Step) -> Iterator[list[Axis]]:
    """Links an element-wise step, whose operands may be scalars or have size 1 on an axis."""
    for d, size in enumerate(step.output.shape):
        yield [(x, d) for x in (*step.inputs, *step.outputs) if x.shape[d : d + 1] == (size,)]


def axes_besides(axis: int, stacked: Var, piece: Var) -> Iterator[list[Axis]]:
    """Links an array to one that has the same axes, less one."""
    return ([(stacked, d + (d >= axis)), (piece, d)] for d in range(piece.ndim))
