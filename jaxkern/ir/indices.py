"""Positions in an array. One that is known is an int, which makes no node."""

from collections.abc import Sequence

from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.ops import I32, Op

Position = int | Node
Index = tuple[Position, ...]


def known(i: Position) -> Position:
    return int(i.attr) if isinstance(i, Node) and i.op is Op.CONST else i


def node(b: Builder, i: Position) -> Node:
    return i if isinstance(i, Node) else b.const(i, I32)


def nodes(b: Builder, index: Index) -> list[Node]:
    return [node(b, i) for i in index]


def plus(b: Builder, i: Position, j: Position) -> Position:
    if not (isinstance(i, Node) or isinstance(j, Node)):
        return i + j
    return known(b(Op.ADD, i, j) if isinstance(i, Node) else b(Op.ADD, j, i))  # type: ignore[arg-type]


def times(b: Builder, i: Position, n: int) -> Position:
    return b(Op.MUL, i, n) if isinstance(i, Node) else i * n


def minus(b: Builder, n: int, i: Position) -> Position:
    return b(Op.SUB, b.const(n, i.dtype), i) if isinstance(i, Node) else n - i


def divide(b: Builder, i: Position, n: int) -> tuple[Position, Position]:
    """The quotient and the remainder of a position that is not negative."""
    if not isinstance(i, Node):
        return divmod(i, n)
    if n == 1:
        return i, 0
    whole = b(Op.DIV, i, n) if n & (n - 1) else b(Op.SHR, i, n.bit_length() - 1)
    return whole, b(Op.SUB, i, b(Op.MUL, whole, n))


def ravel(b: Builder, index: Sequence[Position], shape: Shape) -> Position:
    flat: Position = 0
    for i, size in zip(index, shape, strict=True):
        flat = plus(b, times(b, flat, size), i)
    return flat


def unravel(b: Builder, flat: Position, shape: Shape) -> Index:
    index = []
    for size in reversed(shape[1:]):
        flat, rest = divide(b, flat, size)
        index.append(rest)
    return (flat, *reversed(index)) if shape else ()


def clamped(b: Builder, i: Position, last: int) -> Position:
    """The nearest position from 0 to `last`, for a value of any integer type."""
    if not isinstance(i, Node):
        return min(max(i, 0), last)
    return known(b.cast(b.clamp(i, last), I32)) if last else 0


def fitted(b: Builder, i: Position, last: int) -> Position:
    """The same for a position, where what is read from beyond the ends will not be used."""
    return known(b.fit(i, last)) if isinstance(i, Node) and last else clamped(b, i, last)


def within(b: Builder, i: Position, last: int) -> Node:
    """Whether a value of any integer type is from 0 to `last`."""
    if not isinstance(i, Node):
        return b.true if 0 <= i <= last else b.false
    low, high = b.range_of(i)
    above = b.true if low >= 0 else b(Op.LE, b.const(0, i.dtype), i)
    return above if high <= last else b(Op.AND, above, b(Op.LE, i, last))


def equal(b: Builder, one: Index, other: Index) -> Node:
    mask = b.true
    for i, j in zip(one, other, strict=True):
        if isinstance(i, Node) or isinstance(j, Node):
            mask = b(Op.AND, mask, b(Op.EQ, node(b, i), node(b, j)))
        elif i != j:
            return b.false
    return mask


def replaced(index: Index, axis: int, i: Position) -> Index:
    return (*index[:axis], i, *index[axis + 1 :])


def inserted(index: Index, axis: int, i: Position) -> Index:
    return (*index[:axis], i, *index[axis:])


def without(index: Index, axis: int) -> Index:
    return (*index[:axis], *index[axis + 1 :])
