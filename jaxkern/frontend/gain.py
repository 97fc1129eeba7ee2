"""Whether a program gains from running with an item in each lane."""

import math

from jax.extend.core import ClosedJaxpr

from jaxkern.errors import Unsupported
from jaxkern.frontend import jaxprs

# XLA's matrix products reuse what they load. From these sizes on, that beats keeping an item in
# registers: the entries of a matrix, each side of which has at least the second size.
_LARGE_MATRIX, _LARGE_SIDE = 128 * 128, 32
# Items too few to fill a vector, with arrays so long that XLA's own vectors and threads do better.
_FEW_ITEMS, _LONG_ARRAY = 4, 2**18


def too_large_to_gain(jaxpr: ClosedJaxpr, items: int | None) -> Unsupported | None:
    """`items` is how many there are, if that is known."""
    eqns = list(jaxprs.equations(jaxpr.jaxpr))
    fix = "keep that part in jax.vmap"
    for eqn in (x for x in eqns if x.primitive.name == "dot_general"):
        sides = zip(eqn.invars, *eqn.params["dimension_numbers"], strict=True)
        for atom, summed, batch in sides:
            shape = jaxprs.type_of(atom).shape
            inner = math.prod(shape[d] for d in summed)
            outer = math.prod(n for d, n in enumerate(shape) if d not in (*summed, *batch))
            if min(inner, outer) >= _LARGE_SIDE and inner * outer >= _LARGE_MATRIX:
                error = Unsupported(
                    f"XLA is faster at its product with a {outer} x {inner} matrix", fix
                )
                error.line = jaxprs.user_line(eqn)
                return error
    loops = any(x.primitive.name in ("scan", "while") for x in eqns)
    longest = max(
        (math.prod(jaxprs.type_of(x).shape) for eqn in eqns for x in eqn.outvars), default=0
    )
    if items is not None and items < _FEW_ITEMS and longest >= _LONG_ARRAY and not loops:
        return Unsupported(
            f"XLA is faster on so few items, with arrays of {longest:,} entries", fix
        )
    return None
