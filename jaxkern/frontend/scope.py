"""What the rules build with: arrays, loops over them, and buffers. It chooses each strategy."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern.errors import Unsupported
from jaxkern.frontend import elements
from jaxkern.frontend.arrays import SELECTED_ENTRIES, Array, Filled, Map, Stored, Unrolled, table
from jaxkern.frontend.elements import KEY, Element, lane_dtype, part_count, parts
from jaxkern.frontend.steps import Block
from jaxkern.frontend.updates import Update, Write, Writes
from jaxkern.ir import indices
from jaxkern.ir.attributes import Traits
from jaxkern.ir.builder import Builder
from jaxkern.ir.formulas import Formula
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import I32, Op

# One item gains nothing from a loop longer than this: XLA shares such an array among its threads.
MAX_ENTRIES = 2**26
# Up to each size, the cost from which a formula is stored and not computed again. A longer array in
# scratch is further from the core, and the longest would take megabytes for each lane.
_WORTH_STORING = ((2**13, 12), (2**16, 200), (math.inf, 4000))
# The same for an item that is alone. Merging its nests afterwards undoes a needless store.
_WORTH_STORING_ALONE = ((2**16, 2), (2**18, 6), (math.inf, 24))
# And for its array that is vast, whose longest would take gigabytes.
_WORTH_STORING_VAST = ((2**22, 200), (math.inf, 4000))
# It also stores one that would cost this much to compute again for all its readers but the first.
_WORTH_SPARING = 14
# An array of this many entries, and this many times those that it is made from, is never stored.
_VAST, EXPANSION = 2**18, 16
# Unless a loop reads it in each step, and it has at most this many, which the last cache holds.
_MOST_INVARIANT = 2**22
# An item that is alone has vectors along an axis this long.
VECTOR_AXIS = 5
# A loop over an array takes its last axes whole, up to this many entries or operations in a step.
_STEP_ENTRIES, _STEP_COST = 16, 200

# This many neighbouring entries of an item are loaded or stored for about the cost of one.
NEIGHBOURS = 4

Body = Callable[[Index, list[Node]], Sequence[Node]]


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where in the program the expansion stands.

    Attributes:
      active: the lanes that really run this code. Only they may keep a loop going.
      small: the most entries that an array may have and be unrolled.
      row_length: that of the row, if the program has one.
      platform: the one that the graph is for, as `lax.platform_dependent` names it.
      pulls: the rule must give its results as formulas, whatever their size. See `rows.py`.
      alone: it has the lanes to itself, and its long arrays are made by nests.
      is_joined: it is to be one with other items, and so goes in step with them as in a lane.
      repeats: as in `Program`.
      extremes: the maxima and minima that have been made, by what each is of.
      expand: turns a block into nodes; rules for control flow recurse through it.
    """

    b: Builder
    active: Node
    small: int
    row_length: int | None
    platform: str
    expand: Callable[[Scope, Block, Sequence[Array]], list[Array]]
    alone: bool = False
    is_joined: bool = False
    repeats: bool = False
    pulls: bool = False
    extremes: dict[Hashable, Array] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> Scope:
        return dataclasses.replace(self, **changes)

    def run(self, block: Block, args: Sequence[Array], active: Node | None = None) -> list[Array]:
        return self.expand(self.replace(active=active or self.active, pulls=False), block, args)

    def unrolls(self, shape: Shape) -> bool:
        size = math.prod(shape)
        has_vectors = self.alone and size and max(shape, default=0) >= VECTOR_AXIS
        return size <= self.small and not (self.pulls or has_vectors)

    def in_lane(self) -> Scope:
        """For what one index of a nest computes, in step with the others."""
        return self.replace(alone=False) if self.alone else self

    @property
    def skips(self) -> bool:
        """Whether code that is not `active` is sure not to run. If not, its writes need masks."""
        return self.alone and not self.is_joined

    def is_vast(self, volume: int, footprint: int) -> bool:
        """Whether it is like the array of all pairs of two clouds. Both sizes are as in `Array`."""
        return volume >= max(_VAST, EXPANSION * footprint) and footprint > 0

    def is_unrolled(self, x: Array) -> bool:
        """Whether it is small, and has not been put in scratch to be written to."""
        return self.unrolls(x.shape) and not (isinstance(x, Stored) and x.is_scratch)

    def array(self, like: Any, entry: Callable[[Index], Element], cost: int = 1) -> Array:
        """An array of the shape and dtype of `like`, whose entries are worked out from others."""
        if not self.unrolls(like.shape):
            return self.formula(like, entry, cost)
        return self.unrolled(like, [entry(index) for index in np.ndindex(like.shape)])

    def arrays(
        self, like: Sequence[Any], entries: Callable[[Index], Sequence[Element]], cost: int
    ) -> list[Array]:
        """Several of one shape, which share the work for an index."""
        if self.unrolls(shape := like[0].shape):
            each = [entries(index) for index in np.ndindex(shape)]
            return [self.unrolled(y, [x[k] for x in each]) for k, y in enumerate(like)]
        formula = Formula.of(self.b, shape, lambda i: [p for x in entries(i) for p in parts(x)])
        firsts = itertools.accumulate((part_count(y.dtype) for y in like), initial=0)
        return [Map(self.b, y.dtype, formula, cost, k) for y, k in zip(like, firsts, strict=False)]

    def formula(self, like: Any, entry: Callable[[Index], Element], cost: int = 0) -> Map:
        """As `array`, whatever its size."""
        formula = Formula.of(self.b, like.shape, lambda index: parts(entry(index)))
        return Map(self.b, like.dtype, formula, cost).joined(like.items)

    def view(self, like: Any, x: Array, source: Callable[[Index], Index]) -> Array:
        """An array of entries of `x`. It stays a formula if `x` can be read at any position."""
        if isinstance(x, Filled):
            return Filled(like.shape, x.dtype, x.element)
        is_small = isinstance(x, Unrolled) or math.prod(like.shape) <= 1
        return (self.array if is_small else self.formula)(like, lambda i: x.at(source(i)), 0)

    def unrolled(self, like: Any, entries: Sequence[Element]) -> Array:
        if len(entries) == 1:
            return Filled(like.shape, like.dtype, entries[0])
        return Unrolled(self.b, like.shape, like.dtype, entries)

    def filled(self, like: Any, value: Any) -> Filled:
        return Filled(like.shape, like.dtype, elements.constant(self.b, value, like.dtype))

    def constant(self, value: Any, dtype: np.dtype) -> Array:
        if dtype == KEY:
            with jax.ensure_compile_time_eval():
                value = np.ascontiguousarray(jax.random.key_data(value)).view(KEY)[..., 0]
        lane, values = lane_dtype(dtype), np.asarray(value, dtype)
        if values.size <= 1 or not values.itemsize:
            return self.filled(values, values.flat[0] if values.size else 0)
        if values.size <= max(self.small, SELECTED_ENTRIES):
            return self.unrolled(values, [elements.constant(self.b, x, dtype) for x in values.flat])
        planes = [values.real, values.imag] if dtype.kind == "c" else [values]
        planes = [values[name] for name in dtype.names] if dtype.names else planes
        return Stored(self.b, dtype, [table(self.b, x.astype(lane, copy=False)) for x in planes])

    def for_each(self, shape: Shape, start: Sequence[Node], body: Body, cost: int) -> list[Node]:
        """Carries nodes through every index of a shape, in order. `cost` is that of one index."""
        size = math.prod(shape)
        if size > MAX_ENTRIES:
            raise too_long(size)
        if size <= 1 or (size <= self.small and size * cost <= self.small * _STEP_COST // 8):
            return _in_turn(shape, start, body)
        most = min(_STEP_ENTRIES, self.small, max(_STEP_COST // max(cost, 1), 1))

        def from_axis(prefix: Index, carry: Sequence[Node]) -> list[Node]:
            rest = shape[len(prefix) :]
            if math.prod(rest) <= most:
                return _in_turn(rest, carry, lambda index, carry: body(prefix + index, carry))
            if rest[0] == 1:
                return from_axis((*prefix, 0), carry)
            width = NEIGHBOURS if math.prod(rest[1:]) == 1 and most >= _STEP_ENTRIES else 1
            return self.counted(
                rest[0], width, carry, lambda i, carry: from_axis((*prefix, i), carry)
            )

        return from_axis((), start)

    def for_all(
        self,
        shape: Shape,
        start: Sequence[Node],
        body: Body,
        cost: int,
        traits: Traits | None = None,
    ) -> list[Node]:
        """As `for_each`, for steps that a `Nest` can stand for. By default it carries buffers."""
        if not self.alone or self.unrolls(shape):
            return self.for_each(shape, start, body, cost)
        if (size := math.prod(shape)) > np.iinfo(I32).max:
            raise too_long(size)

        def step(axes: Sequence[Node], carries: list[Node]) -> Sequence[Node]:
            rest = iter(axes)
            return body(tuple(0 if n == 1 else next(rest) for n in shape), carries)

        sizes, traits = tuple(n for n in shape if n != 1), traits or Traits((None,) * len(start))
        return self.b.nest(sizes, self.active, start, step, traits)

    def masked(self, shape: Shape, mask: Node) -> tuple[Scope, Node]:
        """Where to go through a shape under a mask, and the mask that its writes still need."""
        if self.skips and not self.unrolls(shape):
            return self.replace(active=self.b(Op.AND, self.active, mask)), self.b.true
        return self, mask

    def count(self, steps: Node) -> Node:
        """That of a loop. An item alone skips the loops of a branch that it does not take."""
        return (
            self.b.select(self.active, steps, self.b.const(0, steps.dtype)) if self.skips else steps
        )

    def counted(
        self,
        count: int,
        width: int,
        carry: Sequence[Node],
        body: Callable[[Position, list[Node]], list[Node]],
    ) -> list[Node]:
        """A loop that takes `width` positions in each turn."""
        b, (turns, left) = self.b, divmod(count, width)

        def several(first: Position, many: int, carry: Sequence[Node]) -> list[Node]:
            return _in_turn(
                (many,), carry, lambda k, carry: body(indices.plus(b, first, *k), carry)
            )

        def turn(i: Node, carry: list[Node]) -> list[Node]:
            return several(indices.times(b, i, width), width, carry)

        if turns == 1:
            return several(0, count, carry)
        return several(count - left, left, b.for_loop(b.const(turns, I32), carry, turn))

    def buffers(self, op: Op, like: Any) -> list[Node]:
        """New ones for an array: `Op.EMPTY` or `Op.ZEROS`."""
        if (size := math.prod(like.shape)) > MAX_ENTRIES:
            raise too_long(size)
        return [self.b.node(op, lane_dtype(like.dtype), shape=like.shape)] * part_count(like.dtype)

    def put(
        self, op: Op, buffers: Sequence[Node], index: Index, mask: Node, element: Element
    ) -> list[Node]:
        """The buffers after one `Op.STORE` or `Op.ACCUMULATE`."""
        index_nodes = indices.nodes(self.b, index)
        pairs = zip(buffers, parts(element), strict=True)
        return [self.b.write(op, buffer, mask, x, index_nodes) for buffer, x in pairs]

    def write(self, op: Op, buffers: Sequence[Node], writes: Writes, mask: Node) -> list[Node]:
        scope, mask = self.masked(writes.shape, mask)

        def body(index: Index, buffers: list[Node]) -> list[Node]:
            position, wanted, element = writes.at(self.b, index)
            return self.put(op, buffers, position, self.b(Op.AND, mask, wanted), element)

        return scope.for_all(writes.shape, buffers, body, writes.cost + 4)

    def writes(self, shape: Shape, write: Callable[[Index], Write], cost: int) -> Writes:
        return Writes.of(self.b, shape, write, cost)

    def whole(self, x: Array) -> Writes:
        """Each entry of an array, to its own place."""
        return self.writes(x.shape, lambda index: (index, self.b.true, x.at(index)), x.cost)

    def stored(self, x: Array) -> Stored:
        """The array in scratch."""
        while isinstance(x, Update):
            x = x.whole
        if isinstance(x, Stored) and x.is_scratch:
            return x
        if isinstance(x, Filled) and x.is_zero:
            return Stored(self.b, x.dtype, self.buffers(Op.ZEROS, x))
        buffers = self.write(Op.STORE, self.buffers(Op.EMPTY, x), self.whole(x), self.b.true)
        made = Stored(self.b, x.dtype, buffers).joined(x.items)
        made.is_blocked = x.is_blocked
        return made

    def plus_terms(self, x: Array, terms: Sequence[Writes]) -> Stored:
        """`x` with the terms added in place."""
        x = self.stored(x)
        buffers: Sequence[Node] = x.buffers
        for term in terms:
            buffers = self.write(Op.ACCUMULATE, buffers, term, self.active)
        return Stored(self.b, x.dtype, buffers)

    def settled(self, x: Array) -> Array:
        """The array, with no formula left to go through."""
        return self.unrolled(x, x.entries()) if self.unrolls(x.shape) else self.stored(x)

    def reusable(self, x: Array, readings: int = 4) -> Array:
        """The array, for a reader that takes each entry several times."""
        is_vast = self.is_vast(x.volume, x.footprint)
        ladder: Sequence[tuple[float, int]]
        ladder = _WORTH_STORING_ALONE if self.alone and not is_vast else _WORTH_STORING
        if self.alone and is_vast and not x.is_blocked:
            ladder = _WORTH_STORING_VAST
        worth = next(cost for size, cost in ladder if x.volume <= size or x.is_blocked)
        spares = self.alone and x.cost * (readings - 1) > (worth if is_vast else _WORTH_SPARING)
        is_endless = self.alone and is_vast and x.volume > MAX_ENTRIES
        is_stored = (x.cost > worth or spares) and not (self.pulls or is_endless)
        return self.settled(x) if is_stored else x

    def invariant(self, x: Array) -> Array:
        """The array, for a loop that reads it in each step."""
        is_worth = (
            self.alone and x.cost > _WORTH_STORING_ALONE[0][1] and x.volume <= _MOST_INVARIANT
        )
        return self.settled(x) if is_worth else self.reusable(x)


def _in_turn(shape: Shape, carry: Sequence[Node], body: Body) -> list[Node]:
    for index in np.ndindex(shape):
        carry = body(index, list(carry))
    return list(carry)


def too_long(size: int) -> Unsupported:
    return Unsupported(
        f"one item goes through an array of {size:,} entries, and {MAX_ENTRIES:,} is the most",
        "make that array's axis a batch axis, or compute it outside",
    )
