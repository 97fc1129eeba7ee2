"""A fused function's derivatives, batches and live parts, each of which is a fused function."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Var, set_current_trace
from jax.interpreters import ad, batching, partial_eval

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.program import Flags, Program, per_program
from jaxkern.fusion import remaking, twice
from jaxkern.fusion.core import bind, evaluate, fused_p, retraced
from jaxkern.fusion.opening import is_plain_call
from jaxkern.jaxprs import compat, dependence, slicing
from jaxkern.primitive import equality
from jaxkern.primitive.flags import inexact, merged, only, without


@dataclasses.dataclass(frozen=True)
class _Parts:
    """A program in two parts, the first of which needs only some of its inputs.

    Attributes:
      early: gives the results that it can, and then what the other part takes from it.
      late: takes those values, and then the other inputs.
      is_late: for each result, which part gives it.
    """

    early: Program
    late: Program
    is_late: Flags

    def first(self, backend: str, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The early results, and the values for the late part."""
        values, jaxpr = bind(self.early, backend, args), self.early.jaxpr.jaxpr
        count = self.is_late.count(False)
        # A value that is an operand is taken from there, and not copied.
        given = dict(zip(jaxpr.invars, args, strict=True))
        pairs = zip(jaxpr.outvars[count:], values[count:], strict=True)
        return values[:count], [given.get(x, y) if isinstance(x, Var) else y for x, y in pairs]


@per_program
def _parts(program: Program, late_inputs: Flags) -> _Parts:
    """A value that is far larger than its sources is not handed over, but made again."""
    with program.settings():
        jaxpr = remaking.with_totals_apart(slicing.without_jits(program.jaxpr, is_plain_call))
    inner = jaxpr.jaxpr
    late, cheap = slicing.reached(jaxpr, only(inner.invars, late_inputs)), remaking.expanded(jaxpr)
    is_late = tuple(isinstance(x, Var) and x in late for x in inner.outvars)

    def is_early(eqn: JaxprEqn) -> bool:
        is_made_again = bool(eqn.outvars) and cheap.issuperset(eqn.outvars)
        return late.isdisjoint(slicing.variables(eqn.invars)) and not is_made_again

    effects = [
        [x for x in inner.eqns if x.effects and is_early(x) == flag] for flag in (True, False)
    ]
    outputs = only(inner.outvars, is_late)
    late_eqns, starts = slicing.needed(jaxpr, outputs, is_early, effects[1])
    handed = [x for x in starts if x not in late and x not in inner.constvars]
    early_outputs = [*without(inner.outvars, is_late), *handed]
    early_eqns = set(map(id, slicing.needed(jaxpr, early_outputs, lambda x: False, effects[0])[0]))
    marking = twice.marking([x for x in late_eqns if id(x) in early_eqns])

    def part(inputs: Sequence[Var], wanted: Sequence[Any], kept: Sequence[JaxprEqn]) -> Program:
        def function(*args: Any) -> list[Any]:
            known = dict(zip(inputs, args, strict=True))
            return slicing.evaluate(jaxpr, known, wanted, kept, marking)

        return retraced(program, function, [x.aval for x in inputs])

    return _Parts(
        part(without(inner.invars, late_inputs), early_outputs, effects[0]),
        part([*handed, *only(inner.invars, late_inputs)], outputs, effects[1]),
        is_late,
    )


