"""Gives each buffer of a graph a place in memory.

In the graph a write makes a new buffer. It is done in place if nothing needs the old one
afterwards, so readers are ordered before it wherever they can be. Otherwise it works on a copy.
A loop that carries a buffer counts as a write to it.
"""

import collections
import dataclasses
import heapq
import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxkern.ir.graph import Graph, Node, Shape
from jaxkern.ir.ops import Op


@dataclasses.dataclass(frozen=True, eq=False)
class Storage:
    """A lane's own array."""

    dtype: np.dtype
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Copy:
    """Fills `to` from another storage, or with zeros for `Op.ZEROS`, or not at all."""

    to: Storage
    source: Storage | Op


# The only write that a result may have, by what it starts as.
_WRITES_INTO: dict[Storage | Op, Op] = {Op.EMPTY: Op.STORE, Op.ZEROS: Op.ACCUMULATE}


class Memory:
    """Where a graph's buffers live.

    Attributes:
      home: the storage of each buffer that is written or carried.
      after: the readers that must come before a write in place.
      opening: the storages that a write or a loop starts, before it runs.
      closing: the copies that end each step of a loop, in order.
      flows: the same copies, as if they were made all at once.
      levels: that of the loop in whose body each storage starts.
    """

    def __init__(self, graph: Graph, varying: Collection[Node] | None = None) -> None:
        """`varying` is given if the graph runs in passes: it holds the nodes inside the sweeps."""
        self.home: dict[Node, Storage] = {}
        self.after: dict[Node, list[Node]] = {}
        self.opening: dict[Node, list[Copy]] = collections.defaultdict(list)
        self.closing: dict[Node, list[Copy]] = collections.defaultdict(list)
        self.flows: dict[Node, list[Copy]] = {}
        self.levels: dict[Storage, int] = {}
        self._results = graph.results
        self._inherited: set[Storage] = set()
        self._place(graph.nodes(), graph.roots, varying)

    def results(self) -> dict[Storage, tuple[int, int]]:
        """The storages that are a (result, part), and so need no scratch."""
        return {
            self.home[node]: (i, part)
            for i, parts in enumerate(self._results)
            for part, node in enumerate(parts)
            if node in self.home
        }

    def scratch(self) -> list[Storage]:
        results = self.results()
        return [x for x in dict.fromkeys(c.to for c in self._copies()) if x not in results]

    def only_written(self, graph: Graph, readable: Collection[Node] = ()) -> dict[Node, Op]:
        """The results that one kind of write alone makes, once. They need no scratch.

        Those that are `readable` may be loaded from as well.
        """
        uses: dict[Storage | Op | None, list[Op | None]] = collections.defaultdict(list)
        for copy in self._copies():
            uses[copy.to].append(_WRITES_INTO.get(copy.source))
            uses[copy.source].append(None)
        # A later pass may cost a carry its heir, and it is then copied after all.
        for inherited in self._inherited:
            uses[inherited].append(None)
        starts = {storage: ops[0] for storage, ops in uses.items() if len(ops) == 1}
        loadable = {self.home[x] for x in readable if x in self.home}
        for x in graph.every:
            if x.writes or (x.op is Op.LOAD and self.home.get(x.args[0]) not in loadable):
                for storage in (self.home.get(x.args[0]), self.home.get(x)):
                    if starts.get(storage) is not x.op:
                        starts.pop(storage, None)
        counts = collections.Counter(graph.roots)
        ops = ((x, starts.get(self.home.get(x))) for x, count in counts.items() if count == 1)
        return {x: op for x, op in ops if op}

    def _copies(self) -> Iterator[Copy]:
        for copies in (*self.opening.values(), *self.closing.values()):
            yield from copies

    def _place(
        self,
        nodes: Sequence[Node],
        roots: Sequence[Node],
        varying: Collection[Node] | None = None,
        heirs: Mapping[Node, Node] | None = None,
    ) -> None:
        """`heirs` has the first version of each new array that a carry is to become."""
        users: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for arg in node.args:
                if arg.is_scratch and not arg.is_ambient:
                    users[arg].append(node)
        done: set[Node] = set()
        kept = set(roots)

        def claim(buffer: Node, writer: Node, version: Node) -> Storage:
            if (carry := (heirs or {}).get(version)) and carry not in kept:
                readers = users[carry]
                # The old array is done with, so the new one can be made in its place.
                if done.issuperset(readers) and not any(carry in overwritten(x) for x in readers):
                    self.after.setdefault(writer, []).extend(readers)
                    self._inherited.add(self.home[carry])
                    return self.home[carry]
            readers = list(users[buffer])
            if not buffer.is_ambient:
                readers.remove(writer)
            is_last = done.issuperset(readers) and buffer not in kept
            # A pass may run again, or once for each element, so it must find the old buffer again.
            if varying is not None:
                is_last &= not readers and (buffer in varying) == (writer in varying)
            if is_last and not buffer.is_ambient and buffer.level == writer.level:
                self.after.setdefault(writer, []).extend(readers)
                return self.home[buffer]
            storage = Storage(buffer.dtype, buffer.shape)
            self.levels[storage] = writer.level
            self.opening[writer].append(Copy(storage, self._source(buffer)))
            return storage

        for node in readers_first(nodes, users):
            if node.writes:
                self.home[node] = claim(node.args[0], node, node)
            elif node.op is Op.GET and node.shape:
                self.home[node] = self.home[node.args[0].attr.carries[node.attr]]
            elif region := node.region:
                for carry, start in zip(region.carries, node.args[1:], strict=False):
                    if carry.shape:
                        self.home[carry] = claim(start, node, carry)
                self._place(region.nodes, region.roots, heirs=_heirs(node))
                self._close(node)
            done.add(node)

    def _source(self, buffer: Node) -> Storage | Op:
        return buffer.op if buffer.is_ambient else self.home[buffer]

    def _close(self, loop: Node) -> None:
        flows = zip(loop.attr.carries, loop.attr.results, strict=False)
        copies = [Copy(self.home[old], self._source(new)) for old, new in flows if old.shape]
        copies = [x for x in copies if x.to is not x.source]
        self.flows[loop] = list(copies)
        targets, saved = {x.to for x in copies}, []
        # Carries that swap must all be read before any is written.
        for i, copy in enumerate(copies):
            if copy.source in targets:
                spare = Storage(copy.to.dtype, copy.to.shape)
                saved.append(Copy(spare, copy.source))
                copies[i] = Copy(copy.to, spare)
        self.closing[loop] = saved + copies


