"""Makes statements of the loop IR, in order."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxkern.ir.loops import Buffer, Carry, If, Kind, Load, Loop, Statement, Value, While
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import BOOL, F32, Form, Op, is_half

T = TypeVar("T")


def variable(dtype: np.dtype, varying: bool) -> Value:
    """A value for a load, a loop or another such statement to define."""
    return Value(Op.PARAM, dtype, varying=varying)


class Code:
    """Appends to `body`, which is that of the innermost open loop or branch.

    Attributes:
      diverged: whether threads may have gone different ways to get here.
      routines: what has been made of each graph that is called.
    """

    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.diverged = False
        self.routines: dict[Hashable, Any] = {}
        self._constants: dict[Hashable, Value] = {}
        self._made: collections.ChainMap[Hashable, Any] = collections.ChainMap()

    def add(self, statement: Statement) -> None:
        self.body.append(statement)

    def const(self, number: Any, dtype: np.dtype) -> Value:
        number = number if type(number) is dtype.type else np.asarray(number).astype(dtype)[()]
        key = dtype, number.tobytes()
        return self._constants.get(key) or self._constants.setdefault(
            key, Value(Op.CONST, dtype, attr=number)
        )

    def op(self, op: Op, dtype: np.dtype, *args: Value, attr: Any = None) -> Value:
        """An operation exactly as given."""
        varying = op in (Op.INDEX, Op.LANE) or any(x.varying for x in args)
        value = Value(op, dtype, args, attr, op is not Op.UNIFORM and varying)
        self.body.append(value)
        return value

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key, if that is still in scope."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def __call__(self, op: Op, a: Value, b: Value | int) -> Value:
        """Arithmetic on positions. Equal expressions are one value, so equal offsets are equal."""
        b = b if isinstance(b, Value) else self.const(b, a.dtype)
        dtype = BOOL if op.spec.form is Form.COMPARE else a.dtype
        if op.spec.fold and a.op is Op.CONST and b.op is Op.CONST:
            return self.const(op.spec.fold(a.attr, b.attr), dtype)
        if b.op is Op.CONST and b.attr == {Op.ADD: 0, Op.MUL: 1, Op.DIV: 1}.get(op):
            return a
        if a.op is Op.CONST and a.attr == 0 and op is Op.ADD:
            return b
        return self.once((op, a, b), lambda: self.op(op, dtype, a, b))

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self.once((x, dtype), lambda: self.op(Op.CAST, dtype, x))

    def all_of(self, *masks: Value | None) -> Value | None:
        """A mask of None holds everywhere."""
        result = None
        for mask in filter(None, masks):
            result = self(Op.AND, result, mask) if result else mask
        return result

    def where(self, mask: Value | None, x: Value, otherwise: Any) -> Value:
        if not mask:
            return x
        if x.dtype != BOOL:
            return self.op(Op.SELECT, x.dtype, mask, x, self.const(otherwise, x.dtype))
        return self(Op.OR, x, self.op(Op.NOT, BOOL, mask)) if otherwise else self(Op.AND, x, mask)

    def load(self, buffer: Buffer, offset: Offset, varying: bool) -> Value:
        dtype = F32 if is_half(buffer.real) else buffer.real
        self.add(Load((result := variable(dtype, varying),), buffer, offset))
        return result

    @contextlib.contextmanager
    def block(self, *conditions: Value) -> Iterator[list[Statement]]:
        """Opens the body of a statement, which runs as the conditions say."""
        outer = self.body, self.diverged, self._made
        self.body, self._made = [], self._made.new_child()
        self.diverged |= any(x.varying for x in conditions)
        yield self.body
        self.body, self.diverged, self._made = outer

    @contextlib.contextmanager
    def only_if(self, condition: Value | None) -> Iterator[None]:
        if not condition:
            yield
            return
        with self.block(condition) as body:
            yield
        self.add(If(condition, body))

    @contextlib.contextmanager
    def loop(self, kind: Kind, count: Value) -> Iterator[Value]:
        """A loop with no carries. Gives its index."""
        index = variable(count.dtype, kind is Kind.THREADS)
        with self.block(count) as body:
            yield index
        self.add(Loop(kind, body, index, count))

    def carrying(
        self,
        count: Value | None,
        starts: Sequence[Value],
        varying: Sequence[bool],
        step: Callable[..., Sequence[Value]],
        kind: Kind = Kind.SERIAL,
        guess: float | None = None,
    ) -> list[Value]:
        """A serial loop's final carries. `step` maps the index and the carries to the next.

        With no count there is no index, and the loop runs while the first carry holds.
        """
        variables, finals = (
            [variable(x.dtype, flag) for x, flag in zip(starts, varying, strict=True)]
            for _ in range(2)
        )
        index = count and variable(count.dtype, False)
        with self.block(count or variables[0]) as body:
            following = step(index, *variables) if index else step(*variables)
        carries = tuple(map(Carry, variables, starts, following, finals))
        self.add(
            Loop(kind, body, index, count, carries, guess=guess)
            if count
            else While(body, carries, guess)
        )
        return finals
