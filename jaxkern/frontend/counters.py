"""Finds the carries of a loop that count its steps, and gives them as formulas of the step.

Their bounds are then known, which spares clamps, and a `while` that counts needs no masks.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxkern.frontend.arrays import Array, Filled
from jaxkern.frontend.steps import Block, Var
from jaxkern.ir import indices
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import I32, Op


@dataclasses.dataclass(frozen=True)
class Counter:
    """A carry that all lanes share, and to which each step adds `stride`."""

    start: Node
    stride: int

    def after(self, b: Builder, steps: indices.Position) -> Node:
        taken = b.cast(indices.node(b, steps), self.start.dtype)
        return b(Op.ADD, b(Op.MUL, taken, self.stride), self.start)


def counters_of(b: Builder, body: Block, first: int, starts: Sequence[Array]) -> dict[int, Counter]:
    """By position among the carries, which are the body's inputs from `first` on."""
    found = {}
    for k, (old, new, x) in enumerate(zip(body.inputs[first:], body.outputs, starts, strict=False)):
        is_whole = old.shape == () and old.dtype.kind == "i"
        if is_whole and b.is_shared(x.item()) and (stride := _stride(body, old, new)) is not None:
            found[k] = Counter(x.item(), stride)
    return found


def _stride(body: Block, old: Var, new: Var) -> int | None:
    if new is old:
        return 0
    step = body.makers.get(new)
    if step and step.name == "add" and step.inputs[0] is old and step.inputs[1].value is not None:
        return int(step.inputs[1].value)
    return None


def counted(
    b: Builder, carries: Sequence[Array], counters: dict[int, Counter], steps: indices.Position
) -> list[Array]:
    return [
        Filled((), x.dtype, counters[k].after(b, steps)) if k in counters else x
        for k, x in enumerate(carries)
    ]


def steps_of_while(
    b: Builder, test: Block, constants: Sequence[Array], counters: dict[int, Counter]
) -> Node | None:
    """How often a loop runs, if it counts up by 1 to a bound that all lanes share."""
    if [x.name for x in test.steps] != ["lt"] or test.outputs != test.steps[0].outputs:
        return None

    def as_counter(var: Var) -> Counter | None:
        if var.shape or var.dtype.kind != "i":
            return None
        if var.value is not None:
            return Counter(b.const(var.value, var.dtype), 0)
        if (k := test.inputs.index(var)) >= len(constants):
            return counters.get(k - len(constants))
        return Counter(x, 0) if b.is_shared(x := constants[k].item()) else None

    index, bound = map(as_counter, test.steps[0].inputs)
    if not (index and bound) or (index.stride, bound.stride) != (1, 0):
        return None
    most = b.range_of(bound.start)[1] - b.range_of(index.start)[0]
    if most > min(np.iinfo(I32).max, np.iinfo(index.start.dtype).max):
        return None
    count = b(Op.SUB, b(Op.MAX, bound.start, index.start), index.start)
    return b(Op.MIN, b.cast(count, I32), max(most, 0))
