"""Finds the row: every axis that is combined with that of a row operand or result.

Sizes play no part. The coefficients of a polynomial are not the row just because there are as many
of them, and `jnp.arange(n)` is the row only if it meets one.
"""

from collections.abc import Iterable, Iterator, Sequence

from jaxkern.errors import NotARow
from jaxkern.frontend.steps import Block, Step, Var

Axis = tuple[Var, int]


def row_axes(block: Block, rows: Iterable[Var]) -> set[Axis]:
    """The axes that are the same as the one axis of these variables."""
    return linked(block, [(x, 0) for x in rows])


def linked(block: Block, start: Iterable[Axis]) -> set[Axis]:
    neighbours: dict[Axis, list[Sequence[Axis]]] = {}
    for step in block.every_step():
        for link in step.rule.links(step) if step.rule else ():
            for axis in link:
                neighbours.setdefault(axis, []).append(link)
    found, stack = set[Axis](), list(start)
    while stack:
        if (axis := stack.pop()) not in found:
            found.add(axis)
            stack.extend(other for link in neighbours.get(axis, ()) for other in link)
    return found


def erase_row(block: Block, rows: Iterable[Var]) -> set[Step]:
    """Gives the row size 1, as one lane sees it. Returns the steps that work along it."""
    found = row_axes(block, rows)
    along = set()
    for step in block.every_step():
        assert step.rule
        linked = {axis for link in step.rule.links(step) for axis in link}
        own = {(x, d) for x in (*step.inputs, *step.outputs) for d in range(x.ndim)}
        if (own & found) - (linked - set(step.rule.indexes(step))):
            along.add(step)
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
