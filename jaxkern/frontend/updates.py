"""Writes to an array, as data, which can be moved, masked and joined before they are made."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxkern.frontend.arrays import Array, Filled, Indexed
from jaxkern.frontend.elements import Element, from_parts, parts
from jaxkern.ir import indices
from jaxkern.ir.builder import Builder
from jaxkern.ir.formulas import Formula
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index

if TYPE_CHECKING:
    from jaxkern.frontend.scope import Scope

# Where, whether, and what.
Write = tuple[Index, Node, Element]


@dataclasses.dataclass(frozen=True)
class Writes:
    """A write for each index of a formula's shape, to an array that has `rank` axes."""

    formula: Formula
    rank: int
    cost: int

    @classmethod
    def of(cls, b: Builder, shape: Shape, write: Callable[[Index], Write], cost: int) -> Writes:
        rank = 0

        def results(index: Index) -> list[Node]:
            nonlocal rank
            position, wanted, element = write(index)
            rank = len(position)
            return [*indices.nodes(b, position), wanted, *parts(element)]

        formula = Formula.of(b, shape, results)
        return cls(formula, rank, cost)

    @property
    def shape(self) -> Shape:
        return self.formula.shape

    def at(self, b: Builder, index: Index) -> Write:
        nodes, rank = self.formula.at(b, index), self.rank
        return tuple(map(indices.known, nodes[:rank])), nodes[rank], from_parts(nodes[rank + 1 :])

    def changed(self, b: Builder, change: Callable[[Index, Node, Element], Write]) -> Writes:
        return Writes.of(b, self.shape, lambda index: change(*self.at(b, index)), self.cost)


class Update(Indexed):
    """Zeros, with some terms added: what the derivative of reading part of a long array is.

    Adding it to an array, or to a sum over items, then costs only its terms.
    """

    def __init__(
        self, scope: Scope, like: Any, terms: Sequence[Writes], whole: Array | None = None
    ) -> None:
        """`whole` is the same array, if there is a better way to it than adding to zeros."""
        super().__init__(scope.b, like.shape, like.dtype)
        self.terms, self._scope, self._whole = tuple(terms), scope, whole

    @functools.cached_property
    def whole(self) -> Array:
        return self._whole or self._scope.plus_terms(self._scope.filled(self, 0), self.terms)

    def _entry(self, index: Index) -> Element:
        return self.whole.at(index)


def terms_of(x: Array) -> tuple[Writes, ...] | None:
    """The terms of an array that is zero elsewhere, or None for any other."""
    if isinstance(x, Filled) and x.is_zero:
        return ()
    return x.terms if isinstance(x, Update) else None
