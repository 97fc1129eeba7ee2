"""Running totals."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import Element, from_parts, lane_dtype, parts, partwise
from jaxkern.frontend.folding import SUM_BLOCK, combine
from jaxkern.frontend.rules.composites import block_of
from jaxkern.frontend.rules.elementwise import on_elements
from jaxkern.frontend.rules.reductions import TOTALS, identity_of, lines_links, register_total
from jaxkern.frontend.scope import VECTOR_AXIS, Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir import indices
from jaxkern.ir.attributes import Traits
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import BOOL, Op

# Along a vector, the terms of a block meet in a tree, so it can be longer.
_VECTOR_BLOCK = 4 * SUM_BLOCK
# With this many lines, vectors run across them, unless they lie along the last axis.
_MANY_LINES = 32


def _logaddexp(x: Any, y: Any) -> Any:
    return jnp.logaddexp(x, y)


def _cumulative(op: Op | None, scope: Scope, step: Step, x: Array) -> Array:
    """Running totals by `op`; for None, by `logaddexp`."""
    b, axis, result = scope.b, step.params["axis"], step.output
    length, lane = x.shape[axis], lane_dtype(x.dtype)

    def merge(total: Element, element: Element) -> Element:
        if op is None:
            return on_elements(scope, block_of(_logaddexp, (lane, lane)), [total, element])[0]
        return combine(b, op, total, element)

    def place(others: Index, i: Position) -> Index:
        i = indices.minus(b, length - 1, i) if step.params["reverse"] else i
        return indices.inserted(others, axis, i)

    others = (*x.shape[:axis], *x.shape[axis + 1 :])
    if scope.unrolls(x.shape):
        totals: dict[Index, Element] = {}
        for index in np.ndindex(others):
            total = None
            for here in (place(index, i) for i in range(length)):
                total = totals[here] = merge(total, x.at(here)) if total else x.at(here)
        return scope.array(result, totals.__getitem__)

    start = identity_of(scope, op or Op.MAX, x.dtype)
    is_nest = scope.alone and op is not None and not (op is Op.MUL and x.dtype.kind == "c")
    block = _VECTOR_BLOCK if is_nest else SUM_BLOCK
    in_blocks = op in (Op.ADD, None) and lane.kind == "f" and length > max(2 * SUM_BLOCK, block)
    if op is Op.ADD and lane.kind == "f":
        start = partwise(lambda _: b.const(-0.0, lane), start)
    width, inner = len(parts(start)), scope if is_nest else scope.in_lane()
    fold = op and (elements.on_bool(op) if lane == BOOL else op)
    traits = Traits((fold,) * width + (None,) * width, is_running=True)

    def layer(counter: Index, buffers: list[Node]) -> list[Node]:
        """One step of all the lines."""

        def entry(index: Index, buffers: list[Node]) -> list[Node]:
            i = indices.node(b, counter[0])
            before = place(index, indices.known(b(Op.MAX, b(Op.SUB, i, 1), 0)))
            total = elements.choose(
                b, b(Op.EQ, i, 0), start, Stored(b, x.dtype, buffers).at(before)
            )
            here = place(index, counter[0])
            return scope.put(Op.STORE, buffers, here, b.true, merge(total, x.at(here)))

        return scope.for_all(others, buffers, entry, x.cost + 8)

    is_across = math.prod(x.shape[axis + 1 :]) > 1 or length < 2 * VECTOR_AXIS
    if scope.alone and is_across and length <= 2 * SUM_BLOCK and math.prod(others) >= _MANY_LINES:
        steps = scope.replace(small=1).for_each(
            (length,), scope.buffers(Op.EMPTY, result), layer, 1
        )
        return Stored(b, x.dtype, steps)

    def run(
        index: Index, first: Position, count: int, earlier: Element, buffers: list[Node]
    ) -> list[Node]:
        """The total of some terms, which meet each other before earlier ones; and the buffers."""

        def advance(counter: Index, nodes: list[Node]) -> list[Node]:
            here = place(index, indices.plus(b, first, *counter))
            recent = merge(from_parts(nodes[:width]), x.at(here))
            total = merge(earlier, recent) if in_blocks else recent
            return [*parts(recent), *scope.put(Op.STORE, nodes[width:], here, b.true, total)]

        return inner.for_all((count,), [*parts(start), *buffers], advance, x.cost + 4, traits)

    whole = length - length % block if in_blocks else 0

    def runs(
        index: Index, first: Position, stride: int, earlier: Element, buffers: list[Node]
    ) -> list[Node]:
        """The same for up to `SUM_BLOCK` pieces of `stride` terms each."""
        if stride < block:
            return run(index, first, block, earlier, buffers)

        def piece(i: Node, nodes: list[Node]) -> list[Node]:
            so_far, begin = from_parts(nodes[:width]), indices.plus(b, first, b(Op.MUL, i, stride))
            nodes = runs(index, begin, stride // SUM_BLOCK, merge(earlier, so_far), nodes[width:])
            return [*parts(merge(so_far, from_parts(nodes[:width]))), *nodes[width:]]

        left, _ = indices.divide(b, indices.minus(b, whole + stride - 1, first), stride)
        count = b(Op.MIN, indices.node(b, left), SUM_BLOCK)
        return b.for_loop(count, [*parts(start), *buffers], piece)

    def line(index: Index, buffers: list[Node]) -> list[Node]:
        stride = block
        while stride * SUM_BLOCK < whole:
            stride *= SUM_BLOCK
        nodes = runs(index, 0, stride, start, buffers)
        return run(index, whole, length - whole, from_parts(nodes[:width]), nodes[width:])[width:]

    buffers = scope.for_all(others, scope.buffers(Op.EMPTY, result), line, length * (x.cost + 8))
    return Stored(b, x.dtype, buffers)


for _name, _running in {**TOTALS, "logsumexp": None}.items():
    register_total(
        f"cum{_name}",
        _running,
        _cumulative,
        params=("axis", "reverse"),
        links=lambda step: lines_links(step, step.params["axis"]),
    )
