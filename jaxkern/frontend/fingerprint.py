"""A digest of all that a program's graph depends on, which is the same in every process.

It is taken once calls, composites and other libraries' primitives are opened, so no Python function
is left that could change the graph.
"""

import enum
import functools
import hashlib
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from jaxkern.frontend import registry, steps
from jaxkern.frontend.elements import KEY
from jaxkern.frontend.program import Program, per_program
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.jaxprs import compat

# Read now, as an upgrade may replace the files under a running process.
_SOURCES = [x.read_bytes() for x in sorted(Path(__file__).parents[1].rglob("*.py"))]
_OURSELVES = hashlib.sha256(b"\0".join(_SOURCES)).hexdigest() if _SOURCES else None
del _SOURCES


class _Unknown(Exception):
    """A parameter is of a type whose meaning may not show in its text."""


@per_program
def fingerprint(program: Program) -> str | None:
    """None if the program holds something that cannot be told apart for sure."""
    block = steps.opened(program)
    steps.check(block)
    flags = program.row_inputs, program.row_outputs, program.x64, program.repeats, program.entrywise
    try:
        whole = _OURSELVES, jax.__version__, np.__version__, flags, _of_block(block)
    except _Unknown:
        return None
    return _OURSELVES and _digest(whole)


def _of_block(block: Block) -> list[Any]:
    numbers: dict[Var, int] = {}

    def of_var(x: Var) -> Any:
        if x in numbers:
            return numbers[x]
        numbers[x] = len(numbers)
        value = x.value
        if value is not None and x.dtype == KEY:
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        return x.shape, _name(x.dtype), _of_value(value)

    def of_step(step: Step) -> Any:
        variables = list(map(of_var, step.inputs)), list(map(of_var, step.outputs))
        if step.callee:
            return variables, _of_callee(step.callee)
        return step.name, step.rounds, _of_params(step), variables, *map(_of_block, step.bodies)

    return [
        list(map(of_var, block.inputs)),
        list(map(of_step, block.steps)),
        list(map(of_var, block.outputs)),
    ]


_callees: weakref.WeakKeyDictionary[Block, str] = weakref.WeakKeyDictionary()


def _of_callee(block: Block) -> str:
    if block not in _callees:
        _callees[block] = _digest(_of_block(block))
    return _callees[block]


def _digest(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _of_params(step: Step) -> Any:
    if step.name == steps.CALLBACK:
        return None
    params = {key: x for key, x in step.params.items() if key not in registry.PLACEMENT}
    if step.name == "scan":
        params |= dict.fromkeys(compat.SCAN_STRUCTURE, compat.scan_counts(step.params))
    return [(key, _of_value(x)) for key, x in params.items()]


def _of_value(x: Any) -> Any:
    if x is None or type(x) in (bool, int, str) or isinstance(x, enum.Enum | np.dtype):
        return x
    if isinstance(x, tuple | list):
        return [_of_value(each) for each in x]
    if isinstance(x, Primitive) and registry.is_jaxs_own(x):
        return x.name
    if isinstance(x, type):
        return x.__module__, x.__qualname__
    if isinstance(x, int | float | complex) or hasattr(x, "__array__"):
        values = np.asarray(x)
        return _name(values.dtype), values.shape, hashlib.sha256(values.tobytes()).hexdigest()
    # A jaxpr is among the step's bodies, and a rule calls no function of the user's.
    if isinstance(x, Jaxpr | ClosedJaxpr) or callable(x):
        return ...
    raise _Unknown


@functools.cache
def _name(dtype: Any) -> str:
    return str(dtype)
