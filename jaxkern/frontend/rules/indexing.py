"""Reading and writing at traced positions. One out of range does what JAX's mode says."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern.frontend import axes, elements, rows
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import Element
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import AlongRow, Rule, register
from jaxkern.frontend.rules.elementwise import on_elements, passes_on
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.frontend.updates import Update, Write, Writes, terms_of
from jaxkern.ir import indices
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import Op

Mode = lax.GatherScatterMode
Combine = Callable[[Element, Element], Element]

# Writes into an unrolled array are selects, up to this many for each entry that may be unrolled.
_SELECTS_PER_ENTRY = 2
# An update that only moves entries is a formula, unless the array is this many times as large.
_THIN = 32


def _start(scope: Scope, starts: Sequence[Array], sizes: Iterable[int], x: Array) -> Index:
    """Where a slice begins, once it is moved to fit."""
    given = zip(starts, sizes, x.shape, strict=True)
    return tuple(indices.clamped(scope.b, i.item(), whole - part) for i, part, whole in given)


def _shifted(scope: Scope, index: Index, start: Index) -> Index:
    return tuple(indices.plus(scope.b, *pair) for pair in zip(start, index, strict=True))


def _dynamic_slice(scope: Scope, step: Step, x: Array, *starts: Array) -> Array:
    start = _start(scope, starts, step.output.shape, x)
    # As in a roll by a traced shift. Where its pieces meet is unknown, so lanes would gather.
    if scope.alone and x.ways > 1 and x.size <= 2 * step.output.size:
        x = scope.settled(x)
    return scope.array(step.output, lambda index: x.at(_shifted(scope, index, start)))


def _full_axes(whole: Var, part: Var) -> Iterator[list[Axis]]:
    return ([(whole, d), (part, d)] for d, n in enumerate(part.shape) if n == whole.shape[d])


def _dynamic_update(scope: Scope, step: Step, x: Array, update: Array, *starts: Array) -> Array:
    if update.shape == x.shape:
        return update
    b, start = scope.b, _start(scope, starts, update.shape, x)
    if result := _overlaid(scope, x, update, start, update.shape, lambda _, i: update.at(i)):
        return result
    writes = scope.writes(
        update.shape, lambda i: (_shifted(scope, i, start), b.true, update.at(i)), update.cost
    )
    result = _updated(scope, x, writes)
    if terms_of(x) == () and isinstance(result, Stored):
        return Update(scope, x, [writes], result)
    return result


def _overlaid(
    scope: Scope,
    x: Array,
    update: Array,
    start: Index,
    sizes: Sequence[int],
    new: Callable[[Element, Index], Element],
) -> Array | None:
    """An update of a large, known window as a formula, such as `u.at[1:-1].set(stencil(u))`.

    `new` takes the old entry and its index in the window.
    """
    b, is_free = scope.b, not (x.cost or update.cost)
    is_large = update.size * (_THIN if is_free else 2) >= x.size
    if not (scope.alone and is_large) or scope.unrolls(x.shape) or Node in map(type, start):
        return None

    def entry(index: Index) -> Element:
        places = [indices.plus(b, i, -first) for i, first in zip(index, start, strict=True)]  # type: ignore[operator]
        lasts, inside, old = [n - 1 for n in sizes], b.true, x.at(index)
        for i, last in zip(places, lasts, strict=True):
            inside = b(Op.AND, inside, indices.within(b, i, last))
        if inside is b.false:
            return old
        window = tuple(map(functools.partial(indices.fitted, b), places, lasts))
        return elements.choose(b, inside, new(old, window), old)

    return scope.formula(x, entry).one_of([x, update])


def _update_links(step: Step) -> Iterator[list[Axis]]:
    yield from axes.same_axes(step.inputs[0], step.output)
    yield from _full_axes(*step.inputs[:2])


def _updated_axes(step: Step) -> list[Axis]:
    x, update = step.inputs[:2]
    return [(x, d) for d, n in enumerate(update.shape) if n != x.shape[d]]


def _updated(
    scope: Scope, x: Array, writes: Writes, combine: Combine | None = None, adds: bool = False
) -> Array:
    """`x` after the writes, in their order. `combine` gives an entry from the old and the new."""
    b, count = scope.b, math.prod(writes.shape)

    def merged(mask: Node, old: Element, new: Element) -> Element:
        return elements.choose(b, mask, combine(old, new) if combine else new, old)

    def entry(index: Index) -> Element:
        element = x.at(index)
        for position, wanted, new in each:
            if (mask := b(Op.AND, wanted, indices.equal(b, position, index))) is not b.false:
                element = merged(mask, element, new)
        return element

    if scope.pulls and count > rows.MAX_PICKS:
        raise rows.moves_row()
    is_formula = scope.pulls
    if is_formula or (scope.is_unrolled(x) and scope.unrolls(writes.shape)):
        each = [writes.at(b, index) for index in np.ndindex(writes.shape)]
        selects = sum(
            math.prod(n for i, n in zip(position, x.shape, strict=True) if isinstance(i, Node))
            for position, _, _ in each
        )
        if is_formula or selects <= _SELECTS_PER_ENTRY * scope.small:
            return scope.array(x, entry)
    if adds:
        terms = terms_of(x)
        return (
            scope.plus_terms(x, [writes]) if terms is None else Update(scope, x, [*terms, writes])
        )

    inside, mask = scope.masked(writes.shape, scope.active)

    def write(index: Index, buffers: list[Node]) -> list[Node]:
        position, wanted, new = writes.at(b, index)
        if combine:
            new = combine(Stored(b, x.dtype, buffers).at(position), new)
        return scope.put(Op.STORE, buffers, position, b(Op.AND, mask, wanted), new)

    buffers = inside.for_all(writes.shape, scope.stored(x).buffers, write, writes.cost + 8)
    return Stored(b, x.dtype, buffers)


class _Windows:
    """The slices of an operand that a gather's result, or a scatter's updates, correspond to."""

    def __init__(self, step: Step) -> None:
        numbers = step.params["dimension_numbers"]
        self.operand, self.starts = step.inputs[:2]
        # A gather's and a scatter's numbers have other names, but the same order and meaning.
        self.offsets, collapsed, self.indexed, batching, starts_batching = tuple(numbers)
        self.slices = step.output if step.name == "gather" else step.inputs[2]
        kept = [d for d in range(self.operand.ndim) if d not in (*collapsed, *batching)]
        self.window = dict(zip(kept, self.offsets, strict=True))
        self.batch = [d for d in range(self.slices.ndim) if d not in self.offsets]
        self.batching = dict(zip(batching, starts_batching, strict=True))

    def size(self, d: int) -> int:
        return self.slices.shape[self.window[d]] if d in self.window else 1

    def links(self) -> Iterator[list[Axis]]:
        for d, offset in self.window.items():
            if self.size(d) == self.operand.shape[d]:
                yield [(self.operand, d), (self.slices, offset)]
        yield from ([(self.starts, k), (self.slices, d)] for k, d in enumerate(self.batch))
        yield from ([(self.operand, d), (self.starts, k)] for d, k in self.batching.items())

    def partial_axes(self) -> list[Axis]:
        whole = {axis for link in self.links() for axis in link}
        return [
            (self.operand, d) for d in range(self.operand.ndim) if (self.operand, d) not in whole
        ]

    def locate(self, scope: Scope, starts: Array, index: Index) -> tuple[Index, Node]:
        """The operand's entry, with the slice moved to fit; and whether it fitted as it was."""
        b, batch = scope.b, tuple(index[d] for d in self.batch)
        position: list[Position] = [0] * self.operand.ndim
        fits = b.true
        for k, d in enumerate(self.indexed):
            (start,), last = (
                elements.parts(starts.at((*batch, k))),
                self.operand.shape[d] - self.size(d),
            )
            position[d] = indices.clamped(b, start, last)
            fits = b(Op.AND, fits, indices.within(b, start, last))
        for d, k in self.batching.items():
            position[d] = batch[k]
        for d, offset in self.window.items():
            position[d] = indices.plus(b, position[d], index[offset])
        return tuple(position), fits


