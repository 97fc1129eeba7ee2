"""Checks on what a kernel is called with."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.frontend.program import Axes
from jaxkern.frontend.structure import is_hashable
from jaxkern.ir.graph import Shape

Axis = int | Sequence[int] | None


_SETTINGS = frozenset({int, float, bool, str, type(None)})
_ALWAYS_STATIC = ("axis", "donate")


def _is_array_like(x: Any) -> bool:
    """Whether it is no array, but jax.numpy takes it for one, as it does `nnx.Param`."""
    return getattr(type(x), "__jax_array__", None) is not None and not isinstance(x, jax.Array)


def has_array_likes(tree: Any) -> bool:
    return any(map(_is_array_like, jax.tree.leaves(tree, is_leaf=_is_array_like)))


def with_arrays(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: x.__jax_array__() if _is_array_like(x) else x, tree, is_leaf=_is_array_like
    )


def _is_operand(value: Any) -> bool:
    """Whether a keyword's value is an array, or a pytree that holds one and so cannot be static."""
    if type(value) in _SETTINGS:
        return False
    leaves = jax.tree.leaves(value, is_leaf=_is_array_like)
    has_array = any(isinstance(x, jax.Array | np.ndarray) for x in leaves)
    return any(map(_is_array_like, leaves)) or (has_array and not is_hashable(value))


def split_keywords(name: str, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The static ones, and the operands."""
    operands = {k: v for k, v in keywords.items() if _is_operand(v) and k not in _ALWAYS_STATIC}
    statics = {k: v for k, v in keywords.items() if k not in operands} if operands else keywords
    check_hashable(name, statics)
    return statics, operands


def check_arrays(name: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """None stands for an optional operand that is left out."""
    for label, operand in (*enumerate(operands, 1), *keywords.items()):
        for path, x in jax.tree.leaves_with_path(operand, is_leaf=_is_array_like):
            is_numpy = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"
            if is_numpy or _is_array_like(x) or isinstance(x, jax.Array | int | float | complex):
                continue
            what = (
                f"an array of dtype {x.dtype}" if hasattr(x, "dtype") else f"a {type(x).__name__}"
            )
            raise TypeError(
                f"{name}() got {what} as operand {label}{jax.tree_util.keystr(path)}. An operand "
                f"is an array or a scalar of numbers, or a pytree of them. "
                f"{_advice(x, bool(path))}."
            ) from None


def _advice(x: Any, is_inside: bool) -> str:
    if dataclasses.is_dataclass(x):
        return "Make its class a pytree with jax.tree_util.register_dataclass"
    if not is_hashable(x):
        return "Convert it to an array of numbers"
    return f"If it is a setting, pass it {'by itself, ' * is_inside}as a keyword argument"


def check_no_lists(error: Exception, operands: Sequence[Any]) -> None:
    """A function that fails on a list was most likely meant to get an array."""
    for position, x in enumerate(operands if isinstance(error, TypeError) else (), 1):
        if type(x) in (list, tuple, dict):
            raise TypeError(
                f"{error} It got a {type(x).__name__} as operand {position}, whose entries are "
                "separate operands. If that is one array, convert it with jnp.asarray."
            ) from error


def check_hashable(name: str, keywords: Mapping[str, Any]) -> None:
    for keyword, value in keywords.items():
        if not is_hashable(value):
            operand = ", or make it an operand by giving its numbers as arrays"
            raise TypeError(
                f"{name}() got an unhashable {type(value).__name__} for the keyword {keyword!r}, "
                f"which is static. Give a tuple or another hashable value"
                f"{operand * (keyword not in (*_ALWAYS_STATIC, 'keepdims'))}."
            ) from None


def broadcast_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    try:
        return jnp.broadcast_shapes(*shapes)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}() got shapes {', '.join(map(str, shapes))}, which do not broadcast. Counted "
            "from the last axis, sizes must be equal or 1: add an axis with x[:, None], or reshape."
        ) from None


def row_axes(name: str, axis: Axis, shape: Shape) -> Axes:
    """The axes as ascending positions. None means all of them."""
    rank = len(shape)
    if axis is None:
        return tuple(range(rank))
    try:
        given = [operator.index(d) for d in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(f"{name}() got axis={axis!r}. Give an int or a tuple of ints.") from None
    if not all(-rank <= d < rank for d in given):
        fix = f"Give axes from {-rank} to {rank - 1}." if rank else "Give it at least one axis."
        raise ValueError(
            f"{name}() got axis={axis}, which is out of range for shape {shape}. {fix}"
        )
    axes = sorted({d % rank for d in given})
    if len(axes) != len(given):
        raise ValueError(f"{name}() got axis={axis}, which repeats an axis. Give each one once.")
    return tuple(axes)
