"""Holds a scheduled kernel to the rules of the loop IR, which the printers then rely on."""

import dataclasses
from collections.abc import Iterable, Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import WARP, Buffer, Kernel, Kind, Place, Statement, Use, Value
from jaxkern.ir.ops import ARITHMETIC, BOOL, F32, F64, REDUCERS, Op, is_half
from jaxkern.ir.text import Text
from jaxkern.ir.verify import fault_in

_FUNCTION = "function"
_ANY_LANE = {Place.GLOBAL, Place.LANE, Kind.SERIAL, Value, loops.Call, loops.While, loops.If}
_ANY_LANE |= {loops.Allocate, loops.Load, loops.Store, loops.Sum, loops.Piece, loops.Run}
_ON_VECTORS = _ANY_LANE | {Place.CONSTANT, loops.Copy, Op.INDEX, Op.LENGTH}
_ON_GROUPS = _ANY_LANE | {Place.GROUP, Op.EXCHANGE, Op.UNIFORM}
_ACROSS_LANES = (Op.REDUCE, Op.EXCHANGE, Op.UNIFORM, Op.FIT)
# The statements, kinds of loop, places and sources that may be used directly in a kernel (None),
# under each kind of parallel loop, and in a function.
ALLOWED: dict[object, set[object]] = {
    None: _ON_VECTORS | {Kind.LANES, Kind.ITEMS, Kind.BLOCKS},
    Kind.ITEMS: _ON_GROUPS | {Op.LANE, Kind.TASKS},
    Kind.TASKS: _ON_GROUPS | {Op.LANE, Place.TASK},
    Kind.LANES: _ON_VECTORS | {Place.ROW, loops.Prefetch},
    Kind.BLOCKS: {Kind.THREADS},
    Kind.THREADS: _ON_GROUPS | {Kind.SPREAD, loops.Reduce, loops.Barrier},
    _FUNCTION: {Value},
}
# What may be done to a buffer.
_ACCESSES: dict[Use, set[type]] = {
    Use.READ: {loops.Load},
    Use.WRITE: {loops.Load, loops.Store, loops.Sum},
    Use.UPDATE: {loops.Load, loops.Store},
    Use.SUM: {loops.Sum},
}


class InvalidKernel(Exception):
    """The scheduler made a kernel that breaks a rule."""


def verify_loops(kernel: Kernel) -> None:
    for function in kernel.functions:
        _Scope(set(), _FUNCTION).body(function.body, function.params, [function.result])
    _Scope(set(kernel.arguments), None, kernel.functions).body(kernel.body)
    within = Kind.LANES if kernel.vectors else Kind.THREADS
    for piece in kernel.shared_pieces():
        _Scope(set(piece.buffers), within, kernel.functions, diverged=True).body(piece.body)


def _require(condition: object, statement: Statement, problem: str) -> None:
    if not condition:
        raise InvalidKernel(f"`{Text().heading(statement)}` {problem}")


