"""A plan as a table."""

import collections
from collections.abc import Iterable, Iterator, Sequence, Sized

from jaxkern.frontend.steps import Step
from jaxkern.fusion import costs
from jaxkern.fusion.cuts import Cut
from jaxkern.fusion.flow import Stencil
from jaxkern.fusion.plan import Plan

_SHOWN = 3
_HEADINGS: tuple[str, ...] = ("times", "kind", "items", "largest array", "lines", "runs as")


def table(name: str, plan: Plan) -> str:
    if plan.excuse:
        return f"{name} stays with XLA, because {plan.excuse}.\n"
    repeats = collections.defaultdict(list)
    for cut, kernel in plan.kernels.items():
        repeats[kernel].append(cut)
    launches = [kernel.launch for kernel in repeats if kernel.launch]
    rows = [_HEADINGS] * bool(repeats)
    rows += [(*_row(cuts), x.summary) for cuts, x in zip(repeats.values(), launches, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{name} has {_counted(plan.kernels, 'region')}, in {_counted(repeats, 'kernel')}."]
    lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    causes = collections.defaultdict(list)
    for step, cause in plan.refusals.items():
        causes[cause].append(step)
    lines += ["With XLA:"] * bool(causes)
    for cause, steps in causes.items():
        steps.sort(key=lambda step: -max((x.size for x in step.outputs), default=0))
        lines.append(f"  {_some(x.name for x in steps)} ({_lines(steps)}): {cause}")
    return "\n".join([*lines, ""])


def _counted(things: Sized, noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) != 1)}"


def _row(cuts: Sequence[Cut]) -> tuple[str, ...]:
    cut = cuts[0]
    largest = max((x for step in cut.whole for x in step.outputs), key=lambda x: x.size)
    sizes = (" x ".join(f"{n:,}" for n in shape) or "1" for shape in (cut.domain, largest.shape))
    return str(len(cuts)), _kind(cut, largest.size), *sizes, _lines(list(cut.whole))


def _kind(cut: Cut, largest: int) -> str:
    names, ports = {x.name for x in cut.steps}, cut.operands + cut.results
    if any(isinstance(x, Stencil) for x in cut.steps):
        return "stencil"
    if names & {"scan", "while"}:
        return "loop"
    if not any(x.own for x in ports):
        return "elements" + " and sums" * any(x.is_summed for x in cut.results)
    if largest > 2 * sum(x.var.size for x in ports):
        return "pairwise"
    if names & {"gather", "scatter-add"}:
        return "tables"
    return "rows" if names & {*costs.REDUCTIONS, *costs.SEQUENTIAL} else "small arrays"


def _lines(steps: Sequence[Step]) -> str:
    return _some(str(line) for step in steps if (line := step.line())) or "no line of yours"


def _some(words: Iterable[str]) -> str:
    """The first few that differ."""
    found: dict[str, None] = {}
    rest: Iterator[str] = iter(words)
    while len(found) <= _SHOWN and (word := next(rest, None)):
        found[word] = None
    return ", ".join(list(found)[:_SHOWN]) + ", ..." * (len(found) > _SHOWN)
