"""How many nodes a block would make, judged from its steps alone."""

import math

from jaxkern.frontend.steps import Block, Step
from jaxkern.jaxprs import compat

# A scan is unrolled up to this much work for each entry that an array may be: if it is so short or
# has so many small arrays that a loop would cost more, and if the program asks for it.
_UNROLLED_WORK, _ASKED_WORK = 4, 400
# One fold may be unrolled into this many operations for each entry that an array may.
OPERATIONS_PER_ENTRY = 16


def work(block: Block) -> int:
    """Roughly how many nodes a block makes if all of it is unrolled."""
    return sum(
        sum(x.size for x in step.outputs)
        + sum(map(work, step.bodies)) * min(step.params.get("length", 1), 8)
        for step in block.steps
    )


def unrolls_scan(step: Step, small: int) -> bool:
    length, (constants, carries) = step.params["length"], compat.scan_counts(step.params)
    has_arrays = len(step.inputs) > constants + carries or len(step.outputs) > carries
    unroll, load = step.params["unroll"], length * work(step.bodies[0]) / small
    is_asked = unroll is True or unroll == 0 or unroll >= length
    is_short = (length <= 2 or has_arrays) and load <= _UNROLLED_WORK
    return length <= 1 or is_short or (is_asked and load <= _ASKED_WORK)


def unrolled_size(block: Block, small: int) -> int:
    """The arithmetic, if arrays of up to `small` entries are unrolled. Moving entries is free."""
    return sum(_size(step, small) for step in block.steps)


def _size(step: Step, small: int) -> int:
    assert step.rule
    if step.is_control:
        copies = step.params["length"] if step.name == "scan" and unrolls_scan(step, small) else 1
        return copies * sum(unrolled_size(body, small) for body in step.bodies)
    entries = step.output.size if step.outputs and step.output.size <= small else 1
    if step.name == "dot_general":
        (summed, _), _ = step.params["dimension_numbers"]
        terms = entries * math.prod(step.inputs[0].shape[d] for d in summed)
        return terms if terms <= OPERATIONS_PER_ENTRY * small else entries
    if step.name.startswith("reduce") and step.inputs[0].size <= small:
        return step.inputs[0].size
    return entries * step.rule.is_elementwise
