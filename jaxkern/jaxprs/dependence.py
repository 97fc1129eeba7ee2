"""Which variables of a jaxpr depend on some of its inputs, through calls, loops and branches."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern.jaxprs import compat, core

# Takes an equation, and which of its operands depend on the marked inputs.
Visit = Callable[[JaxprEqn, Sequence[bool]], None]


@dataclasses.dataclass(frozen=True)
class Dependence:
    """Follows marks from inputs to outputs.

    Attributes:
      visit: is given each equation. Only those that have a marked operand are looked into.
      is_whole: the equations whose results all count as depending on all their operands.
    """

    visit: Visit = lambda eqn, given: None
    is_whole: Callable[[JaxprEqn], bool] = lambda eqn: False

    def outputs(self, jaxpr: ClosedJaxpr, marked: Sequence[bool]) -> list[bool]:
        found = set(compress(jaxpr.jaxpr.invars, marked))

        def depends(atom: Any) -> bool:
            return isinstance(atom, Var) and atom in found

        for eqn in jaxpr.jaxpr.eqns:
            self.visit(eqn, given := list(map(depends, eqn.invars)))
            if any(given):
                found.update(compress(eqn.outvars, self.results(eqn, given)))
        return list(map(depends, jaxpr.jaxpr.outvars))

    def results(self, eqn: JaxprEqn, given: Sequence[bool]) -> list[bool]:
        """The same for one equation."""
        name, given = "" if self.is_whole(eqn) else eqn.primitive.name, list(given)
        if name in compat.CALLS:
            return self.outputs(core.callee(eqn), given)
        if program := core.program_in(eqn):
            return self.outputs(program.jaxpr, given)
        if name in ("optimization_barrier", "device_put"):
            return given
        bodies = core.bodies(name, eqn.params)
        if name == "cond":
            branches = [self.outputs(x, given[1:]) for x in bodies]
            return [given[0] or any(flags) for flags in zip(*branches, strict=True)]
        if name == "scan":
            first, count = compat.scan_counts(eqn.params)
            inputs = self._settled(bodies[0], given, first, count)
            return [*inputs[first : first + count], *self.outputs(bodies[0], inputs)[count:]]
        if name == "while":
            split, count = eqn.params["cond_nconsts"], len(eqn.outvars)
            inputs = self._settled(bodies[1], given[split:], len(given) - split - count, count)
            self.outputs(bodies[1], inputs)
            (ends,) = self.outputs(bodies[0], given[:split] + inputs[len(inputs) - count :])
            return [ends or flag for flag in inputs[len(inputs) - count :]]
        return [any(given)] * len(eqn.outvars)

    def _settled(self, body: ClosedJaxpr, inputs: list[bool], first: int, count: int) -> list[bool]:
        """The marks of a loop's inputs, once its `count` carries have passed theirs on."""
        quiet = Dependence(is_whole=self.is_whole)
        while True:
            old = inputs[first : first + count]
            new = [a or b for a, b in zip(old, quiet.outputs(body, inputs), strict=False)]
            if new == old:
                return inputs
            inputs[first : first + count] = new


def outputs(jaxpr: ClosedJaxpr, marked: Sequence[bool]) -> list[bool]:
    """Which outputs have values that depend on the marked inputs."""
    return Dependence().outputs(jaxpr, marked)


def outputs_with_rules(jaxpr: ClosedJaxpr, marked: Sequence[bool]) -> list[bool]:
    """The same, counting derivatives: a custom rule may use an operand that its value ignores."""
    return Dependence(is_whole=lambda x: x.primitive.name in compat.CUSTOM_RULES).outputs(
        jaxpr, marked
    )