def _by_jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`, with no equation that gives both a value and a tangent.

    `jax.linearize` gives that too, but drops a custom rule's tangent if it ignores the given ones.
    """
    unknown = [partial_eval.PartialVal.unknown(jax.typeof(t)) for t in tangents]
    both = linear_util.wrap_init(
        lambda *given: jax.tree.leaves(jax.jvp(function, primals, given)),
        debug_info=jaxprs.no_debug_info(),
    )
    linear, outputs, residuals = partial_eval.trace_to_jaxpr_nounits(both, unknown)
    late = iter(jax.core.eval_jaxpr(linear, residuals, *tangents))
    values = [x.get_known() if x.is_known() else next(late) for x in outputs]
    return values[: len(values) // 2], values[len(values) // 2 :]


def _by_linearize(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    results, linear = jax.linearize(function, *primals)
    return results, linear(*tangents)


@per_program
def _linearized(program: Program, moving: Flags) -> tuple[Program, Flags]:
    """From the inputs and the moving ones' tangents, to the results and theirs; and which move."""
    avals, floats = program.jaxpr.in_avals, inexact(program.jaxpr.out_avals)

    def both(differentiate: Callable[..., Any], *args: Any) -> list[Any]:
        primals, tangents = args[: len(avals)], args[len(avals) :]
        results, moved = differentiate(
            lambda *varied: evaluate(program, merged(moving, varied, without(primals, moving))),
            only(primals, moving),
            tangents,
        )
        return [*results, *only(moved, floats)]

    types = [*avals, *(x.to_tangent_aval() for x in only(avals, moving))]
    try:
        derived = retraced(program, functools.partial(both, _by_jvp), types)
    except NotImplementedError:
        # A primitive may have a rule for reverse mode alone.
        derived = retraced(program, functools.partial(both, _by_linearize), types)
    derived, moves = derived.without_zeros(len(floats))
    return derived, tuple(merged(floats, moves, [False] * len(floats)))


@per_program
def _passes_must_agree(program: Program, moving: Flags) -> bool:
    """Whether the user's backward pass computes a value again, and compares it with the first."""
    every = list(jaxprs.equations(program.jaxpr.jaxpr))
    has_rule = any(map(compat.is_custom_vjp, every)) and any(map(equality.is_peak, every))
    if not (has_rule or any(x.params.get("policy") for x in every)):
        return False

    def both(*args: Any) -> Any:
        results, back = jax.vjp(
            lambda *varied: evaluate(program, merged(moving, varied, without(args, moving))),
            *only(args, moving),
        )
        pairs = zip(results, inexact(program.jaxpr.out_avals), strict=True)
        return back([y if flag else np.zeros(y.shape, jax.dtypes.float0) for y, flag in pairs])

    try:
        return equality.compares_copies(retraced(program, both, program.jaxpr.in_avals).jaxpr)
    except Exception:
        # It has no reverse mode. If that is asked for, JAX says why.
        return False


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, backend: str
) -> tuple[list[Any], list[Any]]:
    pairs = zip(tangents, inexact(program.jaxpr.in_avals), strict=True)
    moving = tuple(type(t) is not ad.Zero and is_inexact for t, is_inexact in pairs)
    (derived, moves), given = _linearized(program, moving), only(tangents, moving)
    if _passes_must_agree(program, moving):
        values = evaluate(derived, [*primals, *given])
    else:
        parts = _parts(derived, (False,) * len(moving) + (True,) * len(given))
        early, residuals = parts.first(backend, primals)
        values = merged(parts.is_late, bind(parts.late, backend, [*residuals, *given]), early)
    results, changes = values[: len(moves)], values[len(moves) :]
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in without(results, moves)]
    return results, merged(moves, changes, zeros)


def _partial_eval(trace: Any, *tracers: Any, program: Program, backend: str) -> list[Any]:
    """This lets a scan keep a residual that is the same in every step only once."""
    unknown = tuple(not x.is_known() for x in tracers)
    parts = _parts(program, unknown) if any(unknown) and not all(unknown) else None
    if parts is None or not parts.early.jaxpr.eqns:
        return trace.default_process_primitive(
            fused_p, tracers, {"program": program, "backend": backend}
        )
    with set_current_trace(trace):
        results, handed = parts.first(backend, without(tracers, unknown))
    args, params = [*handed, *only(tracers, unknown)], {"program": parts.late, "backend": backend}
    return merged(parts.is_late, trace.default_process_primitive(fused_p, args, params), results)


@per_program
def _transposed(program: Program, linear: Flags, given: Flags) -> tuple[Program, Flags]:
    jaxpr, count = program.jaxpr, len(linear) - sum(linear)

    def cotangents(*args: Any) -> Any:
        def function(*varied: Any) -> tuple[Any, ...]:
            return only(evaluate(program, merged(linear, varied, args[:count])), given)

        return jax.linear_transpose(function, *only(jaxpr.in_avals, linear))(args[count:])

    incoming = (x.to_ct_aval() for x in only(jaxpr.out_avals, given))
    derived = retraced(program, cotangents, [*without(jaxpr.in_avals, linear), *incoming])
    derived, reached = derived.without_zeros()
    return derived, tuple(merged(linear, reached, [False] * len(linear)))


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Program, backend: str) -> Any:
    linear = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(type(c) is not ad.Zero for c in cotangents)
    if not any(given):
        return [None] * len(operands)
    args = *without(operands, linear), *only(cotangents, given)
    transposed, reached = _transposed(program, linear, given)
    return merged(reached, bind(transposed, backend, args), [None] * len(operands))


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
    return bind(program, backend, args), out_axes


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
partial_eval.custom_partial_eval_rules[fused_p] = _partial_eval
partial_eval.dce_rules[fused_p] = compat.dce_rule(_dce)
# Inside a kernel it is only a call.
registry.register(
    fused_p.name,
    registry.Rule(params=("program", "backend"), inline=lambda eqn: eqn.params["program"].jaxpr),
)
