"""Derivatives. Each is the same primitive with a derived program, so any order is one kernel.

The tangent kernel computes what it needs of the primal again. Its residuals are the inputs, and for
a row a few statistics.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxkern import compat
from jaxkern.frontend import dependence, jaxprs
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.primitive import residuals, sharding, tape
from jaxkern.primitive.core import bind, kernel_p, pruned
from jaxkern.primitive.flags import inexact, merged, only, without


def _bind_needed(call: Call, operands: Sequence[Any]) -> list[Any]:
    call, needed = pruned(call, [True] * len(call.summed), list(map(jax.typeof, operands)))
    return bind(call.replace(donate=False), only(operands, needed))


def _of_moving(program: Program, moving: Flags, primals: Sequence[Any]) -> Callable[..., list[Any]]:
    return lambda *varied: jaxprs.run(
        program.jaxpr, merged(moving, varied, without(primals, moving))
    )


@per_program
def _primal_program(program: Program, moving: Flags) -> Program:
    """Under a derivative, a custom rule gives the value too, and a higher one goes through that."""
    jaxpr = program.jaxpr
    if not any(x.primitive.name in compat.CUSTOM_RULES for x in jaxprs.equations(jaxpr.jaxpr)):
        return program

    def values(*primals: Any) -> list[Any]:
        return jax.linearize(_of_moving(program, moving, primals), *only(primals, moving))[0]

    derived = program.derive(values, jaxpr.in_avals)
    used = [True] * len(jaxpr.out_avals)
    same_types = list(derived.jaxpr.out_avals) == list(jaxpr.out_avals)
    return (
        derived.replace(jaxpr=jaxprs.prune(derived.jaxpr, used, True)[0]) if same_types else program
    )


@per_program
def _tangent_program(program: Program, moving: Flags) -> Program:
    """From the inputs and the tangents of the moving ones, to those of the inexact outputs."""
    avals, floats = program.jaxpr.in_avals, inexact(program.jaxpr.out_avals)

    def tangents(*args: Any) -> tuple[Any, ...]:
        primals, given = args[: len(moving)], args[len(moving) :]
        function = _of_moving(program, moving, primals)
        return jax.jvp(lambda *xs: only(function(*xs), floats), only(primals, moving), given)[1]

    return program.derive(
        tangents,
        [*avals, *only(avals, moving)],
        row_inputs=program.row_inputs + only(program.row_inputs, moving),
        row_outputs=only(program.row_outputs, floats),
        suffix=program.suffix + "_jvp",
    )


@per_program
def _with_statistics(program: Program, moving: Flags) -> residuals.Split | None:
    avals, floats = program.jaxpr.in_avals, inexact(program.jaxpr.out_avals)

    def both(*args: Any) -> list[Any]:
        primals, given = args[: len(moving)], args[len(moving) :]
        results, moved = jax.jvp(_of_moving(program, moving, primals), only(primals, moving), given)
        return [*results, *only(moved, floats)]

    jaxpr = program.derive(both, [*avals, *only(avals, moving)]).jaxpr
    return residuals.split(program, jaxpr, _tangent_program(program, moving))


def _zero(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    program = call.program
    given = zip(tangents, inexact(program.jaxpr.in_avals), strict=True)
    moving = tuple(type(t) is not ad.Zero and is_inexact for t, is_inexact in given)
    floats = inexact(program.jaxpr.out_avals)
    if not (any(moving) and any(floats)):
        results = bind(call, primals)
        return results, list(map(_zero, results))
    # A loss's value is often unused, and its statistics would then cost a kernel of their own.
    gives_row = call.axes and any(program.row_outputs)
    split = _with_statistics(program, moving) if gives_row else None
    forward, tangent = split or (
        _primal_program(program, moving),
        _tangent_program(program, moving),
    )
    more = len(forward.row_outputs) - len(floats)
    results = bind(
        call.replace(
            program=forward,
            summed=call.summed + ((),) * more,
            result_leads=call.result_leads + (0,) * more,
        ),
        primals,
    )
    results, statistics = results[: len(floats)], results[len(floats) :]
    derived = call.replace(
        program=tangent,
        summed=only(call.summed, floats),
        operand_leads=call.operand_leads + only(call.operand_leads, moving) + (0,) * more,
        result_leads=only(call.result_leads, floats),
    )
    moved = _bind_needed(derived, [*primals, *only(tangents, moving), *statistics])
    return results, merged(floats, moved, list(map(_zero, without(results, floats))))


@per_program
def _transposed_program(program: Program, linear: Flags, given: Flags, row_length: Any) -> Program:
    """From the other inputs and the given cotangents, to the cotangents of the linear inputs."""
    jaxpr = program.jaxpr
    known_avals = without(jaxpr.in_avals, linear)

    def transposed(apply: jaxprs.Apply) -> Program:
        def cotangents(*args: Any) -> Any:
            known, incoming = args[: len(known_avals)], args[len(known_avals) :]

            def function(*varied: Any) -> tuple[Any, ...]:
                return only(jaxprs.run(jaxpr, merged(linear, varied, known), apply), given)

            return jax.linear_transpose(function, *only(jaxpr.in_avals, linear))(incoming)

        derived = program.derive(
            cotangents,
            [*known_avals, *only(jaxpr.out_avals, given)],
            row_inputs=without(program.row_inputs, linear) + only(program.row_outputs, given),
            row_outputs=only(program.row_inputs, linear),
            suffix=program.suffix.removesuffix("_jvp") + "_vjp",
        )
        return derived.replace(jaxpr=jaxprs.prune(derived.jaxpr, [True] * sum(linear), True)[0])

    try:
        result = transposed(jaxprs.bind)
    except ValueError:
        dependence.outputs(jaxpr, linear, functools.partial(_check_reversible, program))
        raise
    return (
        transposed(tape.with_checkpoints) if tape.is_too_long(result.jaxpr, row_length) else result
    )


def _check_reversible(program: Program, eqn: JaxprEqn, is_linear: bool) -> None:
    if is_linear and eqn.primitive.name == "while":
        raise ValueError(
            f"{program.origin.name}() has a lax.while_loop, which reverse mode cannot go through. "
            "Give the loop a fixed length, or give the solver its implicit derivative:\n\n"
            "    @jax.custom_jvp\n"
            "    def solve(a): ...  # the loop, which finds x with f(x, a) = 0\n\n"
            "    @solve.defjvp\n"
            "    def _(primals, tangents):\n"
            "        x = solve(*primals)\n"
            "        return x, -tangents[0] * df_da(x, *primals) / df_dx(x, *primals)"
        ) from None


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(type(c) is not ad.Zero for c in cotangents)
    if not any(given):
        return [None] * len(operands)
    program = _transposed_program(call.program, linear, given, call.row_length)
    avals = [x.aval if flag else jax.typeof(x) for x, flag in zip(operands, linear, strict=True)]
    # The program itself sums a per-row operand over the row.
    summed = tuple(
        tuple(
            d
            for d, size in enumerate(layout.domain)
            if size != call.shape[d] and (is_row or d not in call.axes)
        )
        for layout, is_row in zip(
            only(call.operand_layouts(avals), linear), program.row_outputs, strict=True
        )
    )
    derived = call.replace(
        program=program,
        summed=summed,
        operand_leads=without(call.operand_leads, linear) + only(call.result_leads, given),
        result_leads=only(call.operand_leads, linear),
    )
    results = _bind_needed(derived, without(operands, linear) + only(cotangents, given))
    placed = list(map(sharding.placed_as, results, only(avals, linear)))
    return merged(linear, placed, [None] * len(operands))


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
