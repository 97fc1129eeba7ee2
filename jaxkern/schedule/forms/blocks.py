"""Finds the blocks of items that had better be joined, to meet a shared matrix as one product."""

import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxkern.frontend import products, steps
from jaxkern.frontend.batches import Batch, long_axes
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Shape
from jaxkern.schedule.forms import Launcher, through
from jaxkern.schedule.launch import Launch

# A block is best about this share of the items, so that threads have several, within these sizes.
_BLOCKS, _FEWEST, _MOST = 4, 16, 48


def _thin_work(call: Call) -> int:
    """That of one item. A run-time check has one flag for it, so such items stay apart."""
    may_join = call.size > 1 and not (call.axes or steps.has_checks(call.program))
    return products.thin_work(steps.opened(call.program)) if may_join else 0


def _block_size(items: int) -> int:
    best = min(max(items // _BLOCKS, _FEWEST), _MOST)
    sizes = (n for n in range(_FEWEST // 2, 2 * _MOST + 1) if not items % n)
    return min(sizes, key=lambda n: abs(math.log(n / best)), default=items)


def block_of(call: Call, operands: Sequence[Any]) -> Shape:
    """The items along each axis. It is empty unless they have far fewer products of vectors so."""
    if not (thin := _thin_work(call)):
        return ()
    axis, program = long_axes(call.shape)[-1], steps.opened(call.program)
    block = tuple(_block_size(n) if d == axis else 1 for d, n in enumerate(call.shape))
    axes = (long_axes(x.domain) for x in call.operand_layouts(operands))
    left = products.thin_work(program, Batch.through(program, block, axes))
    # Alone, an item would go through all of a shared gradient, as it does through a shared matrix.
    pairs = zip(call.program.output_shapes, call.summed, strict=True)
    spared = thin + sum(math.prod(shape) for shape, summed in pairs if axis in summed)
    return block if 2 * left <= block[axis] * spared else ()


def on_one_axis(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """A block can then take items from several, if each array has all of those axes or none."""
    layouts, results = call.operand_layouts(operands), call.result_layouts()
    is_even = all(math.prod(x.domain) in (1, call.size) for x in layouts + results)
    if not (is_even and len(long_axes(call.shape)) > 1 and _thin_work(call)):
        return None
    flat = call.replace(shape=(call.size,), summed=tuple((0,) * x for x in call.really_summed))

    def before(args: Sequence[Any]) -> list[Any]:
        shapes = ((*x.before, math.prod(x.domain), *x.after) for x in layouts)
        return list(map(lax.reshape, args, shapes))

    def after(made: Sequence[Any]) -> list[Any]:
        return list(map(lax.reshape, made, (x.shape for x in results)))

    return through(launch, flat, operands, before, after)
