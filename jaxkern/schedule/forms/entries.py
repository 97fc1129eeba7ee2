"""Makes a call on arrays into one on elements or rows, by giving each entry an operand."""

import contextlib
import math
from collections.abc import Sequence
from itertools import compress, islice
from typing import Any

import jax.numpy as jnp

from jaxkern.errors import Unsupported
from jaxkern.frontend import axes, steps
from jaxkern.frontend.program import Call, Flags, Layout, Program, per_program
from jaxkern.schedule.forms import Launcher, through
from jaxkern.schedule.launch import Launch

# Each entry costs an operand, and a copy by XLA.
_MOST_ENTRIES = 64
# Fewer items than this run alone, on code that knows their length.
_FEW_ITEMS = 2
# From this length, vectors along an item's own row beat transposing the rows into lanes.
LONG_ROW = 64


@per_program
def _entrywise(program: Program, rows: Flags) -> Program:
    """`rows` says which operands and results have an axis that is to be the row."""
    flags = [any(x) for x in zip((*program.row_inputs, *program.row_outputs), rows, strict=True)]
    count = len(program.row_inputs)
    return program.replace(
        row_inputs=tuple(flags[:count]), row_outputs=tuple(flags[count:]), entrywise=True
    )


def _by_entries(launch: Launcher, call: Call, operands: Sequence[Any], rows: Flags) -> Launch:
    """An array that is no row has one entry for each item, or all items share it."""
    layouts, count = _layouts(call, operands), len(operands)
    row = max((x.after for x in compress(layouts, rows)), default=())
    counts = [
        1 if flag else math.prod(x.before + x.after) for x, flag in zip(layouts, rows, strict=True)
    ]
    axes = (len(call.shape),) if row else call.axes
    inner = Call.of(_entrywise(call.program, rows), call.shape + row, axes, call.backend).replace(
        summed=tuple(x for x, n in zip(call.summed, counts[count:], strict=True) for _ in range(n)),
        donated=call.donated_pieces(counts[:count]),
    )

    def split(x: Any, layout: Layout, is_row: bool, n: int) -> Sequence[Any]:
        shape = layout.domain + (row if is_row else (1,) * len(row))
        return jnp.unstack(x.reshape(n, *shape)) if n > 1 else [x.reshape(shape)]

    def before(args: Sequence[Any]) -> list[Any]:
        return [x for entries in map(split, args, layouts, rows, counts) for x in entries]

    def after(results: Sequence[Any]) -> list[Any]:
        rest = iter(results)
        joined = (jnp.stack(list(islice(rest, n))) if n > 1 else next(rest) for n in counts[count:])
        return [y.reshape(x.shape) for y, x in zip(joined, layouts[count:], strict=True)]

    return through(launch, inner, operands, before, after)


def _layouts(call: Call, operands: Sequence[Any]) -> list[Layout]:
    return call.operand_layouts(operands) + call.result_layouts()


def without_tables(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """For a call whose arrays are all small and shared."""
    tables = [x for x in _layouts(call, operands) if x.before + x.after]
    if not all(0 < math.prod(x.shape) <= _MOST_ENTRIES and set(x.domain) <= {1} for x in tables):
        return None
    return _by_entries(launch, call, operands, (False,) * len(_layouts(call, operands)))


@per_program
def _with_longest_axis(program: Program) -> Flags:
    """Which operands and results have the longest axis of the operands. Each has one at most."""
    block = steps.opened(program)
    longest = max((x for x in block.inputs if x.ndim), key=lambda x: x.shape, default=None)
    same = axes.row_axes(block, [longest] if longest else [])
    return tuple((x, 0) in same for x in (*block.inputs, *block.outputs))


def as_rows(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """For many items that are rows as they lie. The kernels of rows serve every length."""
    shapes = [*call.program.input_shapes, *call.program.output_shapes]
    if call.size < _FEW_ITEMS or max(map(len, shapes)) != 1 or max(shapes)[0] < LONG_ROW:
        return None
    # The flag of a run-time check is for a whole item.
    if steps.has_checks(call.program):
        return None
    flags = _with_longest_axis(call.program)
    rows = list(compress(_layouts(call, operands), flags))
    others = (x for x, flag in zip(shapes, flags, strict=True) if not flag)
    lie_as_rows = all(math.prod(x) == 1 for x in others) and not any(x.before for x in rows)
    if not (lie_as_rows and any(math.prod(x.domain) > 1 for x in rows)):
        return None
    with contextlib.suppress(Unsupported):
        return _by_entries(launch, call, operands, flags).noted("lanes along an item's row")
    return None
