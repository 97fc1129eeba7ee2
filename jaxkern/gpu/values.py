"""Constants, shapes and bit patterns of the values in a block.

Kernels use `lax` alone, with exact types, so no promotion setting can change them.
"""

from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.ir.graph import Shape


def word(dtype: np.dtype) -> np.dtype:
    """The signed integer of the same size."""
    return np.dtype(f"i{dtype.itemsize}")


def like(x: Array, value: Any) -> Array:
    return lax.broadcast(np.asarray(value).astype(x.dtype), x.shape)


def bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, word(x.dtype))


def spread(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, range(x.ndim))


def aligned(*values: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return [spread(x, shape) for x in values]


def where(mask: Array | None, yes: Array, no: Any) -> Array:
    """`no` is a plain number. A mask of None holds everywhere."""
    if mask is None:
        return yes
    mask, yes = aligned(mask, yes)
    return lax.select(mask, yes, like(yes, no))
