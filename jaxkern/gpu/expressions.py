"""The MLIR of one value of the loop IR.

Bool is `i1`, and every other integer is signless: the operation says how to read it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jaxkern.ir.loops import Value
from jaxkern.ir.ops import BOOL, F32, MATHS, Op

_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_FLOAT, _SIGNED, _UNSIGNED = range(3)
# Each row has the operation for those three kinds of number. Bool is unsigned.
_PLAIN = {
    Op.ADD: ("addf", "addi", "addi"),
    Op.SUB: ("subf", "subi", "subi"),
    Op.MUL: ("mulf", "muli", "muli"),
    Op.DIV: (None, "divsi", "divui"),
    Op.MAX: (None, "maxsi", "maxui"),
    Op.MIN: (None, "minsi", "minui"),
    Op.NEG: ("negf", None, None),
    Op.AND: (None, "andi", "andi"),
    Op.OR: (None, "ori", "ori"),
    Op.XOR: (None, "xori", "xori"),
    Op.SHL: (None, "shli", "shli"),
    Op.SHR: (None, "shrsi", "shrui"),
}
_PREDICATES = {
    Op.EQ: ("OEQ", "eq", "eq"),
    Op.NE: ("UNE", "ne", "ne"),
    Op.LT: ("OLT", "slt", "ult"),
    Op.LE: ("OLE", "sle", "ule"),
}
# Mosaic makes float32's `arith.divf` and `math.sqrt` approximate. In JAX 0.10.2 it expands
# `arith.maximumf` to a comparison that takes -0 for +0. It refuses the `llvm` dialect's own forms.
_INTRINSICS = {
    Op.DIV: "llvm.nvvm.div.rn.{letter}",
    Op.SQRT: "llvm.nvvm.sqrt.rn.{letter}",
    Op.MAX: "llvm.maximum.{type}",
    Op.MIN: "llvm.minimum.{type}",
    Op.FMA: "llvm.fma.{type}",
    Op.ABS: "llvm.fabs.{type}",
    Op.FLOOR: "llvm.floor.{type}",
    Op.CEIL: "llvm.ceil.{type}",
    Op.ROUND: "llvm.roundeven.{type}",
}
# These are called by name. The `math` dialect would declare the same names a second time, and it
# does not work inside a function.
_LIBDEVICE = frozenset(MATHS.values()) - {*_INTRINSICS, Op.RSQRT, Op.LOGISTIC}


def _kind(dtype: np.dtype) -> int:
    return _UNSIGNED if dtype.kind in "bu" else _SIGNED if dtype.kind == "i" else _FLOAT


def type_of(dtype: np.dtype) -> ir.Type:
    if _kind(dtype) == _FLOAT:
        return ir.Type.parse(_FLOATS[dtype.name])
    return ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)


def constant(number: object, dtype: np.dtype) -> ir.Value:
    """Exactly this value. A Python float would quieten a NaN, and an attribute takes only int64."""
    value, word = np.asarray(number).astype(dtype), np.dtype(f"i{dtype.itemsize}")
    if _kind(dtype) != _FLOAT:
        return arith.constant(type_of(dtype), int(value.view(word)))
    if np.isnan(value):
        return arith.bitcast(type_of(dtype), constant(value.view(word), word))
    return arith.constant(type_of(dtype), float(value))


def convert(x: ir.Value, old: np.dtype, new: np.dtype) -> ir.Value:
    """Floats round to nearest even, and are truncated to integers."""
    if old == new or (to := type_of(new)) == x.type:
        return x
    kinds, grows = (_kind(old), _kind(new)), new.itemsize > old.itemsize or old == BOOL
    if kinds == (_FLOAT, _FLOAT):
        return (arith.extf if grows else arith.truncf)(to, x)
    if _FLOAT not in kinds:
        return (arith.trunci if not grows else arith.extsi if kinds[0] == _SIGNED else arith.extui)(
            to, x
        )
    if kinds[0] == _FLOAT:
        return (arith.fptosi if _SIGNED in kinds else arith.fptoui)(to, x)
    return (arith.sitofp if _SIGNED in kinds else arith.uitofp)(to, x)


def enclosing(*names: str) -> ir.Operation:
    """The nearest operation of such a name around the insertion point."""
    op = ir.InsertionPoint.current.block.owner.operation
    while op.name not in names:
        op = op.parent
    return op


def declare(
    name: str, result: ir.Type, params: Sequence[ir.Type], **options: object
) -> llvm.LLVMFuncOp:
    """A function of the enclosing module."""
    signature = ir.Type.parse(f"!llvm.func<{result} ({', '.join(map(str, params))})>")
    with ir.InsertionPoint.at_block_begin(enclosing("builtin.module").regions[0].blocks[0]):
        return llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature), **options)


def _libdevice(op: Op, dtype: np.dtype, args: Sequence[ir.Value]) -> ir.Value:
    name = f"__nv_{op!r}{'f' * (dtype == F32)}"
    if name not in ir.SymbolTable(enclosing("builtin.module")):
        declare(name, args[0].type, [x.type for x in args])
    return llvm.call(args[0].type, args, [], [], callee=name)


def apply(op: Op, dtype: np.dtype, *args: ir.Value) -> ir.Value:
    """An operation whose arguments are all of `dtype`."""
    kind = _kind(dtype)
    if op in _PLAIN and (name := _PLAIN[op][kind]):
        return getattr(arith, name)(*args)
    if op in _PREDICATES and kind == _FLOAT:
        return arith.cmpf(getattr(arith.CmpFPredicate, _PREDICATES[op][kind]), *args)
    if op in _PREDICATES:
        return arith.cmpi(getattr(arith.CmpIPredicate, _PREDICATES[op][kind]), *args)
    if op in _INTRINSICS and kind == _FLOAT:
        name = _INTRINSICS[op].format(type=args[0].type, letter="f" if dtype == F32 else "d")
        return llvm.call_intrinsic(args[0].type, name, args, [], [])
    if op in _LIBDEVICE:
        return _libdevice(op, dtype, args)
    return _COMPOSED[op](dtype, *args)


def _logistic(dtype: np.dtype, x: ir.Value) -> ir.Value:
    """The exponent is never positive, so the far left keeps its digits."""
    one = constant(1, dtype)
    small = apply(Op.EXP, dtype, apply(Op.NEG, dtype, apply(Op.ABS, dtype, x)))
    top = arith.select(apply(Op.LT, dtype, x, constant(0, dtype)), small, one)
    return apply(Op.DIV, dtype, top, apply(Op.ADD, dtype, one, small))


_COMPOSED: dict[Op, Callable[..., ir.Value]] = {
    Op.NEG: lambda t, x: arith.subi(constant(0, t), x),
    Op.ABS: lambda t, x: arith.maxsi(x, apply(Op.NEG, t, x)) if t.kind == "i" else x,
    Op.NOT: lambda t, x: arith.xori(x, constant(-1, t)),
    Op.RSQRT: lambda t, x: apply(Op.DIV, t, constant(1, t), apply(Op.SQRT, t, x)),
    Op.LOGISTIC: _logistic,
}


def expression(x: Value, args: Sequence[ir.Value]) -> ir.Value:
    old = x.args[0].dtype
    match x.op:
        case Op.SELECT:
            return arith.select(*args)
        case Op.CAST:
            return convert(args[0], old, x.dtype)
        case Op.BITCAST:
            return arith.bitcast(type_of(x.dtype), args[0])
        case Op.TO_HALF:
            return arith.bitcast(type_of(x.dtype), convert(args[0], old, x.attr))
        case Op.FROM_HALF:
            return convert(arith.bitcast(type_of(x.attr), args[0]), x.attr, x.dtype)
    return apply(x.op, old, *args)
