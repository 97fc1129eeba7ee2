"""Measures what each kind of work takes, and writes jaxkern/cpu/figures.py.

    python -m tools.measure_costs OTHER_PYTHON

It times the probes and the tuned part of the corpus, as one kernel and with XLA, on AVX2. XLA's
time is the least of this Python's JAX and the other's. Use two cores, with nothing else running.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.worker import hold_to_avx2

hold_to_avx2()  # Before JAX is imported.

import jax  # noqa: E402
import numpy as np  # noqa: E402
import scipy.optimize  # noqa: E402

from benchmarks import corpus  # noqa: E402
from jaxkern import jaxprs  # noqa: E402
from jaxkern.cpu import figures, plans  # noqa: E402
from jaxkern.frontend.program import Call, Origin  # noqa: E402
from jaxkern.frontend.trace import program_of  # noqa: E402
from jaxkern.primitive import inline, route  # noqa: E402
from jaxkern.schedule.price import Work, kernels, xla  # noqa: E402
from tools.cost_probes import Probe, probes  # noqa: E402

# The work of a program, and its time in nanoseconds.
Sample = tuple[Work, float]

_SECONDS = 0.04
# A small program of the corpus is also timed on this many items.
_ITEMS, _SMALL_BYTES = 24, 1 << 17
# A time is known only to within this.
_NOISE = 1500
# An error that would choose a slower kernel weighs this many times as much as one the other way.
_CAUTION = 2


def cases() -> Iterator[Probe]:
    yield from probes()
    for program in (x for x in corpus.programs() if not (x.is_set_aside or x.library)):
        each = [
            Probe(f"{program.name} {n}", program.function, program.arguments(n))
            for n in program.sizes
        ]
        yield from each
        if sum(x.nbytes for x in each[0].arguments) <= _SMALL_BYTES:
            yield each[0]._replace(name=f"{each[0].name} x {_ITEMS}", items=_ITEMS)


def least_time(function: Callable[..., Any], args: Sequence[jax.Array]) -> float:
    compiled = jax.jit(function).lower(*args).compile()
    times, end = list[int](), time.perf_counter() + _SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        start = time.perf_counter_ns()
        jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter_ns() - start)
    return float(np.quantile(times, 0.25, method="lower"))


@contextlib.contextmanager
def prepared(case: Probe) -> Iterator[tuple[Call, list[jax.Array]]]:
    with jax.enable_x64(any(x.dtype == np.float64 for x in case.arguments)):
        jaxpr = jax.make_jaxpr(lambda *args: jax.tree.leaves(case.function(*args)))(*case.arguments)
        call = Call.of(program_of(Origin("probe"), jaxpr), (case.items,), (), "native")
        call = call.replace(summed=((0,) * case.is_summed,) * len(call.summed))
        yield call, [jax.device_put(np.repeat(x[None], case.items, 0)) for x in case.arguments]


def scheduled(call: Call, args: Sequence[jax.Array]) -> tuple[Work, Callable[..., Any]] | None:
    counted, count = list[Work](), kernels.work_of

    def noting(*given: Any) -> Work:
        counted.append(count(*given))
        return counted[-1]

    with (
        mock.patch.object(kernels, "work_of", noting),
        mock.patch.object(plans, "name_of", lambda *_: None),
        # The old figures may lack a kind.
        mock.patch.object(Work, "nanoseconds", lambda *_: 0),
    ):
        launch, _ = route.offer(call, [jax.typeof(x) for x in args], route.Site("cpu", 1))
    return None if launch.plain else (counted[-1], launch.run)


def net_time(function: Callable[..., Any], args: Sequence[jax.Array]) -> float:
    """Less what JAX takes to call anything."""
    results = len(jax.tree.leaves(jax.eval_shape(function, *args)))
    return max(least_time(function, args) - _dispatch(len(args), results), 0)


@functools.cache
def _dispatch(operands: int, results: int) -> float:
    ones = [jax.device_put(np.float32(1))] * operands
    return least_time(lambda *args: [sum(args) + k for k in range(results)], ones)


def xla_time(case: Probe, call: Call, args: Sequence[jax.Array]) -> float:
    if case.items == 1:
        return net_time(case.function, [x[0] for x in args])
    return net_time(functools.partial(inline.run, call), args)


def has_known_length(call: Call) -> bool:
    return all(x.primitive.name != "while" for x in jaxprs.equations(call.program.jaxpr.jaxpr))


def fitted(samples: Sequence[Sample], lean: int) -> dict[str, float]:
    """Least squares on the logarithm of each time. They `lean` high for 1, and low for -1."""
    kinds = sorted({kind for work, _ in samples for kind in work})
    units = np.array([[work.get(kind, 0) for kind in kinds] for work, _ in samples])
    assert units.any(0).all(), "each kind needs a probe"
    times = np.array([x for _, x in samples]) + _NOISE
    # No figure can be much above this, and a light pull towards it keeps a rare kind from zero.
    most = 1 / (units / times[:, None]).max(0)

    def errors(logs: np.ndarray) -> np.ndarray:
        ratios = np.log((units @ (most * np.exp(logs)) + _NOISE) / times)
        return np.concatenate([ratios * np.where(lean * ratios < 0, _CAUTION, 1), 0.1 * logs])

    logs = scipy.optimize.least_squares(
        errors, np.full(len(kinds), -1.0), loss="soft_l1", f_scale=0.7
    ).x
    return dict(zip(kinds, most * np.exp(logs), strict=True))


def written(ours: Mapping[str, float], theirs: Mapping[str, float]) -> str:
    lines = [
        '"""Nanoseconds for a unit of each kind of work. tools/measure_costs.py writes this."""'
    ]
    for name, table in (("KERNEL", ours), ("XLA", theirs)):
        entries = (f'    "{kind}": {float(f"{x:.3g}")},' for kind, x in table.items())
        lines += ["", f"{name} = {{", *entries, "}"]
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", help="without it, only XLA's times are printed")
    other = parser.parse_args().other
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    command = [other, "-m", "tools.measure_costs"]
    times = json.loads(subprocess.check_output(command)) if other else {}
    ours, theirs = list[Sample](), list[Sample]()
    for case in cases():
        with prepared(case) as (call, args):
            if not has_known_length(call):
                continue
            times[case.name] = min(xla_time(case, call, args), times.get(case.name, np.inf))
            theirs.append((xla.work_of(call, args), times[case.name]))
            if found := other and scheduled(call, args):
                ours.append((found[0], net_time(found[1], args)))
    if other:
        Path(figures.__file__).write_text(written(fitted(ours, 1), fitted(theirs, -1)))
    else:
        json.dump(times, sys.stdout)


if __name__ == "__main__":
    main()
