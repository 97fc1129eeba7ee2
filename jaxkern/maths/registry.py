"""The list of composites, each with its primitive's name and the accuracy that it promises."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
Interval = tuple[float, float]
_F = TypeVar("_F", bound=Function)

REALS: Interval = (-math.inf, math.inf)
POSITIVE: Interval = (0.0, math.inf)


@dataclasses.dataclass(frozen=True)
class Bound:
    """The largest error on a domain. The tests and the documentation both read it from here.

    Attributes:
      float32: the error in units in the last place (ULP) of the result; of its modulus, if complex.
      float64: the same in double precision.
      domain: one interval for each operand. It holds both parts of a complex operand.
        A `range` stands for whole numbers.
      floor: smaller results are measured in ULP of this value, so their error is absolute.
    """

    float32: float
    float64: float
    domain: tuple[Interval | range, ...] = (REALS,)
    floor: float = 0.0


@dataclasses.dataclass(frozen=True)
class Composite:
    """A primitive as a function of scalars. Its keyword-only arguments are the parameters.

    Attributes:
      takes_halves: it is given half types as they are. Other composites are given float32.
    """

    name: str
    is_complex: bool
    function: Function
    bounds: tuple[Bound, ...]
    takes_halves: bool


_COMPOSITES: list[Composite] = []


def composite(
    name: str, *bounds: Bound, is_complex: bool = False, takes_halves: bool = False
) -> Callable[[_F], _F]:
    """Lists a function as the form of the primitive `name`. The front end makes it a rule."""

    def add(function: _F) -> _F:
        _COMPOSITES.append(Composite(name, is_complex, function, bounds, takes_halves))
        return function

    return add


def complex_composite(name: str, *bounds: Bound) -> Callable[[_F], _F]:
    """The same, for when an operand is complex."""
    return composite(name, *bounds, is_complex=True)


def registered() -> list[Composite]:
    """Every composite, real ones first, by name."""
    return sorted(_COMPOSITES, key=lambda entry: (entry.is_complex, entry.name))
