"""Programs in their users' style, none of which is written with jaxkern in mind.

A third of them is set aside, by a hash of the name. Fit and tune nothing to those: they tell what
`jk.fuse` does for a program that it has not seen.
"""

import dataclasses
import importlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])
State = TypeVar("State")

MODULES = (
    "polybench",
    "grids",
    "particles",
    "images",
    "sparse",
    "statistics",
    "dynamics",
    "libraries",
)


@dataclasses.dataclass(frozen=True)
class Ids:
    """An argument of random integers from 0 to `below`."""

    shape: int | tuple[int, ...]
    below: int


@dataclasses.dataclass(frozen=True)
class Program:
    """`shapes` takes a size, and gives a shape, `Ids` or an array for each argument."""

    function: Callable[..., Any]
    shapes: Callable[[int], Sequence[Any]]
    sizes: Sequence[int]
    dtype: type
    library: str | None

    @property
    def name(self) -> str:
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"

    @property
    def is_set_aside(self) -> bool:
        return zlib.crc32(self.name.encode()) % 3 == 0

    @property
    def can_run(self) -> bool:
        """A library may be installed, and yet not work with this JAX."""
        try:
            importlib.import_module(self.library or "jax")
        except ImportError:
            return False
        return True

    def arguments(self, size: int) -> list[np.ndarray]:
        """An argument that is given by its shape is uniform from 0 to 1."""
        rng = np.random.default_rng(0)

        def made(x: Any) -> np.ndarray:
            if isinstance(x, Ids):
                return rng.integers(0, x.below, x.shape, np.int32)
            values = x if isinstance(x, np.ndarray) else np.asarray(rng.random(x))
            return values.astype(self.dtype) if values.dtype.kind == "f" else values

        return list(map(made, self.shapes(size)))


_programs: list[Program] = []


def program(
    shapes: Callable[[int], Sequence[Any]],
    *sizes: int,
    dtype: type = np.float32,
    library: str | None = None,
) -> Callable[[F], F]:
    def add(function: F) -> F:
        _programs.append(Program(function, shapes, sizes, dtype, library))
        return function

    return add


def programs() -> Sequence[Program]:
    for name in MODULES:
        importlib.import_module(f"{__name__}.{name}")
    return _programs


def repeat(steps: int, step: Callable[[State], State], start: State) -> State:
    from jax import lax  # The command sets XLA's flags after it has imported this.

    return lax.fori_loop(0, steps, lambda _, state: step(state), start)
