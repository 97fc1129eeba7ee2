"""Work, by its kind, and the rule that compares two times."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

# A kernel must gain this much, for the error of the figures and for the time that it compiles.
MARGIN, _LEAST_GAIN = 1.2, 1500
# Prices are for this gain from threads, whatever the machine has: no bit may depend on its cores.
THREADS = 1.8
# Bytes that stay in a core's two caches, and in the shared one. A block of the last size has new
# pages each time that it is allocated.
FIRST, NEAR, MIDDLE, _FRESH = 48 << 10, 1 << 20, 24 << 20, 32 << 20


def fresh(size: float) -> float:
    """The bytes of new pages that an allocation of this size has."""
    return size * (size >= _FRESH)


class Work(collections.defaultdict[str, float]):
    """How many units there are of each kind."""

    def __init__(self, units: Mapping[str, float] | None = None) -> None:
        super().__init__(float, units or {})

    def __reduce__(self) -> tuple[type, tuple[dict[str, float]]]:
        return Work, (dict(self),)

    def add(self, other: Mapping[str, float], times: float = 1) -> "Work":
        for kind, units in other.items():
            self[kind] += units * times
        return self

    def nanoseconds(self, figures: Mapping[str, float]) -> float:
        return sum(figures[kind] * units for kind, units in self.items())


class Price(NamedTuple):
    """In nanoseconds."""

    ours: float = 0
    xla: float = math.inf

    @property
    def wins(self) -> bool:
        return self.xla > MARGIN * self.ours + _LEAST_GAIN

    @property
    def loses(self) -> bool:
        """Whether it fails to win even once the costs of a call no longer count."""
        return MARGIN * (self.ours - _LEAST_GAIN) > self.xla

    def __str__(self) -> str:
        xla, ours = (f"{float(f'{x / 1000:.2g}'):,g}" for x in (self.xla, self.ours))
        return f"about {xla} us, and {ours} for a kernel"
