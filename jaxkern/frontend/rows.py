"""The row inside a lane, which holds one of its elements and can reduce over all of them."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxkern.errors import NotARow
from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array, Indexed
from jaxkern.frontend.elements import Element, partwise
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.ir import indices
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, ordered
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import BOOL, I32, I64, REDUCERS, Op

# Each element that is picked from the row costs a reduction.
MAX_PICKS = 8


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
    return b.over_row(op, x)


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
    return scope.array(var, lambda index: x.at(indices.replaced(index, axis, position(scope))))


class _WholeRow(Indexed):
    """An array with all of the row. A lane may read its own element of it, or pick a few."""

    def __init__(
        self, scope: Scope, var: Var, x: Array, varies: Callable[[Node], bool], picked: set[Element]
    ) -> None:
        super().__init__(scope.b, _whole(scope, var).shape, x.dtype)
        self._scope, self._axis, self._own = scope, var.row or 0, x
        self._varies, self._picked = varies, picked
        self.cost = x.cost

    def _entry(self, index: Index) -> Element:
        element, place = self._own.at(indices.replaced(index, self._axis, 0)), index[self._axis]
        if place is position(self._scope):
            return element
        if isinstance(place, Node):
            needed = ordered([place], lambda node: node.op is Op.REDUCE)
            if any(map(self._varies, needed)):
                raise moves_row()
        self._picked.add(element := pick(self._scope, element, place))
        if len(self._picked) > MAX_PICKS:
            raise moves_row()
        return element


def _whole(scope: Scope, var: Var) -> Var:
    if var.row is None:
        return var
    shape = (*var.shape[: var.row], scope.row_length or 0, *var.shape[var.row + 1 :])
    return dataclasses.replace(var, shape=shape, row=None)


def pull(
    scope: Scope,
    step: Step,
    args: Sequence[Array],
    expand: Callable[[Scope, Step, Sequence[Array]], list[Array]],
    varies: Callable[[Node], bool],
) -> list[Array]:
    """Expands a step that works along the row, such as `x[i]` or `x.at[i].set(0)`."""
    if (scope.row_length or 0) > np.iinfo(I32).max:
        raise moves_row()
    picked = set[Element]()
    inputs, outputs = ([_whole(scope, x) for x in each] for each in (step.inputs, step.outputs))
    results = expand(
        scope.replace(pulls=True),
        dataclasses.replace(step, inputs=inputs, outputs=outputs),
        [
            x if var.row is None else _WholeRow(scope, var, x, varies, picked)
            for var, x in zip(step.inputs, args, strict=True)
        ],
    )
    return [scope.settled(erased(scope, *pair)) for pair in zip(step.outputs, results, strict=True)]
