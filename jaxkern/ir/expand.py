"""Expands a program into a graph, or raises `Unsupported` with the cause and the user's line."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import maths
from jaxkern.errors import Unsupported
from jaxkern.ir import arrays, control, jaxprs, reductions, scalars
from jaxkern.ir.builder import MAX_OPERATIONS, Builder, is_const, too_large
from jaxkern.ir.graph import BOOL, Graph, Node, Port
from jaxkern.ir.jaxprs import type_of
from jaxkern.ir.program import Call, Program
from jaxkern.ir.scope import Scope
from jaxkern.ir.values import (
    Element,
    Value,
    each,
    from_parts,
    in_row,
    lane_dtype,
    moves_row,
    parts,
    partwise,
    single,
)
from jaxkern.ir.widen import HALVES, widen


def graph_of(program: Program) -> Graph:
    return program.memo("graph", lambda: _graph_of(program))


def _graph_of(program: Program) -> Graph:
    jaxpr = program.jaxpr
    # Calls, casts and broadcasts make no node, so the jaxpr may be longer than its graph.
    if any(itertools.islice(jaxprs.equations(jaxpr.jaxpr), 4 * MAX_OPERATIONS, None)):
        raise too_large()
    b = Builder()
    scope = Scope(b, program.row_length, b.const(True, BOOL), _expand)

    def operand(i: int, aval: Any) -> Value:
        lane, row = lane_dtype(aval.dtype), program.is_row(aval)
        count = 2 if aval.dtype.kind == "c" else 1
        nodes = (b.node("input", lane, attr=(i, part), in_row=row) for part in range(count))
        return single(from_parts(nodes), aval.ndim)

    def port(aval: Any) -> Port:
        return Port(aval.dtype, per_row=program.row_length != 1 and not program.is_row(aval))

    def result(value: Value, aval: Any) -> tuple[Node, ...]:
        _check_row(scope, value, aval)
        if value.size != 1:
            raise moves_row()
        return tuple(_unrounded(node, aval.dtype) for node in parts(value.item()))

    values = scope.run(jaxpr, list(itertools.starmap(operand, enumerate(jaxpr.in_avals))))
    return Graph(
        tuple(map(port, jaxpr.in_avals)),
        tuple(map(port, jaxpr.out_avals)),
        tuple(map(result, values, jaxpr.out_avals)),
    )


def _unrounded(node: Node, dtype: np.dtype) -> Node:
    """A store rounds to its half type by itself, after any sum over broadcast axes."""
    rounds = node.op == "from_half" and node.args[0].op == "to_half"
    return node.args[0].args[0] if rounds and node.attr == node.args[0].attr == dtype else node


def _check_row(scope: Scope, value: Value, aval: Any) -> None:
    if in_row(value) and not (scope.ends_in_row(aval.shape) and value.shape[-1] == 1):
        raise moves_row()


def _expand(scope: Scope, jaxpr: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
    return _expand_wide(scope, widen(jaxpr), args)


def _expand_wide(scope: Scope, jaxpr: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
    def constant(value: Any, aval: Any) -> Value:
        return scope.constant(value, aval.dtype)

    return jaxprs.run(jaxpr, args, functools.partial(_equation, scope), constant)


def _equation(scope: Scope, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
    name, called = eqn.primitive.name, jaxprs.called_jaxpr(eqn)
    try:
        if called:
            return _expand_wide(scope, called, args)
        if any(type_of(var).dtype == jax.dtypes.float0 for var in eqn.outvars[:1]):
            return [single(scope.b.const(False, BOOL), type_of(var).ndim) for var in eqn.outvars]
        for value, var in zip(args, eqn.invars, strict=True):
            _check_row(scope, value, var.aval)
        if name in _ARRAY_RULES:
            results = _ARRAY_RULES[name](scope, eqn, *args)
            return results if eqn.primitive.multiple_results else [results]
        return [each(_element_rule(scope, eqn), *args)]
    except Unsupported as error:
        # JAX shares the trace of a jitted function, so lines inside it may be another caller's.
        if error.line is None or called:
            error.line = jaxprs.line_of(eqn) or error.line
        raise


def _element_rule(scope: Scope, eqn: JaxprEqn) -> Callable[..., Element]:
    name, dtypes = eqn.primitive.name, tuple(type_of(var).dtype for var in eqn.invars)
    for dtype in dtypes:
        lane_dtype(dtype)
    is_complex = any(dtype.kind == "c" for dtype in dtypes)
    if name == "div" and dtypes[0].kind == "f" and scope.row_length != 1:
        return functools.partial(_divide_in_row, scope)
    if rule := scalars.find(eqn, is_complex):
        return functools.partial(rule, scope.b, eqn)
    if not (composite := maths.find(name, is_complex)):
        raise Unsupported(_no_form(name, is_complex))
    if name != "nextafter":
        dtypes = tuple(lane_dtype(dtype) if dtype in HALVES else dtype for dtype in dtypes)
    jaxpr = _traced(composite, dtypes, tuple(eqn.params.items()))
    return lambda *elements: _on_scalars(scope, jaxpr, elements)[0].item()


def _no_form(name: str, is_complex: bool) -> str:
    if name == "custom_lin":
        return "it is differentiated in forward mode through a jax.custom_vjp"
    return f"it uses {name}{' on complex numbers' * is_complex}, which has no native form"


def _divide_in_row(scope: Scope, x: Node, y: Node) -> Node:
    """A mean reads the row's length at run time, so that one library serves every length."""
    if is_const(y, y.dtype.type(scope.row_length)):
        y = scope.b.node("length", y.dtype)
    return scope.b("div", x, y)


