"""Times jaxkern beside every peer that is installed, and writes a table and a chart."""

import argparse
import contextlib
import importlib.util
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases, report
from benchmarks.measure import COPY, ONE_THREAD, OURS, XLA, Result, measure
from benchmarks.worker import Worker, hold_to_avx2


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    parser.add_argument("--quick", action="store_true", help="the headline cases, no torch.compile")
    parser.add_argument("--runs", type=int, default=3, help="each has new processes")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--skip", nargs="*", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--newest-jax", metavar="PYTHON", help="a Python with the newest JAX")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="the folder")
    return parser.parse_args()


def _contenders(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        OURS: {"factory": "with_jax.kernels"},
        XLA: {"factory": "with_jax.plain"},
    }
    if options.newest_jax:
        found[f"{XLA}, newest"] = {"factory": "with_jax.plain", "python": options.newest_jax}
    found[ONE_THREAD] = {"factory": "with_jax.kernels", "cores": 1}
    if importlib.util.find_spec("torch"):
        found["PyTorch"] = {"factory": "with_torch.eager"}
        if not options.quick:
            found["torch.compile"] = {"factory": "with_torch.compiled"}
        found[COPY] = {"factory": "with_torch.copy"}
    found["NumPy"] = {"factory": "with_numpy.plain"}
    if importlib.util.find_spec("numba"):
        found["Numba"] = {"factory": "with_numpy.ufunc"}
    return {name: how for name, how in found.items() if name not in options.skip}


def _run(chosen: Sequence[cases.Case], options: argparse.Namespace, label: str) -> list[Result]:
    results = []
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(contextlib.closing(Worker(**how)))
            for name, how in _contenders(options).items()
        }
        for done, case in enumerate(chosen):
            bar = ("#" * (24 * done // len(chosen))).ljust(24, ".")
            print(f"\r{label} [{bar}] {done}/{len(chosen)} {case.name:60}", end="", file=sys.stderr)
            results.append(measure(case, workers))
        print(file=sys.stderr)
    return results


def main() -> None:
    options = _options()
    every = [*cases.CPU, *(c for pair in cases.SCALING for c in pair)]
    chosen = [c for c in every if re.search(options.filter, c.name) and c.quick >= options.quick]
    if not chosen:
        sys.exit(f"No case matches {options.filter!r}. A name reads like {every[0].name!r}.")
    if options.avx2:
        hold_to_avx2()
    runs = [_run(chosen, options, f"run {i + 1}") for i in range(max(options.runs, 1))]
    results = list(map(Result.joined, zip(*runs, strict=True)))

    summary = report.table(["measure", "figure"], report.summary(results))
    if not options.filter:
        command = [sys.executable, "-m", "benchmarks.overheads"]
        summary += subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    parts = [report.cases(results), report.memory(results), report.omitted(results), summary]
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text("\n".join(parts))
    if importlib.util.find_spec("matplotlib"):
        report.chart(results, options.out / "chart.png")
    print(f"Written to {options.out}. A figure under a peer is its time over jaxkern's.\n")
    print("\n".join(parts))


if __name__ == "__main__":
    main()
