"""Folds terms over some axes: unrolled while that is small, and otherwise in loops."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxkern.frontend import elements, indices
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.elements import Element, Pair, from_parts, parts, partwise
from jaxkern.frontend.indices import Index, Position
from jaxkern.frontend.scope import MAX_ENTRIES, Scope, too_long
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.ops import I32, Op

# One fold may be unrolled into this many operations for each entry that an array may.
_OPERATIONS_PER_ENTRY = 16
# A running sum's error grows with its length. So a long one adds up blocks, and blocks of those.
SUM_BLOCK = 64


def combine(b: Builder, op: Op, x: Element, y: Element) -> Element:
    if op is Op.MUL and isinstance(x, Pair) and isinstance(y, Pair):
        real = b(Op.SUB, b(Op.MUL, x.real, y.real), b(Op.MUL, x.imag, y.imag))
        return Pair(real, b(Op.ADD, b(Op.MUL, x.real, y.imag), b(Op.MUL, x.imag, y.real)))
    return partwise(lambda p, q: elements.binary(b, op, p, q), x, y)


@dataclasses.dataclass(frozen=True)
class Fold:
    """For each entry of a result, a total over every index of `shape`.

    Attributes:
      step: from (total, the result's index, the folded index) to the next total. The total is None
        where the term is the first.
      cost: that of one step.
      is_sum: its steps add floats, so they may be grouped.
    """

    shape: Shape
    start: Element
    step: Callable[[Element | None, Index, Index], Element]
    cost: int
    is_sum: bool

    def array(
        self,
        scope: Scope,
        like: Any,
        operands: Sequence[Array],
        finish: Callable[[Element], Element] = lambda total: total,
    ) -> Array:
        count = math.prod(self.shape)
        if count > MAX_ENTRIES:
            raise too_long(count)
        if scope.unrolls(like.shape):
            totals = self._totals(scope, list(np.ndindex(like.shape)))
            return scope.unrolled(like, list(map(finish, totals)))
        return scope.array(
            like, lambda index: finish(self._totals(scope, [index])[0]), operands, count * self.cost
        )

    def _totals(self, scope: Scope, results: Sequence[Index]) -> list[Element]:
        """Several totals share their loop, and so the terms that they have in common."""
        count, cost = math.prod(self.shape), self.cost * len(results)
        if count <= 2 or (
            scope.unrolls(self.shape) and count * cost <= _OPERATIONS_PER_ENTRY * scope.small
        ):
            return [self._unrolled(index) for index in results]
        width = len(parts(self.start))
        start = list(parts(self.start)) * len(results)

        def split(nodes: Sequence[Node]) -> list[Element]:
            return [from_parts(nodes[i : i + width]) for i in range(0, len(nodes), width)]

        def body(index: Index, nodes: list[Node]) -> list[Node]:
            pairs = zip(split(nodes), results, strict=True)
            return [x for total, result in pairs for x in parts(self.step(total, result, index))]

        axis = int(np.argmax(self.shape))
        if not self.is_sum or self.shape[axis] <= 2 * SUM_BLOCK:
            return split(scope.for_each(self.shape, start, body, cost))

        def across(i: Position, nodes: list[Node]) -> list[Node]:
            others = (*self.shape[:axis], *self.shape[axis + 1 :])
            return scope.for_each(
                others, nodes, lambda j, x: body(indices.inserted(j, axis, i), x), cost
            )

        return split(_in_blocks(scope.b, self.shape[axis], start, across))

    def _unrolled(self, result: Index) -> Element:
        total = None
        for index in np.ndindex(self.shape):
            total = self.step(total, result, index)
        return total or self.start


def _in_blocks(
    b: Builder, length: int, zeros: list[Node], add: Callable[[Position, list[Node]], list[Node]]
) -> list[Node]:
    def block(first: Position, stride: int) -> list[Node]:
        """The sums of up to `SUM_BLOCK` pieces of `stride` terms each."""

        def step(i: Node, totals: list[Node]) -> list[Node]:
            place = indices.plus(b, first, indices.times(b, i, stride))
            if stride == 1:
                return add(place, totals)
            pieces = block(place, stride // SUM_BLOCK)
            return [b(Op.ADD, *pair) for pair in zip(totals, pieces, strict=True)]

        count = b.const(SUM_BLOCK, I32)
        if length % (stride * SUM_BLOCK):
            left, _ = indices.divide(b, indices.minus(b, length + stride - 1, first), stride)
            count = b(Op.MIN, indices.node(b, left), count)
        return b.for_loop(count, zeros, step)

    stride = 1
    while stride * SUM_BLOCK < length:
        stride *= SUM_BLOCK
    return block(0, stride)
