"""The rule for a kernel that is called inside a kernel, which inlines it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import inline
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.program import Call
from jaxkern.frontend.registry import register
from jaxkern.frontend.rules.elementwise import cost_of, elementwise_rule, mapped, on_elements
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.primitive.core import bind, kernel_p


def _inlined(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """None for a call on elements. Under `jax.vmap` its branches would lose their guards."""
    call: Call = eqn.params["call"]
    if not (call.axes or call.has_arrays or any(call.summed)):
        return None

    def in_two_steps(*operands: Any) -> list[Any]:
        return inline.sums(call, bind(call.unsummed(), operands))

    function = in_two_steps if any(call.summed) else functools.partial(inline.run, call)
    with call.program.settings():
        return jaxprs.trace(function, [x.aval for x in eqn.invars])


def _expand(scope: Scope, step: Step, *args: Array) -> list[Array]:
    (body,) = step.bodies
    return mapped(scope, step, args, lambda *xs: on_elements(scope, body, xs), cost_of(body))


def _sources(step: Step) -> Iterator[tuple[Var, Sequence[Var]]]:
    (body,) = step.bodies
    pairs = zip((*body.inputs, *step.outputs), (*step.inputs, *body.outputs), strict=True)
    return ((var, [source]) for var, source in pairs)


register(
    kernel_p.name,
    elementwise_rule(
        _expand,
        params=("call",),
        inline=_inlined,
        bodies=lambda eqn: [eqn.params["call"].program.jaxpr],
        sources=_sources,
    ),
)
