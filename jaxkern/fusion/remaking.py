"""Arrays that are far larger than their sources are made where they are used, and not kept.

Two things would keep them: a derivative's residuals, and the operands of a loop. Either puts
a copy in another plan, so both copies get the mark of `twice.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.products import SCORES_EXPANSION
from jaxkern.frontend.scope import EXPANSION
from jaxkern.fusion import twice
from jaxkern.fusion.flow import LEAST_FORMULA, TINY, is_scores
from jaxkern.fusion.opening import is_plain_call
from jaxkern.ir.ops import MATHS
from jaxkern.jaxprs import compat, slicing

# A loop makes an array again in each step if it has this many entries, and so is far from the core,
# and if that takes no more than this many plain operations for each.
_FAR_ENTRIES, _CHEAPER_THAN_A_READ = 2**21, 12


def expanded(jaxpr: ClosedJaxpr) -> set[Var]:
    """The broadcasts, and the values that are cheap formulas of far smaller ones."""
    bases: dict[Var, int] = {}
    scores = set[Var]()
    for eqn in (x for x in jaxpr.jaxpr.eqns if _is_cheap(x) or is_scores(x)):
        has_scores = is_scores(eqn) or not scores.isdisjoint(slicing.variables(eqn.invars))
        expansion = SCORES_EXPANSION if has_scores else EXPANSION
        base = max((bases.get(x, _size(x)) for x in slicing.variables(eqn.invars)), default=1)
        least = min(map(_size, eqn.outvars), default=0)
        is_free = eqn.primitive.name == "broadcast_in_dim"
        if is_free or least >= max(expansion * base, LEAST_FORMULA):
            bases.update(dict.fromkeys(eqn.outvars, base))
            scores.update(eqn.outvars * has_scores)
    return set(bases)


def with_totals_apart(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr, with the long sums taken out of each custom_jvp of an expanded value.

    What stays under the rule is then cheap, as a softmax is once its totals are known.
    """
    formulas = expanded(jaxpr)

    def is_split(eqn: JaxprEqn) -> bool:
        if eqn.primitive.name != "custom_jvp_call" or eqn.effects or len(eqn.invars) != 1:
            return False
        return not formulas.isdisjoint(slicing.variables(eqn.invars)) and not _is_cheap(eqn)

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return _split(eqn, *args) if is_split(eqn) else jaxprs.bind(eqn, args)

    if not any(map(is_split, jaxpr.jaxpr.eqns)):
        return jaxpr
    return jaxprs.trace(lambda *args: jaxprs.run(jaxpr, args, apply), jaxpr.in_avals)


def _split(eqn: JaxprEqn, operand: Any) -> Sequence[Any]:
    body = slicing.without_jits(jaxprs.callee(eqn), is_plain_call)
    (source,), results = body.jaxpr.invars, body.jaxpr.outvars
    cut = [x for own in body.jaxpr.eqns for x in own.outvars if _size(x) < _size(source)]

    @jax.custom_jvp
    def rest(x: Any, totals: list[Any]) -> list[Any]:
        return slicing.evaluate(body, dict(zip([source, *cut], [x, *totals], strict=True)), results)

    @rest.defjvp
    def _by_its_own_rule(primals: Any, tangents: Any) -> Any:
        return jax.jvp(lambda x: jaxprs.bind(eqn, [x]), primals[:1], tangents[:1])

    return rest(operand, slicing.evaluate(body, {source: jax.lax.stop_gradient(operand)}, cut))


def _size(var: Any) -> int:
    return math.prod(n if isinstance(n, int) else 1 for n in jaxprs.type_of(var).shape)


def _is_cheap(eqn: JaxprEqn) -> bool:
    name, rule = eqn.primitive.name, registry.find(eqn)
    if name == "dot_general":
        shape = jaxprs.type_of(eqn.invars[0]).shape
        sizes = [shape[d] for d in eqn.params["dimension_numbers"][0][0]]
        return all(isinstance(n, int) for n in sizes) and math.prod(sizes) <= TINY
    if name == "reduce_sum":
        return twice.is_short_sum(_size(eqn.invars[0]), _size(eqn.outvars[0]))
    if (
        not rule
        or eqn.effects
        or jaxprs.bodies(name, eqn.params)
        or name.startswith(("random_", "conv_", "scatter-"))
    ):
        return False
    return all(_is_cheap(x) for body in jaxprs_in_params(eqn.params) for x in body.eqns)


def inside_loops(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr, with each large, cheap formula that a loop takes moved into that loop."""
    loops = (x for x in jaxprs.equations(jaxpr.jaxpr) if x.primitive.name in ("scan", "while"))
    if all(_size(x) < _FAR_ENTRIES for eqn in loops for x in eqn.invars):
        return jaxpr
    flat = slicing.without_jits(jaxpr, is_plain_call)
    formulas = expanded(flat)
    values: dict[Var, Any] = {}

    def is_source(eqn: JaxprEqn) -> bool:
        return not formulas.issuperset(eqn.outvars)

    def is_moved(x: Any) -> bool:
        if not isinstance(x, Var) or x not in formulas or _size(x) < _FAR_ENTRIES:
            return False
        eqns = slicing.needed(flat, [x], is_source)[0]
        work = sum(_cost(eqn) * _size(eqn.outvars[0]) for eqn in eqns)
        return 0 < work <= _CHEAPER_THAN_A_READ * _size(x)

    def moved_into(eqn: JaxprEqn) -> dict[int, Any]:
        return {i: x for i, x in enumerate(eqn.invars[: _constants(eqn)]) if is_moved(x)}

    every = [x for eqn in flat.jaxpr.eqns for x in moved_into(eqn).values()]
    marking = twice.marking(slicing.needed(flat, every, is_source)[0])

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        moved = moved_into(eqn)

        def run_body(body: ClosedJaxpr, given: list[Any]) -> list[Any]:
            starts = slicing.needed(flat, list(moved.values()), is_source)[1]
            sources = {x: values[x] for x in starts if x in values}
            made = slicing.evaluate(flat, sources, list(moved.values()), apply=marking)
            again = {id(args[i]): x for i, x in zip(moved, made, strict=True)}
            return jaxprs.run(body, [again.get(id(x), x) for x in given])

        results = jaxprs.restaged(eqn, args, run_body) if moved else marking(eqn, args)
        values.update(zip(eqn.outvars, results, strict=True))
        return results

    def function(*args: Any) -> list[Any]:
        values.update(zip(flat.jaxpr.invars, args, strict=True))
        return jaxprs.run(flat, args, apply)

    whole = jaxprs.trace_in_place(function, flat.in_avals)[0]
    return jaxprs.prune(whole, [True] * len(whole.out_avals), keep_inputs=True)[0]


def _cost(eqn: JaxprEqn) -> int:
    name = eqn.primitive.name
    if name in MATHS or name in compat.CALLS or name == "dot_general":
        return _CHEAPER_THAN_A_READ + 1
    return int(name != "broadcast_in_dim")


def _constants(eqn: JaxprEqn) -> int:
    """How many of the operands are the same in every step of a loop."""
    return sum(jaxprs.steady_inputs(eqn)) if jaxprs.can_restage(eqn) else 0
