"""Hands a few values from a kernel to its derivative, which computes all others again.

A row's statistics, such as its peak and its total, would each cost a pass over the row. And a
second decomposition of a matrix with repeated eigenvalues may find other vectors than the first.
They are ordinary results of one kernel and operands of the next, so higher derivatives go through.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern import jaxprs
from jaxkern.frontend.program import Program
from jaxkern.frontend.signs import has_free_signs
from jaxkern.jaxprs import dependence, slicing

# More would cost a short row more in memory traffic than they save.
_MOST = 4
_PEAKS = ("reduce_max", "reduce_min")
_EXACT = (*_PEAKS, "jit", "select_n", "convert_element_type", "broadcast_in_dim", "stop_gradient")


class Split(NamedTuple):
    """`forward` gives the results and then the handed values. `tangent` takes those last."""

    forward: Program
    tangent: Program


def split(program: Program, both: ClosedJaxpr, tangent: Program, gives_row: bool) -> Split | None:
    """`both` takes what `tangent` does, and gives `program`'s results and then `tangent`'s."""
    inputs, outputs = len(program.row_inputs), len(program.row_outputs)
    moves = [i >= inputs for i in range(len(both.in_avals))]
    if any(dependence.outputs(both, moves)[:outputs]):
        return None
    if any(map(has_free_signs, jaxprs.equations(both.jaxpr))):
        with program.settings(), jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
            both = slicing.without_jits(both)
    statistics = _statistics(both, inputs) if gives_row else []
    kept = statistics + _decompositions(both, outputs)
    _, needed = jaxprs.prune(
        _taking(both, kept), [i >= outputs for i in range(len(both.out_avals))]
    )
    kept = [x for x, is_needed in zip(kept, needed[len(moves) :], strict=True) if is_needed]
    if len(set(kept).intersection(statistics)) > _MOST:
        kept = [x for x in kept if x not in statistics]
    later = _taking(both, kept)
    later, _ = jaxprs.prune(later, [i >= outputs for i in range(len(later.out_avals))], True)
    if not kept:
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
        inner = list(jaxprs.within(eqn))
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


def _decompositions(both: ClosedJaxpr, outputs: int) -> list[Var]:
    """The results of those whose vectors the first `outputs` results depend on."""
    wanted = both.jaxpr.outvars[:outputs]
    eqns, _ = slicing.needed(both, wanted, lambda eqn: False)
    read = set(slicing.variables([*wanted, *(x for eqn in eqns for x in eqn.invars)]))

    def gives_vectors(eqn: JaxprEqn) -> bool:
        rank = jaxprs.type_of(eqn.invars[0]).ndim
        return any(jaxprs.type_of(x).ndim == rank for x in read.intersection(eqn.outvars))

    return [x for eqn in filter(has_free_signs, eqns) if gives_vectors(eqn) for x in eqn.outvars]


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
