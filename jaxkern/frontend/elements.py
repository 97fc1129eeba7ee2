"""One entry of an array, as nodes, and operations on it with XLA's meaning at the edges."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.errors import Unsupported
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import BOOL, F32, Op

HALVES = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))

# JAX's type for a key of its default generator, and the one that stands for it in a `Var`.
THREEFRY = jax.random.key_dtype("threefry2x32")
KEY = np.dtype([("first", np.uint32), ("second", np.uint32)])

_LANES: dict[Any, np.dtype] = {
    **{
        np.dtype(x): np.dtype(x)
        for x in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
    },
    **dict.fromkeys([*HALVES, np.dtype(np.complex64)], F32),
    np.dtype(np.complex128): np.dtype(np.float64),
    KEY: np.dtype(np.uint32),
    # The tangent of an integer, which holds nothing.
    jax.dtypes.float0: BOOL,
}


@dataclasses.dataclass(frozen=True)
class Pair:
    """A complex number, the two words of a key, or an extreme with its position."""

    real: Node
    imag: Node


Element = Node | Pair


def own_dtype(dtype: Any) -> Any:
    return KEY if dtype == THREEFRY else dtype


def lane_dtype(dtype: Any) -> np.dtype:
    """The type of the nodes that hold an element of this dtype."""
    if dtype in _LANES:
        return _LANES[dtype]
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise Unsupported(
            f"it uses random keys of the type {dtype}", "use the default, threefry2x32"
        )
    raise Unsupported(f"it uses the dtype {dtype}", "cast to a standard dtype outside it")


def is_half(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype in HALVES


def part_count(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" or dtype == KEY else 1


def parts(element: Element) -> tuple[Node, ...]:
    return (element.real, element.imag) if type(element) is Pair else (element,)  # type: ignore[return-value]


def from_parts(nodes: Iterable[Node]) -> Element:
    first, *rest = nodes
    return Pair(first, *rest) if rest else first


def partwise(function: Callable[..., Node], *elements: Element) -> Element:
    return from_parts(map(function, *map(parts, elements)))


def constant(b: Builder, value: Any, dtype: np.dtype) -> Element:
    lane = lane_dtype(dtype)
    if dtype == jax.dtypes.float0:
        return b.false
    if dtype == KEY:
        words = value.tolist() if getattr(value, "dtype", None) == KEY else (value, value)
        return from_parts(b.const(word, lane) for word in words)
    with np.errstate(all="ignore"):
        value = np.asarray(value).astype(dtype)
    if dtype.kind == "c":
        return Pair(b.const(value.real, lane), b.const(value.imag, lane))
    return b.const(value, lane)


def binary(b: Builder, op: Op, x: Node, y: Node) -> Node:
    """A graph operation, with its forms for bool."""
    if x.dtype != BOOL or op in (Op.AND, Op.OR, Op.XOR):
        return b(op, x, y)
    if op in (Op.LT, Op.LE):
        return b(Op.AND if op is Op.LT else Op.OR, b(Op.NOT, x), y)
    if op in (Op.EQ, Op.NE):
        return b(Op.XOR, x, y) if op is Op.NE else b(Op.NOT, b(Op.XOR, x, y))
    return b(on_bool(op), x, y)


def on_bool(op: Op) -> Op:
    return {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}.get(op, op)


def add(b: Builder, x: Element, y: Element) -> Element:
    return partwise(lambda p, q: binary(b, Op.ADD, p, q), x, y)


def choose(b: Builder, mask: Node, yes: Element, no: Element) -> Element:
    return partwise(lambda y, n: b.select(mask, y, n), yes, no)


def reaches(b: Builder, which: Node, case: int) -> Node:
    """Whether a selector is at least this case."""
    # lax.cond passes its predicate through an integer.
    if which.op is Op.CAST and which.args[0].dtype == BOOL:
        which = which.args[0]
    if which.dtype == BOOL:
        return which if case == 1 else b.false
    return b(Op.LE, b.const(case, which.dtype), which)


def select_n(b: Builder, which: Node, *cases: Element) -> Element:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = choose(b, reaches(b, which, i), case, result)
    return result


def rounded(b: Builder, x: Node, half: np.dtype) -> Node:
    """The float32 that is `x` rounded to a half type."""
    if x.op is Op.CONST:
        return b.const(b.const(x.attr, half).attr, F32)
    return b.node(Op.FROM_HALF, F32, b.half_bits(x, half), attr=half)


def _saturate(b: Builder, x: Node, dtype: np.dtype) -> Node:
    limits = np.iinfo(dtype)
    low, high = b.const(float(limits.min), x.dtype), b.const(float(limits.max + 1), x.dtype)
    inside = b(Op.AND, b(Op.LE, low, x), b(Op.LT, x, high))
    result = b.cast(b.select(inside, x, b.const(0, x.dtype)), dtype)
    result = b.select(b(Op.LT, x, low), b.const(limits.min, dtype), result)
    return b.select(b(Op.LE, high, x), b.const(limits.max, dtype), result)


def convert(b: Builder, x: Element, dtype: np.dtype) -> Element:
    """A cast. A half type is float32 here: `Var.rounds` says where it is rounded."""
    lane = lane_dtype(dtype)
    real, *imag = parts(x)
    if dtype.kind == "c":
        return Pair(b.cast(real, lane), b.cast(imag[0], lane) if imag else b.const(0, lane))
    if lane == BOOL and real.dtype != BOOL:
        return b(Op.OR, b(Op.NE, real, 0), b(Op.NE, imag[0], 0) if imag else False)
    if dtype.kind in "iu" and real.dtype.kind == "f":
        return _saturate(b, real, dtype)
    return b.cast(real, lane)
