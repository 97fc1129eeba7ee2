"""Whether a program has a product that XLA is faster at."""

import math
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import Unsupported

# XLA's matrix products reuse what they load. From these sizes on, that beats keeping an item in
# registers: the entries of a matrix, each side of which has at least the second size.
_LARGE_MATRIX, _LARGE_SIDE = 128 * 128, 32
# A long, narrow matrix is still taken, as XLA would hold an entry for each item and each row.
_MOST_FEATURES, _FEWEST_POINTS = 128, 2048
# So is any matrix, if those entries would take a gigabyte.
_TOO_MANY_PAIRS = 2**28
# XLA wins from this many features into a convolution, and out of it.
_MANY_FEATURES = 16
# So few vectors meet a matrix that each of its entries is loaded for them anyway.
_FEW_VECTORS = 4
_FIX = "keep that part in jax.vmap"


def _large_matrices(eqn: JaxprEqn, items: int | None) -> Iterator[tuple[int, int]]:
    shapes = [jaxprs.type_of(x).shape for x in eqn.invars]
    if eqn.primitive.name == "conv_general_dilated":
        outer, inner = (shapes[1][d] for d in eqn.params["dimension_numbers"].rhs_spec[:2])
        if min(inner, outer) >= _MANY_FEATURES:
            yield outer, inner
        return
    sides = [
        (
            math.prod(shape[d] for d in summed),
            math.prod(n for d, n in enumerate(shape) if d not in (*summed, *batch)),
        )
        for shape, summed, batch in zip(shapes, *eqn.params["dimension_numbers"], strict=True)
    ]
    if items and items * min(outer for _, outer in sides) <= _FEW_VECTORS:
        return
    for inner, outer in sides:
        short, long = sorted((inner, outer))
        is_cloud = short <= _MOST_FEATURES and long >= _FEWEST_POINTS
        if short >= _LARGE_SIDE and short * long >= _LARGE_MATRIX and not is_cloud:
            yield outer, inner


def large_product(jaxpr: ClosedJaxpr, items: int | None) -> Unsupported | None:
    for eqn in jaxprs.equations(jaxpr.jaxpr):
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            for outer, inner in _large_matrices(eqn, items):
                if (items or 1) * max(outer, inner) >= _TOO_MANY_PAIRS:
                    continue
                cause = f"XLA is faster at its product with a {outer} x {inner} matrix"
                error = Unsupported(cause, _FIX)
                error.line = jaxprs.user_line(eqn)
                return error
    return None


def has_long_loops(jaxpr: ClosedJaxpr) -> bool:
    return any(x.primitive.name in ("scan", "while") for x in jaxprs.equations(jaxpr.jaxpr))
