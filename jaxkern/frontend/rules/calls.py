"""Primitives that stand for a jaxpr, once differentiation is over."""

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import compat
from jaxkern.frontend import jaxprs
from jaxkern.frontend.registry import Rule, register


def _whole_function(eqn: JaxprEqn) -> ClosedJaxpr:
    return jaxprs.trace(compat.definition(eqn), [x.aval for x in eqn.invars])


def _linear_solve(eqn: JaxprEqn) -> ClosedJaxpr:
    """Its operands are the constants of four functions, and then the right-hand side."""
    counts, solve = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
    first = counts.matvec + counts.vecmat
    return jaxprs.trace(
        lambda *args: jaxprs.run(solve, args[first : first + counts.solve] + args[sum(counts) :]),
        [x.aval for x in eqn.invars],
    )


for _name, _params in compat.CALLS.items():
    register(_name, Rule(inline=jaxprs.callee, params=_params))
register(compat.WHOLE_FUNCTION, Rule(inline=_whole_function, params=("_prim",)))
register(
    "custom_vmap_call",
    Rule(
        params=("call", "rule", "in_tree", "out_tree"),
        refuse=lambda step: "it has a custom_vmap rule, which works on the whole batch",
    ),
)
register("custom_linear_solve", Rule(inline=_linear_solve, params=("const_lengths", "jaxprs")))
