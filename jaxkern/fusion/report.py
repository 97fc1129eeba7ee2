"""A plan in words."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from jaxkern.frontend.steps import Step
from jaxkern.fusion.cuts import Cut
from jaxkern.fusion.flow import SEQUENTIAL
from jaxkern.fusion.plan import Plan
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price.steps import REDUCTIONS

_SHOWN = 3


def kernels_of(name: str, plan: Plan) -> Iterator[tuple[str, Launch]]:
    """What each kernel computes, and how. Regions that are alike share one."""
    repeats = collections.defaultdict(list)
    for cut, kernel in plan.kernels.items():
        repeats[kernel].append(cut)
    for kernel, (cut, *others) in repeats.items():
        assert kernel.launch
        largest = max((x for step in cut.whole for x in step.outputs), key=lambda x: x.size)
        words = [f"{_kind(cut, largest.size)} in {name}() ({_lines(cut.whole)})"]
        words += [f"over {_sizes(cut.domain)} items"] * (cut.items > 1)
        words += [f"with arrays up to {_sizes(largest.shape)}"] * (largest.size > cut.items)
        words += [f"in {1 + len(others):,} places"] * bool(others)
        yield ", ".join(words), kernel.launch


def refusals_of(name: str, plan: Plan) -> Iterator[str]:
    """A line for each cause, with its largest steps."""
    if plan.excuse:
        yield f"all of {name}(): {plan.excuse}"
    causes = collections.defaultdict(list)
    for step, cause in plan.refusals.items():
        if step.name != kernel_p.name:  # That has a line of its own.
            causes[cause].append(step)
    for cause, steps in causes.items():
        steps.sort(key=lambda step: -max((x.size for x in step.outputs), default=0))
        yield f"{some(x.name for x in steps)} ({_lines(steps)}): {cause}"


def _sizes(shape: Sequence[int]) -> str:
    return " x ".join(f"{n:,}" for n in shape)


def _kind(cut: Cut, largest: int) -> str:
    names, ports = {x.name for x in cut.steps}, cut.operands + cut.results
    if names & {"scan", "while"}:
        return "loop"
    if not cut.domain:
        return "whole arrays"
    if not any(x.own for x in ports):
        return "elements" + " and sums" * any(x.is_summed for x in cut.results)
    if largest > 2 * sum(x.var.size for x in ports):
        return "pairwise"
    if names & {"gather", "scatter-add"}:
        return "tables"
    return "rows" if names & {*REDUCTIONS, *SEQUENTIAL} else "small arrays"


def _lines(steps: Sequence[Step]) -> str:
    return some(str(line) for step in steps if (line := step.line())) or "no line of yours"


def some(words: Iterable[str]) -> str:
    """The first few that differ."""
    found: dict[str, None] = {}
    rest: Iterator[str] = iter(words)
    while len(found) <= _SHOWN and (word := next(rest, None)):
        found[word] = None
    return ", ".join(list(found)[:_SHOWN]) + ", ..." * (len(found) > _SHOWN)
