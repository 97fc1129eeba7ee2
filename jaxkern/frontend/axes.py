"""Finds the row: every axis that is combined with that of a row operand or result.

Sizes play no part. The coefficients of a polynomial are not the row just because there are as many
of them, and `jnp.arange(n)` is the row only if it meets one.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from jaxkern.errors import NotARow
from jaxkern.frontend.steps import Block, Step, Var

T = TypeVar("T")
Axis = tuple[Var, int]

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


def classes(links: Iterable[Sequence[T]]) -> Iterator[set[T]]:
    """The sets of things that the links join, directly or through others."""
    neighbours: dict[T, list[Sequence[T]]] = {}
    for link in links:
        for axis in link:
            neighbours.setdefault(axis, []).append(link)
    for first in list(neighbours):
        found, pending = set[T](), [first] * (first in neighbours)
        while pending:
            found.add(axis := pending.pop())
            pending += [x for link in neighbours.pop(axis, ()) for x in link if x in neighbours]
        if found:
            yield found


def by_position(step: Step) -> Step:
    """The step with a variable for each operand. In `x.at[i].set(x)`, `x` plays two parts."""
    return dataclasses.replace(step, inputs=list(map(dataclasses.replace, step.inputs)))


def erase_row(block: Block, rows: Iterable[Var]) -> set[Step]:
    """Gives the row size 1, as one lane sees it. Returns the steps that work along it."""
    found = row_axes(block, rows)
    along = {step for step in block.every_step() if _works_along(step, found)}
    for var, axis in found:
        if var.row is not None:
            raise NotARow("it pairs each element of the row with every other")
        var.row, var.shape = axis, (*var.shape[:axis], 1, *var.shape[axis + 1 :])
    return along


def _works_along(step: Step, row: set[Axis]) -> bool:
    """Whether entries from different places in the row meet in a step.

    They stay apart only along an axis that reaches a result. The updates of a scatter are linked to
    its indices, but any two may land on one entry. A loop's own steps are judged one by one.
    """
    assert step.rule
    apart = by_position(step)
    ports = zip((*step.inputs, *step.outputs), (*apart.inputs, *apart.outputs), strict=True)
    left = {(port, d) for var, port in ports for d in range(var.ndim) if (var, d) in row}
    if not left:
        return False
    indexed = step.rule.indexes(apart)
    for axes in classes(step.rule.links(apart)):
        if axes.isdisjoint(indexed) and (
            step.is_control or any(x in step.outputs for x, _ in axes)
        ):
            left -= axes
    return bool(left)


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
