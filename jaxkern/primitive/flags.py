"""Splitting a list by a flag for each entry, and putting it together again."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax.numpy as jnp

from jaxkern.frontend.program import Flags


def merged(flags: Flags, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """The inverse of splitting a list by `flags`."""
    sources = iter(others), iter(chosen)
    return [next(sources[flag]) for flag in flags]


def only(values: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(compress(values, flags))


def without(values: Sequence[Any], flags: Flags) -> tuple[Any, ...]:
    return tuple(x for x, flag in zip(values, flags, strict=True) if not flag)


def inexact(avals: Sequence[Any]) -> Flags:
    return tuple(jnp.issubdtype(x.dtype, jnp.inexact) for x in avals)
