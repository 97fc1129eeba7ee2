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

_Terms = frozenset[tuple[Node, int]]


class Neighbours:
    def __init__(self, graph: Graph, varying: Collection[Node]) -> None:
        self._loads: dict[tuple[Node, int], list[Node]] = collections.defaultdict(list)
        # Those loads again, by the terms of their offsets and then by the constants.
        self._alike: dict[tuple[Node, int], dict[_Terms, dict[int, Node]]] = {}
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
        if (key := (x.args[0], x.level)) not in self._alike:
            self._alike[key] = _by_terms(self._loads[key], strides)
        offset = offset_of(index_of(x), strides)
        alike, own = self._alike[key].get(frozenset(offset.terms), {}), offset.constant
        places, first = {k: y for k, y in alike.items() if y not in done} | {own: x}, own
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
        while True:
            places = _places(chain, strides)
            if len(places) == len(chain) > max(places) - min(places):
                return [places[k] for k in sorted(places)]
            chain.pop()


def _by_terms(accesses: Sequence[Node], strides: Sequence[int]) -> dict[_Terms, dict[int, Node]]:
    found: dict[_Terms, dict[int, Node]] = {}
    for x in accesses:
        offset = offset_of(index_of(x), strides)
        found.setdefault(frozenset(offset.terms), {})[offset.constant] = x
    return found


def _places(chain: Sequence[Node], strides: Sequence[int]) -> dict[int, Node]:
    """Those whose offsets differ from the first one's only in their constants, by those."""
    return next(iter(_by_terms(chain, strides).values()))
