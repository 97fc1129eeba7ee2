"""Gathers steps into pieces, each of which can be one kernel of a single item.

A region needs an axis that passes through all its steps, and a piece needs none. Its steps are
those of one depth that touch each other. A depth ends at any step that is left out, so no path
leaves a piece and returns. A broadcast or an exact constant is free: each reader has its own copy.
"""

import collections
import graphlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from jaxkern.cpu import TARGET
from jaxkern.frontend import passages, steps
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.fusion.cuts import Cut, Port
from jaxkern.fusion.flow import FREE, Gathered
from jaxkern.primitive.equality import rounds
from jaxkern.schedule.price.steps import MOVES, REDUCTIONS

# The compiler takes several seconds over so many steps.
_MOST_STEPS = 1500
# A constant of so many entries is an operand.
_LARGE_CONSTANT = 2048
# An axis that is this short may be summed or indexed, as a lattice's directions are.
_SHORT_AXIS = TARGET.groups.short_axis


def _is_local(step: Step) -> bool:
    """Whether each entry of its results comes from a few entries of its operands."""
    if step.name == "dot_general":
        return sorted(product_sides(step))[1] <= _SHORT_AXIS
    if step.name in REDUCTIONS:
        return step.inputs[0].size <= _SHORT_AXIS * step.output.size
    if step.name == "gather" or step.name.startswith("scatter"):
        return step.inputs[1].size <= _SHORT_AXIS
    return bool(step.rule and step.rule.is_elementwise) or step.name in MOVES


# The steps that a piece may have. Those of a piece that loses are tried again with the next.
LEVELS: Sequence[Callable[[Step], bool]] = (lambda step: True, _is_local)


def _cut(own: list[Step], whole: list[Step], exported: list[Var]) -> Cut:
    made = {x for step in whole for x in step.outputs}
    read = dict.fromkeys(x for step in whole for x in step.inputs if x not in made)
    inputs = [x for x in read if x.value is None or x.size >= _LARGE_CONSTANT]
    operands, results = ([Port(x, ()) for x in each] for each in (inputs, exported))
    return Cut((), own, whole, operands, results, Block(inputs, whole, exported))


class Pieces:
    """Those of a block, from the steps that are `wanted`."""

    def __init__(self, block: Block, wanted: Collection[Step]) -> None:
        self._block, self._order = block, {step: i for i, step in enumerate(block.steps)}
        self._free, self._members = set[Step](), set[Step]()
        # For each step, the values that it reads through free steps.
        self._sources: dict[Step, dict[Var, None]] = {}
        self._readers: dict[Var, list[Step]] = collections.defaultdict(list)
        self._depths: dict[Step, int] = {}
        for step in block.steps:
            self._add(step, step in wanted)
        self._returned = {x: i for i, x in enumerate(self._through_free(block.outputs))}
        for step in reversed(block.steps):
            self._sink(step)

    def _through_free(self, variables: Iterable[Var]) -> Iterator[Var]:
        for var in (x for x in variables if x.value is None):
            maker = self._block.makers.get(var)
            yield from self._sources[maker] if maker in self._free else [var]

    def _makers(self, step: Step) -> list[Step]:
        return [x for x in map(self._block.makers.get, self._sources[step]) if x]

    def _add(self, step: Step, is_wanted: bool) -> None:
        self._sources[step] = sources = dict.fromkeys(self._through_free(step.inputs))
        is_constant = not sources and _is_local(step) and not rounds(step.eqn)
        if is_wanted and (is_constant or step.name in (*FREE, "reshape")):
            self._free.add(step)
            return
        self._members.update([step] * is_wanted)
        depths = (
            self._depths[x] + (x in self._members and not is_wanted) for x in self._makers(step)
        )
        self._depths[step] = max(depths, default=0)
        for var in sources:
            self._readers[var].append(step)

    def _sink(self, step: Step) -> None:
        """A step goes as late as it can, unless more would then be in memory."""
        if step not in self._members or not self._returned.keys().isdisjoint(step.outputs):
            return
        held = (x for x in self._sources[step] if self._block.makers.get(x) in self._members)
        if sum(x.size for x in held) <= sum(x.size for x in step.outputs):
            readers = (x for var in step.outputs for x in self._readers[var])
            depths = (self._depths[x] - (x not in self._members) for x in readers)
            self._depths[step] = min(depths, default=self._depths[step])

    def all(self) -> Iterator[Cut]:
        links: dict[tuple[Var, int], list[Step]] = collections.defaultdict(list)
        for step in (x for x in self._block.steps if x in self._members):
            for var in (*self._sources[step], *step.outputs):
                # Steps that read one array may share their pass over it.
                if var.size > 1 or self._block.makers.get(var) in self._members:
                    links[var, self._depths[step]].append(step)
        for group in passages.classes(links.values()):
            if len(group) <= _MOST_STEPS and (exported := self._exported(group)):
                own = sorted(group, key=self._order.__getitem__)
                whole = sorted(self._with_free(own), key=self._order.__getitem__)
                yield _cut(own, whole, exported)

    def _exported(self, group: set[Step]) -> list[Var]:
        """JAX gives donated buffers to a function's results in their order."""
        made = (x for step in sorted(group, key=self._order.__getitem__) for x in step.outputs)
        read = (x for x in made if x in self._returned or not group.issuperset(self._readers[x]))
        return sorted(read, key=lambda x: self._returned.get(x, len(self._block.outputs)))

    def _with_free(self, own: Sequence[Step]) -> set[Step]:
        found, pending = set(own), list(own)
        while pending:
            makers = set(map(self._block.makers.get, pending.pop().inputs))
            new = self._free.intersection(makers) - found
            found |= new
            pending += new
        return found

    def gathered(self, pieces: Sequence[Cut]) -> Block:
        """The block with one step for each of them."""
        block, stand_ins = self._block, dict[Step, Step]()
        for piece in pieces:
            last, ports = piece.steps[-1], (piece.item.inputs, piece.item.outputs)
            one = Gathered(last.eqn, None, *ports, [], last.callers, last.rounds)
            stand_ins.update(dict.fromkeys(piece.steps, one))
        every = list(dict.fromkeys(stand_ins.get(x, x) for x in block.steps))
        makers = {x: step for step in every for x in step.outputs}
        needs = {step: [makers[x] for x in step.inputs if x in makers] for step in every}
        ordered = list(graphlib.TopologicalSorter(needs).static_order())
        return Block(block.inputs, steps.live(ordered, block.outputs), block.outputs)
