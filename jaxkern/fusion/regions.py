"""Groups steps into regions, each of which can be one kernel, in one pass over them.

A region's batch axes pass through all its steps. A step joins the regions that it reads from, and
any axis that they do not have in common becomes an item's own.

Each region has a depth, greater than that of all that it reads from outside. Once something outside
has read it, its depth is fixed. So no path can leave a region and come back.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from jaxkern.frontend.passages import Axis, Passage
from jaxkern.frontend.steps import Step, Var
from jaxkern.fusion.flow import SHORT, TINY, Flow

# A kernel's compile time grows faster than its length.
_MOST_STEPS = 1000
# A region gives up a long batch axis only to one that works on arrays of about its own size.
_COMPARABLE = 4


@dataclasses.dataclass(eq=False)
class BatchAxis:
    """When two turn out to be one, the first points to the other."""

    size: int
    same_as: BatchAxis | None = None

    def root(self) -> BatchAxis:
        root = self
        while root.same_as:
            root = root.same_as
        if self.same_as:
            self.same_as = root
        return root


@dataclasses.dataclass(eq=False)
class Region:
    """Some steps.

    Attributes:
      work: the size of its largest array.
      exported: its values that are read outside it.
      has_scores: some step of it has those of `Flow.scores`.
    """

    steps: list[Step]
    batch: list[BatchAxis]
    work: int
    has_scores: bool
    depth: int = 0
    exported: dict[Var, None] = dataclasses.field(default_factory=dict)

    @property
    def items(self) -> int:
        return math.prod(x.size for x in self.batch)


# For each batch axis of a new step, the one of a region that it is.
Pairs = dict[BatchAxis, BatchAxis]


class Regions:
    """Those of a flow."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._axes: dict[Step, dict[Passage, BatchAxis]] = {}
        self._depths: dict[Var, int] = {}
        # For each product of `Flow.scores`, the last step to compute it.
        self._readers: dict[Step, Step] = {}
        self.of: dict[Step, Region] = {}
        for step in flow.block.steps:
            if step not in flow.passages:
                depth = self._read(step.inputs, by=None)
                self._depths.update(dict.fromkeys(step.outputs, depth))
            elif not flow.is_formula(step):
                self._add(step)
        self._read(flow.block.outputs, by=None)

    def all(self) -> list[Region]:
        return list(dict.fromkeys(self.of.values()))

    def passages(self, step: Step) -> dict[BatchAxis, Passage]:
        return {axis.root(): passage for passage, axis in self._axes[step].items()}

    def _home(self, var: Var) -> Region | None:
        producer = self._flow.producer.get(var)
        return self.of.get(producer) if producer else None

    def _depth(self, var: Var) -> int:
        return home.depth if (home := self._home(var)) else self._depths.get(var, 0)

    def _read(self, variables: Iterable[Var], by: Region | None) -> int:
        """Notes that these are read, and gives the greatest depth of those from elsewhere."""
        depth = 0
        for source, _ in (x for var in variables for x in self._flow.sources(var)):
            if (home := self._home(source)) is None or home is not by:
                depth = max(depth, self._depth(source))
                if home:
                    home.exported[source] = None
        return depth

    def _add(self, step: Step) -> None:
        axes = self._axes[step] = {x: BatchAxis(x.size) for x in self._candidates(step)}
        work = max(x.size for x in (*step.inputs, *step.outputs))
        new = Region([step], list(axes.values()), work, self._flow.has_scores(step))
        joined = self._partners(step, new, self._pairs(step))
        region = max((new, *joined), key=lambda x: len(x.steps))
        batch = _common(new, joined.values())
        for pairs in joined.values():
            for axis in batch:
                pairs[axis].same_as = axis
        self.of[step] = region
        for other in (x for x in (new, *joined) if x is not region):
            self.of.update(dict.fromkeys(other.steps, region))
            region.steps += other.steps
            region.exported |= other.exported
            region.has_scores |= other.has_scores
            region.work, region.depth = max(region.work, other.work), max(region.depth, other.depth)
        region.batch = batch
        self._readers.update(dict.fromkeys(self._products(step), step))
        region.depth = max(region.depth, self._read(step.inputs, by=region) + 1)

    def _candidates(self, step: Step) -> list[Passage]:
        """A sum is best taken inside an item, unless that would read memory across its grain."""
        passages = self._flow.passages[step]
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

    def _pairs(self, step: Step) -> dict[Region, Pairs | None]:
        """For each region that a step reads. It is None if the step needs a sum over its items."""
        found: dict[Region, Pairs | None] = {}
        for k, var in enumerate(step.inputs):
            for source, places in self._flow.sources(var):
                if (home := self._home(source)) is None:
                    continue
                producer = self._flow.producer[source]
                made, i = self.passages(producer), producer.outputs.index(source)
                axis_at = {made[x].outputs[i]: x for x in home.batch}
                pairs = {
                    axis: axis_at[places[d]]
                    for passage, axis in self._axes[step].items()
                    if (d := passage.inputs[k]) is not None and places[d] in axis_at.keys() - {None}
                }
                earlier = found.get(home, pairs)
                is_total = any(made[x].is_summed for x in home.batch)
                found[home] = (
                    None if is_total or earlier is None else dict(earlier.items() & pairs.items())
                )
        for other in filter(None, map(self._readers.get, self._products(step))):
            home, theirs = self.of[other], self._source_axes(other)
            shared = ((axis, theirs.get(key)) for key, axis in self._source_axes(step).items())
            found.setdefault(home, {axis: x for axis, x in shared if x and x in home.batch})
        return found

    def _products(self, step: Step) -> list[Step]:
        """Those that it computes for itself. It had better join a region that does so already."""
        formulas = (self._flow.formulas.get(x) for x in step.inputs if x in self._flow.scores)
        return [x for formula in formulas if formula for x in formula.products]

    def _source_axes(self, step: Step) -> dict[Axis, BatchAxis]:
        return {
            (source, place): axis
            for k, var in enumerate(step.inputs)
            for source, places in self._flow.sources(var)
            for axis, passage in self.passages(step).items()
            if (d := passage.inputs[k]) is not None and (place := places[d]) is not None
        }

    def _partners(
        self, step: Step, new: Region, found: dict[Region, Pairs | None]
    ) -> dict[Region, Pairs]:
        """The regions that a step joins."""
        free = (x for x in found if self._flow.apart.isdisjoint((step, x.steps[0])))
        wanted = sorted(free, key=lambda x: (-x.work, -x.depth))
        joined: dict[Region, Pairs] = {}
        for region in wanted:
            if (pairs := found[region]) is not None and _is_good(new, {**joined, region: pairs}):
                joined[region] = pairs
        sources = [x for var in step.inputs for x, _ in self._flow.sources(var)]
        while True:
            depths = (self._depth(x) + (self._home(x) not in joined) for x in sources)
            depth = max((*depths, *(x.depth for x in joined)), default=0)
            if not (stuck := [x for x in joined if x.exported and x.depth < depth]):
                return joined
            for region in stuck:
                del joined[region]

    def narrowed(self, region: Region) -> list[BatchAxis]:
        """Its batch axes, in the order of its largest array, less tiny ones beside own axes."""
        step = max(region.steps, key=lambda x: max(y.size for y in (*x.inputs, *x.outputs)))
        ports, passages = (*step.inputs, *step.outputs), self.passages(step)
        k = max(range(len(ports)), key=lambda k: ports[k].size)
        places = {x: (passages[x].inputs + passages[x].outputs)[k] for x in region.batch}
        batch = sorted(
            region.batch, key=lambda x: ports[k].ndim if places[x] is None else places[x] or 0
        )
        if region.has_scores:
            return batch
        has_arrays = region.work != region.items or any(
            x.name in ("dot_general", "gather") for x in region.steps
        )
        has_rows = region.work > SHORT * region.items and not _has_loop(region)
        while has_arrays and not has_rows and len(batch) > 1 and batch[-1].size <= TINY:
            if math.prod(x.size for x in batch[:-1]) < SHORT:
                break
            batch.pop()
        return batch


