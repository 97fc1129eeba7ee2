"""What a kernel's body asks of whatever runs it. A new GPU compiler is a new `Machine`."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array

from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.ops import Op

T = TypeVar("T")


class Machine(abc.ABC):
    """The arrays that a method takes have one shape, whose sides are powers of two.

    A mask of None holds in every lane.
    """

    @abc.abstractmethod
    def check_devices(self, devices: Sequence[Any]) -> None:
        """Raises `UnsupportedHere` unless it runs on them all, or if there are none, on JAX's."""

    @abc.abstractmethod
    def quiet(self) -> contextlib.AbstractContextManager[None]:
        """Hides the warnings of lowering that a user can do nothing about."""

    @abc.abstractmethod
    def options(self, warps: int) -> dict[str, Any]:
        """Keywords for `pallas_call`."""

    @abc.abstractmethod
    def allocation(self, size: int, dtype: np.dtype) -> int:
        """How long a flat array must be for `size` of its elements to be addressed."""

    @abc.abstractmethod
    def load(self, ref: Any, offsets: Array, mask: Array | None) -> Array: ...

    @abc.abstractmethod
    def store(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None: ...

    @abc.abstractmethod
    def add(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None:
        """Adds atomically: other lanes and other blocks may have the same offsets."""

    @abc.abstractmethod
    def barrier(self) -> None:
        """Orders a block's accesses. Without one, a lane need not see even its own stores."""

    @abc.abstractmethod
    def repeat(self, test: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
        """As `lax.while_loop`."""

    @abc.abstractmethod
    def constant(self, shape: Shape, value: np.generic) -> Array:
        """With exactly these bits."""

    @abc.abstractmethod
    def convert(self, x: Array, dtype: np.dtype) -> Array: ...

    @abc.abstractmethod
    def apply(self, node: Node, *args: Array) -> Array:
        """The value of a node that needs nothing but its arguments."""

    @abc.abstractmethod
    def to_keys(self, op: Op, x: Array) -> Array:
        """The form in which a reduction's terms are added, or their max or min is taken."""

    @abc.abstractmethod
    def from_keys(self, op: Op, keys: Array, dtype: np.dtype) -> Array: ...
