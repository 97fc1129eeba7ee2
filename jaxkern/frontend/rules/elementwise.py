"""Element-wise primitives that map onto a few graph nodes, with XLA's meaning at the edges."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import axes, elements, merging
from jaxkern.frontend.arrays import Array, Filled
from jaxkern.frontend.elements import Element, Pair, is_half, lane_dtype
from jaxkern.frontend.folding import any_of
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.random import equal_keys
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import CALLBACK, Block, Step, Var
from jaxkern.ir.builder import Builder, is_const
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index
from jaxkern.ir.ops import BOOL, F32, MATHS, U16, Op
from jaxkern.maths import arithmetic

# From (scope, step, *elements) to an element.
Formula = Callable[..., Element]

# No real function that takes `accuracy=` has a greater bound.
_WORST_ULPS = 4


def mapped(
    scope: Scope,
    step: Step,
    args: Sequence[Array],
    function: Callable[..., Sequence[Element]],
    cost: int,
) -> list[Array]:
    """The results of a function of elements, on operands that broadcast."""
    if all(type(x) is Filled for x in args):
        results = function(*(x.element for x in args))  # type: ignore[attr-defined]
        return [Filled(y.shape, y.dtype, x) for y, x in zip(step.outputs, results, strict=True)]
    shape = step.output.shape
    args = [x if x.size == math.prod(shape) else scope.reusable(x) for x in args]

    def entry(x: Array, index: Index) -> Element:
        if x.shape == shape:
            return x.at(index)
        return x.at(tuple(i if n != 1 else 0 for i, n in zip(index, x.shape, strict=False)))

    def entries(index: Index) -> Sequence[Element]:
        return function(*[entry(x, index) for x in args])

    if any(x.name == CALLBACK for body in step.bodies for x in body.every_step()):
        return _checked(scope, step.outputs, entries, cost)
    return scope.arrays(step.outputs, entries, cost)


def _checked(
    scope: Scope, like: Sequence[Var], entries: Callable[[Index], Sequence[Element]], cost: int
) -> list[Array]:
    """Makes every entry's checks now, as a formula may be read too late, or never."""
    b, earlier, shape = scope.b, scope.b.stopped, like[0].shape

    def with_flag(index: Index) -> list[Element]:
        found = entries(index)
        flag, b.stopped = b.stopped, earlier
        return [*found, flag]

    *results, flags = scope.arrays([*like, Var(shape, BOOL)], with_flag, cost)
    b.stopped = b(Op.OR, earlier, any_of(scope, flags))
    return results


def on_elements(scope: Scope, block: Block, args: Sequence[Element]) -> list[Element]:
    """Runs a block of scalars."""
    scalars = [Filled((), var.dtype, x) for var, x in zip(block.inputs, args, strict=True)]
    return [x.at(()) for x in scope.replace(row_length=None, alone=False).run(block, scalars)]


def cost_of(block: Block) -> int:
    return sum(MATHS[x.name].spec.cost if x.name in MATHS else 1 for x in block.every_step())


def passes_on(step: Step) -> Iterator[tuple[Var, Sequence[Var]]]:
    """The sources of a step whose results are values of its operands, up to their sign."""
    return ((y, [x for x in step.inputs if x.dtype == y.dtype]) for y in step.outputs)


def _expander(formula: Formula, cost: int = 1) -> Callable[..., list[Array]]:
    def expand(scope: Scope, step: Step, *args: Array) -> list[Array]:
        return mapped(scope, step, args, lambda *xs: [formula(scope, step, *xs)], cost)

    return expand


def _refuse_tolerance(step: Step) -> str | None:
    """Each function has one form, which is therefore both its default and its most accurate."""
    asked = step.params.get("accuracy")
    if not isinstance(asked, lax.Tolerance):
        return None
    ulps = max(asked.ulps, asked.rtol / np.finfo(lane_dtype(step.output.dtype)).eps)
    return (
        f"it asks {step.name} for an error under {_WORST_ULPS} ULP" if ulps < _WORST_ULPS else None
    )


def elementwise_rule(expand: Callable[..., Any], params: Sequence[str] = (), **fields: Any) -> Rule:
    fields = {"links": axes.broadcast_axes, "refuse": _refuse_tolerance, **fields}
    return Rule(expand, (*params, "accuracy"), is_elementwise=True, **fields)


