"""Derivatives. Each is the same primitive with a derived program, so any order is one kernel.

The tangent kernel computes what it needs of the primal again. Its residuals are the inputs, and the
few values of `residuals.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxkern import jaxprs
from jaxkern.errors import ByDesign, Unsupported
from jaxkern.frontend import inline
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.frontend.signs import has_free_signs
from jaxkern.jaxprs import compat
from jaxkern.jaxprs.dependence import Dependence
from jaxkern.primitive import choosing, residuals, route, sharding, shared_rules, tape
from jaxkern.primitive.core import bind, kernel_p, pruned
from jaxkern.primitive.flags import inexact, merged, only, without


def _bind_needed(call: Call, operands: Sequence[Any]) -> list[Any]:
    call, needed = pruned(call, [True] * len(call.summed), list(map(jax.typeof, operands)))
    return bind(call.replace(donated=()), only(operands, needed))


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
        return jax.vjp(_of_moving(program, moving, primals), *only(primals, moving))[0]

    derived = program.derive(values, jaxpr.in_avals)
    used = [True] * len(jaxpr.out_avals)
    same_types = list(derived.jaxpr.out_avals) == list(jaxpr.out_avals)
    return (
        derived.replace(jaxpr=jaxprs.prune(derived.jaxpr, used, True)[0]) if same_types else program
    )


def _moved(program: Program, moving: Flags, wanted: Flags, *args: Any) -> list[Any]:
    """From the inputs and the moving ones' tangents, to the results and the wanted tangents."""
    primals, given = args[: len(moving)], args[len(moving) :]
    results, moved = jax.jvp(_of_moving(program, moving, primals), only(primals, moving), given)
    return [*results, *only(moved, wanted)]


@per_program
def _tangent_program(program: Program, moving: Flags) -> tuple[Program, Flags]:
    """From the inputs and the moving ones' tangents, to the outputs'; and which outputs move."""
    avals, floats = program.jaxpr.in_avals, inexact(program.jaxpr.out_avals)
    tangent, moves = program.derive(
        lambda *args: _moved(program, moving, floats, *args)[len(floats) :],
        [*avals, *only(avals, moving)],
        row_inputs=program.row_inputs + only(program.row_inputs, moving),
        row_outputs=only(program.row_outputs, floats),
        suffix=program.suffix + "_jvp",
    ).without_zeros()
    return tangent, tuple(merged(floats, moves, [False] * len(floats)))


@per_program
def _with_residuals(program: Program, moving: Flags, gives_row: bool) -> residuals.Split | None:
    # A loss's value is often unused, and its statistics would then cost a kernel of their own.
    if not (gives_row or any(map(has_free_signs, jaxprs.equations(program.jaxpr.jaxpr)))):
        return None
    avals, (tangent, moves) = program.jaxpr.in_avals, _tangent_program(program, moving)
    both = functools.partial(_moved, program, moving, moves)
    jaxpr = program.derive(both, [*avals, *only(avals, moving)]).jaxpr
    return residuals.split(program, jaxpr, tangent, gives_row)


