"""Times each program of the corpus under jk.fuse, beside XLA in the installed JAX."""

import argparse
import contextlib
import dataclasses
import functools
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.programs.cases import NO_LOSS
from benchmarks.worker import hold_to_avx2

_ROUNDS, _TURN_SECONDS = 5, 0.012
# Of the largest value in a result. The contenders round and sum in different ways.
_TOLERANCE = 1e-2


@dataclasses.dataclass(frozen=True)
class Result:
    """Each figure is XLA's time over ours, but `first_call` is ours over XLA's.

    Attributes:
      forced: that of the whole program as one kernel, if that was asked for and it can be one.
    """

    program: corpus.Program
    size: int
    gain: float
    has_kernels: bool
    first_call: float
    agrees: bool
    forced: float | None

    def __str__(self) -> str:
        notes = [
            *[f"as one kernel {self.forced or 0:.2f}"] * bool(self.forced),
            *["left to XLA"] * (not self.has_kernels),
            *["DISAGREES"] * (not self.agrees),
        ]
        name = f"{self.program.name}, {self.size:,}"
        return f"{name:50}{self.gain:7.2f}   first call {self.first_call:5.2f}   {', '.join(notes)}"


def _seconds(runs: Sequence[Callable[[], Any]]) -> list[float]:
    """They take turns."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(_ROUNDS):
        for run, own in zip(runs, times, strict=True):
            run()  # The first call pays for the memory that the last contender freed.
            start = now = time.perf_counter()
            while now - start < _TURN_SECONDS:
                run()
                before, now = now, time.perf_counter()
                own.append(now - before)
    return list(map(statistics.median, times))


def _agree(got: Sequence[Any], want: Sequence[Any]) -> bool:
    pairs = ((1.0 * np.asarray(x), 1.0 * np.asarray(y)) for x, y in zip(got, want, strict=True))
    return all(np.allclose(x, y, 0, _TOLERANCE * abs(y).max()) for x, y in pairs)


def measure(program: corpus.Program, size: int, forces: bool) -> Result:
    import jax  # After the variables that hold it to AVX2 are set.

    import jaxkern as jk

    def as_one_kernel(*args: Any) -> Any:
        with jk.backend("native"):
            return jk.vmap(program.function)(*(x[None] for x in args))

    def built(function: Callable[..., Any]) -> tuple[Callable[[], Any], bool, float]:
        jax.clear_caches()
        start, lowered = time.perf_counter(), jax.jit(lambda *args: function(*args)).lower(*args)
        run = functools.partial(lambda f: jax.block_until_ready(f(*args)), lowered.compile())
        run()
        return run, "@jaxkern" in lowered.as_text(), time.perf_counter() - start

    with jax.enable_x64(program.dtype is np.float64):
        args = jax.device_put(program.arguments(size))
        jax.eval_shape(program.function, *args)  # It imports its library.
        theirs, _, their_first = built(program.function)
        ours, has_kernels, first = built(jk.fuse(program.function))
        runs = [theirs, ours]
        with contextlib.suppress(NotImplementedError):
            runs += [built(as_one_kernel)[0]] if forces else []
        xla, own, *forced = _seconds(runs)
        agrees = _agree(jax.tree.leaves(ours()), jax.tree.leaves(theirs()))
    return Result(
        program,
        size,
        xla / own,
        has_kernels,
        first / their_first,
        agrees,
        xla / forced[0] if forced else None,
    )


def summary(title: str, results: Sequence[Result]) -> str:
    mean, count = statistics.geometric_mean, len({x.program.name for x in results})
    losses = sorted(x.gain for x in results if x.has_kernels and x.gain < NO_LOSS)
    alone = [x.first_call for x in results if not x.has_kernels]
    gain, slowing = mean(x.gain for x in results), mean(alone or [1])
    lines = [
        f"{title}: {count} programs in {len(results)} cases, with a mean of {gain:.2f}.",
        f"  {len(losses)} with a kernel are under {NO_LOSS}: {np.round(losses, 2)}",
        f"  {len(alone)} are left to XLA, and their first calls take {slowing:.2f} times as long.",
    ]
    if any(x.forced for x in results):
        share = mean(min(x.gain / (x.forced or x.gain), 1) for x in results)
        lines.append(f"  fuse gets {share:.0%} of the better of itself and one forced kernel.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for program names")
    parser.add_argument("--part", choices=("tuned", "aside", "all"), default="tuned")
    parser.add_argument("--forced", action="store_true", help="also time each as one kernel")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    options = parser.parse_args()
    if options.avx2:
        hold_to_avx2()
    parts: dict[str, list[Result]] = {"tuned": [], "aside": []}
    for program in corpus.programs():
        part = "aside" if program.is_set_aside else "tuned"
        if options.part not in (part, "all") or not re.search(options.filter, program.name):
            continue
        if not program.can_run:
            print(f"{program.name} needs {program.library}.")
        for size in program.sizes if program.can_run else ():
            parts[part].append(measure(program, size, options.forced))
            print(parts[part][-1], flush=True)
    print(*(summary(*part) for part in parts.items() if part[1]), sep="\n")


if __name__ == "__main__":
    main()
