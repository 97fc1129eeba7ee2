"""A program for plain XLA that rounds its half types where native code does."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jaxkern import jaxprs
from jaxkern.frontend import halves, steps
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.program import Program, per_program
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.ir.builder import TooLarge
from jaxkern.ir.ops import F32


@per_program
def widened(program: Program) -> Program:
    """A program of the same type, whose half-precision intermediates are float32."""
    jaxpr = program.jaxpr
    atoms = (x for eqn in jaxprs.equations(jaxpr.jaxpr) for x in eqn.outvars)
    has_halves = any(is_half(getattr(x.aval, "dtype", None)) for x in atoms)
    if program.origin.rounds_every_step or not has_halves:
        return program
    try:
        with program.settings():
            block = steps.flatten(jaxpr)
    except TooLarge:
        return program
    halves.mark_rounding(block, _needs_declared_types)

    def function(*args: Any) -> list[Any]:
        return list(map(_declared, _run(block, list(map(_wide, args))), block.outputs))

    return program.derive(function, jaxpr.in_avals)


def _needs_declared_types(step: Step) -> bool:
    if step.is_control:
        return False
    has_jaxprs = any(True for _ in jaxprs_in_params(step.params))
    return step.rule is None or step.rule.is_bit_exact or bool(step.bodies) or has_jaxprs


def _wide(x: Any) -> Any:
    return lax.convert_element_type(x, F32) if is_half(jax.typeof(x).dtype) else x


def _declared(x: Any, var: Var) -> Any:
    return lax.convert_element_type(x, var.dtype) if is_half(var.dtype) else x


def _rounded(x: Any, var: Var) -> Any:
    """XLA would drop a pair of casts, but not one with bits in between."""
    if not var.rounds:
        return x
    bits = lax.optimization_barrier(lax.bitcast_convert_type(_declared(x, var), np.uint16))
    return _wide(lax.bitcast_convert_type(bits, var.dtype))


def _run(block: Block, args: Sequence[Any]) -> list[Any]:
    values = dict(zip(block.inputs, args, strict=True))

    def read(var: Var) -> Any:
        return values[var] if var.value is None else _wide(_declared(var.value, var))

    for step in block.steps:
        results = _apply(step, list(map(read, step.inputs)))
        values.update(zip(step.outputs, map(_rounded, results, step.outputs), strict=True))
    return list(map(read, block.outputs))


def _apply(step: Step, args: list[Any]) -> list[Any]:
    if _needs_declared_types(step):
        return list(map(_wide, jaxprs.bind(step.eqn, list(map(_declared, args, step.inputs)))))
    if old := jaxprs.bodies(step.name, step.params):
        new = list(map(_wide_body, step.bodies, old))
        return jaxprs.bind(step.eqn, args, jaxprs.with_bodies(step.name, step.params, new))
    params = {name: F32 if is_half(x) else x for name, x in step.params.items()}
    return list(map(_wide, jaxprs.bind(step.eqn, args, params)))


def _wide_body(block: Block, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    avals = [jaxprs.bare(x, dtype=F32 if is_half(x.dtype) else None) for x in jaxpr.in_avals]
    return jaxprs.trace(lambda *args: _run(block, args), avals)
