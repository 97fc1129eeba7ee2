"""Fits jaxkern/gpu/figures.py to the times of the GPU's benchmark. The fit itself needs no GPU.

    python -m benchmarks.gpu --save tools/gpu_times.json
    python -m tools.fit_gpu_costs

A side that the file has no times for keeps its figures.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jaxkern as jk
from benchmarks.measure import OURS, XLA
from benchmarks.programs import cases, compiling
from jaxkern.frontend.program import Origin
from jaxkern.frontend.trace import program_of
from jaxkern.gpu import figures, launcher, prices
from jaxkern.schedule.price import Work, xla
from tools.fitting import Sample, at_best, fitted, write

# JAX takes this many nanoseconds to start a computation and wait for it, or half the shortest time.
_DISPATCH = 60_000


def _of_xla(case: cases.Case) -> Work:
    twin = compiling.plain_twin(case)
    function, args = compiling.function_of(case, case.xla or case.program, twin)
    program = program_of(Origin("timed"), jax.make_jaxpr(function)(*args))
    return xla.on_gpu(xla.OnGpu(xla.opened(program)).total())


def _of_kernels(case: cases.Case) -> Work:
    """Nothing, unless the case is one launch, and outside any loop of XLA's."""
    function, args = compiling.function_of(case, case.program, getattr(jk, case.twin))
    launched, launch_of = dict[str, Work](), launcher.launch_of

    def noting(call: Any, summary: str, kernels: Any, run: Any) -> Any:
        launched[summary] = Work()
        for kernel in kernels:
            launched[summary].add(prices.work_of(kernel))
        return launch_of(call, summary, kernels, run)

    with mock.patch.object(launcher, "launch_of", noting), jk.backend("interpret"):
        report = jk.explain(function, *jax.eval_shape(lambda: args))
    is_alone = report.startswith("It calls 1 kernel.") and "With XLA:" not in report
    return list(launched.values())[-1] if is_alone else Work()


def samples(times: dict[str, Any], contender: str) -> Iterator[Sample]:
    for case in cases.on_gpu(1):
        seconds = times.get(case.name, {}).get(contender)
        if seconds and (work := (_of_xla if contender == XLA else _of_kernels)(case)):
            yield work, max(seconds * 1e9 - _DISPATCH, seconds * 1e9 / 2)


def main() -> None:
    times = json.loads(Path(__file__).with_name("gpu_times.json").read_text())
    ours, theirs = (list(samples(times, x)) for x in (OURS, XLA))
    write(
        figures,
        KERNEL=fitted(ours, 1) if ours else figures.KERNEL,
        XLA=at_best(theirs) if theirs else figures.XLA,
    )


if __name__ == "__main__":
    main()
