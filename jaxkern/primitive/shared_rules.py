"""A `custom_vjp` of a value that items share runs once, on the sum of their cotangents.

So it does under `jax.vmap`. A kernel would run it for each item, which differs if the rule is not
linear, as when it clips a gradient. Such a rule therefore gets a call of its own, before the rest.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import inline
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.jaxprs import compat, slicing
from jaxkern.jaxprs.dependence import Dependence
from jaxkern.primitive import keys
from jaxkern.primitive.flags import inexact, only


@dataclasses.dataclass(frozen=True)
class _Stages:
    """`first` takes the `needed` operands. `second` takes them all, and then `first`'s results."""

    first: Program
    needed: Flags
    second: Program


def in_stages(call: Call, operands: Sequence[Any], moving: Flags) -> Callable[..., Any] | None:
    """The call as two, if it has such a rule. Raises `Unsupported` if that cannot be taken out."""
    if not _has_rules(call.program):
        return None
    domains = [x.domain for x in call.operand_layouts(operands)]
    for d in (d for d, n in enumerate(call.shape) if n != 1 and d not in call.axes):
        mapped = tuple(domain[d] != 1 for domain in domains)
        if not all(only(mapped, moving)) and (
            stages := _stages(call.program, mapped, moving, call.row_length if call.axes else None)
        ):
            return functools.partial(_run, call, stages, only(domains, stages.needed))
    return None


def _run(call: Call, stages: _Stages, domains: Sequence[Sequence[int]], *operands: Any) -> Any:
    def is_spanned(d: int) -> bool:
        return d in call.axes or any(domain[d] != 1 for domain in domains)

    shape = tuple(n if is_spanned(d) else 1 for d, n in enumerate(call.shape))
    first = Call.of(stages.first, shape, call.axes, call.backend)
    first = first.replace(operand_leads=only(call.operand_leads, stages.needed))
    values = keys.bind(first, only(operands, stages.needed))
    leads = call.operand_leads + (0,) * len(values)
    return keys.bind(call.replace(program=stages.second, operand_leads=leads), [*operands, *values])


@per_program
def _has_rules(program: Program) -> bool:
    return _holds_a_rule(*program.jaxpr.jaxpr.eqns)


def _holds_a_rule(*eqns: JaxprEqn) -> bool:
    return any(map(compat.is_custom_vjp, jaxprs.within(*eqns)))


@per_program
def _stages(program: Program, mapped: Flags, moving: Flags, row_length: Any) -> _Stages | None:
    if not _shared_rules(program.jaxpr, mapped, moving):
        return None
    jaxpr = program.derive(
        lambda *args: jaxprs.run(program.jaxpr, args, _opened), program.jaxpr.in_avals
    ).jaxpr
    inputs, rules = jaxpr.jaxpr.invars, _shared_rules(jaxpr, mapped, moving)
    own = slicing.reached(jaxpr, only(inputs, mapped))
    holders = [x for x in jaxpr.jaxpr.eqns if not rules.isdisjoint(map(id, jaxprs.within(x)))]
    if stuck := [x for x in holders if not own.isdisjoint(x.outvars)]:
        error = Unsupported(
            "a jax.custom_vjp of a shared value is in a loop or a branch, or takes a mapped one",
            "apply it to the shared value alone, before that",
        )
        error.line = jaxprs.user_line(stuck[0])
        raise error
    made = {x for eqn in holders for x in eqn.outvars}
    starts = slicing.needed(jaxpr, jaxpr.jaxpr.outvars, lambda x: not made.isdisjoint(x.outvars))[1]
    if not (handed := [x for x in starts if x in made]):
        return None
    sources = slicing.needed(jaxpr, handed, lambda eqn: False)[1]
    needed = tuple(x in sources for x in inputs)
    # Both calls lay a vector of this length out alike, whether or not it came from the row.
    rows = tuple(jaxprs.type_of(x).shape == (row_length,) for x in handed)

    def part(given: Sequence[Any], wanted: Sequence[Any], **changes: Any) -> Program:
        def function(*args: Any) -> list[Any]:
            return slicing.evaluate(jaxpr, dict(zip(given, args, strict=True)), wanted)

        return program.derive(function, [x.aval for x in given], **changes)

    return _Stages(
        part(
            only(inputs, needed),
            handed,
            row_inputs=only(program.row_inputs, needed),
            row_outputs=rows,
        ),
        needed,
        part([*inputs, *handed], jaxpr.jaxpr.outvars, row_inputs=program.row_inputs + rows),
    )


def _opened(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    """Applies an equation, with the calls, checkpoints and kernels around a rule opened."""
    if eqn.primitive.name in compat.CUSTOM_RULES or not _holds_a_rule(eqn):
        return jaxprs.bind(eqn, args)
    if eqn.primitive.name in compat.CALLS:
        return jaxprs.run(jaxprs.callee(eqn), args, _opened)
    if isinstance(call := eqn.params.get("call"), Call):
        body = jaxprs.trace(functools.partial(inline.run, call), [x.aval for x in eqn.invars])
        return jaxprs.run(body, args, _opened)
    program = jaxprs.program_in(eqn)
    return jaxprs.run(program.jaxpr, args, _opened) if program else jaxprs.bind(eqn, args)


def _shared_rules(jaxpr: ClosedJaxpr, mapped: Flags, moving: Flags) -> set[int]:
    """The ids of the `custom_vjp` equations that have a result which moves, and is not mapped."""
    moved: dict[int, list[bool]] = {}
    found: set[int] = set()

    def note(eqn: JaxprEqn, given: Sequence[bool]) -> None:
        if any(given) and compat.is_custom_vjp(eqn):
            floats = inexact([x.aval for x in eqn.outvars])
            earlier = moved.get(id(eqn), [False] * len(floats))
            flags = zip(floats, earlier, Dependence().results(eqn, given), strict=True)
            moved[id(eqn)] = [is_float and (old or new) for is_float, old, new in flags]

    def compare(eqn: JaxprEqn, given: Sequence[bool]) -> None:
        if not any(given):
            found.update(id(x) for x in jaxprs.within(eqn) if id(x) in moved)
        elif id(eqn) in moved and not all(only(Dependence().results(eqn, given), moved[id(eqn)])):
            found.add(id(eqn))

    # Nothing inside a rule's function is differentiated.
    Dependence(note, is_whole=compat.is_custom_vjp).outputs(jaxpr, moving)
    Dependence(compare).outputs(jaxpr, mapped)
    return found
