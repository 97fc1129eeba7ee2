"""Leaves a sum over items to XLA, from a copy that each item makes of its term."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern.errors import NotARow, Unsupported
from jaxkern.frontend import inline
from jaxkern.frontend.program import Call
from jaxkern.schedule.forms import Launcher, through
from jaxkern.schedule.launch import Launch

# The terms that XLA may be left to add up, each of which is in memory.
_MOST_TERMS = 2**28
# Up to this many, a sum that repeats exactly is worth its memory. So it is for a few entries, which
# all items would contend for.
_FEW_TERMS, _FEW_ENTRIES = 2**24, 16


def summed_by_xla(
    launch: Launcher, call: Call, operands: Sequence[Any], scalars: bool = False
) -> Launch:
    """Each item has its own copy of a small array that is summed. A large one needs atomics.

    So it has of `scalars`, for a kernel that cannot add up the items of a block.
    """
    avals, shapes = call.results(), call.program.output_shapes
    sizes = list(map(math.prod, shapes))

    def is_small(size: int) -> bool:
        most = _MOST_TERMS // len(sizes) if size <= _FEW_ENTRIES else _FEW_TERMS
        return call.size * size <= most

    def copied(may_copy: Callable[[int], bool]) -> list[bool]:
        return [
            bool(axes and (shape or scalars))
            and (may_copy(size) or not jnp.issubdtype(x.dtype, jnp.inexact))
            for axes, shape, size, x in zip(call.summed, shapes, sizes, avals, strict=True)
        ]

    most, fewest = copied(is_small), copied(lambda size: size <= _FEW_ENTRIES and is_small(size))
    try:
        return _with_copies(launch, call, operands, most)
    except Unsupported as error:
        # An item's own copy of a long array may need more scratch than an item can have.
        if most == fewest or isinstance(error, NotARow):
            raise
    return _with_copies(launch, call, operands, fewest)


def _with_copies(
    launch: Launcher, call: Call, operands: Sequence[Any], copied: Sequence[bool]
) -> Launch:
    if not any(copied):
        return launch(call, operands)
    moved = tuple(axes if flag else () for axes, flag in zip(call.summed, copied, strict=True))
    kept = tuple(() if flag else axes for axes, flag in zip(call.summed, copied, strict=True))
    if call.size * sum(map(math.prod, compress(call.program.output_shapes, copied))) > _MOST_TERMS:
        raise Unsupported(
            "each of many items adds to a large shared array", "call it on smaller pieces"
        )

    def after(results: Sequence[jax.Array]) -> list[jax.Array]:
        return inline.sums(call.replace(summed=moved), results)

    return through(launch, call.replace(summed=kept), operands, lambda args: args, after)
