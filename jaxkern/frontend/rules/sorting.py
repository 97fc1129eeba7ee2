"""Short sorts, as networks of compares and swaps that are the same in every lane."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.frontend import elements, indices
from jaxkern.frontend.arrays import Array, Stored, table
from jaxkern.frontend.elements import parts
from jaxkern.frontend.indices import Index, Position
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.elementwise import passes_on
from jaxkern.frontend.rules.reductions import lines_links
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import I32, Op

# The networks for this many entries have 191 and 24,063 swaps.
_UNROLLED, MAX_SORTED = 32, 1024

Record = list[Node]
Line = Callable[[Position], Record]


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


def _in_order(b: Builder, low: Record, high: Record, keys: int) -> tuple[Record, Record]:
    """Two records by their first `keys` fields, which are not floats."""
    swaps = b.false
    for x, y in reversed(list(zip(low, high, strict=True))[:keys]):
        ties = b(Op.AND, elements.binary(b, Op.EQ, x, y), swaps)
        swaps = b(Op.OR, elements.binary(b, Op.LT, y, x), ties)
    choose = functools.partial(b.select, swaps)
    return list(map(choose, high, low)), list(map(choose, low, high))


def _sorted(scope: Scope, count: int, record: Line, keys: int) -> Line:
    """A long line lies in scratch, and a loop goes through the network's pairs."""
    b, pairs = scope.b, list(_network(count))
    if count <= min(scope.small, _UNROLLED):
        records = list(map(record, range(count)))
        for i, j in pairs:
            records[i], records[j] = _in_order(b, records[i], records[j], keys)
        return lambda i: records[operator.index(i)]  # type: ignore[arg-type]

    def put(buffers: list[Node], i: Position, fields: Record) -> list[Node]:
        given = zip(buffers, fields, strict=True)
        return [b.write(Op.STORE, buffer, b.true, x, [indices.node(b, i)]) for buffer, x in given]

    def get(buffers: list[Node], i: Position) -> Record:
        return [b.load(buffer, [indices.node(b, i)]) for buffer in buffers]

    def swap(step: Node, buffers: list[Node]) -> list[Node]:
        i, j = (b.load(network, indices.nodes(b, (step, side))) for side in range(2))
        low, high = _in_order(b, get(buffers, i), get(buffers, j), keys)
        return put(put(buffers, i, low), j, high)

    network = table(b, np.array(pairs, I32))
    buffers = [b.node(Op.EMPTY, x.dtype, shape=(count,)) for x in record(0)]
    buffers = scope.counted(count, 1, buffers, lambda i, buffers: put(buffers, i, record(i)))
    return functools.partial(get, b.for_loop(b.const(len(pairs), I32), buffers, swap))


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
    scope: Scope, step: Step, args: Sequence[Array], axis: int, arrange: Callable[[Line], Line]
) -> list[Array]:
    """`arrange` takes the operands' entries along the axis, and gives those of the results."""
    b, shape = scope.b, step.output.shape

    @functools.cache
    def line(others: Index) -> Line:
        return arrange(lambda i: [parts(x.at(indices.inserted(others, axis, i)))[0] for x in args])

    def write(others: Index, buffers: list[Node]) -> list[Node]:
        def entry(i: Position, buffers: list[Node]) -> list[Node]:
            index = indices.nodes(b, indices.inserted(others, axis, i))
            pairs = zip(buffers, line(others)(i), strict=True)
            return [b.write(Op.STORE, buffer, b.true, x, index) for buffer, x in pairs]

        width = shape[axis] if args[0].shape[axis] <= min(scope.small, _UNROLLED) else 1
        return scope.counted(shape[axis], width, buffers, entry)

    if scope.unrolls(args[0].shape):
        records = [line(indices.without(i, axis))(i[axis]) for i in np.ndindex(shape)]
        return list(map(scope.unrolled, step.outputs, zip(*records, strict=True)))
    empty = [buffer for y in step.outputs for buffer in scope.buffers(Op.EMPTY, y)]
    others = (*shape[:axis], *shape[axis + 1 :])
    buffers = scope.for_each(others, empty, write, 8 * args[0].shape[axis] ** 2)
    return [Stored(b, y.dtype, [x]) for y, x in zip(step.outputs, buffers, strict=True)]


def _sort(scope: Scope, step: Step, *args: Array) -> list[Array]:
    b, keys, axis = scope.b, step.params["num_keys"], step.params["dimension"]

    def arrange(line: Line) -> Line:
        """Ties are broken by position, so the sort is always stable."""

        def keyed(i: Position) -> Record:
            return [*(_sort_key(b, x) for x in line(i)[:keys]), indices.node(b, i), *line(i)]

        ordered = _sorted(scope, args[0].shape[axis], keyed, keys + 1)
        return lambda i: ordered(i)[keys + 1 :]

    return _by_lines(scope, step, args, axis, arrange)


def _top_k(scope: Scope, step: Step, x: Array) -> list[Array]:
    b, axis = scope.b, step.params["axis"]

    def arrange(line: Line) -> Line:
        def keyed(i: Position) -> Record:
            (value,) = line(i)
            return [b(Op.NOT, _in_total_order(b, value)), indices.node(b, i), value]

        ordered = _sorted(scope, x.shape[axis], keyed, 2)
        return lambda i: [ordered(i)[2], b.cast(ordered(i)[1], step.outputs[1].dtype)]

    return _by_lines(scope, step, [x], axis, arrange)


def _register(name: str, expand: Callable[..., list[Array]], axis: str, *params: str) -> None:
    def refuse(step: Step) -> str | None:
        if any(x.dtype == elements.KEY for x in step.inputs):
            return f"it uses {name} on random keys"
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
