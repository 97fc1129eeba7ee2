"""Finds where along an axis a nest's body changes: at a stencil's edges, or between two pieces."""

import collections
import itertools
import operator
from collections.abc import Callable, Iterator

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Node, flattened
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import Form, Op

Test = Callable[[int, int], bool]

# A position is followed through choices, until it might be any of this many sums.
_MOST_CHOICES, _DEEPEST = 8, 6


def choices(x: Node, depth: int = _DEEPEST) -> list[Offset]:
    """The sums that an integer is equal to, each for some positions."""
    form = offset_of([x], [1])
    found = [Offset((), form.constant)]
    for term, factor in form.terms:
        ways = [y for arg in _alternatives(term) if depth for y in choices(arg, depth - 1)]
        pairs = itertools.product(found, ways or [Offset.of(term)])
        found = [(a + b * factor).collected() for a, b in itertools.islice(pairs, _MOST_CHOICES)]
    return found


def _alternatives(x: Node) -> tuple[Node, ...]:
    if x.op is Op.FIT or (x.op is Op.CAST and x.args[0].dtype.kind == "i"):
        return x.args[:1]
    if x.op is Op.DIV and x.args[1].op is Op.CONST and x.args[1].attr >= _MOST_CHOICES:
        # As in `(i + 1) % n`, where it is 0 but for the last position.
        return ()
    return x.args[-2:] if x.op in (Op.SELECT, Op.MAX, Op.MIN) else ()


def _tests(x: Node, nest: Nest) -> Iterator[tuple[Test, Offset]]:
    """The comparisons with 0 that decide how a node simplifies."""
    if not x.args or x.args[0].dtype.kind != "i" or len(x.args) != 2 or x.args[0].shape:
        return
    tests: dict[Op, Test] = {Op.MAX: operator.lt, Op.MIN: operator.le, Op.FIT: operator.le}
    if test := x.op.spec.fold if x.op.spec.form is Form.COMPARE else tests.get(x.op):
        for a, b in itertools.product(*map(choices, x.args)):
            yield test, (a + b * -1).collected()
    if x.op is Op.FIT:
        yield from ((operator.lt, a) for a in choices(x.args[0]))
    if x.op in (Op.DIV, Op.SHR) and x.args[1].op is Op.CONST:
        n = int(x.args[1].attr) if x.op is Op.DIV else 1 << int(x.args[1].attr)
        if 2 * n >= max(nest.shape):
            yield from ((operator.lt, a + -k * n) for a in choices(x.args[0]) for k in (1, 2))


def edges(nest: Nest) -> dict[int, set[int]]:
    """For each axis, the positions at which some test gives another answer than just before."""
    sizes, found = dict(zip(nest.axes, nest.shape, strict=True)), collections.defaultdict(set)
    for test, form in (each for x in flattened(nest.nodes) for each in _tests(x, nest)):
        if not form.terms or any(x not in sizes for x, _ in form.terms):
            continue
        # The other axes may only be lower digits of this one, as after a reshape.
        axis, factor = max(form.terms, key=lambda term: abs(term[1]))
        rest = Offset(tuple(term for term in form.terms if term[0] is not axis), form.constant)
        ends = rest.span(lambda x: (0, sizes[x] - 1))
        near = {-end // factor + k for end in ends for k in (0, 1)}
        for i in near if ends[1] - ends[0] < abs(factor) else ():
            before, here = ([bool(test(factor * j + end, 0)) for end in ends] for j in (i - 1, i))
            if 0 < i < sizes[axis] and before != here:
                found[nest.axes.index(axis)].add(i)
    return found
