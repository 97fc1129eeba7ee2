"""Compiles a program for XLA or for jaxkern.

Each function loads the libraries and the operands, and returns the work of a first call undone.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.programs import Run, with_jax, with_long_axes
from benchmarks.programs.cases import Case


def with_xla(case: Case) -> Callable[[], Run]:
    return _builder(case, case.xla or case.program, jax.vmap, contextlib.nullcontext)


def with_jaxkern(case: Case) -> Callable[[], Run]:
    import jaxkern as jk  # A peer's interpreter need not have it.

    # A fallback is then an error, and cannot pass for a kernel.
    return _builder(case, case.program, getattr(jk, case.twin), lambda: jk.backend("native"))


def _program(name: str) -> Callable[..., Any]:
    for module in (with_jax, with_long_axes):
        if hasattr(module, name):
            return getattr(module, name)
    from benchmarks.programs import with_libraries  # Only its own programs need its imports.

    return getattr(with_libraries, name)


def _builder(
    case: Case, name: str, vmap: with_jax.Vmap, context: Callable[[], Any]
) -> Callable[[], Run]:
    function = functools.partial(_program(name), vmap, **case.statics)
    args = jax.block_until_ready(jax.device_put(case.operands()))

    def build() -> Run:
        with context():
            compiled = jax.jit(function).lower(*args).compile()
        return lambda: jax.block_until_ready(compiled(*args))

    return build
