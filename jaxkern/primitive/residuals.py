"""Hands a row's statistics, such as its peak and its total, from a value to its derivative.

The derivative would otherwise go over the row again for each of them. They are ordinary results of
one kernel and operands of the next, so higher derivatives go through them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxkern.frontend import dependence, jaxprs
from jaxkern.frontend.program import Program

# More would cost a short row more in memory traffic than they save.
_MOST = 4
_PEAKS = ("reduce_max", "reduce_min")
_EXACT = (*_PEAKS, "jit", "select_n", "convert_element_type", "broadcast_in_dim", "stop_gradient")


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
    if not 0 < len(kept) <= _MOST:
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
    """The totals of rows that the first `inputs` operands decide, to the same bits in any kernel.

    The derivative computes the row again, and may compare it with its total. So no total may follow
    a half type's rounding, or a sum that is not kept. A peak, which must be found again even where
    XLA contracts a product, may follow no arithmetic at all.
    """
    excluded, rounded, found = set(both.jaxpr.invars[inputs:]), set[Var](), []
    for eqn in both.jaxpr.eqns:
        given, name = [x for x in eqn.invars if isinstance(x, Var)], eqn.primitive.name
        inner = [eqn, *(x for body in jaxprs_in_params(eqn.params) for x in jaxprs.equations(body))]
        is_exact = rounded.isdisjoint(given) and all(x.primitive.name in _EXACT for x in inner)
        rounded.update(() if is_exact else eqn.outvars)
        is_total = name == "reduce_sum" or (name in _PEAKS and is_exact)
        if not excluded.isdisjoint(given):
            excluded.update(eqn.outvars)
        elif is_total and given and _is_wide_scalar(eqn.outvars[0]):
            found += eqn.outvars
        elif any(map(_depends_on_its_kernel, inner)):
            excluded.update(eqn.outvars)
    return found


def _is_wide_scalar(var: Var) -> bool:
    aval = jaxprs.type_of(var)
    return not aval.shape and aval.dtype in (np.float32, np.float64)


def _depends_on_its_kernel(eqn: JaxprEqn) -> bool:
    """Whether it gives a half type, or combines the elements of an axis."""
    rank = max((len(jaxprs.type_of(x).shape) for x in eqn.invars), default=0)
    results = map(jaxprs.type_of, eqn.outvars)
    return any(x.dtype in (jnp.float16, jnp.bfloat16) or len(x.shape) < rank for x in results)


def _taking(both: ClosedJaxpr, kept: Sequence[Var]) -> ClosedJaxpr:
    eqns = [x for x in both.jaxpr.eqns if not any(y in kept for y in x.outvars)]
    return _with(both, invars=[*both.jaxpr.invars, *kept], eqns=eqns)
