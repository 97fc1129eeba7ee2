"""Primitives that move entries to places that are known."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxkern.frontend import axes, elements, rows
from jaxkern.frontend.arrays import Array, Filled, Stored, window_of
from jaxkern.frontend.elements import Element, lane_dtype
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import AlongRow, Rule, register
from jaxkern.frontend.rules.elementwise import passes_on
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.frontend.updates import Update, Write
from jaxkern.ir import indices
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import Op

# So many pieces of this cost are joined by a formula, if the item is alone.
_MOST_PIECES, _CHEAP_PIECE = 32, 2

Links = Iterable[Sequence[Axis]]


def _rule(
    name: str, params: Sequence[str], links: Callable[[Step], Links], **fields: Any
) -> Callable[[Callable[..., Any]], None]:
    fields = {"along_row": AlongRow.PULLS, "sources": passes_on, **fields}
    return lambda expand: register(name, Rule(expand, params, links=links, **fields))


def _alike(step: Step, dims: Iterable[int]) -> Links:
    """Links these axes of all the operands that have them, and of the results."""
    return ([(x, d) for x in (*step.inputs, *step.outputs) if x.ndim] for d in dims)


def _all_but(param: str) -> Callable[[Step], Links]:
    return lambda step: _alike(step, set(range(step.output.ndim)) - {step.params[param]})


def _broadcast_links(step: Step) -> Links:
    (x,), y, dims = step.inputs, step.output, list(step.params["broadcast_dimensions"])
    for d, size in enumerate(y.shape):
        is_kept = d in dims and x.shape[dims.index(d)] == size
        yield [(y, d), (x, dims.index(d))] if is_kept else [(y, d)]


@_rule("broadcast_in_dim", ("shape", "broadcast_dimensions"), _broadcast_links)
def _broadcast(scope: Scope, step: Step, x: Array) -> Array:
    if x.size == 1:
        return Filled(step.output.shape, x.dtype, x.entries()[0])
    dims = list(zip(step.params["broadcast_dimensions"], x.shape, strict=True))
    x = x if x.size == math.prod(step.output.shape) else scope.reusable(x)
    return scope.view(
        step.output, x, lambda index: tuple(index[d] if n > 1 else 0 for d, n in dims)
    )


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The least runs of axes that hold the same entries in both shapes. Size 1 is left out."""
    left, right = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    while left and 0 not in old:
        source, target = [left.pop(0)], [right.pop(0)]
        while (gap := math.prod(old[d] for d in source) - math.prod(new[d] for d in target)) != 0:
            target.append(right.pop(0)) if gap > 0 else source.append(left.pop(0))
        yield source, target


def _read_order(step: Step) -> Sequence[int]:
    order = step.params["dimensions"] if step.name == "reshape" else None
    return range(step.inputs[0].ndim) if order is None else order


def _reshape_links(step: Step) -> Links:
    (x,), order = step.inputs, _read_order(step)
    if not all(isinstance(n, int) for n in (*x.shape, *step.output.shape)):
        return
    for source, target in _groups(tuple(x.shape[d] for d in order), step.output.shape):
        if len(source) == len(target) == 1:
            yield [(x, order[source[0]]), (step.output, target[0])]


def _reshape(scope: Scope, step: Step, x: Array) -> Array:
    b, order, new = scope.b, _read_order(step), step.output.shape
    old = tuple(x.shape[d] for d in order)
    groups = list(_groups(old, new))

    def source(index: Index) -> Index:
        result: list[Position] = [0] * len(old)
        for before, after in groups:
            flat = indices.ravel(b, [index[d] for d in after], tuple(new[d] for d in after))
            places = indices.unravel(b, flat, tuple(old[d] for d in before))
            for d, i in zip(before, places, strict=True):
                result[order[d]] = i
        return tuple(result)

    def target(index: Index) -> Index:
        result: list[Position] = [0] * len(new)
        for before, after in groups:
            flat = indices.ravel(
                b, [index[order[d]] for d in before], tuple(old[d] for d in before)
            )
            places = indices.unravel(b, flat, tuple(new[d] for d in after))
            for d, i in zip(after, places, strict=True):
                result[d] = i
        return tuple(result)

    return _rearranged(scope, step, x, source, target)


def _rearranged(
    scope: Scope,
    step: Step,
    x: Array,
    source: Callable[[Index], Index],
    target: Callable[[Index], Index],
) -> Array:
    """A view that moves each entry once. A table's gradient stays as few terms as it was."""
    view = scope.view(step.output, x, source)
    if not isinstance(x, Update) or scope.is_unrolled(x):
        return view
    moved = [y.changed(scope.b, lambda place, *rest: (target(place), *rest)) for y in x.terms]
    return Update(scope, view, moved, view)


_rule("reshape", ("new_sizes", "dimensions"), _reshape_links)(_reshape)
_rule("squeeze", ("dimensions",), _reshape_links)(_reshape)


def _transpose_links(step: Step) -> Links:
    order = enumerate(step.params["permutation"])
    return ([(step.output, new), (step.inputs[0], old)] for new, old in order)


