"""A carry's new array and its old one swap places at the end of a step, so nothing is copied."""

import dataclasses

from jaxkern.ir.graph import Node
from jaxkern.ir.memory import Copy, Memory, Storage


@dataclasses.dataclass(frozen=True)
class Closing:
    """What ends a step.

    Attributes:
      moves: each storage that changes its place, and the one whose place it takes.
      copies: what is left to do after that, such as for two carries that become one array.
    """

    moves: dict[Storage, Storage]
    copies: list[Copy]


class Swaps:
    """Attributes:
    closings: that of each loop.
    rings: for each storage that moves, all those that it may trade places with.
    """

    def __init__(self, memory: Memory) -> None:
        self.closings = {
            loop: _closing(loop, memory) for loop, flows in memory.flows.items() if flows
        }
        self.rings: dict[Storage, list[Storage]] = {}
        for a, b in (pair for x in self.closings.values() for pair in x.moves.items()):
            ring = list(dict.fromkeys([*self.rings.get(a, [a]), *self.rings.get(b, [b])]))
            self.rings.update(dict.fromkeys(ring, ring))


def _closing(loop: Node, memory: Memory) -> Closing:
    flows, holders = memory.flows[loop], dict[Storage, Storage]()
    for x in flows:
        if isinstance(source := x.source, Storage):
            is_made_here = memory.levels[source] >= loop.attr.variables[0].level
            if is_made_here or any(y.to is source for y in flows):
                holders.setdefault(source, x.to)
    moves = {to: source for source, to in holders.items()}
    for end in [x for x in holders if x not in moves]:
        first = end
        while first in holders:
            first = holders[first]
        moves[end] = first
    rest = (x for x in flows if x.to not in holders.values())
    return Closing(moves, [Copy(x.to, holders.get(x.source, x.source)) for x in rest])  # type: ignore[arg-type]
