"""An array that is not in memory: the nodes that give its entry, as a function of its axes.

A formula reads other arrays through `ENTRY` nodes, so its size is that of one step of the program.
Reading it at an index copies its nodes into the reader's loop, which is how arrays fuse.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern.ir import indices
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, Shape, flattened, ordered
from jaxkern.ir.indices import Index
from jaxkern.ir.ops import BOOL, Op
from jaxkern.ir.rewriting import Copier


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Some scalars for each index of a shape.

    Attributes:
      axes: a variable for each axis, or 0 if it has one entry.
      level: that of its axes. A node of a lower one is an ordinary node of the graph.
    """

    shape: Shape
    axes: Index
    results: tuple[Node, ...]
    level: int
    # Saves time, and keeps a loop in the formula from being made twice. What is read for another
    # formula has that one's `ENTRY` nodes, so its level is part of the key.
    _read: dict[tuple[Index, int], list[Node]] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, b: Builder, shape: Shape, results: Callable[[Index], Sequence[Node]]) -> Formula:
        """Calls `results` once."""
        with b.formula(shape) as axes:
            return cls(shape, axes, tuple(results(axes)), b.open_formula)

    @functools.cached_property
    def operands(self) -> list[Any]:
        """The arrays that it reads."""
        own = ordered(self.results, lambda x: x.level < self.level)
        return list(dict.fromkeys(x.attr.array for x in flattened(own) if x.op is Op.ENTRY))

    def at(self, b: Builder, index: Index) -> list[Node]:
        """Its results at an index that is in range."""
        if (key := (index, b.open_formula)) not in self._read:
            reading = _Reading(b, self, index)
            with b.unstopped():
                reading.body((), self.results)
            self._read[key] = reading.values(self.results)
        return self._read[key]


class _Reading(Copier):
    """Copies only what the index leaves in use: at a known place in a concatenation, one piece."""

    def __init__(self, b: Builder, formula: Formula, index: Index) -> None:
        super().__init__(b)
        self._level = formula.level
        pairs = zip(formula.axes, index, strict=True)
        self.known = {x: indices.node(b, i) for x, i in pairs if isinstance(x, Node)}

    def value(self, x: Node) -> Node:
        return x if x.level < self._level else self.known[x]

    def body(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        known, level, pending = self.known, self._level, list(reversed(roots))
        while pending:
            if (x := pending.pop()).level < level or x in known:
                continue
            chosen = self._chosen(x)
            needed = (chosen,) if chosen else x.args[: 1 if self._waits(x) else None]
            if missing := [y for y in needed if y.level >= level and y not in known]:
                pending += [x, *reversed(missing)]
            else:
                known[x] = self.value(chosen) if chosen else self.node(x)

    def _waits(self, x: Node) -> bool:
        """Whether it is a choice whose mask is still to be made."""
        return _is_choice(x) and x.args[0].level >= self._level and x.args[0] not in self.known

    def _chosen(self, x: Node) -> Node | None:
        """The argument that a choice comes to, if its mask is constant."""
        if (
            not _is_choice(x)
            or self._waits(x)
            or (flag := self.value(x.args[0])).op is not Op.CONST
        ):
            return None
        if x.op is Op.SELECT:
            return x.args[1 if flag.attr else 2]
        return x.args[1 if flag.attr == (x.op is Op.AND) else 0]

    def node(self, x: Node) -> Any:
        if x.op is not Op.ENTRY:
            return super().node(x)
        index = tuple(indices.known(self.value(i)) for i in x.args)
        return x.attr.array.parts_at(index)[x.attr.part]


def _is_choice(x: Node) -> bool:
    return x.op is Op.SELECT or (x.op in (Op.AND, Op.OR) and x.dtype == BOOL)
