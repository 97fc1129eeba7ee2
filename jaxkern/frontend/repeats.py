"""Finds the `jit` bodies that are long, and called so often that each is better compiled once."""

import collections
import graphlib
import math

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkern import jaxprs

# A call passes each entry through memory, and hides constants from the body. So it must spare the
# compiler this many equations, and have many for each entry.
_WORTH_SPARING, _FEWEST_EQUATIONS, _EQUATIONS_PER_ENTRY = 4000, 64, 2
# An array this long may become a row, whose axis is not followed through a call.
_LONG_ARRAY = 64


class Repeats:
    """The calls in one jaxpr.

    Attributes:
      size: how many equations the jaxpr has once its calls are opened.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        """It is quick, however the calls nest."""
        inner: dict[Jaxpr, list[Jaxpr]] = {}
        self._sizes: dict[Jaxpr, int] = {}
        pending = [jaxpr]
        while pending:
            if (each := pending.pop()) not in inner:
                bodies = [list(jaxprs.inner_jaxprs(eqn)) for eqn in each.eqns]
                inner[each], self._sizes[each] = [x for xs in bodies for x in xs], bodies.count([])
                pending += inner[each]
        order = list(graphlib.TopologicalSorter(inner).static_order())
        for each in order:
            self._sizes[each] += sum(self._sizes[x] for x in inner[each])
        self._calls = collections.Counter([jaxpr])
        for each in reversed(order):
            for body in inner[each]:
                self._calls[body] += self._calls[each]
        self.size = self._sizes[jaxpr]

    def keeps(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive.name != "jit" or eqn.effects:
            return False
        size = self._sizes.get(body := jaxprs.callee(eqn).jaxpr, 0)
        if size < _FEWEST_EQUATIONS or (self._calls[body] - 1) * size < _WORTH_SPARING:
            return False
        entries = [math.prod(jaxprs.type_of(x).shape) for x in (*eqn.invars, *eqn.outvars)]
        is_small = all(isinstance(n, int) and n < _LONG_ARRAY for n in entries)
        return is_small and _EQUATIONS_PER_ENTRY * sum(entries) <= size
