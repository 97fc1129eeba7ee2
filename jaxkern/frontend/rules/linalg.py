"""The rules of the decompositions and solves that `jaxkern.maths.linalg` writes as loops."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import TooLargeForLane
from jaxkern.frontend import steps
from jaxkern.frontend.arrays import Array
from jaxkern.frontend.elements import Element, from_parts, is_half, parts
from jaxkern.frontend.folding import multiply_add
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import Numbers, Rule, register
from jaxkern.frontend.rules.composites import keywords_of
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Step
from jaxkern.ir.attributes import Traits
from jaxkern.ir.graph import Node
from jaxkern.ir.indices import Index
from jaxkern.ir.ops import Op
from jaxkern.maths import linalg
from jaxkern.maths.linalg import blocked
from jaxkern.maths.linalg.blocked.strips import leading_product_p

# Past these, LAPACK's routines are faster: than a blocked form, and than any other.
MAX_BLOCKED_ORDER, MAX_ORDER = 256, 64
# A matrix with a longer side has one form in a lane and another alone.
UNROLLED_ORDER = 8
# The first operand of these is a vector. That of the others is a matrix.
_OF_VECTORS = ("lu_pivots_to_permutation", "tridiagonal_solve")


def _own_shape(name: str, first: Any) -> tuple[int, ...]:
    """That of the first operand, less its batch axes."""
    return first.shape[-1 if name in _OF_VECTORS else -2 :]


def _refusal(eqn: JaxprEqn) -> str | None:
    name, first = eqn.primitive.name, jaxprs.type_of(eqn.invars[0])
    if not all(isinstance(n, int) for x in eqn.invars for n in jaxprs.type_of(x).shape):
        return f"it uses {name} on a symbolic shape"
    if is_half(first.dtype):
        return f"it uses {name} on {first.dtype}"
    most = MAX_BLOCKED_ORDER if name in blocked.FORMS else MAX_ORDER
    if name not in _OF_VECTORS and math.prod(shape := first.shape[-2:]) > most**2:
        return f"it uses {name} on a matrix of shape {shape}, larger than {most} x {most}"
    return linalg.REFUSALS[name](**eqn.params) if name in linalg.REFUSALS else None


def _form(name: str, rank: int, params: tuple[Any, ...], is_blocked: bool) -> Callable[..., Any]:
    """For a first operand of this rank."""
    if rank > (1 if name in _OF_VECTORS else 2):
        inner = _form(name, rank - 1, params, is_blocked)
        return (
            (lambda *args: lax.map(lambda xs: inner(*xs), args)) if is_blocked else jax.vmap(inner)
        )

    def function(*args: Any) -> Any:
        results = (blocked.FORMS if is_blocked else linalg.FORMS)[name](*args, **dict(params))
        return linalg.SIGNS[name](*results) if name in linalg.SIGNS else results

    return function


@functools.lru_cache(256)
def _traced(
    name: str, avals: tuple[ShapedArray, ...], params: tuple[Any, ...], is_blocked: bool
) -> ClosedJaxpr:
    with jaxprs.standard_settings(jaxprs.has_64_bits([x.dtype for x in avals])):
        return jaxprs.trace(_form(name, avals[0].ndim, params, is_blocked), avals)


def _understood(eqn: JaxprEqn) -> tuple[Any, ...]:
    names = keywords_of(linalg.FORMS[eqn.primitive.name])
    return tuple(x for x in eqn.params.items() if x[0] in names)


def _inlined(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """None if its form depends on the schedule."""
    if _refusal(eqn):
        return None
    name, avals = eqn.primitive.name, tuple(jaxprs.bare(x.aval) for x in eqn.invars)
    has_entries = all(x.size for x in avals)
    if name in blocked.FORMS and has_entries and max(_own_shape(name, avals[0])) > UNROLLED_ORDER:
        return None
    return _traced(name, avals, _understood(eqn), False)


_opened = functools.lru_cache(256)(steps.flatten)


def _expand(scope: Scope, step: Step, *args: Array) -> list[Array]:
    if not scope.alone and math.prod(_own_shape(step.name, args[0])) > MAX_ORDER**2:
        raise TooLargeForLane
    avals = tuple(ShapedArray(x.shape, x.dtype) for x in args)
    block = _opened(_traced(step.name, avals, _understood(step.eqn), scope.alone))
    return scope.replace(row_length=None).run(block, args)


def _leading_product(scope: Scope, step: Step, x: Array, y: Array, terms: Array) -> Array:
    b, start = scope.b, parts(scope.filled(x, 0).element)
    count, traits = b.clamp(terms.item(), x.shape[0]), Traits((Op.ADD,) * len(start), in_order=True)

    def entry(index: Index) -> Element:
        def add(axes: Sequence[Node], total: list[Node]) -> Sequence[Node]:
            factors = x.at((*axes, index[0])), y.at((*axes, index[1]))
            return parts(multiply_add(b, *factors, from_parts(total)))

        return from_parts(b.nest(x.shape[:1], count, start, add, traits))

    return scope.settled(scope.formula(step.output, entry))


def _batch_axes(step: Step) -> Iterator[list[Axis]]:
    count = step.inputs[0].ndim - (1 if step.name in _OF_VECTORS else 2)
    return ([(x, d) for x in (*step.inputs, *step.outputs)] for d in range(count))


for _name, _each in linalg.FORMS.items():
    _rule = Rule(
        _expand,
        params=keywords_of(_each),
        inline=_inlined,
        refuse=lambda step: _refusal(step.eqn),
        links=_batch_axes,
    )
    register(_name, _rule, Numbers.ANY if _name in linalg.COMPLEX else Numbers.REAL)
register(leading_product_p.name, Rule(_leading_product))
