"""Runs a jaxpr that was traced outside `jit`, with the executable of an earlier one like it.

Such a function is traced at every call, as it may read anything. Its arrays are operands, and so is
any number that is seen to change, such as a learning rate.
"""

import collections
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern import compat
from jaxkern.frontend import jaxprs, structure

# From a function and its arguments to the results, by way of kernels.
Compile = Callable[[Callable[..., list[Any]], Sequence[Any]], Sequence[Any]]

# Each holds an executable, of a megabyte or more.
_KEPT = 128
# Compilers fold these, and they are seldom what a schedule's value happens to be.
_PLAIN = (0, 0.5, 1, 2, math.inf)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """`fixed` has the literals that are compiled in, by their positions. Others are operands."""

    jitted: Callable[..., Any]
    fixed: Mapping[int, Hashable]


_entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
_lock = threading.Lock()


def run(
    name: str,
    settings: Hashable,
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    compiled: Compile,
    floats: Collection[float] = (),
) -> list[Any]:
    """`settings` is all else that `compiled` depends on. `floats` were the function's arguments."""
    key, literals = structure.without_numbers(jaxpr)
    slot, values = (name, settings, key), [structure.spelled(x.val) for x in literals]
    with _lock:
        entry = _entries.pop(slot, None)
        if entry:
            fixed = {i: x for i, x in entry.fixed.items() if x == values[i]}
        else:
            fixed = {i: values[i] for i, x in enumerate(literals) if not _may_vary(x, floats)}
        if not entry or len(fixed) < len(entry.fixed):
            lifted = [x for i, x in enumerate(literals) if i not in fixed]
            entry = _Entry(_jitted(name, jaxpr, lifted, compiled), fixed)
        _entries[slot] = entry
        if len(_entries) > _KEPT:
            _entries.popitem(last=False)
    numbers = [x.val for i, x in enumerate(literals) if i not in fixed]
    return entry.jitted(list(args), list(jaxpr.consts), numbers)


def _may_vary(literal: Literal, floats: Collection[float]) -> bool:
    aval = jaxprs.type_of(literal)
    if aval.shape or not floats or not jax.dtypes.issubdtype(aval.dtype, np.floating):
        return bool(aval.shape)
    value = float(literal.val)
    return abs(value) not in _PLAIN or value in floats


def _jitted(
    name: str, jaxpr: ClosedJaxpr, lifted: Sequence[Literal], compiled: Compile
) -> Callable[..., Any]:
    inner = jaxpr.jaxpr
    # Without its constants, which must not be kept alive.
    inputs = [*inner.constvars, *inner.invars]
    opened = compat.closed(jaxprs.from_equations(inputs, inner.outvars, inner.eqns))

    def call(args: list[Any], consts: list[Any], numbers: list[Any]) -> list[Any]:
        given = dict(zip(map(id, lifted), numbers, strict=True))

        def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            args = [given.get(id(atom), x) for atom, x in zip(eqn.invars, args, strict=True)]
            inside = list(jaxprs.within(eqn))[1:] if given and structure.opens(eqn) else []
            with eqn.ctx.manager:
                if not any(id(x) in given for each in inside for x in each.invars):
                    return jaxprs.bind(eqn, args)
                if eqn.primitive.name in compat.CALLS:
                    return jaxprs.run(jaxprs.callee(eqn), args, apply)
                return jaxprs.restaged(eqn, args, lambda body, xs: jaxprs.run(body, xs, apply))

        def function(*args: Any) -> list[Any]:
            return jaxprs.run(opened, [*consts, *args], apply)

        # To find a NaN, JAX runs a jitted function again, one operation at a time.
        return function(*args) if compat.is_eager() else list(compiled(function, args))

    call.__name__ = call.__qualname__ = name
    return jax.jit(call)
