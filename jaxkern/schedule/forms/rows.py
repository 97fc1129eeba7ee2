"""Makes a call on rows into one on items, each of which has a row as an array of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.frontend.program import Call, Layout, Program, per_program
from jaxkern.schedule.forms import Launcher, through
from jaxkern.schedule.launch import Launch


@per_program
def _without_row(program: Program) -> Program:
    inputs, outputs = ((False,) * len(x) for x in (program.row_inputs, program.row_outputs))
    return program.replace(row_inputs=inputs, row_outputs=outputs)


def row_in_each_lane(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch:
    """The row is a long axis of the item, which a lane goes through by itself."""
    program, axes = call.program, call.axes
    batch = [d for d in range(len(call.shape)) if d not in axes]
    # Row axes that come first, or last, stay where they are.
    lead = int(bool(batch) and max(axes) < min(batch))
    order = [*axes, *batch] if lead else [*batch, *axes]

    def as_item(layout: Layout, is_row: bool) -> Layout:
        domain = [layout.domain[d] for d in batch]
        if is_row:
            return Layout.of((call.row_length,), lead, domain)
        return dataclasses.replace(layout, domain=tuple(domain))

    def whole_rows(layout: Layout) -> list[int]:
        return [call.shape[d] if d in axes else n for d, n in enumerate(layout.domain)]

    def enter(x: Any, layout: Layout, is_row: bool) -> Any:
        x = lax.transpose(jnp.broadcast_to(x, whole_rows(layout)), order) if is_row else x
        return lax.reshape(x, as_item(layout, is_row).shape)

    def leave(y: Any, layout: Layout, is_row: bool) -> Any:
        if is_row:
            y = lax.reshape(y, [whole_rows(layout)[d] for d in order])
            y = jnp.transpose(y, np.argsort(order).tolist())
            y = (
                jnp.sum(y, summed)
                if (summed := [d for d in axes if y.shape[d] != layout.domain[d]])
                else y
            )
        return lax.reshape(y, layout.shape)

    inputs = list(zip(call.operand_layouts(operands), program.row_inputs, strict=True))
    outputs = list(zip(call.result_layouts(), program.row_outputs, strict=True))
    inner = Call(
        _without_row(program),
        tuple(call.shape[d] for d in batch),
        (),
        tuple(tuple(batch.index(d) for d in x if d in batch) for x in call.summed),
        tuple(len(as_item(*port).before) for port in inputs),
        tuple(len(as_item(*port).before) for port in outputs),
        call.backend,
    )
    return through(
        launch,
        inner,
        operands,
        lambda args: [enter(x, *port) for x, port in zip(args, inputs, strict=True)],
        lambda results: [leave(y, *port) for y, port in zip(results, outputs, strict=True)],
    )