def _gather(scope: Scope, step: Step, x: Array, starts: Array) -> Array:
    b, windows, result = scope.b, _Windows(step), step.output
    fills = step.params["mode"] == Mode.FILL_OR_DROP
    fill = scope.filled(result, step.params["fill_value"] if fills else 0)
    if not x.size:
        return fill
    x = scope.reusable(x) if math.prod(result.shape) > x.size else x

    def entry(index: Index) -> Element:
        position, fits = windows.locate(scope, starts, index)
        return elements.choose(b, fits if fills else b.true, x.at(position), fill.element)

    return scope.array(result, entry, cost=12)


def _scatter(scope: Scope, step: Step, x: Array, starts: Array, updates: Array) -> Array:
    b, windows, clips = scope.b, _Windows(step), step.params["mode"] == Mode.CLIP

    def write(index: Index) -> Write:
        position, fits = windows.locate(scope, starts, index)
        return position, b.true if clips else fits, updates.at(index)

    def combine(old: Element, new: Element) -> Element:
        return on_elements(scope, step.bodies[0], [old, new])[0]

    def in_window(old: Element, place: Index) -> Element:
        index = {offset: place[d] for d, offset in windows.window.items()}
        new = updates.at(tuple(index.get(d, 0) for d in range(len(updates.shape))))
        return combine(old, new) if step.bodies else new

    if scope.alone and updates.size and all(updates.shape[d] == 1 for d in windows.batch):
        start, fits = windows.locate(scope, starts, (0,) * len(updates.shape))
        sizes, is_sparse = list(map(windows.size, range(len(x.shape)))), terms_of(x) is not None
        is_whole = (clips or fits is b.true) and not (is_sparse and 2 * updates.size <= x.size)
        if is_whole and (result := _overlaid(scope, x, updates, start, sizes, in_window)):
            return result
    writes = scope.writes(updates.shape, write, updates.cost + starts.cost + 8)
    adds = step.name == "scatter-add" and x.dtype.kind != "b"
    return _updated(scope, x, writes, combine if step.bodies else None, adds)


