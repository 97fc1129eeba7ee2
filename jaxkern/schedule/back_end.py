"""What the scheduler asks of a back end, and what it tells one of an item that runs alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from jaxkern.frontend.program import Call
from jaxkern.frontend.steps import Step
from jaxkern.ir.graph import Graph, Shape
from jaxkern.schedule import groups
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Work, library, xla
from jaxkern.schedule.stages import Scheduled
from jaxkern.schedule.target import Target

T = TypeVar("T")


class Prices(Protocol):
    """Each back end's `prices.py`. Times are in nanoseconds."""

    @property
    def Schedule(self) -> type[xla.Schedule]: ...

    @property
    def LIBRARY(self) -> library.Sizes: ...

    @property
    def USUAL(self) -> float:
        """XLA is priced at its best. It usually takes this many times as long."""

    def of_xla(self, work: Work) -> float: ...

    def least(self, work: Work, arguments: Sequence[int]) -> float:
        """No kernel takes less over what is this work for XLA, with arguments of so many bytes."""

    def handover(self, every: Iterable[Step], items: int = 1) -> float:
        """What JAX adds to a computation of these steps, and not to one that is only a kernel."""


class BackEnd(Protocol):
    """Each back end's `launcher.py`. It prints and launches, and chooses nothing."""

    @property
    def TARGET(self) -> Target: ...

    @property
    def prices(self) -> Prices: ...

    def platform_of(self, call: Call) -> str:
        """As `lax.platform_dependent` names it."""

    def width_of(self, graph: Graph) -> int:
        """How many lanes go in step: a vector's, or a warp's."""

    def remembered(self, call: Call, operands: Sequence[Any], choose: Callable[[], T]) -> T:
        """The scheduler's choice, which an earlier process may have made."""

    def launch(
        self, call: Call, operands: Sequence[Any], way: str, scheduled: Callable[[], Scheduled]
    ) -> Launch:
        """It need not ask for the kernels, if it has them from an earlier process."""


class Alone:
    """A call whose items may run alone. Nothing is worked out until it is asked for.

    Attributes:
      block: if items are to be joined, how many along each axis. They are neighbours in memory.
    """

    def __init__(
        self, back: BackEnd, call: Call, operands: Sequence[Any], block: Shape = ()
    ) -> None:
        self.back, self.call, self.operands, self.block = back, call, operands, block
        self._axes: dict[int, Axes] = {}

    @functools.cached_property
    def item(self) -> Item:
        back, call = self.back, self.call
        return groups.item_of(
            call, self.operands, self.block, back.platform_of(call), back.TARGET.groups
        )

    def axes(self, lanes: int = 0) -> Axes:
        """For a group of so many lanes, by default those that go in step."""
        if lanes not in self._axes:
            width = self.back.width_of(self.item.graph)
            self._axes[lanes] = Axes(self.item, width, lanes or width, self.back.TARGET.groups)
        return self._axes[lanes]
