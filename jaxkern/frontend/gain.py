"""Whether a program gains from running with an item in each lane."""

import math
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern.errors import Unsupported
from jaxkern.frontend import jaxprs

# XLA's matrix products reuse what they load. From these sizes on, that beats keeping an item in
# registers: the entries of a matrix, each side of which has at least the second size.
_LARGE_MATRIX, _LARGE_SIDE = 128 * 128, 32
# A long, narrow matrix is still taken, as XLA would hold an entry for each item and each row.
_MOST_FEATURES, _FEWEST_POINTS = 128, 2048
# So is any matrix, if those entries would take a gigabyte.
_TOO_MANY_PAIRS = 2**28
# XLA wins from this many features into a convolution, and out of it.
_MANY_FEATURES = 16
# Items too few to fill a vector, with arrays so long that XLA's own vectors and threads do better.
_FEW_ITEMS, _LONG_ARRAY = 4, 2**18
# XLA has no vectors along the axis of these either.
_SEQUENTIAL = frozenset(
    {"scan", "while", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
)
_FIX = "keep that part in jax.vmap"


def _large_matrices(eqn: JaxprEqn) -> Iterator[tuple[int, int]]:
    shapes = [jaxprs.type_of(x).shape for x in eqn.invars]
    if eqn.primitive.name == "conv_general_dilated":
        outer, inner = (shapes[1][d] for d in eqn.params["dimension_numbers"].rhs_spec[:2])
        if min(inner, outer) >= _MANY_FEATURES:
            yield outer, inner
        return
    for shape, summed, batch in zip(shapes, *eqn.params["dimension_numbers"], strict=True):
        inner = math.prod(shape[d] for d in summed)
        outer = math.prod(n for d, n in enumerate(shape) if d not in (*summed, *batch))
        short, long = sorted((inner, outer))
        is_cloud = short <= _MOST_FEATURES and long >= _FEWEST_POINTS
        if short >= _LARGE_SIDE and short * long >= _LARGE_MATRIX and not is_cloud:
            yield outer, inner


def large_product(jaxpr: ClosedJaxpr, items: int | None) -> Unsupported | None:
    for eqn in jaxprs.equations(jaxpr.jaxpr):
        if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            for outer, inner in _large_matrices(eqn):
                if (items or 1) * max(outer, inner) >= _TOO_MANY_PAIRS:
                    continue
                cause = f"XLA is faster at its product with a {outer} x {inner} matrix"
                error = Unsupported(cause, _FIX)
                error.line = jaxprs.user_line(eqn)
                return error
    return None


def is_sequential(jaxpr: ClosedJaxpr) -> bool:
    return any(x.primitive.name in _SEQUENTIAL for x in jaxprs.equations(jaxpr.jaxpr))


def too_few_items(jaxpr: ClosedJaxpr, items: int) -> Unsupported | None:
    if items >= _FEW_ITEMS or is_sequential(jaxpr):
        return None
    made = (x for eqn in jaxprs.equations(jaxpr.jaxpr) for x in eqn.outvars)
    longest = max((math.prod(jaxprs.type_of(x).shape) for x in made), default=0)
    cause = f"XLA is faster on so few items, with arrays of {longest:,} entries"
    return Unsupported(cause, _FIX) if longest >= _LONG_ARRAY else None
