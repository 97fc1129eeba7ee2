"""Runs the stages of a large stencil a strip of rows at a time, so that they meet in the cache.

Each stage makes the rows that the later ones read for their strip, and so neighbouring strips
compute some rows twice. Which those are is worked out here and kept in tables. A `roll`, a
reflection or a stride then needs no case of its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxkern.frontend.passages import classes
from jaxkern.ir.attributes import Sharing, Table
from jaxkern.ir.graph import Graph, Node, cost, ordered
from jaxkern.ir.ops import I32, Op
from jaxkern.schedule.groups.chains import Body, Chaining, bytes_of, indices, touching
from jaxkern.schedule.groups.dependence import accesses, index_of, is_parallel
from jaxkern.schedule.target import GroupTarget

_ON_ARRAYS: dict[Op, Any] = {
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.SELECT: np.where,
    Op.FIT: lambda x, last: np.clip(x, 0, last),
}


def run_in_strips(graph: Graph, target: GroupTarget) -> Graph:
    if sum(bytes_of(x) for x in graph.every if x.op is Op.GET) < target.worth_stripping:
        return graph
    return _Stripping.rounds(graph, lambda body: next(_Finder(body, target).chains(), None))


@dataclasses.dataclass(frozen=True)
class _Stages:
    """A row is a position along a nest's first axis.

    Attributes:
      nests: for each one, in order, the rows that it makes in each strip, ascending.
      inner: the axis of each of these arrays that is cut.
      places: for each access to one, where that is along the axis, in each strip and row.
    """

    nests: dict[Node, np.ndarray]
    inner: dict[Node, int]
    outer: Sequence[Node]
    places: dict[Node, tuple[int, np.ndarray | None]]


def _rows_read(nest: Node, position: Node) -> np.ndarray | None:
    """A position's value in each row, if it depends on nothing else."""
    rows = np.arange(nest.attr.shape[0], dtype=I32)
    values: dict[Node, Any] = {nest.attr.axes[0]: rows}
    for x in ordered([position], values.__contains__):
        args = [values[y] for y in x.args]
        if x.op is Op.CONST:
            values[x] = x.attr
        elif x.op is Op.CAST:
            values[x] = args[0].astype(x.dtype)
        elif function := x.dtype.kind != "f" and _ON_ARRAYS.get(x.op, x.op.spec.fold):
            values[x] = function(*args)
        else:
            return None
    return np.broadcast_to(values[position], rows.shape)


