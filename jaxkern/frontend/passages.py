"""The axes that pass through a step: entries at different places along one never meet in it.

So lanes can run along it. Rows and `fuse` both ask here, and the rules' links give the answer.
`spans.py` follows them through several steps.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from jaxkern.frontend.steps import Step, Var

T = TypeVar("T")
Axis = tuple[Var, int]
# For each of some axes, where an array has it, if it does.
Places = tuple[int | None, ...]

# The primitives that add up terms along the axes that they do not pass on.
_SUMS = ("reduce_sum", "dot_general", "scatter-add")


@dataclasses.dataclass(frozen=True, eq=False)
class Passage:
    """An axis of a step, each position along which can be an item of its own.

    Attributes:
      inputs: where each operand has it, if it does.
      outputs: the same for the results. If none has it, the step sums over it.
      inner: where the variables of the step's bodies have it.
    """

    size: int
    inputs: Places
    outputs: Places
    inner: frozenset[Axis] = frozenset()

    @property
    def is_summed(self) -> bool:
        return all(d is None for d in self.outputs)

    def before(self, k: int, earlier: Iterable["Passage"], i: int = 0) -> "Passage | None":
        """The one that it continues, of the step whose result `i` is its operand `k`."""
        d = self.inputs[k]
        return None if d is None else next((x for x in earlier if x.outputs[i] == d), None)


def entries_besides(step: Step, passages: Collection[Passage]) -> Iterator[int]:
    """For each operand and result, how many entries it has besides those along the passages."""
    for k, var in enumerate((*step.inputs, *step.outputs)):
        passed = {(x.inputs + x.outputs)[k] for x in passages}
        yield math.prod(n for d, n in enumerate(var.shape) if d not in passed)


def classes(links: Iterable[Sequence[T]]) -> Iterator[set[T]]:
    """The sets of things that the links join, directly or through others."""
    neighbours: dict[T, list[Sequence[T]]] = {}
    for link in links:
        for axis in link:
            neighbours.setdefault(axis, []).append(link)
    for first in list(neighbours):
        found, pending = set[T](), [first] * (first in neighbours)
        while pending:
            found.add(axis := pending.pop())
            pending += [x for link in neighbours.pop(axis, ()) for x in link if x in neighbours]
        if found:
            yield found


class _Links:
    """Those of a step, with a variable for each operand: in `x.at[i].set(x)`, `x` has two parts.

    Attributes:
      blocked: the axes that it works along, though they are linked.
    """

    def __init__(self, step: Step) -> None:
        assert step.rule
        self.step = dataclasses.replace(step, inputs=list(map(dataclasses.replace, step.inputs)))
        self.links = list(step.rule.links(self.step))
        self.blocked = set(step.rule.indexes(self.step))

    def open_axes(self) -> Iterator[set[Axis]]:
        return (x for x in classes(self.links) if x.isdisjoint(self.blocked))

    def follow(self, inner: Step) -> None:
        """Adds what a step of a body does with each of its axes."""
        ports = (*inner.inputs, *inner.outputs)
        passing = [x for x in passages_of(inner) if not x.is_summed]
        for passage in passing:
            places = zip(ports, passage.inputs + passage.outputs, strict=True)
            self.links.append([*((x, d) for x, d in places if d is not None), *passage.inner])
        for k, var in enumerate(ports):
            passed = {(x.inputs + x.outputs)[k] for x in passing}
            self.blocked.update((var, d) for d in range(var.ndim) if d not in passed)


def works_along(step: Step, row: Collection[Axis]) -> bool:
    """Whether entries from different places in the row meet in a step.

    They stay apart only along an axis that reaches a result. The updates of a scatter are linked to
    its indices, but any two may land on one entry. A loop's own steps are judged one by one.
    """
    given = (*step.inputs, *step.outputs)
    places = [(k, d) for k, var in enumerate(given) for d in range(var.ndim) if (var, d) in row]
    if not places:
        return False
    links = _Links(step)
    passing = (x for x in links.open_axes() if step.is_control or _reaches(x, step.outputs))
    ports = (*links.step.inputs, *step.outputs)
    return bool({(ports[k], d) for k, d in places}.difference(*passing))


def _reaches(axes: set[Axis], results: Sequence[Var]) -> bool:
    return any(x in results for x, _ in axes)


def passages_of(step: Step) -> list[Passage]:
    """An axis of size 1 is none."""
    if step.name == "iota_2x32_shape":
        return []
    step = (links := _Links(step)).step
    if step.name == "iota":
        links.blocked.add((step.output, step.params["dimension"]))
    elif step.name == "reduce_sum":
        links.links += [[(step.inputs[0], d)] for d in step.params["axes"]]
    for inner in (x for body in step.bodies if step.is_control for x in body.steps):
        links.follow(inner)
    ports, passages = {*step.inputs, *step.outputs}, []
    for axes in links.open_axes():
        where = dict(axes)
        var, d = next(iter(axes))
        inner_axes = frozenset(x for x in axes if x[0] not in ports)
        is_constant = any(x.value is not None for x, _ in inner_axes)
        if var.shape[d] == 1 or len(where) < len(axes) or is_constant:
            continue
        found = (tuple(map(where.get, variables)) for variables in (step.inputs, step.outputs))
        one = Passage(var.shape[d], next(found), next(found), inner_axes)
        if _can_sum(step) if one.is_summed else step.is_control or None not in one.outputs:
            passages.append(one)
    return passages


def _can_sum(step: Step) -> bool:
    """A kernel's sums over items are of full floats."""
    return step.name in _SUMS and step.output.dtype in (np.dtype("f4"), np.dtype("f8"))
