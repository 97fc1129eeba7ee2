"""Reductions, and products of arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxkern.frontend import elements, rows
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.elements import (
    Element,
    Pair,
    from_parts,
    is_half,
    lane_dtype,
    parts,
    partwise,
)
from jaxkern.frontend.folding import Fold, combine, sum_of_products
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import AlongRow, Numbers, Rule, register
from jaxkern.frontend.regrouping import sides_of
from jaxkern.frontend.rules.elementwise import cost_of, on_elements, passes_on
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.ir import indices
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index
from jaxkern.ir.ops import BOOL, I32, Op, identity
from jaxkern.jaxprs import compat

# A tile of a product's result. With a factor from each operand, it fills AVX2's registers.
_TILE = 3, 4
# With fewer terms, or more entries, a result is better computed in the loop that reads it.
_FEWEST_TERMS, _MOST_TILED = 16, 2**12
# An operand is stored if a product reads each entry this many times.
_MANY_READS = 8


def identity_of(scope: Scope, op: Op, dtype: np.dtype) -> Element:
    lane = lane_dtype(dtype)
    value = identity(elements.on_bool(op) if lane == BOOL else op, lane)
    return elements.constant(scope.b, value, dtype)


def placer(*axes: Sequence[int]) -> Callable[..., Index]:
    """Makes one index from several, given the axes that the positions of each belong to."""
    order = np.argsort([d for group in axes for d in group]).tolist()

    def place(*pieces: Index) -> Index:
        positions = sum(pieces, ())
        return tuple(positions[k] for k in order)

    return place


def _others(x: Var, axes: Sequence[int]) -> list[int]:
    return [d for d in range(x.ndim) if d not in axes]


def _reduced(
    scope: Scope, op: Op, step: Step, result: Var, x: Array, term: Callable[[Index, Index], Element]
) -> Array:
    """`term` takes the result's index and the operand's."""
    b, source, axes = scope.b, step.inputs[0], step.params["axes"]
    place = placer(_others(source, axes), axes)

    def next_total(total: Element | None, kept: Index, folded: Index) -> Element:
        element = term(kept, place(kept, folded))
        return combine(b, op, total, element) if total else element

    def finish(total: Element) -> Element:
        if source.row not in axes:
            return total
        return partwise(functools.partial(rows.reduce, b, op), total)

    shape, start = tuple(x.shape[d] for d in axes), identity_of(scope, op, result.dtype)
    return Fold(shape, start, next_total, x.cost + 1, op).array(scope, result, [x], finish)


def _reduce(op: Op, scope: Scope, step: Step, x: Array) -> Array:
    if op in (Op.MAX, Op.MIN):
        return _extreme(op, scope, step, x)
    return _reduced(scope, op, step, step.output, x, lambda _, index: x.at(index))


def _extreme(op: Op, scope: Scope, step: Step, x: Array) -> Array:
    """A maximum and its place are often wanted together, and then share a pass."""
    key = op, x, tuple(step.params["axes"]), scope.active, scope.b.open_formula
    if not scope.alone or key not in scope.extremes:
        like = dataclasses.replace(step.output, dtype=x.dtype)
        scope.extremes[key] = _reduced(scope, op, step, like, x, lambda _, index: x.at(index))
    return scope.extremes[key]


def _arg_reduce(op: Op, scope: Scope, step: Step, x: Array) -> Array:
    """The first position of the extreme, or of a NaN."""
    b, dtype, (axis,) = scope.b, step.output.dtype, step.params["axes"]
    if axis == step.inputs[0].row or (scope.alone and not scope.unrolls((x.shape[axis],))):
        return _arg_reduce_twice(op, scope, step, scope.reusable(x) if scope.alone else x)

    def better(best: Element | None, kept: Index, folded: Index) -> Element:
        (value,) = parts(x.at(indices.inserted(kept, axis, folded[0])))
        new = Pair(value, b.cast(indices.node(b, folded[0]), dtype))
        if best is None:
            return new
        old, _ = parts(best)
        stays = elements.binary(b, Op.LE, *((value, old) if op is Op.MAX else (old, value)))
        return elements.choose(b, b(Op.OR, stays, elements.binary(b, Op.NE, old, old)), best, new)

    start = Pair(parts(identity_of(scope, op, x.dtype))[0], b.const(0, dtype))
    fold = Fold((x.shape[axis],), start, better, x.cost + 5)
    return fold.array(scope, step.output, [x], lambda best: parts(best)[1])


def _arg_reduce_twice(op: Op, scope: Scope, step: Step, x: Array) -> Array:
    """One pass finds the extreme, and the next its place."""
    b, result, (axis,) = scope.b, step.output, step.params["axes"]
    dtype = result.dtype if result.dtype.itemsize >= I32.itemsize else I32
    extreme = _extreme(op, scope, step, x)

    def place(kept: Index, index: Index) -> Node:
        (value,), (best,) = parts(x.at(index)), parts(extreme.at(kept))
        is_best, is_nan = (
            elements.binary(b, Op.EQ, value, best),
            elements.binary(b, Op.NE, value, value),
        )
        last = b.const((scope.row_length or x.shape[axis]) - 1, dtype)
        here = rows.position(scope, dtype) if scope.row_length else indices.node(b, index[axis])
        return b.select(b(Op.OR, is_best, is_nan), b.cast(here, dtype), last)

    first = _reduced(scope, Op.MIN, step, Var(result.shape, dtype), x, place)
    return scope.array(result, lambda i: b.cast(parts(first.at(i))[0], result.dtype))


def _reduce_links(step: Step) -> Iterator[list[Axis]]:
    axes = step.params["axes" if "axes" in step.params else "dimensions"]
    operands = step.inputs[: len(step.outputs)]
    for new, old in enumerate(_others(operands[0], axes)):
        yield [*((x, old) for x in operands), *((y, new) for y in step.outputs)]


def _reduce_by_body(scope: Scope, step: Step, *args: Array) -> list[Array]:
    """`lax.reduce`, whose operands are some arrays and then their starting values."""
    (body,), axes, count = step.bodies, step.params["dimensions"], len(step.outputs)
    operands, place = args[:count], placer(_others(step.inputs[0], axes), axes)
    shape, cost = tuple(args[0].shape[d] for d in axes), cost_of(body) + sum(x.cost for x in args)

    def split(nodes: Sequence[Node]) -> list[Element]:
        rest = iter(nodes)
        return [from_parts(next(rest) for _ in parts(x.at(()))) for x in args[count:]]

    def totals(kept: Index) -> list[Element]:
        def fold(folded: Index, nodes: list[Node]) -> list[Node]:
            terms = [x.at(place(kept, folded)) for x in operands]
            return [p for x in on_elements(scope, body, [*split(nodes), *terms]) for p in parts(x)]

        start = [p for x in args[count:] for p in parts(x.at(()))]
        return split(scope.for_each(shape, start, fold, cost))

    return scope.arrays(step.outputs, totals, math.prod(shape) * cost)


def _dot_axes(step: Step) -> list[tuple[Sequence[int], Sequence[int], Sequence[int]]]:
    """The batch, free and contracted axes of each operand."""
    given = zip(step.inputs, *step.params["dimension_numbers"], strict=True)
    return [(batch, _others(x, (*summed, *batch)), summed) for x, summed, batch in given]


def product_sides(step: Step) -> tuple[int, int, int]:
    return sides_of([x.shape for x in step.inputs], step.params["dimension_numbers"])


def _dot_links(step: Step) -> Iterator[list[Axis]]:
    (x, y), (left, right), result = step.inputs, _dot_axes(step), step.output
    batch = [[(x, i), (y, j)] for i, j in zip(left[0], right[0], strict=True)]
    kept = [*batch, *([(x, d)] for d in left[1]), *([(y, d)] for d in right[1])]
    yield from ([*link, (result, d)] for d, link in enumerate(kept))
    yield from ([(x, i), (y, j)] for i, j in zip(left[2], right[2], strict=True))


def _dot(scope: Scope, step: Step, x: Array, y: Array) -> Array:
    b, result, (left, right) = scope.b, step.output, _dot_axes(step)
    shape = tuple(x.shape[d] for d in left[2])
    items = max(x.items, y.items, result.items)
    terms = math.prod(shape + result.shape) * items
    x, y = (z if z.volume == terms else scope.reusable(z) for z in (x, y))
    first, second = placer(*left), placer(*right)
    batch, split = len(left[0]), len(left[0]) + len(left[1])
    tile = _tile(scope, step, math.prod(shape), [range(batch, split), range(split, result.ndim)])
    # The items that share a matrix are the other side of its product.
    sides = product_sides(step)[0] * items // y.items, product_sides(step)[1] * items // x.items
    if scope.alone:
        x, y = _packed(scope, x, sides[1]), _packed(scope, y, sides[0])
    if tile:
        # An operand of the kernel is read lane by lane, so only once.
        x, y = (scope.settled(z) if z.cost or not z.reads else z for z in (x, y))

    def factors(index: Index, summed: Index) -> tuple[Element, Element]:
        return x.at(first(index[:split], summed)), y.at(
            second(index[:batch], index[split:], summed)
        )

    def finish(total: Element) -> Element:
        is_row = step.inputs[0].row in left[2]
        return partwise(functools.partial(rows.reduce, b, Op.ADD), total) if is_row else total

    return sum_of_products(scope, result, x, y, shape, factors, finish, tile, sides)


def _packed(scope: Scope, x: Array, reads: int) -> Array:
    """An operand whose entries are each read so often, with no arithmetic left in a read."""
    is_narrow = is_half(x.dtype) and not x.reads
    is_worth = reads >= _MANY_READS and (x.cost or is_narrow or x.ways > 1)
    return scope.settled(x) if is_worth and not scope.is_vast(x.volume, x.footprint) else x


def _tile(scope: Scope, step: Step, terms: int, free: Sequence[range]) -> Shape:
    """The part of a product's result to hold in registers, if it is best computed all at once.

    `free` has the result's axes that come from each operand alone.
    """
    shape = step.output.shape
    longest = [max(axes, key=shape.__getitem__, default=None) for axes in free]
    is_matrix = all(d is not None and shape[d] >= min(_TILE) for d in longest)
    is_middling = not scope.unrolls(shape) and step.output.size <= _MOST_TILED
    if (
        not (is_matrix and is_middling)
        or terms < _FEWEST_TERMS
        or scope.pulls
        or scope.alone
        or scope.row_length
    ):
        return ()
    return tuple(dict(zip(longest, _TILE, strict=True)).get(d, 1) for d in range(len(shape)))


def refuse_algorithm(step: Step) -> str | None:
    """Every product here has its type's full precision, which is all that `Precision` can ask."""
    precision: Any = step.params["precision"]
    given = precision if type(precision) is tuple else [precision]
    if all(x is None or isinstance(x, lax.Precision) for x in given):
        return None
    return f"it uses {step.name} with the algorithm {precision}"