def _common(new: Region, pairings: Iterable[Pairs]) -> list[BatchAxis]:
    pairings = list(pairings)
    return [x for x in new.batch if all(x in pairs for pairs in pairings)]


def _is_good(new: Region, joined: dict[Region, Pairs]) -> bool:
    sides: Sequence[Region] = (new, *joined)
    items = math.prod(x.size for x in _common(new, joined.values()))
    if sum(len(x.steps) for x in sides) > _MOST_STEPS:
        return False
    # Scores stay in blocks, however few the items are. Other steps join only if they cost no axis.
    if any(x.has_scores for x in sides):
        return all(x.has_scores and (new.has_scores or x.items == items) for x in joined)
    # Vectors can run along an item's row only while it has no other axis.
    rows = [x for x in sides if x.work > SHORT * x.items and not _has_loop(x)]
    largest = max(x.work for x in sides if x.items > items or x in rows) if rows else 0
    if any(x.items > items or x.work < largest for x in rows):
        return False
    for side in (x for x in sides if x.items > items):
        is_matched = any(_COMPARABLE * x.work >= side.work for x in sides if x is not side)
        is_long = side.items > SHORT * items
        if items < TINY or (is_long and not is_matched):
            return False
    return True


def _has_loop(region: Region) -> bool:
    return any(x.is_control for x in region.steps)
