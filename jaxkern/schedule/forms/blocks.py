"""Makes several items one item, in which the batch axes are ordinary axes.

Their vectors then meet a shared matrix as one product, and a sum over them is an ordinary
reduction. JAX's batching rules make that item, since they are what `jk.vmap` means.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxkern import jaxprs
from jaxkern.frontend import inline, products, steps
from jaxkern.frontend.program import Call, Layout, Program
from jaxkern.schedule.forms import Launcher, through
from jaxkern.schedule.launch import Launch

# A block is best about this share of the items, so that threads have several, within these sizes.
_BLOCKS, _FEWEST, _MOST = 4, 16, 48


def as_one_item(call: Call, operands: Sequence[Any]) -> Call:
    avals = [jaxprs.bare(x) for x in operands]
    rows = {"row_inputs": (False,) * len(avals), "row_outputs": (False,) * len(call.summed)}
    program = call.program.derive(functools.partial(inline.run, call), avals, **rows)
    return Call.of(program, (), (), call.backend)


def _thin_work(program: Program) -> int:
    return products.thin_work(steps.opened(program))


def _block_size(items: int) -> int:
    best = min(max(items // _BLOCKS, _FEWEST), _MOST)
    sizes = (n for n in range(_FEWEST // 2, 2 * _MOST + 1) if not items % n)
    return min(sizes, key=lambda n: abs(math.log(n / best)), default=items)


def _on_one_axis(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """A block can then take items from several, if each array has all of those axes or none."""
    layouts, results = call.operand_layouts(operands), call.result_layouts()
    if any(math.prod(x.domain) not in (1, call.size) for x in layouts + results):
        return None
    flat = call.replace(shape=(call.size,), summed=tuple((0,) * x for x in call.really_summed))

    def before(args: Sequence[Any]) -> list[Any]:
        shapes = ((*x.before, math.prod(x.domain), *x.after) for x in layouts)
        return list(map(lax.reshape, args, shapes))

    def after(made: Sequence[Any]) -> list[Any]:
        return list(map(lax.reshape, made, (x.shape for x in results)))

    def blocked(call: Call, operands: Sequence[Any]) -> Launch:
        return in_blocks(launch, call, operands) or launch(call, operands)

    return through(blocked, flat, operands, before, after)


def in_blocks(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """None unless that leaves it with far fewer products of vectors."""
    if call.size == 1 or not (thin := _thin_work(call.program)) or steps.has_checks(call.program):
        return None
    if sum(n > 1 for n in call.shape) > 1 and (found := _on_one_axis(launch, call, operands)):
        return found
    axis = max(d for d, n in enumerate(call.shape) if n > 1)
    size = _block_size(call.shape[axis])

    def cut(domain: Sequence[int], n: int) -> tuple[int, ...]:
        return (*domain[:axis], n if domain[axis] > 1 else 1, *domain[axis + 1 :])

    def own(layout: Layout) -> tuple[int, ...]:
        return (*layout.before, min(layout.domain[axis], size), *layout.after)

    def split(x: Any, layout: Layout) -> Any:
        item = Layout.of(
            own(layout), len(layout.before), cut(layout.domain, layout.domain[axis] // size)
        )
        return lax.reshape(x, item.shape)

    layouts = call.operand_layouts(operands)
    block = call.replace(shape=(size,), summed=tuple((0,) * (axis in x) for x in call.summed))
    avals = [jaxprs.bare(x, own(layout)) for x, layout in zip(operands, layouts, strict=True)]
    program = as_one_item(block, avals).program
    if 2 * _thin_work(program) > size * thin:
        return None
    inner = call.replace(
        program=program, shape=cut(call.shape, call.shape[axis] // size), donated=()
    )

    def before(args: Sequence[Any]) -> list[Any]:
        return list(map(split, args, layouts))

    def after(results: Sequence[Any]) -> list[Any]:
        return [lax.reshape(y, x.shape) for y, x in zip(results, call.results(), strict=True)]

    return through(launch, inner, operands, before, after).noted(f"in blocks of {size} items")
