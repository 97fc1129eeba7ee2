"""Measures every figure of the price, and writes a back end's `figures.py`.

    python -m tools.measure_costs OTHER_PYTHON
    python -m tools.measure_costs --gpu

On a CPU it times the probes, the benchmark's simulations and the tuned part of the corpus, as one
kernel and with XLA, on AVX2. XLA gets figures for this Python's JAX, and for the other's. Use two
cores, with nothing else running.

On a GPU it times the probes, with enough items to fill the card. XLA's figures are also fitted to
its times for the benchmark's programs, which `python -m benchmarks.gpu --save tools/gpu_times.json`
records. With no GPU, those times are all that it fits, and the other figures stay.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.worker import hold_to_avx2

hold_to_avx2()  # Before JAX is imported.

import jax  # noqa: E402
import numpy as np  # noqa: E402

from benchmarks import corpus  # noqa: E402
from benchmarks.measure import XLA  # noqa: E402
from benchmarks.programs import cases, compiling, simulations  # noqa: E402
from jaxkern.cpu import figures as on_cpu  # noqa: E402
from jaxkern.frontend.program import Origin  # noqa: E402
from jaxkern.frontend.trace import program_of  # noqa: E402
from jaxkern.gpu import figures as on_gpu  # noqa: E402
from jaxkern.schedule.price import xla  # noqa: E402
from tools.cost_probes import Probe, filling_a_gpu, probes  # noqa: E402
from tools.fitting import Sample, at_best, fitted, write  # noqa: E402
from tools.probing import Machine  # noqa: E402

# Between calls the caller does something else, and JAX's thread goes to sleep.
_SHORT_CALL = """
import sys, timeit, jax
jax.config.update("jax_cpu_enable_async_dispatch", sys.argv[1] == "there")
f, x = jax.jit(lambda x: x @ x[0]), jax.numpy.ones((200, 200))
call, between = lambda: f(x).block_until_ready(), "sum(range(20_000))"
print(sorted(timeit.repeat(call, between, number=1, repeat=2000))[1000])
"""
# A small program of the corpus is also timed on this many items.
_ITEMS, _SMALL_BYTES = 24, 1 << 17
# JAX takes this many nanoseconds to start a computation on a GPU and wait for it.
_GPU_DISPATCH = 60_000


def cpu_cases() -> Iterator[Probe]:
    yield from probes()
    for case in (x for x in cases.CASES if x.copies and not x.gradient):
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


def handover() -> float:
    """What a short computation takes longer on another thread."""
    commands = ([sys.executable, "-c", _SHORT_CALL, x] for x in ("there", "here"))
    there, here = (float(subprocess.check_output(x)) for x in commands)
    return (there - here) * 1e9


def measure_cpu(other: str | None) -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    machine = Machine(is_gpu=False)
    # A virtual machine's cores are near each other at some times and far at others, so the kernels
    # are timed both first and last.
    ours = list(machine.of_kernels(cpu_cases())) if other else []
    own = at_best(list(machine.of_xla(cpu_cases()))) | {"handover": handover()}
    theirs, library = {jax.__version__: own}, machine.library()
    if not other:
        return json.dump([theirs, library], sys.stdout)
    more, sizes = json.loads(subprocess.check_output([other, "-m", "tools.measure_costs"]))
    library = {name: max(n, sizes[name]) for name, n in library.items()}
    ours += machine.of_kernels(cpu_cases())
    return write(on_cpu, KERNEL=fitted(ours, 1), XLA=theirs | more, LIBRARY=library)


def recorded() -> Iterator[Sample]:
    """XLA's work and time for each program of the GPU's benchmark."""
    times = json.loads(Path(__file__).with_name("gpu_times.json").read_text())
    for case in cases.on_gpu(1):
        if seconds := times.get(case.name, {}).get(XLA):
            twin = compiling.plain_twin(case)
            function, args = compiling.function_of(case, case.xla or case.program, twin)
            program = program_of(Origin("timed"), jax.make_jaxpr(function)(*args))
            work = xla.on_gpu(xla.OnGpu(xla.opened(program)).total())
            yield work, max(seconds * 1e9 - _GPU_DISPATCH, seconds * 1e9 / 2)


def measure_gpu() -> None:
    theirs, ours, library = list(recorded()), on_gpu.KERNEL, on_gpu.LIBRARY
    if jax.default_backend() == "gpu":
        machine = Machine(is_gpu=True)
        ours = fitted(list(machine.of_kernels(map(filling_a_gpu, probes()))), 1)
        theirs += machine.of_xla(map(filling_a_gpu, probes()))
        library = machine.library(filling_a_gpu)
    else:
        print("JAX sees no GPU, so only XLA's recorded times are fitted.", file=sys.stderr)
    write(on_gpu, KERNEL=ours, XLA=at_best(theirs), LIBRARY=library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", help="without it, XLA's figures are only printed")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    return measure_gpu() if options.gpu else measure_cpu(options.other)


if __name__ == "__main__":
    main()