class _Finder:
    def __init__(self, body: Body, target: GroupTarget) -> None:
        self._body, self._target = body, target
        self._stages = {x for x in body.nodes if x.op is Op.NEST and self._is_stage(x)}
        # For each load of an array that may be cut, the row that each of its nest's rows reads.
        self._reads: dict[Node, np.ndarray] = {}
        self._cuts = {x: d for x in body.nodes if (d := self._cut_of(x)) is not None}

    def _is_stage(self, node: Node) -> bool:
        """Whether it has long rows, and making one twice changes nothing."""
        nest = node.attr
        own = (x for x in accesses(nest) if x.buffer in nest.carries)
        only_stores = all(x.node.op is Op.STORE and x.is_direct for x in own)
        has_rows = math.prod(nest.shape[1:]) >= self._target.long_rest
        return has_rows and only_stores and not any(nest.traits.folds) and is_parallel(nest)

    def _cut_of(self, array: Node) -> int | None:
        if not self._body.is_private(array):
            return None
        maker, users = array.args[0], self._body.users[array]
        if not self._stages.issuperset((maker, *users)) or any(array in x.starts for x in users):
            return None
        written, row = indices(maker, array), maker.attr.axes[0]
        axes = (d for d, n in enumerate(array.shape) if n == maker.attr.shape[0])
        d = next((d for d in axes if all(index[d] is row for index in written)), None)
        if d is None or maker.starts[array.attr].op is not Op.EMPTY:
            return None
        for user, load in ((x, y) for x in users for y in touching(x, array)):
            if load.args[0] is not array or (rows := _rows_read(user, index_of(load)[d])) is None:
                return None
            self._reads[load] = rows
        return d

    def chains(self) -> Iterator[_Stages]:
        body = self._body
        for linked in classes([x.args[0], *body.users[x]] for x in self._cuts):
            nests = body.with_those_between(linked)
            inner = {x: d for x, d in self._cuts.items() if x.args[0] in linked}
            outer = [y for x in nests for y in body.users[x] if y not in inner]
            is_closed = len(nests) == len(linked) and body.writes_apart(nests)
            if not is_closed or any(not linked.isdisjoint(body.users[x]) for x in outer):
                continue
            if found := self._strips(nests, inner):
                yield _Stages(found, inner, outer, dict(self._places(found, inner)))

    def _strips(self, nests: Sequence[Node], inner: dict[Node, int]) -> dict[Node, np.ndarray]:
        """The rows of the thinnest strips that repeat little, if those are worth having."""
        target, length, size = self._target, nests[-1].attr.shape[0], sum(map(bytes_of, inner))
        height = -(-length * target.strip_bytes // size)
        while size >= target.worth_stripping and length > height * (target.least_strips - 1):
            rows = self._rows(nests, inner, -(-length // height))
            if _work(rows) <= target.most_repeated:
                return rows
            height += -(-height // 3)
        return {}

    def _rows(
        self, nests: Sequence[Node], inner: dict[Node, int], count: int
    ) -> dict[Node, np.ndarray]:
        """A nest with an outer result takes neighbouring rows, so that its writes stay affine."""
        found: dict[Node, np.ndarray] = {}
        for nest in reversed(nests):
            length, results = nest.attr.shape[0], self._body.users[nest]
            loads = (
                (user, load)
                for x in results
                for user in self._body.users[x] * (x in inner)
                for load in touching(user, x)
            )
            wanted = [self._reads[load][found[user]] for user, load in loads]
            if is_whole := not inner.keys() >= set(results):
                share = np.arange(count)[:, None] * length // count + np.arange(-(-length // count))
                wanted.append(np.minimum(share, length - 1))
            each = [np.unique(x) for x in np.hstack(wanted)]
            size, span = max(map(len, each)), max(x[-1] - x[0] + 1 for x in each)
            if is_whole or span == size:
                firsts = np.minimum([x[:1] for x in each], length - span)
                found[nest] = firsts + np.arange(span)
            else:
                found[nest] = np.stack([np.pad(x, (0, size - len(x)), "edge") for x in each])
        return {x: found[x] for x in nests}

    def _places(
        self, rows: dict[Node, np.ndarray], inner: dict[Node, int]
    ) -> Iterator[tuple[Node, tuple[int, np.ndarray | None]]]:
        """A store goes to its own row of the strip, and needs no table."""
        for array, d in inner.items():
            yield from zip(touching(maker := array.args[0], array), itertools.repeat((d, None)))
            for user in self._body.users[array]:
                for load in touching(user, array):
                    pairs = zip(rows[maker], self._reads[load][rows[user]], strict=True)
                    yield load, (d, np.stack([np.searchsorted(*x) for x in pairs]))


def _work(rows: dict[Node, np.ndarray]) -> float:
    """In strips, as a multiple of that without them."""
    return sum(cost([x]) * y.size / x.attr.shape[0] for x, y in rows.items()) / cost(rows)


class _Stripping(Chaining[_Stages]):
    def __init__(self, graph: Graph, chains: dict[int, _Stages]) -> None:
        super().__init__(graph, chains)
        self._places = {x: y for chain in chains.values() for x, y in chain.places.items()}
        self._tables: dict[tuple[Any, ...], Node] = {}
        # While a nest is made: the number of the strip, and of the row in it.
        self._strip = self._row = self.b.const(0, I32)
        # The rows that each strip writes to its outer results. No two threads may write one.
        self._owned: np.ndarray | None = None

    def loop(self, chain: _Stages) -> None:
        def strip(number: Node, carries: list[Node]) -> list[Node]:
            self._strip = number
            self.known.update(zip(chain.outer, carries, strict=True))
            for node in chain.nests:
                self._part(chain, node)
            return self.values(chain.outer)

        count = self.b.const(len(next(iter(chain.nests.values()))), I32)
        starts = list(map(self.start_of, chain.outer))
        finals = self.b.for_loop(count, starts, strip, sharing=Sharing.THREADS)
        self.known.update(zip(chain.outer, finals, strict=True))

    def _part(self, chain: _Stages, node: Node) -> None:
        b, rows, starts = self.b, chain.nests[node], self.starts(node)
        results = [x for x in (*chain.inner, *chain.outer) if x.args[0] is node]
        for x in results:
            if (d := chain.inner.get(x)) is None:
                starts[x.attr] = self.known[x]
            else:
                shape = *x.shape[:d], rows.shape[1], *x.shape[d + 1 :]
                starts[x.attr] = b.fresh(Op.EMPTY, x.dtype, shape)

        def step(axes: Sequence[Node], carries: list[Node]) -> list[Node]:
            self._row = axes[0]
            return self.step(node, (self._looked_up(rows), *axes[1:]), carries)

        shape, firsts = (rows.shape[1], *node.attr.shape[1:]), np.unique(rows, return_index=True)[1]
        self._owned = np.isin(np.arange(rows.size), firsts).reshape(rows.shape)
        made = b.nest(shape, self.value(node.args[0]), starts, step, node.attr.traits)
        self._owned = None
        self.known.update((x, made[x.attr]) for x in results)

    def _looked_up(self, values: np.ndarray) -> Node:
        """The entry for this strip and row."""
        b, firsts = self.b, values - np.arange(values.shape[1])
        if (firsts == firsts[0, 0]).all():
            return b(Op.ADD, self._row, firsts[0, 0])
        if (firsts == firsts[:, :1]).all():
            return b(Op.ADD, self._row, b.load(self._table(firsts[:, 0]), [self._strip]))
        return b.load(self._table(values), [self._strip, self._row])

    def _table(self, values: np.ndarray) -> Node:
        values = values.astype(I32)
        node = self.b.node(Op.TABLE, I32, attr=Table(values), shape=values.shape)
        return self._tables.setdefault((values.shape, values.tobytes()), node)

    def _index(self, x: Node) -> list[Node]:
        index = self.values(index_of(x))
        if x in self._places:
            d, places = self._places[x]
            index[d] = self._row if places is None else self._looked_up(places)
        return index

    def load(self, x: Node) -> Node:
        return self.b.load(self.value(x.args[0]), self._index(x))

    def write(self, x: Node) -> Node:
        b, (buffer, mask, value) = self.b, self.values(x.args[:3])
        if self._owned is not None and x not in self._places and not self._owned.all():
            flag = b.load(self._table(self._owned), [self._strip, self._row])
            mask = b(Op.AND, mask, b(Op.NE, flag, 0))
        return b.write(x.op, buffer, mask, value, self._index(x))
