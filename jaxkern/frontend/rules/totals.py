"""Running totals."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern.frontend import indices
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import Element, from_parts, lane_dtype, parts, partwise
from jaxkern.frontend.folding import SUM_BLOCK, combine
from jaxkern.frontend.indices import Index, Position
from jaxkern.frontend.rules.composites import block_of
from jaxkern.frontend.rules.elementwise import on_elements
from jaxkern.frontend.rules.reductions import TOTALS, identity_of, lines_links, register_total
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op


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
    in_blocks = op in (Op.ADD, None) and lane.kind == "f" and length > 2 * SUM_BLOCK
    if op is Op.ADD and lane.kind == "f":
        start = partwise(lambda _: b.const(-0.0, lane), start)
    width = len(parts(start))

    def run(
        index: Index, first: Position, count: int, earlier: Element, buffers: list[Node]
    ) -> list[Node]:
        """The total of some terms, which meet each other before earlier ones; and the buffers."""

        def advance(counter: Index, nodes: list[Node]) -> list[Node]:
            here = place(index, indices.plus(b, first, *counter))
            recent = merge(from_parts(nodes[:width]), x.at(here))
            total = merge(earlier, recent) if in_blocks else recent
            return [*parts(recent), *scope.put(Op.STORE, nodes[width:], here, b.true, total)]

        return scope.for_each((count,), [*parts(start), *buffers], advance, x.cost + 4)

    whole = length - length % SUM_BLOCK if in_blocks else 0

    def runs(
        index: Index, first: Position, stride: int, earlier: Element, buffers: list[Node]
    ) -> list[Node]:
        """The same for up to `SUM_BLOCK` pieces of `stride` terms each."""
        if stride == 1:
            return run(index, first, SUM_BLOCK, earlier, buffers)

        def piece(i: Node, nodes: list[Node]) -> list[Node]:
            so_far, begin = from_parts(nodes[:width]), indices.plus(b, first, b(Op.MUL, i, stride))
            nodes = runs(index, begin, stride // SUM_BLOCK, merge(earlier, so_far), nodes[width:])
            return [*parts(merge(so_far, from_parts(nodes[:width]))), *nodes[width:]]

        left, _ = indices.divide(b, indices.minus(b, whole + stride - 1, first), stride)
        count = b(Op.MIN, indices.node(b, left), SUM_BLOCK)
        return b.for_loop(count, [*parts(start), *buffers], piece)

    def line(index: Index, buffers: list[Node]) -> list[Node]:
        stride = SUM_BLOCK
        while stride * SUM_BLOCK < whole:
            stride *= SUM_BLOCK
        nodes = runs(index, 0, stride, start, buffers)
        return run(index, whole, length - whole, from_parts(nodes[:width]), nodes[width:])[width:]

    buffers = scope.for_each(others, scope.buffers(Op.EMPTY, result), line, length * (x.cost + 8))
    return Stored(b, x.dtype, buffers)


for _name, _running in {**TOTALS, "logsumexp": None}.items():
    register_total(
        f"cum{_name}",
        _running,
        _cumulative,
        params=("axis", "reverse"),
        links=lambda step: lines_links(step, step.params["axis"]),
    )