_memories: weakref.WeakKeyDictionary[Graph, Memory] = weakref.WeakKeyDictionary()


def memory_of(graph: Graph) -> Memory:
    """For a graph that runs in one pass."""
    if graph not in _memories:
        _memories[graph] = Memory(graph)
    return _memories[graph]


def _heirs(loop: Node) -> dict[Node, Node]:
    found: dict[Node, Node] = {}
    for carry, x in zip(loop.attr.carries, loop.attr.results, strict=False):
        while x.shape and x.level == carry.level and x.op is not Op.PARAM:
            owner = x.args[0]
            version, x = (
                (x, owner) if x.writes else (owner.attr.carries[x.attr], owner.args[1 + x.attr])
            )
            if x.op is Op.EMPTY:
                found.setdefault(version, carry)
    return found


def overwritten(node: Node) -> Sequence[Node]:
    if node.region:
        return [x for x in node.starts if x.shape]
    return node.args[:1] if node.writes else ()


def readers_first(nodes: Sequence[Node], users: dict[Node, list[Node]]) -> Iterator[Node]:
    """The nodes in their order, except that a write waits for its buffer's readers while it can."""
    if all(len(x) == 1 for x in users.values()):
        yield from nodes
        return
    position = {node: i for i, node in enumerate(nodes)}
    missing = {node: {x for x in node.args if x in position} for node in nodes}
    needed_by = collections.defaultdict(list)
    for node, args in missing.items():
        for arg in args:
            needed_by[arg].append(node)
    ready = [i for i, node in enumerate(nodes) if not missing[node]]
    waiting: list[Node] = []
    done: set[Node] = set()

    def is_free(node: Node) -> bool:
        return all(x is node or x in done for old in overwritten(node) for x in users[old])

    while ready or waiting:
        if ready:
            node = nodes[heapq.heappop(ready)]
            if not is_free(node):
                waiting.append(node)
                continue
        else:
            node = next(filter(is_free, waiting), waiting[0])
            waiting.remove(node)
        yield node
        done.add(node)
        for user in needed_by[node]:
            missing[user].discard(node)
            if not missing[user]:
                heapq.heappush(ready, position[user])
