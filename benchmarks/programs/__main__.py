"""Times whole programs under jk.vmap, beside jax.vmap and every peer that is installed."""

import argparse
import contextlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import OURS, XLA
from benchmarks.programs import cases, measure, report
from benchmarks.worker import Worker, hold_to_avx2

_NUMBA, _DRJIT, _KEOPS = "Numba", "Dr.Jit", "KeOps"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for program names")
    parser.add_argument("--newest-jax", metavar="PYTHON", help="a Python with the newest JAX")
    parser.add_argument("--older-jax", metavar="PYTHON", help="a Python with JAX 0.4.30")
    parser.add_argument(
        "--skip",
        nargs="*",
        default=[],
        choices=(OURS, _NUMBA, _DRJIT, _KEOPS, measure.TORCH, measure.MUJOCO),
        metavar="PEER",
        help="any of %(choices)s. XLA always runs, as results are checked against it",
    )
    parser.add_argument(
        "--first-calls", action="store_true", help="also time compiling, which is slow"
    )
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="the folder")
    return parser.parse_args()


def _contenders(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    found = {OURS: {"factory": "programs.jaxkern"}, XLA: {"factory": "programs.xla"}}
    if options.newest_jax:
        found[f"{XLA}, newest"] = {"factory": "programs.xla", "python": options.newest_jax}
        if not subprocess.run([options.newest_jax, "-c", "import jaxkern"]).returncode:
            found[measure.OURS_NEWEST] = {"factory": "programs.fused", "python": options.newest_jax}
    if options.older_jax:
        found[measure.OLDER] = {"factory": "programs.older_xla", "python": options.older_jax}
    if importlib.util.find_spec("numba"):
        found[_NUMBA] = {"factory": "programs.numba"}
    if importlib.util.find_spec("drjit"):
        found[_DRJIT] = {"factory": "programs.drjit_avx2" if options.avx2 else "programs.drjit"}
    if importlib.util.find_spec("pykeops"):
        found[_KEOPS] = {"factory": "programs.keops"}
    if importlib.util.find_spec("torch"):
        found[measure.TORCH] = {"factory": "programs.torch"}
    if importlib.util.find_spec("mujoco"):
        found[measure.MUJOCO] = {"factory": "programs.mujoco"}
    return {name: how for name, how in found.items() if not name.startswith(tuple(options.skip))}


def main() -> None:
    options = _options()
    every = cases.CASES
    chosen = [case for case in every if re.search(options.filter, case.name)]
    if not chosen:
        sys.exit(f"No program matches {options.filter!r}. A name reads like {every[0].name!r}.")
    left_out = [f"{x.name} needs {x.missing_library}.\n" for x in chosen if x.missing_library]
    chosen = [case for case in chosen if not case.missing_library]
    if not chosen:
        sys.exit("".join(left_out))
    os.environ["JAX_PLATFORMS"] = "cpu"
    if options.avx2:
        hold_to_avx2()

    results = []
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(contextlib.closing(Worker(**how)))
            for name, how in _contenders(options).items()
        }
        for done, case in enumerate(chosen):
            results.append(measure.measure(case, workers, options.first_calls))
            times = ", ".join(f"{k} {1e3 * x:.3g} ms" for k, x in results[-1].seconds.items())
            print(f"{done + 1}/{len(chosen)} {case.name}: {times}", file=sys.stderr)
    parts = [report.speeds(results), *left_out]
    parts += [report.first_calls(results)] * options.first_calls
    checks = [check for check in cases.SCALING if check[0] in chosen]
    if checks and OURS not in options.skip:
        parts.append(report.scaling([measure.growth(*check) for check in checks]))

    path = options.out / ("programs-avx2.md" if options.avx2 else "programs.md")
    options.out.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(parts))
    print(f"Written to {path}.\n", "\n".join(parts), sep="\n")


if __name__ == "__main__":
    main()
