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
from jaxkern.frontend.program import Call
from jaxkern.ir.graph import Graph, Shape
from jaxkern.ir.loops import Kernel, Place
from jaxkern.schedule import passes
from jaxkern.schedule.groups.vectors import widest_lane
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price
from jaxkern.schedule.stages import Scheduled

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Planned:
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
_unloaded = collections.deque[tuple[str, _Planned]](maxlen=2)


def source_of(call: Call) -> str:
    """The C++ of a call on elements or rows, in the form that serves every shape."""
    operands = [jax.ShapeDtypeStruct(call.shape, x.dtype) for x in call.program.operands]
    (stage,) = passes.in_lanes(call, operands, "cpu", TARGET).stages
    return printer.source_of(stage.kernel)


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


def launch(
    call: Call, operands: Sequence[Any], way: str, scheduled: Callable[[], Scheduled]
) -> Launch:
    handler.require()
    name = plans.name_of(call, operands, way)

    @functools.cache
    def made() -> _Planned:
        return next((x for key, x in list(_unloaded) if key == name), None) or _planned(
            call, scheduled()
        )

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
    return Launch(
        run, summary, lambda: made().source, price=plan.price, prepare=loaded, is_long=plan.is_long
    )


def _planned(call: Call, scheduled: Scheduled) -> _Planned:
    (stage,), is_long = scheduled.stages, dispatch.is_long(call, scheduled)
    kernel, domain = stage.kernel, stage.domain
    arrays = [x for x, buffer in stage.buffers.items() if buffer.place is Place.GLOBAL]
    layouts, tables = [x.layout for x in arrays], [x.values for x in arrays if x.values is not None]
    if domain:
        price = Price(prices.of_kernel(kernel, domain.shape, 0, layouts))
        strides = sum(domain.strides.values(), ())
        return _Planned(
            kernel, Plan(domain.shape, strides, tables, is_long, price, scheduled.words)
        )
    row = call.row_length if call.axes else call.size
    price = Price(prices.of_kernel(kernel, (call.size // row,), row, layouts))
    plan = Plan(call.shape, call.axes, tables, is_long, price)
    return _Planned(kernel, plan, functools.partial(source_of, call))


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
