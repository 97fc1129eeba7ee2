"""The table from a primitive's name to its composite and the accuracy that this promises."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import jax

Function = Callable[..., jax.Array]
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
    name: str
    is_complex: bool
    function: Function
    bounds: tuple[Bound, ...]


_COMPOSITES: dict[tuple[str, bool], Composite] = {}


def composite(name: str, *bounds: Bound, is_complex: bool = False) -> Callable[[_F], _F]:
    """Registers a function as the form of the primitive `name`."""

    def register(function: _F) -> _F:
        if (name, is_complex) in _COMPOSITES:
            raise ValueError(f"{name} already has a composite (is_complex={is_complex}).")
        _COMPOSITES[name, is_complex] = Composite(name, is_complex, function, bounds)
        return function

    return register


def complex_composite(name: str, *bounds: Bound) -> Callable[[_F], _F]:
    """Registers a function as the form of the primitive `name` when an operand is complex."""
    return composite(name, *bounds, is_complex=True)


def find(name: str, is_complex: bool) -> Function | None:
    """The composite for a primitive, to be called as `function(*scalars, **eqn.params)`."""
    entry = _COMPOSITES.get((name, is_complex))
    return entry.function if entry else None


def registered() -> list[Composite]:
    """Every composite, real ones first, by name."""
    return sorted(_COMPOSITES.values(), key=lambda entry: (entry.is_complex, entry.name))
