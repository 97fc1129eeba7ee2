"""Gives the decompositions that XLA runs the signs that a kernel's have."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.program import Program, per_program
from jaxkern.jaxprs import compat
from jaxkern.maths.linalg import SIGNS


def has_free_signs(eqn: JaxprEqn) -> bool:
    """Whether it is a decomposition that gives vectors, and that a kernel could compute."""
    return eqn.primitive.name in SIGNS and len(eqn.outvars) > 1 and bool(registry.find(eqn))


def fixed(eqn: JaxprEqn, results: Sequence[Any]) -> list[Any]:
    """The results of any equation."""
    return list(SIGNS[eqn.primitive.name](*results) if has_free_signs(eqn) else results)


@per_program
def with_fixed_signs(program: Program) -> Program:
    """For a program that is differentiated no more."""

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        if not any(map(has_free_signs, jaxprs.within(eqn))):
            return jaxprs.bind(eqn, args)
        if eqn.primitive.name in compat.CALLS:
            return jaxprs.run(jaxprs.callee(eqn), args, apply)
        return fixed(eqn, jaxprs.rebind(eqn, args, apply))

    jaxpr = program.jaxpr
    if not any(map(has_free_signs, jaxprs.equations(jaxpr.jaxpr))):
        return program
    return program.derive(lambda *args: jaxprs.run(jaxpr, args, apply), jaxpr.in_avals)
