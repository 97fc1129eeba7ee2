"""Evaluates graph nodes on one block, loops and branches included."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.gpu.block import Block
from jaxkern.gpu.buffers import Buffers
from jaxkern.gpu.folds import Fold, anywhere
from jaxkern.gpu.machine import Machine
from jaxkern.gpu.values import aligned, spread
from jaxkern.ir.graph import Node, Shape, flattened, ordered
from jaxkern.ir.ops import Op


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The values known so far.

    Attributes:
      refs: the array of each of the task's sources, tables, outputs and storages.
      known: a region's entry is the list of its results, and a buffer's is None.
    """

    machine: Machine
    block: Block
    refs: Mapping[Any, Any]
    known: dict[Node, Any] = dataclasses.field(default_factory=dict)

    def inside(self, block: Block | None = None) -> Lanes:
        """A scope for the body of a loop or branch, whose values must not leak out."""
        return Lanes(self.machine, block or self.block, self.refs, dict(self.known))

    def values(self, roots: Iterable[Node]) -> list[Array]:
        roots, memory = list(roots), self.block.tiling.task.memory
        for node in ordered(roots, lambda x: x in self.known or x in self.refs, memory.after):
            for copy in memory.opening.get(node, ()):
                self._buffers.copy(copy)
            args = list(map(self._read, node.args))
            if evaluate := EVALUATED.get(node.op):
                self.known[node] = evaluate(self, node, *args)
            else:
                self.known[node] = self.machine.apply(node, *aligned(*args))
        return list(map(self._read, roots))

    @property
    def _buffers(self) -> Buffers:
        return Buffers(self.machine, self.block, self.refs)

    @property
    def _ones(self) -> Shape:
        return (1,) * len(self.block.tiling.groups)

    def _read(self, node: Node) -> Any:
        if node.shape:
            return None
        if node not in self.known:
            shape = self.block.tiling.task.sources[node]
            offsets, real = self.block.offsets(shape), self.block.real(self.block.spanned(shape))
            mask = None if real is None else spread(real, offsets.shape)
            loaded = self.machine.load(self.refs[node], offsets, mask)
            self.known[node] = self.machine.convert(loaded, node.dtype)
        return self.known[node]

    def _constant(self, value: Any) -> Array:
        return self.machine.constant(self._ones, value)

    def _length(self, node: Node) -> Array:
        length = math.prod(self.block.tiling.task.row.values())
        return self._constant(np.asarray(length).astype(node.dtype)[()])

    def _index(self, node: Node) -> Array:
        task = self.block.tiling.task
        row = tuple(task.row.get(d, 1) for d in range(len(task.shape)))
        return self.machine.convert(self.block.offsets(row), node.dtype)

    def _load(self, node: Node, _: None, *index: Array) -> Array:
        return self._buffers.of(node.args[0]).load(index, node.dtype)

    def _write(self, node: Node, _: None, mask: Array, value: Array, *index: Array) -> None:
        self._buffers.write(node, index, value, None if node.args[1].op is Op.CONST else mask)

    def _real(self, x: Array) -> Array | None:
        block = self.block.tiling.block
        return self.block.real(g for g, n in enumerate(x.shape) if n == block[g])

    def _any(self, mask: Array) -> Array:
        return anywhere(self.machine, mask, self._real(mask))

    def _most(self, counts: Array) -> Array:
        fold = Fold(self.machine, Op.MAX, counts.dtype)
        return fold.scalar(fold.terms(counts, self._real(counts)))

    def _loop(self, node: Node, *args: Any) -> list[Array | None]:
        region, memory = node.attr, self.block.tiling.task.memory
        variables = (region.head, *region.carries)
        shapes = self._carry_shapes(node, args)

        def settled(values: Sequence[Any]) -> list[Any]:
            return [
                None if x is None else spread(x, s) for x, s in zip(values, shapes, strict=False)
            ]

        def step(carry: Sequence[Any]) -> list[Any]:
            inner = self.inside()
            inner.known.update(zip(variables, carry, strict=True))
            results = inner.values(region.roots)
            for copy in memory.closing.get(node, ()):
                inner._buffers.copy(copy)
            return settled(results if region.test else [carry[0], *results])

        if node.op is Op.WHILE:
            return self.machine.repeat(lambda carry: self._any(carry[0]), step, settled(args))[1:]
        first = node.args[0]
        count = first.attr if first.op is Op.CONST else self._most(args[0])
        return lax.fori_loop(
            first.dtype.type(0),
            count,
            lambda i, carry: step(
                [lax.broadcast(self.machine.convert(i, first.dtype), shapes[0]), *carry]
            )[1:],
            settled(args)[1:],
        )

    def _when(self, node: Node, *args: Any) -> list[Array]:
        results = node.attr.results
        shapes = self._shapes(node, args, {})
        shape = np.broadcast_shapes(*(shapes[x] for x in (node.args[0], *results)))
        return lax.cond(
            self._any(args[0]),
            lambda: [spread(x, shape) for x in self.inside().values(results)],
            lambda: [self.machine.constant(shape, x.dtype.type(0)) for x in results],
        )

    def _shapes(
        self, node: Node, args: Sequence[Any], given: Mapping[Node, Shape]
    ) -> dict[Node, Shape]:
        """No less than the shapes of the values in a region."""
        tiling = self.block.tiling
        shapes = {x: y.shape for x, y in zip(node.args, args, strict=True) if y is not None} | dict(
            given
        )

        def shape(x: Node) -> Shape:
            if x.op is Op.INPUT and x.shape:
                spanned = self.block.spanned(tiling.task.sources[x])
                return tuple(n if g in spanned else 1 for g, n in enumerate(tiling.block))
            return tiling.block if x.is_scratch else shapes.get(x, self._ones)

        for each in node.attr.nodes:
            # A region may read an operand's buffer without having it as an argument.
            inner = [x.args[0] for x in _loads_in(each)]
            shapes[each] = np.broadcast_shapes(self._ones, *map(shape, (*each.args, *inner)))
        return shapes | {x: shape(x) for x in node.attr.roots}

    def _carry_shapes(self, node: Node, args: Sequence[Any]) -> list[Shape]:
        """The least shapes that a loop keeps, so that what all lanes share stays one value."""
        region = node.attr
        variables, following = (
            (region.head, *region.carries),
            (region.test or region.head, *region.results),
        )
        old = [self._ones if x is None else x.shape for x in args[: len(variables)]]
        while True:
            shapes = self._shapes(node, args, dict(zip(variables, old, strict=True)))
            new = [np.broadcast_shapes(s, shapes[x]) for s, x in zip(old, following, strict=True)]
            if new == old:
                return new
            old = new


def _loads_in(node: Node) -> Iterable[Node]:
    return (x for x in flattened(node.region.nodes) if x.op is Op.LOAD) if node.region else ()


# How each operation that needs more than its arguments is evaluated. Those with none are never
# evaluated by themselves. `machine.py` has the others.
EVALUATED: dict[Op, Callable[..., Any] | None] = {
    Op.CONST: lambda lanes, node: lanes._constant(node.attr),
    Op.LENGTH: Lanes._length,
    Op.INDEX: Lanes._index,
    Op.LOAD: Lanes._load,
    Op.STORE: Lanes._write,
    Op.ACCUMULATE: Lanes._write,
    Op.FOR: Lanes._loop,
    Op.WHILE: Lanes._loop,
    Op.WHEN: Lanes._when,
    Op.GET: lambda lanes, node, results: results[node.attr],
    **dict.fromkeys([Op.EMPTY, Op.ZEROS], lambda lanes, node: None),
    **dict.fromkeys([Op.INPUT, Op.PARAM, Op.TABLE, Op.REDUCE]),
}
