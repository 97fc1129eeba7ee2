"""Which variables of a jaxpr depend on some of its inputs, through calls, loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern import compat
from jaxkern.frontend import jaxprs

Visit = Callable[[JaxprEqn, bool], None]


def outputs(
    jaxpr: ClosedJaxpr, marked: Sequence[bool], visit: Visit = lambda *_: None
) -> list[bool]:
    """Which outputs depend on the marked inputs.

    `visit` is given each equation, and whether it does. Only those that do are looked into.
    """
    found = {x for x, flag in zip(jaxpr.jaxpr.invars, marked, strict=True) if flag}

    def depends(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in found

    for eqn in jaxpr.jaxpr.eqns:
        visit(eqn, any(given := list(map(depends, eqn.invars))))
        if any(given):
            found.update(
                x for x, flag in zip(eqn.outvars, results(eqn, given, visit), strict=True) if flag
            )
    return list(map(depends, jaxpr.jaxpr.outvars))


def results(eqn: JaxprEqn, given: Sequence[bool], visit: Visit = lambda *_: None) -> list[bool]:
    """The same for one equation."""
    name, given = eqn.primitive.name, list(given)
    if name in compat.CALLS:
        return outputs(jaxprs.callee(eqn), given, visit)
    if name in ("optimization_barrier", "device_put"):
        return given
    bodies = jaxprs.bodies(name, eqn.params)
    if name == "cond":
        branches = [outputs(x, given[1:], visit) for x in bodies]
        return [given[0] or any(flags) for flags in zip(*branches, strict=True)]
    if name == "scan":
        return _scan_results(eqn, scan_inputs(eqn, given), visit)
    if name == "while":
        split, count = eqn.params["cond_nconsts"], len(eqn.outvars)
        inputs = _settled(bodies[1], given[split:], len(given) - split - count, count)
        outputs(bodies[1], inputs, visit)
        (ends,) = outputs(bodies[0], given[:split] + inputs[len(inputs) - count :], visit)
        return [ends or flag for flag in inputs[len(inputs) - count :]]
    return [any(given)] * len(eqn.outvars)


def scan_inputs(eqn: JaxprEqn, given: Sequence[bool]) -> list[bool]:
    """Which inputs of a scan's body depend on the marked operands, in some step."""
    return _settled(eqn.params["jaxpr"], list(given), *compat.scan_counts(eqn.params))


def _scan_results(eqn: JaxprEqn, inputs: Sequence[bool], visit: Visit) -> list[bool]:
    first, count = compat.scan_counts(eqn.params)
    return [*inputs[first : first + count], *outputs(eqn.params["jaxpr"], inputs, visit)[count:]]


def _settled(body: ClosedJaxpr, inputs: list[bool], first: int, count: int) -> list[bool]:
    """The marks of a loop's inputs, once its `count` carries have passed theirs on."""
    while True:
        old = inputs[first : first + count]
        new = [a or b for a, b in zip(old, outputs(body, inputs), strict=False)]
        if new == old:
            return inputs
        inputs[first : first + count] = new
