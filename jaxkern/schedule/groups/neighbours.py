"""Finds the gathers, and the scatters, that touch neighbouring entries in each lane.

A few of those are together one transposition in registers.
"""

import collections
import itertools
from collections.abc import Collection, Sequence

from jaxkern.ir.graph import Graph, Node
from jaxkern.ir.offsets import offset_of
from jaxkern.ir.ops import Op
from jaxkern.schedule.groups.dependence import index_of


class Neighbours:
    def __init__(self, graph: Graph, varying: Collection[Node]) -> None:
        self._loads: dict[tuple[Node, int], list[Node]] = collections.defaultdict(list)
        self._users: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for x in graph.every:
            if x.op is Op.LOAD and x in varying:
                self._loads[x.args[0], x.level].append(x)
            for buffer in (y for y in x.args if y.op is Op.STORE):
                self._users[buffer].append(x)
        results = (y for x in graph.every if x.region for y in x.attr.results)
        for buffer in (x for x in (*results, *graph.roots) if x.op is Op.STORE):
            self._users[buffer].append(None)

    def of_load(
        self, x: Node, strides: Sequence[int], most: int, done: Collection[object]
    ) -> list[Node]:
        """A run that has it, in the order of memory."""
        if most == 1:
            return [x]
        own = offset_of(index_of(x), strides).constant
        others = (y for y in self._loads[x.args[0], x.level] if y not in done)
        places, first = _places(x, list(others), strides) | {own: x}, own
        while first - 1 in places:
            first -= 1
        first += (own - first) // most * most
        return [
            places[k] for k in itertools.takewhile(places.__contains__, range(first, first + most))
        ]

    def of_store(self, x: Node, strides: Sequence[int], most: int) -> list[Node]:
        """It and those that follow, in the order of memory. Nothing sees the array in between."""
        chain = [x]
        while len(chain) < most and len(users := self._users[chain[-1]]) == 1:
            y = users[0]
            if not y or (y.op, y.args[1], y.level) != (Op.STORE, x.args[1], x.level):
                break
            chain.append(y)
        while len(places := _places(x, chain, strides)) < len(chain) or max(places) - min(
            places
        ) >= len(chain):
            chain.pop()
        return [places[k] for k in sorted(places)]


def _places(like: Node, accesses: Sequence[Node], strides: Sequence[int]) -> dict[int, Node]:
    """Those whose offsets differ from its own only in their constants, by those."""
    terms = set(offset_of(index_of(like), strides).terms)
    offsets = ((offset_of(index_of(x), strides), x) for x in accesses)
    return {offset.constant: x for offset, x in offsets if set(offset.terms) == terms}