def _combiner(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """`x.at[i].apply(f)` is a plain scatter, but for this."""
    jaxpr = eqn.params["update_jaxpr"]
    return [] if jaxpr is None else [ClosedJaxpr(jaxpr, eqn.params["update_consts"])]


def _scatter_sources(step: Step) -> Iterator[tuple[Var, Sequence[Var]]]:
    x, _, updates = step.inputs
    if not step.bodies:
        yield step.output, [x, updates]
    elif step.name != "scatter-add":
        (body,) = step.bodies
        yield from zip(body.inputs, ([x, *body.outputs], [updates]), strict=True)
        yield step.output, [x, *body.outputs]


def _refuse_mode(step: Step) -> str | None:
    mode = step.params["mode"]
    known = mode in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)
    return None if known else f"it uses {step.name} in the mode {mode}"


_PULLS: dict[str, Any] = {"along_row": AlongRow.PULLS, "sources": passes_on}
_HINTS = ("indices_are_sorted", "unique_indices")

register(
    "dynamic_slice",
    Rule(
        _dynamic_slice,
        ("slice_sizes",),
        links=lambda step: _full_axes(step.inputs[0], step.output),
        **_PULLS,
    ),
)
register(
    "dynamic_update_slice",
    Rule(_dynamic_update, links=_update_links, indexes=_updated_axes, **_PULLS),
)
register(
    "gather",
    Rule(
        _gather,
        ("dimension_numbers", "slice_sizes", "mode", "fill_value", *_HINTS),
        _refuse_mode,
        links=lambda step: _Windows(step).links(),
        **_PULLS,
    ),
)
for _kind in ("", "-add", "-sub", "-mul", "-min", "-max"):
    register(
        f"scatter{_kind}",
        Rule(
            _scatter,
            ("dimension_numbers", "mode", "update_jaxpr", "update_consts", *_HINTS),
            _refuse_mode,
            bodies=_combiner,
            links=lambda step: [
                *_Windows(step).links(),
                *axes.same_axes(step.inputs[0], step.output),
            ],
            indexes=lambda step: _Windows(step).partial_axes(),
            along_row=AlongRow.PULLS,
            sources=_scatter_sources,
        ),
    )
