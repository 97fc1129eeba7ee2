"""The C++ text of one value of the loop IR."""

import math

import jax.numpy as jnp
import numpy as np

from jaxkern.ir.loops import Value
from jaxkern.ir.ops import BOOL, MATHS, Op

_SPECIAL_TYPES = {BOOL: "pred", np.dtype(jnp.bfloat16): "bf16"}

_INSTRUCTIONS = {
    Op.FLOOR: "round<kDown>({0})",
    Op.CEIL: "round<kUp>({0})",
    Op.ROUND: "round<kNearestEven>({0})",
    Op.SQRT: "sqrt({0})",
}
# These are in kernel/math.h.
LIBRARY = frozenset(MATHS.values()) - _INSTRUCTIONS.keys()
EXPRESSIONS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "divide({0}, {1})",
    Op.NEG: "-{0}",
    Op.ABS: "abs({0})",
    Op.MAX: "maximum({0}, {1})",
    Op.MIN: "minimum({0}, {1})",
    Op.FMA: "fma({0}, {1}, {2})",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.NOT: "~{0}",
    Op.SHL: "{0} << {1}",
    Op.SHR: "{0} >> {1}",
    Op.EQ: "to_mask<Mask>({0} == {1})",
    Op.NE: "to_mask<Mask>({0} != {1})",
    Op.LT: "to_mask<Mask>({0} < {1})",
    Op.LE: "to_mask<Mask>({0} <= {1})",
    Op.SELECT: "where({0}, {1}, {2})",
    Op.CAST: "convert<{lane}>({0})",
    Op.BITCAST: "bit_cast<{vector}>({0})",
    Op.TO_HALF: "to_half<{half}>({0})",
    Op.FROM_HALF: "from_half<{half}>({0})",
    Op.INDEX: "at@.index({vector}{{}})",
    Op.LANE: "iota<{vector}>()",
    Op.EXCHANGE: "exchange<{attr}>({0})",
    Op.LENGTH: "row.length({vector}{{}})",
    **_INSTRUCTIONS,
    **{op: "{function}({0})" if op.spec.arity == 1 else "{function}({0}, {1})" for op in LIBRARY},
}


def lane_type(dtype: np.dtype) -> str:
    return _SPECIAL_TYPES.get(dtype) or f"{dtype.kind}{8 * dtype.itemsize}"


def vector_type(dtype: np.dtype) -> str:
    return "Mask" if dtype == BOOL else f"V<{lane_type(dtype)}>"


def literal(value: np.generic) -> str:
    """Exactly this value, as a scalar."""
    if value.dtype == BOOL:
        return "-1" if value else "0"
    if value.dtype.kind in "iu":
        whole = int(value.item())
        return str(whole) if abs(whole) < 2**31 else f"{lane_type(value.dtype)}({whole % 2**64}u)"
    number, suffix = float(value.item()), "f" * (value.dtype == np.float32)
    if math.isfinite(number):
        return f"{value!s}{suffix}"
    # A NaN may be a bit mask that was folded through a bitcast, so its payload counts.
    word = f"u{8 * value.itemsize}({value.view(f'u{value.itemsize}'):#x})"
    return f"bit_cast<{lane_type(value.dtype)}>({word})"


def constant(x: Value) -> str:
    return f"splat<{vector_type(x.dtype)}>({literal(x.attr)})"


def expression(x: Value, args: list[str], shifts: str | None = None) -> str:
    """The text of one of `EXPRESSIONS`, given its arguments, and a shift's count as a scalar."""
    op, lane, vector = x.op, lane_type(x.dtype), vector_type(x.dtype)
    if op is Op.CAST and x.args[0].dtype == BOOL:
        return f"where({args[0]}, splat<{vector}>(1), {vector}{{}})"
    if op in (Op.SHL, Op.SHR) and (shifts or x.args[1].op is Op.CONST):
        args = [args[0], shifts or literal(x.args[1].attr)]
    half = lane_type(x.attr) if isinstance(x.attr, np.dtype) else None
    return EXPRESSIONS[op].format(
        *args, lane=lane, vector=vector, function=repr(op), half=half, attr=x.attr
    )
