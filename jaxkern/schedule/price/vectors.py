"""The work of a CPU's kernel, counted from its loop IR."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jaxkern.ir import loops
from jaxkern.ir.graph import Shape
from jaxkern.ir.loops import Buffer, Kernel, Kind, Pattern, Place, Statement, Value, is_varying
from jaxkern.ir.ops import Op
from jaxkern.schedule.price.work import FIRST, MIDDLE, NEAR, THREADS, Work, fresh

# Vectors count as so many of AVX2's. XLA's figures are for those too.
_VECTOR_BYTES = 32
# The runtime gives a second thread work from about this many operations.
_WORTH_A_THREAD = 150_000
# It puts a shorter row in each lane.
_SHORT_ROW = 32
# A body of more statements does not stay decoded in the core, nor its values in registers.
_LONG_BODY = 1500
_SCRATCH = (Place.GROUP, Place.TASK, Place.LANE)
_LEVELS = {"near": FIRST, "middle": NEAR, "far": MIDDLE}

Access = loops.Load | loops.Store | loops.Sum


# The accesses to one buffer whose offsets differ by constants, and by the loops that have ended.
_Stream = tuple[Buffer, frozenset[tuple[Value, int]]]


class _Reach(NamedTuple):
    """The bytes that a stream touches, and the first and the last byte that it may."""

    size: float
    low: float
    high: float

    @classmethod
    def within(cls, size: float, low: float, high: float) -> "_Reach":
        """The neighbours of a stencil are mostly the same entries."""
        return cls(min(size, high - low), low, high)


@dataclasses.dataclass
class _Run:
    """Of some statements, once.

    Attributes:
      missed: the bytes that come from beyond each of `_LEVELS`, if none is in a cache at first.
    """

    work: Work = dataclasses.field(default_factory=Work)
    touched: dict[_Stream, _Reach] = dataclasses.field(default_factory=dict)
    missed: Work = dataclasses.field(default_factory=Work)

    def touch(self, stream: _Stream, new: _Reach) -> None:
        if old := self.touched.get(stream):
            new = _Reach.within(old.size + new.size, min(old.low, new.low), max(old.high, new.high))
        self.touched[stream] = new

    def join(self, later: "_Run") -> None:
        self.work.add(later.work)
        self.missed.add(later.missed)
        for stream, reach in later.touched.items():
            self.touch(stream, reach)


def work_of(
    kernel: Kernel, domain: Shape, row: int, vector_bytes: int, shapes: Sequence[Shape]
) -> Work:
    """`row` is 0 for a kernel of items. `shapes` are those of its arguments."""
    moved = [math.prod(n) * x.dtype.itemsize for x, n in zip(kernel.arguments, shapes, strict=True)]
    counter = _Counter(kernel, row, vector_bytes, shares=math.prod(domain) == 1)
    run, vectors, items = counter.run(kernel.body), kernel.vectors, math.prod(domain)
    assert vectors
    if row:
        groups = items / (counter.lanes if row < _SHORT_ROW else 1)
        busy = items if vectors.rowwise else math.inf
        run.work["transposed"] += len(moved) * row * counter.lanes * (1 < row < _SHORT_ROW)
    else:
        together = max((x.interleave for x in kernel.body if isinstance(x, loops.Loop)), default=1)
        lanes = 1 if vectors.lanes else counter.lanes * together
        busy = -(-domain[-1] // lanes) * math.prod(domain[:-1])
        groups = busy * together
    work = Work().add(run.work, groups)
    size, scratch = counter.size(run.touched), counter.scratch
    for level, room in _LEVELS.items():
        again = run.missed[level] * groups * (size > room)
        work[level] = max(again, sum(moved) * (sum(moved) > room))
    made = (n for x, n in zip(kernel.arguments, moved, strict=True) if x.use is not loops.Use.READ)
    work["fresh"] = fresh(sum(made)) + fresh(scratch)
    work["summed entry"] = sum(
        math.prod(n)
        for x, n in zip(kernel.arguments, shapes, strict=True)
        if x.use is loops.Use.SUM
    )
    operations = sum(run.work.values()) * groups + sum(moved) / 8
    if busy > 1 and operations >= _WORTH_A_THREAD:
        return Work({"call": 1, "team": 1}).add(work, 1 / THREADS)
    return work.add({"call": 1, "team": bool(vectors.sharers)})


class _Counter:
    def __init__(self, kernel: Kernel, row: int, vector_bytes: int, shares: bool) -> None:
        """With several items, each thread has its own and `shares` nothing."""
        vectors = kernel.vectors
        assert vectors
        vector_bytes = min(vector_bytes, vectors.most_bytes or vector_bytes)
        self.lanes = vectors.lanes or max(vector_bytes // vectors.lane_bytes, 1)
        self._weight = max(vector_bytes / _VECTOR_BYTES, 1)
        self._is_alone, self._row, self._shares = bool(vectors.lanes), row, shares
        self.scratch = sum(map(kernel.bytes_in, _SCRATCH))
        # The values that come from data, so that no core can foresee them.
        self._loaded = set[Value]()
        self._depth, self._loops, self._pieces = 0, dict[Value, int](), dict[loops.Piece, _Run]()

    def size(self, touched: dict[_Stream, _Reach]) -> float:
        """Scratch is reused, so its buffers together are no larger than all of it."""
        sizes: dict[Buffer, float] = {}
        for (x, _), reach in touched.items():
            sizes[x] = min(sizes.get(x, 0) + reach.size, self._bytes(x))
        given = sum(n for x, n in sizes.items() if x.place not in _SCRATCH)
        return given + min(sum(sizes.values()) - given, self.scratch)

    def run(self, body: Sequence[Statement]) -> _Run:
        run = _Run()
        for x in body:
            self._add(run, x)
        size = self.size(run.touched)
        run.missed.update({level: size for level, room in _LEVELS.items() if size <= room})
        return run

    def _add(self, run: _Run, x: Statement) -> None:
        if isinstance(x, Value):
            self._depend([x], x.args)
            self._operate(run.work, x)
        elif isinstance(x, loops.Call):
            self._depend([x.result], x.args)
            self._operate(run.work, dataclasses.replace(x.function.result, varying=True))
        elif isinstance(x, Access):
            self._access(run, x)
        elif isinstance(x, loops.Copy):
            run.work["store"] += (x.to.size or 0) * self._weight
            for y in loops.buffers_of(x):
                run.touch((y, frozenset()), _Reach(self._bytes(y), 0, self._bytes(y)))
        elif isinstance(x, loops.Loop | loops.While):
            run.join(self._loop(x))
        elif isinstance(x, loops.If | loops.Piece):
            run.join(self._straight(x.body))
        elif isinstance(x, loops.Run):
            if x.piece not in self._pieces:
                self._pieces[x.piece] = self._straight(x.piece.body)
            run.join(self._pieces[x.piece])

    def _straight(self, body: Sequence[Statement]) -> _Run:
        run = self.run(body)
        run.work["loop"] += 1
        run.work["long body"] += len(body) * (len(body) > _LONG_BODY // 4)
        return run

    def _depend(self, results: Sequence[Value], given: Sequence[Value], own: int = 0) -> int:
        found = functools.reduce(operator.or_, (self._loops.get(x, 0) for x in given), own)
        self._loops.update(dict.fromkeys(results, found))
        self._loaded.update(() if self._loaded.isdisjoint(given) else results)
        return found

    def _operate(self, work: Work, x: Value) -> None:
        spec, times = x.op.spec, self._weight if x.varying else 1
        if x.op in (Op.DIV, Op.SQRT, Op.RSQRT):
            work["quotient" if x.dtype.kind == "f" else "whole quotient"] += times
        elif spec.is_maths and spec.cost > 1:
            work["maths" + " 64" * (x.dtype.itemsize > 4)] += spec.cost * times
        elif x.op in (Op.MAX, Op.MIN) and x.dtype.kind == "f":
            work["extreme"] += times
        elif not x.varying:
            work["scalar" if x.dtype.kind == "f" else "index"] += min(spec.cost, 1)
        else:
            work["product" if x.op is Op.FMA else "vector"] += min(spec.cost, 1) * times

    def _access(self, run: _Run, x: Access) -> None:
        buffer, is_load = x.buffer, isinstance(x, loops.Load)
        results = x.results if isinstance(x, loops.Load) else ()
        count = len(x.values) if isinstance(x, loops.Store) else len(results) or 1
        self._depend(results, [y for y, _ in x.offset.terms])
        self._loaded.update(results)
        step = self._step(buffer)
        units: float
        is_masked = isinstance(x, loops.Store) and x.mask and x.mask.varying and self._is_alone
        if is_varying(x.offset) or is_masked:
            is_data = any(y in self._loaded for y, _ in x.offset.terms)
            kind, units, lanes = "gather" if is_load else "scatter", self.lanes, self.lanes
            kind = f"traced {kind}" if is_data else kind
            run.work["miss"] += units * (is_data and self._bytes(buffer) > NEAR)
        elif x.pattern is Pattern.NEXT or step == 1:
            kind, units, lanes = "load" if is_load else "store", self._weight * count, self.lanes
        elif step:
            kind, units, lanes = "transposed", self.lanes * (1 + count) / 2, self.lanes
        else:
            kind, units, lanes = "scalar load" if is_load else "scalar store", count, 1
        run.work[kind] += units
        if isinstance(x, loops.Sum):
            run.work["scattered sum" if is_varying(x.offset) else "sum"] += self.lanes
        size, low = count * lanes * buffer.real.itemsize, x.offset.constant * self._unit(buffer)
        high = math.inf if is_varying(x.offset) else low + size
        run.touch((buffer, frozenset(x.offset.terms)), _Reach(size, low, high))

    def _step(self, buffer: Buffer) -> int:
        """From one lane's entry to the next lane's."""
        if self._is_alone or buffer.place is Place.CONSTANT:
            return 0
        return 1 if buffer.place is not Place.GLOBAL or buffer.step is None else buffer.step

    def _unit(self, buffer: Buffer) -> int:
        """The bytes of one entry, in all the lanes."""
        return buffer.real.itemsize * (self.lanes if self._step(buffer) else 1)

    def _bytes(self, buffer: Buffer) -> float:
        return (buffer.size or 1) * self._unit(buffer)

    def _steps(self, x: loops.Loop | loops.While) -> float:
        if x.guess is not None:
            return x.guess
        assert isinstance(x, loops.Loop)
        if x.count:
            return int(x.count.attr)
        return max(self._row / (1 if self._row < _SHORT_ROW else self.lanes), 1)

    def _loop(self, x: loops.Loop | loops.While) -> _Run:
        own, steps = 1 << self._depth, self._steps(x)
        index = [x.index] if isinstance(x, loops.Loop) and x.index else []
        self._depend([*index, *(y.variable for y in x.carries)], [y.start for y in x.carries], own)
        self._loaded.update(y.variable for y in x.carries if y.variable.varying)
        self._depth += 1
        step = self.run(x.body)
        self._depth -= 1
        self._depend([y.final for y in x.carries], [y.following for y in x.carries], own - 1)
        step.work.add({"turn": 1, "long body": len(x.body) * (len(x.body) > _LONG_BODY)})
        is_shared = self._shares and isinstance(x, loops.Loop) and x.kind is Kind.TASKS
        times = steps / THREADS if is_shared else steps
        run = _Run(Work({"loop": 1, "share": is_shared}).add(step.work, times))
        for (buffer, terms), (size, low, high) in step.touched.items():
            moving = {term for term in terms if self._loops.get(term[0], 0) & own}
            moves = [n * self._unit(buffer) * (steps - 1) for y, n in moving if y in index]
            high = high if len(moves) == len(moving) else math.inf
            ends = low + sum(min(n, 0) for n in moves), high + sum(max(n, 0) for n in moves)
            # A term that came from data moves with the outer loops too.
            left = frozenset(t for t in terms if t not in moving or self._loops[t[0]] & own - 1)
            run.touch((buffer, left), _Reach.within(size * (steps if moving else 1), *ends))
        whole = self.size(run.touched) / (THREADS if is_shared else 1)
        once = self.size(step.touched)
        for level, room in _LEVELS.items():
            run.missed[level] = whole if once <= room else times * step.missed[level]
        return run
