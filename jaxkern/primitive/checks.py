"""A program with run-time checks runs natively, and again as plain JAX only if one fires.

That second version is compiled only then, from a callback.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib import xla_client

from jaxkern import jaxprs
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.frontend.rules.checks import stopped_p
from jaxkern.jaxprs.callbacks import call_back
from jaxkern.schedule.forms import Launcher
from jaxkern.schedule.launch import Launch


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


@functools.cache
def _spare_device() -> Any:
    """A CPU with threads of its own. JAX's may all be waiting for the callback."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def checked(launch: Launcher, plain: Launch, call: Call, operands: Sequence[Any]) -> Launch:
    flagged = call.replace(
        program=_with_flag(call.program, call.row_length if call.axes else None),
        summed=(*call.summed, ()),
        result_leads=(*call.result_leads, 0),
        donated=(),
    )
    native = launch(flagged, operands)

    compiled = jax.jit(lambda *args: list(plain.run(*args)))

    def on_host(*args: np.ndarray) -> list[np.ndarray]:
        # The caller's mesh, which this thread may have, is of other devices. And these results are
        # only intermediates of the caller's, which JAX would not search for NaN.
        with (
            call.program.settings(),
            jax.set_mesh(None),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return list(map(np.asarray, compiled(*jax.device_put(args, _spare_device()))))

    def run(*args: Any) -> Sequence[Any]:
        *results, stopped = native.run(*args)
        again = functools.partial(call_back, on_host, results, *args)
        return lax.cond(jnp.any(stopped), again, lambda: results)

    summary = f"{native.summary}; and again as plain XLA if a run-time check fires"
    return dataclasses.replace(native, run=run, summary=summary)
