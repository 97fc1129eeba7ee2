"""What a node may hold besides its arguments."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from jaxkern.ir.graph import Node, Shape
    from jaxkern.ir.ops import Op


@dataclasses.dataclass(frozen=True)
class Part:
    """An operand, or for a complex one its real (0) or imaginary (1) part."""

    port: int
    part: int = 0


class Readable(Protocol):
    def parts_at(self, index: tuple[Any, ...]) -> tuple[Node, ...]: ...


@dataclasses.dataclass(frozen=True)
class Entry:
    """An array that a formula reads, and as in `Part`, which part of its entry."""

    array: Readable
    part: int


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Constants, in the type and shape of their node."""

    values: np.ndarray

    @functools.cached_property
    def range(self) -> tuple[int, int]:
        return int(self.values.min()), int(self.values.max())


class Sharing(enum.Enum):
    """Who shares the work of a loop that the scheduler has made of a nest."""

    NOBODY = enum.auto()
    LANES = enum.auto()  # No lane of the group touches an entry that another writes.
    THREADS = enum.auto()  # Its steps are independent, and may run on any of a CPU's threads.


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """The body of a loop or a branch. `GET` nodes read its results.

    A loop's arguments are the start of its `head`, the starts of its `carries`, and then the outer
    values that it reads. After each step the results replace the carries.

    - `FOR`: the first argument is the number of steps, which all lanes share. The head counts them.
    - `WHILE`: the head is the mask of running lanes, and `test` is its next value. The loop ends
      when no real lane runs. The body itself keeps the carries of finished lanes as they are.
    - `WHEN` has no head and no carries. It may be skipped if its first argument holds in no real
      lane, and its results are then zero. It does not touch scratch.

    Attributes:
      nodes: what the body computes, arguments first.
      most: how often it runs at most, if that is known.
      guess: how often it is priced as running, if `most` does not say.
    """

    head: Node | None
    carries: tuple[Node, ...]
    results: tuple[Node, ...]
    test: Node | None
    nodes: tuple[Node, ...]
    most: int | None = None
    sharing: Sharing = Sharing.NOBODY
    guess: float | None = None

    @property
    def variables(self) -> tuple[Node, ...]:
        return (self.head, *self.carries) if self.head else self.carries

    @property
    def roots(self) -> tuple[Node, ...]:
        return (self.test, *self.results) if self.test else self.results


@dataclasses.dataclass(frozen=True)
class Traits:
    """What may be done with a nest, and what has been chosen.

    Attributes:
      folds: for each carry, the operation that makes it a total, or None for a buffer.
      is_running: it has one axis, and its body reads the totals so far.
      in_order: its totals must take their terms one by one, as an item in a lane would.
      along: the axis that lanes run along, if any does.
      in_warp: on a GPU, each warp runs it for a step of an outer nest.
    """

    folds: tuple[Op | None, ...]
    is_running: bool = False
    in_order: bool = False
    along: int | None = None
    in_warp: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Nest(Region):
    """The body of a `NEST`: a map, an update, a reduction or a scan over every index of a shape.

    It means the loops over its axes, in row-major order, or nothing unless its first argument
    holds. But a total's terms may be regrouped, and only writes that collide keep their order.

    The first argument of a sum in order over one axis may instead be the number of steps to take.
    """

    axes: tuple[Node, ...]
    shape: Shape
    traits: Traits

    @property
    def variables(self) -> tuple[Node, ...]:
        return (*self.axes, *self.carries)
