"""The tables, in Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.measure import OURS, XLA
from benchmarks.programs.cases import NO_LOSS
from benchmarks.programs.measure import COLD, WARM, Growth, Result
from benchmarks.report import table

# With a cold cache, a first call may take twice XLA's and this much more.
_COMPILE_SECONDS = 2
# Ten times the work may take this many times as long.
_MOST_GROWTH = 11


def _verdict(met: bool) -> str:
    return "yes" if met else "**no**"


def speeds(results: Sequence[Result]) -> str:
    """Each contender's time over jaxkern's, or over XLA's where jaxkern was skipped."""
    names = dict.fromkeys(name for result in results for name in result.seconds)
    base = OURS if OURS in names else XLA
    xlas = [name for name in names if name.startswith(XLA) and name != base]
    peers = [name for name in names if name not in (base, *xlas)]

    def gain(result: Result) -> float:
        return min(result.seconds[name] for name in xlas) / result.seconds[base]

    def row(result: Result) -> list[str]:
        shown = {
            name: f"{time / result.seconds[base]:.2f}" for name, time in result.seconds.items()
        }
        target = result.case.target
        rounds = zip(result.turns[base], *(result.turns[name] for name in xlas), strict=True)
        gains = [min(others, default=own) / own for own, *others in rounds]
        return [
            result.case.name,
            f"{result.seconds[base] * 1e3:,.3f}",
            *(shown[name] for name in xlas),
            f"{min(gains):.3g} to {max(gains):.3g}",
            f"{target:g}",
            _verdict(gain(result) >= target) if base == OURS else "",
            ", ".join(f"{name} {shown[name]}" for name in peers if name in shown),
        ]

    header = ["program, items x steps", f"{base}, ms", *xlas, "range", "target", "met", "peers"]
    legend = (
        f"A contender's figure is its time over {base}'s. The range, over the rounds, and the "
        "target are for the faster XLA."
    )
    fused = [
        x for x in results if x.case.twin == "fuse" and x.case.target > NO_LOSS and base == OURS
    ]
    if fused:
        mean = statistics.geometric_mean(map(gain, fused))
        legend += f" The {len(fused)} fused programs with a gain to find have a mean of {mean:.2f}."
    return f"{legend}\n\n{table(header, map(row, results))}"


def first_calls(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        cold, warm, xla = (result.first_call_seconds.get(name) for name in (COLD, WARM, XLA))
        times = [f"{time:.2f}" if time else "" for time in (cold, warm, xla)]
        if not (cold and warm and xla):
            return [result.case.name, *times, "", ""]
        met = cold <= 2 * xla + _COMPILE_SECONDS, warm <= xla / 2
        return [result.case.name, *times, *map(_verdict, met)]

    limits = [f"cold within 2 x XLA + {_COMPILE_SECONDS} s", "warm within half of XLA"]
    return table(["first call, s", COLD, WARM, XLA, *limits], map(row, results))


def scaling(growths: Sequence[Growth]) -> str:
    def row(growth: Growth) -> list[str]:
        ratio = growth.seconds[1] / growth.seconds[0]
        peaks = " to ".join(f"{peak / 2**20:.1f}" for peak in growth.peak_bytes)
        met = _verdict(ratio <= _MOST_GROWTH)
        return [growth.case.name, growth.grown, f"{ratio:.1f}", met, peaks]

    header = ["from", "ten times the", "times the time", f"within {_MOST_GROWTH}"]
    return table([*header, "peak memory of a call, MiB"], map(row, growths))
