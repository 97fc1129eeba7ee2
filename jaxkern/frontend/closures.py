"""Rewrites for the values that a function closes over, once they are inputs of its jaxpr."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.jaxprs import compat, type_of


class NotElementwise(Exception):
    """A closed-over array is used in another way than element by element."""


def on_one_element(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    """Applies to one element an equation that was traced on whole closed-over arrays."""
    name, rule = eqn.primitive.name, registry.find(eqn)
    if not any(type_of(x).shape for x in (*eqn.invars, *eqn.outvars)):
        return jaxprs.bind(eqn, args)
    if name in ("custom_jvp_call", compat.WHOLE_FUNCTION):
        return _with_its_derivative(eqn, on_one_element)(*args)
    if name == "broadcast_in_dim":
        rank, dims = type_of(eqn.outvars[0]).ndim, tuple(eqn.params["broadcast_dimensions"])
        if dims == tuple(range(rank - len(dims), rank)):
            return args
    elif name == "jit":
        return _jitted_on_one_element(jaxprs.callee(eqn))(*args)
    elif name in compat.CALLS and name not in compat.CUSTOM_RULES:
        return jaxprs.rebind(eqn, args, on_one_element)
    elif rule and rule.is_elementwise:
        if not (bodies := rule.bodies(eqn)):
            return jaxprs.bind(eqn, args)
        if rule.inline(eqn) is None:
            return jaxprs.run(bodies[0], args)
    raise NotElementwise


@functools.lru_cache(64)
def _jitted_on_one_element(body: ClosedJaxpr) -> Callable[..., Any]:
    """A function that is called many times is rewritten once."""
    return jax.jit(lambda *args: jaxprs.run(body, args, on_one_element))


def is_tied(jaxpr: ClosedJaxpr) -> bool:
    """Whether a closed-over value's type says that it differs from device to device."""
    avals = (type_of(x) for x in jaxpr.jaxpr.constvars)
    return any(x.manual_axis_type.varying or any(x.sharding.spec.partitions) for x in avals)


def can_untie(jaxpr: ClosedJaxpr) -> bool:
    """A `custom_vjp` keeps the types that it was traced with."""
    return not any(map(compat.is_custom_vjp, jaxprs.equations(jaxpr.jaxpr)))


def untied(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    """Applies an equation that was traced on a mesh to values that know of none."""
    name = eqn.primitive.name
    if name in ("pvary", "reshard", "sharding_constraint"):
        return args
    if name in ("custom_jvp_call", compat.WHOLE_FUNCTION):
        return _with_its_derivative(eqn, untied)(*args)
    if placed := registry.PLACEMENT & eqn.params.keys():
        return jaxprs.bind(eqn, args, {**eqn.params, **dict.fromkeys(placed)})
    return jaxprs.rebind(eqn, args, untied)


def _with_its_derivative(eqn: JaxprEqn, apply: jaxprs.Apply) -> Callable[..., Any]:
    """A function with a rule of its own, where `apply` runs both the function and the rule."""
    avals = [type_of(x) for x in eqn.invars]
    mesh = next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), jaxprs.NO_MESH)

    def traced(function: Callable[..., Any], types: Sequence[Any]) -> ClosedJaxpr:
        with jax.sharding.use_abstract_mesh(mesh):
            return jaxprs.trace_in_place(function, types)[0]

    is_call = eqn.primitive.name in compat.CALLS
    body = jaxprs.callee(eqn) if is_call else traced(compat.definition(eqn), avals)
    function = jax.custom_jvp(lambda *args: jaxprs.run(body, args, apply))

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        def jvp(*args: Any) -> Any:
            return jax.jvp(lambda *xs: jaxprs.bind(eqn, xs), args[: len(avals)], args[len(avals) :])

        jaxpr = traced(jvp, [*avals, *(x.to_tangent_aval() for x in avals)])
        results = jaxprs.run(jaxpr, [*primals, *tangents], apply)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    return function
