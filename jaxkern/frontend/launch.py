"""What a back end makes of a call."""

import dataclasses
from collections.abc import Callable, Sequence

import jax


@dataclasses.dataclass(frozen=True)
class Launch:
    """A JAX function from a call's operands to its results, and what `explain` says of it."""

    run: Callable[..., Sequence[jax.Array]]
    summary: str
    source: Callable[[], str]
    plain: bool = False
