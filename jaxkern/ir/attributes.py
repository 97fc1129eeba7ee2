"""What a node may hold besides its arguments."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxkern.ir.graph import Node


@dataclasses.dataclass(frozen=True)
class Part:
    """An operand, or for a complex one its real (0) or imaginary (1) part."""

    port: int
    part: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Constants, in the type and shape of their node."""

    values: np.ndarray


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
    """

    head: Node | None
    carries: tuple[Node, ...]
    results: tuple[Node, ...]
    test: Node | None
    nodes: tuple[Node, ...]

    @property
    def roots(self) -> tuple[Node, ...]:
        return (self.test, *self.results) if self.test else self.results