@dataclasses.dataclass
class _Scope:
    """`known` is shared with the outer scopes, and each takes its own entries out as it ends."""

    known: set[object]
    within: object
    functions: Sequence[loops.Function] = ()
    diverged: bool = False
    _own: list[object] = dataclasses.field(default_factory=list)

    def body(
        self, body: Sequence[Statement], given: Iterable[Value] = (), roots: Iterable[Value] = ()
    ) -> None:
        for x in given:
            self._define(x, x)
        for statement in body:
            self._check(statement)
        for root in roots:
            self._read(root, root)
        self.known.difference_update(self._own)

    def _inside(self, *conditions: Value, kind: Kind = Kind.SERIAL) -> "_Scope":
        diverged = self.diverged or any(x.varying for x in conditions)
        within = self.within if kind in (Kind.SERIAL, Kind.SPREAD) else kind
        return _Scope(self.known, within, self.functions, diverged)

    def _allow(self, x: Statement, feature: object) -> None:
        _require(feature in ALLOWED[self.within], x, f"cannot be used under {self.within}")

    def _read(self, x: Statement, *values: Value | None) -> None:
        for value in filter(None, values):
            _require(value in self.known or value.op is Op.CONST, x, "reads a value out of scope")

    def _define(self, x: Statement, new: Value | Buffer, *sources: Value) -> None:
        _require(new not in self.known, x, "defines something twice")
        if isinstance(new, Value):
            is_uniform = not any(source.varying for source in sources)
            _require(new.varying or is_uniform, x, "takes a varying value as uniform")
        self.known.add(new)
        self._own.append(new)

    def _check(self, x: Statement) -> None:
        self._allow(x, x.kind if isinstance(x, loops.Loop) else type(x))
        match x:
            case Value():
                if x.op.spec.form not in ARITHMETIC or x.op in _ACROSS_LANES:
                    self._allow(x, x.op)
                is_missed = x.op is Op.EXCHANGE and self.diverged and self.within is Kind.THREADS
                _require(not is_missed, x, "may be missed by some threads")
                _require(not (fault := fault_in(x)), x, fault or "")
                self._read(x, *x.args)
                self._define(x, x, *x.args * (x.op is not Op.UNIFORM))
            case loops.Allocate():
                self._allow(x, x.buffer.place)
                self._define(x, x.buffer)
            case loops.Load():
                self._access(x, x.results, None)
                for result in x.results:
                    self._define(x, result, *(term for term, _ in x.offset.terms))
            case loops.Store():
                self._read(x, *x.values)
                self._access(x, x.values, x.mask)
            case loops.Sum():
                self._read(x, x.value)
                self._access(x, [x.value], x.mask)
            case loops.Copy():
                for buffer in (x.to, x.source or x.to):
                    _require(buffer in self.known, x, "uses a buffer out of scope")
                    like = Place.LANE, x.to.dtype, x.to.size
                    _require((buffer.place, buffer.dtype, buffer.size) == like, x, "mixes buffers")
            case loops.Loop():
                self._loop(x)
            case loops.While():
                _require(x.carries[0].variable.dtype == BOOL, x, "tests what is not bool")
                self._carry(x, self._inside(flag := x.carries[0].variable), [], [], flag)
            case loops.If():
                self._read(x, x.condition)
                _require(x.condition.dtype == BOOL, x, "tests what is not bool")
                self._inside(x.condition).body(x.body, roots=[inner for _, inner in x.results])
                for result, inner in x.results:
                    _require(result.dtype == inner.dtype, x, "mixes types")
                    self._define(x, result, inner, *self._parting(x.condition))
            case loops.Reduce():
                self._read(x, x.value)
                _require(not self.diverged, x, "may be missed by some threads")
                _require(x.op in REDUCERS and 0 < x.bits < WARP, x, "cannot reduce so")
                _require(x.result.dtype == x.value.dtype, x, "mixes types")
                self._define(x, x.result, x.value)
            case loops.Barrier():
                _require(not self.diverged, x, "may be missed by some threads")
            case loops.Call():
                self._read(x, *x.args)
                _require(x.function in self.functions, x, "calls a function that the kernel lacks")
                given, wanted = (*x.args, x.result), (*x.function.params, x.function.result)
                _require([v.dtype for v in given] == [v.dtype for v in wanted], x, "mixes types")
                self._define(x, x.result, *x.args)
            case loops.Run():
                _require(self.known.issuperset(x.piece.buffers), x, "uses a buffer out of scope")
            case loops.Piece():
                _require(self.known.issuperset(x.buffers), x, "uses a buffer out of scope")
                _Scope(set(x.buffers), self.within, self.functions, self.diverged).body(x.body)

    def _parting(self, condition: Value | None) -> list[Value]:
        """Threads that a condition sends different ways come back with different results."""
        return [condition] if condition and self.within is Kind.THREADS else []

    def _access(
        self, x: loops.Load | loops.Store | loops.Sum, values: Sequence[Value], mask: Value | None
    ) -> None:
        buffer, offset = x.buffer, x.offset
        self._allow(x, buffer.place)
        self._read(x, mask, *(term for term, _ in offset.terms))
        needs_scope = buffer.place not in (Place.CONSTANT, Place.ROW)
        _require(buffer in self.known or not needs_scope, x, "uses a buffer out of scope")
        _require(type(x) in _ACCESSES[buffer.use], x, f"misuses a buffer that is {buffer.use}")
        _require(not mask or mask.dtype == BOOL, x, "has a mask that is not bool")
        _require(all(v.dtype.kind in "iu" for v, _ in offset.terms), x, "has a bad offset")
        widens = is_half(buffer.real) or (buffer.use is Use.SUM and buffer.real == F64)
        fits = all(v.dtype == buffer.real or (widens and v.dtype == F32) for v in values)
        _require(fits, x, "mixes types")
        if buffer.size is not None and not (offset.terms or getattr(x, "guarded", False)):
            _require(0 <= offset.constant <= buffer.size - len(values), x, "is out of bounds")
        if self.within is Kind.THREADS:
            _require(
                len(values).bit_count() == 1 and offset.divisor % len(values) == 0,
                x,
                "is not aligned",
            )

    def _loop(self, x: loops.Loop) -> None:
        self._read(x, x.count)
        is_lanes, is_serial = x.kind is Kind.LANES, x.kind in (Kind.SERIAL, Kind.SPREAD)
        is_counted = x.kind not in (Kind.LANES, Kind.ITEMS)
        _require(bool(x.index) == bool(x.count) == is_counted, x, "has the wrong index or count")
        _require(is_serial or not x.carries, x, "carries values between steps that run at once")
        is_plain = (x.totals, x.unroll, x.interleave, x.peeled) == ((), 1, 1, False)
        _require(is_lanes or is_plain, x, "has what only a loop over lanes may have")
        if x.index and x.count:
            _require(x.index.dtype == x.count.dtype, x, "mixes types")
            _require(x.index.varying == (x.kind is Kind.THREADS), x, "has a bad index")
            _require(is_serial or x.count.op is Op.CONST, x, "needs a constant count")
        scope = self._inside(*filter(None, [x.count]), kind=x.kind)
        self._carry(x, scope, [x.index] if x.index else [], [t.term for t in x.totals], x.count)
        for total in x.totals:
            _require(total.op in REDUCERS, x, "cannot reduce so")
            _require(total.result.dtype == total.term.dtype, x, "mixes types")
            self._define(x, total.result, total.term)

    def _carry(
        self,
        x: loops.Loop | loops.While,
        scope: "_Scope",
        given: list[Value],
        roots: list[Value],
        condition: Value | None,
    ) -> None:
        self._read(x, *(c.start for c in x.carries))
        variables = [c.variable for c in x.carries]
        scope.body(x.body, given + variables, roots + [c.following for c in x.carries])
        for c in x.carries:
            types = {v.dtype for v in (c.variable, c.start, c.following, c.final)}
            _require(len(types) == 1, x, "changes the type of a carry")
            is_uniform = not (c.start.varying or c.following.varying)
            _require(c.variable.varying or is_uniform, x, "takes a varying value as uniform")
            self._define(x, c.final, c.variable, *self._parting(condition))
