"""What a back end makes of a call."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jaxkern.schedule.price.work import Price

ITEM_IN_EACH_LANE = "an item in each lane"


@dataclasses.dataclass(frozen=True)
class Launch:
    """A JAX function from a call's operands to its results, and what `explain` says of it.

    Attributes:
      prepare: compiles it, or raises `Unsupported`. Until then it has only been scheduled.
      is_long: JAX will hand it to another thread, as it does XLA's computations.
    """

    run: Callable[..., Sequence[jax.Array]]
    summary: str
    source: Callable[[], str]
    plain: bool = False
    price: Price = dataclasses.field(default_factory=Price)
    prepare: Callable[[], object] = lambda: None
    is_long: bool = False

    def noted(self, note: str) -> "Launch":
        return dataclasses.replace(self, summary=f"{self.summary}, {note}")
