"""Which steps may go into a kernel, and which values are better computed by each of their readers.

Such a value is a formula: a broadcast, or an array far larger than those that it is made from, as
the n x m distances between two clouds are. No region owns it, and it is never in memory.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from itertools import compress

import numpy as np
from jax.extend.core import JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import steps
from jaxkern.frontend.batches import Batch
from jaxkern.frontend.elements import is_half
from jaxkern.frontend.passages import Passage, entries_besides, passages_of
from jaxkern.frontend.products import SCORES_EXPANSION, are_scores
from jaxkern.frontend.regrouping import sides_of
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.scope import EXPANSION
from jaxkern.frontend.spans import Cone
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.fusion import twice
from jaxkern.jaxprs import compat
from jaxkern.maths.linalg import blocked
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.price import library
from jaxkern.schedule.price.steps import FUNCTIONS, REDUCTIONS, RUNNING
from jaxkern.schedule.price.xla import KEPT_WHOLE

# An axis up to this long is unrolled, and one up to the second is too short to fill lanes.
SHORT, TINY = 64, 16
# A formula is `EXPANSION` times as large as its sources, and has this many entries.
LEAST_FORMULA = 4096
# Fewer scores than this fit in the cache as they are.
_LEAST_SCORES = 2**17
_MOST_FORMULA_STEPS = 200
# A loop has pairs if it makes an array of this size, and this many times as large as its operands.
_MANY_PAIRS, _PAIRS_EACH = 2**20, 64
_LARGE_PRODUCT = "it is a large matrix product"
FREE = ("broadcast_in_dim", "squeeze", "transpose", "stop_gradient", "copy", "name")
# These say where or when XLA does something.
XLAS_OWN = ("device_put", "reshard", "optimization_barrier", "platform_index", steps.CALLBACK)
SEQUENTIAL = (*RUNNING, "sort", "top_k")
# Steps that may work along a long axis. XLA fuses any other into its neighbours, or does it well.
_ALONG_AXES = (*REDUCTIONS, *SEQUENTIAL, "dot_general", "gather", "scatter-add")


class Gathered(Step):
    """Stands for the steps of a piece that has been chosen."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """A value that each reader computes.

    Attributes:
      base: the size of the largest source.
      products: those of its steps that `is_scores` holds for.
    """

    cone: Cone
    base: int
    is_free: bool
    is_costly: bool
    products: tuple[Step, ...]


class Flow:
    """A block's steps.

    Attributes:
      cones: each step that may go into a region, with the formulas that it reads.
      native: those steps, and the ones that only a piece may have. See `pieces.py`.
      refusals: why each other step stays with XLA.
      remade: the steps that another plan computes too. See `twice.py`.
      apart: the steps that must each be a region by itself.
      scores: the products that `is_scores` holds for, and the arrays of their size that are made
        from them. An item that has any keeps both sides of the product.
    """

    def __init__(
        self, block: Block, on_cpu: bool, least: library.Sizes, keeps_remade_apart: bool = False
    ) -> None:
        self._on_cpu = on_cpu
        self.scores = set[Var]()
        self.block = block
        self.remade = twice.marked(block)
        self.apart = self.remade if keeps_remade_apart else set()
        self.native = set[Step]()
        self.returned = {x: i for i, x in enumerate(block.outputs)}
        self.cones: dict[Step, Cone] = {}
        self.refusals: dict[Step, str] = {}
        self.formulas: dict[Var, Formula] = {}
        passages: dict[Step, list[Passage]] = {}
        for step in (x for x in block.steps if not isinstance(x, Gathered)):
            try:
                _check(step, least)
                self.native.add(step)
                passages[step] = self._with_whole_scores(step, _passages(step), passages)
            except Unsupported as error:
                self.refusals[step] = error.cause
        in_memory = self._in_memory(passages)
        for step, own in passages.items():
            if self._is_wide_product(step):
                self.refusals[step] = _LARGE_PRODUCT
                continue
            parts = [x.cone if x else None for x in map(self.formulas.get, step.inputs)]
            self.cones[step] = cone = Cone(step, (x for x in own if self._suits(step, x)), parts)
            if (found := self._formula(cone)) and (found.is_free or step.output not in in_memory):
                self.formulas[step.output] = found

    def is_formula(self, step: Step) -> bool:
        return bool(step.outputs) and step.output in self.formulas

    def has_scores(self, step: Step) -> bool:
        return self._makes_scores(step) or any(x in self.scores for x in step.inputs)

    def _makes_scores(self, step: Step) -> bool:
        return self._on_cpu and is_scores(step.eqn)

    def _with_whole_scores(
        self, step: Step, own: list[Passage], earlier: Mapping[Step, list[Passage]]
    ) -> list[Passage]:
        if not self.has_scores(step):
            if step.name == "dot_general" and min(product_sides(step)) > TINY:
                raise Unsupported(_LARGE_PRODUCT)
            return own
        given = {k: x for k, x in enumerate(step.inputs) if x in self.scores}
        least = max((x.size for x in given.values()), default=0)
        self.scores.update(x for x in step.outputs if x.size >= least and not step.is_control)
        for k, var in given.items():
            maker = self.block.makers[var]
            own = [x for x in own if x.before(k, earlier[maker], maker.outputs.index(var))]
        is_made = self._makes_scores(step)
        return [x for x in own if not (x.is_summed or (is_made and None in x.inputs))]

    def sources(self, var: Var) -> list[Var]:
        return self.formulas[var].cone.sources if var in self.formulas else [var]

    def is_zeros(self, var: Var) -> bool:
        formula = self.formulas.get(var)
        value = formula.cone.sources[0].value if formula and formula.is_free else None
        return value is not None and not np.any(value)

    def _in_memory(self, taken: Collection[Step]) -> set[Var]:
        """What XLA or a loop reads whole, at once or through broadcasts."""
        found = set(self.block.outputs)
        for step in reversed(self.block.steps):
            is_passed = _is_free(step) and step.output in found
            if is_passed or step not in taken or step.is_control:
                found.update(step.inputs)
        return found

    def _suits(self, step: Step, passage: Passage) -> bool:
        """Lanes along a short axis that a costly formula lacks would all compute the same."""
        if passage.is_summed and step.name == "scatter-add" and not self.is_zeros(step.inputs[0]):
            return False
        pairs = zip(map(self.formulas.get, step.inputs), passage.inputs, strict=True)
        return passage.size > SHORT or not any(x and x.is_costly and d is None for x, d in pairs)

    def _is_wide_product(self, step: Step) -> bool:
        if step.name != "dot_general" or self.has_scores(step):
            return False
        sides = product_sides(step)
        is_pairwise = any(x and not x.is_free for x in map(self.formulas.get, step.inputs))
        return min(sides) > 1 and sorted(sides)[1] > SHORT and sides[2] > TINY and not is_pairwise

    def _formula(self, cone: Cone) -> Formula | None:
        step = cone.step
        if (
            len(step.outputs) > 1
            or step.is_control
            or step.name in (*SEQUENTIAL, *KEPT_WHOLE)
            or step in self.apart
            or (_is_long_sum(step) and not self._makes_scores(step))
        ):
            return None
        given = [x for var in step.inputs if (x := self.formulas.get(var))]
        sizes = (self.formulas[x].base if x in self.formulas else x.size for x in step.inputs)
        base, result = max(sizes, default=step.output.size), step.output
        expansion = SCORES_EXPANSION if result in self.scores else EXPANSION
        is_expanded = result.size >= max(expansion * base, LEAST_FORMULA)
        if not (_is_free(step) or is_expanded) or step.name.startswith("scatter"):
            return None
        if len(cone.steps) > _MOST_FORMULA_STEPS:
            return None
        return Formula(
            cone,
            base,
            is_free=_is_free(step) and all(x.is_free for x in given),
            is_costly=_is_costly(step) or any(x.is_costly for x in given),
            products=(
                *dict.fromkeys(y for x in given for y in x.products),
                *[step] * self._makes_scores(step),
            ),
        )


def _check(step: Step, least: library.Sizes) -> None:
    """Raises `Unsupported` for a step that no kernel may have."""
    if step.name in XLAS_OWN or step.name in compat.CALLS:
        raise Unsupported("it tells XLA where or when to compute")
    if step.eqn.primitive is kernel_p and not _is_elementwise_kernel(step):
        raise Unsupported("it is a kernel already")
    steps.check_step(step)
    if step.rule and not step.rule.expand and step.name not in KEPT_WHOLE:
        raise Unsupported("XLA has a form of its own for it")
    inner = [x for body in step.bodies for x in body.every_step()]
    if any(x.name == steps.CALLBACK for x in inner):
        raise Unsupported("it calls back into Python")
    if step.is_control and any(not x.rounds and is_half(y.dtype) for x in inner for y in x.outputs):
        raise Unsupported("it calls a kernel that computes half types in float32")
    if step.name != "dot_general" and library.has_any([step, *inner], Batch(), least):
        raise Unsupported("XLA's library runs it faster")


def _passages(step: Step) -> list[Passage]:
    sizes = [x.size for x in (*step.inputs, *step.outputs)]
    is_tiny = max(sizes, default=0) < TINY and not step.bodies and not _is_free(step)
    if step.name == "iota" or is_tiny or (0 in sizes and not step.is_control):
        raise Unsupported("it is too small")
    passages = [x for x in passages_of(step) if x.size]
    if step.is_control or step.name in KEPT_WHOLE:
        passages = [x for x in passages if not _repeats_a_matrix(step, x)]
        if has_pairs(step) and math.prod(x.size for x in passages) < TINY:
            raise Unsupported("its steps are better as kernels of their own")
    elif step.name not in _ALONG_AXES and max(entries_besides(step, passages), default=0) > SHORT:
        raise Unsupported("it moves entries along a long axis")
    return passages


def has_pairs(loop: Step) -> bool:
    """Its steps are then long, and as regions of their own keep a row of pairs in the cache."""
    made = (x.size for body in loop.bodies for step in body.every_step() for x in step.outputs)
    return max(made, default=0) >= max([_MANY_PAIRS, *(_PAIRS_EACH * x.size for x in loop.inputs)])


def _is_costly(step: Step) -> bool:
    is_slow = FUNCTIONS.get(step.name, "quotient") != "quotient" or step.name.startswith("scatter")
    return is_slow or step.name in (*_ALONG_AXES, *KEPT_WHOLE)


def _is_long_sum(step: Step) -> bool:
    if step.name == "dot_general":
        return not twice.is_short_sum(product_sides(step)[2], 1)
    return step.name == "reduce_sum" and not twice.is_short_sum(
        step.inputs[0].size, step.output.size
    )


def _is_free(step: Step) -> bool:
    if step.name == "reshape" and step.params["dimensions"] is None:
        old, new = ([n for n in x.shape if n != 1] for x in (step.inputs[0], step.output))
        return old == new
    return step.name in FREE


def _is_elementwise_kernel(step: Step) -> bool:
    call = step.params["call"]
    return not (call.axes or call.has_arrays or any(call.summed) or call.backend == "xla")


def is_scores(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    shapes = [jaxprs.type_of(x).shape for x in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(n, int) for shape in shapes for n in shape):
        return False
    sides = sides_of(shapes[:2], eqn.params["dimension_numbers"])
    return are_scores(*sides) and math.prod(shapes[2]) >= _LEAST_SCORES


def _repeats_a_matrix(loop: Step, passage: Passage) -> bool:
    """Whether each position along it would go through a whole matrix that they all share."""
    for step in (x for body in loop.bodies for x in body.every_step()):
        is_shared = [all((x, d) not in passage.inner for d in range(x.ndim)) for x in step.inputs]
        if step.name == "dot_general":
            *sides, terms = product_sides(step)
            if any(min(side, terms) > TINY for side in compress(sides, is_shared)):
                return True
        elif step.name in blocked.FORMS and is_shared[0] and step.inputs[0].shape[-1] > TINY:
            return True
    return False
