"""Says how a function's kernels would run."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxkern import fusion, jaxprs
from jaxkern.primitive import route, sharding
from jaxkern.primitive.core import kernel_p


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Says, for each kernel that a call of `fun` makes, where it runs and why, with its source."""
    with route.noting() as reports:
        jaxpr = _trace(fun, args, kwargs)
    jaxpr, _ = jaxprs.prune(jaxpr, [True] * len(jaxpr.out_avals))
    reports += _reports(jaxprs.equations(jaxpr.jaxpr))
    return "\n".join(reports) or "It calls no kernel."


def _reports(eqns: Iterable[JaxprEqn], place: str = "") -> Iterator[str]:
    """`place` names the loop or the branch of a fused function that the equations are in."""
    for eqn in eqns:
        if eqn.primitive is kernel_p:
            yield _of_kernel(eqn)
        elif eqn.primitive is fusion.fused_p:
            program = eqn.params["program"]
            with eqn.ctx.manager:
                plan = fusion.Plan(program, eqn.params["backend"], _site(eqn))
            if plan.kernels or not place:
                yield fusion.table(f"{program.name}(){place}", plan)
            for left in (plan.equation(x) for x in plan.steps if x in plan.refusals):
                inner = (
                    x for body in jaxprs_in_params(left.params) for x in jaxprs.equations(body)
                )
                line = jaxprs.user_line(left)
                where = f", inside a {left.primitive.name}{f' ({line})' * bool(line)},"
                yield from _reports([left, *inner], where)


def _site(eqn: JaxprEqn) -> route.Site:
    mesh = sharding.mesh_of([x.aval for x in eqn.invars])
    devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    gpus = [x for x in jax.local_devices() if x.platform == "gpu"]
    return route.Site(jax.default_backend(), devices, gpus=gpus)


def _of_kernel(eqn: JaxprEqn) -> str:
    call, operands = eqn.params["call"], [x.aval for x in eqn.invars]
    launch, error = route.choose(call, operands, _site(eqn))
    lines = [
        f"{call.program.name}({_types(operands)}) -> {_types(call.results())}",
        f'backend("{call.backend}") runs it as {launch.summary}.',
    ]
    if error:
        lines.append(f"To run it natively, {error.fix}.")
    return "\n".join([*lines, "", launch.source()])


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> ClosedJaxpr:
    """Only JAX arrays and their stand-ins are traced: anything else may be static."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.make_jaxpr(call)(arrays)


def _types(arrays: Any) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
