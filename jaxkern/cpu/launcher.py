"""A call as an XLA custom call."""

import collections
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
from jaxkern.cpu import cache, compiler, dispatch, handler, plans, prices, printer
from jaxkern.cpu.plans import Plan
from jaxkern.cpu.target import TARGET
from jaxkern.errors import NotARow, UnsupportedHere
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel
from jaxkern.ir.ops import Op
from jaxkern.schedule import choice, groups
from jaxkern.schedule.groups.axes import Axes
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.vectors import widest_lane
from jaxkern.schedule.items import Domain, choose_lanes, passed_tables
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE, Launch
from jaxkern.schedule.price import Price, xla


@dataclasses.dataclass(frozen=True)
class _Scheduled:
    """A kernel, and its plan, which has no key until it is compiled.

    Attributes:
      general: gives the source of a form that may be prebuilt, if there is no compiler.
    """

    kernel: Kernel
    plan: Plan
    general: Callable[[], str] | None = None

    @functools.cached_property
    def source(self) -> str:
        return printer.source_of(self.kernel)

    def loaded(self) -> Plan:
        try:
            key = cache.load(self.source)
        except UnsupportedHere:
            if not self.general:
                raise
            key = cache.load(self.general())
        return dataclasses.replace(self.plan, key=key)


# By their plans' names. One that is priced for a derivative is lowered soon after.
_unloaded = collections.deque[tuple[str, _Scheduled]](maxlen=2)


def source_of(call: Call) -> str:
    """The C++ of a call on elements or rows, in the form that serves every shape."""
    return printer.source_of(_of_rows(call.program, graph_of(call, "cpu"), bool(call.axes), ()))


@per_program
def _of_rows(program: Program, graph: Graph, rowwise: bool, scalars: Flags) -> Kernel:
    return schedule.rows_on_vectors(graph, rowwise, scalars, TARGET)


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


def _run(call: Call, loaded: Callable[[], Plan], *args: Any) -> Any:
    plan = loaded()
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


def _launch(call: Call, operands: Sequence[Any], make: Callable[..., _Scheduled]) -> Launch:
    handler.require()
    name = plans.name_of(call, operands, make.__name__)

    @functools.cache
    def made() -> _Scheduled:
        return next((x for key, x in list(_unloaded) if key == name), None) or make(call, operands)

    if not (plan := plans.recall(name)):
        plan = made().plan
        if name and not made().general:
            plans.keep(name, plan)
            _unloaded.append((name, made()))

    @functools.cache
    def loaded() -> Plan:
        if plan.key and cache.is_found(plan.key):
            return plan
        plans.keep(name, whole := made().loaded())
        _unloaded.clear()
        return whole

    summary = ", ".join(filter(None, [f"C++ on CPU ({compiler.target()})", plan.schedule]))
    run = functools.partial(_run, call, loaded)
    return Launch(run, summary, lambda: made().source, price=plan.price, prepare=loaded)


def _cheaper(call: Call, operands: Sequence[Any]) -> _Scheduled:
    in_lanes = functools.partial(_in_lanes, call, operands)

    def priced() -> Iterator[choice.Offer[_Scheduled]]:
        item = groups.item_of(call, operands, "cpu", TARGET.groups)
        lanes = compiler.vector_bytes() // widest_lane(item.graph)
        axes = Axes(item, lanes, lanes, TARGET.groups)
        yield choice.Offer(axes.cost, functools.partial(_alone, call, item, axes))
        yield choice.Offer(choice.in_vector_lanes(item, lanes, TARGET), in_lanes)

    found = choice.cheapest(call, TARGET, in_lanes, priced)
    price = found.plan.price._replace(xla=prices.of_xla(xla.work_of(call, operands)))
    return dataclasses.replace(found, plan=dataclasses.replace(found.plan, price=price))


def _in_lanes(call: Call, operands: Sequence[Any]) -> _Scheduled:
    graph = graph_of(call, "cpu")
    is_long = dispatch.is_long(call, graph)
    # Only a kernel of items is cut into pieces.
    most = TARGET.longest_row_program if call.axes else TARGET.whole_statements
    has_pieces = len(graph.every) > most or any(x.op is Op.CALL for x in graph.every)
    if call.has_arrays or passed_tables(graph, TARGET.longest_table) or has_pieces:
        if call.axes:
            raise NotARow("it has a long table or a long program as well as a row")
        kernel, domain = schedule.items_on_vectors(call, graph, operands, TARGET)
        return _of_items(kernel, domain, is_long, ITEM_IN_EACH_LANE)
    scalars = () if call.axes else tuple(x.size == 1 for x in operands)
    kernel = _of_rows(call.program, graph, bool(call.axes), scalars)
    row = call.row_length if call.axes else call.size
    price = prices.of_kernel(kernel, (call.size // row,), row, [*operands, *call.results()])
    plan = Plan(call.shape, call.axes, (), is_long, Price(price))
    return _Scheduled(kernel, plan, functools.partial(source_of, call))


def _alone(call: Call, item: Item, axes: Axes) -> _Scheduled:
    graph, count = item.graph, len(item.graph.inputs)
    layouts = item.layouts[:count], item.layouts[count:]
    domain = choose_lanes(call.shape, *layouts, passed_tables(graph, 0), TARGET)
    kernel = groups.on_vectors(graph, axes, domain, call.really_summed, TARGET)
    assert kernel.vectors
    who = "all threads for each item" if kernel.vectors.sharers else "a thread for each item"
    how = "vectors along its own axes" if axes.along else "scalar code"
    return _of_items(kernel, domain, dispatch.is_long(call, graph), f"{who}, with {how}")


def _of_items(kernel: Kernel, domain: Domain, is_long: bool, words: str) -> _Scheduled:
    tables, strides = [x.attr.values for x in domain.tables], sum(domain.strides, ())
    price = Price(prices.of_kernel(kernel, domain.shape, 0, domain.layouts))
    return _Scheduled(kernel, Plan(domain.shape, strides, tables, is_long, price, words))


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
