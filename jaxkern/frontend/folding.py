"""Folds terms over some axes: unrolled while that is small, and otherwise in loops.

The order of the terms depends on the folded shape alone. So two kernels that compute one sum get
the same bits, however each of them unrolls it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import Element, Pair, from_parts, lane_dtype, parts, partwise
from jaxkern.frontend.scope import MAX_ENTRIES, Body, Scope, too_long
from jaxkern.frontend.steps import Var
from jaxkern.frontend.unrolling import OPERATIONS_PER_ENTRY
from jaxkern.ir import indices
from jaxkern.ir.attributes import Traits
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import BOOL, I32, Op

# A running sum's error grows with its length. So a long one is added up in blocks.
SUM_BLOCK = 64
# A sum of so many terms is unrolled, and its one chain of additions would keep the core waiting.
_IN_QUARTERS = range(16, 33)
# A sum of fewer terms may be computed in two kernels, so it can be told to keep its order.
LONG_SUM = 64
# So may a product of matrices with up to this many, which a tile adds up in their order anyway.
MOST_REPEATED_TERMS = 2 * SUM_BLOCK
# Where a result has this many entries, vectors run along it, and so many terms are unrolled.
_LONG_RESULT, _FEW_TERMS = 128, 32
# Unless it is a product of so many terms, whose smaller operand has so many entries.
_TILED_TERMS, _TILED_ENTRIES = 8, 96
# A product with a side of up to this many entries is little more than arithmetic on the others.
NARROW = 16

Step = Callable[[Element | None, Index, Index], Element]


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
      op: what joins a term to the total, if that is one operation. The terms may then be grouped.
      sides: for a product of matrices, its rows and its columns.
      in_order: its terms are not to be grouped, as another kernel must get the same bits.
    """

    shape: Shape
    start: Element
    step: Step
    cost: int
    op: Op | None = None
    sides: tuple[int, int] = (1, 1)
    in_order: bool = False

    @property
    def is_sum(self) -> bool:
        return self.op is Op.ADD and parts(self.start)[0].dtype.kind == "f"

    @property
    def is_wide(self) -> bool:
        """Whether it is a product that is best made all at once, in tiles, however large it is."""
        return min(*self.sides, math.prod(self.shape)) > NARROW

    def array(
        self,
        scope: Scope,
        like: Var,
        operands: Sequence[Array],
        finish: Callable[[Element], Element] = lambda total: total,
    ) -> Array:
        count = math.prod(self.shape)
        if count > MAX_ENTRIES:
            raise too_long(count)
        is_vast = scope.is_vast(
            like.size * like.items, max((x.footprint for x in operands), default=0)
        )
        is_nest = self._is_nest(scope, like, is_vast)
        totals = self._nest if is_nest else self._totals
        if scope.unrolls(like.shape):
            found = totals(scope if is_nest else scope.in_lane(), list(np.ndindex(like.shape)))
            return scope.unrolled(like, list(map(finish, found)))

        def entry(index: Index) -> Element:
            if not is_nest:
                return finish(self._totals(scope.in_lane(), [index])[0])
            return finish(self._nest(scope.replace(active=scope.b.true), [index], is_vast)[0])

        x = scope.formula(like, entry, count * self.cost)
        # Two readers of a formula might group its terms in two ways.
        x.is_blocked = is_nest and self.is_wide
        is_vast &= not x.is_blocked
        return scope.stored(x) if is_nest and not (is_vast or like.is_term) else x

    def _is_nest(self, scope: Scope, like: Var, is_vast: bool) -> bool:
        count, is_complex = math.prod(self.shape), isinstance(self.start, Pair)
        if not scope.alone or not self.op or (self.op is Op.MUL and is_complex):
            return False
        if self.is_wide:
            return True
        has_tiles = count >= _TILED_TERMS and count * min(self.sides) >= _TILED_ENTRIES
        is_short = count <= _FEW_TERMS and like.size * like.items >= _LONG_RESULT
        is_short &= not has_tiles or is_vast
        is_repeated = scope.repeats and self.op in (Op.ADD, Op.MUL) and count < LONG_SUM
        return not (scope.unrolls(self.shape) or is_short or is_repeated)

    def _nest(
        self, scope: Scope, results: Sequence[Index], in_order: bool = False
    ) -> list[Element]:
        assert self.op
        start, body = self._carried(results)
        folds = tuple(elements.on_bool(self.op) if x.dtype == BOOL else self.op for x in start)
        traits = Traits(folds, in_order=in_order or self.in_order)
        return self._split(scope.for_all(self.shape, start, body, self.cost, traits))

    def _split(self, nodes: Sequence[Node]) -> list[Element]:
        width = len(parts(self.start))
        return [from_parts(nodes[i : i + width]) for i in range(0, len(nodes), width)]

    def _carried(self, results: Sequence[Index]) -> tuple[list[Node], Body]:
        def body(index: Index, nodes: list[Node]) -> list[Node]:
            pairs = zip(self._split(nodes), results, strict=True)
            return [x for total, result in pairs for x in parts(self.step(total, result, index))]

        return list(parts(self.start)) * len(results), body

    def tiled(
        self, scope: Scope, like: Any, tile: Shape, finish: Callable[[Element], Element]
    ) -> Array:
        """The result in scratch. The entries of a tile share one loop, and stay in registers."""
        b = scope.b

        def from_axis(spans: tuple[list[Position], ...], buffers: list[Node]) -> list[Node]:
            if len(spans) == len(tile):
                places = list(itertools.product(*spans))
                totals = self._totals(scope.replace(small=1), places)
                for index, total in zip(places, totals, strict=True):
                    buffers = scope.put(Op.STORE, buffers, index, b.true, finish(total))
                return buffers
            size, width = like.shape[len(spans)], tile[len(spans)]
            turns = -(-size // width)
            width = -(-size // turns)

            def turn(i: Position, buffers: list[Node]) -> list[Node]:
                # The last tile overlaps the one before it, and so needs no code of its own.
                first = indices.clamped(b, indices.times(b, i, width), size - width)
                return from_axis(
                    (*spans, [indices.plus(b, first, k) for k in range(width)]), buffers
                )

            return scope.counted(turns, 1, buffers, turn)

        return Stored(b, like.dtype, from_axis((), scope.buffers(Op.EMPTY, like)))

    def _totals(self, scope: Scope, results: Sequence[Index]) -> list[Element]:
        """Several totals share their loop, and so the terms that they have in common."""
        count, cost = math.prod(self.shape), self.cost * len(results)
        if self.is_sum and not self.in_order and len(self.shape) == 1 and count in _IN_QUARTERS:
            return self._in_quarters(scope, results)
        if count <= 2 or (
            scope.unrolls(self.shape) and count * cost <= OPERATIONS_PER_ENTRY * scope.small
        ):
            return [self._unrolled(index) for index in results]
        start, body = self._carried(results)
        if self.is_sum and count > 2 * SUM_BLOCK:
            return self._split(_in_blocks(scope, self.shape, start, body, cost))
        return self._split(scope.for_each(self.shape, start, body, cost))

    def _in_quarters(self, scope: Scope, results: Sequence[Index]) -> list[Element]:
        b, (count,) = scope.b, self.shape

        def quarter(first: int, end: int) -> list[Element]:
            def step(total: Element | None, result: Index, index: Index) -> Element:
                return self.step(total, result, (indices.plus(b, index[0], first),))

            part = dataclasses.replace(self, shape=(end - first,), step=step)
            return part._totals(scope, results)

        ends = itertools.pairwise(count * k // 4 for k in range(5))
        sums = zip(*itertools.starmap(quarter, ends), strict=True)
        return [functools.reduce(functools.partial(combine, b, Op.ADD), each) for each in sums]

    def _unrolled(self, result: Index) -> Element:
        total = None
        for index in np.ndindex(self.shape):
            total = self.step(total, result, index)
        return total or self.start


def any_of(scope: Scope, flags: Array) -> Node:
    b = scope.b

    def join(total: Element | None, _: Index, index: Index) -> Node:
        return b(Op.OR, *parts(flags.at(index)), total or b.false)

    fold = Fold(flags.shape, b.false, join, flags.cost + 1, Op.OR)
    return fold.array(scope, Var((), BOOL), [flags]).item()


def sum_of(scope: Scope, shape: Shape, dtype: np.dtype, step: Step, cost: int) -> Fold:
    return Fold(shape, elements.constant(scope.b, 0, dtype), step, cost, Op.ADD)


def sum_of_products(
    scope: Scope,
    like: Var,
    x: Array,
    y: Array,
    shape: Shape,
    factors: Callable[[Index, Index], tuple[Element, Element]],
    finish: Callable[[Element], Element] = lambda total: total,
    tile: Shape = (),
    sides: tuple[int, int] = (1, 1),
) -> Array:
    """`factors` takes the result's index and one of `shape`, and gives an entry of `x` and `y`."""
    b = scope.b
    # A narrower result is rounded at the end.
    dtype = max(
        like.dtype, x.dtype, key=lambda d: (d.kind == like.dtype.kind, lane_dtype(d).itemsize)
    )

    def add(total: Element | None, index: Index, summed: Index) -> Element:
        p, q = (elements.convert(b, factor, dtype) for factor in factors(index, summed))
        # So that a sum over items can tell it from a product that must be rounded by itself.
        total = total or (elements.constant(b, 0, dtype) if like.is_term else None)
        if total and parts(p)[0].dtype.kind == "f":
            return multiply_add(b, p, q, total)
        product = combine(b, Op.MUL, p, q)
        return combine(b, Op.ADD, total, product) if total else product

    def finished(total: Element) -> Element:
        return elements.convert(b, finish(total), like.dtype)

    fold = dataclasses.replace(sum_of(scope, shape, dtype, add, x.cost + y.cost + 1), sides=sides)
    if fold.is_wide and scope.repeats and math.prod(shape) <= MOST_REPEATED_TERMS:
        fold = dataclasses.replace(fold, in_order=True)
    return (
        fold.tiled(scope, like, tile, finished)
        if tile
        else fold.array(scope, like, [x, y], finished)
    )


def multiply_add(b: Builder, p: Element, q: Element, total: Element) -> Element:
    if not (isinstance(p, Pair) and isinstance(q, Pair) and isinstance(total, Pair)):
        return b(Op.FMA, *parts(p), q, total)
    real = b(Op.FMA, b(Op.NEG, p.imag), q.imag, b(Op.FMA, p.real, q.real, total.real))
    return Pair(real, b(Op.FMA, p.imag, q.real, b(Op.FMA, p.real, q.imag, total.imag)))


def _in_blocks(scope: Scope, shape: Shape, zeros: list[Node], add: Body, cost: int) -> list[Node]:
    """Sums each block plainly, and keeps what rounding loses when it joins the total.

    A block has the last axes whole, as far as they fit, and a piece of the axis before them.
    """
    b = scope.b
    axis = max(d for d in range(len(shape)) if math.prod(shape[d:]) > SUM_BLOCK)
    length, inner = shape[axis], shape[axis + 1 :]
    size = SUM_BLOCK // math.prod(inner)

    def block(outer: Index, i: Node, carries: list[Node]) -> list[Node]:
        first, count = b(Op.MUL, i, size), b.const(size, I32)
        if length % size:
            count = b(Op.MIN, b(Op.SUB, b.const(length, I32), first), count)

        def terms(j: Node, totals: list[Node]) -> list[Node]:
            place = (*outer, b(Op.ADD, first, j))
            return scope.for_each(inner, totals, lambda k, totals: add(place + k, totals), cost)

        pieces = b.for_loop(count, zeros, terms)
        totals, errors = [], []
        for piece, old, error in zip(pieces, carries, carries[len(zeros) :], strict=False):
            totals.append(new := b(Op.ADD, old, piece))
            taken = b(Op.SUB, new, old)
            lost = b(Op.ADD, b(Op.SUB, old, b(Op.SUB, new, taken)), b(Op.SUB, piece, taken))
            errors.append(b(Op.ADD, error, lost))
        return totals + errors

    def line(outer: Index, carries: list[Node]) -> list[Node]:
        return b.for_loop(
            b.const(-(-length // size), I32), carries, functools.partial(block, outer)
        )

    final = scope.for_each(shape[:axis], zeros * 2, line, cost * math.prod(shape[axis:]))
    # Beside an infinite total, the error is NaN.
    return [
        b.select(b(Op.EQ, error, error), b(Op.ADD, total, error), total)
        for total, error in zip(final, final[len(zeros) :], strict=False)
    ]
