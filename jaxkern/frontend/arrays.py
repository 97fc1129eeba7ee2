"""The arrays of an item, as data: one value, a node for each entry, buffers, or a formula.

Every kind answers one question, `at(index)`, and rules are written in terms of that alone. So the
kind is only a strategy: a small array is unrolled into nodes, and a long one is a formula of its
index, which fuses into the loop that reads it, or lies in a buffer. `updates.py` has one more kind.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxkern.frontend import elements
from jaxkern.frontend.elements import Element, from_parts, lane_dtype, part_count, parts, partwise
from jaxkern.ir import indices
from jaxkern.ir.attributes import Entry, Table
from jaxkern.ir.builder import Builder
from jaxkern.ir.formulas import Formula
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index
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
      items: as in `Var`.
      footprint: the `volume` of the largest array in memory that it loads from.
      is_blocked: it is made from a product of its own size, and so may never leave the cache.
    """

    cost = 0
    depth = 0
    ways = 1
    items = 1
    footprint = 0
    is_blocked = False
    reads: frozenset[Node] = frozenset()

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape = shape
        self.dtype = dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def volume(self) -> int:
        """Its entries, with those of the items that it is joined with."""
        return self.size * self.items

    def joined(self, items: int) -> Self:
        self.items = max(self.items, items)
        return self

    @abc.abstractmethod
    def at(self, index: Index) -> Element:
        """The entry at an index that is in range."""

    def parts_at(self, index: Index) -> tuple[Node, ...]:
        return parts(self.at(index))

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


class Indexed(Array):
    """An array whose entries differ. A formula that opens after it reads it as `ENTRY` nodes."""

    def __init__(self, b: Builder, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self._b, self._home = b, b.open_formula

    def at(self, index: Index) -> Element:
        b = self._b
        if b.open_formula == self._home:
            return self._entry(index)
        nodes, lane = indices.nodes(b, index), lane_dtype(self.dtype)
        return from_parts(
            b.entry(Entry(self, k), lane, nodes) for k in range(part_count(self.dtype))
        )

    @abc.abstractmethod
    def _entry(self, index: Index) -> Element: ...


class Map(Indexed):
    """Its entry is the results of a formula from `first` on. `cost` leaves out its operands."""

    def __init__(
        self, b: Builder, dtype: np.dtype, formula: Formula, cost: int, first: int = 0
    ) -> None:
        super().__init__(b, formula.shape, dtype)
        self.formula, self._parts = formula, slice(first, first + part_count(dtype))
        operands = formula.operands
        self.cost = cost + sum(x.cost for x in operands)
        self.depth = 1 + max((x.depth for x in operands), default=0)
        self.ways = max((x.ways for x in operands), default=1)
        self.reads = self.reads.union(*(x.reads for x in operands))
        self.items = max((x.items for x in operands), default=1)
        self.footprint = max((x.footprint for x in operands), default=0)
        self.is_blocked = any(x.is_blocked and x.size == self.size for x in operands)

    def _entry(self, index: Index) -> Element:
        return from_parts(self.formula.at(self._b, index)[self._parts])

    def one_of(self, pieces: Sequence[Array]) -> Map:
        """Says that it reads one piece or another. In a nest, most positions know which."""
        self.cost = max(x.cost for x in pieces)
        self.ways = sum(x.ways for x in pieces)
        return self


def window_of(b: Builder, x: Array) -> tuple[Array, Shape]:
    """The array that `x` is neighbouring entries of, and where they start. Failing that, itself."""
    itself = x, (0,) * len(x.shape)
    if not isinstance(x, Map) or len(x.formula.operands) != 1:
        return itself
    (whole,), results = x.formula.operands, x.formula.results
    wanted = [(Entry(whole, k), results[0].args) for k in range(part_count(x.dtype))]
    is_read = [(y.attr, y.args) for y in results if y.op is Op.ENTRY] == wanted
    is_read &= len(results) == len(wanted)
    if not is_read or (len(whole.shape), whole.dtype) != (len(x.shape), x.dtype):
        return itself
    pairs = zip(results[0].args, indices.nodes(b, x.formula.axes), strict=True)
    start = [indices.known(b(Op.SUB, *pair)) for pair in pairs]
    return (whole, tuple(start)) if all(isinstance(i, int) for i in start) else itself  # type: ignore[arg-type]


class Stored(Indexed):
    """A buffer for each part of its entries."""

    def __init__(self, b: Builder, dtype: np.dtype, buffers: Sequence[Node]) -> None:
        super().__init__(b, buffers[0].shape, dtype)
        self.buffers = tuple(buffers)
        self.footprint = self.size
        self.reads = frozenset(self.buffers if self.is_scratch else ())

    def joined(self, items: int) -> Self:
        self.footprint = super().joined(items).volume
        return self

    def _entry(self, index: Index) -> Element:
        index_nodes = indices.nodes(self._b, index)
        return from_parts(self._b.load(x, index_nodes) for x in self.buffers)

    @property
    def is_scratch(self) -> bool:
        return self.buffers[0].is_scratch


class Unrolled(Indexed):
    """An element for each entry."""

    def __init__(
        self, b: Builder, shape: Shape, dtype: np.dtype, entries: Sequence[Element]
    ) -> None:
        super().__init__(b, shape, dtype)
        self._entries: Any = np.empty(len(entries), object)
        self._entries[:] = entries
        self._entries = self._entries.reshape(shape)

    def _entry(self, index: Index) -> Element:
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
