"""The axes that pass through a step, so that each position along one can be an item of its own."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxkern.frontend.axes import Axis, by_position, classes
from jaxkern.frontend.steps import Step

# The primitives that add up terms along the axes that they do not pass on.
_SUMS = ("reduce_sum", "dot_general", "scatter-add")


@dataclasses.dataclass(frozen=True, eq=False)
class Thread:
    """One axis of a step.

    Attributes:
      inputs: where each operand has it, if it does.
      outputs: the same for the results. If none has it, the step sums over it.
      inner: where the variables of the step's bodies have it.
    """

    size: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    inner: frozenset[Axis] = frozenset()

    @property
    def is_summed(self) -> bool:
        return all(d is None for d in self.outputs)


def threads_of(step: Step) -> list[Thread]:
    """An axis of size 1 is no thread."""
    step = by_position(step)
    assert step.rule
    links, blocked = list(step.rule.links(step)), set(step.rule.indexes(step))
    if step.name == "iota":
        blocked.add((step.output, step.params["dimension"]))
    elif step.name == "iota_2x32_shape":
        return []
    elif step.name == "reduce_sum":
        links += [[(step.inputs[0], d)] for d in step.params["axes"]]
    if step.is_control:
        for inner in (x for body in step.bodies for x in body.steps):
            _follow(inner, links, blocked)
    ports, threads = {*step.inputs, *step.outputs}, []
    for axes in classes(links):
        where = dict(axes)
        var, d = next(iter(axes))
        inner_axes = frozenset(x for x in axes if x[0] not in ports)
        is_constant = any(x.value is not None for x, _ in inner_axes)
        if var.shape[d] == 1 or len(where) < len(axes) or is_constant or axes & blocked:
            continue
        found = (tuple(map(where.get, variables)) for variables in (step.inputs, step.outputs))
        thread = Thread(var.shape[d], next(found), next(found), inner_axes)
        if _can_sum(step) if thread.is_summed else step.is_control or None not in thread.outputs:
            threads.append(thread)
    return threads


def _can_sum(step: Step) -> bool:
    """A kernel's sums over items are of full floats."""
    return step.name in _SUMS and step.output.dtype in (np.dtype("f4"), np.dtype("f8"))


def _follow(step: Step, links: list[Sequence[Axis]], blocked: set[Axis]) -> None:
    """Adds what a step of a body does with each of its axes."""
    ports = (*step.inputs, *step.outputs)
    passing = [x for x in threads_of(step) if not x.is_summed]
    for thread in passing:
        places = zip(ports, thread.inputs + thread.outputs, strict=True)
        links.append([*((x, d) for x, d in places if d is not None), *thread.inner])
    for k, var in enumerate(ports):
        passed = {(x.inputs + x.outputs)[k] for x in passing}
        blocked.update((var, d) for d in range(var.ndim) if d not in passed)
