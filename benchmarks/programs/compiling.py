"""Compiles a program for XLA or for jaxkern.

Each function loads the libraries and the operands, and returns the work of a first call undone.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.programs import (
    Run,
    chains,
    matrices,
    networks,
    simulations,
    unchanged,
    with_jax,
    with_libraries,
    with_long_axes,
)
from benchmarks.programs.cases import Case


def plain_twin(case: Case) -> Callable[..., Any]:
    return (lambda function: function) if case.twin == "fuse" else jax.vmap


def with_xla(case: Case) -> Callable[[], Run]:
    return _builder(case, case.xla or case.program, plain_twin(case), contextlib.nullcontext)


def with_jaxkern(case: Case) -> Callable[[], Run]:
    import jaxkern as jk  # A peer's interpreter need not have it.

    # A fallback is then an error, and cannot pass for a kernel.
    return _builder(case, case.program, getattr(jk, case.twin), lambda: jk.backend("native"))


def _program(name: str) -> Callable[..., Any]:
    modules = with_jax, with_long_axes, with_libraries
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def function_of(case: Case, name: str, twin: Callable[..., Any]) -> unchanged.Program:
    if case.robot:
        return getattr(importlib.import_module("benchmarks.programs.with_robots"), name)(twin, case)
    if case.copies:
        modules = simulations, chains, networks, matrices
        make = next(getattr(module, name) for module in modules if hasattr(module, name))
        function, args = make(np.random.default_rng(0), case.items, case.steps, **case.statics)
        return simulations.run_by(twin, function, args, case.copies, case.gradient)
    if case.twin != "fuse":
        return functools.partial(_program(name), twin, **case.statics), tuple(case.operands())
    function, args = getattr(unchanged, name)(np.random.default_rng(0), case.items, case.steps)
    return twin(function), args


def _builder(
    case: Case, name: str, twin: Callable[..., Any], context: Callable[[], Any]
) -> Callable[[], Run]:
    function, args = function_of(case, name, twin)
    args = jax.block_until_ready(jax.device_put(args))

    def build() -> Run:
        with context():
            compiled = (
                jax.jit(lambda *args: tuple(jax.tree.leaves(function(*args))))
                .lower(*args)
                .compile()
            )
        return lambda: jax.block_until_ready(compiled(*args))

    return build
