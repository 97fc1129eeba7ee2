"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011): JAX's default generator."""

import numpy as np
from jax import Array, lax

from jaxkern.maths.registry import composite

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _rotated(x: Array, by: int) -> Array:
    return lax.shift_left(x, np.uint32(by)) | lax.shift_right_logical(x, np.uint32(32 - by))


@composite("threefry2x32")
def threefry(key0: Array, key1: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """The two words that a key makes of the counter (x, y)."""
    schedule = key0, key1, key0 ^ key1 ^ _PARITY
    x, y = x + key0, y + key1
    for group in range(1, 6):
        for by in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ _rotated(y, by)
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + np.uint32(group))
    return x, y