def lines_links(step: Step, axis: int) -> Iterator[list[Axis]]:
    """Links a step that works along one axis of all its operands and results."""
    variables = (*step.inputs, *step.outputs)
    return ([(x, d) for x in variables] for d in _others(step.output, [axis]))


def register_total(name: str, op: Op | None, expand: Callable[..., Array], **fields: Any) -> None:
    if op in (Op.MAX, Op.MIN):
        fields["sources"] = passes_on
    numbers = Numbers.ANY if op in (Op.ADD, Op.MUL) else Numbers.REAL
    register(name, Rule(functools.partial(expand, op), **fields), numbers)


TOTALS = {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAX, "min": Op.MIN}
_OVER_AXES: dict[str, Any] = {"links": _reduce_links, "along_row": AlongRow.REDUCES}

for _name, _op in {**TOTALS, "and": Op.AND, "or": Op.OR, "xor": Op.XOR}.items():
    register_total(f"reduce_{_name}", _op, _reduce, params=("axes",), **_OVER_AXES)
for _op in (Op.MAX, Op.MIN):
    register_total(f"arg{_op!r}", _op, _arg_reduce, params=("axes", "index_dtype"), **_OVER_AXES)
register(
    "reduce",
    Rule(
        _reduce_by_body,
        ("computation", "jaxpr", "dimensions"),
        bodies=lambda eqn: [compat.closed(eqn.params["jaxpr"])],
        links=_reduce_links,
        is_bit_exact=True,
    ),
)
register(
    "dot_general",
    Rule(
        _dot,
        ("dimension_numbers", "precision", "preferred_element_type"),
        refuse_algorithm,
        links=_dot_links,
        along_row=AlongRow.REDUCES,
    ),
)
