"""Times a probe as one kernel and with XLA, on either back end, and counts the kernel's work."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxkern import gpu, jaxprs
from jaxkern.cpu import plans
from jaxkern.frontend import inline
from jaxkern.frontend.program import Call, Origin
from jaxkern.frontend.trace import program_of
from jaxkern.primitive import route
from jaxkern.schedule.price import Work, vectors, xla
from jaxkern.schedule.price.work import MARGIN
from tools.cost_probes import ROUTINES, Probe
from tools.fitting import Sample

_SECONDS = 0.04


class Scheduled(NamedTuple):
    work: Work
    run: Callable[..., Any]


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


class Machine(NamedTuple):
    """JAX's default device, or under the back end "interpret", a rehearsal of a GPU."""

    is_gpu: bool
    backend: str = "native"

    @contextlib.contextmanager
    def prepared(self, case: Probe) -> Iterator[tuple[Call, list[jax.Array]]]:
        with jax.enable_x64(any(x.dtype == np.float64 for x in case.arguments)):
            leaves = jax.make_jaxpr(lambda *args: jax.tree.leaves(case.function(*args)))
            program = program_of(Origin("probe"), leaves(*case.arguments))
            call = Call.of(program, (case.items,), (), self.backend)
            call = call.replace(summed=((0,) * case.is_summed,) * len(call.summed))
            yield call, [jax.device_put(for_each(x, case.items)) for x in case.arguments]

    def scheduled(self, call: Call, args: Sequence[jax.Array]) -> Scheduled | None:
        """The way that is chosen is the last to be priced."""
        counted, count = list[Work](), vectors.work_of

        def of_vectors(*given: Any) -> Work:
            counted[:] = [count(*given)]
            return counted[0]

        def of_threads(scheduled: Any) -> float:
            counted[:] = [gpu.prices.work_of(x.kernel) for x in scheduled.stages]
            return 0

        with (
            mock.patch.object(vectors, "work_of", of_vectors),
            mock.patch.object(gpu.prices, "of_stages", of_threads),
            mock.patch.object(plans, "name_of", lambda *_: None),
            # The old figures may lack a kind.
            mock.patch.object(Work, "nanoseconds", lambda *_: 0),
        ):
            site = route.Site("cuda" if jax.default_backend() == "gpu" else "cpu", 1)
            launch, _ = route.offer(call, [jax.typeof(x) for x in args], site)
        return None if launch.plain else Scheduled(functools.reduce(Work.add, counted), launch.run)

    def of_kernels(self, cases: Iterable[Probe]) -> Iterator[Sample]:
        for case in cases:
            with self.prepared(case) as (call, args):
                if found := _has_known_length(call) and self.scheduled(call, args):
                    yield found.work, net_time(found.run, args)

    def of_xla(self, cases: Iterable[Probe]) -> Iterator[Sample]:
        for case in (x for x in cases if not x.is_summed):
            with self.prepared(case) as (call, args):
                if _has_known_length(call):
                    work = xla.work_of(call, args, xla.OnGpu if self.is_gpu else xla.OnCpu)
                    yield xla.on_gpu(work) if self.is_gpu else work, xla_time(case, call, args)

    def library(self, resized: Callable[[Probe], Probe] = lambda x: x) -> dict[str, int]:
        """For each routine of XLA's libraries, the first size at which no kernel beats it."""

        def loses(case: Probe) -> bool:
            with self.prepared(case) as (call, args):
                found = self.scheduled(call, args)
                return not found or xla_time(case, call, args) < MARGIN * net_time(found.run, args)

        return {
            name: next((n for n in sizes if loses(resized(probe_of(n)))), sizes[-1])
            for name, (probe_of, sizes) in ROUTINES.items()
        }


def _has_known_length(call: Call) -> bool:
    return all(x.primitive.name != "while" for x in jaxprs.equations(call.program.jaxpr.jaxpr))
