"""Groups steps into regions, each of which can be one kernel, in one pass over them.

`frontend/spans.py` finds their batch axes. A step joins the regions that it reads from, and
any axis that they do not have in common becomes an item's own.

Each region has a depth, greater than that of all that it reads from outside. Once something outside
has read it, its depth is fixed. So no path can leave a region and come back.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from jaxkern.frontend.passages import Passage
from jaxkern.frontend.spans import BatchAxis, Cone, Pairs, Span
from jaxkern.frontend.steps import Step, Var
from jaxkern.fusion.flow import SHORT, TINY, Flow

# A kernel's compile time grows faster than its length.
_MOST_STEPS = 1000
# A region gives up a long batch axis only to one that works on arrays of about its own size.
_COMPARABLE = 4


class Region(Span):
    """A span that is still to grow, or to be priced.

    Attributes:
      work: the size of its largest array.
      exported: its values that are read outside it.
      has_scores: some step of it has those of `Flow.scores`.
    """

    def __init__(self, cone: Cone, passages: Iterable[Passage], has_scores: bool) -> None:
        super().__init__(cone, passages)
        self.work, self.has_scores, self.depth = _largest(cone.step).size, has_scores, 0
        self.exported: dict[Var, None] = {}

    @property
    def steps(self) -> Collection[Step]:
        return self.cones

    @property
    def has_rows(self) -> bool:
        return self.work > SHORT * self.items and not any(x.is_control for x in self.steps)

    def narrowed(self) -> list[BatchAxis]:
        """Its batch axes, in the order of its largest array, less tiny ones beside own axes."""
        step = max(self.steps, key=lambda x: _largest(x).size)
        k = (*step.inputs, *step.outputs).index(largest := _largest(step))
        rank, places = (
            largest.ndim,
            [(x.inputs + x.outputs)[k] for x in self.passages(step, self.axes)],
        )
        order = {x: rank if d is None else d for x, d in zip(self.axes, places, strict=True)}
        batch = sorted(self.axes, key=order.__getitem__)
        if self.has_scores or self.has_rows:
            return batch
        has_arrays = self.work != self.items or any(
            x.name in ("dot_general", "gather") for x in self.steps
        )
        while has_arrays and len(batch) > 1 and batch[-1].size <= TINY:
            if math.prod(x.size for x in batch[:-1]) < SHORT:
                break
            batch.pop()
        return batch


def _largest(step: Step) -> Var:
    return max((*step.inputs, *step.outputs), key=lambda x: x.size)


def regions_of(flow: Flow) -> list[Region]:
    return list(dict.fromkeys(_Regions(flow).of.values()))


class _Regions:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._depths: dict[Var, int] = {}
        # For each product of `Flow.scores`, the last step to compute it.
        self._readers: dict[Step, Step] = {}
        self.of: dict[Step, Region] = {}
        for step in flow.block.steps:
            if step not in flow.cones:
                depth = self._read(step.inputs, by=None)
                self._depths.update(dict.fromkeys(step.outputs, depth))
            elif not flow.is_formula(step):
                self._add(step)
        self._read(flow.block.outputs, by=None)

    def _home(self, var: Var) -> Region | None:
        producer = self._flow.block.makers.get(var)
        return self.of.get(producer) if producer else None

    def _depth(self, var: Var) -> int:
        return home.depth if (home := self._home(var)) else self._depths.get(var, 0)

    def _read(self, variables: Iterable[Var], by: Region | None) -> int:
        """Notes that these are read, and gives the greatest depth of those from elsewhere."""
        depth = 0
        for source in (x for var in variables for x in self._flow.sources(var)):
            if (home := self._home(source)) is None or home is not by:
                depth = max(depth, self._depth(source))
                if home:
                    home.exported[source] = None
        return depth

    def _add(self, step: Step) -> None:
        new = Region(self._flow.cones[step], self._candidates(step), self._flow.has_scores(step))
        joined = self._partners(step, new, self._pairs(step, new))
        self.of[step] = region = max((new, *joined), key=lambda x: len(x.steps))
        region.absorb(new, joined.items())
        for other in (x for x in (new, *joined) if x is not region):
            self.of.update(dict.fromkeys(other.steps, region))
            region.exported |= other.exported
            region.has_scores |= other.has_scores
            region.work, region.depth = max(region.work, other.work), max(region.depth, other.depth)
        self._readers.update(dict.fromkeys(self._products(step), step))
        region.depth = max(region.depth, self._read(step.inputs, by=region) + 1)

    def _candidates(self, step: Step) -> list[Passage]:
        """A sum is best taken inside an item, unless that would read memory across its grain."""
        passages = self._flow.cones[step].passages
        summed, kept = ([x for x in passages if x.is_summed == flag] for flag in (True, False))
        if step in self._flow.remade:
            return kept
        if not summed or math.prod(x.size for x in kept) < TINY or step.name == "scatter-add":
            return passages
        k = max(range(len(step.inputs)), key=lambda k: step.inputs[k].size)
        formula = self._flow.formulas.get(step.inputs[k])
        first = min(x.inputs[k] or 0 for x in summed)
        is_last = all((x.inputs[k] or 0) <= first for x in kept)
        is_tiny = math.prod(x.size for x in summed) <= TINY
        return kept if is_last or is_tiny or (formula and not formula.is_free) else passages

    def _pairs(self, step: Step, new: Region) -> dict[Region, Pairs | None]:
        """For each region that a step reads, or that computes a product which it needs."""
        homes = dict.fromkeys(filter(None, map(self._home, self._flow.cones[step].sources)))
        found = {x: x.feeding(new) for x in homes}
        for other in filter(None, map(self._readers.get, self._products(step))):
            found.setdefault(self.of[other], self.of[other].beside(new, other))
        return found

    def _products(self, step: Step) -> list[Step]:
        """Those that it computes for itself. It had better join a region that does so already."""
        formulas = (self._flow.formulas.get(x) for x in step.inputs if x in self._flow.scores)
        return [x for formula in formulas if formula for x in formula.products]

    def _partners(
        self, step: Step, new: Region, found: dict[Region, Pairs | None]
    ) -> dict[Region, Pairs]:
        """The regions that a step joins."""
        free = (x for x in found if self._flow.apart.isdisjoint((step, next(iter(x.steps)))))
        wanted = sorted(free, key=lambda x: (-x.work, -x.depth))
        joined: dict[Region, Pairs] = {}
        for region in wanted:
            if (pairs := found[region]) is not None and _is_good(new, {**joined, region: pairs}):
                joined[region] = pairs
        sources = self._flow.cones[step].sources
        while True:
            depths = (self._depth(x) + (self._home(x) not in joined) for x in sources)
            depth = max((*depths, *(x.depth for x in joined)), default=0)
            if not (stuck := [x for x in joined if x.exported and x.depth < depth]):
                return joined
            for region in stuck:
                del joined[region]


def _is_good(new: Region, joined: dict[Region, Pairs]) -> bool:
    sides: Sequence[Region] = (new, *joined)
    items = math.prod(x.size for x in new.common(joined.values()))
    if sum(len(x.steps) for x in sides) > _MOST_STEPS:
        return False
    # Scores stay in blocks, however few the items are. Other steps join only if they cost no axis.
    if any(x.has_scores for x in sides):
        return all(x.has_scores and (new.has_scores or x.items == items) for x in joined)
    # Vectors can run along an item's row only while it has no other axis.
    rows = [x for x in sides if x.has_rows]
    largest = max(x.work for x in sides if x.items > items or x in rows) if rows else 0
    if any(x.items > items or x.work < largest for x in rows):
        return False
    for side in (x for x in sides if x.items > items):
        is_matched = any(_COMPARABLE * x.work >= side.work for x in sides if x is not side)
        is_long = side.items > SHORT * items
        if items < TINY or (is_long and not is_matched):
            return False
    return True
