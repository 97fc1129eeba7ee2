"""What JAX sees: one primitive, whose derivatives and batches are that primitive again."""

from jaxkern.primitive import autodiff, batching, lowering, nesting  # noqa: F401  (they register rules)
from jaxkern.primitive.explain import explain
from jaxkern.primitive.route import fall_back, run
from jaxkern.primitive.sharding import whole

__all__ = ["explain", "fall_back", "run", "whole"]
