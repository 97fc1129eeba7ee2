"""The form that back ends read: a graph of simple operations on one lane."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxkern.ir.attributes import Region, Sharing
from jaxkern.ir.ops import Form, Op

Shape = tuple[int, ...]

# For a loop whose length depends on data.
GUESSED_STEPS = 8
# A greater bound on a count that is traced comes from its type, and says nothing.
_LOOSE_BOUND = 2**30
# These need no place in the order of a body: they are the same everywhere.
_AMBIENT = (Op.CONST, Op.TABLE, Op.EMPTY, Op.ZEROS)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """One value: a scalar, or if it has a shape, a buffer. Equal nodes are the same object.

    Attributes:
      attr: of the type that the operation's `Spec` gives.
      level: the innermost loop whose variables it depends on, and so is computed in; 0 for none.
        Loops are numbered as they open, so an inner loop has the greater number.
    """

    op: Op
    dtype: np.dtype
    args: tuple[Node, ...] = ()
    attr: Any = None
    shape: Shape = ()
    level: int = 0

    def __repr__(self) -> str:
        return f"<{self.op!r} {self.dtype}{list(self.shape) or ''}>"

    @property
    def is_ambient(self) -> bool:
        return self.op in _AMBIENT or (self.op is Op.INPUT and bool(self.shape))

    @property
    def is_scratch(self) -> bool:
        return bool(self.shape) and self.op not in (Op.INPUT, Op.TABLE)

    @property
    def writes(self) -> bool:
        return self.op.spec.form is Form.WRITE

    @property
    def region(self) -> Region | None:
        return self.attr if self.op.spec.form is Form.REGION else None

    @property
    def starts(self) -> tuple[Node, ...]:
        """What a region's carries start as."""
        return self.args[1 : 1 + len(self.attr.carries)]


@dataclasses.dataclass(frozen=True)
class Port:
    """An operand or a result as it lies in memory.

    Attributes:
      per_row: in a row kernel, whether it has one value for the whole row.
      shape: that of one item.
    """

    dtype: np.dtype
    per_row: bool = False
    shape: Shape = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A whole program.

    Each entry of `results` is one node, or two for a complex output. A result with a shape is a
    buffer that is never read. It is made by stores alone, or if it is summed over items, by
    accumulating into zeros.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    results: tuple[tuple[Node, ...], ...]

    @property
    def roots(self) -> list[Node]:
        return [node for parts in self.results for node in parts]

    def nodes(self) -> Sequence[Node]:
        return self._nodes

    @functools.cached_property
    def _nodes(self) -> Sequence[Node]:
        return ordered(self.roots)

    @functools.cached_property
    def every(self) -> Sequence[Node]:
        """The nodes, and those in their regions."""
        return list(flattened(self._nodes))

    @functools.cached_property
    def cost(self) -> int:
        return cost(self._nodes)


def ordered(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    after: Mapping[Node, Sequence[Node]] | None = None,
) -> list[Node]:
    """The roots and what they need, arguments first, up to but without the nodes that `stop`.

    `after` gives further nodes that must come before a node.
    """
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order and not stop(node):
            stack.append((node, True))
            needed = (*node.args, *after.get(node, ())) if after else node.args
            stack.extend((arg, False) for arg in reversed(needed))
    return list(order)


def flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their regions."""
    for node in nodes:
        yield node
        if node.region:
            yield from flattened(node.region.nodes)


def buffers_read(nodes: Iterable[Node]) -> list[Node]:
    """The operands' arrays and the tables that the nodes load from, in regions too."""
    read = (x.args[0] for x in flattened(nodes) if x.op is Op.LOAD)
    return [x for x in dict.fromkeys(read) if not x.is_scratch]


def has_loops(nodes: Iterable[Node]) -> bool:
    """A call may hold one."""
    return any(x.op in (Op.FOR, Op.WHILE, Op.CALL) for x in flattened(nodes))


def has_tasks(node: Node) -> bool:
    return bool(node.region) and node.attr.sharing is Sharing.THREADS


def in_tasks(graph: Graph) -> set[Node]:
    return {y for x in graph.every if has_tasks(x) for y in flattened(x.attr.nodes)}


def cost(nodes: Iterable[Node]) -> int:
    """Rough vector instructions for one run. A loop of unknown length counts as a short one."""
    total = 0
    for node in nodes:
        total += cost(node.region.nodes) * steps_of(node) if node.region else node.op.spec.cost
        total += node.attr.cost if node.op is Op.CALL else 0
    return total


def is_bounded(node: Node) -> bool:
    """Whether a region's `most` says how often it may run."""
    most, is_sure = node.attr.most, node.op is not Op.FOR or node.args[0].op is Op.CONST
    return most is not None and (is_sure or most <= _LOOSE_BOUND)


def steps_of(node: Node) -> int:
    """How often a region's body runs, roughly."""
    if node.op is Op.NEST and node.args[0].dtype.kind == "i":
        return node.attr.most // 2
    return node.attr.most if is_bounded(node) else GUESSED_STEPS


def dependents(
    nodes: Sequence[Node], is_source: Callable[[Node], bool], in_group: bool = False
) -> set[Node]:
    """The values, in regions too, that a source can change. Each carry is judged by itself.

    The lanes of a group share its buffers, and each leaves a loop or a branch by itself.
    """
    found: set[Node] = set()
    every = list(flattened(nodes))
    found.update(x for node in every for x in node.args if x.is_ambient and is_source(x))
    while True:
        before = len(found)
        for node in every:
            if region := node.region:
                flows = zip(region.carries, node.args[1:], region.results, strict=False)
                found.update(carry for carry, *given in flows if not found.isdisjoint(given))
                if region.head and not found.isdisjoint((node.args[0], region.test)):
                    found.add(region.head)
                if (
                    in_group
                    and node.op is not Op.NEST
                    and not found.isdisjoint((node.args[0], region.head))
                ):
                    found.update(
                        x
                        for x in region.carries or region.results
                        if not x.shape and x.op is not Op.CONST
                    )
            elif node.op is Op.GET:
                owner, position = node.args[0], node.attr
                variables = owner.attr.carries or owner.attr.results
                if variables[position] in found or is_source(node):
                    found.add(node)
            elif in_group and (node.shape or node.op is Op.UNIFORM):
                continue
            elif is_source(node) or not found.isdisjoint(node.args):
                found.add(node)
        if len(found) == before:
            return found
