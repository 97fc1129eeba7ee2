"""Logic and bits."""

import jax.numpy as jnp
from jax import Array

from jaxkern.ops.helpers import elementwise


@elementwise
def logical_and(x: Array, y: Array, /) -> Array:
    """Whether both operands are non-zero."""
    return jnp.logical_and(x, y)


@elementwise
def logical_or(x: Array, y: Array, /) -> Array:
    """Whether either operand is non-zero."""
    return jnp.logical_or(x, y)


@elementwise
def logical_xor(x: Array, y: Array, /) -> Array:
    """Whether exactly one operand is non-zero."""
    return jnp.logical_xor(x, y)


@elementwise
def bitwise_and(x: Array, y: Array, /) -> Array:
    """`x & y`."""
    return jnp.bitwise_and(x, y)


@elementwise
def bitwise_or(x: Array, y: Array, /) -> Array:
    """`x | y`."""
    return jnp.bitwise_or(x, y)


@elementwise
def bitwise_xor(x: Array, y: Array, /) -> Array:
    """`x ^ y`."""
    return jnp.bitwise_xor(x, y)


@elementwise
def bitwise_left_shift(x: Array, y: Array, /) -> Array:
    """`x << y`. A count that is negative or too wide shifts every bit out."""
    return jnp.bitwise_left_shift(x, y)


@elementwise
def bitwise_right_shift(x: Array, y: Array, /) -> Array:
    """`x >> y`, arithmetic if signed. A count that is negative or too wide shifts every bit out."""
    return jnp.bitwise_right_shift(x, y)
