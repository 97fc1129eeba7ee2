"""The steps that XLA hands to a library which no kernel beats. A program is cut around them."""

import math
from collections.abc import Sequence

from jaxkern.frontend.products import are_scores
from jaxkern.frontend.steps import Step
from jaxkern.schedule.price.steps import Batch, sides

# XLA's library is faster at a product of this many multiply-adds. Tensor cores take over sooner.
_LARGE_PRODUCT, _LARGE_ON_GPU = 2**23, 2**19
# Unless a side is shorter than this, or its larger operand has fewer entries.
_LARGE_SIDE, _LARGE_MATRIX = 32, 128 * 128
# XLA wins from this many features into a convolution, and out of it.
_MANY_FEATURES = 16
# Past these orders, LAPACK is faster than Jacobi's rotations and than our reflectors.
_MOST_ORDER = {"eigh": 32, "svd": 24, "qr": 160, "geqrf": 160}
NAMES = frozenset({"dot_general", "conv_general_dilated", *_MOST_ORDER})


def has_any(steps: Sequence[Step], batch: Batch, on_cpu: bool) -> bool:
    """Beside scores no product counts: XLA would keep those in memory, which costs it more."""
    products = [sides(x, batch) for x in steps if x.name == "dot_general"]
    most = _LARGE_PRODUCT if on_cpu else _LARGE_ON_GPU
    has_large = any(_is_large(*x) and math.prod(x) >= most for x in products)
    return (has_large and not any(are_scores(*x) for x in products)) or any(map(_is_tuned, steps))


def _is_large(rows: int, columns: int, terms: int) -> bool:
    return min(rows, columns, terms) >= _LARGE_SIDE and max(rows, columns) * terms >= _LARGE_MATRIX


def _is_tuned(step: Step) -> bool:
    if step.name == "conv_general_dilated":
        features = step.params["dimension_numbers"].rhs_spec[:2]
        return min(step.inputs[1].shape[d] for d in features) >= _MANY_FEATURES
    most = _MOST_ORDER.get(step.name)
    return bool(most and min(step.inputs[0].shape[-2:]) > most)
