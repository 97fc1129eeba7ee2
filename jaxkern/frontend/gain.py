"""Finds the items whose speed is that of their products or decompositions, and not of a kernel."""

import math
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import steps
from jaxkern.frontend.folding import MOST_REPEATED_TERMS, NARROW
from jaxkern.frontend.regrouping import sides_of
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.jaxprs import type_of

# XLA's library is faster at a product of this many multiply-adds. Tensor cores take over sooner.
_LARGE_PRODUCT, _LARGE_ON_GPU = 2**23, 2**19
# Unless a side is shorter than this, or its larger operand has fewer entries.
_LARGE_SIDE, _LARGE_MATRIX = 32, 128 * 128
# A product is made in blocks, and never kept, if each of its sides is this many times its terms.
SCORES_EXPANSION = 4
# XLA wins from this many features into a convolution, and out of it.
_MANY_FEATURES = 16
# Past these orders, LAPACK is faster than Jacobi's rotations and than our reflectors.
_MOST_ORDER = {"eigh": 32, "svd": 24, "qr": 160, "geqrf": 160}
# An element-wise step costs about this many multiply-adds for each entry.
_OTHER_WORK = 2
# The steps of up to so many items are worth keeping for a gradient, and not taking again.
_FEW_ITEMS = 256


def are_scores(rows: int, columns: int, terms: int) -> bool:
    """Whether a product of matrices is much larger than they are, as in attention."""
    is_larger = min(rows, columns) >= SCORES_EXPANSION * terms
    return is_larger and NARROW < terms <= MOST_REPEATED_TERMS


def _is_thin(rows: int, columns: int, terms: int) -> bool:
    return min(rows, columns) == 1 and min(max(rows, columns), terms) > NARROW


def _work(block: steps.Block) -> Iterator[tuple[int, bool]]:
    for step in block.steps:
        runs = step.params.get("length", 1)
        yield from ((runs * n, is_thin) for body in step.bodies for n, is_thin in _work(body))
        if step.name == "dot_general" and _is_thin(*(sides := product_sides(step))):
            yield step.output.size * sides[2], True
        elif step.rule and step.rule.is_elementwise:
            yield _OTHER_WORK * step.output.size, False


def thin_work(block: steps.Block) -> int:
    """The multiply-adds of its products of a vector and a matrix, if they outweigh its maths."""
    work = list(_work(block))
    thin = sum(n for n, is_thin in work if is_thin)
    return thin * (2 * thin > sum(n for n, _ in work))


def is_better_fused(jaxpr: ClosedJaxpr, items: int, own_entries: int, on_cpu: bool) -> bool:
    """Whether `fuse` should have the batched program. It can leave single steps to XLA.

    `own_entries` is the size of an item's largest operand. A larger matrix is taken to be shared.
    """
    eqns, products, is_shared = list(jaxprs.equations(jaxpr.jaxpr)), [], False
    for eqn in (x for x in eqns if x.primitive.name == "dot_general"):
        *sides, terms = sides_of(
            [type_of(x).shape for x in eqn.invars], eqn.params["dimension_numbers"]
        )
        rows, columns = sorted(sides)
        if _is_thin(rows, columns, terms) and columns * terms > own_entries:
            rows, is_shared = items, True
        products.append((rows, columns, terms))
    # XLA would keep scores in memory, which costs it more than its products gain.
    most = (
        math.inf
        if any(are_scores(*x) for x in products)
        else _LARGE_PRODUCT
        if on_cpu
        else _LARGE_ON_GPU
    )
    large = (x for x in products if min(x) >= _LARGE_SIDE and x[1] * x[2] >= _LARGE_MATRIX)
    if any(math.prod(x) >= most for x in large) or any(map(_is_for_a_library, eqns)):
        return True
    is_recurrent = on_cpu and is_shared and items <= _FEW_ITEMS and has_long_loops(jaxpr)
    return is_recurrent and bool(thin_work(steps.flatten(jaxpr)))


def _is_for_a_library(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "conv_general_dilated":
        shape = type_of(eqn.invars[1]).shape
        return min(shape[d] for d in eqn.params["dimension_numbers"].rhs_spec[:2]) >= _MANY_FEATURES
    return is_for_lapack(eqn)


def is_for_lapack(eqn: JaxprEqn) -> bool:
    most = _MOST_ORDER.get(eqn.primitive.name)
    return bool(most and min(type_of(eqn.invars[0]).shape[-2:]) > most)


def has_long_loops(jaxpr: ClosedJaxpr) -> bool:
    return any(x.primitive.name in ("scan", "while") for x in jaxprs.equations(jaxpr.jaxpr))
