"""Makes the loops that add to one long gradient share one accumulator.

JAX's transposed scan starts a table's gradient from zeros, and adds it to the others afterwards.
Each such loop would need a whole table in scratch. Started from the sum so far, all of them add
their terms straight to the result.
"""

import collections
import graphlib
import math
from collections.abc import Iterator

import numpy as np

from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.jaxprs import compat

# A shorter array costs little, and is more accurate for being summed in parts.
_LONG = 4096


def share(block: Block) -> None:
    """Rewrites a block in place."""
    for body in (body for step in block.steps for body in step.bodies):
        share(body)
    if not any(step.name == "scan" for step in block.steps):
        return
    sums = [x for x in block.steps if x.name == "add_any" and math.prod(x.output.shape) > _LONG]
    for step in sums:
        if not _absorb(block, step, *step.inputs):
            _absorb(block, step, *step.inputs[::-1])


def _absorb(block: Block, addition: Step, other: Var, total: Var) -> bool:
    uses = _Uses(block)
    for loop, i in uses.terms(total):
        if loop.name == "scan" and uses.is_zeros(loop.inputs[i]) and loop not in uses.before(other):
            loop.inputs[i], last = other, uses.producer[total]
            last.outputs[last.outputs.index(total)] = addition.output
            block.steps.remove(addition)
            block.steps[:] = _Uses(block).in_order()
            return True
    return False


class _Uses:
    def __init__(self, block: Block) -> None:
        self.steps = block.steps
        self.producer = {x: step for step in block.steps for x in step.outputs}
        read = (x for step in block.steps for x in step.inputs)
        self.count = collections.Counter([*read, *block.outputs])

    def terms(self, total: Var) -> Iterator[tuple[Step, int]]:
        """The operands of steps that are only added to others, on their way to `total`."""
        pending = [total]
        while pending:
            var = pending.pop()
            step = self.producer.get(var) if self.count[var] == 1 else None
            for i in _added_operands(step, var) if step else ():
                assert step
                yield step, i
                pending.append(step.inputs[i])

    def is_zeros(self, var: Var) -> bool:
        step = self.producer.get(var)
        value = step.inputs[0].value if step and step.name == "broadcast_in_dim" else None
        return value is not None and not np.any(value)

    def before(self, var: Var) -> set[Step]:
        found, pending = set[Step](), [var]
        while pending:
            if (step := self.producer.get(pending.pop())) and step not in found:
                found.add(step)
                pending += step.inputs
        return found

    def in_order(self) -> list[Step]:
        needs = {s: [self.producer[x] for x in s.inputs if x in self.producer] for s in self.steps}
        return list(graphlib.TopologicalSorter(needs).static_order())


def _added_operands(step: Step, result: Var) -> list[int]:
    if step.name == "add_any":
        return [0, 1]
    if step.name != "scan":
        return []
    (body,), (constants, carries) = step.bodies, compat.scan_counts(step.params)
    if (k := step.outputs.index(result)) >= carries:
        return []
    uses, carry = _Uses(body), body.inputs[constants + k]
    reaches = any(inner.inputs[i] is carry for inner, i in uses.terms(body.outputs[k]))
    return [constants + k] if reaches and uses.count[carry] == 1 else []
