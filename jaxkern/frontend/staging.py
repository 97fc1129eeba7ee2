"""Evaluates a formula of a small part of a buffer, if that buffer is written in place.

Left as a formula, `a[:, j - 1]` would be read while `a[:, j]` is being stored. It would need the
buffer as it was, and so a copy of all of it in each step of a sweep.
"""

import math
from collections.abc import Iterable

from jaxkern.frontend.arrays import Array, Map, Stored
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.ir.graph import Node


class Staging:
    """Follows the expansion of one block, and replaces formulas among its values."""

    def __init__(self, scope: Scope, block: Block, values: dict[Var, Array]) -> None:
        self._scope = scope
        self._block = block
        self._values = values
        self._written: set[Node] = set()
        self._formulas = self._stage(list(values))

    def before(self, position: int, step: Step) -> None:
        arrays = map(self._values.get, _overwritten(step))
        if written := {x for array in arrays if isinstance(array, Stored) for x in array.reads}:
            self._written |= written
            last = self._block.last_reads
            self._formulas = self._stage(x for x in self._formulas if last.get(x, -1) >= position)

    def after(self, step: Step) -> None:
        """A read may come after the write in the program. Once staged, it can go first."""
        self._formulas += self._stage(step.outputs)

    def _stage(self, variables: Iterable[Var]) -> list[Var]:
        """Returns those that are still formulas of scratch."""
        left = []
        for var in variables:
            if isinstance(x := self._values[var], Map) and x.reads:
                # To write half of a buffer costs about as much as to copy it.
                if any(2 * x.size <= math.prod(y.shape) for y in x.reads & self._written):
                    self._values[var] = self._scope.settled(x)
                else:
                    left.append(var)
        return left


def _overwritten(step: Step) -> list[Var]:
    """The operands that an update, a loop or a branch may change in place."""
    assert step.rule
    if step.is_control:
        return [x for x in step.inputs if any(x.shape == y.shape for y in step.outputs)]
    return [var for var, _ in step.rule.indexes(step)]
