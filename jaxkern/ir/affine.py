"""A builder that keeps each index as a sum of multiples, with a known range.

Equal positions are then one node, and a clamp or a test that a range decides is never made. That is
all that it takes to give the interior of a stencil a body with no edge in it.
"""

from typing import Any

import numpy as np

from jaxkern.ir.builder import Builder, Range, limits
from jaxkern.ir.graph import Node
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import I32, Form, Op

# A longer sum is arithmetic on data, and no position.
_MOST_TERMS = 8


def _is_index(dtype: np.dtype) -> bool:
    return dtype.kind == "i" and dtype.itemsize >= I32.itemsize


class AffineBuilder(Builder):
    """A sum is opened only if its range shows that it cannot wrap."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._forms: dict[Node, Offset] = {}
        super().__init__(*args, **kwargs)

    def form(self, x: Node) -> Offset:
        return Offset((), int(x.attr)) if x.op is Op.CONST else self._forms.get(x, Offset.of(x))

    def range_of(self, x: Node, depth: int = 0) -> Range:
        return (int(x.attr),) * 2 if x.op is Op.CONST else self.ranges.get(x) or limits(x.dtype)

    def _span(self, form: Offset) -> Range:
        return form.span(self.range_of)

    def _narrowed(self, x: Node, low: int, high: int) -> Node:
        old = self.range_of(x)
        if x.op is not Op.CONST and limits(x.dtype)[0] <= low <= high <= limits(x.dtype)[1]:
            self.ranges[x] = max(low, old[0]), min(high, old[1])
        return x

    def _sum(self, form: Offset, dtype: np.dtype) -> Node | None:
        """Outer loops' terms come first, so that their part is computed outside the inner ones."""
        form, (least, most) = form.collected(), limits(dtype)
        terms = sorted(form.terms, key=lambda term: (term[0].level, self._made.get(term[0], -1)))
        pieces = [Offset((term,)) for term in terms] + [Offset((), form.constant)]
        sums = [sum(pieces[: i + 1], Offset()) for i in range(len(pieces))]
        spans = [*map(self._span, (*pieces, *sums)), *((-abs(n), abs(n)) for _, n in terms)]
        if len(terms) > _MOST_TERMS or any(low < least or high > most for low, high in spans):
            return None
        if spans[2 * len(pieces) - 1][0] == spans[2 * len(pieces) - 1][1]:
            return self.const(spans[2 * len(pieces) - 1][0], dtype)

        def made(form: Offset, op: Op, *args: Node) -> Node:
            self._forms[x := self.node(op, dtype, *args)] = form
            return self._narrowed(x, *self._span(form))

        total = None
        for (x, factor), so_far in zip(terms, sums, strict=False):
            term = x if x.dtype == dtype else made(Offset.of(x), Op.CAST, x)
            if factor != 1:
                term = made(Offset(((x, factor),)), Op.MUL, term, self.const(factor, dtype))
            total = made(so_far, Op.ADD, total, term) if total else term
        assert total
        constant = self.const(form.constant, dtype)
        return made(sums[-1], Op.ADD, total, constant) if form.constant else total

    def __call__(self, op: Op, first: Node, *rest: Any) -> Node:
        if not _is_index(first.dtype) or len(rest) != 1:
            return super().__call__(op, first, *rest)
        other = rest[0] if type(rest[0]) is Node else self.const(rest[0], first.dtype)
        if op.spec.form is Form.COMPARE:
            return self._compared(op, first, other)
        if op in (Op.MAX, Op.MIN):
            return self._extreme(op, first, other)
        if op in (Op.DIV, Op.SHR) and other.op is Op.CONST and other.attr > 0:
            return self._quotient(op, first, other)
        return self._linear(op, first, other) or self._bounded(op, first, other)

    def _linear(self, op: Op, x: Node, y: Node) -> Node | None:
        if op in (Op.ADD, Op.SUB):
            return self._sum(self.form(x) + self.form(y) * (1 if op is Op.ADD else -1), x.dtype)
        if op is Op.MUL and Op.CONST in (x.op, y.op):
            factor, other = (x, y) if x.op is Op.CONST else (y, x)
            return self._sum(self.form(other) * int(factor.attr), x.dtype)
        return None

    def _bounded(self, op: Op, x: Node, y: Node) -> Node:
        result = super().__call__(op, x, y)
        if op is Op.AND and y.op is Op.CONST and y.attr >= 0:
            return self._narrowed(result, 0, int(y.attr))
        return result

    def _difference(self, x: Node, y: Node) -> tuple[Offset, int, int]:
        form = (self.form(x) + self.form(y) * -1).collected()
        (low, high), left, right = self._span(form), self.range_of(x), self.range_of(y)
        return form, max(low, left[0] - right[1]), min(high, left[1] - right[0])

    def _compared(self, op: Op, x: Node, y: Node) -> Node:
        form, low, high = self._difference(x, y)
        assert op.spec.fold
        if len(truths := {op.spec.fold(n, 0) for n in (low, high, min(max(low, 0), high))}) == 1:
            return self.true if truths.pop() else self.false
        # One term is compared with a constant as it is, and in its own type.
        if len(form.terms) == 1 and abs(factor := form.terms[0][1]) == 1:
            term = form.terms[0][0]
            x, y = (term, self.const(-factor * form.constant, term.dtype))[::factor]
        return super().__call__(op, x, y)

    def _extreme(self, op: Op, x: Node, y: Node) -> Node:
        _, low, high = self._difference(x, y)
        if low >= 0 or high <= 0:
            return x if (low >= 0) == (op is Op.MAX) else y
        ends = map(max if op is Op.MAX else min, self.range_of(x), self.range_of(y))
        return self._narrowed(super().__call__(op, x, y), *ends)

    def _quotient(self, op: Op, x: Node, y: Node) -> Node:
        n, (low, high) = int(y.attr) if op is Op.DIV else 1 << int(y.attr), self.range_of(x)
        ends = [-(-k // n) if op is Op.DIV and k < 0 else k // n for k in (low, high)]
        if ends[0] == ends[1] or n == 1:
            return x if n == 1 else self.const(ends[0], x.dtype)
        if low < 0:
            whole = Builder.__call__(self, op, x, y) if op is Op.SHR else None
            return self._narrowed(whole or self.node(op, x.dtype, x, y), *ends)
        form = self.form(x)
        rest = Offset(tuple(term for term in form.terms if term[1] % n), form.constant)
        if len(shared := {k // n for k in self._span(rest)}) == 1:
            terms = tuple((term, k // n) for term, k in form.terms if not k % n)
            if exact := self._sum(Offset(terms, shared.pop()), x.dtype):
                return exact
        if n.bit_count() == 1:
            op, y = Op.SHR, self.const(n.bit_length() - 1, x.dtype)
        whole = self._narrowed(self.node(op, x.dtype, x, y), *ends)
        if remainder := self._sum(form + Offset(((whole, -n),)), x.dtype):
            self._narrowed(remainder, 0, n - 1)
        return whole

    def fit(self, x: Node, last: int) -> Node:
        low, high = self.range_of(x)
        if low >= 0 and high <= last:
            return x
        if high <= 0 or low >= last:
            return self.const(0 if high <= 0 else last, x.dtype)
        overshoot = max(-low, high - last)
        result = self.node(Op.FIT, x.dtype, x, self.const(last, x.dtype), attr=overshoot)
        return self._narrowed(result, max(low, 0), min(high, last))

    def select(self, mask: Node, yes: Node, no: Node) -> Node:
        result = super().select(mask, yes, no)
        if not _is_index(result.dtype):
            return result
        ends = (*self.range_of(yes), *self.range_of(no))
        return self._narrowed(result, min(ends), max(ends))

    def cast(self, x: Node, dtype: np.dtype) -> Node:
        if x.dtype == dtype or not _is_index(dtype) or x.dtype.kind == "f":
            return super().cast(x, dtype)
        exact = self._sum(self.form(x), dtype) if _is_index(x.dtype) else None
        return exact or self._narrowed(super().cast(x, dtype), *self.range_of(x))

    def load(self, buffer: Node, index: Any) -> Node:
        """A small array that was put in scratch to be indexed is taken out again."""
        while buffer.op is Op.STORE and buffer.args[1] is self.true:
            places = buffer.args[3:]
            if not all(x.op is Op.CONST for x in (*index, *places)):
                break
            if tuple(index) == places:
                return buffer.args[2]
            buffer = buffer.args[0]
        result = super().load(buffer, index)
        if buffer.op is Op.TABLE and _is_index(buffer.dtype):
            # A lane that reads from beyond its ends gets 0, and may go on to index or divide by it.
            low, high = buffer.attr.range
            self._narrowed(result, min(low, 0), max(high, 0))
        return result
