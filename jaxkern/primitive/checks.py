"""A program with run-time checks runs natively, and again as plain JAX only if one fires."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxkern.frontend import jaxprs
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.frontend.rules.checks import stopped_p
from jaxkern.primitive.forms import Launcher


@per_program
def _with_flag(program: Program, row_length: int | None) -> Program:
    def function(*args: Any) -> list[Any]:
        results = jaxprs.run(program.jaxpr, args)
        return [
            *results,
            jnp.broadcast_to(stopped_p.bind(*results), [row_length] if row_length else ()),
        ]

    rows = (*program.row_outputs, bool(row_length))
    return program.derive(function, program.jaxpr.in_avals, row_outputs=rows)


def checked(launch: Launcher, plain: Launch, call: Call, operands: Sequence[Any]) -> Launch:
    flagged = call.replace(
        program=_with_flag(call.program, call.row_length if call.axes else None),
        summed=(*call.summed, ()),
        result_leads=(*call.result_leads, 0),
        donated=(),
    )
    native = launch(flagged, operands)

    def run(*args: Any) -> Sequence[Any]:
        *results, stopped = native.run(*args)
        return lax.cond(jnp.any(stopped), lambda: list(plain.run(*args)), lambda: results)

    summary = f"{native.summary}; and again as plain XLA if a run-time check fires"
    return dataclasses.replace(native, run=run, summary=summary)