def _rule(
    name: str, formula: Formula, numbers: Numbers = Numbers.REAL, cost: int = 1, **fields: Any
) -> None:
    fields.setdefault("expand", _expander(formula, cost))
    register(name, elementwise_rule(**fields), numbers)


def _plain(function: Callable[..., Element]) -> Formula:
    return lambda scope, step, *args: function(scope.b, *args)


def _direct(op: Op) -> Formula:
    return lambda scope, step, *args: scope.b(op, *args)


def _binary(op: Op, swap: bool = False) -> Formula:
    return lambda scope, step, x, y: elements.binary(scope.b, op, *((y, x) if swap else (x, y)))


def _integer(kind: str, size_of: np.dtype) -> np.dtype:
    return np.dtype(f"{kind}{size_of.itemsize}")


def _safe_divisor(b: Builder, x: Node, y: Node) -> Node:
    if y.op is Op.CONST and y.attr > 0:
        return y
    traps = b(Op.EQ, y, 0)
    if x.dtype.kind == "i":
        traps = b(Op.OR, traps, b(Op.AND, b(Op.EQ, x, np.iinfo(x.dtype).min), b(Op.EQ, y, -1)))
    return b.select(traps, b.const(1, y.dtype), y)


def _div(scope: Scope, step: Step, x: Node, y: Node) -> Node:
    b = scope.b
    if x.dtype.kind != "f":
        quotient = b(Op.DIV, x, _safe_divisor(b, x, y))
        return b.select(b(Op.EQ, y, 0), b.const(-1, x.dtype), quotient)
    # The same number, but read at run time: one library then serves a mean of every length.
    if scope.row_length and is_const(y, y.dtype.type(scope.row_length)):
        y = b.node(Op.LENGTH, y.dtype)
    return b(Op.DIV, x, y)


def _rem(b: Builder, x: Node, y: Node) -> Node:
    if x.dtype.kind == "f":
        return b(Op.FMOD, x, y)
    return b(Op.SUB, x, b(Op.MUL, b(Op.DIV, x, _safe_divisor(b, x, y)), y))


def _shift(op: Op, kind: str, b: Builder, x: Node, count: Node) -> Node:
    dtype, last = _integer(kind, x.dtype), 8 * x.dtype.itemsize - 1
    fits = b(Op.LE, b.bitcast(count, _integer("u", x.dtype)), last)
    count = b.select(fits, b.bitcast(count, dtype), b.const(last, dtype))
    result = b(op, b.bitcast(x, dtype), count)
    if kind == "u":
        result = b.select(fits, result, b.const(0, dtype))
    return b.bitcast(result, x.dtype)


def _pow(b: Builder, x: Node, y: Node) -> Node:
    result = b(Op.POW, x, b.cast(y, x.dtype))
    if y.dtype.kind == "f":
        return result
    # A large exponent loses its last bit, which decides the sign, on the way to a float.
    word = _integer("i", x.dtype)
    sign = b(Op.AND, b.bitcast(x, word), b(Op.SHL, b.cast(y, word), 8 * word.itemsize - 1))
    return b.bitcast(b(Op.OR, b.bitcast(result, word), sign), x.dtype)


def _bitcast(scope: Scope, step: Step, x: Node) -> Node:
    b, old, new = scope.b, step.inputs[0].dtype, step.output.dtype
    if is_half(old):
        x = b.half_bits(x, old)
    if is_half(new):
        return b.node(Op.FROM_HALF, F32, b.bitcast(x, U16), attr=new)
    return b.bitcast(x, lane_dtype(new))


def _refuse_bitcast(step: Step) -> str | None:
    old, new = step.inputs[0].dtype, step.output.dtype
    fits = old.itemsize == new.itemsize and "b" not in (old.kind, new.kind)
    return None if fits else f"it bitcasts {old} to {new}, a type of another size or kind"


def _convert(scope: Scope, step: Step, x: Array) -> Sequence[Array]:
    dtype = step.output.dtype
    if dtype == x.dtype:
        return [x]
    return mapped(scope, step, [x], lambda x: [elements.convert(scope.b, x, dtype)], 1)


def _exact_cast(step: Step) -> Iterator[tuple[Var, Sequence[Var]]]:
    old, new = step.inputs[0].dtype, step.output.dtype
    if old == new or (new.kind in "fc" and new.itemsize > old.itemsize):
        yield step.output, step.inputs


