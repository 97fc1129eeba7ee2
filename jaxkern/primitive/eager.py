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
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern import jaxprs
from jaxkern.frontend import structure
from jaxkern.jaxprs import compat

# From a function and its arguments to the results, by way of kernels.
Compile = Callable[[Callable[..., list[Any]], Sequence[Any]], Sequence[Any]]

# Each holds an executable, of a megabyte or more.
_KEPT = 128
# Compilers fold these, and they are seldom what a schedule's value happens to be.
_PLAIN = (0, 0.5, 1, 2, math.inf)


@dataclasses.dataclass
class _Entry:
    """`fixed` has the literals that are compiled in, by their positions. Others are operands."""

    fixed: Mapping[int, Hashable]
    jitted: Callable[..., Any] | None = None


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
    entry, lifted = _look_up((name, settings), jaxpr, floats)
    entry.jitted = entry.jitted or _jitted(name, jaxpr, lifted, compiled)
    return entry.jitted(list(args), list(jaxpr.consts), [x.val for x in lifted])


def taking_numbers(
    name: str, jaxpr: ClosedJaxpr, floats: Collection[float]
) -> tuple[ClosedJaxpr, list[Any]]:
    """The jaxpr with the numbers that change as its last inputs, and their values.

    This is for a call under `grad` or `vmap` alone, which must be transformed before it can run.
    """
    _, lifted = _look_up(name, jaxpr, floats)
    if not lifted:
        return jaxpr, []
    count = len(jaxpr.in_avals)

    def function(*args: Any) -> list[Any]:
        return jaxprs.run(jaxpr, args[:count], _replacing(lifted, args[count:], opens_calls=False))

    types = [*jaxpr.in_avals, *(x.aval for x in lifted)]
    return jaxprs.trace_in_place(function, types)[0], [jnp.asarray(x.val) for x in lifted]


def _look_up(
    caller: Hashable, jaxpr: ClosedJaxpr, floats: Collection[float]
) -> tuple[_Entry, list[Literal]]:
    """The entry for jaxprs like this one, and the literals that are operands."""
    key, literals = structure.without_numbers(jaxpr)
    slot, values = (caller, key), [structure.spelled(x.val) for x in literals]
    with _lock:
        entry = _entries.pop(slot, None)
        if entry:
            fixed = {i: x for i, x in entry.fixed.items() if x == values[i]}
        else:
            fixed = {i: values[i] for i, x in enumerate(literals) if not _may_vary(x, floats)}
        if not entry or len(fixed) < len(entry.fixed):
            entry = _Entry(fixed)
        _entries[slot] = entry
        if len(_entries) > _KEPT:
            _entries.popitem(last=False)
    return entry, [x for i, x in enumerate(literals) if i not in fixed]


def _may_vary(literal: Literal, floats: Collection[float]) -> bool:
    aval = jaxprs.type_of(literal)
    if aval.shape or not floats or not jax.dtypes.issubdtype(aval.dtype, np.floating):
        return bool(aval.shape)
    value = float(literal.val)
    return abs(value) not in _PLAIN or value in floats


def _replacing(
    lifted: Sequence[Literal], numbers: Sequence[Any], opens_calls: bool
) -> jaxprs.Apply:
    """Applies an equation with these numbers for these literals. An opened call loses its rule."""
    given = dict(zip(map(id, lifted), numbers, strict=True))

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        args = [given.get(id(atom), x) for atom, x in zip(eqn.invars, args, strict=True)]
        is_call = eqn.primitive.name in compat.CALLS
        opens = given and structure.opens(eqn) and (opens_calls or not is_call)
        inside = list(jaxprs.within(eqn))[1:] if opens else []
        with eqn.ctx.manager:
            if not any(id(x) in given for each in inside for x in each.invars):
                return jaxprs.bind(eqn, args)
            if is_call:
                return jaxprs.run(jaxprs.callee(eqn), args, apply)
            return jaxprs.restaged(eqn, args, lambda body, xs: jaxprs.run(body, xs, apply))

    return apply


def _jitted(
    name: str, jaxpr: ClosedJaxpr, lifted: Sequence[Literal], compiled: Compile
) -> Callable[..., Any]:
    inner = jaxpr.jaxpr
    # Without its constants, which must not be kept alive.
    inputs = [*inner.constvars, *inner.invars]
    opened = compat.closed(jaxprs.from_equations(inputs, inner.outvars, inner.eqns))

    def call(args: list[Any], consts: list[Any], numbers: list[Any]) -> list[Any]:
        def function(*args: Any) -> list[Any]:
            apply = _replacing(lifted, numbers, opens_calls=True)
            return jaxprs.run(opened, [*consts, *args], apply)

        # To find a NaN, JAX runs a jitted function again, one operation at a time.
        return function(*args) if compat.is_eager() else list(compiled(function, args))

    call.__name__ = call.__qualname__ = name
    return jax.jit(call)
