"""The graph's operations on a block, over the few that differ between a GPU and the interpreter."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.gpu.values import bits, like, where
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import F32, MATHS, Op


class Machine(abc.ABC):
    """What runs a kernel. The arguments of each method have one shape."""

    @abc.abstractmethod
    def options(self, warps: int) -> dict[str, Any]:
        """Keywords for `pallas_call`."""

    @abc.abstractmethod
    def load(self, ref: Any, offsets: Array, mask: Array | None) -> Array: ...

    @abc.abstractmethod
    def store(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None: ...

    @abc.abstractmethod
    def barrier(self) -> None:
        """Waits for every thread of the block."""

    @abc.abstractmethod
    def exact(self, op: str, *args: Array) -> Array:
        """A float mul, div, fma, sqrt or round, as IEEE 754 has it and merged with no other."""

    @abc.abstractmethod
    def maths(self, op: str, *args: Array) -> Array:
        """A function of C's maths library."""

    def opaque(self, x: Array) -> Array:
        """A value that the compiler must not rewrite its way through."""
        return x

    def allocation(self, size: int, dtype: np.dtype) -> int:
        """How long a flat array must be for `size` of its elements to be addressed."""
        return size

    def convert(self, x: Array, dtype: np.dtype) -> Array:
        if x.dtype == dtype:
            return x
        return self.opaque(lax.convert_element_type(x, dtype))

    def apply(self, node: Node, *args: Array) -> Array:
        """The value of a node that needs nothing but its arguments."""
        if node.op in CONVERSIONS:
            return CONVERSIONS[node.op](self, node, *args)
        if node.dtype.kind == "f" and node.op in ON_FLOATS:
            return ON_FLOATS[node.op](self, *args)
        return PLAIN[node.op](*args)


def _on_sign(operation: Callable[[Array, Array], Array], x: Array) -> Array:
    """Triton negates as 0 - x, which gives +0 for +0."""
    word = bits(x)
    return lax.bitcast_convert_type(operation(word, like(word, np.iinfo(word.dtype).min)), x.dtype)


def negated(x: Array) -> Array:
    return _on_sign(lax.bitwise_xor, x)


def magnitude(x: Array) -> Array:
    return _on_sign(lambda word, sign: lax.bitwise_and(word, lax.bitwise_not(sign)), x)


def _extreme(
    beats: Callable[..., Array], merge: Callable[..., Array], m: Machine, a: Array, b: Array
) -> Array:
    """Triton's max and min drop NaN. Equal values differ in the sign of zero at most."""
    winner = lax.select(lax.bitwise_or(beats(a, b), lax.ne(a, a)), a, b)
    tie = lax.bitcast_convert_type(merge(bits(a), bits(b)), a.dtype)
    return lax.select(lax.eq(a, b), tie, winner)


def _rsqrt(m: Machine, x: Array) -> Array:
    return m.exact("div", like(x, 1), m.exact("sqrt", x))


def _logistic(m: Machine, x: Array) -> Array:
    """The exponent is never positive, so the far left keeps its digits."""
    small = m.maths("exp", negated(magnitude(x)))
    return m.exact("div", where(lax.lt(x, like(x, 0)), small, 1), lax.add(like(x, 1), small))


def _log2(m: Machine, x: Array) -> Array:
    """Exact at powers of two, because only a factor near 1 goes through the logarithm."""
    info = np.finfo(x.dtype)
    tiny = lax.lt(x, like(x, info.smallest_normal))
    word = bits(m.exact("mul", x, where(tiny, like(x, 2.0**info.nmant), 1)))
    point = like(word, info.nmant)
    exponent = lax.shift_right_arithmetic(lax.sub(word, bits(like(x, math.sqrt(0.5)))), point)
    factor = lax.bitcast_convert_type(lax.sub(word, lax.shift_left(exponent, point)), x.dtype)
    whole = lax.convert_element_type(lax.sub(exponent, where(tiny, point, 0)), x.dtype)
    ordinary = lax.bitwise_and(lax.gt(x, like(x, 0)), lax.lt(x, like(x, np.inf)))
    logarithm = m.maths("log", lax.select(ordinary, factor, x))
    return m.exact("fma", logarithm, like(x, math.log2(math.e)), whole)


def _integer_abs(x: Array) -> Array:
    return lax.select(lax.lt(x, like(x, 0)), _integer_neg(x), x)


def _integer_neg(x: Array) -> Array:
    return lax.sub(like(x, 0), x)


def _shift_right(x: Array, count: Array) -> Array:
    shift = lax.shift_right_arithmetic if x.dtype.kind == "i" else lax.shift_right_logical
    return shift(x, count)


def _by_method(method: str, op: Op) -> Callable[..., Array]:
    """`exact` and `maths` know their functions by their names in C."""
    return lambda m, *args: getattr(m, method)(repr(op), *args)


# With `lanes.EVALUATED`, these have every operation.
CONVERSIONS: dict[Op, Callable[[Machine, Node, Array], Array]] = {
    Op.CAST: lambda m, node, x: m.convert(x, node.dtype),
    Op.BITCAST: lambda m, node, x: lax.bitcast_convert_type(x, node.dtype),
    Op.TO_HALF: lambda m, node, x: lax.bitcast_convert_type(m.convert(x, node.attr), node.dtype),
    Op.FROM_HALF: lambda m, node, x: m.convert(lax.bitcast_convert_type(x, node.attr), F32),
}
ON_FLOATS: dict[Op, Callable[..., Array]] = {
    **{op: _by_method("maths", op) for op in MATHS.values()},
    **{op: _by_method("exact", op) for op in (Op.MUL, Op.DIV, Op.FMA, Op.SQRT, Op.ROUND)},
    Op.NEG: lambda m, x: negated(x),
    Op.ABS: lambda m, x: magnitude(x),
    Op.MAX: functools.partial(_extreme, lax.gt, lax.bitwise_and),
    Op.MIN: functools.partial(_extreme, lax.lt, lax.bitwise_or),
    Op.RSQRT: _rsqrt,
    Op.LOGISTIC: _logistic,
    Op.LOG2: _log2,
}
PLAIN: dict[Op, Callable[..., Array]] = {
    Op.ADD: lax.add,
    Op.SUB: lax.sub,
    Op.MUL: lax.mul,
    Op.DIV: lax.div,
    Op.MAX: lax.max,
    Op.MIN: lax.min,
    Op.NEG: _integer_neg,
    Op.ABS: _integer_abs,
    Op.AND: lax.bitwise_and,
    Op.OR: lax.bitwise_or,
    Op.XOR: lax.bitwise_xor,
    Op.NOT: lambda x: lax.bitwise_xor(x, like(x, -1)),
    Op.SHL: lax.shift_left,
    Op.SHR: _shift_right,
    Op.EQ: lax.eq,
    Op.NE: lax.ne,
    Op.LT: lax.lt,
    Op.LE: lax.le,
    Op.SELECT: lax.select,
}
