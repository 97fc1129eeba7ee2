"""Makes several items one, in which the batch axes are ordinary axes of its nests and its buffers.

Their vectors then meet a shared matrix as one product, and a sum over them is an ordinary total.
The graph must be one for items that go in step, so that its loops and writes carry their own masks.

Only loops that hold arrays stay around the nests. Any other scalar work waits until a nest needs
it, and is then done inside that nest if it is cheap, or else in a nest of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxkern.frontend.batches import Joined
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Axes, Call, Layout
from jaxkern.frontend.scope import MAX_ENTRIES, too_long
from jaxkern.ir.attributes import Nest, Part, Traits
from jaxkern.ir.graph import Graph, Node, Shape, cost, ordered
from jaxkern.ir.ops import BOOL, I32, Op
from jaxkern.ir.rewriting import NestStep, Rewriter
from jaxkern.schedule.groups.dependence import index_of, is_parallel
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.spread import Spread, holds_arrays, read_by
from jaxkern.schedule.groups.terms import factors, has_product, sum_behind
from jaxkern.schedule.task import arrays_for

# Scalars that cost no more are computed again by each nest that reads them.
_CHEAP = 24


def joined_item(call: Call, operands: Sequence[Any], block: Shape, platform: str) -> Item:
    """`block` has how many items are joined along each axis."""
    # Together they have an array where each has a scalar.
    results = [
        x if x.before + x.after else Layout((), x.domain, (1,)) for x in call.result_layouts()
    ]
    whole = [*call.operand_layouts(operands), *results]
    own = [Layout(x.before, tuple(map(min, x.domain, block)), x.after) for x in whole]
    domains, count = tuple(x.domain for x in own), len(operands)
    graph = graph_of(call, platform, True, Joined(block, domains[:count], domains[count:]))
    graph = _Joining(graph, Spread(graph, block, own)).graph()
    if (size := max(math.prod(x.shape) * x.is_scratch for x in graph.every)) > MAX_ENTRIES:
        raise too_long(size)
    layouts = map(_in_blocks, whole, domains)
    return Item(graph, call.in_blocks(block).shape, arrays_for(graph, list(layouts)))


def _in_blocks(x: Layout, block: Shape) -> Layout:
    """The same memory, with an item for each block."""
    domain = tuple(n // k for n, k in zip(x.domain, block, strict=True))
    return Layout(x.before, domain, (*(k for k in block if k > 1), *x.after))


class _Joining(Rewriter):
    """Outside the nests, a scalar that differs between items is known as the buffer of them all.

    What is made in a body is known only until that ends.
    """

    def __init__(self, graph: Graph, spread: Spread) -> None:
        super().__init__(graph)
        self._spread = spread
        self.known: Any = collections.ChainMap()
        # Inside a nest, the position along each batch axis.
        self._item: dict[int, Node] | None = None

    def graph(self) -> Graph:
        old, spread = self.old, self._spread
        self.body(old.nodes(), old.roots)
        results = tuple(tuple(self._start(x, x) for x in parts) for parts in old.results)
        operands = (
            Node(Op.INPUT, x.dtype, attr=Part(i), shape=x.shape) for i, x in enumerate(old.inputs)
        )
        inputs, outputs = (
            tuple(dataclasses.replace(port, shape=shape) for port, shape in zip(*each, strict=True))
            for each in (
                (old.inputs, map(spread.shape_of, operands)),
                (old.outputs, (x.shape for x, *_ in results)),
            )
        )
        return Graph(inputs, outputs, results)

    def _index(self, x: Node, own: Sequence[Node] = ()) -> list[Node]:
        (lead, axes), item = self._spread.held(x), self._item or {}
        return [*own[:lead], *(item[d] for d in axes), *own[lead:]]

    def value(self, x: Node) -> Node:
        if x.op is Op.INPUT:
            new = self.b.node(x.op, x.dtype, attr=x.attr, shape=self._spread.shape_of(x))
        else:
            new = super().value(x)
        return self.b.load(new, self._index(x)) if new.shape and not x.shape else new

    def load(self, x: Node) -> Node:
        return self.b.load(self.value(x.args[0]), self._index(x.args[0], self.values(index_of(x))))

    def write(self, x: Node, entry: Node | None = None) -> Node:
        mask, value = (self.b.true, entry) if entry else self.values(x.args[1:3])
        index = self._index(x, self.values(index_of(x)))
        return self.b.write(x.op, self._start(x.args[0], x), mask, value, index)

    def starts(self, node: Node) -> list[Node]:
        return list(map(self._start, node.starts, node.attr.carries))

    def _start(self, x: Node, model: Node) -> Node:
        """`x` with the batch axes of the carry or the buffer that it is to become."""
        if x.shape:
            return self.known[x] if x in self.known else self._blank(x, model)
        if self._item is not None or not (axes := self._spread.of(model)):
            return self.value(x)
        is_stored = x in self.known and self._spread.of(x) == axes
        return self.known[x] if is_stored else self._stored([x], axes)[0]

    def _blank(self, x: Node, model: Node) -> Node:
        """Two results whose nests turn out alike must still be two."""
        make = self.b.fresh if self._spread.is_result(model) else self.b.node
        return make(x.op, x.dtype, shape=self._spread.shape_of(model))

    @contextlib.contextmanager
    def _at(self, item: dict[int, Node] | None) -> Iterator[None]:
        """Opens a body: that of a nest over these axes, or for None, of a loop around nests."""
        outer = self._item, self.known
        self._item = None if item is None else (self._item or {}) | item
        self.known = self.known.new_child()
        yield
        self._item, self.known = outer

    def _runs(self, x: Node) -> Node:
        if x.op is Op.AND and x.dtype == BOOL:
            return self.b(Op.AND, *map(self._runs, x.args))
        return self.b.true if self._spread.of(x) else self.value(x)

    def nest(self, x: Node, starts: Sequence[Node] = ()) -> list[Node]:
        nest, step = x.attr, functools.partial(self.step, x)
        return self.b.nest(
            nest.shape, self._runs(x.args[0]), starts or self.starts(x), step, nest.traits
        )

    def _over(
        self,
        axes: Axes,
        shape: Shape,
        starts: list[Node],
        step: NestStep,
        runs: Node | None = None,
        fold: Op | None = None,
    ) -> list[Node]:
        """A nest over some batch axes, and then over `shape`."""

        def body(positions: Sequence[Node], carries: list[Node]) -> list[Node]:
            with self._at(dict(zip(axes, positions, strict=False))):
                return list(step(positions[len(axes) :], carries))

        if not (sizes := (*(self._spread.shape[d] for d in axes), *shape)):
            return body((), starts)
        if math.prod(sizes) > np.iinfo(I32).max:
            raise too_long(math.prod(sizes))
        mask = self._runs(runs) if runs and runs.dtype == BOOL else self.b.true
        return self.b.nest(sizes, mask, starts, body, Traits((fold,) * len(starts)))

    def _missing(self, roots: Sequence[Node]) -> list[Node]:
        return ordered(roots, lambda x: x.is_ambient or x.op is Op.INPUT or x in self.known)

    def _made(self, roots: Sequence[Node]) -> list[Node]:
        """Their values for the nest's item."""
        super().body(self._missing(roots), roots)
        return self.values(roots)

    def _empty(self, x: Node, axes: Axes) -> Node:
        return self.b.node(Op.EMPTY, x.dtype, shape=tuple(self._spread.shape[d] for d in axes))

    def _put(self, buffer: Node, axes: Axes, value: Node) -> Node:
        assert self._item
        return self.b.write(Op.STORE, buffer, self.b.true, value, [self._item[d] for d in axes])

    def _stored(self, scalars: Sequence[Node], axes: Axes) -> list[Node]:
        def step(_: Sequence[Node], buffers: list[Node]) -> list[Node]:
            return [
                self._put(y, axes, x) for x, y in zip(self._made(scalars), buffers, strict=True)
            ]

        return self._over(axes, (), [self._empty(x, axes) for x in scalars], step)

    def _settle(self, wanted: Sequence[Node]) -> None:
        """Stores what a nest should not compute again. A load would keep its buffer from change."""
        spread, cone = self._spread, self._missing([x for x in wanted if not x.shape])
        if cost(cone) <= _CHEAP and not any(y.is_scratch for x in cone for y in x.args):
            return
        owners = dict.fromkeys(x for x in cone if x.region or x.op is Op.CALL)
        cone += [y for x in owners for y in spread.users[x] if y]
        for axes in sorted(dict.fromkeys(map(spread.of, cone)), key=len):
            own = dict.fromkeys(x for x in cone if spread.of(x) == axes)
            read = [x for x in own if x not in owners and not own.keys() >= {*spread.users[x]}]
            self.known.update(zip(read, self._stored(read, axes), strict=True))

    def body(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        if self._item is not None:
            return super().body([x for x in nodes if x.op is not Op.INPUT], roots)
        for x in (x for x in nodes if not (x.is_ambient or x.op is Op.INPUT)):
            if holds_arrays(x):
                self.known[x] = self._loop(x)
            elif x.op is Op.GET and x.args[0] in self.known:
                self.known[x] = self.node(x)
            elif not self._spread.of(x):
                with self._at({}):
                    made = self.node(x)
                self.known[x] = made
            elif x.op is Op.NEST:
                self._settle(read_by(x))
                self.known[x] = (
                    self._nested(x)
                    if any(x.attr.traits.folds)
                    else self._widened(x, x.attr, self.starts(x), x.args[0])
                )
            elif x.writes and not self._is_followed(x):
                self.known[x] = self._chain(x)
        return self._settle(roots)

    def _loop(self, x: Node) -> list[Node]:
        """A `WHILE` goes on while any item does."""
        b, loop = self.b, x.attr
        is_ragged = bool(self._spread.of(loop.head))
        assert x.op is Op.WHILE or not is_ragged, "items that go in step share a count"
        variables = (*loop.carries, *[loop.head] * is_ragged)

        def state(values: Sequence[Node], flag: Node | None) -> list[Node]:
            """The carries, after the loop's first argument or its test."""
            carries = list(map(self._start, (*values, *[flag or b.true] * is_ragged), variables))
            heads = [self._any(carries[-1])] if is_ragged else self.values([flag] if flag else [])
            return heads + carries

        def step(head: Node, carries: list[Node]) -> list[Node]:
            # A scalar from outside may be stored here, in a buffer that ends with the step.
            with self._at(None):
                self.known[loop.head] = b.true if loop.test else head
                self.known.update(zip(variables, carries, strict=True))
                self.body(loop.nodes, loop.roots)
                return state(loop.results, loop.test)

        self._settle(x.args)
        first, *starts = state(x.starts, x.args[0])
        return (b.while_loop if loop.test else b.for_loop)(first, starts, step, guess=loop.guess)

    def _any(self, flags: Node) -> Node:
        b = self.b

        def step(index: Sequence[Node], found: list[Node]) -> list[Node]:
            return [b(Op.OR, b.load(flags, index), *found)]

        return b.nest(flags.shape, b.true, [b.const(False, BOOL)], step, Traits((Op.OR,)))[0]

    def _nested(self, x: Node) -> list[Node]:
        """Each item runs the nest, and stores its totals."""
        nest, axes = x.attr, self._spread.of(x)

        def step(_: Sequence[Node], buffers: list[Node]) -> list[Node]:
            self._made([y for y in read_by(x) if not y.shape])
            given = zip(x.starts, buffers, strict=True)
            made = self.nest(x, [y if old.shape else self.value(old) for old, y in given])
            flows = zip(x.starts, buffers, made, strict=True)
            return [new if old.shape else self._put(y, axes, new) for old, y, new in flows]

        pairs = zip(x.starts, nest.carries, strict=True)
        starts = [self._start(y, carry) if y.shape else self._empty(y, axes) for y, carry in pairs]
        return self._over(axes, (), starts, step, x.args[0])

    def _is_followed(self, write: Node) -> bool:
        """Whether nothing sees its buffer but the next write."""
        user, *others = self._spread.users[write]
        return bool(user and not others and user.writes and user.level == write.level)

    def _chain(self, last: Node) -> Node:
        """Single writes, as a nest that has no axis of its own."""
        chain = [last]
        while (earlier := chain[-1].args[0]).writes and self._is_followed(earlier):
            chain.append(earlier)
        self._settle([y for x in chain for y in x.args])
        nest = Nest(
            head=None,
            test=None,
            carries=(earlier,),
            results=(last,),
            nodes=tuple(reversed(chain)),
            axes=(),
            shape=(),
            traits=Traits((None,)),
        )
        return self._widened(last, nest, [self._start(earlier, last)], self.b.true)[0]

    def _widened(self, x: Node, nest: Nest, starts: list[Node], runs: Node) -> list[Node]:
        """The batch axes join the nest's own. Those of a sum go inside, where they can."""
        spread, writes = self._spread, [y for y in nest.nodes if y.writes]
        summed = spread.summed_inside(x, nest)

        def is_blended(write: Node) -> bool:
            is_readable = write.op is Op.STORE and not spread.is_result(write)
            return (
                is_readable and bool(nest.axes and spread.of(write.args[1])) and is_parallel(nest)
            )

        def step(positions: Sequence[Node], carries: list[Node]) -> list[Node]:
            self.known.update(zip(nest.variables, (*positions, *carries), strict=True))
            for write in filter(spread.is_result, writes) if summed else ():
                self._made(index_of(write))
                self.known[write] = self.write(write, self._total(summed, *write.args[1:3]))
            for write in filter(is_blended, writes):
                self._made(write.args)
                self.known[write] = self.write(write, self._blended(write))
            return self._made(nest.results)

        kept = tuple(d for d in spread.of(x) if d not in summed)
        return self._over(kept, nest.shape, starts, step, runs)

    def _blended(self, write: Node) -> Node:
        """The entry after a store under an item's mask. That would branch for each vector."""
        buffer, mask, value, *index = self.values(write.args)
        return self.b.select(mask, value, self.b.load(buffer, self._index(write, index)))

    def _total(self, axes: Axes, mask: Node, term: Node) -> Node:
        """Over items. If the term is a product, they become part of the side that it sums."""
        b, zero = self.b, self.b.const(0, term.dtype)
        is_open = mask.op is Op.CONST and term not in self.known
        if is_open and term.op is Op.ADD and has_product(term):
            return b(Op.ADD, *(self._total(axes, mask, x) for x in term.args))
        fold, pairs = (sum_behind(term), factors(term)) if is_open else (None, [])

        def step(positions: Sequence[Node], totals: list[Node]) -> list[Node]:
            if fold:
                self._made(fold.args)
                return self.step(fold, positions, totals)
            (total,) = totals
            if not pairs:
                counts, x = self._made([mask, term])
                return [b(Op.ADD, total, b.select(counts, x, zero))]
            for pair in pairs:
                total = b(Op.FMA, *self._made(pair), total)
            return [total]

        return self._over(axes, fold.attr.shape if fold else (), [zero], step, fold=Op.ADD)[0]
