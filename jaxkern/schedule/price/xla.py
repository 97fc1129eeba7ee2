"""The work of XLA at its best: its loops, what they compute, and the bytes that they move."""

import abc
import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.batches import Batch
from jaxkern.frontend.program import Call, Program, per_program
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.steps import Block, Flattener, Step, Var
from jaxkern.ir.graph import GUESSED_STEPS, Shape
from jaxkern.maths import linalg
from jaxkern.schedule.price import steps
from jaxkern.schedule.price.steps import MOVES, RUNNING, VIEWS, is_fused, is_update
from jaxkern.schedule.price.work import FIRST, MIDDLE, NEAR, THREADS, Work, fresh

# XLA has faster code for these than for the loops that they stand for.
KEPT_WHOLE = frozenset({*linalg.FORMS, "random_gamma", "random_poisson"})
# It shares a loop among threads from the first of these sizes, or if that has more operations than
# bytes, from the second. Some kinds of work are never shared.
_SHARED_BYTES = 256 << 10, 20 << 10
_IN_ORDER = ("scatter", "sort", "top", "lapack", "library", "start", "team", "thin", "updating")
# JAX runs a computation of fewer on the caller's thread. It counts none for a custom call.
INLINE_FLOPS = 1000
# It counts about so many for the bounds of an index.
_INDEX_FLOPS = 30
# A loop is compiled as one function if it has no such call. The oldest JAX wants it to move no
# more than so many bytes in a step.
_TINY_LOOP = 1 << 10
_CALLS = ("lapack", "library", "sort", "scatter", "total")
_ON_GPU = {
    **dict.fromkeys(("start", "library", "lapack call"), "launch"),
    **dict.fromkeys(("quotient", "exp", "summed exp", "log", "sin", "pow", "bits"), "function"),
    **dict.fromkeys(("running", "sort", "top", "series"), "ordered"),
    **dict.fromkeys(("lapack", "iterated entry", "draw"), "solver"),
    **dict.fromkeys(("tile", "packed", "thin product", "narrow product"), "term"),
    **dict.fromkeys(("tiny product", "small product"), "small term"),
    **{"first": "byte", "step": "step"},
}