@_rule("transpose", ("permutation",), _transpose_links)
def _transpose(scope: Scope, step: Step, x: Array) -> Array:
    order = list(step.params["permutation"])
    inverse = [order.index(d) for d in range(len(order))]
    return _rearranged(
        scope,
        step,
        x,
        lambda index: tuple(index[d] for d in inverse),
        lambda index: tuple(index[d] for d in order),
    )


def _rev_links(step: Step) -> Links:
    return _alike(step, set(range(step.output.ndim)) - set(step.params["dimensions"]))


@_rule("rev", ("dimensions",), _rev_links)
def _rev(scope: Scope, step: Step, x: Array) -> Array:
    def source(index: Index) -> Index:
        for d in step.params["dimensions"]:
            index = indices.replaced(index, d, indices.minus(scope.b, x.shape[d] - 1, index[d]))
        return index

    return scope.view(step.output, x, source)


def _whole_axes(step: Step) -> Links:
    """For a slice or a tile, an axis that keeps its size is untouched."""
    sizes = enumerate(zip(step.inputs[0].shape, step.output.shape, strict=True))
    return _alike(step, (d for d, (old, new) in sizes if old == new))


def _sliced(
    scope: Scope, result: Var, x: Array, starts: Sequence[int], steps: Sequence[int]
) -> Array:
    def place(i: Position, start: int, stride: int) -> Position:
        return indices.plus(scope.b, indices.times(scope.b, i, int(stride)), int(start))

    return scope.view(result, x, lambda index: tuple(map(place, index, starts, steps)))


@_rule("slice", ("start_indices", "limit_indices", "strides"), _whole_axes)
def _slice(scope: Scope, step: Step, x: Array) -> Array:
    strides = step.params["strides"] or [1] * len(x.shape)
    return _sliced(scope, step.output, x, step.params["start_indices"], strides)


@_rule("split", ("sizes", "axis"), _all_but("axis"))
def _split(scope: Scope, step: Step, x: Array) -> list[Array]:
    axis, rank = step.params["axis"], len(x.shape)
    return [
        _sliced(scope, y, x, [start * (d == axis) for d in range(rank)], [1] * rank)
        for y, start in zip(step.outputs, _starts(step.outputs, axis), strict=True)
    ]


def _starts(pieces: Sequence[Var | Array], axis: int) -> list[int]:
    return list(itertools.accumulate((x.shape[axis] for x in pieces[:-1]), initial=0))


@_rule("tile", ("reps",), _whole_axes)
def _tile(scope: Scope, step: Step, x: Array) -> Array:
    def place(i: Position, old: int, new: int) -> Position:
        return i if old == new else indices.divide(scope.b, i, old)[1]

    x = scope.reusable(x)
    return scope.view(step.output, x, lambda i: tuple(map(place, i, x.shape, step.output.shape)))


def _stack_links(step: Step) -> Links:
    (whole,), pieces = (step.outputs, step.inputs)[:: 1 if step.name == "stack" else -1]
    return (link for x in pieces for link in axes.axes_besides(step.params["axis"], whole, x))


@_rule("unstack", ("axis",), _stack_links)
def _unstack(scope: Scope, step: Step, x: Array) -> list[Array]:
    def piece(i: int, result: Var) -> Array:
        return scope.view(result, x, lambda index: indices.inserted(index, step.params["axis"], i))

    return list(itertools.starmap(piece, enumerate(step.outputs)))


def stacked(scope: Scope, result: Var, pieces: Sequence[Array], axis: int) -> Array:
    def widened(x: Array) -> Array:
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return scope.view(Var(shape, x.dtype), x, lambda index: indices.without(index, axis))

    return _joined(scope, result, list(map(widened, pieces)), axis)


@_rule("stack", ("axis",), _stack_links)
def _stack(scope: Scope, step: Step, *pieces: Array) -> Array:
    return stacked(scope, step.output, pieces, step.params["axis"])


@_rule("concatenate", ("dimension",), _all_but("dimension"))
def _concatenate(scope: Scope, step: Step, *pieces: Array) -> Array:
    return _joined(scope, step.output, pieces, step.params["dimension"])


def _joined(scope: Scope, result: Var, pieces: Sequence[Array], axis: int) -> Array:
    b, pieces = scope.b, [x for x in pieces if x.size]
    placed = list(zip(_starts(pieces, axis), pieces, strict=True))

    def shifted(index: Index, by: int) -> Index:
        return indices.replaced(index, axis, indices.plus(b, index[axis], by))

    def entry(index: Index) -> Element:
        """At a traced place, each piece is read, and the last that has begun is chosen."""
        place, element = index[axis], None
        for start, x in placed:
            last = x.shape[axis] - 1
            if isinstance(place, Node):
                inner = indices.fitted(b, indices.plus(b, place, -start), last)
                new = x.at(indices.replaced(index, axis, inner))
                has_begun = b(Op.LE, indices.node(b, start), place)
                element = elements.choose(b, has_begun, new, element) if element else new
            elif start <= place <= start + last:
                return x.at(shifted(index, -start))
        assert element
        return element

    # A formula fuses into its reader, and needs no scratch, but computes all the pieces each time.
    is_narrow = result.shape[axis] <= 4 and axis == result.ndim - 1
    if scope.alone and not scope.unrolls(result.shape) and len(pieces) <= _MOST_PIECES:
        is_mostly_one = 4 * max(x.size for x in pieces) >= 3 * result.size
        if rolled := _of_one_array(scope, result, placed, axis):
            rolled.ways += 1
            return rolled
        if is_narrow or is_mostly_one or all(x.cost <= _CHEAP_PIECE for x in pieces):
            return scope.formula(result, entry).one_of(pieces)
    if scope.unrolls(result.shape) or scope.pulls or is_narrow or len(pieces) == 1:
        return scope.array(result, entry, cost=0)

    def write(start: int, x: Array, index: Index) -> Write:
        return shifted(index, start), b.true, x.at(index)

    buffers = scope.buffers(Op.EMPTY, result)
    for start, x in placed:
        writes = scope.writes(x.shape, functools.partial(write, start, x), x.cost)
        buffers = scope.write(Op.STORE, buffers, writes, b.true)
    return Stored(b, result.dtype, buffers)


