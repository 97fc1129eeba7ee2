"""Pallas's Triton back end as a machine, with every workaround that it needs.

JAX has deprecated it, so no other file knows its ways. It is imported only when a kernel lowers for
CUDA: the interpreter runs these same workarounds, and must outlive it.
"""

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxkern.errors import UnsupportedHere
from jaxkern.gpu.folds import anywhere
from jaxkern.gpu.machine import Machine, T
from jaxkern.gpu.values import bits, like, where, word
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.ops import BOOL, F32, I32, MATHS, Op

# XLA compiles Triton from this compute capability on.
_AMPERE = 80
# Triton's own division and square root are approximate, and it has no rounding to even. An explicit
# rounding mode also keeps both LLVM and ptxas from contracting a product into a sum.
_INSTRUCTIONS = {
    "mul": "mul.rn.{0}",
    "div": "div.rn.{0}",
    "fma": "fma.rn.{0}",
    "sqrt": "sqrt.rn.{0}",
    "round": "cvt.rni.{0}.{0}",
}


class Triton(Machine):
    @functools.cached_property
    def _api(self) -> Any:
        try:
            with self.quiet():
                return importlib.import_module("jax.experimental.pallas.triton")
        except ImportError:
            raise UnsupportedHere(
                f"JAX {jax.__version__} has no Triton back end for Pallas", "install an older JAX"
            ) from None

    def check_devices(self, devices: Sequence[Any]) -> None:
        capabilities = [round(10 * float(x.compute_capability)) for x in devices]
        is_known = True
        # From JAX 0.11 Pallas goes by the name of the device, whatever XLA compiles for.
        if hasattr(self._api, "get_gpu_info"):
            try:
                capabilities.append(self._api.get_gpu_info().compute_capability)
            except ValueError:
                is_known = False
        if (oldest := min(capabilities, default=_AMPERE)) < _AMPERE:
            raise UnsupportedHere(
                f"the GPU has compute capability {oldest / 10}, which XLA compiles no Triton for",
                "use an Ampere GPU (8.0) or a later one",
            )
        if not is_known:
            raise UnsupportedHere(
                "Pallas does not know JAX's default device as a GPU",
                "make an Ampere or later GPU the default device, or name one in an AbstractDevice",
            )

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Triton backend is deprecated", DeprecationWarning)
            yield

    def options(self, warps: int) -> dict[str, Any]:
        # More stages would route loads through shared memory, which only a matrix product needs.
        return {"compiler_params": self._api.CompilerParams(num_warps=warps, num_stages=1)}

    def allocation(self, size: int, dtype: np.dtype) -> int:
        """Pallas cuts offsets to 32 signed bits unless the array has more than 2**32 bytes."""
        return 2**32 + 16 if size > 2**31 and size * dtype.itemsize <= 2**32 else size

    def load(self, ref: Any, offsets: Array, mask: Array | None) -> Array:
        other = None if mask is None else lax.broadcast(np.zeros((), ref.dtype), offsets.shape)
        return self._api.load(ref.at[offsets], mask=mask, other=other)

    def store(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None:
        self._api.store(ref.at[offsets], value, mask=mask)

    def add(self, ref: Any, offsets: Array, mask: Array | None, value: Array) -> None:
        self._api.atomic_add(ref, (offsets,), value, mask=mask)

    def barrier(self) -> None:
        self._api.debug_barrier()

    def repeat(self, test: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
        """Triton can crash if only the test reads a carry, unless that is a scalar and the last."""

        def tested(carry: T) -> tuple[T, Array]:
            return carry, test(carry)

        return lax.while_loop(lambda x: x[1], lambda x: tested(step(x[0])), tested(start))[0]

    def constant(self, shape: Shape, value: np.generic) -> Array:
        return _literal(shape, value)

    def convert(self, x: Array, dtype: np.dtype) -> Array:
        return x if x.dtype == dtype else lax.convert_element_type(x, dtype)

    def apply(self, node: Node, *args: Array) -> Array:
        if node.op in CONVERSIONS:
            return CONVERSIONS[node.op](self, node, *args)
        if node.dtype.kind == "f" and node.op in ON_FLOATS:
            return ON_FLOATS[node.op](self, *args)
        return PLAIN[node.op](*args)

    def to_keys(self, op: Op, x: Array) -> Array:
        """Triton cannot reduce bool, and its float max and min drop NaN. Both become integers.

        A float's key sorts as it does, with NaN at the end that wins. That takes one reduction,
        where a separate search for NaN would take two.
        """
        if x.dtype.kind == "f" and op is not Op.ADD:
            limits = np.iinfo(word(x.dtype))
            return where(lax.eq(x, x), _flip(bits(x)), limits.max if op is Op.MAX else limits.min)
        return lax.convert_element_type(x, I32) if x.dtype == BOOL else x

    def from_keys(self, op: Op, keys: Array, dtype: np.dtype) -> Array:
        if dtype.kind == "f" and op is not Op.ADD:
            return lax.bitcast_convert_type(_flip(keys), dtype)
        return lax.ne(keys, np.int32(0)) if dtype == BOOL else keys

    def exact(self, op: str, *args: Array) -> Array:
        """A float mul, div, fma, sqrt or round, as IEEE 754 has it and merged with no other."""
        first = args[0]
        kind, register = ("f32", "f") if first.dtype == np.float32 else ("f64", "d")
        operands = ", ".join(f"${i}" for i in range(len(args) + 1))
        (result,) = self._api.elementwise_inline_asm(
            f"{_INSTRUCTIONS[op].format(kind)} {operands};",
            args=args,
            constraints="=" + ",".join([register] * (len(args) + 1)),
            pack=1,
            result_shape_dtypes=[jax.ShapeDtypeStruct(first.shape, first.dtype)],
        )
        return result

    def maths(self, op: str, *args: Array) -> Array:
        """A function of C's maths library. Pallas lowers all but fmod to NVIDIA's libdevice."""
        return fmod(self, *args) if op == "fmod" else getattr(lax, op)(*args)


def _literal(shape: Shape, value: Any) -> Array:
    """Triton's own lose NaN payloads and large unsigned values."""
    if value.dtype.kind == "u" or (value.dtype.kind == "f" and not np.isfinite(value)):
        return lax.bitcast_convert_type(_literal(shape, value.view(word(value.dtype))), value.dtype)
    return lax.broadcast(value, shape)


def _flip(x: Array) -> Array:
    """Between sign-and-magnitude and two's complement order, either way."""
    sign = lax.shift_right_arithmetic(x, like(x, 8 * x.dtype.itemsize - 1))
    return lax.bitwise_xor(x, lax.bitwise_and(sign, like(x, np.iinfo(x.dtype).max)))


def _on_sign(operation: Callable[[Array, Array], Array], x: Array) -> Array:
    """Triton negates as 0 - x, which gives +0 for +0."""
    sign = like(bits(x), np.iinfo(word(x.dtype)).min)
    return lax.bitcast_convert_type(operation(bits(x), sign), x.dtype)


def _negated(x: Array) -> Array:
    return _on_sign(lax.bitwise_xor, x)


def _magnitude(x: Array) -> Array:
    return _on_sign(lambda whole, sign: lax.bitwise_and(whole, lax.bitwise_not(sign)), x)


def _extreme(
    beats: Callable[..., Array], merge: Callable[..., Array], m: Triton, a: Array, b: Array
) -> Array:
    """Triton's max and min drop NaN. Equal values differ in the sign of zero at most."""
    winner = lax.select(lax.bitwise_or(beats(a, b), lax.ne(a, a)), a, b)
    tie = lax.bitcast_convert_type(merge(bits(a), bits(b)), a.dtype)
    return lax.select(lax.eq(a, b), tie, winner)


def _rsqrt(m: Triton, x: Array) -> Array:
    return m.exact("div", like(x, 1), m.exact("sqrt", x))


def _logistic(m: Triton, x: Array) -> Array:
    """The exponent is never positive, so the far left keeps its digits."""
    small = m.maths("exp", _negated(_magnitude(x)))
    return m.exact("div", where(lax.lt(x, like(x, 0)), small, 1), lax.add(like(x, 1), small))


def _log2(m: Triton, x: Array) -> Array:
    """Exact at powers of two, because only a factor near 1 goes through the logarithm."""
    info = np.finfo(x.dtype)
    tiny = lax.lt(x, like(x, info.smallest_normal))
    scaled = bits(m.exact("mul", x, where(tiny, like(x, 2.0**info.nmant), 1)))
    point = like(scaled, info.nmant)
    exponent = lax.shift_right_arithmetic(lax.sub(scaled, bits(like(x, math.sqrt(0.5)))), point)
    factor = lax.bitcast_convert_type(lax.sub(scaled, lax.shift_left(exponent, point)), x.dtype)
    whole = lax.convert_element_type(lax.sub(exponent, where(tiny, point, 0)), x.dtype)
    ordinary = lax.bitwise_and(lax.gt(x, like(x, 0)), lax.lt(x, like(x, np.inf)))
    logarithm = m.maths("log", lax.select(ordinary, factor, x))
    return m.exact("fma", logarithm, like(x, math.log2(math.e)), whole)


def fmod(m: Triton, x: Array, y: Array) -> Array:
    """Triton's is x - trunc(x / y) * y, which is wrong once the quotient is not exact.

    But whatever integer q the quotient rounds to, x - q * y is a float, so one fma gives it
    exactly. Each such step removes a significand's worth of the quotient's bits.
    """
    size, divisor = _magnitude(x), _magnitude(y)
    defined = lax.bitwise_and(lax.lt(size, like(x, np.inf)), lax.gt(divisor, like(x, 0)))
    # Two factors of this bring the largest quotient, over the least subnormal, into range.
    scale = 2.0 ** (np.finfo(x.dtype).maxexp - 28)

    def unfinished(rest: Array) -> Array:
        return lax.ge(_magnitude(rest), divisor)

    def step(rest: Array, multiple: Array) -> Array:
        quotient = m.exact("round", m.exact("div", rest, multiple))
        return m.exact("fma", _negated(quotient), multiple, rest)

    def scaled_step(rest: Array) -> Array:
        multiple, limit = divisor, m.exact("mul", _magnitude(rest), like(x, 1 / scale))
        for _ in range(2):
            multiple = m.exact("mul", multiple, where(lax.gt(limit, multiple), like(x, scale), 1))
        return lax.select(unfinished(rest), step(rest, multiple), rest)

    rest = where(defined, size, np.nan)
    # Most quotients need one step and no scaling, so the loop is seldom entered.
    first = step(rest, divisor)
    usable = lax.bitwise_and(unfinished(rest), lax.lt(_magnitude(first), divisor))
    rest = lax.select(usable, first, rest)
    rest = m.repeat(lambda rest: anywhere(m, unfinished(rest)), scaled_step, rest)
    rest = _magnitude(lax.select(lax.lt(rest, like(x, 0)), lax.add(rest, divisor), rest))
    sign = lax.bitwise_xor(bits(x), bits(size))
    return lax.bitcast_convert_type(lax.bitwise_or(bits(rest), sign), x.dtype)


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
CONVERSIONS: dict[Op, Callable[[Triton, Node, Array], Array]] = {
    Op.CAST: lambda m, node, x: m.convert(x, node.dtype),
    Op.BITCAST: lambda m, node, x: lax.bitcast_convert_type(x, node.dtype),
    Op.TO_HALF: lambda m, node, x: lax.bitcast_convert_type(m.convert(x, node.attr), node.dtype),
    Op.FROM_HALF: lambda m, node, x: m.convert(lax.bitcast_convert_type(x, node.attr), F32),
}
ON_FLOATS: dict[Op, Callable[..., Array]] = {
    **{op: _by_method("maths", op) for op in MATHS.values()},
    **{op: _by_method("exact", op) for op in (Op.MUL, Op.DIV, Op.FMA, Op.SQRT, Op.ROUND)},
    Op.NEG: lambda m, x: _negated(x),
    Op.ABS: lambda m, x: _magnitude(x),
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
    Op.NOT: lambda x: lax.bitwise_xor(x, _literal(x.shape, np.array(-1).astype(x.dtype)[()])),
    Op.SHL: lax.shift_left,
    Op.SHR: _shift_right,
    Op.EQ: lax.eq,
    Op.NE: lax.ne,
    Op.LT: lax.lt,
    Op.LE: lax.le,
    Op.SELECT: lax.select,
}