class Schedule(abc.ABC):
    """A block as XLA runs it.

    Attributes:
      in_memory: the arrays that are not computed where they are read.
      work: that of each step, with the bytes that it reads from memory and writes there.
    """

    # The steps that are loops of their own, and yet compute their operands as they need them.
    _FUSING: Sequence[str] = ()

    def __init__(
        self, block: Block, batch: Batch | None = None, steady: Iterable[Var] = ()
    ) -> None:
        """In a loop's body, the `steady` inputs are the same in every step."""
        self._batch, self._callees = batch or Batch(), dict[Hashable, Work]()
        self._makers = block.makers
        self.in_memory = {*block.inputs, *block.outputs, *_staged(block)}
        hoisted = list(_hoisted(block, set(steady)))
        self.in_memory.update(x for step in hoisted if step.name not in VIEWS for x in step.outputs)
        # The loops that each step is computed in, each by its last step.
        self._loops: dict[Step, set[Step]] = {}
        self._readers: dict[Var, list[Step]] = collections.defaultdict(list)
        # The share of its entries that is needed.
        self._wanted: dict[Var, float] = collections.defaultdict(float)
        self._wanted.update(dict.fromkeys(block.outputs, 1))
        self._read = set[tuple[Step, Var]]()
        for step in reversed(block.steps):
            self._place(step)
        self._scalar = {y for x in block.steps if steps.breaks_vectors(x) for y in self._loops[x]}
        self.work = {step: self._work(step) for step in block.steps}
        self.work.update((step, Work()) for step in (*hoisted, *_needless(block)))

    def total(self, some: Iterable[Step] | None = None) -> Work:
        work = Work()
        for step in self.work if some is None else some:
            work.add(self.work[step])
        return work

    def _share(self, step: Step) -> float:
        return min(max(map(self._wanted.__getitem__, step.outputs)), 1) if is_fused(step) else 1

    def _joins_readers(self, step: Step) -> bool:
        return is_fused(step)

    def _place(self, step: Step) -> None:
        readers = [x for var in step.outputs for x in self._readers[var]]
        loops = set[Step]().union(*map(self._loops.__getitem__, readers))
        # Each loop computes cheap arithmetic for itself, unless it reads that at several places.
        is_cheap = is_fused(step) and step.name not in (*MOVES, "gather", *steps.FUNCTIONS)
        is_aligned = all(x.name not in MOVES for x in readers)
        is_once = (len(loops) == len(readers) == 1) or (
            is_aligned and (len(loops) == 1 or is_cheap)
        )
        is_needed = not (self._joins_readers(step) and self.in_memory.isdisjoint(step.outputs))
        if is_needed and step.name in ("reshape", "squeeze"):
            loops = set()
            self.in_memory.update(step.inputs)
        elif is_needed or not (is_once or step.name in VIEWS):
            loops = {step}
            self.in_memory.update(step.outputs)
        self._loops[step] = loops
        for var in step.inputs:
            self._readers[var].append(step)
            self._wanted[var] += self._share(step) * _taken(step, var)
            is_indexed = (is_update(step) or step.name == "gather") and var is step.inputs[0]
            if is_indexed or not (is_fused(step) or is_update(step) or step.name in self._FUSING):
                self.in_memory.add(var)

    def _work(self, step: Step) -> Work:
        nbytes, share, loops = self._batch.nbytes, self._share(step), self._loops[step]
        work = Work().add(self._own(step), share)
        if "plain" in work and is_fused(step) and any(map(is_update, loops)):
            work["updating"] = work.pop("plain")
        elif "plain" in work and is_fused(step) and not self._scalar.isdisjoint(loops):
            work["scalar"] = work.pop("plain")
        readers = (x for var in step.outputs for x in self._readers[var])
        if "exp" in work and is_fused(step) and any(x.name == "reduce_sum" for x in readers):
            work["summed exp"] = work.pop("exp")
        maker = self._makers.get(step.inputs[0]) if is_update(step) and "copied" in work else None
        if maker and is_fused(maker) and "plain" in self._own(maker):
            # It computes the array and its update in one loop, which has no vectors.
            work["merged update"] = self._batch.size(step.output)
        if step in loops:
            work.add({"start": 1}).add(moving(sum(map(nbytes, _written(step)))), share)
        if is_update(step) and nbytes(step.output) > nbytes(step.inputs[0]):
            work.add(moving(nbytes(step.output)))
        for var in (x for x in step.inputs if x in self.in_memory and not _stays(step, x)):
            new = {(loop, var) for loop in loops} - self._read
            self._read |= new
            work.add(moving(nbytes(var)), _taken(step, var) * share * len(new))
        return work

    def _own(self, step: Step) -> Mapping[str, float]:
        if step.callee:
            axes = tuple(map(self._batch.of, step.inputs))
            if (key := (step.callee, axes)) not in self._callees:
                self._callees[key] = _mapped(type(self), step.callee, self._batch.domain, axes)
            return self._callees[key]
        if not step.is_control:
            return steps.work_of(step, self._batch)
        work, runs = Work(), step.params.get("length", GUESSED_STEPS if step.name == "while" else 1)
        for body, count in zip(step.bodies, jaxprs.steady_inputs(step.eqn), strict=True):
            work.add(type(self)(body, self._batch, body.inputs[:count]).total())
        work["start"] += len(_written(step))
        self._turn(step, work)
        return Work({kind: n * (1 if kind == "fresh" else runs) for kind, n in work.items()})

    @abc.abstractmethod
    def _turn(self, step: Step, work: Work) -> None:
        """Adds what it takes to run the body of a loop or a branch once."""


