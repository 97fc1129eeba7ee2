"""Runs a chain of nests a block at a time, so that a large product in it is never whole in memory.

The scores of attention are such a product. Each block of queries has its own, which stay in the
cache from the nest that makes them to the last that reads them. A sum along the blocks' axis, such
as the keys' gradient, gets each block's share added to it.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.ops import I32, Op
from jaxkern.schedule.groups.chains import Body, Chaining, bytes_of, indices
from jaxkern.schedule.groups.dependence import accesses, index_of, is_parallel
from jaxkern.schedule.groups.layouts import copy_of
from jaxkern.schedule.groups.tiles import is_product
from jaxkern.schedule.target import GroupTarget


def run_in_blocks(graph: Graph, target: GroupTarget) -> Graph:
    """Each round cuts along one more axis, if a block is still too large."""
    return _Blocking.rounds(graph, lambda body: _Finder(body, target).chain())


@dataclasses.dataclass(frozen=True)
class _Chain:
    """Nests that go through an axis together.

    Attributes:
      axes: the nests in order, each with an axis of its own or of the sum inside it.
      inner: the arrays that only the chain reads, and the axis of each that is cut.
      outer: its other results.
      rows: the size of a block.
    """

    axes: dict[Node, Node]
    inner: dict[Node, int]
    outer: Sequence[Node]
    length: int
    rows: int

    @property
    def nests(self) -> Collection[Node]:
        return self.axes

    def sums(self, result: Node) -> bool:
        """Whether each block has a share of each entry of a result."""
        return self.axes[result.args[0]] not in result.args[0].attr.axes


def _sum_in(nest: Nest) -> Node | None:
    """The nest inside, if this one does nothing but store its sums."""
    values = (
        x.args[2] if x.op is Op.STORE and x.args[1].op is Op.CONST else x for x in nest.results
    )
    folds = {x.args[0] if x.op is Op.GET and not x.shape else None for x in values}
    fold = folds.pop() if len(folds) == 1 and not any(nest.traits.folds) else None
    if not fold or fold.op is not Op.NEST or fold.level != nest.axes[0].level:
        return None
    is_plain = set(fold.attr.traits.folds) == {Op.ADD} and not fold.attr.traits.in_order
    from_zero = all(x.op is Op.CONST and not x.attr for x in fold.starts)
    is_alone = len([x for x in accesses(nest) if x.writes]) == len(nest.carries)
    return fold if is_plain and from_zero and is_alone else None


def _axes_of(nest: Nest) -> dict[Node, int]:
    """Those that it can be cut along, with their lengths."""
    nests = [nest, fold.attr] if (fold := _sum_in(nest)) else [nest]
    return {axis: n for x in nests for axis, n in zip(x.axes, x.shape, strict=True)}


class _Finder:
    def __init__(self, body: Body, target: GroupTarget) -> None:
        self._body, self._users, self._target = body, body.users, target

    def chain(self) -> _Chain | None:
        """The best for the largest product that has one."""
        for x in sorted(self._body.nodes, key=bytes_of, reverse=True):
            is_large = x.op is Op.GET and bytes_of(x) > 2 * self._target.block_bytes
            if is_large and self._body.is_private(x) and is_product(x.args[0].attr, self._target):
                nests = self._body.with_those_between(self._linked(x))
                chains = filter(None, (self._along(nests, x, d) for d in range(len(x.shape))))
                if best := min(chains, key=_added_entries, default=None):
                    return best
        return None

    def _linked(self, seed: Node) -> set[Node]:
        """The nests that pass each other arrays of about its size."""
        found, pending = set[Node](), [seed]
        while pending:
            x = pending.pop()
            for node in {x.args[0], *self._users[x]} - found:
                found.add(node)
                arrays = filter(self._body.is_private, (*node.args, *self._users[node]))
                pending += [y for y in arrays if 2 * math.prod(y.shape) > math.prod(seed.shape)]
        return found

    def _along(self, nests: Sequence[Node], seed: Node, axis: int) -> _Chain | None:
        if not all(x.op is Op.NEST and _only_writes(x) for x in nests):
            return None
        if not self._body.writes_apart(nests):
            return None
        axes: dict[Node, Node] = {}
        cut, pending, length = {seed: axis}, [seed], seed.shape[axis]
        while pending:
            array = pending.pop()
            for node in (x for x in (array.args[0], *self._users[array]) if x in nests):
                positions = {index[cut[array]] for index in indices(node, array)}
                own = positions.pop() if len(positions) == 1 else None
                if not own or _axes_of(node.attr).get(own) != length:
                    return None
                is_summed = node is array.args[0] and own not in node.attr.axes
                if axes.setdefault(node, own) is not own or is_summed:
                    return None
                for other in self._passed(node, nests):
                    places = indices(node, other) if other.shape else [()]
                    if not places or own not in places[0]:
                        return None
                    if other not in cut:
                        pending.append(other)
                    if cut.setdefault(other, places[0].index(own)) != places[0].index(own):
                        return None
        inner = {
            x: d
            for x, d in cut.items()
            if self._body.is_private(x)
            and set(self._users[x]) <= set(nests)
            and x.args[0].starts[x.attr].op is Op.EMPTY
        }
        rows = self._rows(
            length, bytes_of(seed), any(x not in y.attr.axes for y, x in axes.items())
        )
        if len(axes) < len(nests) or seed not in inner or rows >= length:
            return None
        outer = [y for x in nests for y in self._users[x] if y not in inner]
        return _Chain({x: axes[x] for x in nests}, inner, outer, length, rows)

    def _passed(self, node: Node, nests: Sequence[Node]) -> Iterator[Node]:
        """What a nest takes from the others, or gives to them."""
        yield from (x for x in node.args if x.op is Op.GET and x.args[0] in nests)
        yield from (x for x in self._users[node] if any(y in nests for y in self._users[x]))

    def _rows(self, length: int, size: int, has_sums: bool) -> int:
        """Even blocks of whole tiles, unless a block is only a few rows, as it is of heads."""
        target, step = self._target, self._target.block_rows
        rows = max(length * target.block_bytes // size, 1)
        if length <= step and not has_sums:
            return max(n for n in range(1, rows + 1) if not length % n)
        most = max(rows // step, 1) * step
        whole = [n for n in range(most * 3 // 2, most * 2 // 3, -1) if not (length % n or n % 16)]
        return min(whole, key=lambda n: abs(n - most), default=most)


def _added_entries(chain: _Chain) -> int:
    """The price of an axis: how many entries each block adds to."""
    return sum(math.prod(x.shape) for x in chain.outer if chain.sums(x))


def _only_writes(node: Node) -> bool:
    """Whether each step writes entries of its own, and reads only those of its own arrays."""
    return is_parallel(node.attr) and not node.attr.traits.in_order


class _Blocking(Chaining[_Chain]):
    def __init__(self, graph: Graph, chains: dict[int, _Chain]) -> None:
        super().__init__(graph, chains)
        # While a nest's part is made: the axis that is cut, and the block's first row and size.
        self._axis: Node | None = None
        self._first, self._rows = self.b.const(0, I32), 0
        # Its accesses to arrays that are cut, each with that axis; and its stores of sums.
        self._cut: dict[Node, int] = {}
        self._adding: Sequence[Node] = ()

    def loop(self, chain: _Chain) -> None:
        b, (count, left) = self.b, divmod(chain.length, chain.rows)

        def block(first: Node, rows: int, carries: Sequence[Node]) -> list[Node]:
            self._first, self._rows = first, rows
            self.known.update(zip(chain.outer, carries, strict=True))
            for node in chain.axes:
                self._part(chain, node)
            return self.values(chain.outer)

        state = b.for_loop(
            b.const(count, I32),
            list(map(self.start_of, chain.outer)),
            lambda i, state: block(b(Op.MUL, i, chain.rows), chain.rows, state),
        )
        state = block(b.const(count * chain.rows, I32), left, state) if left else state
        for x, y in zip(chain.outer, state, strict=True):
            # A result is only written, and may have a half type, so no sum is kept in one.
            is_sum = x in self.old.roots and x.shape and _sum_in(x.args[0].attr)
            self.known[x] = copy_of(b, y, len(x.shape) - 1) if is_sum else y

    def _part(self, chain: _Chain, node: Node) -> None:
        """One block of a nest, which goes on from its results so far."""
        b, nest, self._axis = self.b, node.attr, chain.axes[node]
        results = {x.attr: x for x in (*chain.inner, *chain.outer) if x.args[0] is node}
        inner = chain.inner | {
            nest.carries[k]: chain.inner[x] for k, x in results.items() if x in chain.inner
        }
        self._cut = {x.node: inner[x.buffer] for x in accesses(nest) if x.buffer in inner}
        self._adding = () if self._axis in nest.axes else nest.results
        starts = self.starts(node)
        for k, x in results.items():
            if (d := chain.inner.get(x)) is not None:
                shape = *x.shape[:d], self._rows, *x.shape[d + 1 :]
                starts[k] = b.fresh(Op.EMPTY, x.dtype, shape)
            elif x.shape:
                starts[k] = self.known[x]
        made = self._shortened(node, starts)
        for k, x in results.items():
            # Every lane takes a total's start, so the blocks so far are joined afterwards.
            op = nest.traits.folds[k]
            self.known[x] = b(op, self.known[x], made[k]) if op else made[k]
        self._axis, self._cut, self._adding = None, {}, ()

    def nest(self, x: Node) -> list[Node]:
        return self._shortened(x, self.starts(x))

    def _shortened(self, node: Node, starts: list[Node]) -> list[Node]:
        b, nest = self.b, node.attr
        sizes = [
            self._rows if x is self._axis else n for x, n in zip(nest.axes, nest.shape, strict=True)
        ]
        # A nest has no axis of size 1, but it has some axis.
        kept = [k for k, n in enumerate(sizes) if n != 1] or [0]

        def step(axes: Sequence[Node], carries: list[Node]) -> list[Node]:
            given = dict(zip(kept, axes, strict=True))
            places = (given.get(k, b.const(0, I32)) for k in range(len(sizes)))
            pairs = zip(nest.axes, places, strict=True)
            moved = [b(Op.ADD, i, self._first) if x is self._axis else i for x, i in pairs]
            return self.step(node, moved, carries)

        shape = tuple(sizes[k] for k in kept)
        return b.nest(shape, self.value(node.args[0]), starts, step, nest.traits)

    def _index(self, x: Node) -> list[Node]:
        index = self.values(index_of(x))
        if (d := self._cut.get(x)) is not None:
            index[d] = self.b(Op.SUB, index[d], self._first)
        return index

    def load(self, x: Node) -> Node:
        return self.b.load(self.value(x.args[0]), self._index(x))

    def write(self, x: Node) -> Node:
        b, (buffer, mask, value), index = self.b, self.values(x.args[:3]), self._index(x)
        if x in self._adding:
            total = b(Op.ADD, b.load(buffer, index), value)
            value = b.select(b(Op.EQ, self._first, 0), value, total)
        return b.write(x.op, buffer, mask, value, index)
