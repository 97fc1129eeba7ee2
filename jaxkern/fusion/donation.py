"""Lets kernels write over the operands that the caller's `jit` has donated.

A custom call must say so itself. Said of any other operand, it would cost a copy.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from jaxkern.frontend.steps import Block, Var

# The operands and the results of a kernel, or of a step that XLA runs.
Ports = tuple[Sequence[Var], Sequence[Var]]

_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


def donated(args: Sequence[Any]) -> list[int]:
    """Their positions, in the order in which JAX pairs them with results."""
    found = {i: x.arg_number for i, x in enumerate(args) if _is_donated(x)}
    return sorted(found, key=found.__getitem__)


def _is_donated(x: Any) -> bool:
    if not isinstance(x, mlir.ir.BlockArgument):
        return False
    attributes: Any = x.owner.owner.attributes
    return "arg_attrs" in attributes and any(
        mark in attributes["arg_attrs"][x.arg_number] for mark in _MARKS
    )


class Buffers:
    """The values that lie in donated buffers, each with the result that must end up there."""

    def __init__(self, block: Block, positions: Sequence[int], units: Sequence[Ports]) -> None:
        self._results = set(block.outputs)
        self._makers = {y: unit for unit in units for y in unit[1]}
        self._readers = collections.Counter(x for inputs, _ in units for x in set(inputs))
        self._goals: dict[Var, Var] = {}
        free = list(dict.fromkeys(block.outputs))
        for var in (block.inputs[i] for i in positions):
            if goal := next((y for y in free if _fits(var, y)), None):
                free.remove(goal)
                self._goals[var] = goal

    def take(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> tuple[int, ...]:
        """Which operands of the next kernel its results are written over."""
        goals = {i: self._goals[x] for i, x in enumerate(inputs) if self._ends_here(x, inputs)}
        taken = []
        for y in outputs:
            # A result of the function that went to another's buffer would be copied twice.
            wanted = (i for i, goal in goals.items() if y is goal or y not in self._results)
            if (i := next((i for i in wanted if _fits(y, inputs[i])), None)) is not None:
                self._goals[y] = goals.pop(i)
                taken.append(i)
        return tuple(taken)

    def _ends_here(self, var: Var, inputs: Sequence[Var]) -> bool:
        """XLA copies an operand unless all its other readers must come first."""
        if var not in self._goals or var in self._results or inputs.count(var) > 1:
            return False
        earlier: dict[int, Sequence[Var]] = {}
        pending = list(inputs) * (self._readers[var] > 1)
        while pending:
            if (maker := self._makers.get(pending.pop())) and id(maker) not in earlier:
                earlier[id(maker)] = maker[0]
                pending += maker[0]
        return sum(var in read for read in earlier.values()) == self._readers[var] - 1


def _fits(x: Var, y: Var) -> bool:
    return (x.shape, x.dtype) == (y.shape, y.dtype)
