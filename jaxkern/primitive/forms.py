"""Other forms of a call, for a back end that cannot take it as it is."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import jaxprs
from jaxkern.errors import NotARow, Unsupported
from jaxkern.frontend.program import Call, Layout, Program, per_program
from jaxkern.primitive import inline
from jaxkern.schedule.launch import Launch

Launcher = Callable[[Call, Sequence[Any]], Launch]
Rearrange = Callable[[Sequence[Any]], Sequence[Any]]

# The terms that XLA may be left to add up, each of which is in memory.
_MOST_TERMS = 2**28
# Up to this many, a sum that repeats exactly is worth its memory. So it is for a few entries, which
# all items would contend for.
_FEW_TERMS, _FEW_ENTRIES = 2**24, 16


def through(
    launch: Launcher, call: Call, operands: Sequence[Any], before: Rearrange, after: Rearrange
) -> Launch:
    """Launches `call` in place of another, whose operands are given."""
    with call.program.settings():
        inner = launch(call, jaxprs.trace(lambda *args: before(args), operands).out_avals)
    return dataclasses.replace(inner, run=lambda *args: after(inner.run(*before(args))))


@per_program
def _without_row(program: Program) -> Program:
    inputs, outputs = ((False,) * len(x) for x in (program.row_inputs, program.row_outputs))
    return program.replace(row_inputs=inputs, row_outputs=outputs)


def row_in_each_lane(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch:
    """The row is a long axis of the item, which a lane goes through by itself."""
    program, axes = call.program, call.axes
    batch = [d for d in range(len(call.shape)) if d not in axes]
    # Row axes that come first, or last, stay where they are.
    lead = int(bool(batch) and max(axes) < min(batch))
    order = [*axes, *batch] if lead else [*batch, *axes]

    def as_item(layout: Layout, is_row: bool) -> Layout:
        domain = [layout.domain[d] for d in batch]
        if is_row:
            return Layout.of((call.row_length,), lead, domain)
        return dataclasses.replace(layout, domain=tuple(domain))

    def whole_rows(layout: Layout) -> list[int]:
        return [call.shape[d] if d in axes else n for d, n in enumerate(layout.domain)]

    def enter(x: Any, layout: Layout, is_row: bool) -> Any:
        x = lax.transpose(jnp.broadcast_to(x, whole_rows(layout)), order) if is_row else x
        return lax.reshape(x, as_item(layout, is_row).shape)

    def leave(y: Any, layout: Layout, is_row: bool) -> Any:
        if is_row:
            y = lax.reshape(y, [whole_rows(layout)[d] for d in order])
            y = jnp.transpose(y, np.argsort(order).tolist())
            y = (
                jnp.sum(y, summed)
                if (summed := [d for d in axes if y.shape[d] != layout.domain[d]])
                else y
            )
        return lax.reshape(y, layout.shape)

    inputs = list(zip(call.operand_layouts(operands), program.row_inputs, strict=True))
    outputs = list(zip(call.result_layouts(), program.row_outputs, strict=True))
    inner = Call(
        _without_row(program),
        tuple(call.shape[d] for d in batch),
        (),
        tuple(tuple(batch.index(d) for d in x if d in batch) for x in call.summed),
        tuple(len(as_item(*port).before) for port in inputs),
        tuple(len(as_item(*port).before) for port in outputs),
        call.backend,
    )
    return through(
        launch,
        inner,
        operands,
        lambda args: [enter(x, *port) for x, port in zip(args, inputs, strict=True)],
        lambda results: [leave(y, *port) for y, port in zip(results, outputs, strict=True)],
    )


def as_one_item(call: Call, operands: Sequence[Any]) -> Call:
    """The batch axes are then ordinary axes, and a sum over items an ordinary reduction."""
    avals = [jaxprs.bare(x) for x in operands]
    rows = {"row_inputs": (False,) * len(avals), "row_outputs": (False,) * len(call.summed)}
    program = call.program.derive(functools.partial(inline.run, call), avals, **rows)
    return Call.of(program, (), (), call.backend)


def summed_by_xla(
    launch: Launcher, call: Call, operands: Sequence[Any], scalars: bool = False
) -> Launch:
    """Each item has its own copy of a small array that is summed. A large one needs atomics.

    So it has of `scalars`, for a kernel that cannot add up the items of a block.
    """
    avals, shapes = call.program.jaxpr.out_avals, call.program.output_shapes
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
