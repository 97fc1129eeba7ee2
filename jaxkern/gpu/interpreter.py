"""The Pallas interpreter as a machine. XLA evaluates the kernel, and must not rewrite it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.gpu.doubles import MENDED
from jaxkern.gpu.triton import Triton
from jaxkern.gpu.values import where
from jaxkern.ir.graph import Shape


class Interpreter(Triton):
    """Replaces only what needs a GPU, so that the tests run the rest."""

    def check_devices(self, devices: Sequence[Any]) -> None:
        pass

    def options(self, warps: int) -> dict[str, Any]:
        return {"interpret": True}

    def allocation(self, size: int, dtype: np.dtype) -> int:
        return size

    def load(self, ref: Any, offsets: Array, mask: Array | None) -> Array:
        return where(mask, ref[where(mask, offsets, 0)], 0)

    def store(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None:
        # A masked lane's offset may be a real lane's too. A scatter drops one past the end.
        ref[where(mask, offsets, ref.size)] = value

    def add(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None:
        ref[...] = ref[...].at[where(mask, offsets, ref.size)].add(value, mode="drop")

    def barrier(self) -> None:
        pass

    def constant(self, shape: Shape, value: np.generic) -> Array:
        x = super().constant(shape, value)
        return lax.optimization_barrier(x) if x.dtype.kind == "f" else x

    def convert(self, x: Array, dtype: np.dtype) -> Array:
        return x if x.dtype == dtype else lax.optimization_barrier(super().convert(x, dtype))

    def exact(self, op: str, *args: Array) -> Array:
        if op == "fma":
            return lax.add(self.exact("mul", *args[:2]), args[2])
        if op == "round":
            return lax.round(args[0], lax.RoundingMethod.TO_NEAREST_EVEN)
        if op == "div":
            # XLA would multiply by the reciprocal of a broadcast divisor.
            args = (args[0], lax.optimization_barrier(args[1]))
        return _sealed(getattr(lax, op)(*args))

    def maths(self, op: str, *args: Array) -> Array:
        """XLA's float32 functions are off by several ULP, so they run in float64."""
        function = MENDED.get(op) or getattr(lax, "rem" if op == "fmod" else op)
        wide = (self.convert(lax.optimization_barrier(x), np.dtype(np.float64)) for x in args)
        result = function(*wide)
        return self.convert(_sealed(result), args[0].dtype)


def _sealed(x: Array) -> Array:
    """A barrier is gone by the time LLVM contracts a product into a sum, but a select stays."""
    return where(lax.eq(x, x), x, np.nan)
