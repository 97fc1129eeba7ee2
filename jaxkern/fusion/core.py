"""The primitive that holds a fused function until it is lowered.

Regions are found only then, after every derivative and vmap, so that those share their work.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import xla

from jaxkern import compat
from jaxkern.frontend import jaxprs
from jaxkern.frontend.program import Origin, Program
from jaxkern.frontend.slicing import variables
from jaxkern.frontend.trace import program_of

fused_p = Primitive("jaxkern_fused")
fused_p.multiple_results = True
fused_p.def_impl(functools.partial(xla.apply_primitive, fused_p))
fused_p.def_abstract_eval(lambda *args, program, backend: program.jaxpr.out_avals)

# The primitives whose jaxprs may be swapped for others of the same type.
_HOLDERS = ("scan", "while", "cond", "jit", "remat2", "shard_map")


def call(origin: Origin, backend: str, function: Callable[[], Any]) -> tuple[Any, Sequence[Any]]:
    """The results of a function of no arguments, and the values that it closes over."""
    jaxpr, tree = jaxprs.trace_in_place(function, [])
    results = jax.core.eval_jaxpr(Wrapper(origin, backend).around(jaxpr.jaxpr), jaxpr.consts)
    return jax.tree.unflatten(tree, results), jaxpr.consts


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Puts a jaxpr's equations inside the primitive. Those with effects stay where they are."""

    origin: Origin
    backend: str

    def around(self, jaxpr: Jaxpr) -> Jaxpr:
        runs = [(is_pure, list(eqns)) for is_pure, eqns in itertools.groupby(jaxpr.eqns, _is_pure)]
        needed, wrapped = set(variables(jaxpr.outvars)), list[JaxprEqn]()
        for is_pure, eqns in reversed(runs):
            wrapped += [self._one(eqns, needed)] if is_pure else map(self.inside, reversed(eqns))
            needed.update(x for eqn in eqns for x in variables(eqn.invars))
        return jaxpr.replace(eqns=wrapped[::-1])

    def inside(self, eqn: JaxprEqn) -> JaxprEqn:
        """The equation with its bodies wrapped."""

        def wrapped(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(wrapped, x))
            if isinstance(x, Jaxpr):
                return self.around(x)
            return ClosedJaxpr(self.around(x.jaxpr), x.consts) if isinstance(x, ClosedJaxpr) else x

        if eqn.primitive.name not in _HOLDERS:
            return eqn
        return eqn.replace(params={key: wrapped(x) for key, x in eqn.params.items()})

    def _one(self, eqns: Sequence[JaxprEqn], needed: set[Var]) -> JaxprEqn:
        made = dict.fromkeys(x for eqn in eqns for x in eqn.outvars)
        inputs = list(
            dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars) if x not in made)
        )
        outputs = [x for x in made if x in needed]
        jaxpr = compat.closed(jaxprs.from_equations(inputs, outputs, eqns))
        params = {"program": program_of(self.origin, jaxpr), "backend": self.backend}
        return eqns[0].replace(invars=[*inputs], outvars=outputs, primitive=fused_p, params=params)


def bind(program: Program, backend: str, args: Sequence[Any]) -> list[Any]:
    """A derivative may have effects that the function had not, from a rule of the user's."""
    if not program.jaxpr.effects:
        return fused_p.bind(*args, program=program, backend=backend)
    jaxpr = Wrapper(program.origin, backend).around(program.jaxpr.jaxpr)
    return jax.core.eval_jaxpr(jaxpr, program.jaxpr.consts, *args)


def retraced(program: Program, function: Callable[..., Any], avals: Sequence[Any]) -> Program:
    """Unlike a kernel's program, this one keeps the types that a mesh gives."""
    with program.settings():
        return program.replace(jaxpr=jaxprs.trace_in_place(function, avals)[0])


def evaluate(program: Program, args: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(program.jaxpr.jaxpr, program.jaxpr.consts, *args)


def _is_pure(eqn: JaxprEqn) -> bool:
    return not eqn.effects and all(
        isinstance(x.aval, ShapedArray) for x in (*eqn.invars, *eqn.outvars)
    )
