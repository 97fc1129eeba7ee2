"""A call as an XLA custom call."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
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
from jaxkern.frontend.launch import ITEM_IN_EACH_LANE, Launch
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel
from jaxkern.ir.ops import Op
from jaxkern.schedule import choice, groups
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.vectors import widest_lane
from jaxkern.schedule.items import Domain, choose_lanes, passed_tables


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


def launch(call: Call, operands: Sequence[Any]) -> Launch:
    """With an element or an item in each lane."""
    return _launch(call, operands, _in_lanes)


def launch_items(call: Call, operands: Sequence[Any]) -> Launch:
    """With each item in a lane or alone, whichever is cheaper."""
    return _launch(call, operands, _cheaper)


def _launch(call: Call, operands: Sequence[Any], make: Callable[..., tuple[Plan, str]]) -> Launch:
    handler.require()
    made = functools.cache(lambda: make(call, operands))
    name = plans.name_of(call, operands, make.__name__)
    if not (plan := name and plans.recall(name)):
        plan, _ = made()
        if name:
            plans.keep(name, plan)
    summary = ", ".join(filter(None, [f"C++ on CPU ({compiler.target()})", plan.schedule]))
    run = functools.partial(_run, call, plan)
    return Launch(run, summary, lambda: made()[1], loses=plan.loses)


def _cheaper(call: Call, operands: Sequence[Any]) -> tuple[Plan, str]:
    in_lanes = functools.partial(_in_lanes, call, operands)

    def priced() -> Iterator[choice.Offer[tuple[Plan, str]]]:
        item = groups.item_of(call, operands, "cpu", TARGET.groups)
        lanes = compiler.vector_bytes() // widest_lane(item.graph)
        axes = Axes(item, lanes, lanes, TARGET.groups)
        alone = functools.partial(_alone, call, item, axes)
        yield choice.Offer(axes.cost, alone, lambda: choice.loses_on_vectors(item, axes, TARGET))
        yield choice.Offer(choice.in_vector_lanes(item, lanes, TARGET), in_lanes)

    (plan, source), loses = choice.cheapest(call, TARGET, in_lanes, priced)
    return dataclasses.replace(plan, loses=loses), source


def _in_lanes(call: Call, operands: Sequence[Any]) -> tuple[Plan, str]:
    """The plan and the source."""
    graph = graph_of(call, "cpu")
    is_long = dispatch.is_long(call, graph)
    # Only a kernel of items is cut into pieces.
    most = TARGET.longest_row_program if call.axes else TARGET.whole_statements
    has_pieces = len(graph.every) > most or any(x.op is Op.CALL for x in graph.every)
    if call.has_arrays or passed_tables(graph, TARGET.longest_table) or has_pieces:
        if call.axes:
            raise NotARow("it has a long table or a long program as well as a row")
        return _of_items(
            *schedule.items_on_vectors(call, graph, operands, TARGET), is_long, ITEM_IN_EACH_LANE
        )
    try:
        key = cache.load(source := source_of(call, operands))
    except UnsupportedHere:
        # Only the general form of a built-in is prebuilt.
        key = cache.load(source := source_of(call))
    return Plan(key, call.shape, call.axes, (), is_long), source


def _alone(call: Call, item: Item, axes: Axes) -> tuple[Plan, str]:
    graph, count = item.graph, len(item.graph.inputs)
    layouts = item.layouts[:count], item.layouts[count:]
    domain = choose_lanes(call.shape, *layouts, passed_tables(graph, 0), TARGET)
    kernel = groups.on_vectors(graph, axes, domain, call.really_summed, TARGET)
    assert kernel.vectors
    who = "all threads for each item" if kernel.vectors.sharers else "a thread for each item"
    how = "vectors along its own axes" if axes.along else "scalar code"
    return _of_items(kernel, domain, dispatch.is_long(call, graph), f"{who}, with {how}")


def _of_items(kernel: Kernel, domain: Domain, is_long: bool, words: str) -> tuple[Plan, str]:
    source = printer.source_of(kernel)
    tables, strides = [x.attr.values for x in domain.tables], sum(domain.strides, ())
    return Plan(cache.load(source), domain.shape, strides, tables, is_long, words), source


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
