"""The steps that XLA hands to a library which no kernel beats. A program is cut around them."""

import math
from collections.abc import Mapping, Sequence

from jaxkern.frontend.batches import Batch
from jaxkern.frontend.products import are_scores
from jaxkern.frontend.steps import Step

# The size from which no kernel wins: the side of a square "product", the "features" that go into a
# convolution and out of it, and the order of each decomposition.
Sizes = Mapping[str, int]

# A product with a shorter side, or with a smaller matrix, gains by joining its neighbours.
_LARGE_SIDE, _LARGE_MATRIX = 32, 128 * 128
_DECOMPOSITIONS = {"eigh": "eigh", "svd": "svd", "qr": "qr", "geqrf": "qr"}
NAMES = frozenset({"dot_general", "conv_general_dilated", *_DECOMPOSITIONS})


def has_any(steps: Sequence[Step], batch: Batch, least: Sizes) -> bool:
    """Beside scores no product counts: XLA would keep those in memory, which costs it more."""
    products = [batch.sides(x) for x in steps if x.name == "dot_general"]
    has_large = any(_is_large(*x) and math.prod(x) >= least["product"] ** 3 for x in products)
    has_scores = any(are_scores(*x) for x in products)
    return (has_large and not has_scores) or any(_is_tuned(x, least) for x in steps)


def _is_large(rows: int, columns: int, terms: int) -> bool:
    return min(rows, columns, terms) >= _LARGE_SIDE and max(rows, columns) * terms >= _LARGE_MATRIX


def _is_tuned(step: Step, least: Sizes) -> bool:
    if step.name == "conv_general_dilated":
        features = step.params["dimension_numbers"].rhs_spec[:2]
        return min(step.inputs[1].shape[d] for d in features) >= least["features"]
    routine = _DECOMPOSITIONS.get(step.name)
    return bool(routine and min(step.inputs[0].shape[-2:]) >= least[routine])
