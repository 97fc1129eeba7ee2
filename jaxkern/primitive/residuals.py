"""Hands a row's statistics, such as its peak and its total, from a value to its derivative.

The derivative would otherwise go over the row again for each of them. They are ordinary results of
one kernel and operands of the next, so higher derivatives go through them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern.frontend import dependence, jaxprs
from jaxkern.frontend.program import Program

# More would cost a short row more in memory traffic than they save.
_MOST = 4


class Split(NamedTuple):
    """`forward` gives the results and then the statistics. `tangent` takes those last."""

    forward: Program
    tangent: Program


def split(program: Program, both: ClosedJaxpr, tangent: Program) -> Split | None:
    """`both` takes what `tangent` does, and gives `program`'s results and then `tangent`'s."""
    inputs, outputs = len(program.row_inputs), len(program.row_outputs)
    moves = [i >= inputs for i in range(len(both.in_avals))]
    if any(dependence.outputs(both, moves)[:outputs]):
        return None
    kept = _statistics(both, inputs)
    _, needed = jaxprs.prune(
        _taking(both, kept), [i >= outputs for i in range(len(both.out_avals))]
    )
    kept = [x for x, is_needed in zip(kept, needed[len(moves) :], strict=True) if is_needed]
    later = _taking(both, kept)
    later, _ = jaxprs.prune(later, [i >= outputs for i in range(len(later.out_avals))], True)
    if not 0 < len(kept) <= _MOST or _looks_for(later, len(kept)):
        return None
    first = _with(both, outvars=[*both.jaxpr.outvars[:outputs], *kept])
    first, _ = jaxprs.prune(first, [True] * len(first.out_avals), True)
    first = _with(first, invars=first.jaxpr.invars[:inputs])
    if list(first.out_avals[:outputs]) != list(program.jaxpr.out_avals):
        return None
    once = (False,) * len(kept)
    return Split(
        program.replace(jaxpr=first, row_outputs=program.row_outputs + once),
        tangent.replace(jaxpr=later, row_inputs=tangent.row_inputs + once),
    )


def _with(closed: ClosedJaxpr, **changes: Any) -> ClosedJaxpr:
    jaxpr = closed.jaxpr
    info = jaxpr.debug_info.with_unknown_names()
    return ClosedJaxpr(jaxpr.replace(debug_info=info, **changes), closed.consts)


def _statistics(both: ClosedJaxpr, inputs: int) -> list[Var]:
    """The scalars that are made from arrays, and from the first `inputs` operands alone.

    None comes from a half type's arithmetic, whose rounding depends on the rest of its kernel.
    """
    excluded, found = set(both.jaxpr.invars[inputs:]), []
    for eqn in both.jaxpr.eqns:
        given = [x for x in eqn.invars if isinstance(x, Var)]
        if not excluded.isdisjoint(given) or any(map(_is_half, eqn.outvars)):
            excluded.update(eqn.outvars)
        elif eqn.primitive.name in ("reduce_sum", "reduce_max", "reduce_min") and given:
            (total,) = eqn.outvars
            aval = jaxprs.type_of(total)
            found += [total] * (not aval.shape and aval.dtype in (np.float32, np.float64))
    return found


def _is_half(var: Var) -> bool:
    return getattr(var.aval, "dtype", None) in (jnp.float16, jnp.bfloat16)


def _taking(both: ClosedJaxpr, kept: Sequence[Var]) -> ClosedJaxpr:
    eqns = [x for x in both.jaxpr.eqns if not any(y in kept for y in x.outvars)]
    return _with(both, invars=[*both.jaxpr.invars, *kept], eqns=eqns)


def _looks_for(tangent: ClosedJaxpr, count: int) -> bool:
    """The derivative of a max finds it in the row again, which needs the same kernel's rounding."""
    found: list[JaxprEqn] = []

    def visit(eqn: JaxprEqn, depends: bool) -> None:
        if depends and eqn.primitive.name in ("eq", "ne") and jaxprs.type_of(eqn.outvars[0]).shape:
            found.append(eqn)

    total = len(tangent.in_avals)
    dependence.outputs(tangent, [i >= total - count for i in range(total)], visit)
    return bool(found)