class OnCpu(Schedule):
    def __init__(
        self, block: Block, batch: Batch | None = None, steady: Iterable[Var] = ()
    ) -> None:
        super().__init__(block, batch, steady)
        order = {step: i for i, step in enumerate(block.steps)}
        members: dict[Step, list[Step]] = collections.defaultdict(list)
        for step in (x for x in block.steps if x.outputs and not (x.is_control or x.callee)):
            members[min(self._loops[step], key=order.__getitem__, default=step)].append(step)
        for last, own in members.items():
            self._use_threads(last, own)
        self._use_new_pages(block, order)

    def _turn(self, step: Step, work: Work) -> None:
        work["start"] += 1
        if any(map(work.get, _CALLS)):
            return
        kind = "tiny start" if work["first"] <= _TINY_LOOP else "small start"
        work[kind] += work.pop("start")

    def _use_threads(self, last: Step, own: Sequence[Step]) -> None:
        moved = self.total(own)["first"]
        operations = sum(self._batch.size(x.output) for x in own if x.name not in MOVES)
        if moved >= _SHARED_BYTES[operations > moved]:
            self.work[last]["team"] += last.name != "dot_general"
            for work in map(self.work.__getitem__, own):
                work.update(
                    {k: n / THREADS for k, n in work.items() if not k.startswith(_IN_ORDER)}
                )

    def _use_new_pages(self, block: Block, order: Mapping[Step, int]) -> None:
        """The arrays between its loops are all in one allocation, as large as their peak."""
        returned = set(block.outputs)
        changes, sizes = [0.0] * (len(order) + 1), collections.Counter[Step]()
        for step in (x for x in block.steps if x in self._loops[x] and not is_update(x)):
            for var in (x for x in step.outputs if x not in returned):
                ends = (order[y] for x in self._readers[var] for y in self._loops[x])
                sizes[step] += (size := self._batch.nbytes(var))
                changes[order[step]] += size
                changes[max(ends, default=order[step]) + 1] -= size
        if peak := fresh(max(accumulate(changes))):
            for step, size in sizes.items():
                self.work[step]["fresh"] += size * peak / sizes.total()
        made = {x: self._batch.nbytes(x) for x in returned if x in block.makers}
        for var, size in made.items() if fresh(sum(made.values())) else ():
            self.work[block.makers[var]]["fresh"] += size


class OnGpu(Schedule):
    _FUSING = steps.REDUCTIONS

    def _joins_readers(self, step: Step) -> bool:
        """So does the total of a row that is spread along it again, as in a softmax."""
        if step.name not in self._FUSING:
            return is_fused(step)
        row, readers = step.inputs[0], self._readers[step.output]
        ends = (x for reader in readers for x in self._loops[reader] if x.outputs)
        is_spread = any(x.size == row.size for end in ends for x in (*end.inputs, *end.outputs))
        return step.params.get("axes") == (row.ndim - 1,) and is_spread

    def _turn(self, step: Step, work: Work) -> None:
        work["step"] += 1


def on_gpu(work: Work) -> Work:
    """In the few kinds that a GPU tells apart."""
    found = Work()
    for kind, units in work.items():
        if kind not in ("near", "middle", "far", "fresh"):
            found[_ON_GPU.get(kind.removesuffix(" 64"), "entry")] += units
    return found


def moving(size: float) -> Work:
    """A pass over an array of so many bytes. Its neighbours take as much of the cache again."""
    levels = {"first": 0, "near": FIRST, "middle": NEAR, "far": MIDDLE}
    return Work({level: size for level, least in levels.items() if 2 * size >= least})


def _taken(step: Step, var: Var) -> float:
    """The share of an operand that a step reads."""
    is_part = step.name in ("slice", "dynamic_slice", "gather") and var is step.inputs[0]
    return min(step.output.size / max(var.size, 1), 1) if is_part else 1


