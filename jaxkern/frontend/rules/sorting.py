"""Short sorts, as networks of compares and swaps, and the largest few of a long axis."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array, Stored, table
from jaxkern.frontend.elements import parts
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.elementwise import passes_on
from jaxkern.frontend.rules.reductions import lines_links
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir import indices
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import BOOL, I32, Op

# The networks for this many entries have 191 and 24,063 swaps.
_UNROLLED, MAX_SORTED = 32, 1024
# Up to this many of the largest entries are kept in registers, while the others go by.
MAX_KEPT = 32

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


def _is_short(scope: Scope, count: int) -> bool:
    return count <= min(scope.small, _UNROLLED)


def _sorted(scope: Scope, count: int, record: Line, keys: int) -> Line:
    """A long line lies in scratch, and a loop goes through the network's pairs."""
    b, pairs = scope.b, list(_network(count))
    if _is_short(scope, count):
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
    scope: Scope,
    step: Step,
    args: Sequence[Array],
    axis: int,
    arrange: Callable[[Line], Line],
    in_registers: bool,
) -> list[Array]:
    """`arrange` takes the operands' entries along the axis, and gives those of the results.

    If those are `in_registers`, they can be read only at known positions.
    """
    b, shape = scope.b, step.output.shape

    @functools.cache
    def line(others: Index) -> Line:
        return arrange(lambda i: [parts(x.at(indices.inserted(others, axis, i)))[0] for x in args])

    def write(others: Index, buffers: list[Node]) -> list[Node]:
        arranged = line(others)  # Inside the loop below, it would be sorted once for each entry.

        def entry(i: Position, buffers: list[Node]) -> list[Node]:
            index = indices.nodes(b, indices.inserted(others, axis, i))
            pairs = zip(buffers, arranged(i), strict=True)
            return [b.write(Op.STORE, buffer, b.true, x, index) for buffer, x in pairs]

        return scope.counted(shape[axis], shape[axis] if in_registers else 1, buffers, entry)

    if scope.unrolls(args[0].shape) or (scope.unrolls(shape) and math.prod(shape) == shape[axis]):
        records = [line(indices.without(i, axis))(i[axis]) for i in np.ndindex(shape)]
        return list(map(scope.unrolled, step.outputs, zip(*records, strict=True)))
    empty = [buffer for y in step.outputs for buffer in scope.buffers(Op.EMPTY, y)]
    others = (*shape[:axis], *shape[axis + 1 :])
    # A network in registers is straight code, so vectors can take several lines through it.
    through = scope.for_all if _is_short(scope, args[0].shape[axis]) else scope.for_each
    buffers = through(others, empty, write, 8 * args[0].shape[axis] ** 2)
    return [Stored(b, y.dtype, [x]) for y, x in zip(step.outputs, buffers, strict=True)]


def _sort(scope: Scope, step: Step, *args: Array) -> list[Array]:
    b, keys, axis = scope.b, step.params["num_keys"], step.params["dimension"]

    def arrange(line: Line) -> Line:
        """Ties are broken by position, so the sort is always stable."""

        def keyed(i: Position) -> Record:
            return [*(_sort_key(b, x) for x in line(i)[:keys]), indices.node(b, i), *line(i)]

        ordered = _sorted(scope, args[0].shape[axis], keyed, keys + 1)
        return lambda i: ordered(i)[keys + 1 :]

    return _by_lines(scope, step, args, axis, arrange, _is_short(scope, args[0].shape[axis]))


def _largest(scope: Scope, count: int, k: int, dtype: np.dtype, line: Line) -> Line:
    """The largest entries and their positions, by insertion. A free place has position -1."""
    b, word = scope.b, np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype

    def visit(j: Node, kept: list[Node]) -> list[Node]:
        key = _in_total_order(b, *line(j))

        def insert(_: Node, kept: list[Node]) -> list[Node]:
            pairs = zip(kept[:k], kept[k:], strict=True)
            beats = [b(Op.OR, b(Op.LT, old, key), b(Op.LT, place, 0)) for old, place in pairs]

            def shifted(old: list[Node], new: Node) -> Iterator[Node]:
                above = [new, *(b.select(beat, x, new) for beat, x in zip(beats, old, strict=True))]
                return map(b.select, beats, above, old)

            return [b.false, *shifted(kept[:k], key), *shifted(kept[k:], j)]

        # A loop of one step at most: soon, most entries are too small in every lane.
        return b.while_loop(b(Op.LE, kept[k - 1], key), kept, insert, guess=min(4 * k / count, 1))

    start = [b.const(np.iinfo(word).min, word)] * k + [b.const(-1, I32)] * k
    kept = b.for_loop(b.const(count, I32), start, visit)
    # The order's own map takes a key back to its bits.
    values = [b.bitcast(_in_total_order(b, b.bitcast(x, dtype)), dtype) for x in kept[:k]]
    return lambda i: [values[operator.index(i)], kept[k + operator.index(i)]]  # type: ignore[arg-type]


def _is_streamed(step: Step) -> bool:
    return step.name == "top_k" and step.params["k"] <= MAX_KEPT and step.inputs[0].dtype != BOOL


def _top_k(scope: Scope, step: Step, x: Array) -> list[Array]:
    b, axis, index_dtype = scope.b, step.params["axis"], step.outputs[1].dtype
    is_short = _is_short(scope, count := x.shape[axis])

    def arrange(line: Line) -> Line:
        if _is_streamed(step) and not is_short:
            best = _largest(scope, count, step.params["k"], elements.lane_dtype(x.dtype), line)
            return lambda i: [best(i)[0], b.cast(best(i)[1], index_dtype)]

        def keyed(i: Position) -> Record:
            (value,) = line(i)
            return [b(Op.NOT, _in_total_order(b, value)), indices.node(b, i), value]

        ordered = _sorted(scope, count, keyed, 2)
        return lambda i: [ordered(i)[2], b.cast(ordered(i)[1], index_dtype)]

    return _by_lines(scope, step, [x], axis, arrange, is_short or _is_streamed(step))


def _register(name: str, expand: Callable[..., list[Array]], axis: str, *params: str) -> None:
    def refuse(step: Step) -> str | None:
        if any(x.dtype == elements.KEY for x in step.inputs):
            return f"it uses {name} on random keys"
        size = step.inputs[0].shape[step.params[axis]]
        cause = f"it uses {name} on {size} entries, and {MAX_SORTED} is the most"
        return cause if size > MAX_SORTED and not _is_streamed(step) else None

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