@functools.cache
def _traced(
    composite: Callable[..., Any], dtypes: tuple[np.dtype, ...], params: tuple[Any, ...]
) -> ClosedJaxpr:
    avals = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    return jaxprs.trace(lambda *args: composite(*args, **dict(params)), avals)[0]


def _nested_kernel(scope: Scope, eqn: JaxprEqn, *args: Value) -> list[Value]:
    """A kernel called on the row, or on a small array, inside another kernel."""
    call: Call = eqn.params["call"]
    jaxpr = call.program.jaxpr
    on_row = len(call.shape) == 1 and scope.ends_in_row(call.shape)
    if len(call.shape) != 1 or (call.program.row_length != 1 and not on_row):
        raise Unsupported(f"it calls {call.program.name}() on an array of shape {call.shape}")
    if call.axes:
        values = [x.reshape(x.shape * a.ndim) for x, a in zip(args, jaxpr.in_avals, strict=True)]
        results = [x.reshape(-1) for x in scope.run(jaxpr, values)]
    else:
        calls = [
            _on_scalars(scope, jaxpr, x) for x in zip(*np.broadcast_arrays(*args), strict=True)
        ]
        results = [np.stack(column) for column in zip(*calls, strict=True)]
    return [
        reductions.reduce(scope, "add", x, call.shape, axes).reshape(-1)
        for x, axes in zip(results, call.summed, strict=True)
    ]


def _on_scalars(scope: Scope, jaxpr: ClosedJaxpr, args: Sequence[Element]) -> list[Value]:
    """Expands a function of scalars, to which an element of the row is one like any other."""

    def marked(row: bool, element: Element) -> Element:
        def mark(x: Node) -> Node:
            return x if x.in_row == row else scope.b.node("copy", x.dtype, x, in_row=row)

        return partwise(mark, element)

    row = any(in_row(single(x)) for x in args)
    results = scope.run(jaxpr, [single(marked(False, x)) for x in args], row_length=1)
    return [single(marked(row, x.item())) for x in results]


_ARRAY_RULES = {**arrays.RULES, **reductions.RULES, **control.RULES, "jaxkern": _nested_kernel}
