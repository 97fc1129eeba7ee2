"""The rules of the decompositions and solves that `jaxkern.maths.linalg` writes as loops."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend.axes import Axis
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.composites import keywords_of
from jaxkern.frontend.steps import Step
from jaxkern.maths import linalg

# Past this, LAPACK's blocked routines are faster than a matrix in each lane.
MAX_ORDER = 64
# The first operand of these is a vector. That of the others is a matrix.
_OF_VECTORS = ("lu_pivots_to_permutation", "tridiagonal_solve")


def _refusal(eqn: JaxprEqn) -> str | None:
    name, first = eqn.primitive.name, jaxprs.type_of(eqn.invars[0])
    if not all(isinstance(n, int) for x in eqn.invars for n in jaxprs.type_of(x).shape):
        return f"it uses {name} on a symbolic shape"
    if is_half(first.dtype):
        return f"it uses {name} on {first.dtype}"
    if name not in _OF_VECTORS and math.prod(shape := first.shape[-2:]) > MAX_ORDER**2:
        return f"it uses {name} on a matrix of shape {shape}, larger than {MAX_ORDER} x {MAX_ORDER}"
    return linalg.REFUSALS[name](**eqn.params) if name in linalg.REFUSALS else None


@functools.lru_cache(256)
def _traced(name: str, avals: tuple[ShapedArray, ...], params: tuple[Any, ...]) -> ClosedJaxpr:
    def function(*args: Any) -> Any:
        results = linalg.FORMS[name](*args, **dict(params))
        return linalg.SIGNS[name](*results) if name in linalg.SIGNS else results

    for _ in range(avals[0].ndim - (1 if name in _OF_VECTORS else 2)):
        function = jax.vmap(function)
    with jaxprs.standard_settings(jaxprs.has_64_bits([x.dtype for x in avals])):
        return jaxprs.trace(function, avals)


def _inlined(eqn: JaxprEqn) -> ClosedJaxpr | None:
    if _refusal(eqn):
        return None
    name, avals = eqn.primitive.name, tuple(jaxprs.bare(x.aval) for x in eqn.invars)
    understood = keywords_of(linalg.FORMS[name])
    return _traced(name, avals, tuple(x for x in eqn.params.items() if x[0] in understood))


def _batch_axes(step: Step) -> Iterator[list[Axis]]:
    count = step.inputs[0].ndim - (1 if step.name in _OF_VECTORS else 2)
    return ([(x, d) for x in (*step.inputs, *step.outputs)] for d in range(count))


for _name, _form in linalg.FORMS.items():
    _rule = Rule(
        params=keywords_of(_form),
        inline=_inlined,
        refuse=lambda step: _refusal(step.eqn),
        links=_batch_axes,
    )
    register(_name, _rule, Numbers.REAL)
