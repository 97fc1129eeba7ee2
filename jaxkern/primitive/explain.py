"""Says how a function's kernels would run."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxkern.frontend import jaxprs
from jaxkern.primitive import route, sharding
from jaxkern.primitive.core import kernel_p


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Says, for each kernel that a call of `fun` makes, where it runs and why, with its source."""
    with route.noting() as reports:
        jaxpr = _trace(fun, args, kwargs)
    jaxpr, _ = jaxprs.prune(jaxpr, [True] * len(jaxpr.out_avals))
    for eqn in jaxprs.equations(jaxpr.jaxpr):
        if eqn.primitive is not kernel_p:
            continue
        call, operands = eqn.params["call"], [x.aval for x in eqn.invars]
        mesh = sharding.mesh_of(operands)
        devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
        launch, error = route.choose(call, operands, route.Site(jax.default_backend(), devices))
        lines = [
            f"{call.program.name}({_types(operands)}) -> {_types(call.results())}",
            f'backend("{call.backend}") runs it as {launch.summary}.',
        ]
        if error:
            lines.append(f"To run it natively, {error.fix}.")
        reports.append("\n".join([*lines, "", launch.source()]))
    return "\n".join(reports) or "It calls no kernel."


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
