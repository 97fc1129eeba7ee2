"""Parts the results that depend on some operands from those that do not.

JAX does that for any function: a result that no batched operand reaches gets no batch axis, and one
that no tangent reaches is known in the forward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import set_current_trace
from jax.interpreters import partial_eval

from jaxkern import jaxprs
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.jaxprs import compat, dependence
from jaxkern.primitive.core import bind, kernel_p, pruned
from jaxkern.primitive.flags import merged, only


class Parts(NamedTuple):
    """The results that no marked operand reaches; the call for the others, and what that takes."""

    free: list[Any]
    rest: Call
    needed: Flags


@per_program
def reached(program: Program, marked: Flags) -> Flags:
    return tuple(dependence.outputs_with_rules(program.jaxpr, marked))


def parted(call: Call, operands: Sequence[Any], marked: Flags) -> Parts | None:
    """Binds a call for the results that need no marked operand, if there are any and it can."""
    if all(late := reached(call.program, marked)):
        return None
    avals, call = list(map(jax.typeof, operands)), call.replace(donated=())
    early, needed = pruned(call, [not flag for flag in late], avals)
    # In both calls, a backward rule would get its cotangent in two pieces.
    has_rule = any(map(compat.is_custom_vjp, jaxprs.equations(early.program.jaxpr.jaxpr)))
    if has_rule or any(only(marked, needed)):
        return None
    return Parts(bind(early, only(operands, needed)), *pruned(call, late, avals))


def _partial_eval(trace: Any, *tracers: Any, call: Call) -> list[Any]:
    unknown = tuple(not x.is_known() for x in tracers)
    with set_current_trace(trace):
        parts = parted(call, tracers, unknown) if any(unknown) else None
    if not parts:
        return trace.default_process_primitive(kernel_p, tracers, {"call": call})
    late, args = reached(call.program, unknown), only(tracers, parts.needed)
    rest = trace.default_process_primitive(kernel_p, args, {"call": parts.rest}) if args else ()
    return merged(late, rest, parts.free)


partial_eval.custom_partial_eval_rules[kernel_p] = _partial_eval