def cast_first(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """A product with an `out_dtype` casts its operands to that type, and then multiplies."""
    if (dtype := eqn.params.get("out_dtype")) is None:
        return None
    return jaxprs.trace(
        lambda *args: lax.mul(*(lax.convert_element_type(x, dtype) for x in args)),
        [x.aval for x in eqn.invars],
    )


def _half_away(eqn: JaxprEqn) -> ClosedJaxpr | None:
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return None
    return jaxprs.trace(arithmetic.round_away_from_zero, [eqn.invars[0].aval])


def _add(scope: Scope, step: Step, x: Array, y: Array) -> Sequence[Array]:
    if total := merging.added(scope, x, y):
        return [total]
    return _expander(_plain(elements.add))(scope, step, x, y)


def _select(scope: Scope, step: Step, which: Array, *cases: Array) -> Sequence[Array]:
    if isinstance(which, Filled) and len(cases) == 2:
        return [merging.either(scope, elements.reaches(scope.b, which.item(), 1), *cases[::-1])]
    return _expander(_plain(elements.select_n))(scope, step, which, *cases)


def _unchanged(scope: Scope, step: Step, *args: Array) -> Sequence[Array]:
    return args


def _pairs(step: Step) -> Iterator[tuple[Var, Var]]:
    return zip(step.inputs, step.outputs, strict=True)


_UNCHANGED = {
    "copy": (),
    "name": ("name",),
    "stage": (),
    "device_put": ("devices", "srcs", "copy_semantics"),
    "reshard": ("dst_sharding", "concrete_mesh"),
    "random_clone": (),
    "stop_gradient": (),
    "optimization_barrier": (),
}
for _name, _params in _UNCHANGED.items():
    register(
        _name,
        elementwise_rule(
            _unchanged,
            params=_params,
            links=lambda step: (link for pair in _pairs(step) for link in axes.same_axes(*pair)),
            sources=lambda step: ((y, [x]) for x, y in _pairs(step)),
        ),
    )

_ANY = Numbers.ANY
for _name in ("add", "add_any"):
    register(_name, elementwise_rule(_add), _ANY)
register("select_n", elementwise_rule(_select, sources=passes_on), _ANY)
register(
    "convert_element_type",
    elementwise_rule(_convert, params=("new_dtype", "weak_type"), sources=_exact_cast),
)
_rule("real", lambda scope, step, z: z.real, Numbers.COMPLEX, 0)
_rule("imag", lambda scope, step, z: z.imag, Numbers.COMPLEX, 0)
_rule("complex", lambda scope, step, x, y: Pair(x, y), cost=0)
_rule("conj", lambda scope, step, x: Pair(x, scope.b.const(-0.0, x.dtype)), params=("input_dtype",))

for _name, _op in MATHS.items():
    if _op not in (Op.POW, Op.ROUND, Op.FMOD):
        _rule(_name, _direct(_op), cost=_op.spec.cost)
_rule("round", _direct(Op.ROUND), params=("rounding_method",), inline=_half_away)
_rule("pow", _plain(_pow), cost=Op.POW.spec.cost)
_rule("rem", _plain(_rem), cost=Op.FMOD.spec.cost)
_rule("div", _div, cost=Op.DIV.spec.cost)
_rule("mul", _binary(Op.MUL), params=("out_dtype",), inline=cast_first)
for _name in ("fmuladd", "jaxkern_fma"):
    _rule(_name, _direct(Op.FMA))
_rule("not", _direct(Op.NOT))
for _op in (Op.NEG, Op.ABS):
    _rule(repr(_op), _direct(_op), sources=passes_on)
for _op in (Op.MAX, Op.MIN):
    _rule(repr(_op), _binary(_op), cost=_op.spec.cost, sources=passes_on)
for _op in (Op.SUB, Op.AND, Op.OR, Op.XOR, Op.LT, Op.LE):
    _rule(repr(_op), _binary(_op))
for _op in (Op.EQ, Op.NE):
    _rule(repr(_op), _binary(_op), inline=equal_keys)
_rule("gt", _binary(Op.LT, swap=True))
_rule("ge", _binary(Op.LE, swap=True))
_rule("shift_left", _plain(functools.partial(_shift, Op.SHL, "u")))
_rule("shift_right_logical", _plain(functools.partial(_shift, Op.SHR, "u")))
_rule("shift_right_arithmetic", _plain(functools.partial(_shift, Op.SHR, "i")))
_rule(
    "bitcast_convert_type",
    _bitcast,
    cost=0,
    params=("new_dtype",),
    refuse=_refuse_bitcast,
    is_bit_exact=True,
)
