"""An entry's place in memory, as a sum that shows which entries are neighbours."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op


class Offset(NamedTuple):
    """A constant, plus some multiples of nodes."""

    terms: tuple[tuple[Node, int], ...]
    constant: int


def offset_of(index: Sequence[Node], strides: Sequence[int], start: int = 0) -> Offset:
    """An index is in range. The sums that made it, of clamped values and counters, never wrap."""
    terms: dict[Node, int] = collections.defaultdict(int)
    pending = list(zip(index, strides, strict=True))
    while pending:
        node, factor = pending.pop()
        if node.op is Op.CONST:
            start += factor * int(node.attr)
        elif node.op in (Op.ADD, Op.SUB):
            pending += [
                (node.args[0], factor),
                (node.args[1], factor if node.op is Op.ADD else -factor),
            ]
        elif node.op is Op.MUL and node.args[1].op is Op.CONST:
            pending.append((node.args[0], factor * int(node.args[1].attr)))
        else:
            terms[node] += factor
    return Offset(tuple(terms.items()), start)


def runs(offsets: dict[Node, Offset], longest: int) -> list[list[Node]]:
    """Cuts accesses, in their order, into runs of neighbouring entries."""
    found: list[list[Node]] = []
    for node, offset in offsets.items():
        last = offsets[found[-1][-1]] if found else None
        if last and len(found[-1]) < longest and offset == (last.terms, last.constant + 1):
            found[-1].append(node)
        else:
            found.append([node])
    return [run for run in found if len(run) > 1]
