"""The work of a CPU's kernel, counted from its loop IR."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence

from jaxkern.ir import loops
from jaxkern.ir.graph import Shape
from jaxkern.ir.loops import Buffer, Kernel, Kind, Pattern, Place, Statement, Value, is_varying
from jaxkern.ir.ops import Op
from jaxkern.schedule.price.work import FIRST, FRESH, MIDDLE, NEAR, THREADS, Work

# Vectors count as so many of AVX2's. XLA's figures are for those too.
_VECTOR_BYTES = 32
# The runtime gives a second thread work from about this many operations.
_WORTH_A_THREAD = 150_000
# It puts a shorter row in each lane.
_SHORT_ROW = 32
# A body of more statements does not stay decoded in the core, nor its values in registers.
_LONG_BODY = 1500
_LEVELS = {"near": FIRST, "middle": NEAR, "far": MIDDLE}

Access = loops.Load | loops.Store | loops.Sum


@dataclasses.dataclass
class _Run:
    """Of some statements, once.

    Attributes:
      touched: the bytes of each buffer.
      moves_with: for each buffer, a bit for each open loop that its offsets depend on.
      missed: the bytes that come from beyond each of `_LEVELS`, if none is in a cache at first.
    """

    work: Work = dataclasses.field(default_factory=Work)
    touched: dict[Buffer, float] = dataclasses.field(default_factory=dict)
    moves_with: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    missed: Work = dataclasses.field(default_factory=Work)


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
    work["fresh"] = sum(
        n for x, n in zip(kernel.arguments, moved, strict=True) if n >= FRESH and _is_made(x)
    ) + scratch * (scratch >= FRESH)
    work["summed entry"] = sum(
        math.prod(n)
        for x, n in zip(kernel.arguments, shapes, strict=True)
        if x.use is loops.Use.SUM
    )
    operations = sum(run.work.values()) * groups + sum(moved) / 8
    if busy > 1 and operations >= _WORTH_A_THREAD:
        return Work({"call": 1, "team": 1}).add(work, 1 / THREADS)
    return work.add({"call": 1, "team": bool(vectors.sharers)})


def _is_made(argument: Buffer) -> bool:
    return argument.use is not loops.Use.READ


class _Counter:
    def __init__(self, kernel: Kernel, row: int, vector_bytes: int, shares: bool) -> None:
        """With several items, each thread has its own and `shares` nothing."""
        vectors = kernel.vectors
        assert vectors
        vector_bytes = min(vector_bytes, vectors.most_bytes or vector_bytes)
        self.lanes = vectors.lanes or max(vector_bytes // vectors.lane_bytes, 1)
        self._weight = max(vector_bytes / _VECTOR_BYTES, 1)
        self._is_alone, self._row, self._shares = bool(vectors.lanes), row, shares
        self.scratch = kernel.bytes_in(Place.GROUP) + kernel.bytes_in(Place.LANE)
        # The values that come from data, so that no core can foresee them.
        self._loaded = set[Value]()
        self._depth, self._loops, self._pieces = 0, dict[Value, int](), dict[loops.Piece, _Run]()

    def size(self, touched: dict[Buffer, float]) -> float:
        """Scratch is reused, so its buffers together are no larger than all of it."""
        given = sum(n for x, n in touched.items() if x.place not in (Place.GROUP, Place.LANE))
        return given + min(sum(touched.values()) - given, self.scratch)

    def run(self, body: Sequence[Statement]) -> _Run:
        run = _Run()
        for x in body:
            self._add(run, x)
        run.touched = {x: min(n, self._bytes(x)) for x, n in run.touched.items()}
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
            run.touched.update({y: self._bytes(y) for y in loops.buffers_of(x)})
        elif isinstance(x, loops.Loop | loops.While):
            _join(run, self._loop(x))
        elif isinstance(x, loops.If | loops.Piece):
            _join(run, self._straight(x.body))
        elif isinstance(x, loops.Run):
            if x.piece not in self._pieces:
                self._pieces[x.piece] = self._straight(x.piece.body)
            _join(run, self._pieces[x.piece])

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
        elif not x.varying:
            work["scalar" if x.dtype.kind == "f" else "index"] += spec.cost
        else:
            work["product" if x.op is Op.FMA else "vector"] += spec.cost * times

    def _access(self, run: _Run, x: Access) -> None:
        buffer, is_load = x.buffer, isinstance(x, loops.Load)
        results = x.results if isinstance(x, loops.Load) else ()
        count = len(x.values) if isinstance(x, loops.Store) else len(results) or 1
        moves_with = self._depend(results, [y for y, _ in x.offset.terms])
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
        run.touched[buffer] = run.touched.get(buffer, 0) + count * lanes * buffer.real.itemsize
        run.moves_with[buffer] = run.moves_with.get(buffer, 0) | moves_with

    def _step(self, buffer: Buffer) -> int:
        """From one lane's entry to the next lane's."""
        if self._is_alone or buffer.place is Place.CONSTANT:
            return 0
        return 1 if buffer.place is not Place.GLOBAL or buffer.step is None else buffer.step

    def _bytes(self, buffer: Buffer) -> float:
        return (buffer.size or 1) * buffer.real.itemsize * (self.lanes if self._step(buffer) else 1)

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
        touched = {
            y: min(n * steps, self._bytes(y)) if step.moves_with.get(y, 0) & own else n
            for y, n in step.touched.items()
        }
        whole, once = self.size(touched) / (THREADS if is_shared else 1), self.size(step.touched)
        missed = {
            k: whole if once <= room else times * step.missed[k] for k, room in _LEVELS.items()
        }
        work = Work({"loop": 1, "share": is_shared}).add(step.work, times)
        return _Run(
            work, touched, {y: n & own - 1 for y, n in step.moves_with.items()}, Work(missed)
        )


def _join(run: _Run, later: _Run) -> None:
    run.work.add(later.work)
    run.missed.add(later.missed)
    for x, n in later.touched.items():
        run.touched[x] = run.touched.get(x, 0) + n
        run.moves_with[x] = run.moves_with.get(x, 0) | later.moves_with.get(x, 0)
