"""What the passes share that put some nests of a body in one loop over blocks."""

import abc
import collections
import math
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, TypeVar

from jaxkern.ir.graph import Graph, Node, has_tasks, in_tasks, ordered
from jaxkern.ir.ops import Op
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.dependence import accesses, index_of


class Chain(Protocol):
    @property
    def nests(self) -> Collection[Node]: ...

    @property
    def inner(self) -> Collection[Node]:
        """The arrays that only these nests read."""

    @property
    def outer(self) -> Sequence[Node]:
        """Their other results."""


C = TypeVar("C", bound=Chain)


def bytes_of(x: Node) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def touching(node: Node, array: Node) -> list[Node]:
    """The loads with which a nest reads an array, or its accesses to one that is its result."""
    buffer = node.attr.carries[array.attr] if array.args[0] is node else array
    return [x.node for x in accesses(node.attr) if x.buffer is buffer]


def indices(node: Node, array: Node) -> list[Sequence[Node]]:
    return list(map(index_of, touching(node, array)))


class Body:
    """The nodes of a graph, or of one of its loops."""

    def __init__(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        self.nodes, self._roots, self._own = nodes, set(roots), set(nodes)
        self.users: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for x in dict.fromkeys(node.args):
                self.users[x].append(node)

    def is_private(self, x: Node) -> bool:
        """Whether it is an array that a nest of this body makes, and that only such nests read."""
        if not x.shape or x.op is not Op.GET or x in self._roots or x not in self._own:
            return False
        return all(y.op is Op.NEST for y in (x.args[0], *self.users[x]))

    def with_those_between(self, nests: Collection[Node]) -> list[Node]:
        after, before = set(nests), set(nests)
        for x in self.nodes:
            after.update([x] * (not after.isdisjoint(x.args)))
        for x in reversed(self.nodes):
            before.update(x.args * (x in before))
        return [x for x in self.nodes if x in after and x in before and x.op is not Op.GET]

    def writes_apart(self, nests: Sequence[Node]) -> bool:
        """Whether each array that they go on with has one maker, and none of them reads it."""
        results = (y for x in nests for y in self.users[x])
        starts = [y for x in nests for y in x.starts if y.shape and y.op is not Op.EMPTY]
        read = (y.buffer for x in nests for y in accesses(x.attr))
        return len(set(starts)) == len(starts) and set(starts).isdisjoint((*results, *read))


class Chaining(Rewriter, abc.ABC, Generic[C]):
    """One round, which puts a loop in the place of at most one chain of each body."""

    def __init__(self, graph: Graph, chains: dict[int, C]) -> None:
        super().__init__(graph)
        self._chains = chains

    @classmethod
    def rounds(cls, graph: Graph, find: Callable[[Body], C | None]) -> Graph:
        while True:
            # A thread that takes a task has no other to share it with.
            taken = in_tasks(graph)
            every = (x for x in graph.every if x not in taken and not has_tasks(x))
            loops = (x.attr for x in every if x.op in (Op.FOR, Op.WHILE))
            bodies = [(graph.nodes(), graph.roots), *((x.nodes, x.roots) for x in loops)]
            found = {id(nodes): x for nodes, roots in bodies if (x := find(Body(nodes, roots)))}
            if not found:
                return graph
            graph = cls(graph, found).graph()

    @abc.abstractmethod
    def loop(self, chain: C) -> None:
        """Makes its outer results known."""

    def body(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        if not (chain := self._chains.get(id(nodes))):
            return super().body(nodes, roots)
        inside, own = set(nodes), {*chain.nests, *chain.inner, *chain.outer}
        needed = ordered([*chain.inner, *chain.outer], lambda x: x not in inside)
        super().body([x for x in needed if x not in own], ())
        self.loop(chain)
        done = set(needed)
        return super().body([x for x in nodes if x not in done], roots)

    def start_of(self, result: Node) -> Node:
        given = result.args[0].starts[result.attr]
        if given.op is Op.EMPTY:
            return self.b.fresh(Op.EMPTY, result.dtype, result.shape)
        return self.value(given)
