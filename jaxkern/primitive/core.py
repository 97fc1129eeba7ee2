"""The primitive, its type rule and its dead-code rule."""

import functools
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval, xla

from jaxkern import jaxprs
from jaxkern.frontend import structure
from jaxkern.frontend.program import Call, Flags, Program, per_program
from jaxkern.jaxprs import compat
from jaxkern.primitive import sharding

kernel_p = Primitive("jaxkern")
kernel_p.multiple_results = True
jaxprs.PROGRAMS[kernel_p] = lambda params: params["call"].program

# The programs that came out of pruning, and whether that kept their inputs.
_settled: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()


def bind(call: Call, operands: Sequence[Any]) -> list[Any]:
    return kernel_p.bind(*sharding.vary_alike(operands), call=call)


def pruned(call: Call, used: Sequence[bool], operands: Sequence[Any]) -> tuple[Call, Flags]:
    """The call that gives only the used results, and which operands it takes."""
    # On a mesh, an unused operand may be the only one that says how the domain is split.
    keep_inputs = not sharding.mesh_of(operands).empty
    program, needed = _pruned(call.program, tuple(used), keep_inputs)
    return call.keeping(program, needed, used), needed


@per_program
def _pruned(program: Program, used: Flags, keep_inputs: bool) -> tuple[Program, Flags]:
    # JAX prunes again and again, and must reach a fixed point.
    if all(used) and _settled.get(program) == keep_inputs:
        return program, (True,) * len(program.row_inputs)
    jaxpr, needed = jaxprs.prune(program.jaxpr, used, keep_inputs)
    smaller = program.replace(
        jaxpr=jaxpr,
        row_inputs=tuple(compress(program.row_inputs, needed)),
        row_outputs=tuple(compress(program.row_outputs, used)),
    )
    _settled[smaller] = keep_inputs
    return smaller, tuple(needed)


def _abstract_eval(*operands: ShapedArray, call: Call) -> list[ShapedArray]:
    placed = sharding.result_types(call, operands)
    return [
        ShapedArray(result.shape, result.dtype, aval.weak_type, **place)
        for result, aval, place in zip(
            call.results(), call.program.jaxpr.out_avals, placed, strict=True
        )
    ]


def _impl(*operands: Any, call: Call) -> list[Any]:
    """Under an eager derivative each call has new programs, which JAX would compile and keep."""
    return xla.apply_primitive(kernel_p, *operands, call=_first_of_its_kind(_Alike(call)))


class _Alike(structure.Key):
    def __init__(self, call: Call) -> None:
        super().__init__(structure.spelled(call))
        self.call = call


@functools.lru_cache(1024)
def _first_of_its_kind(key: _Alike) -> Call:
    return key.call


def _dce(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    call, needed = pruned(eqn.params["call"], used, [x.aval for x in eqn.invars])
    return list(needed), eqn.replace(
        invars=list(compress(eqn.invars, needed)),
        outvars=list(compress(eqn.outvars, used)),
        params={"call": call},
    )


kernel_p.def_impl(_impl)
kernel_p.def_abstract_eval(_abstract_eval)
partial_eval.dce_rules[kernel_p] = compat.dce_rule(_dce)
