"""A call as an XLA custom call."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import _runtime, config
from jaxkern.cpu import cache, compiler, dispatch, handler, tuning
from jaxkern.cpu.emit_items import Spacing, emit_items, passed_tables
from jaxkern.cpu.emit_rows import emit_rows
from jaxkern.errors import NotARow, UnsupportedHere
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call, Flags, Layout, Program, per_program
from jaxkern.ir.graph import Graph, Shape

# Lanes take the last axis, whose items are neighbours, if it has at least this many.
_LONG_RUN = 32
# A kernel of elements or rows has its tables in its source, up to this many entries.
_LONGEST_TABLE = 10_000


def source_of(call: Call, operands: Sequence[Any] = ()) -> str:
    """The C++ of a call on elements or rows. Without operands, the form that serves every shape."""
    scalars = () if call.axes else tuple(x.size == 1 for x in operands)
    return _rows_source(call.program, graph_of(call, "cpu"), bool(call.axes), scalars)


@per_program
def _rows_source(program: Program, graph: Graph, rowwise: bool, scalars: Flags) -> str:
    if any(scalars) and not all(scalars):
        pairs = zip(graph.inputs, scalars, strict=True)
        inputs = tuple(dataclasses.replace(port, per_row=is_scalar) for port, is_scalar in pairs)
        hoisted = dataclasses.replace(graph, inputs=inputs)
        graph = hoisted if tuning.is_worth_hoisting(hoisted) else graph
    return emit_rows(graph, rowwise)


def _runs(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Shape]]:
    """The domain in as few axes as can be, with the one for the lanes last; and the strides."""
    axes: list[tuple[int, Shape]] = []
    columns = zip(*(x.domain_strides for x in layouts), strict=True)
    for size, strides in zip(shape, columns, strict=True):
        if axes and axes[-1][1] == tuple(size * n for n in strides):
            size *= axes.pop()[0]
        if size != 1:
            axes.append((size, strides))
    if not axes:
        return (1,), [(0,)] * len(layouts)
    if axes[-1][0] < _LONG_RUN:
        axes.sort(key=lambda axis: axis[0])
    return tuple(size for size, _ in axes), list(zip(*(x for _, x in axes), strict=True))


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


def _run(call: Call, graph: Graph, key: str, shape: Shape, axes: Shape, *args: Any) -> Any:
    key, operands = (
        dispatch.with_ballast(key, args) if dispatch.is_long(call, graph) else (key, args)
    )
    return _custom_call(call.program.name).bind(
        *operands, call=call, key=key, shape=shape, axes=axes
    )


def launch(call: Call, operands: Sequence[Any]) -> Launch:
    handler.require()
    graph = graph_of(call, "cpu")
    has_long_table = any(x.attr.values.size > _LONGEST_TABLE for x in passed_tables(graph))
    if call.has_arrays or has_long_table:
        if call.axes:
            raise NotARow("it has a long table as well as a row")
        return _launch_items(call, graph, operands)
    try:
        key = cache.load(source := source_of(call, operands))
    except UnsupportedHere:
        # Only the general form of a built-in is prebuilt.
        key = cache.load(source := source_of(call))
    run = functools.partial(_run, call, graph, key, call.shape, call.axes)
    return Launch(run, f"C++ on CPU ({compiler.target()})", lambda: source)


def _launch_items(call: Call, graph: Graph, operands: Sequence[Any]) -> Launch:
    tables = [x.attr.values for x in passed_tables(graph)]
    inputs = call.operand_layouts(operands) + [
        Layout((), (1,) * len(call.shape), x.shape) for x in tables
    ]
    layouts = inputs + call.result_layouts()
    shape, strides = _runs(call.shape, layouts)
    summed = [False] * len(inputs) + list(call.really_summed)
    spacings = [
        Spacing(along[-1], layout.item_strides, is_summed)
        for along, layout, is_summed in zip(strides, layouts, summed, strict=True)
    ]
    source = emit_items(graph, spacings, shape[-1], call.size, len(call.program.sampled))
    key = cache.load(source)

    def run(*args: jax.Array) -> Sequence[jax.Array]:
        return _run(call, graph, key, shape, sum(strides, ()), *args, *tables)

    return Launch(run, f"C++ on CPU ({compiler.target()})", lambda: source)


_runtime.enable_huge_pages(config.huge_pages())
handler.register_if_safe()
