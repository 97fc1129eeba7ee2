"""Makes graph nodes. It shares equal ones and applies only rewrites that change no bit."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxkern.errors import InsideLoop, Unsupported
from jaxkern.ir.attributes import Entry, Nest, Region, Traits
from jaxkern.ir.graph import Graph, Node, Shape, ordered
from jaxkern.ir.ops import ARITHMETIC, BOOL, I32, U16, Form, Op, identity

# Twenty times a humanoid robot's step, and minutes in the compiler.
MAX_OPERATIONS = 1_000_000

Step = Callable[[Node, list[Node]], Sequence[Node]]
Range = tuple[int, int]

# The operations whose extremes lie at their arguments' extremes, and how many deep to follow them.
_RANGES: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
}
_FOLLOWED = 8


class TooLarge(Unsupported):
    def __init__(self) -> None:
        super().__init__(
            f"it has more than {MAX_OPERATIONS:,} operations",
            "split it, or write repeated steps as a lax.fori_loop",
        )


def is_const(node: Node, value: Any) -> bool:
    return node.op is Op.CONST and bool(node.attr == value)


@functools.cache
def limits(dtype: np.dtype) -> Range:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class Builder:
    """Makes the nodes of one graph.

    Attributes:
      stopped: the lanes whose results are of no use, as they have come to something that a kernel
        cannot do. Loops and branches pass it on, and such a lane keeps no loop going.
      ranges: the least and the greatest value of some integers, in every lane.
      functions: the graphs that have been made for calls, by what each is of.
      open_formula: the level of the innermost formula that is being made, or 0.
    """

    def __init__(self, most_nodes: int = MAX_OPERATIONS, may_stop: bool = False) -> None:
        self._most_nodes = most_nodes
        self._may_stop = may_stop
        self._nodes: dict[Hashable, Node] = {}
        self._made: dict[Node, int] = {}
        self._levels = itertools.count(1)
        self._open = [0]
        self._shared: set[Node] = set()
        self.true, self.false = self.const(True, BOOL), self.const(False, BOOL)
        self.stopped = self.false
        self.ranges: dict[Node, Range] = {}
        self.functions: dict[Hashable, Graph | None] = {}
        self.open_formula = 0

    def apart(self) -> "Builder":
        """One for a graph that this one's nodes will call."""
        b = Builder(self._most_nodes)
        b.functions = self.functions
        return b

    def node(
        self, op: Op, dtype: np.dtype, *args: Node, attr: Any = None, shape: Shape = ()
    ) -> Node:
        """A node exactly as given."""
        # Constants compare by their bytes, to keep -0.0 apart from 0.0 and NaN equal to itself.
        key = (op, dtype, args, attr.tobytes() if op is Op.CONST else attr, shape)
        if (node := self._nodes.get(key)) is None:
            if len(self._made) > self._most_nodes:
                raise TooLarge
            level = max([x.level for x in args], default=0)
            node = self._nodes[key] = Node(op, dtype, args, attr, shape, level)
            self._made[node] = len(self._made)
            if dtype.kind == "i" and op.spec.form in ARITHMETIC and op is not Op.REDUCE:
                self._shared.update([node] * all(map(self.is_shared, args)))
        return node

    def is_shared(self, x: Node) -> bool:
        """Whether an integer is made of constants and counters, and so is alike in all lanes."""
        return x.op is Op.CONST or x in self._shared

    def range_of(self, x: Node, depth: int = _FOLLOWED) -> Range:
        """Bounds on an integer in every lane, which spare it a clamp that could do nothing."""
        if x.op is Op.CONST:
            return int(x.attr), int(x.attr)
        least, most = limits(x.dtype)
        if depth and x.op is Op.CAST and x.args[0].dtype.kind in "iu":
            ends = list(self.range_of(x.args[0], depth - 1))
        elif depth and x.op in _RANGES:
            left, right = (self.range_of(arg, depth - 1) for arg in x.args)
            ends = [_RANGES[x.op](p, q) for p in left for q in right]
        else:
            return self.ranges.get(x, (least, most))
        return (least, most) if min(ends) < least or max(ends) > most else (min(ends), max(ends))

    def clamp(self, x: Node, last: int) -> Node:
        low, high = self.range_of(x)
        x = x if low >= 0 else self(Op.MAX, x, 0)
        return x if high <= last else self(Op.MIN, x, last)

    def fit(self, x: Node, last: int) -> Node:
        """See `Op.FIT`. A lane that goes by itself gains nothing from that freedom."""
        return self.clamp(x, last)

    def lane(self, count: int) -> Node:
        self.ranges[x := self.node(Op.LANE, I32, attr=count)] = 0, count - 1
        return x

    def const(self, value: Any, dtype: np.dtype) -> Node:
        if type(value) is not dtype.type:
            with np.errstate(all="ignore"):
                value = np.asarray(value).astype(dtype)[()]
        return self.node(Op.CONST, dtype, attr=value)

    def __call__(self, op: Op, first: Node, *rest: Any) -> Node:
        """An operation on arguments of one type. Plain numbers take the type of the first."""
        args = (first, *[x if type(x) is Node else self.const(x, first.dtype) for x in rest])
        dtype = BOOL if op.spec.form is Form.COMPARE else first.dtype
        if op.spec.fold and first.op is Op.CONST and all(x.op is Op.CONST for x in args):
            with np.errstate(all="ignore"):
                return self.const(op.spec.fold(*(x.attr for x in args)), dtype)
        return self._simplified(op, *args) or self.node(op, dtype, *args)

    def _simplified(self, op: Op, a: Node, b: Node | None = None, *rest: Node) -> Node | None:
        if b is None:
            return a.args[0] if op is a.op and op in (Op.NOT, Op.NEG) else None
        if a is b and op in (Op.AND, Op.OR):
            return a
        is_whole = a.dtype.kind in "iu"
        if op is Op.DIV and is_const(b, 1):
            return a
        if (
            op is Op.DIV
            and is_whole
            and b.op is Op.CONST
            and int(b.attr).bit_count() == 1
            and b.attr > 0
        ):
            return self._halved(a, int(b.attr).bit_length() - 1)
        if op in (Op.SUB, Op.SHL, Op.SHR) and is_whole and is_const(b, 0):
            return a
        if op in (Op.MAX, Op.MIN, Op.LE) and is_whole and Op.CONST in (a.op, b.op):
            left, right = self.range_of(a), self.range_of(b)
            if left[1] <= right[0]:
                return {Op.MAX: b, Op.MIN: a, Op.LE: self.true}[op]
            if left[0] >= right[1] + (op is Op.LE):
                return {Op.MAX: a, Op.MIN: b, Op.LE: self.false}[op]
        for x, y in ((a, b), (b, a)):
            if y.op is not Op.CONST:
                continue
            if op is Op.FMA and y.attr == 1:
                return self(Op.ADD, x, *rest)
            if op in (Op.MUL, Op.MAX, Op.MIN) and y.attr == identity(op, y.dtype):
                return x
            if op in (Op.ADD, Op.XOR) and is_whole and y.attr == 0:
                return x
            if op is Op.ADD and y.attr == 0 and np.signbit(y.attr):
                return x
            if op in (Op.AND, Op.OR) and y.dtype == BOOL:
                return x if y.attr == identity(op, BOOL) else y
            # lax.cond passes its predicate through an integer.
            if op is Op.EQ and x.op is Op.CAST and x.args[0].dtype == BOOL and y.attr in (0, 1):
                return x.args[0] if y.attr else self(Op.NOT, x.args[0])
        return None

    def _halved(self, x: Node, times: int) -> Node:
        """A quotient by a power of two. A shift rounds down, so a negative is raised first."""
        if x.dtype.kind == "i":
            sign = self(Op.SHR, x, 8 * x.dtype.itemsize - 1)
            x = self(Op.ADD, x, self(Op.AND, sign, (1 << times) - 1))
        return self(Op.SHR, x, times)

    def select(self, mask: Node, yes: Node, no: Node) -> Node:
        if mask.op is Op.CONST or yes is no:
            return yes if mask is self.true else no
        if mask.op is Op.NOT:
            return self.select(mask.args[0], no, yes)
        if yes.dtype == BOOL:
            return self(Op.OR, self(Op.AND, mask, yes), self(Op.AND, self(Op.NOT, mask), no))
        return self.node(Op.SELECT, yes.dtype, mask, yes, no)

    def cast(self, x: Node, dtype: np.dtype) -> Node:
        if x.dtype == dtype:
            return x
        return self.const(x.attr, dtype) if x.op is Op.CONST else self.node(Op.CAST, dtype, x)

    def bitcast(self, x: Node, dtype: np.dtype) -> Node:
        if x.op is Op.BITCAST:
            x = x.args[0]
        if x.dtype == dtype:
            return x
        if x.op is Op.CONST:
            return self.const(x.attr.view(dtype), dtype)
        return self.node(Op.BITCAST, dtype, x)

    def half_bits(self, x: Node, half: np.dtype) -> Node:
        if x.op is Op.FROM_HALF and x.attr == half:
            return x.args[0]
        return self.node(Op.TO_HALF, U16, x, attr=half)

    def over_row(self, op: Op, x: Node) -> Node:
        """See `Op.REDUCE`. Whether a formula's is inside a loop shows only when that is read."""
        if x.level not in (0, self.open_formula):
            raise InsideLoop
        if x.op is Op.CONST and op is Op.ADD:
            return self(Op.MUL, self.node(Op.LENGTH, x.dtype), x)
        if x.op is Op.INDEX and op is Op.MAX:
            return self(Op.SUB, self.node(Op.LENGTH, x.dtype), 1)
        return self.node(Op.REDUCE, x.dtype, x, attr=op)

    @contextlib.contextmanager
    def formula(self, shape: Shape) -> Iterator[tuple[Node | int, ...]]:
        """Opens a `Formula`, and gives its axes."""
        outer, self.open_formula = self.open_formula, next(self._levels)
        axes = [Node(Op.PARAM, I32, (), 0, (), self.open_formula) for _ in shape]
        self.ranges.update((x, (0, max(n - 1, 0))) for x, n in zip(axes, shape, strict=True))
        self._open.append(self.open_formula)
        try:
            yield tuple(0 if n == 1 else x for x, n in zip(axes, shape, strict=True))
        finally:
            self._open.pop()
            self.open_formula = outer

    def entry(self, entry: Entry, dtype: np.dtype, index: Sequence[Node]) -> Node:
        """An `ENTRY` node. It has the open formula's level, even if its index is constant."""
        level = max(self.open_formula, *(x.level for x in index), 0)
        node = Node(Op.ENTRY, dtype, tuple(index), entry, (), level)
        node = self._nodes.setdefault((entry, node.args, level), node)
        self._made.setdefault(node, len(self._made))
        return node

    @contextlib.contextmanager
    def unstopped(self) -> Iterator[None]:
        """For copies of loops, which carry what they need of `stopped` already."""
        outer, self._may_stop, self.stopped = (self._may_stop, self.stopped), False, self.false
        try:
            yield
        finally:
            self._may_stop, self.stopped = outer

    def fresh(self, op: Op, dtype: np.dtype, shape: Shape) -> Node:
        """An `EMPTY` or `ZEROS` buffer that is equal to no other node."""
        return Node(op, dtype, shape=shape)

    def load(self, buffer: Node, index: Sequence[Node]) -> Node:
        if buffer.op in (Op.EMPTY, Op.ZEROS):
            return self.const(0, buffer.dtype)
        if buffer.op is Op.TABLE and all(i.op is Op.CONST for i in index):
            return self.const(buffer.attr.values[tuple(i.attr for i in index)], buffer.dtype)
        return self.node(Op.LOAD, buffer.dtype, buffer, *index)

    def write(self, op: Op, buffer: Node, mask: Node, value: Node, index: Sequence[Node]) -> Node:
        """The buffer after a `STORE` or an `ACCUMULATE`."""
        if mask is self.false:
            return buffer
        return self.node(op, buffer.dtype, buffer, mask, value, *index, shape=buffer.shape)

    def for_loop(self, count: Node, start: Sequence[Node], step: Step, **fields: Any) -> list[Node]:
        """The carries after `count` steps. `step` maps the counter and the carries to the next.

        `fields` are further ones of its `Region`.
        """
        most = self.range_of(count)[1]
        head = self._variable(count, 0, next(self._levels))
        self._shared.add(head)
        self.ranges[head] = 0, max(most - 1, 0)
        known = most if most < limits(count.dtype)[1] else None
        kind = functools.partial(Region, head, most=known, **fields)
        return self._loop(Op.FOR, count, head.level, start, functools.partial(step, head), kind)

    def while_loop(
        self, running: Node, start: Sequence[Node], step: Step, **fields: Any
    ) -> list[Node]:
        """The same, but `step` takes the mask of running lanes, and gives its next value first."""
        first = self(Op.AND, running, self(Op.NOT, self.stopped))
        head = self._variable(first, 0, next(self._levels))
        kind = functools.partial(Region, head, **fields)
        return self._loop(Op.WHILE, first, head.level, start, functools.partial(step, head), kind)

    def nest(
        self,
        shape: Shape,
        runs: Node,
        start: Sequence[Node],
        step: Callable[[Sequence[Node], list[Node]], Sequence[Node]],
        traits: Traits,
    ) -> list[Node]:
        """The carries after a `Nest`. `step` maps an index and the carries to the next."""
        level = next(self._levels)
        axes = tuple(self._variable(self.const(0, I32), 0, level) for _ in shape)
        self.ranges.update((x, (0, n - 1)) for x, n in zip(axes, shape, strict=True))
        fields: dict[str, Any] = {
            "most": math.prod(shape),
            "axes": axes,
            "shape": shape,
            "traits": traits,
        }
        step_of_carries, kind = (
            functools.partial(step, axes),
            functools.partial(Nest, None, **fields),
        )
        return self._loop(
            Op.NEST, runs if all(shape) else self.false, level, start, step_of_carries, kind
        )

    def _variable(self, like: Node, position: int, level: int) -> Node:
        return Node(Op.PARAM, like.dtype, (), position, like.shape, level)

    def _loop(
        self,
        op: Op,
        first: Node,
        level: int,
        start: Sequence[Node],
        step: Callable[[list[Node]], Sequence[Node]],
        kind: Callable[..., Region],
    ) -> list[Node]:
        if is_const(first, 0):
            return list(start)
        carries = [self._variable(x, i, level) for i, x in enumerate(start, 1)]
        earlier, may_stop = self.stopped, self._may_stop and op is not Op.NEST
        if may_stop:
            self.stopped = self._variable(earlier, len(carries) + 1, level)
        before = self.stopped
        self._open.append(level)
        try:
            results, stops = list(step(list(carries))), self.stopped
        finally:
            self._open.pop()
            self.stopped = earlier
        if op is Op.NEST and stops is not before:
            raise Unsupported("it has a check inside the function of a scatter or a reduction")
        test = self(Op.AND, results.pop(0), self(Op.NOT, stops)) if op is Op.WHILE else None
        if may_stop:
            start, carries, results = [*start, earlier], [*carries, before], [*results, stops]
        # A carry that never changes is its start, which may be a constant.
        changes = [new is not old for new, old in zip(results, carries, strict=True)]
        roots = [test, *results] if test else results
        nodes = ordered(roots, lambda x: x.level < level or x.op is Op.PARAM)
        outer = [x for x in _read_by(nodes, roots) if x.level < level]
        region = kind(tuple(carries), tuple(results), test, tuple(nodes))
        final = self._results(op, [first, *start, *outer], region)
        final = [new if c else old for new, old, c in zip(final, start, changes, strict=True)]
        if may_stop:
            self.stopped = final.pop()
        return final

    def call(self, graph: Graph, args: Sequence[Node]) -> list[Node]:
        node = self.node(Op.CALL, BOOL, *args, attr=graph)
        return [self.node(Op.RESULT, x.dtype, node, attr=i) for i, x in enumerate(graph.outputs)]

    def mark(self) -> int:
        """The place where a branch starts, for `branch`."""
        return len(self._made)

    def branch(self, mark: int, results: Sequence[Node]) -> list[Node]:
        """What the results need of the nodes made since the mark, less what a loop can hoist."""

        def is_outside(x: Node) -> bool:
            is_older = self._made.get(x, -1) < mark or x.level < self._open[-1]
            return is_older or x.op.spec.form is Form.SOURCE or x.op is Op.REDUCE

        return ordered(results, is_outside)

    def when(self, taken: Node, nodes: Sequence[Node], results: Sequence[Node]) -> list[Node]:
        """The results, with the nodes of a `branch` skipped unless some lane takes it."""
        inside = set(nodes)
        guarded = [x for x in dict.fromkeys(results) if x in inside]
        outer = [x for x in _read_by(nodes, ()) if x not in inside]
        region = Region(None, (), tuple(guarded), None, tuple(nodes), most=1)
        replaced = dict(zip(guarded, self._results(Op.WHEN, [taken, *outer], region), strict=True))
        return [replaced.get(x, x) for x in results]

    def _results(self, op: Op, args: Sequence[Node], region: Region) -> list[Node]:
        node = self.node(op, BOOL, *args, attr=region)
        return [
            self.node(Op.GET, x.dtype, node, attr=i, shape=x.shape)
            for i, x in enumerate(region.results)
        ]


def _read_by(nodes: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    read = [*roots, *(x for node in nodes for x in node.args)]
    return [x for x in dict.fromkeys(read) if not x.is_ambient]
