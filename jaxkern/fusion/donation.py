"""Finds the operands that the caller's `jit` has donated, which a kernel may then write over.

A custom call must say so itself. Said of any other operand, it would cost a copy.
"""

from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


def donated(args: Sequence[Any]) -> list[int]:
    """Their positions, in the order in which JAX pairs them with results."""
    found = {i: x.arg_number for i, x in enumerate(args) if _is_donated(x)}
    return sorted(found, key=found.__getitem__)


def _is_donated(x: Any) -> bool:
    if not isinstance(x, mlir.ir.BlockArgument):
        return False
    attributes: Any = x.owner.owner.attributes
    return "arg_attrs" in attributes and any(
        mark in attributes["arg_attrs"][x.arg_number] for mark in _MARKS
    )
