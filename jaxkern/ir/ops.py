"""The graph's operations: the one place for each one's arity, types, cost and folding.

A scalar is bool, an integer, float32 or float64. Half types exist only in memory, and a complex
value is two nodes. The front end puts the guards against traps in the graph, so each operation
may assume what its comment says.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from jaxkern.ir.attributes import Entry, Nest, Part, Region, Table

BOOL = np.dtype(bool)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
I32 = np.dtype(np.int32)
I64 = np.dtype(np.int64)
U8 = np.dtype(np.uint8)
U16 = np.dtype(np.uint16)
U32 = np.dtype(np.uint32)


class Form(enum.Enum):
    """How an operation's arguments and result are typed."""

    SOURCE = enum.auto()  # No arguments.
    SAME = enum.auto()  # The arguments and the result are scalars of one type.
    COMPARE = enum.auto()  # Scalars of one type give bool.
    SELECT = enum.auto()
    CONVERT = enum.auto()  # One scalar gives a scalar of another type.
    READ = enum.auto()  # (buffer, *index) gives a scalar.
    WRITE = enum.auto()  # (buffer, mask, value, *index) gives a new buffer.
    REGION = enum.auto()  # See `Region`.
    GET = enum.auto()
    CALL = enum.auto()


# These make a scalar of scalars.
ARITHMETIC = (Form.SAME, Form.COMPARE, Form.SELECT, Form.CONVERT)


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What is known of an operation.

    Attributes:
      arity: None if the number of arguments varies.
      kinds: the NumPy kinds that its values may have; for a conversion, those of the result.
      cost: rough vector instructions. It steers caching, unrolling and the size of a thread's task.
      fold: gives the same bits from NumPy scalars as any back end would.
      attribute: the type of its nodes' `attr`.
    """

    form: Form
    arity: int | None
    kinds: str = "biuf"
    cost: int = 1
    fold: Callable[..., Any] | None = None
    attribute: type = NoneType
    is_maths: bool = False


def _source(attribute: type = NoneType, kinds: str = "biuf", cost: int = 0) -> Spec:
    return Spec(Form.SOURCE, 0, kinds, cost, attribute=attribute)


def _maths(cost: int, arity: int = 1, fold: Callable[..., Any] | None = None) -> Spec:
    """A function of floats, as in C."""
    return Spec(Form.SAME, arity, "f", cost, fold, is_maths=True)


def _divide(x: Any, y: Any) -> Any:
    return np.divide(x, y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _extreme(choose: Callable[..., Any], zeros: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: zeros(x, y) if x == 0 and y == 0 else choose(x, y)


class Op(enum.Enum):
    CONST = _source(np.generic)
    INPUT = _source(Part, cost=1)  # An operand: a scalar, or a buffer that is only read.
    INDEX = _source(kinds="i", cost=1)  # The position in the row.
    LENGTH = _source(kinds="iuf")  # The row's length.
    PARAM = _source(int)
    LANE = _source(int, "i")  # Which one of a group of so many lanes this is.

    # Integers wrap.
    ADD = Spec(Form.SAME, 2, "iuf", fold=np.add)
    SUB = Spec(Form.SAME, 2, "iuf", fold=np.subtract)
    MUL = Spec(Form.SAME, 2, "iuf", fold=np.multiply)
    NEG = Spec(Form.SAME, 1, "iuf", fold=np.negative)
    ABS = Spec(Form.SAME, 1, "iuf", fold=np.abs)
    # An integer quotient is truncated, and is never by 0, nor the minimum by -1.
    DIV = Spec(Form.SAME, 2, "iuf", 8, _divide)
    # NaN wins, and -0 is less than +0.
    MAX = Spec(Form.SAME, 2, "iuf", 4, _extreme(np.maximum, np.add))
    MIN = Spec(Form.SAME, 2, "iuf", 4, _extreme(np.minimum, lambda x, y: -(-x - y)))
    FMA = Spec(Form.SAME, 3, "f")  # May round once or twice.

    AND = Spec(Form.SAME, 2, "biu", fold=np.bitwise_and)
    OR = Spec(Form.SAME, 2, "biu", fold=np.bitwise_or)
    XOR = Spec(Form.SAME, 2, "biu", fold=np.bitwise_xor)
    NOT = Spec(Form.SAME, 1, "biu", fold=np.invert)
    # The count is in range. SHR is arithmetic on signed types.
    SHL = Spec(Form.SAME, 2, "iu", fold=np.left_shift)
    SHR = Spec(Form.SAME, 2, "iu", fold=np.right_shift)

    EQ = Spec(Form.COMPARE, 2, "iuf", fold=np.equal)
    NE = Spec(Form.COMPARE, 2, "iuf", fold=np.not_equal)
    LT = Spec(Form.COMPARE, 2, "iuf", fold=np.less)
    LE = Spec(Form.COMPARE, 2, "iuf", fold=np.less_equal)
    SELECT = Spec(Form.SELECT, 3, "iuf")  # (mask, yes, no)

    CAST = Spec(Form.CONVERT, 1, "iuf")  # A float that is cast to an integer is in range.
    BITCAST = Spec(Form.CONVERT, 1, "iuf", 0)
    # A float32, rounded to the uint16 bits of the half type in `attr`; and back.
    TO_HALF = Spec(Form.CONVERT, 1, "u", attribute=np.dtype)
    FROM_HALF = Spec(Form.CONVERT, 1, "f", attribute=np.dtype)

    FLOOR = _maths(1, fold=np.floor)
    CEIL = _maths(1, fold=np.ceil)
    ROUND = _maths(1, fold=np.rint)  # To nearest even.
    SQRT = _maths(10, fold=np.sqrt)
    RSQRT = _maths(10)
    EXP = _maths(16)
    EXP2 = _maths(16)
    LOG = _maths(16)
    LOG2 = _maths(16)
    EXPM1 = _maths(24)
    LOG1P = _maths(24)
    TANH = _maths(24)
    LOGISTIC = _maths(24)
    SIN = _maths(24)
    COS = _maths(24)
    FMOD = _maths(24, 2)
    TAN = _maths(32)
    ASIN = _maths(32)
    ACOS = _maths(32)
    ATAN = _maths(32)
    ATAN2 = _maths(32, 2)
    SINH = _maths(32)
    COSH = _maths(32)
    CBRT = _maths(32)
    ASINH = _maths(56)
    ACOSH = _maths(56)
    ATANH = _maths(56)
    POW = _maths(56, 2)

    # (position, last): the position if it is from 0 to `last`. Otherwise any that is, as nothing
    # that is read there is used. `attr` is the furthest that it may be out of range.
    FIT = Spec(Form.SAME, 2, "i", attribute=int)
    # The value of the lane whose number differs in the bits of `attr`. Every lane must take part.
    EXCHANGE = Spec(Form.SAME, 1, attribute=int)
    UNIFORM = Spec(Form.SAME, 1, cost=0)  # A value that is known to be the same in all lanes.

    # Over the row, by the operation in `attr`, which is one of `REDUCERS`. Never in a region.
    REDUCE = Spec(Form.SAME, 1, attribute=enum.Enum)

    # Buffers are values: a write gives a new one, and `memory.py` finds where that can be in place.
    # An index is int32 and in range, also in lanes whose mask is off.
    TABLE = _source(Table)
    EMPTY = _source()
    ZEROS = _source()
    LOAD = Spec(Form.READ, None, cost=4)
    # (*index): an entry of an array of any kind. Only a `Formula` has these, and no graph.
    ENTRY = Spec(Form.READ, None, cost=4, attribute=Entry)
    STORE = Spec(Form.WRITE, None, cost=4)
    ACCUMULATE = Spec(Form.WRITE, None, "iuf", cost=4)

    FOR = Spec(Form.REGION, None, cost=0, attribute=Region)
    WHILE = Spec(Form.REGION, None, cost=0, attribute=Region)
    WHEN = Spec(Form.REGION, None, cost=0, attribute=Region)
    NEST = Spec(Form.REGION, None, cost=0, attribute=Nest)
    GET = Spec(Form.GET, 1, cost=0, attribute=int)  # A region's result, by its position.
    # Runs a graph of scalars, which is its attribute. That uses no memory, and gives its `RESULT`s.
    CALL = Spec(Form.CALL, None, cost=0, attribute=object)
    RESULT = Spec(Form.CALL, 1, cost=1, attribute=int)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    # Enum's own hashes the name, in Python, and each new node is looked up by its operation.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.name.lower()


MATHS = {op.name.lower(): op for op in Op if op.spec.is_maths}
REDUCERS = (Op.ADD, Op.MAX, Op.MIN, Op.AND, Op.OR)


@functools.cache
def is_half(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


def identity(op: Op, dtype: np.dtype) -> Any:
    """The value that a reduction starts from."""
    if op in (Op.MAX, Op.MIN) and dtype.kind == "f":
        return -np.inf if op is Op.MAX else np.inf
    if op in (Op.MAX, Op.MIN):
        return np.iinfo(dtype).min if op is Op.MAX else np.iinfo(dtype).max
    return ~dtype.type(0) if op is Op.AND else int(op is Op.MUL)