def _zero(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    given = zip(tangents, inexact(call.program.jaxpr.in_avals), strict=True)
    moving = tuple(type(t) is not ad.Zero and is_inexact for t, is_inexact in given)
    if not any(moving):
        results = bind(call, primals)
        return results, list(map(_zero, results))
    call = choosing.for_derivative(call, primals)
    if other_form := _other_form(call, primals, moving):
        return _jvp_of(other_form, primals, only(tangents, moving), moving)
    program, count = call.program, len(call.summed)
    tangent, moves = _tangent_program(program, moving)
    split = _with_residuals(program, moving, bool(call.axes) and any(program.row_outputs))
    forward, tangent = split or (_primal_program(program, moving), tangent)
    more = len(forward.row_outputs) - count
    results = bind(
        call.replace(
            program=forward,
            summed=call.summed + ((),) * more,
            result_leads=call.result_leads + (0,) * more,
        ),
        primals,
    )
    results, handed = results[:count], results[count:]
    derived = call.replace(
        program=tangent,
        summed=only(call.summed, moves),
        operand_leads=call.operand_leads + only(call.operand_leads, moving) + (0,) * more,
        result_leads=only(call.result_leads, moves),
    )
    operands = [*primals, *only(tangents, moving), *handed]
    moved = _bind_needed(derived, operands) if any(moves) else ()
    return results, merged(moves, moved, list(map(_zero, without(results, moves))))


def _other_form(call: Call, primals: Sequence[Any], moving: Flags) -> Callable[..., Any] | None:
    """What to differentiate in its place: if it loses, or its rules would not run as in JAX."""
    try:
        if call.is_chosen is False and choosing.means_plain_jax(call.program):
            raise ByDesign(route.WITH_DERIVATIVE, 'use backend("native")')
        if staged := shared_rules.in_stages(call, primals, moving):
            return staged
        if _tangent_program(call.program, moving)[0].jaxpr.effects:
            raise _effects_in_a_rule()
    except Unsupported as error:
        route.fall_back(call.program.origin, call.backend, error)
        return functools.partial(inline.run, call)
    return None


def _effects_in_a_rule() -> Unsupported:
    return Unsupported("a custom derivative in it has side effects", "move them outside it")


def _jvp_of(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], moving: Flags
) -> tuple[Any, Any]:
    moves: list[bool] = []

    def noting_what_moves(*varied: Any) -> Any:
        results = function(*merged(moving, varied, without(primals, moving)))
        moves.extend(
            isinstance(y, ad.JVPTracer) and type(y.tangent) is not ad.Zero for y in results
        )
        return results

    results, moved = jax.jvp(noting_what_moves, only(primals, moving), tangents)
    return results, [
        t if flag else _zero(y) for y, t, flag in zip(results, moved, moves, strict=True)
    ]


@per_program
def _transposed_program(
    program: Program, linear: Flags, given: Flags, row_length: Any
) -> tuple[Program, Flags]:
    """From the other inputs and the given cotangents, to the linear inputs'; and which have one."""
    jaxpr = program.jaxpr
    known_avals = without(jaxpr.in_avals, linear)

    def transposed(apply: jaxprs.Apply) -> tuple[Program, Flags]:
        def cotangents(*args: Any) -> Any:
            known, incoming = args[: len(known_avals)], args[len(known_avals) :]
            # A backward rule may index a constant residual, which NumPy's arrays do not allow.
            consts = list(map(jnp.asarray, jaxpr.consts))

            def function(*varied: Any) -> tuple[Any, ...]:
                return only(jaxprs.run(jaxpr, merged(linear, varied, known), apply, consts), given)

            return jax.linear_transpose(function, *only(jaxpr.in_avals, linear))(incoming)

        derived = program.derive(
            cotangents,
            [*known_avals, *only(jaxpr.out_avals, given)],
            row_inputs=without(program.row_inputs, linear) + only(program.row_outputs, given),
            row_outputs=only(program.row_inputs, linear),
            suffix=program.suffix.removesuffix("_jvp") + "_vjp",
        )
        result, reached = derived.without_zeros()
        return result, tuple(merged(linear, reached, [False] * len(linear)))

    try:
        result = transposed(jaxprs.bind)
    except ValueError:
        Dependence(functools.partial(_check_reversible, program)).outputs(jaxpr, linear)
        raise
    # With effects it runs as plain JAX, which has no tape.
    is_too_long = not result[0].jaxpr.effects and tape.is_too_long(result[0].jaxpr, row_length)
    return transposed(tape.with_checkpoints) if is_too_long else result


def _check_reversible(program: Program, eqn: JaxprEqn, is_linear: Sequence[bool]) -> None:
    if any(is_linear) and eqn.primitive.name == "while":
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
    program, reached = _transposed_program(call.program, linear, given, call.row_length)
    avals = [x.aval if flag else jax.typeof(x) for x, flag in zip(operands, linear, strict=True)]
    # The program itself sums a per-row operand over the row.
    summed = tuple(
        tuple(
            d
            for d, size in enumerate(layout.domain)
            if size != call.shape[d] and (is_row or d not in call.axes)
        )
        for layout, is_row in zip(
            only(call.operand_layouts(avals), reached), program.row_outputs, strict=True
        )
    )
    derived = call.replace(
        program=program,
        summed=summed,
        operand_leads=without(call.operand_leads, linear) + only(call.result_leads, given),
        result_leads=only(call.operand_leads, reached),
    )
    args = without(operands, linear) + only(cotangents, given)
    if program.jaxpr.effects:
        results = route.run(derived, args, _effects_in_a_rule())
    else:
        results = _bind_needed(derived, args) if any(reached) else []
    placed = list(map(sharding.placed_as, results, only(avals, reached)))
    return merged(reached, placed, [None] * len(operands))


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
