"""A fused function is lowered as its plan."""

import functools
from typing import Any

from jax.interpreters import mlir

from jaxkern.frontend.program import Program
from jaxkern.fusion import donation
from jaxkern.fusion.core import evaluate, fused_p
from jaxkern.fusion.plan import Plan
from jaxkern.primitive import foreign
from jaxkern.primitive.lowering import register, site_of


def _lower(
    platform: str, ctx: mlir.LoweringRuleContext, *args: Any, program: Program, backend: str
) -> Any:
    plan = Plan(program, backend, site_of(platform, ctx))
    with program.settings():
        return mlir.lower_fun(
            functools.partial(plan.run, donation.donated(args)), multiple_results=True
        )(ctx, *args)


register(fused_p, _lower)
foreign.register(fused_p, lambda *args, program, backend: evaluate(program, args))
