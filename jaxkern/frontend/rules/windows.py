"""Convolutions, moving sums and pooling: a fold over a window of a padded array."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.elements import Element, Pair, parts
from jaxkern.frontend.folding import Fold, combine, sum_of_products
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.moves import padded
from jaxkern.frontend.rules.reductions import identity_of, placer, refuse_algorithm
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step, Var
from jaxkern.frontend.updates import Write
from jaxkern.ir import indices
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import I32, Op

_WINDOW = ("window_dimensions", "window_strides", "padding")
_DILATED = (*_WINDOW, "base_dilation", "window_dilation")
# By the comparison that keeps the earlier entry.
_SELECTED = {"ge": Op.MAX, "le": Op.MIN}


def _surrounded(
    scope: Scope,
    x: Array,
    axes: Sequence[int],
    pads: Sequence[Index],
    dilations: Sequence[int],
    op: Op = Op.ADD,
) -> Array:
    """With what changes no total of `op` around its entries, and between them."""
    config = {d: (*pad, n - 1) for d, pad, n in zip(axes, pads, dilations, strict=True)}
    each = [config.get(d, (0, 0, 0)) for d in range(len(x.shape))]
    return padded(scope, scope.reusable(x), identity_of(scope, op, x.dtype), each)


def _in_window(
    scope: Scope, starts: Index, strides: Sequence[int], offsets: Index, dilations: Sequence[int]
) -> Index:
    def place(start: Position, stride: int, offset: Position, dilation: int) -> Position:
        terms = indices.times(scope.b, start, stride), indices.times(scope.b, offset, dilation)
        return indices.plus(scope.b, *terms)

    return tuple(map(place, starts, map(int, strides), offsets, map(int, dilations)))


def _convolve(scope: Scope, step: Step, x: Array, weights: Array) -> Array:
    """Each spec has the axis of the batch, of the features, and then those of space."""
    b, params, result = scope.b, step.params, step.output
    left, right, out = params["dimension_numbers"]
    x = _surrounded(scope, x, left[2:], params["padding"], params["lhs_dilation"])
    weights, shape = scope.reusable(weights), tuple(weights.shape[d] for d in right[1:])
    in_x, in_weights = placer(left), placer(right)

    def grouped(i: Position, size: int, feature: Position, groups: int) -> Position:
        """Each group of the result's features has its own `size` entries of an axis."""
        if groups == 1:
            return i
        group, _ = indices.divide(b, feature, result.shape[out[1]] // groups)
        return indices.plus(b, indices.times(b, group, size), i)

    def factors(index: Index, folded: Index) -> tuple[Element, Element]:
        batch, feature, *starts = (index[d] for d in out)
        source = (
            grouped(batch, result.shape[out[0]], feature, params["batch_group_count"]),
            grouped(folded[0], shape[0], feature, params["feature_group_count"]),
        )
        window = _in_window(
            scope, tuple(starts), params["window_strides"], folded[1:], params["rhs_dilation"]
        )
        return x.at(in_x(source, window)), weights.at(in_weights((feature,), folded))

    return sum_of_products(scope, result, x, weights, shape, factors)


def _convolution_links(step: Step) -> Iterator[list[Axis]]:
    left, _, out = step.params["dimension_numbers"]
    if step.params["batch_group_count"] == 1:
        yield [(step.inputs[0], left[0]), (step.output, out[0])]


class _Windows:
    """Those of a step that goes over every axis."""

    def __init__(self, scope: Scope, step: Step) -> None:
        self._scope, self._params = scope, step.params
        self.shape = tuple(map(int, step.params["window_dimensions"]))
        self._ones = (1,) * len(self.shape)

    def over(self, x: Array, op: Op) -> Array:
        dilations = self._params.get("base_dilation", self._ones)
        return _surrounded(
            self._scope, x, range(len(x.shape)), self._params["padding"], dilations, op
        )

    def place(self, index: Index, offsets: Index) -> Index:
        strides, gaps = (
            self._params["window_strides"],
            self._params.get("window_dilation", self._ones),
        )
        return _in_window(self._scope, index, strides, offsets, gaps)


def _moving(op: Op, scope: Scope, step: Step, x: Array) -> Array:
    windows = _Windows(scope, step)
    x = windows.over(x, op)

    def join(total: Element | None, index: Index, offsets: Index) -> Element:
        term = x.at(windows.place(index, offsets))
        return combine(scope.b, op, total, term) if total else term

    fold = Fold(windows.shape, identity_of(scope, op, x.dtype), join, x.cost + 1, op)
    return fold.array(scope, step.output, [x])


def _at_extremes(
    scope: Scope, step: Step, x: Array, like: Var, other: Callable[[Index, Index], Node]
) -> Array:
    """For each window, `other` of its index and the offsets of its first extreme.

    It is 0 if no entry passes the infinity that the search starts from.
    """
    b, windows, op = scope.b, _Windows(scope, step), _SELECTED[step.params["select_prim"].name]
    x = windows.over(x, op)
    start = Pair(*parts(identity_of(scope, op, x.dtype)), *parts(scope.filled(like, 0).element))

    def better(best: Element | None, index: Index, offsets: Index) -> Element:
        (value,), (old, _) = parts(x.at(windows.place(index, offsets))), parts(best or start)
        stays = elements.binary(b, Op.LE, *((value, old) if op is Op.MAX else (old, value)))
        return elements.choose(b, stays, best or start, Pair(value, other(index, offsets)))

    fold = Fold(windows.shape, start, better, x.cost + 5)
    return fold.array(scope, like, [x], lambda best: parts(best)[1])


def _gather_extremes(scope: Scope, step: Step, tangents: Array, x: Array) -> Array:
    windows = _Windows(scope, step)
    tangents = windows.over(tangents, Op.ADD)
    return _at_extremes(
        scope, step, x, step.output, lambda *at: parts(tangents.at(windows.place(*at)))[0]
    )


def _scatter_extremes(scope: Scope, step: Step, source: Array, x: Array) -> Array:
    b, windows = scope.b, _Windows(scope, step)

    def flat(_: Index, offsets: Index) -> Node:
        return indices.node(b, indices.ravel(b, offsets, windows.shape))

    def write(index: Index) -> Write:
        number = b.clamp(parts(chosen.at(index))[0], math.prod(windows.shape) - 1)
        return (
            windows.place(index, indices.unravel(b, number, windows.shape)),
            b.true,
            source.at(index),
        )

    chosen = scope.settled(_at_extremes(scope, step, x, Var(source.shape, I32), flat))
    zeros = scope.filled(windows.over(scope.filled(x, 0), Op.ADD), 0)
    sums = scope.plus_terms(zeros, [scope.writes(source.shape, write, source.cost + 4)])
    return padded(
        scope, sums, zeros.element, [(-low, -high, 0) for low, high in step.params["padding"]]
    )


register(
    "conv_general_dilated",
    Rule(
        _convolve,
        (
            *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
            *("feature_group_count", "batch_group_count", "precision", "preferred_element_type"),
        ),
        refuse_algorithm,
        links=_convolution_links,
    ),
)
register("reduce_window_sum", Rule(functools.partial(_moving, Op.ADD), _DILATED))
for _name, _rule in {
    "reduce_window_max": Rule(functools.partial(_moving, Op.MAX), _DILATED),
    "reduce_window_min": Rule(functools.partial(_moving, Op.MIN), _DILATED),
    "select_and_gather_add": Rule(_gather_extremes, ("select_prim", *_DILATED), is_bit_exact=True),
    "select_and_scatter_add": Rule(_scatter_extremes, ("select_prim", *_WINDOW), is_bit_exact=True),
}.items():
    register(_name, _rule, Numbers.REAL)
