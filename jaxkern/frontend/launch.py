"""What a back end makes of a call."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

ITEM_IN_EACH_LANE = "an item in each lane"


@dataclasses.dataclass(frozen=True)
class Launch:
    """A JAX function from a call's operands to its results, and what `explain` says of it.

    Attributes:
      loses: XLA is expected to be faster.
    """

    run: Callable[..., Sequence[jax.Array]]
    summary: str
    source: Callable[[], str]
    plain: bool = False
    loses: bool = False

    def noted(self, note: str) -> "Launch":
        return dataclasses.replace(self, summary=f"{self.summary}, {note}")
