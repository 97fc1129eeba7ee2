"""Makes JAX dispatch a long kernel to another thread, as it does its own computations.

JAX runs a computation of under 1,000 flops on the caller's thread, where Ctrl-C cannot reach it,
and XLA counts no flops for a custom call. So a long one gets a last operand that takes that many to
compute, and that the handler ignores. A short kernel is faster without the change of threads.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxkern.frontend import jaxprs
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Graph, cost

# On the key of such a call. csrc/runtime/handler.cc looks for it.
_SUFFIX = "+ballast"
_INLINE_FLOPS = 1000
# Operations that take a millisecond or two, beside which the change of threads is little.
_LONG = 2**27
# A call in place needs no buffer at all without the extra operand, so it must be longer to get one.
_LONG_IN_PLACE = 2**32
# XLA reduces axes this short in one loop, with no array in between.
_BALLAST = (16, 16, 8)


def is_long(call: Call, graph: Graph) -> bool:
    names = {x.primitive.name for x in jaxprs.equations(call.program.jaxpr.jaxpr)}
    work = call.size * cost(graph.nodes())
    if "while" in names:
        return work >= _INLINE_FLOPS
    return work >= (_LONG_IN_PLACE if call.donated else _LONG)


def with_ballast(key: str, operands: Sequence[Any]) -> tuple[str, list[jax.Array]]:
    # The barrier keeps XLA from folding it.
    terms = lax.iota(np.int32, math.prod(_BALLAST)) * lax.optimization_barrier(np.int32(1))
    return key + _SUFFIX, [*operands, terms.reshape(_BALLAST).max()]
