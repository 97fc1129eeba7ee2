"""Tells from a graph which buffer another was made from, and in which lanes the two may differ."""

from collections.abc import Iterator

from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op


def _before(buffer: Node) -> Node | None:
    """The buffer that a write, or a loop that carries it, started from."""
    if buffer.op is Op.GET:
        return buffer.args[0].starts[buffer.attr]
    return buffer.args[0] if buffer.writes else None


def first_version(buffer: Node) -> Node:
    """An empty buffer, or the carry of a loop that is still open."""
    while earlier := _before(buffer):
        buffer = earlier
    return buffer


def same_outside(buffer: Node, lanes: Node) -> Iterator[Node]:
    """It, and each earlier version that it equals in all but these lanes."""
    return _same_outside(buffer, frozenset([lanes]))


def _same_outside(buffer: Node, masks: frozenset[Node]) -> Iterator[Node]:
    """Each of `masks` holds only in those lanes."""
    yield buffer
    while (earlier := _before(buffer)) and _keeps_the_rest(buffer, masks):
        yield (buffer := earlier)


def _keeps_the_rest(buffer: Node, masks: frozenset[Node]) -> bool:
    if buffer.op is not Op.GET:
        return _is_within(buffer.args[1], masks)
    loop, k = buffer.args[0], buffer.attr
    if _is_within(loop.args[0], masks):
        # A nest, or a counted loop, then does not run at all. Any other runs for some other lane.
        if loop.op is not Op.WHILE:
            return True
        masks |= {loop.attr.head}
    return loop.attr.carries[k] in _same_outside(loop.attr.results[k], masks)


def _is_within(x: Node, masks: frozenset[Node]) -> bool:
    """Whether a mask is off, or a number of steps is 0, wherever all of `masks` are off."""
    seen, pending = set[Node](), [x]
    while pending:
        if (x := pending.pop()) in masks:
            return True
        is_count = x.op is Op.SELECT and x.args[2].op is Op.CONST and not x.args[2].attr
        if x not in seen and (x.op is Op.AND or is_count):
            seen.add(x)
            pending += x.args[: 1 if is_count else 2]
    return False
