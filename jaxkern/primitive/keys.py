"""Random keys as operands and results: each is passed as its two words."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import jaxprs
from jaxkern.frontend.elements import THREEFRY
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.primitive import core


def bind(call: Call, operands: Sequence[Any]) -> list[Any]:
    """Binds the primitive, whose own operands and results are never keys."""
    inputs, outputs = call.program.jaxpr.in_avals, call.program.jaxpr.out_avals
    if all(x.dtype != THREEFRY for x in (*inputs, *outputs)):
        return core.bind(call, operands)
    call = call.replace(
        program=_on_words(call.program),
        summed=_doubled(call.summed, outputs),
        operand_leads=_doubled(call.operand_leads, inputs),
        result_leads=_doubled(call.result_leads, outputs),
        donated=call.donated_pieces([1 + (x.dtype == THREEFRY) for x in inputs]),
    )
    return _joined(core.bind(call, _words(operands)), outputs)


@per_program
def _on_words(program: Program) -> Program:
    inputs, outputs = program.jaxpr.in_avals, program.jaxpr.out_avals
    words = [
        jaxprs.bare(x, dtype=np.dtype(np.uint32)) if x.dtype == THREEFRY else x for x in inputs
    ]
    return program.derive(
        lambda *args: _words(jaxprs.run(program.jaxpr, _joined(args, inputs))),
        _doubled(words, inputs),
        row_inputs=_doubled(program.row_inputs, inputs),
        row_outputs=_doubled(program.row_outputs, outputs),
    )


def _doubled(values: Sequence[Any], avals: Sequence[Any]) -> tuple[Any, ...]:
    pairs = zip(values, avals, strict=True)
    return tuple(x for x, aval in pairs for _ in range(1 + (aval.dtype == THREEFRY)))


def _words(arrays: Sequence[Any]) -> list[Any]:
    def split(x: Any) -> Sequence[Any]:
        return (
            jnp.unstack(jax.random.key_data(x), axis=-1) if jax.typeof(x).dtype == THREEFRY else [x]
        )

    return [word for x in arrays for word in split(x)]


def _joined(words: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    rest = iter(words)
    return [
        jax.random.wrap_key_data(jnp.stack([next(rest), next(rest)], -1), impl="threefry2x32")
        if aval.dtype == THREEFRY
        else next(rest)
        for aval in avals
    ]
