"""Finds the programs that need a value to have the same bits as a copy that is made elsewhere.

The gradient of a maximum looks for the entry that equals it. A checkpoint or a custom rule may keep
the maximum and compute the entries again, and a kernel does not round them as XLA does.
"""

from collections.abc import Iterator

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import steps
from jaxkern.frontend.steps import Block, Var
from jaxkern.schedule.price.steps import MOVES

# On a value that `fuse` itself computes twice, and then always in kernels.
MARK = "jaxkern.remade"
_PEAKS = ("reduce_max", "reduce_min")
_EXACT = frozenset(
    {*MOVES, *_PEAKS, "gather", "select_n", "convert_element_type", "neg", "abs", "max", "min"}
)

# A value that a step has rounded or that comes from outside, and whether a peak is taken of it.
Root = tuple[Var, bool]


def rounds(eqn: JaxprEqn) -> bool:
    """Whether two compilers may give it other bits."""
    return eqn.primitive.name not in _EXACT and any(_is_inexact(x.aval) for x in eqn.outvars)


def is_peak(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _PEAKS and _is_inexact(eqn.outvars[0].aval)


def _is_inexact(x: object) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)


class _Values:
    """Those of a block, and of the loops in it."""

    def __init__(self, block: Block) -> None:
        self._steps = list(block.every_step())
        self.makers = {x: step for step in self._steps for x in step.outputs}
        flows = (x.rule.sources(x) for x in self._steps if x.rule and x.is_control)
        self._flows = {var: given for each in flows for var, given in each}

    def roots(self, var: Var, peaks: tuple[str, ...] = _PEAKS) -> set[Root]:
        """What its entries are exact copies of."""
        found, seen, pending = set[Root](), set[Root](), [(var, False)]
        while pending:
            var, has_peak = root = pending.pop()
            if root in seen or var.value is not None or not _is_inexact(var):
                continue
            seen.add(root)
            step = self.makers.get(var)
            if var in self._flows:
                pending += [(x, has_peak) for x in self._flows[var]]
            elif not step or not (step.name in _EXACT or step.name == "reduce_precision"):
                found.add(root)
            elif step.params.get("name") != MARK:
                pending += [(x, has_peak or step.name in peaks) for x in step.inputs]
        return found

    def comparisons(self) -> Iterator[tuple[set[Root], set[Root]]]:
        """The roots of the two sides of each test for equality, in both orders."""
        for step in (x for x in self._steps if x.name in ("eq", "ne")):
            is_again = any(x.params.get("differentiated") for x in step.callers)
            left, right = (self.roots(x, _PEAKS + ("max", "min") * is_again) for x in step.inputs)
            yield from ((left, right), (right, left))

    def kind(self, var: Var) -> object:
        """The same for a value and its copy."""
        return (step.name, var.shape) if (step := self.makers.get(var)) else var


def compares_copies(jaxpr: ClosedJaxpr) -> bool:
    """Whether it tests the peak of a value against what looks like a second copy of that value."""
    names = {x.primitive.name for x in jaxprs.equations(jaxpr.jaxpr)}
    if names.isdisjoint(("eq", "ne")) or names.isdisjoint((*_PEAKS, "remat2")):
        return False
    values = _Values(steps.flatten(jaxpr))
    for left, right in values.comparisons():
        peaks, entries = {x for x, has_peak in left if has_peak}, {x for x, _ in right}
        if peaks.isdisjoint(entries) and {*map(values.kind, peaks)} & {*map(values.kind, entries)}:
            return True
    return False


def may_meet_a_copy(block: Block) -> bool:
    """Whether it gives the peak of a value that it rounds, or tests one against an operand."""
    values = _Values(block)
    given = (x for var in block.outputs for x, has_peak in values.roots(var) if has_peak)
    return any(x in values.makers for x in given) or any(
        any(x in values.makers for x, _ in left)
        and any(x not in values.makers for x, _ in right)
        and {x for x, _ in left}.isdisjoint(x for x, _ in right)
        for left, right in values.comparisons()
    )
