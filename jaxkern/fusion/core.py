"""The primitive that holds a fused function until it is lowered.

Regions are found only then, after every derivative and vmap, so that those share their work.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, Var

from jaxkern import jaxprs
from jaxkern.frontend.program import Origin, Program
from jaxkern.frontend.trace import program_of
from jaxkern.jaxprs import compat
from jaxkern.jaxprs.slicing import variables
from jaxkern.primitive import eager, foreign

fused_p = Primitive("jaxkern_fused")
fused_p.multiple_results = True
jaxprs.PROGRAMS[fused_p] = lambda params: params["program"]
fused_p.def_impl(lambda *args, program, backend: run(program.origin, backend, program.jaxpr, args))
fused_p.def_abstract_eval(lambda *args, program, backend: program.jaxpr.out_avals)

# The primitives whose jaxprs may be swapped for others of the same type.
_HOLDERS = ("scan", "while", "cond", "jit", "remat2", "shard_map")


def run(
    origin: Origin,
    backend: str,
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    floats: Collection[float] = (),
) -> list[Any]:
    """The jaxpr's results, by way of the primitive. `floats` is as in `eager.run`."""
    foreign.notice_sparsify()

    def compiled(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        return run(origin, backend, jaxprs.trace_in_place(lambda: function(*args), [])[0], ())

    wrapper = Wrapper(origin, backend, _runs_whole if compat.is_eager() else _is_pure)
    if compat.is_eager() and all(map(_runs_whole, jaxpr.jaxpr.eqns)):
        return eager.run(origin.name, (fused_p, backend), jaxpr, args, compiled, floats)
    if not (compat.is_eager() or compat.is_staged()):
        jaxpr, numbers = eager.taking_numbers(origin.name, jaxpr, floats)
        args = [*args, *numbers]
    return jax.core.eval_jaxpr(wrapper.around(jaxpr.jaxpr), jaxpr.consts, *args)


def _is_pure(eqn: JaxprEqn) -> bool:
    return not jaxprs.is_bound_to_its_place(eqn) and _is_on_arrays(eqn)


def _runs_whole(eqn: JaxprEqn) -> bool:
    """Outside `jit`, a loop with effects is compiled with its neighbours. A callback is not."""
    return _is_pure(eqn) or (eqn.primitive.name in _HOLDERS and _is_on_arrays(eqn))


def _is_on_arrays(eqn: JaxprEqn) -> bool:
    return all(isinstance(x.aval, ShapedArray) for x in (*eqn.invars, *eqn.outvars))


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Puts each run of the equations that it `takes` inside the primitive.

    Attributes:
      steady: if it wraps a body, the inputs that are the same in every step.
    """

    origin: Origin
    backend: str
    takes: Callable[[JaxprEqn], bool] = _is_pure
    steady: frozenset[Var] | None = None

    def around(self, jaxpr: Jaxpr) -> Jaxpr:
        runs = [(taken, list(eqns)) for taken, eqns in itertools.groupby(jaxpr.eqns, self.takes)]
        needed, wrapped = dict.fromkeys(variables(jaxpr.outvars)), list[JaxprEqn]()
        for taken, eqns in reversed(runs):
            wrapped += [self._one(eqns, needed)] if taken else map(self.inside, reversed(eqns))
            needed.update(dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars)))
        return jaxpr.replace(eqns=wrapped[::-1])

    def inside(self, eqn: JaxprEqn) -> JaxprEqn:
        """The equation with its bodies wrapped."""

        def wrapped(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(wrapped, x))
            if isinstance(x, Jaxpr):
                return pure.around(x)
            return ClosedJaxpr(pure.around(x.jaxpr), x.consts) if isinstance(x, ClosedJaxpr) else x

        if eqn.primitive.name not in _HOLDERS:
            return eqn
        pairs = zip(
            jaxprs.bodies(eqn.primitive.name, eqn.params), jaxprs.steady_inputs(eqn), strict=True
        )
        steady = frozenset(x for body, count in pairs for x in body.jaxpr.invars[:count])
        pure = Wrapper(self.origin, self.backend, steady=steady)
        return eqn.replace(params={key: wrapped(x) for key, x in eqn.params.items()})

    def _one(self, eqns: Sequence[JaxprEqn], needed: Collection[Var]) -> JaxprEqn:
        made = dict.fromkeys(x for eqn in eqns for x in eqn.outvars)
        inputs = list(
            dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars) if x not in made)
        )
        outputs = [x for x in needed if x in made]
        jaxpr = compat.closed(jaxprs.from_equations(inputs, outputs, eqns))
        places = (i for i, x in enumerate(inputs) if x in (self.steady or ()))
        steady = None if self.steady is None else tuple(places)
        params = {
            "program": program_of(self.origin, jaxpr).replace(steady=steady),
            "backend": self.backend,
        }
        return eqns[0].replace(invars=[*inputs], outvars=outputs, primitive=fused_p, params=params)


def bind(program: Program, backend: str, args: Sequence[Any]) -> list[Any]:
    """A derivative may have effects that the function had not, from a rule of the user's."""
    if all(map(_is_pure, program.jaxpr.jaxpr.eqns)):
        return fused_p.bind(*args, program=program, backend=backend)
    return run(program.origin, backend, program.jaxpr, args)


def retraced(program: Program, function: Callable[..., Any], avals: Sequence[Any]) -> Program:
    """Unlike a kernel's program, this one keeps the types that a mesh gives."""
    with program.settings():
        return program.replace(jaxpr=jaxprs.trace_in_place(function, avals)[0])


def evaluate(program: Program, args: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(program.jaxpr.jaxpr, program.jaxpr.consts, *args)
