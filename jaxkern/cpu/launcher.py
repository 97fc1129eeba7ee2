"""A call as an XLA custom call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import _runtime, config, schedule
from jaxkern.cpu import cache, compiler, dispatch, handler, plans, printer
from jaxkern.cpu.plans import Plan
from jaxkern.cpu.target import TARGET
from jaxkern.errors import NotARow, UnsupportedHere
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel
from jaxkern.ir.ops import Op
from jaxkern.schedule.items import Domain, passed_tables


def source_of(call: Call, operands: Sequence[Any] = ()) -> str:
    """The C++ of a call on elements or rows. Without operands, the form that serves every shape."""
    scalars = () if call.axes else tuple(x.size == 1 for x in operands)
    return _rows_source(call.program, graph_of(call, "cpu"), bool(call.axes), scalars)


@per_program
def _rows_source(program: Program, graph: Graph, rowwise: bool, scalars: Flags) -> str:
    return printer.source_of(schedule.rows_on_vectors(graph, rowwise, scalars, TARGET))


def _lower(
    ctx: mlir.LoweringRuleContext, *args: Any, call: Call, key: str, shape: Shape, axes: Shape
) -> Any:
    operands = ctx.avals_in[: len(call.operand_leads)]
    rule = jax.ffi.ffi_lowering(handler.TARGET, operand_output_aliases=call.aliases(operands))
    arrays = {"shape": np.array(shape, np.int64), "axes": np.array(axes, np.int64)}
    return rule(ctx, *args, key=key, name=call.program.name, **arrays)


@functools.cache
def _custom_call(name: str) -> Primitive:
    """XLA names an instruction after its primitive, and the profiler shows that name."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda *_, call, **__: [ShapedArray(x.shape, x.dtype) for x in call.results()]
    )
    mlir.register_lowering(primitive, _lower)
    return primitive


def _run(call: Call, plan: Plan, *args: Any) -> Any:
    given = [*args, *plan.tables]
    key, operands = dispatch.with_ballast(plan.key, given) if plan.is_long else (plan.key, given)
    return _custom_call(call.program.name).bind(
        *operands, call=call, key=key, shape=plan.shape, axes=plan.axes
    )


def launch(call: Call, operands: Sequence[Any], alone: bool = False) -> Launch:
    """If items run `alone`, each has a thread or all of them, and otherwise a lane."""
    handler.require()
    made = functools.cache(lambda: (_made_alone if alone else _made)(call, operands))
    name = plans.name_of(call, operands, alone)
    if not (plan := name and plans.recall(name)):
        plan, _ = made()
        if name:
            plans.keep(name, plan)
    summary = f"C++ on CPU ({compiler.target()})"
    return Launch(functools.partial(_run, call, plan), summary, lambda: made()[1])


def _made(call: Call, operands: Sequence[Any]) -> tuple[Plan, str]:
    """The plan and the source."""
    graph = graph_of(call, "cpu")
    is_long = dispatch.is_long(call, graph)
    # Only a kernel of items is cut into pieces.
    most = TARGET.longest_row_program if call.axes else TARGET.whole_statements
    has_pieces = len(graph.every) > most or any(x.op is Op.CALL for x in graph.every)
    if call.has_arrays or passed_tables(graph, TARGET.longest_table) or has_pieces:
        if call.axes:
            raise NotARow("it has a long table or a long program as well as a row")
        return _of_items(*schedule.items_on_vectors(call, graph, operands, TARGET), is_long)
    try:
        key = cache.load(source := source_of(call, operands))
    except UnsupportedHere:
        # Only the general form of a built-in is prebuilt.
        key = cache.load(source := source_of(call))
    return Plan(key, call.shape, call.axes, (), is_long), source


def _made_alone(call: Call, operands: Sequence[Any]) -> tuple[Plan, str]:
    graph = graph_of(call, "cpu", alone=True)
    found = schedule.groups_on_vectors(call, graph, operands, compiler.vector_bytes(), TARGET)
    return _of_items(*found, dispatch.is_long(call, graph))


def _of_items(kernel: Kernel, domain: Domain, is_long: bool) -> tuple[Plan, str]:
    source = printer.source_of(kernel)
    tables, strides = [x.attr.values for x in domain.tables], sum(domain.strides, ())
    return Plan(cache.load(source), domain.shape, strides, tables, is_long), source


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
