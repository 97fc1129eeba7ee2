"""Run-time checks: a callback in a branch, which is there to raise an error.

A kernel cannot call back. It notes that a lane has come to the callback, and the call is then made
again as plain JAX. See `primitive/checks.py`.
"""

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxkern.frontend.arrays import Array, Filled
from jaxkern.frontend.registry import AlongRow, Rule, register
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import CALLBACK, Step
from jaxkern.ir.ops import Op

# Whether the item has come to a callback. It takes the results, so that it comes after them all.
stopped_p = Primitive("jaxkern_stopped")
stopped_p.def_abstract_eval(lambda *results: jax.core.ShapedArray((), np.dtype(bool)))


def _callback(scope: Scope, step: Step, *args: Array) -> list[Array]:
    scope.b.stopped = scope.b(Op.OR, scope.b.stopped, scope.active)
    return [scope.filled(y, 0) for y in step.outputs]


def _stopped(scope: Scope, step: Step, *results: Array) -> Array:
    return Filled((), step.output.dtype, scope.b.stopped)


# Neither reads its operands, so those may have the row.
_PARAMS = ("callback", "result_avals", "vmap_method")
register(CALLBACK, Rule(_callback, _PARAMS, along_row=AlongRow.REDUCES))
register(stopped_p.name, Rule(_stopped, along_row=AlongRow.REDUCES))
