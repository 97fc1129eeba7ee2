"""A call as an XLA custom call."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import _runtime, config
from jaxkern.cpu import cache, compiler, dispatch, handler, plans, prices, printer, store
from jaxkern.cpu.plans import Plan
from jaxkern.cpu.target import TARGET
from jaxkern.errors import UnsupportedHere
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel
from jaxkern.schedule import groups, lanes
from jaxkern.schedule.back_end import Alone
from jaxkern.schedule.groups.vectors import widest_lane
from jaxkern.schedule.lanes.items import Domain
from jaxkern.schedule.launch import ITEM_IN_EACH_LANE, Launch
from jaxkern.schedule.price import Price

T = TypeVar("T")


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
    return lanes.rows_on_vectors(graph, rowwise, scalars, TARGET)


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


def platform_of(call: Call) -> str:
    return "cpu"


def width_of(graph: Graph) -> int:
    return compiler.vector_bytes() // widest_lane(graph)


def remembered(call: Call, operands: Sequence[Any], choose: Callable[[], T]) -> T:
    if not (found := plans.recall(name := plans.name_of(call, operands, "choice"))):
        plans.keep(name, found := choose())
    return found


def in_lanes(call: Call, operands: Sequence[Any]) -> Launch:
    return _launch(call, operands, "lanes", functools.partial(_in_lanes, call, operands))


def alone(job: Alone, threads: int) -> Launch:
    """`threads` is 0: the runtime shares an item among as many as there are."""
    return _launch(job.call, job.operands, f"alone {job.block}", functools.partial(_alone, job))


def _launch(
    call: Call, operands: Sequence[Any], form: str, make: Callable[[], _Scheduled]
) -> Launch:
    handler.require()
    name = plans.name_of(call, operands, form)

    @functools.cache
    def made() -> _Scheduled:
        return next((x for key, x in list(_unloaded) if key == name), None) or make()

    if not (plan := plans.recall(name)):
        plan = made().plan
        if name and not made().general:
            plans.keep(name, plan)
            _unloaded.append((name, made()))

    @functools.cache
    def loaded() -> Plan:
        if plan.key and cache.is_found(plan.key):
            return plan
        if not store.prebuilt((whole := made().loaded()).key):
            plans.keep(name, whole)
        _unloaded.clear()
        return whole

    summary = ", ".join(filter(None, [f"C++ on CPU ({compiler.target()})", plan.schedule]))
    run = functools.partial(_run, call, loaded)
    return Launch(run, summary, lambda: made().source, price=plan.price, prepare=loaded)


def _in_lanes(call: Call, operands: Sequence[Any]) -> _Scheduled:
    graph = graph_of(call, "cpu")
    is_long = dispatch.is_long(call, call.size * graph.cost)
    if lanes.needs_shapes(call, graph, TARGET):
        kernel, domain = lanes.items_on_vectors(call, graph, operands, TARGET)
        return _of_items(kernel, domain, is_long, ITEM_IN_EACH_LANE)
    scalars = () if call.axes else tuple(x.size == 1 for x in operands)
    kernel = _of_rows(call.program, graph, bool(call.axes), scalars)
    row = call.row_length if call.axes else call.size
    price = prices.of_kernel(kernel, (call.size // row,), row, [*operands, *call.results()])
    plan = Plan(call.shape, call.axes, (), is_long, Price(price))
    return _Scheduled(kernel, plan, functools.partial(source_of, call))


def _alone(job: Alone) -> _Scheduled:
    call, graph, axes = job.call, job.item.graph, job.axes()
    kernel, domain = groups.on_vectors(job.item, axes, TARGET)
    assert kernel.vectors
    who = "all threads for each item" if kernel.vectors.sharers else "a thread for each item"
    how = "vectors along its own axes" if axes.along else "scalar code"
    return _of_items(
        kernel, domain, dispatch.is_long(call, job.item.items * graph.cost), f"{who}, with {how}"
    )


def _of_items(kernel: Kernel, domain: Domain, is_long: bool, words: str) -> _Scheduled:
    tables, strides = [x.attr.values for x in domain.tables], sum(domain.strides, ())
    price = Price(prices.of_kernel(kernel, domain.shape, 0, domain.layouts))
    return _Scheduled(kernel, Plan(domain.shape, strides, tables, is_long, price, words))


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
