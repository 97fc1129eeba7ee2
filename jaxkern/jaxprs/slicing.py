"""The parts of a jaxpr that some values lead to, or come from."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxkern.jaxprs import core


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def reached(jaxpr: ClosedJaxpr, start: Iterable[Var]) -> set[Var]:
    """The variables that are computed from these. An equation is taken whole."""
    found = set(start)
    for eqn in jaxpr.jaxpr.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def needed(
    jaxpr: ClosedJaxpr,
    wanted: Sequence[Any],
    stops: Callable[[JaxprEqn], bool],
    kept: Sequence[JaxprEqn] = (),
) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations that give some values, short of those that stop; and what they start from.

    The `kept` ones are among them, whether or not their results are needed.
    """
    found, eqns, always = dict.fromkeys(variables(wanted)), [], set(map(id, kept))
    for eqn in reversed(jaxpr.jaxpr.eqns):
        if id(eqn) in always or (any(x in found for x in eqn.outvars) and not stops(eqn)):
            eqns.append(eqn)
            found.update(dict.fromkeys(variables(eqn.invars)))
    made = {x for eqn in eqns for x in eqn.outvars}
    return eqns[::-1], [x for x in found if x not in made]


def evaluate(
    jaxpr: ClosedJaxpr,
    known: Mapping[Var, Any],
    wanted: Sequence[Any],
    kept: Sequence[JaxprEqn] = (),
    apply: core.Apply = core.bind,
) -> list[Any]:
    """Some of a jaxpr's values, from others."""
    values = {**dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)), **known}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def is_known(eqn: JaxprEqn) -> bool:
        return any(x in known for x in eqn.outvars)

    for eqn in needed(jaxpr, wanted, is_known, kept)[0]:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, wanted))


def without_jits(
    jaxpr: ClosedJaxpr, opens: Callable[[JaxprEqn], bool] = lambda eqn: True
) -> ClosedJaxpr:
    def apply(eqn: JaxprEqn, args: list[Any], call: JaxprEqn | None = None) -> Sequence[Any]:
        if call:
            eqn = eqn.replace(source_info=core.blamed(eqn, call).source_info)
        if eqn.primitive.name != "jit" or not opens(eqn):
            return core.bind(eqn, args)
        return core.run(core.callee(eqn), args, functools.partial(apply, call=eqn))

    if not any(eqn.primitive.name == "jit" for eqn in jaxpr.jaxpr.eqns):
        return jaxpr
    return core.trace_in_place(lambda *args: core.run(jaxpr, args, apply), jaxpr.in_avals)[0]
