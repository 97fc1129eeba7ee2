"""What JAX sees: one primitive, whose derivatives and batches are that primitive again."""

from jaxkern.primitive import autodiff, lowering, nesting  # noqa: F401  (they register rules)
from jaxkern.primitive.batching import of_any_item
from jaxkern.primitive.route import fall_back, run
from jaxkern.primitive.sharding import whole

__all__ = ["fall_back", "of_any_item", "run", "whole"]
