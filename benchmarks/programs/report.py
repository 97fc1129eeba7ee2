"""The tables, in Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.measure import OURS, XLA
from benchmarks.programs.measure import COLD, OURS_NEWEST, WARM, Growth, Result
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
    peers = [name for name in names if name not in (base, OURS_NEWEST, *xlas)]

    def over(result: Result, name: str) -> float:
        """`fuse` leaves part of a program to XLA, so it is run on each version of JAX."""
        is_newest = name.endswith("newest") and OURS_NEWEST in result.seconds
        return result.seconds[name] / result.seconds[OURS_NEWEST if is_newest else base]

    def gain(result: Result) -> float:
        return min((over(result, name) for name in xlas), default=1)

    def row(result: Result) -> list[str]:
        rounds = zip(result.turns[base], result.turns[XLA], strict=True)
        gains = [theirs / own for own, theirs in rounds]
        return [
            result.case.name,
            f"{result.seconds[base] * 1e3:,.3f}",
            *(f"{over(result, name):.2f}" for name in xlas),
            f"{min(gains):.3g} to {max(gains):.3g}",
            f"{result.case.target:g}",
            _verdict(gain(result) >= result.case.target) if base == OURS else "",
            ", ".join(f"{x} {over(result, x):.2f}" for x in peers if x in result.seconds),
        ]

    header = ["program, items x steps", f"{base}, ms", *xlas, "range", "target", "met", "peers"]
    mean = statistics.geometric_mean(map(gain, results))
    legend = (
        f"A contender's figure is its time over {base}'s. The range is that of {XLA}'s over the "
        f"rounds. The lesser gain over XLA has a mean of {mean:.2f}."
    )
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