def _of_one_array(
    scope: Scope, result: Var, placed: Sequence[tuple[int, Array]], axis: int
) -> Array | None:
    """Pieces of one array, as of a `roll`, are that array at another position."""
    b = scope.b
    windows = [window_of(b, x) for _, x in placed]
    if len({(whole, indices.without(start, axis)) for whole, start in windows}) > 1:
        return None

    def entry(index: Index) -> Element:
        place, source = indices.node(b, index[axis]), None
        for (begin, _), (_, start) in zip(placed, windows, strict=True):
            moved = b(Op.ADD, place, start[axis] - begin)
            source = b.select(b(Op.LE, indices.node(b, begin), place), moved, source or moved)
        assert source
        shifted = tuple(map(functools.partial(indices.plus, b), index, start))
        return whole.at(indices.replaced(shifted, axis, indices.known(source)))

    whole = windows[0][0]
    return scope.formula(result, entry)


def _pad_links(step: Step) -> Links:
    return _alike(
        step, (d for d, pads in enumerate(step.params["padding_config"]) if not any(pads))
    )


def padded(scope: Scope, x: Array, fill: Element, pads: Sequence[Sequence[Any]]) -> Array:
    """A formula. For each axis, `pads` has how many entries go before, after and in between."""
    b, config = scope.b, [tuple(map(int, each)) for each in pads]
    sizes = zip(x.shape, config, strict=True)
    shape = tuple(low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in sizes)
    if not x.size:
        return Filled(shape, x.dtype, fill)

    def entry(index: Index) -> Element:
        inside, source = b.true, []
        for i, size, (low, high, gap) in zip(index, x.shape, config, strict=True):
            if low or high or gap:
                offset, last = indices.plus(b, i, -low), (size - 1) * (gap + 1)
                i, rest = indices.divide(b, indices.fitted(b, offset, last), gap + 1)
                is_entry = b(
                    Op.AND, indices.within(b, offset, last), indices.equal(b, (rest,), (0,))
                )
                inside = b(Op.AND, inside, is_entry)
            source.append(i)
        if inside is b.false:
            return fill
        return elements.choose(b, inside, x.at(tuple(source)), fill)

    if not any(map(any, config)):
        return x
    return scope.formula(Var(shape, x.dtype), entry, cost=0 if scope.alone else 4)


@_rule("pad", ("padding_config",), _pad_links)
def _pad(scope: Scope, step: Step, x: Array, padding: Array) -> Array:
    b, result, fill = scope.b, step.output, Filled((), x.dtype, padding.at(()))
    config = [tuple(map(int, pads)) for pads in step.params["padding_config"]]

    def write(index: Index) -> Write:
        places = zip(index, config, strict=True)
        target = (indices.plus(b, indices.times(b, i, gap + 1), low) for i, (low, _, gap) in places)
        return tuple(target), b.true, x.at(index)

    dense = padded(scope, x, fill.element, config)
    if scope.unrolls(result.shape):
        return scope.settled(dense)
    only_grows = all(low >= 0 and high >= 0 for low, high, _ in config)
    if fill.is_zero and only_grows and 0 < 2 * x.size <= dense.size:
        return Update(scope, result, [scope.writes(x.shape, write, x.cost)], dense)
    return dense


def _free_axes(step: Step) -> Links:
    return _alike(step, range(step.output.ndim))


@_rule("iota", ("dtype", "shape", "dimension"), _free_axes, sources=lambda step: ())
def _iota(scope: Scope, step: Step) -> Array:
    b, result, axis = scope.b, step.output, step.params["dimension"]
    if axis == result.row:
        place = rows.position(scope, lane_dtype(result.dtype))
        return Filled(result.shape, result.dtype, elements.convert(b, place, result.dtype))

    def entry(index: Index) -> Element:
        return elements.convert(b, indices.node(b, index[axis]), result.dtype)

    return scope.formula(result, entry)


for _name in ("empty", "empty2"):
    _rule(_name, ("shape", "dtype", "memory_space"), _free_axes)(
        lambda scope, step: scope.filled(step.output, 0)
    )
