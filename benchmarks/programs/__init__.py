"""Whole programs, each run on a batch of items: jk.vmap beside jax.vmap and its peers.

To add a program, give it a row in `cases.py`, and a function of the same name in `inputs.py` and
`with_jax.py`, `with_long_axes.py` or `with_libraries.py`. A peer runs it if the peer's module has
that name too. One of `simulations.py`, `chains.py`, `networks.py` or `matrices.py` needs no inputs.

The functions here are the factories that `benchmarks.worker` calls. Each imports its own library,
as a contender's interpreter need not have the others.
"""

import functools
import importlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.programs.cases import Case

Run = Callable[[], Any]

to_numpy = np.asarray


def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def jaxkern(case: Case) -> Run:
    return _module("compiling").with_jaxkern(case)()


def fused(case: Case) -> Run | None:
    """Part of a fused program stays with XLA, so it depends on the JAX version as XLA does."""
    return jaxkern(case) if case.twin == "fuse" else None


def xla(case: Case) -> Run:
    return _module("compiling").with_xla(case)()


def numba(case: Case) -> Run | None:
    return _by_hand(case) if case.copies else _on_numpy("with_numba", case)


def _by_hand(case: Case) -> Run | None:
    if case.gradient or not (function := getattr(_module("by_hand"), case.program, None)):
        return None
    make = getattr(_module("simulations"), case.program)
    _, args = make(np.random.default_rng(0), case.items, case.steps)
    narrowed = (x if x.dtype == bool else x.astype(np.float32) for x in args)
    return functools.partial(function, *narrowed, case.steps)


def older_xla(case: Case) -> Run | None:
    """Many keep JAX 0.4.30 for single simulations, as its loops are faster."""
    # It aborts on the flag that holds XLA to AVX2, so it keeps the machine's widest vectors.
    os.environ.pop("XLA_FLAGS", None)
    is_simulation = case.copies and case.compared == 1
    return xla(case) if is_simulation and not case.missing_library else None


def keops(case: Case) -> Run | None:
    return _on_numpy("with_keops", case)


def mujoco(case: Case) -> Run | None:
    return _module("with_robots").with_c_engine(case) if case.program == "robot_rollout" else None


def torch(case: Case) -> Run | None:
    function = getattr(_module("with_torch"), case.program, None)
    return function and function(case.items, case.steps, **case.statics)


def _on_numpy(module: str, case: Case) -> Run | None:
    function = getattr(_module(module), case.program, None)
    return function and functools.partial(function, *case.operands(), **case.statics)


def drjit(case: Case) -> Run | None:
    return _module("with_drjit").prepare(case)


def drjit_avx2(case: Case) -> Run | None:
    _module("with_drjit").hold_to_avx2()
    return drjit(case)


def jaxkern_first_call(case: Case) -> Run:
    return _first_call(_module("compiling").with_jaxkern(case))


def xla_first_call(case: Case) -> Run:
    return _first_call(_module("compiling").with_xla(case))


def _first_call(build: Callable[[], Run]) -> Run:
    """A worker reports only results, so this one's result is the time to compile and run once."""
    start = time.perf_counter()
    build()()
    seconds = np.array([time.perf_counter() - start])
    return lambda: seconds
