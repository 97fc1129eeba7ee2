"""Measures what each kind of work takes, and writes jaxkern/cpu/figures.py.

    python -m tools.measure_costs OTHER_PYTHON

It times the probes, the benchmark's simulations and the tuned part of the corpus, as one kernel and
with XLA, on AVX2. XLA gets figures for this Python's JAX, and for the other's. Use two cores, with
nothing else running.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from benchmarks.worker import hold_to_avx2

hold_to_avx2()  # Before JAX is imported.

import jax  # noqa: E402
import numpy as np  # noqa: E402

from benchmarks import corpus  # noqa: E402
from benchmarks.programs import simulations  # noqa: E402
from benchmarks.programs.cases import CASES  # noqa: E402
from jaxkern import jaxprs  # noqa: E402
from jaxkern.cpu import figures, plans  # noqa: E402
from jaxkern.frontend import inline  # noqa: E402
from jaxkern.frontend.program import Call, Origin  # noqa: E402
from jaxkern.frontend.trace import program_of  # noqa: E402
from jaxkern.primitive import route  # noqa: E402
from jaxkern.schedule.price import Work, vectors, xla  # noqa: E402
from jaxkern.schedule.price.work import MARGIN  # noqa: E402
from tools.cost_probes import ROUTINES, Probe, probes  # noqa: E402
from tools.fitting import Sample, at_best, fitted, write  # noqa: E402

# Between calls the caller does something else, and JAX's thread goes to sleep.
_SHORT_CALL = """
import sys, timeit, jax
jax.config.update("jax_cpu_enable_async_dispatch", sys.argv[1] == "there")
f, x = jax.jit(lambda x: x @ x[0]), jax.numpy.ones((200, 200))
call, between = lambda: f(x).block_until_ready(), "sum(range(20_000))"
print(sorted(timeit.repeat(call, between, number=1, repeat=2000))[1000])
"""
_SECONDS = 0.04
# A small program of the corpus is also timed on this many items.
_ITEMS, _SMALL_BYTES = 24, 1 << 17


def cases() -> Iterator[Probe]:
    yield from probes()
    for case in (x for x in CASES if x.copies and not x.gradient):
        if make := getattr(simulations, case.program, None):
            function, args = make(np.random.default_rng(0), case.items, case.steps)
            yield Probe(case.name, function, list(map(np.asarray, jax.device_put(args))))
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


def for_each(x: np.ndarray, items: int) -> np.ndarray:
    """A core would foresee the branches and the reads of items that are all the same number."""
    copies = np.repeat(x[None], items, 0)
    return copies if x.ndim else np.random.default_rng(0).random(items).astype(x.dtype)


@contextlib.contextmanager
def prepared(case: Probe) -> Iterator[tuple[Call, list[jax.Array]]]:
    with jax.enable_x64(any(x.dtype == np.float64 for x in case.arguments)):
        jaxpr = jax.make_jaxpr(lambda *args: jax.tree.leaves(case.function(*args)))(*case.arguments)
        call = Call.of(program_of(Origin("probe"), jaxpr), (case.items,), (), "native")
        call = call.replace(summed=((0,) * case.is_summed,) * len(call.summed))
        yield call, [jax.device_put(for_each(x, case.items)) for x in case.arguments]


def scheduled(call: Call, args: Sequence[jax.Array]) -> tuple[Work, Callable[..., Any]] | None:
    counted, count = list[Work](), vectors.work_of

    def noting(*given: Any) -> Work:
        counted.append(count(*given))
        return counted[-1]

    with (
        mock.patch.object(vectors, "work_of", noting),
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


def handover() -> float:
    """What a short computation takes longer on another thread."""
    commands = ([sys.executable, "-c", _SHORT_CALL, x] for x in ("there", "here"))
    there, here = (float(subprocess.check_output(x)) for x in commands)
    return (there - here) * 1e9


def has_known_length(call: Call) -> bool:
    return all(x.primitive.name != "while" for x in jaxprs.equations(call.program.jaxpr.jaxpr))


def samples(of_kernels: bool) -> Iterator[Sample]:
    for case in cases():
        with prepared(case) as (call, args):
            if not has_known_length(call):
                continue
            if not (of_kernels or case.is_summed):
                yield xla.work_of(call, args, xla.OnCpu), xla_time(case, call, args)
            elif found := of_kernels and scheduled(call, args):
                yield found[0], net_time(found[1], args)


def crossing(probe_of: Callable[[int], Probe], sizes: Sequence[int]) -> int:
    """The first size at which no kernel beats XLA's library."""
    for size in sizes:
        with prepared(case := probe_of(size)) as (call, args):
            found = scheduled(call, args)
            if not found or xla_time(case, call, args) < MARGIN * net_time(found[1], args):
                break
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", help="without it, XLA's figures are only printed")
    other = parser.parse_args().other
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # A virtual machine's cores are near each other at some times and far at others, so the kernels
    # are timed both first and last.
    ours = list(samples(True)) if other else []
    theirs = {jax.__version__: at_best(list(samples(False))) | {"handover": handover()}}
    library = {name: crossing(*x) for name, x in ROUTINES.items()}
    if not other:
        return json.dump([theirs, library], sys.stdout)
    more, sizes = json.loads(subprocess.check_output([other, "-m", "tools.measure_costs"]))
    library = {name: max(n, sizes[name]) for name, n in library.items()}
    ours += samples(True)
    return write(figures, KERNEL=fitted(ours, 1), XLA=theirs | more, LIBRARY=library)


if __name__ == "__main__":
    main()
