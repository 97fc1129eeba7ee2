"""Where a thread's elements lie in the domain, and so in each array.

A slot is one of the elements that a thread has in a step: a number for each group, which counts
through the group's vector and then through those that are held.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence

from jaxkern.frontend.program import Axes
from jaxkern.ir.code import Code
from jaxkern.ir.graph import Shape
from jaxkern.ir.loops import Value
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import I64, U32, Op
from jaxkern.schedule.digits import digit, placed
from jaxkern.schedule.lanes.tiling import Tiling

Slot = tuple[int, ...]


class Positions:
    """Those of one thread, in one step of its block's loop.

    In a cooperative task a slot past the end repeats the last element, so that it can load and
    compute with no branch. It is then kept out of sums and stores.
    """

    def __init__(
        self, code: Code, tiling: Tiling, block: Value, thread: Value, step: Value | None = None
    ) -> None:
        self.code, self.tiling, self.block, self.thread = code, tiling, block, thread
        self._step = step
        groups = tiling.groups
        # Offsets always have 64 bits. A position within a group seldom needs them.
        longest = max(x.blocks * x.steps * x.threads * x.slots + x.vector for x in groups)
        self._word = U32 if longest < 2**32 else I64
        self._blocks = self._unravel(block, [x.blocks for x in groups])
        self._threads = self._unravel(thread, [x.threads for x in groups])

    def at(self, step: Value) -> "Positions":
        return Positions(self.code, self.tiling, self.block, self.thread, step)

    def slots(self, groups: Collection[int], rest: Slot | None = None) -> list[Slot]:
        """Every slot along some groups, at the place of `rest` along the others."""
        pairs = enumerate(zip(self.tiling.groups, rest or itertools.repeat(0), strict=False))
        return list(
            itertools.product(*(range(x.slots) if g in groups else [n] for g, (x, n) in pairs))
        )

    def bits(self, groups: Iterable[int]) -> int:
        """The bits of a thread's number that say where it is along some groups."""
        counts = [x.threads for x in self.tiling.groups]
        return sum((counts[g] - 1) * row_major(counts)[g] for g in groups)

    def leads(self, groups: Iterable[int]) -> Value | None:
        """Whether the thread is the first along some groups."""
        bits = self.bits(groups)
        return self.code(Op.EQ, self.code(Op.AND, self.thread, bits), 0) if bits else None

    def real(self, groups: Iterable[int], slot: Slot) -> Value | None:
        """Whether a slot is inside the domain along some groups; None if it always is."""
        return self.code.all_of(
            *(
                self.code(Op.LT, self.vector(g, slot), self.tiling.groups[g].vectors)
                for g in groups
                if self._may_overrun(g, slot)
            )
        )

    def vector(self, g: int, slot: Slot) -> Value:
        """The number of the slot's vector within a group."""
        code, group = self.code, self.tiling.groups[g]
        tile = code(Op.MUL, code.cast(self._blocks[g], self._word), group.steps)
        if self._step and group.steps > 1:
            tile = code(Op.ADD, tile, code.cast(self._step, self._word))
        first = code(Op.MUL, tile, group.threads * group.held)
        first = code(Op.ADD, first, code.cast(self._threads[g], self._word))
        return code(Op.ADD, first, slot[g] // group.vector * group.threads)

    def offset(self, shape: Shape, slot: Slot) -> Offset:
        """The slot's place in a row-major array that broadcasts to the domain."""
        total = Offset()
        for g in self.tiling.spanned(shape):
            group, code = self.tiling.groups[g], self.code
            *outer, (size, stride) = self._runs(group.axes, shape)
            index, within = self.vector(g, slot), slot[g] % group.vector
            if self.tiling.task.is_cooperative and self._may_overrun(g, slot):
                index = code(Op.MIN, index, group.vectors - 1)
            if outer and size % group.vector:
                index = code(Op.ADD, code(Op.MUL, index, group.vector), within)
                total += placed(self.code, index, [*outer, (size, stride)])
            else:
                inner = size // group.vector, stride * group.vector
                total += placed(self.code, index, [*outer, inner]) + within * stride
        return total

    def copy_of(self, size: int, folded: Sequence[int]) -> Offset:
        """The start of this block's own copy of an array that is folded over some groups."""
        counts = [self.tiling.groups[g].blocks for g in folded]
        terms = zip((self._blocks[g] for g in folded), row_major(counts), counts, strict=True)
        return Offset(tuple((x, stride * size) for x, stride, count in terms if count > 1))

    def _may_overrun(self, g: int, slot: Slot) -> bool:
        group = self.tiling.groups[g]
        held = (group.blocks * group.steps - 1) * group.held + slot[g] // group.vector + 1
        return held * group.threads > group.vectors

    def _runs(self, axes: Axes, shape: Shape) -> list[tuple[int, int]]:
        """The (size, stride) of each stretch of axes that is evenly spaced in an array."""
        runs: list[tuple[int, int]] = []
        for d in axes:
            size, stride = self.tiling.task.shape[d], row_major(shape)[d] * (shape[d] != 1)
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs

    def _unravel(self, index: Value, sizes: Sequence[int]) -> list[Value]:
        zero = self.code.const(0, index.dtype)
        return [digit(self.code, index, sizes, i) if n > 1 else zero for i, n in enumerate(sizes)]


class Leftovers(Positions):
    """The elements after the only group's last whole vector. The first threads take one each."""

    @property
    def is_taken(self) -> Value:
        (group,) = self.tiling.groups
        return self.code(Op.LT, self.vector(0, (0,)), group.size % group.vector)

    def slots(self, groups: Collection[int], rest: Slot | None = None) -> list[Slot]:
        return [(0,)]

    def offset(self, shape: Shape, slot: Slot) -> Offset:
        (group,) = self.tiling.groups
        index = self.code(Op.ADD, self.vector(0, slot), group.vectors * group.vector)
        return placed(self.code, index, self._runs(group.axes, shape))
