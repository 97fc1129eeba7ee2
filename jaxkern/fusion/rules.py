"""A fused function's derivatives, batches and live parts, each of which is a fused function."""

import contextlib
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad, batching, partial_eval

from jaxkern import compat
from jaxkern.frontend import dependence, jaxprs, registry, slicing
from jaxkern.frontend.program import Flags, Program, per_program
from jaxkern.fusion import remaking
from jaxkern.fusion.core import evaluate, fused_p, retraced
from jaxkern.fusion.opening import is_plain_call
from jaxkern.primitive.flags import inexact, merged, only, without


@per_program
def _linearized(program: Program, moving: Flags) -> tuple[Program, Program, Flags]:
    """A program that also gives residuals; the linear one that takes them; and its results' flags.

    A residual that is far larger than what it is made from, such as the distances between two
    clouds, is made again by the linear program.
    """
    avals, floats = program.jaxpr.in_avals, inexact(program.jaxpr.out_avals)

    def both(*args: Any) -> list[Any]:
        primals, tangents = args[: len(avals)], args[len(avals) :]

        def function(*varied: Any) -> tuple[Sequence[Any], Sequence[Any]]:
            results = evaluate(program, merged(moving, varied, without(primals, moving)))
            return only(results, floats), without(results, floats)

        results, linear, others = jax.linearize(function, *only(primals, moving), has_aux=True)
        return [*merged(floats, results, others), *linear(*tangents)]

    whole = retraced(program, both, [*avals, *(x.to_tangent_aval() for x in only(avals, moving))])
    jaxpr = slicing.without_jits(whole.jaxpr, is_plain_call)
    inner, count = jaxpr.jaxpr, len(floats)
    primals, tangents = inner.invars[: len(avals)], inner.invars[len(avals) :]
    linear, cheap = slicing.reached(jaxpr, tangents), remaking.expanded(jaxpr)
    moved = tuple(isinstance(x, Var) and x in linear for x in inner.outvars[count:])
    outputs = list(compress(inner.outvars[count:], moved))

    def is_saved(eqn: JaxprEqn) -> bool:
        return linear.isdisjoint(eqn.outvars) and not cheap.issuperset(eqn.outvars)

    starts = slicing.needed(jaxpr, outputs, is_saved)[1]
    saved = [x for x in starts if x not in linear and x not in inner.constvars]

    def part(inputs: Sequence[Var], wanted: Sequence[Any]) -> Program:
        def function(*args: Any) -> list[Any]:
            return slicing.evaluate(jaxpr, dict(zip(inputs, args, strict=True)), wanted)

        return retraced(program, function, [x.aval for x in inputs])

    forward = part(primals, [*inner.outvars[:count], *saved])
    return (
        forward,
        part([*saved, *tangents], outputs),
        tuple(merged(floats, moved, [False] * count)),
    )


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, backend: str
) -> tuple[list[Any], list[Any]]:
    pairs = zip(tangents, inexact(program.jaxpr.in_avals), strict=True)
    moving = tuple(type(t) is not ad.Zero and is_inexact for t, is_inexact in pairs)
    forward, linear, moved = _linearized(program, moving)
    values = fused_p.bind(*primals, program=forward, backend=backend)
    results, saved = values[: len(moved)], values[len(moved) :]
    # A residual that is an operand is taken from there, and not copied by the forward program.
    given = dict(zip(forward.jaxpr.jaxpr.invars, primals, strict=True))
    atoms = forward.jaxpr.jaxpr.outvars[len(moved) :]
    saved = [
        given.get(x, y) if isinstance(x, Var) else y for x, y in zip(atoms, saved, strict=True)
    ]
    changes = fused_p.bind(*saved, *only(tangents, moving), program=linear, backend=backend)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in without(results, moved)]
    return results, merged(moved, changes, zeros)


@per_program
def _transposed(program: Program, linear: Flags, given: Flags) -> Program:
    jaxpr, count = program.jaxpr, len(linear) - sum(linear)

    def cotangents(*args: Any) -> Any:
        def function(*varied: Any) -> tuple[Any, ...]:
            return only(evaluate(program, merged(linear, varied, args[:count])), given)

        return jax.linear_transpose(function, *only(jaxpr.in_avals, linear))(args[count:])

    incoming = (x.to_ct_aval() for x in only(jaxpr.out_avals, given))
    return retraced(program, cotangents, [*without(jaxpr.in_avals, linear), *incoming])


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Program, backend: str) -> Any:
    linear = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(type(c) is not ad.Zero for c in cotangents)
    if not any(given):
        return [None] * len(operands)
    args = *without(operands, linear), *only(cotangents, given)
    results = fused_p.bind(*args, program=_transposed(program, linear, given), backend=backend)
    return merged(linear, results, [None] * len(operands))


@per_program
def _batched(
    program: Program,
    avals: tuple[Any, ...],
    dims: tuple[int | None, ...],
    axis: tuple[Any, Any],
) -> tuple[Program, list[int | None]]:
    """A result that depends on no mapped operand gets no axis, as under `jax.vmap`."""
    size, spmd_name = axis

    def mapped(out_axes: list[int | None]) -> tuple[Program, list[int | None]]:
        function = jax.vmap(
            lambda *args: evaluate(program, args),
            dims,
            out_axes,
            axis_size=size,
            spmd_axis_name=spmd_name,
        )
        return retraced(program, function, avals), out_axes

    depends = dependence.outputs(program.jaxpr, [d is not None for d in dims])
    # Some primitive's own rule may batch more than it must.
    with contextlib.suppress(ValueError):
        return mapped([0 if flag else None for flag in depends])
    return mapped([0] * len(depends))


def _batch(
    axis_data: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    program: Program,
    backend: str,
) -> tuple[list[Any], list[int | None]]:
    out_axes: list[int | None] = [None] * len(program.jaxpr.out_avals)
    if any(d is not None for d in dims):
        axis = axis_data.size, axis_data.spmd_name
        program, out_axes = _batched(program, tuple(map(jax.typeof, args)), tuple(dims), axis)
    return fused_p.bind(*args, program=program, backend=backend), out_axes


@per_program
def _pruned(program: Program, used: Flags) -> tuple[Program, list[bool]]:
    jaxpr, needed = jaxprs.prune(program.jaxpr, used)
    return program if all(used) and all(needed) else program.replace(jaxpr=jaxpr), needed


def _dce(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    program, needed = _pruned(eqn.params["program"], tuple(used))
    return list(needed), eqn.replace(
        invars=list(compress(eqn.invars, needed)),
        outvars=list(compress(eqn.outvars, used)),
        params={**eqn.params, "program": program},
    )


ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.dce_rules[fused_p] = compat.dce_rule(_dce)
# Inside a kernel it is only a call.
registry.register(
    fused_p.name,
    registry.Rule(params=("program", "backend"), inline=lambda eqn: eqn.params["program"].jaxpr),
)
