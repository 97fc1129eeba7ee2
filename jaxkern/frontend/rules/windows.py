"""Convolutions and moving sums: a fold over a window of a padded array."""

from collections.abc import Iterator, Sequence

from jaxkern.frontend import indices
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.axes import Axis
from jaxkern.frontend.elements import Element
from jaxkern.frontend.folding import combine, sum_of, sum_of_products
from jaxkern.frontend.indices import Index, Position
from jaxkern.frontend.registry import Rule, register
from jaxkern.frontend.rules.moves import padded
from jaxkern.frontend.rules.reductions import placer, refuse_algorithm
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir.ops import Op


def _with_zeros(
    scope: Scope, x: Array, axes: Sequence[int], pads: Sequence[Index], dilations: Sequence[int]
) -> Array:
    config = {d: (*pad, n - 1) for d, pad, n in zip(axes, pads, dilations, strict=True)}
    each = [config.get(d, (0, 0, 0)) for d in range(len(x.shape))]
    return padded(scope, scope.reusable(x), scope.filled(x, 0).element, each)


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
    x = _with_zeros(scope, x, left[2:], params["padding"], params["lhs_dilation"])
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


def _moving_sum(scope: Scope, step: Step, x: Array) -> Array:
    params = step.params
    x = _with_zeros(scope, x, range(len(x.shape)), params["padding"], params["base_dilation"])

    def add(total: Element | None, index: Index, offsets: Index) -> Element:
        strides, dilations = params["window_strides"], params["window_dilation"]
        term = x.at(_in_window(scope, index, strides, offsets, dilations))
        return combine(scope.b, Op.ADD, total, term) if total else term

    fold = sum_of(scope, tuple(params["window_dimensions"]), x.dtype, add, x.cost + 1)
    return fold.array(scope, step.output, [x])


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
register(
    "reduce_window_sum",
    Rule(
        _moving_sum,
        ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"),
    ),
)
