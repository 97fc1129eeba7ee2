"""A fused function is lowered as its plan."""

from typing import Any

from jax.interpreters import mlir

from jaxkern.frontend.program import Program
from jaxkern.fusion.core import fused_p
from jaxkern.fusion.plan import Plan
from jaxkern.primitive.lowering import register, site_of


def _lower(
    platform: str, ctx: mlir.LoweringRuleContext, *args: Any, program: Program, backend: str
) -> Any:
    plan = Plan(program, backend, site_of(platform, ctx))
    with program.settings():
        return mlir.lower_fun(plan.run, multiple_results=True)(ctx, *args)


register(fused_p, _lower)
