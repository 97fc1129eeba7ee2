"""Makes JAX dispatch a long kernel to another thread, as it does its own computations.

JAX runs a computation of under 1,000 flops on the caller's thread, where Ctrl-C cannot reach it,
and XLA counts no flops for a custom call. So a long one gets a last operand that takes that many to
compute, and that the handler ignores. A short kernel is faster without the change of threads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Node, is_bounded
from jaxkern.ir.ops import Op
from jaxkern.schedule.price import xla
from jaxkern.schedule.stages import Scheduled

# On the key of such a call. csrc/runtime/handler.cc looks for it.
_SUFFIX = "+ballast"
# Operations that take a millisecond or two, beside which the change of threads is little.
_LONG = 2**27
# A call in place needs no buffer at all without the extra operand, so it must be longer to get one.
_LONG_IN_PLACE = 2**32
# The side of two matrices whose product takes that many. XLA has no code to compile for a product.
_BALLAST = 8


def is_long(call: Call, scheduled: Scheduled) -> bool:
    """One with a loop of no known bound is handed over if XLA's computation would be."""
    every = (x for stage in scheduled.stages for x in stage.task.graph.every)
    if any(map(_is_open, every)):
        items = call.size // call.row_length
        if xla.is_handed_over(xla.opened(call.program).steps, items):
            return True
    return scheduled.work >= (_LONG_IN_PLACE if call.donated else _LONG)


def _is_open(x: Node) -> bool:
    if x.op is Op.CALL:
        return any(map(_is_open, x.attr.every))
    return bool(x.region) and not is_bounded(x)


def with_ballast(key: str, operands: Sequence[Any]) -> tuple[str, list[jax.Array]]:
    # The barrier keeps XLA from folding it.
    ones = lax.optimization_barrier(np.ones((_BALLAST, _BALLAST), np.float32))
    return key + _SUFFIX, [*operands, lax.dot(ones, ones, precision=lax.Precision.DEFAULT)]
