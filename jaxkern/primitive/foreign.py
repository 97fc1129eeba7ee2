"""`checkify`, `jet` and `sparsify` have a rule for each primitive. To them, ours are a `jit`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import checkify, jet
from jax.extend.core import Primitive, primitives

from jaxkern import jaxprs
from jaxkern.jaxprs import compat

# From a primitive's operands and parameters to its results, in plain JAX.
_PLAIN: dict[Primitive, Callable[..., Sequence[Any]]] = {}


def register(primitive: Primitive, plain: Callable[..., Sequence[Any]]) -> None:
    _PLAIN[primitive] = plain
    compat.CHECKIFY_RULES[primitive] = functools.partial(_checkify, primitive)
    jet.jet_rules[primitive] = functools.partial(_jet, primitive)


def notice_sparsify() -> None:
    """Its module takes a third as long to import as JAX does, so only the user imports it."""
    if module := sys.modules.get("jax.experimental.sparse.transform"):
        for rules in (module.sparse_rules_bcoo, module.sparse_rules_bcsr):
            rules.update({x: functools.partial(_sparsify, rules, x) for x in _PLAIN})


def _as_jit(primitive: Primitive, params: Any, operands: Sequence[Any]) -> dict[str, Any]:
    """The parameters of a `jit` that does what the primitive does."""
    function = jax.jit(lambda *args: _PLAIN[primitive](*args, **params))
    (eqn,) = jaxprs.trace_in_place(function, operands)[0].jaxpr.eqns
    return eqn.params


def _checkify(primitive: Primitive, *args: Any, **params: Any) -> Any:
    count = len(jaxprs.PROGRAMS[primitive](params).jaxpr.in_avals)
    (*_, error, enabled), operands = args[: len(args) - count], args[len(args) - count :]
    if enabled <= checkify.user_checks:
        return error, primitive.bind(*operands, **params)
    as_jit = _as_jit(primitive, params, list(map(jax.typeof, operands)))
    return compat.CHECKIFY_RULES[primitives.jit_p](*args, **as_jit)


def _jet(primitive: Primitive, primals: Sequence[Any], series: Any, **params: Any) -> Any:
    as_jit = _as_jit(primitive, params, list(map(jax.typeof, primals)))
    return jet.jet_rules[primitives.jit_p](primals, series, **as_jit)


def _sparsify(rules: Any, primitive: Primitive, env: Any, *operands: Any, **params: Any) -> Any:
    avals = [jaxprs.bare(jax.typeof(env.data(x)), x.shape) for x in operands]
    return rules[primitives.jit_p](env, *operands, **_as_jit(primitive, params, avals))
