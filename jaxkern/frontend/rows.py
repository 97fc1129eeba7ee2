"""The row inside a lane, which holds one of its elements and can reduce over all of them."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxkern.errors import NotARow
from jaxkern.frontend import elements, indices
from jaxkern.frontend.arrays import Array, Lazy
from jaxkern.frontend.elements import Element, partwise
from jaxkern.frontend.indices import Index, Position
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, ordered
from jaxkern.ir.ops import BOOL, I32, I64, REDUCERS, Op

# Each element that is picked from the row costs a reduction.
MAX_PICKS = 8


class InsideLoop(NotARow):
    def __init__(self) -> None:
        super().__init__("it reduces over the row inside a loop")


def moves_row() -> NotARow:
    return NotARow("it moves elements along the row")


def position(scope: Scope, dtype: np.dtype = I32) -> Node:
    """That of the lane's element in the row."""
    is_wide = dtype.itemsize == 8 or (scope.row_length or 0) > np.iinfo(I32).max
    return scope.b.cast(scope.b.node(Op.INDEX, I64 if is_wide else I32), dtype)


def reduce(b: Builder, op: Op, x: Node) -> Node:
    op = elements.on_bool(op) if x.dtype == BOOL else op
    if op not in REDUCERS or (op in (Op.AND, Op.OR) and x.dtype != BOOL):
        raise NotARow(f"it reduces a row of {x.dtype} with {op!r}")
    if x.level:
        raise InsideLoop
    if x.op is Op.CONST and op is Op.ADD:
        return b(Op.MUL, b.node(Op.LENGTH, x.dtype), x)
    if x.op is Op.INDEX and op is Op.MAX:
        return b(Op.SUB, b.node(Op.LENGTH, x.dtype), 1)
    return b.node(Op.REDUCE, x.dtype, x, attr=op)


def pick(scope: Scope, element: Element, place: Position) -> Element:
    """What an element is at one place in the row."""
    b = scope.b
    here = b(Op.EQ, position(scope), indices.node(b, place))

    def exactly(x: Node) -> Node:
        if x.dtype == BOOL:
            return reduce(b, Op.OR, b(Op.AND, here, x))
        # As integers, because a sum of floats would lose the sign of zero.
        word = b.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
        return b.bitcast(reduce(b, Op.ADD, b.select(here, word, b.const(0, word.dtype))), x.dtype)

    return partwise(exactly, element)


def erased(scope: Scope, var: Var, x: Array) -> Array:
    """The lane's share of an array that has the whole row."""
    axis = var.row
    if axis is None:
        return x
    return scope.array(var, lambda index: x.at(indices.replaced(index, axis, position(scope))), [x])


def pull(
    scope: Scope,
    step: Step,
    args: Sequence[Array],
    expand: Callable[[Scope, Step, Sequence[Array]], list[Array]],
    varies: Callable[[Node], bool],
) -> list[Array]:
    """Expands a step that works along the row, such as `x[i]` or `x.at[i].set(0)`.

    The rule sees arrays with the whole row. It may read the lane's own element, or pick a few.
    """
    if (scope.row_length or 0) > np.iinfo(I32).max:
        raise moves_row()
    picked = set[Element]()

    def whole(var: Var) -> Var:
        if var.row is None:
            return var
        shape = (*var.shape[: var.row], scope.row_length or 0, *var.shape[var.row + 1 :])
        return dataclasses.replace(var, shape=shape, row=None)

    def readable(var: Var, x: Array) -> Array:
        def entry(index: Index, axis: int = var.row or 0) -> Element:
            element, place = x.at(indices.replaced(index, axis, 0)), index[axis]
            if place is position(scope):
                return element
            if isinstance(place, Node):
                needed = ordered([place], lambda node: node.op is Op.REDUCE)
                if any(map(varies, needed)):
                    raise moves_row()
            picked.add(element := pick(scope, element, place))
            if len(picked) > MAX_PICKS:
                raise moves_row()
            return element

        return x if var.row is None else Lazy(whole(var).shape, x.dtype, entry, [x])

    inputs, outputs = list(map(whole, step.inputs)), list(map(whole, step.outputs))
    results = expand(
        scope.replace(pulls=True),
        dataclasses.replace(step, inputs=inputs, outputs=outputs),
        list(map(readable, step.inputs, args)),
    )
    return [scope.settled(erased(scope, *pair)) for pair in zip(step.outputs, results, strict=True)]
