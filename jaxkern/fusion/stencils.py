"""Gathers the steps of a stencil into one, which can be a kernel of a single item.

No axis passes through a stencil, so it has no region of the usual kind. Its steps are those of one
depth that touch each other, and a depth ends at any other step. So no path leaves one and returns.
"""

from collections.abc import Iterator, Sequence

import jax

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import axes, steps
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.fusion import costs, twice
from jaxkern.fusion.cuts import run_steps
from jaxkern.fusion.flow import XLAS_OWN, Stencil

# A smaller array takes XLA less time than a call does.
_LEAST_ENTRIES = 2048
# XLA makes one good loop of a difference or two, and of any number of slices with no edges.
_LEAST_SHIFTS = 3
_EDGES = ("concatenate", "pad", "dynamic_update_slice")
# An axis that is this short may be summed or indexed, as a lattice's directions are.
_SHORT_AXIS = 27
# An array of all pairs is this many times as large as its sources, and has regions of its own.
_EXPANSION = 32


def _is_shift(step: Step) -> bool:
    if step.name not in ("slice", "pad"):
        return False
    least, most = sorted((step.inputs[0].size, step.output.size))
    return least < most < 2 * least


def _is_local(step: Step) -> bool:
    """Whether each entry of its results comes from a few entries of its operands."""
    if not (step.rule and step.rule.expand and step.outputs) or step.name in XLAS_OWN:
        return False
    try:
        steps.check_step(step)
    except Unsupported:
        return False
    if step.name == "dot_general":
        return sorted(product_sides(step))[1] <= _SHORT_AXIS
    if step.name in costs.REDUCTIONS:
        return step.inputs[0].size <= _SHORT_AXIS * step.output.size
    if step.name == "gather" or step.name.startswith("scatter"):
        return step.inputs[1].size <= _SHORT_AXIS
    return step.rule.is_elementwise or step.name in costs.MOVES


def _constants(block: Block) -> dict[Var, Step]:
    """The makers of what depends on no operand, such as the corner of an update."""
    found: dict[Var, Step] = {}
    for step in block.steps:
        is_known = all(x.value is not None or x in found for x in step.inputs)
        is_cheap = step.name in costs.MOVES or all(x.size <= _SHORT_AXIS for x in step.outputs)
        if is_known and is_cheap and _is_local(step):
            found.update(dict.fromkeys(step.outputs, step))
    return found


class Stencils:
    """Attributes:
    found: each stencil of a block, and the steps that it stands for.
    """

    def __init__(self, block: Block, is_wanted: bool) -> None:
        """On a GPU they are not wanted: XLA has the same kernels for them as we would."""
        self._block, self.found = block, dict[Step, Sequence[Step]]()
        if (
            not is_wanted
            or sum(map(_is_shift, block.steps)) < _LEAST_SHIFTS
            or any(x.eqn.effects for x in block.steps)
        ):
            return
        self._constants, remade = _constants(block), twice.marked(block)
        self._local = set[Step]()
        self._depths: dict[Step, int] = {}
        links: list[list[Step]] = []
        for step in block.steps:
            makers = [x for x in map(block.makers.get, step.inputs) if x]
            # A small step may be an edge, as in `jnp.pad`.
            is_large = any(x.size >= _LEAST_ENTRIES for x in (*step.inputs, *step.outputs))
            is_wanted = (is_large or not self._local.isdisjoint(makers)) and step not in remade
            is_local = is_wanted and _is_local(step) and step.output not in self._constants
            self._local.update([step] * is_local)
            depth = self._depths[step] = max(
                (self._depths[x] + (x in self._local and not is_local) for x in makers), default=0
            )
            links += [
                [step, *(x for x in makers if x in self._local and self._depths[x] == depth)]
            ] * is_local
        order = {step: i for i, step in enumerate(block.steps)}
        groups = (tuple(sorted(x, key=order.__getitem__)) for x in axes.classes(links))
        self.found = {self._as_one(x): x for x in groups if self._is_stencil(x)}

    def _is_stencil(self, group: Sequence[Step]) -> bool:
        made = {x for step in group for x in step.outputs}
        given = (
            x.size
            for step in group
            for x in step.inputs
            if x not in made and x not in self._constants
        )
        is_expanded = max(x.size for x in made) > _EXPANSION * max(given, default=0)
        has_edges = any(x.name in _EDGES or x.name.startswith("scatter") for x in group)
        return sum(map(_is_shift, group)) >= _LEAST_SHIFTS and has_edges and not is_expanded

    def gathered(self) -> Block:
        """The block with one step for each of those found."""
        block = self._block
        if not self.found:
            return block
        whole = {x[-1]: stencil for stencil, x in self.found.items()}
        inside = {step for x in self.found.values() for step in x[:-1]}
        order = sorted(block.steps, key=lambda x: (self._depths[x], x in self._local))
        kept = [whole.get(x, x) for x in order if x not in inside]
        return Block(block.inputs, steps.live(kept, block.outputs), block.outputs)

    def _as_one(self, group: Sequence[Step]) -> Stencil:
        block, own = self._block, set(group)
        outside = {x for step in block.steps if step not in own for x in step.inputs} | {
            *block.outputs
        }
        own.update(self._cone([x for step in group for x in step.inputs]))
        inner = [x for x in block.steps if x in own]
        made = {x for step in inner for x in step.outputs}
        read = (x for step in inner for x in step.inputs if x not in made)
        inputs = list(dict.fromkeys(x for x in read if x.value is None or x.size >= _LEAST_ENTRIES))
        body = Block(inputs, inner, [x for step in group for x in step.outputs if x in outside])

        @jax.jit
        def stencil(*args: jax.Array) -> list[jax.Array]:
            return run_steps(body, args)

        (eqn,) = jaxprs.trace_in_place(stencil, [x.aval for x in inputs])[0].jaxpr.eqns
        last = group[-1]
        eqn = eqn.replace(source_info=last.eqn.source_info)
        return Stencil(eqn, None, inputs, body.outputs, [body], last.callers, last.rounds)

    def _cone(self, variables: Sequence[Var]) -> Iterator[Step]:
        pending, seen = list(variables), set[Step]()
        while pending:
            if (step := self._constants.get(pending.pop())) and step not in seen:
                seen.add(step)
                pending += step.inputs
                yield step
