"""Which arrays of a program differ from item to item, and along which axes of the domain."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from jaxkern.frontend.regrouping import sides_of
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.ir.graph import Shape

# A sum over items can be taken before these, as well as after.
_LINEAR = ("add", "add_any", "transpose", "reshape", "squeeze")


def long_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(d for d, n in enumerate(shape) if n > 1)


@dataclasses.dataclass
class Batch:
    """The axes that `jax.vmap` would add.

    Attributes:
      axes: those of `domain` that each array has.
    """

    domain: Shape = ()
    axes: dict[Var, frozenset[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def through(cls, block: Block, domain: Shape, axes: Iterable[Iterable[int]]) -> "Batch":
        """From the axes of each of a block's inputs."""
        batch = cls(domain, dict(zip(block.inputs, map(frozenset, axes), strict=True)))
        batch.spread(block)
        return batch

    def of(self, *variables: Var) -> frozenset[int]:
        return frozenset[int]().union(*(self.axes.get(x, ()) for x in variables))

    def count(self, axes: frozenset[int]) -> int:
        return math.prod(self.domain[d] for d in axes)

    def size(self, x: Var) -> int:
        return x.size * self.count(self.of(x)) if x in self.axes else x.size

    def nbytes(self, x: Var) -> int:
        return self.size(x) * getattr(x.dtype, "itemsize", 8)

    def sides(self, step: Step) -> tuple[int, int, int]:
        """As in `sides_of`. The items that share a matrix are the other side of its product."""
        *free, terms = sides_of([x.shape for x in step.inputs], step.params["dimension_numbers"])
        left, right = map(self.of, step.inputs)
        return free[0] * self.count(left - right), free[1] * self.count(right - left), terms

    def spread(self, block: Block) -> None:
        """Gives each array the axes of those that it is made from."""
        for step in block.steps:
            if step.is_control:
                self._through(step)
            else:
                self.axes.update(dict.fromkeys(step.outputs, self.of(*step.inputs)))

    def _through(self, step: Step) -> None:
        assert step.rule
        flows, before = list(step.rule.sources(step)), None
        # Items that go different ways each have their own results.
        test = {"while": step.bodies[0].outputs, "cond": step.inputs}.get(step.name, [])[:1]
        carried = step.bodies[-1].outputs if step.name == "while" else []
        while before != (before := [self.of(*test, *given) for _, given in flows]):
            self.axes.update((x, self.of(x, *given)) for x, given in flows)
            for body in step.bodies:
                self.spread(body)
            self.axes.update((x, self.of(x, *test)) for x in (*step.outputs, *carried))


@dataclasses.dataclass(frozen=True)
class Joined:
    """Items that the scheduler is to make one. See `schedule/groups/joining.py`.

    Attributes:
      shape: how many there are along each axis of the domain.
      operands, results: the same for each array, with 1 where it is broadcast or summed.
    """

    shape: Shape
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]

    @property
    def summed(self) -> list[bool]:
        return [x != self.shape for x in self.results]

    def mark(self, block: Block) -> None:
        """What to store, and what to tile, then goes by the sizes that they have together."""
        batch = Batch.through(block, self.shape, map(long_axes, self.operands))
        for var, axes in batch.axes.items():
            var.items = batch.count(axes)
        _mark_terms(block, self.summed)


def _mark_terms(block: Block, summed: Sequence[bool]) -> None:
    uses = collections.Counter([*(x for step in block.steps for x in step.inputs), *block.outputs])
    pending = [x for x, flag in zip(block.outputs, summed, strict=True) if flag]
    while pending:
        if uses[var := pending.pop()] == 1 and (step := block.makers.get(var)):
            var.is_term = True
            pending += [x for x in step.inputs if step.name in _LINEAR and x.size == var.size]
