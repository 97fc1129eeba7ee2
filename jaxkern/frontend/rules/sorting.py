"""Short sorts, as networks of compares and swaps that are the same in every lane."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.frontend import elements, indices
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import parts
from jaxkern.frontend.indices import Index
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.elementwise import passes_on
from jaxkern.frontend.rules.reductions import lines_links
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import I32, Op

# The network for this many entries has 543 swaps.
MAX_SORTED = 64

Record = list[Node]


def _network(count: int) -> Iterator[tuple[int, int]]:
    """The pairs of Batcher's odd-even merge sort, for any count."""
    run = 1
    while run < count:
        gap = run
        while gap:
            for first in range(gap % run, count - gap, 2 * gap):
                for i in range(first, min(first + gap, count - gap)):
                    if i // (2 * run) == (i + gap) // (2 * run):
                        yield i, i + gap
            gap //= 2
        run *= 2


def _sorted(b: Builder, records: list[Record], keys: int) -> list[Record]:
    """In the order of their first `keys` fields, which are not floats."""
    for i, j in _network(len(records)):
        low, high, swaps = records[i], records[j], b.false
        for x, y in reversed(list(zip(low, high, strict=True))[:keys]):
            ties = b(Op.AND, elements.binary(b, Op.EQ, x, y), swaps)
            swaps = b(Op.OR, elements.binary(b, Op.LT, y, x), ties)
        records[i] = list(map(functools.partial(b.select, swaps), high, low))
        records[j] = list(map(functools.partial(b.select, swaps), low, high))
    return records


def _in_total_order(b: Builder, x: Node) -> Node:
    """An integer that sorts as -NaN < -inf < -0 < +0 < inf < NaN."""
    if x.dtype.kind != "f":
        return x
    word = b.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
    sign = b(Op.SHR, word, 8 * x.dtype.itemsize - 1)
    return b(Op.XOR, word, b(Op.AND, sign, np.iinfo(word.dtype).max))


def _sort_key(b: Builder, x: Node) -> Node:
    """For `sort`, zeros are equal, and every NaN comes last."""
    if x.dtype.kind == "f":
        x = b.select(b(Op.EQ, x, 0), b.const(0, x.dtype), x)
        x = b.select(b(Op.NE, x, x), b.const(np.nan, x.dtype), x)
    return _in_total_order(b, x)


def _by_lines(
    scope: Scope,
    step: Step,
    args: Sequence[Array],
    axis: int,
    arrange: Callable[[list[Record]], list[Record]],
) -> list[Array]:
    """`arrange` takes the operands' entries along the axis, and gives those of the results."""
    b, shape = scope.b, args[0].shape

    @functools.cache
    def line(others: Index) -> list[Record]:
        places = (indices.inserted(others, axis, i) for i in range(shape[axis]))
        return arrange([[parts(x.at(index))[0] for x in args] for index in places])

    def write(others: Index, buffers: list[Node]) -> list[Node]:
        for i, record in enumerate(line(others)):
            index = indices.nodes(b, indices.inserted(others, axis, i))
            pairs = zip(buffers, record, strict=True)
            buffers = [b.write(Op.STORE, buffer, b.true, x, index) for buffer, x in pairs]
        return buffers

    if scope.unrolls(shape):
        places = [(indices.without(i, axis), i[axis]) for i in np.ndindex(step.output.shape)]
        return [
            scope.unrolled(y, [line(others)[i][k] for others, i in places])
            for k, y in enumerate(step.outputs)
        ]
    empty = [buffer for y in step.outputs for buffer in scope.buffers(Op.EMPTY, y)]
    others = (*shape[:axis], *shape[axis + 1 :])
    buffers = scope.for_each(others, empty, write, 8 * shape[axis] ** 2)
    return [Stored(b, y.dtype, [x]) for y, x in zip(step.outputs, buffers, strict=True)]


def _sort(scope: Scope, step: Step, *args: Array) -> list[Array]:
    b, keys = scope.b, step.params["num_keys"]

    def arrange(records: list[Record]) -> list[Record]:
        """Ties are broken by position, so the sort is always stable."""
        keyed = [
            [*(_sort_key(b, x) for x in record[:keys]), b.const(i, I32), *record]
            for i, record in enumerate(records)
        ]
        return [record[keys + 1 :] for record in _sorted(b, keyed, keys + 1)]

    return _by_lines(scope, step, args, step.params["dimension"], arrange)


def _top_k(scope: Scope, step: Step, x: Array) -> list[Array]:
    b = scope.b

    def arrange(records: list[Record]) -> list[Record]:
        keyed = [
            [b(Op.NOT, _in_total_order(b, value)), b.const(i, I32), value]
            for i, (value,) in enumerate(records)
        ]
        best = _sorted(b, keyed, 2)[: step.params["k"]]
        return [[value, b.cast(i, step.outputs[1].dtype)] for _, i, value in best]

    return _by_lines(scope, step, [x], step.params["axis"], arrange)


def _register(name: str, expand: Callable[..., list[Array]], axis: str, *params: str) -> None:
    def refuse(step: Step) -> str | None:
        size = step.inputs[0].shape[step.params[axis]]
        cause = f"it uses {name} on {size} entries, and {MAX_SORTED} is the most"
        return cause if size > MAX_SORTED else None

    rule = Rule(
        expand,
        (axis, "is_stable", *params),
        refuse,
        links=lambda step: lines_links(step, step.params[axis]),
        sources=passes_on,
    )
    register(name, rule, Numbers.REAL)


_register("sort", _sort, "dimension", "num_keys")
_register("top_k", _top_k, "axis", "k")
