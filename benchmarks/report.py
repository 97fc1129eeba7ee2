"""The tables and the chart."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.cases import SCALING, SLOW_IN_XLA
from benchmarks.measure import COPY, ONE_THREAD, OURS, XLA, Result

_LARGE = 2**17
# Smaller arrays come from memory that the process already has, so their peak does not show.
_MAPPED = 2**23
_CHART_CASES = 30

Peers = Callable[[Result], list[str]]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _spread(figures: Sequence[float]) -> str:
    return f"{min(figures):.2f} to {max(figures):.2f}"


def cases(results: Sequence[Result]) -> str:
    others = dict.fromkeys(name for result in results for name in result.peers())

    def row(result: Result) -> list[str]:
        ratios = [f"{result.speed_up(n):.2f}" if n in result.seconds else "" for n in others]
        share = f"{result.speed_up(COPY):.0%}" if COPY in result.seconds else ""
        spread = _spread(result.speed_ups(*result.xlas()))
        return [result.case.name, f"{result.seconds[OURS] * 1e6:,.0f}", spread, *ratios, share]

    return table(
        ["case", "jaxkern, us", "faster XLA, range", *others, "of copy"], map(row, results)
    )


def memory(results: Sequence[Result]) -> str:
    rows = (
        [r.case.name, *(f"{r.peak_bytes[name] / 2**20:.0f}" for name in (OURS, XLA))]
        for r in results
        if r.case.size >= _MAPPED
    )
    return table(["peak memory of a call, MiB", OURS, XLA], rows)


def _reason_to_omit(result: Result) -> str | None:
    case = result.case
    if case.op == "chain_of_built_ins":
        return "three kernels, not one"
    if any(case in pair for pair in SCALING):
        return "there only to measure growth"
    if case.size < _LARGE:
        return "under 2**17 elements"
    return "XLA calls scalar code" if case.op in SLOW_IN_XLA else None


def omitted(results: Sequence[Result]) -> str:
    """The cases that would flatter or distort a mean."""
    groups: dict[str, list[str]] = {}
    for result in results:
        if reason := _reason_to_omit(result):
            groups.setdefault(reason, []).append(f"{result.case.name} ({result.over_xla():.2f})")
    rows = ([reason, "; ".join(names)] for reason, names in groups.items())
    return table(["left out", "cases, with their gain over XLA"], rows)


def summary(results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    fair = [r for r in results if not _reason_to_omit(r)]
    single = [r for r in results if r.case.op != "chain_of_built_ins"]

    def mean(name: str, among: Sequence[Result], over: Peers) -> Iterator[tuple[str, str]]:
        if among:
            runs = zip(*(r.speed_ups(*over(r)) for r in among), strict=True)
            means = list(map(statistics.geometric_mean, runs))
            yield name, f"{statistics.median(means):.2f} ({_spread(means)}; {len(among)} cases)"

    def worst(name: str, among: Sequence[Result], over: Peers) -> Iterator[tuple[str, str]]:
        if among:
            result = min(among, key=lambda r: r.speed_up(*over(r)))
            figures = result.speed_ups(*over(result))
            yield name, f"{statistics.median(figures):.2f} ({_spread(figures)}; {result.case.name})"

    yield from mean("geometric mean of every case against XLA", results, Result.xlas)
    yield from mean("the same, without those that are left out", fair, Result.xlas)
    yield from mean("geometric mean of every case against the fastest peer", results, Result.peers)
    yield from worst("worst single kernel against XLA", single, Result.xlas)
    yield from worst("worst of all cases against XLA", results, Result.xlas)
    bound = [r for r in fair if COPY in r.seconds]
    yield from mean("geometric mean share of copy bandwidth", bound, lambda _: [COPY])
    yield from worst("worst share of copy bandwidth", bound, lambda _: [COPY])
    threaded = [r for r in results if ONE_THREAD in r.seconds]
    yield from worst("worst gain over one thread", threaded, lambda _: [ONE_THREAD])
    by_case = {r.case: r for r in results}
    for less, more in ((by_case[a], by_case[b]) for a, b in SCALING if {a, b} <= by_case.keys()):
        time = more.seconds[OURS] / less.seconds[OURS]
        peak = more.peak_bytes[OURS] / max(less.peak_bytes[OURS], 1)
        yield f"ten times {less.case.name}", f"{time:.1f} times the time, {peak:.1f} the memory"


def chart(results: Sequence[Result], path: Path) -> None:
    """The quick cases, as speed-ups over XLA and over the fastest other peer."""
    from matplotlib.figure import Figure

    shown = ([r for r in results if r.case.quick] or list(results))[:_CHART_CASES]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    series = {
        "over jitted jax.numpy": Result.over_xla,
        "over the fastest peer": Result.over_fastest,
    }
    for offset, (label, ratio) in zip((-0.2, 0.2), series.items(), strict=True):
        ratios = list(map(ratio, shown))
        places = [i + offset for i in range(len(shown))]
        bars = axes.barh(places, [x - 1 for x in ratios], 0.4, left=1, label=label)
        axes.bar_label(bars, [f"{x:.1f}" for x in ratios], padding=2, fontsize=7)
    axes.set_yticks(range(len(shown)), [r.case.name for r in shown], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="jaxkern's speed-up", ylim=(len(shown) - 0.4, -0.6))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
