"""Keys that are equal for jaxprs that compute the same, though each was traced by itself.

Custom derivative rules are left out, so a key serves only a jaxpr that is differentiated no more.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxkern import jaxprs
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.jaxprs import compat

# A larger constant is known by its identity, which needs no pass over it.
_COMPARED_ENTRIES = 4096


class Key:
    """A tuple that is hashed once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Key) and self._parts == other._parts)


@dataclasses.dataclass(frozen=True)
class _Itself:
    """Keeps an object alive, so that no other takes its id."""

    identity: int
    value: Any = dataclasses.field(compare=False)


def spelled(x: Any) -> Any:
    """A key that tells apart values that are equal, such as 1 and True, or 0.0 and -0.0."""
    if type(x) in (str, type(None)):
        return x
    if isinstance(x, int):
        return type(x), x
    if isinstance(x, float | complex | np.generic):
        return type(x), np.asarray(x).tobytes()
    if isinstance(x, tuple | list | frozenset):
        return type(x), (frozenset if isinstance(x, frozenset) else tuple)(map(spelled, x))
    if isinstance(x, np.ndarray | jax.Array):
        is_short = x.size <= _COMPARED_ENTRIES and isinstance(x.dtype, np.dtype)
        return (x.dtype, x.shape, np.asarray(x).tobytes()) if is_short else _Itself(id(x), x)
    if isinstance(x, Jaxpr | ClosedJaxpr):
        return _whole(x)
    if isinstance(x, Program):
        return _of_program(x)
    if isinstance(x, Call):
        return tuple(map(spelled, vars(x).values()))
    if not is_hashable(x):
        return _Itself(id(x), x)
    fields = dataclasses.fields(x) if dataclasses.is_dataclass(x) and type(x) is not type else ()
    return type(x), x, *(spelled(getattr(x, each.name)) for each in fields if each.compare)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@per_program
def _of_program(program: Program) -> Key:
    flags = program.row_inputs, program.row_outputs, program.x64, program.origin.rounds_every_step
    return Key(program.name, *flags, _whole(program.jaxpr))


_wholes: weakref.WeakKeyDictionary[Any, Key] = weakref.WeakKeyDictionary()


def _whole(jaxpr: Jaxpr | ClosedJaxpr) -> Key:
    if jaxpr not in _wholes:
        closed = compat.closed(jaxpr)
        key, literals = without_numbers(closed)
        _wholes[jaxpr] = Key(key, *map(spelled, (*closed.consts, *(x.val for x in literals))))
    return _wholes[jaxpr]


def opens(eqn: JaxprEqn) -> bool:
    """Whether `without_numbers` looks inside. JAX itself keeps the trace of a `jit`."""
    name = eqn.primitive.name
    return name in ("custom_jvp_call", "custom_vjp_call", "remat2") or jaxprs.can_restage(eqn)


def without_numbers(jaxpr: ClosedJaxpr) -> tuple[Key, list[Literal]]:
    """A key that holds only the types of the constants and of these literal operands."""
    literals: dict[int, tuple[int, Literal]] = {}

    def of_jaxpr(jaxpr: Jaxpr) -> Key:
        inputs = (*jaxpr.constvars, *jaxpr.invars)
        numbers = {x: i for i, x in enumerate(inputs)}

        def operand(x: Any) -> Hashable:
            if isinstance(x, Var):
                return numbers[x]
            return x.aval, literals.setdefault(id(x), (len(literals), x))[0]

        parts: list[Hashable] = [len(jaxpr.constvars), tuple(x.aval for x in inputs)]
        for eqn in jaxpr.eqns:
            parts.append((eqn.primitive, eqn.ctx, of_params(eqn), *map(operand, eqn.invars)))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        results = (
            numbers[x] if isinstance(x, Var) else (x.aval, spelled(x.val)) for x in jaxpr.outvars
        )
        return Key(*parts, tuple(results))

    def of_body(body: ClosedJaxpr) -> Hashable:
        return of_jaxpr(body.jaxpr), *map(spelled, body.consts)

    def of_params(eqn: JaxprEqn) -> Hashable:
        name, params = eqn.primitive.name, eqn.params
        if not opens(eqn):
            return tuple((key, spelled(x)) for key, x in params.items())
        if name in compat.CALLS:
            return of_body(jaxprs.callee(eqn))
        bodies = jaxprs.bodies(name, params)
        others = jaxprs.with_bodies(name, params, [None] * len(bodies))
        return *map(of_body, bodies), spelled(tuple(others.items()))

    return of_jaxpr(jaxpr.jaxpr), [x for _, x in literals.values()]
