"""Times programs and single operations on a GPU, beside XLA, and prints each row when it is ready.

Each case and contender has a process and a time limit of its own, since XLA never finishes
compiling some programs. They compile side by side. While one is timed, the others are stopped.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import cases, measure, report
from benchmarks.measure import COPY, OURS, XLA
from benchmarks.programs import cases as programs
from benchmarks.programs import measure as measure_programs
from benchmarks.worker import Prepared, Worker

Case = cases.Case | programs.Case

_TIMED_SECONDS = 0.1
# A single operation holds several gigabytes of the device's memory from the start.
_LARGE_AT_ONCE = 4
_HEADER = ["case", "jaxkern, ms", "XLA, ms", "times XLA", "of copy", "set-up, CPU s: jaxkern / XLA"]


@dataclasses.dataclass(frozen=True)
class Timing:
    """`seconds` is the least of the awaited calls."""

    prepared: Prepared
    seconds: float
    compile_seconds: float


class Device:
    """Lets many workers compile, or one be timed."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._turn = threading.Lock()
        self._large = threading.Semaphore(_LARGE_AT_ONCE)
        self._compiling: set[Worker] = set()

    def time(self, factory: str, job: Any, is_large: bool) -> Timing | str:
        """The timing, or what went wrong."""
        try:
            with self._large if is_large else contextlib.nullcontext(), self._started(factory) as w:
                compile_seconds = w.ask("compile", job, self._limit)
                with self._alone(w):
                    prepared = w.ask("sample", None, self._limit)
                    seconds = min(w.ask("time", _TIMED_SECONDS, self._limit))
            return Timing(prepared, seconds, compile_seconds)
        except subprocess.TimeoutExpired:
            return f"over {self._limit:g} s"
        except subprocess.CalledProcessError as error:
            return f"failed with status {error.returncode}"

    @contextlib.contextmanager
    def _started(self, factory: str) -> Iterator[Worker]:
        with self._turn:
            self._compiling.add(worker := Worker(factory))
        try:
            yield worker
        finally:
            self._compiling.discard(worker)
            worker.close()

    @contextlib.contextmanager
    def _alone(self, worker: Worker) -> Iterator[None]:
        self._compiling.discard(worker)
        with self._turn, contextlib.ExitStack() as stack:
            for other in list(self._compiling):
                stack.enter_context(other.paused())
            yield


def _jobs(case: Case) -> dict[str, tuple[str, Any]]:
    """The factory of each contender, and what it is given."""
    if isinstance(case, programs.Case):
        return {OURS: ("programs.jaxkern", case), XLA: ("programs.xla", case)}
    jobs: dict[str, Any] = {OURS: ("with_jax.kernels", case), XLA: ("with_jax.plain", case)}
    if not case.backward:
        moved = measure.operand_bytes(case) + case.size * case.itemsize
        jobs[COPY] = "with_jax.copy", moved // 8
    return jobs


def _row(case: Case, outcomes: Mapping[str, Timing | str]) -> tuple[list[str], bool]:
    """The cells, and whether jaxkern ran and gave XLA's results."""
    timed = {name: x for name, x in outcomes.items() if isinstance(x, Timing)}

    def ratio(name: str, form: str) -> str:
        has_both = {OURS, name} <= timed.keys()
        return format(timed[name].seconds / timed[OURS].seconds, form) if has_both else ""

    times = [f"{timed[x].seconds * 1e3:,.3f}" if x in timed else outcomes[x] for x in (OURS, XLA)]
    compiles = (f"{timed[x].compile_seconds:.1f}" if x in timed else "-" for x in (OURS, XLA))
    cells = [
        case.name,
        *map(str, times),
        ratio(XLA, ".3g"),
        ratio(COPY, ".0%"),
        " / ".join(compiles),
    ]
    check: Any = measure_programs.check if isinstance(case, programs.Case) else measure.check
    try:
        if {OURS, XLA} <= timed.keys():
            check(case, {name: x.prepared for name, x in timed.items()})
    except AssertionError as error:
        print(error, file=sys.stderr)
        return [*cells[:3], "**results differ**", *cells[4:]], False
    return cells, OURS in timed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for case names")
    parser.add_argument("--limit", type=float, default=60, help="seconds for each compile or run")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes, for a rehearsal")
    parser.add_argument("--save", type=Path, help="a file for the times, in seconds, as JSON")
    options = parser.parse_args()
    every: list[Case] = [*programs.on_gpu(options.shrink), *cases.on_gpu(options.shrink)]
    if not (chosen := [case for case in every if re.search(options.filter, case.name)]):
        sys.exit(f"No case matches {options.filter!r}. A name reads like {every[0].name!r}.")
    # XLA would use TF32, and then neither agree with jaxkern nor do the same work.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    device, start, seconds = Device(options.limit), time.perf_counter(), {}

    def run(case: Case) -> tuple[list[str], bool]:
        if isinstance(case, programs.Case) and case.missing_library:
            return [case.name, f"needs {case.missing_library}", *[""] * 4], True
        is_large = isinstance(case, cases.Case)
        outcomes = {name: device.time(*job, is_large) for name, job in _jobs(case).items()}
        seconds[case.name] = {k: x.seconds for k, x in outcomes.items() if isinstance(x, Timing)}
        return _row(case, outcomes)

    print(report.table(_HEADER, []), end="", flush=True)
    failures = 0
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done in concurrent.futures.as_completed([pool.submit(run, x) for x in chosen]):
            cells, is_right = done.result()
            failures += not is_right
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{failures} of {len(chosen)} cases failed, in {time.perf_counter() - start:.0f} s.")
    if options.save:
        options.save.write_text(json.dumps(seconds, indent=2) + "\n")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