def _stays(step: Step, var: Var) -> bool:
    """A loop and an update work on their arrays where those lie."""
    return step.is_control or (is_update(step) and var is step.inputs[0])


def _written(step: Step) -> Sequence[Var]:
    if is_update(step):
        return step.inputs[1:]
    if not step.is_control:
        return step.outputs
    pairs = zip(step.outputs, step.bodies[0].outputs, strict=True) if step.name == "scan" else ()
    return [whole for whole, part in pairs if whole.ndim > part.ndim]


def _staged(block: Block) -> Iterator[Var]:
    """The updates that are made in full before they are written, as others read their array."""
    reads = collections.Counter(x for step in block.steps for x in step.inputs)
    for step in (x for x in block.steps if is_update(x) and reads[x.inputs[0]] > 1):
        yield max(step.inputs[1:], key=lambda x: x.size)


def _needless(block: Block) -> Iterator[Step]:
    """The moves that XLA has made already, as for two rolls by one shift, and rolls by none."""
    firsts: dict[Hashable, Step] = {}
    same: dict[Var, Var] = {}
    for step in (x for x in block.steps if x.name in MOVES and not is_update(x)):
        key = step.name, repr(step.params), *(same.get(x, x) for x in step.inputs)
        first = firsts.setdefault(key, step)
        same.update(zip(step.outputs, first.outputs, strict=True))
        is_whole = step.name == "concatenate" and step.output.size in (x.size for x in step.inputs)
        yield from [step] * (first is not step or is_whole)


def _hoisted(body: Block, steady: set[Var]) -> Iterator[Step]:
    """The steps that XLA takes out of a loop."""
    for step in body.steps:
        if (read := [x for x in step.inputs if x.value is None]) and steady.issuperset(read):
            steady.update(step.outputs)
            yield step


def is_handed_over(every: Iterable[Step], items: int) -> bool:
    """Whether JAX would run a computation of these steps on another thread, and wait for that."""
    inner = Block([], list(every), []).every_step()
    return any(items * total >= INLINE_FLOPS for total in accumulate(map(_flops, inner)))


def _flops(step: Step) -> int:
    """As XLA counts them: a loop's body once, and a running total in windows of 16."""
    if not step.outputs or step.is_control or step.name in (*MOVES, *KEPT_WHOLE):
        return 0
    if step.name == "dot_general":
        return 2 * step.output.size * product_sides(step)[2]
    if is_update(step) or step.name == "gather":
        return _INDEX_FLOPS + (step.inputs[2] if is_update(step) else step.output).size
    return max(x.size for x in (*step.inputs, *step.outputs)) * (1 + 15 * (step.name in RUNNING))


def _mapped(
    kind: type[Schedule], block: Block, domain: Shape, axes: Iterable[Iterable[int]]
) -> Work:
    return kind(block, Batch.through(block, domain, axes)).total()


class Opener(Flattener):
    """Leaves whole what XLA has its own code for."""

    def opened(self, eqn: JaxprEqn, rule: registry.Rule | None, depth: int) -> ClosedJaxpr | None:
        return None if eqn.primitive.name in KEPT_WHOLE else super().opened(eqn, rule, depth)


@per_program
def opened(program: Program) -> Block:
    with program.settings():
        return Opener(rounds=False, keeps_calls=True).block(program.jaxpr, ())


def work_of(call: Call, operands: Sequence[Any], kind: type[Schedule]) -> Work:
    """That of its program under `jax.vmap`."""
    block, domains = opened(call.program), (x.domain for x in call.operand_layouts(operands))
    axes = (frozenset(d for d, n in enumerate(x) if n > 1 and d not in call.axes) for x in domains)
    work = _mapped(kind, block, call.shape, axes)
    for x in compress(block.outputs, call.really_summed):
        work.add(moving(x.nbytes * call.size)).add({"column total": x.size * call.size})
    return work
