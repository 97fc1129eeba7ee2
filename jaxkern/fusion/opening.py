"""A jaxpr as steps, each of which XLA can still run as it would have."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import Sharding

from jaxkern import jaxprs
from jaxkern.frontend import registry, steps
from jaxkern.frontend.elements import is_half
from jaxkern.fusion.core import fused_p
from jaxkern.jaxprs import compat
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.price import xla


def block_of(jaxpr: ClosedJaxpr, platform: str) -> steps.Block:
    return _Opener(platform).block(jaxpr, ())


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether it says nothing of where or when its jaxpr runs."""
    params = eqn.params
    if eqn.primitive.name == "remat2":
        return not (params["differentiated"] and params["prevent_cse"])
    placed = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    has_options = any(isinstance(x, Sharding) for x in placed) or params.get("compiler_options_kvs")
    return eqn.primitive.name in compat.CALLS and not has_options


def is_on_mesh(atoms: Iterable[Any]) -> bool:
    return any(not x.aval.sharding.mesh.empty for x in atoms)


class _Opener(xla.Opener):
    """A loop's body is opened as a kernel would open it: XLA is given the original."""

    MAX_EQUATIONS = 300_000

    def __init__(self, platform: str) -> None:
        super().__init__(rounds=True)
        self._platform = platform

    def opened(self, eqn: JaxprEqn, rule: registry.Rule | None, depth: int) -> ClosedJaxpr | None:
        name = eqn.primitive.name
        if eqn.primitive is fused_p:
            return eqn.params["program"].jaxpr
        if name == "pvary":
            # The plan gives each operand of XLA's its type again.
            return jaxprs.trace(lambda *args: args, [jaxprs.bare(x.aval) for x in eqn.invars])
        if name == "cond" and (choices := eqn.params.get("branches_platforms")):
            return self._branch(eqn, choices)
        if depth or is_plain_call(eqn):
            return super().opened(eqn, rule, depth)
        # What stands for any other equation is traced without a mesh.
        if not rule or name in compat.CALLS or is_on_mesh((*eqn.invars, *eqn.outvars)):
            return None
        if name == "iota_2x32_shape" or (name == "iota" and len(eqn.params["shape"]) > 1):
            return _from_vectors(eqn)
        if name == "random_gamma_grad" or (eqn.primitive is kernel_p and not _is_simple(eqn)):
            return None
        return super().opened(eqn, rule, depth)

    def _branch(self, eqn: JaxprEqn, choices: Any) -> ClosedJaxpr:
        pairs = zip(eqn.params["branches"], choices, strict=True)
        branch = next(
            x for x, platforms in pairs if platforms is None or self._platform in platforms
        )
        avals = [x.aval for x in eqn.invars]
        with eqn.ctx.manager:
            return jaxprs.trace_in_place(lambda _, *args: jaxprs.run(branch, args), avals)[0]


def _is_simple(kernel: JaxprEqn) -> bool:
    """Whether a kernel's equations, once opened, mean the same and are found again as one."""
    call = kernel.params["call"]
    inner = list(jaxprs.equations(call.program.jaxpr.jaxpr))
    has_halves = any(is_half(jaxprs.type_of(x).dtype) for eqn in inner for x in eqn.outvars)
    has_control = any(jaxprs.bodies(x.primitive.name, x.params) for x in inner)
    return not (call.has_arrays or has_halves or has_control or call.backend == "xla")


def _from_vectors(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Positions from a vector for each axis, which a kernel can take as operands."""
    shape = tuple(eqn.params["shape"])

    def along(d: int, dtype: Any, stride: int = 1) -> Any:
        vector = lax.iota(dtype, shape[d])
        return lax.broadcast_in_dim(
            vector * np.uint32(stride) if stride > 1 else vector, shape, [d]
        )

    def counter() -> tuple[Any, Any]:
        terms = [along(d, np.uint32, math.prod(shape[d + 1 :])) for d in range(len(shape))]
        return lax.full(shape, 0, np.uint32), sum(terms[1:], terms[0])

    if eqn.primitive.name == "iota":
        return jaxprs.trace(lambda: along(eqn.params["dimension"], eqn.params["dtype"]), [])
    return jaxprs.trace(counter, []) if shape and 0 < math.prod(shape) < 2**32 else None
