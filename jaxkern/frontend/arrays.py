"""How an array of an item is held while a program is expanded into a graph.

Every kind answers one question, `at(index)`, and rules are written in terms of that alone. So the
kind is only a strategy: a small array is unrolled into nodes, and a long one is a formula of its
index, which fuses into the loop that reads it, or lies in a buffer.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxkern.frontend import elements, indices
from jaxkern.frontend.elements import Element, from_parts, parts, partwise
from jaxkern.frontend.indices import Index
from jaxkern.ir.attributes import Table
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.ops import Op

# Up to this many entries, compares and selects beat loading each lane from memory.
SELECTED_ENTRIES = 8


class Array(abc.ABC):
    """An array.

    Attributes:
      cost: rough operations for each entry that is read.
      depth: how many formulas a read goes through.
      ways: how many pieces a read may have to choose among, with those of each piece.
      reads: the buffers in scratch that it then loads from.
      footprint: the size of the largest array in memory that it loads from.
      is_blocked: it is made from a product of its own size, and so may never leave the cache.
    """

    cost = 0
    depth = 0
    ways = 1
    footprint = 0
    is_blocked = False
    reads: frozenset[Node] = frozenset()

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def at(self, index: Index) -> Element:
        """The entry at an index that is in range."""

    def item(self) -> Node:
        """The one entry of a real array."""
        (node,) = parts(self.at((0,) * len(self.shape)))
        return node

    def entries(self) -> list[Element]:
        return [self.at(index) for index in np.ndindex(self.shape)]


class Filled(Array):
    """Every entry is the same."""

    def __init__(self, shape: Shape, dtype: np.dtype, element: Element) -> None:
        super().__init__(shape, dtype)
        self.element = element

    def at(self, index: Index) -> Element:
        return self.element

    @property
    def is_zero(self) -> bool:
        return all(x.op is Op.CONST and not any(x.attr.tobytes()) for x in parts(self.element))


class Lazy(Array):
    """A formula of the index."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        formula: Callable[[Index], Element],
        operands: Sequence[Array] = (),
        cost: int = 0,
    ) -> None:
        super().__init__(shape, dtype)
        # Besides the time, this keeps a loop inside the formula from being made twice.
        self._formula = functools.cache(formula)
        self.cost = cost + sum(x.cost for x in set(operands))
        self.depth = 1 + max((x.depth for x in operands), default=0)
        self.ways = max((x.ways for x in operands), default=1)
        self.reads = self.reads.union(*(x.reads for x in operands))
        self.footprint = max((x.footprint for x in operands), default=0)
        self.is_blocked = any(x.is_blocked and x.size == self.size for x in operands)

    def at(self, index: Index) -> Element:
        return self._formula(index)


class Window(Lazy):
    """Neighbouring entries of another array, from `start` on."""

    def __init__(self, b: Builder, shape: Shape, whole: Array, start: Shape) -> None:
        def entry(index: Index) -> Element:
            return whole.at(tuple(map(functools.partial(indices.plus, b), index, start)))

        super().__init__(shape, whole.dtype, entry, [whole])
        self.whole, self.start = whole, start


def one_of(like: Any, formula: Callable[[Index], Element], pieces: Sequence[Array]) -> Lazy:
    """A formula that reads one piece or another. In a nest, most positions know which."""
    x = Lazy(like.shape, like.dtype, formula, pieces)
    x.cost = max(piece.cost for piece in pieces)
    x.ways = sum(piece.ways for piece in pieces)
    return x


class Stored(Array):
    """A buffer for each part of its entries."""

    def __init__(self, b: Builder, dtype: np.dtype, buffers: Sequence[Node]) -> None:
        super().__init__(buffers[0].shape, dtype)
        self._b = b
        self.buffers = tuple(buffers)
        self.footprint = self.size
        self.reads = frozenset(self.buffers if self.is_scratch else ())

    def at(self, index: Index) -> Element:
        index_nodes = indices.nodes(self._b, index)
        return from_parts(self._b.load(x, index_nodes) for x in self.buffers)

    @property
    def is_scratch(self) -> bool:
        return self.buffers[0].is_scratch


class Unrolled(Array):
    """An element for each entry."""

    def __init__(
        self, b: Builder, shape: Shape, dtype: np.dtype, entries: Sequence[Element]
    ) -> None:
        super().__init__(shape, dtype)
        self._b = b
        self._entries: Any = np.empty(len(entries), object)
        self._entries[:] = entries
        self._entries = self._entries.reshape(shape)

    def at(self, index: Index) -> Element:
        traced = [i for i in index if type(i) is Node]
        if not traced:
            return self._entries[index]
        cuts = tuple(slice(None) if type(i) is Node else i for i in index)
        if self._entries[cuts].size > SELECTED_ENTRIES:
            return self._spilled.at(index)
        return self._selected(self._entries[cuts], traced)

    def entries(self) -> list[Element]:
        return list(self._entries.flat)

    def _selected(self, entries: np.ndarray, index: Sequence[Node]) -> Element:
        cases = [self._selected(x, index[1:]) for x in entries] if index[1:] else entries
        return elements.select_n(self._b, index[0], *cases)

    @functools.cached_property
    def _spilled(self) -> Stored:
        b = self._b

        def spill(*nodes: Node) -> Node:
            if all(x.op is Op.CONST for x in nodes):
                return table(b, np.array([x.attr for x in nodes]).reshape(self.shape))
            buffer = b.node(Op.EMPTY, nodes[0].dtype, shape=self.shape)
            for index, node in zip(np.ndindex(self.shape), nodes, strict=True):
                buffer = b.write(Op.STORE, buffer, b.true, node, indices.nodes(b, index))
            return buffer

        return Stored(b, self.dtype, parts(partwise(spill, *self._entries.flat)))


def table(b: Builder, values: np.ndarray) -> Node:
    return b.node(Op.TABLE, values.dtype, attr=Table(values), shape=values.shape)


@dataclasses.dataclass(frozen=True)
class Writes:
    """Some values to put into an array. For each index of `shape`: where, whether, and what."""

    shape: Shape
    write: Callable[[Index], tuple[Index, Node, Element]]
    cost: int = 0


class Sparse(Array):
    """Zeros, plus some terms: what the derivative of reading part of a long array is.

    Adding it to an array, or to a sum over items, then costs only its terms.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype, terms: Sequence[Writes], dense: Callable[[], Array]
    ) -> None:
        super().__init__(shape, dtype)
        self.terms = tuple(terms)
        self.dense = functools.cache(dense)

    def at(self, index: Index) -> Element:
        return self.dense().at(index)


def terms_of(x: Array) -> tuple[Writes, ...] | None:
    """The terms of an array that is zero elsewhere, or None for any other."""
    if isinstance(x, Filled) and x.is_zero:
        return ()
    return x.terms if isinstance(x, Sparse) else None
