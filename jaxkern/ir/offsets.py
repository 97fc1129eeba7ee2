"""An entry's place in memory, as a sum that shows which entries are neighbours."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern.ir.ops import Op


@dataclasses.dataclass(frozen=True)
class Offset:
    """A constant, plus some multiples of integers. The sum is taken in 64 bits.

    The integers are a graph's nodes or the loop IR's values.
    """

    terms: tuple[tuple[Any, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, x: Any) -> Offset:
        return cls(((x, 1),))

    def __add__(self, other: Offset | int) -> Offset:
        other = Offset((), other) if isinstance(other, int) else other
        return Offset(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Offset:
        return Offset(tuple((x, n * factor) for x, n in self.terms), self.constant * factor)

    def collected(self) -> Offset:
        """With each integer once at most."""
        terms: dict[Any, int] = collections.defaultdict(int)
        for x, n in self.terms:
            terms[x] += n
        return Offset(tuple(term for term in terms.items() if term[1]), self.constant)

    def span(self, range_of: Callable[[Any], tuple[int, int]]) -> tuple[int, int]:
        """Its least and greatest value, given those of its integers."""
        low = high = self.constant
        for x, n in self.terms:
            least, most = range_of(x)[:: 1 if n > 0 else -1]
            low, high = low + n * least, high + n * most
        return low, high

    @property
    def divisor(self) -> int:
        """A number that divides it, whatever its integers are. It is 0 for an offset of 0."""
        return math.gcd(self.constant, *(n for _, n in self.terms))


def offset_of(index: Sequence[Any], strides: Sequence[int], opens_sums: bool = True) -> Offset:
    """An index is in range. The sums that made it, of clamped values and counters, never wrap."""
    terms: dict[Any, int] = collections.defaultdict(int)
    constant, pending = 0, list(zip(index, strides, strict=True))[:: 1 if opens_sums else -1]
    while pending:
        x, factor = pending.pop()
        if x.op is Op.CONST:
            constant += factor * int(x.attr)
        elif opens_sums and x.op in (Op.ADD, Op.SUB):
            pending += [(x.args[0], factor), (x.args[1], factor if x.op is Op.ADD else -factor)]
        elif opens_sums and x.op is Op.MUL and x.args[1].op is Op.CONST:
            pending.append((x.args[0], factor * int(x.args[1].attr)))
        else:
            terms[x] += factor
    return Offset(tuple(term for term in terms.items() if term[1]), constant)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
