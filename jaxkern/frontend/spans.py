"""The axes that pass through several steps, each position along which can be an item of its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxkern.frontend.passages import Axis, Passage, Places
from jaxkern.frontend.steps import Step, Var


class Cone:
    """A step, with the earlier ones whose results it computes for itself as it reads them.

    Attributes:
      parts: for each operand, the cone that makes it, if it is made here.
      passages: those of the step that pass through its parts too.
      reads: each value from outside, with where it has each passage. One may be read in two ways.
    """

    def __init__(
        self, step: Step, passages: Iterable[Passage], parts: Sequence[Cone | None]
    ) -> None:
        self.step, self.parts = step, parts
        self.steps: frozenset[Step] = frozenset([step]).union(*(x.steps for x in parts if x))
        made = [(k, x.passages) for k, x in enumerate(parts) if x]
        self.passages: list[Passage] = [
            x for x in passages if all(x.inputs[k] is None or x.before(k, own) for k, own in made)
        ]
        self.reads: list[tuple[Var, Places]] = list(dict.fromkeys(self._reads()))

    @property
    def sources(self) -> list[Var]:
        return [x for x, _ in self.reads]

    def _reads(self) -> Iterator[tuple[Var, Places]]:
        for k, (var, part) in enumerate(zip(self.step.inputs, self.parts, strict=True)):
            if not part:
                yield var, tuple(x.inputs[k] for x in self.passages)
                continue
            earlier = [x.before(k, part.passages) for x in self.passages]
            for source, places in part.reads:
                where = dict(zip(part.passages, places, strict=True))
                yield source, tuple(where[x] if x else None for x in earlier)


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


# For each axis of a new span, the one of another that it is.
Pairs = dict[BatchAxis, BatchAxis]


class Span:
    """Cones that all have the same batch axes. It starts as one, with some of its passages."""

    def __init__(self, cone: Cone, passages: Iterable[Passage]) -> None:
        self._own = {cone.step: {x: BatchAxis(x.size) for x in passages}}
        self.axes = list(self._own[cone.step].values())
        self.cones = {cone.step: cone}
        self._makers = dict.fromkeys(cone.step.outputs, cone.step)

    @property
    def items(self) -> int:
        return math.prod(x.size for x in self.axes)

    def passages(self, step: Step, axes: Sequence[BatchAxis]) -> list[Passage]:
        found = {axis.root(): passage for passage, axis in self._own[step].items()}
        return [found[x] for x in axes]

    def _reads(self, step: Step) -> Iterator[tuple[Var, dict[BatchAxis, int]]]:
        cone, own = self.cones[step], self._own[step]
        for source, places in cone.reads:
            pairs = zip(cone.passages, places, strict=True)
            yield source, {own[x].root(): d for x, d in pairs if x in own and d is not None}

    def feeding(self, new: Span) -> Pairs | None:
        """For a span of one cone that reads this one. It is None if that needs a sum over items."""
        (step,), found = new.cones, list[Pairs]()
        for source, places in new._reads(step):
            if maker := self._makers.get(source):
                made, i = self.passages(maker, self.axes), maker.outputs.index(source)
                if any(x.is_summed for x in made):
                    return None
                at = {x.outputs[i]: axis for x, axis in zip(made, self.axes, strict=True)}
                found.append({axis: at[d] for axis, d in places.items() if d in at})
        return {x: y for x, y in found[0].items() if all(each.get(x) is y for each in found)}

    def beside(self, new: Span, step: Step) -> Pairs:
        """For a span of one cone that reads some of the values that a step of this one does."""

        def by_source(span: Span, step: Step) -> dict[Axis, BatchAxis]:
            return {(x, d): axis for x, places in span._reads(step) for axis, d in places.items()}

        theirs = {key: x for key, x in by_source(self, step).items() if x in self.axes}
        return {x: theirs[key] for key, x in by_source(new, *new.cones).items() if key in theirs}

    def common(self, pairings: Iterable[Pairs]) -> list[BatchAxis]:
        """Its axes that would pass through those other spans too."""
        pairings = list(pairings)
        return [x for x in self.axes if all(x in pairs for pairs in pairings)]

    def absorb(self, new: Span, others: Collection[tuple[Span, Pairs]]) -> None:
        """Makes itself the whole of `new` and the others, of which it is one."""
        self.axes = new.common(pairs for _, pairs in others)
        for _, pairs in others:
            for axis in self.axes:
                pairs[axis].same_as = axis
        for x in (x for x in (new, *(x for x, _ in others)) if x is not self):
            self._own |= x._own
            self.cones |= x.cones
            self._makers |= x._makers
