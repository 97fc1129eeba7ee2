"""Cuts a task's domain into blocks, threads, and what each thread holds.

Axes that every output treats alike form a group, which is flattened. So an element-wise kernel has
one group however its operands broadcast, and a short inner axis wastes no thread. A row kernel has
two, and each distinct sum may add one.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxkern.errors import NotARow, Unsupported
from jaxkern.frontend.program import Axes
from jaxkern.ir.graph import Shape, cost, has_loops
from jaxkern.ir.loops import WARP
from jaxkern.ir.memory import Storage
from jaxkern.schedule.lanes.sweeps import in_stages
from jaxkern.schedule.target import ThreadTarget
from jaxkern.schedule.task import Output, Task


@dataclasses.dataclass
class Group:
    """Axes flattened into one, and cut up. From the inside out:

    Attributes:
      vector: neighbouring elements that a thread accesses at once. Only the last group has several.
      threads: a power of two. Neighbouring threads take neighbouring vectors.
      held: vectors that a thread holds in registers.
      steps: turns of the block's loop. One group at most has several.
    """

    axes: Axes
    size: int
    in_row: bool = False
    vector: int = 1
    threads: int = 1
    held: int = 1
    steps: int = 1

    @property
    def vectors(self) -> int:
        """The whole ones. Only a task that is not cooperative may have elements left over."""
        return self.size // self.vector

    @property
    def tiles(self) -> int:
        return -(-self.vectors // (self.threads * self.held))

    @property
    def blocks(self) -> int:
        return -(-self.tiles // self.steps)

    @property
    def slots(self) -> int:
        """The elements that a thread has in one step."""
        return self.vector * self.held


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A task's groups, with the one that is innermost in memory last.

    Attributes:
      spilled: the scratch that is too large for a thread's own stack.
    """

    task: Task
    groups: Sequence[Group]
    spilled: Sequence[Storage] = ()

    @property
    def blocks(self) -> int:
        return math.prod(x.blocks for x in self.groups)

    @property
    def threads(self) -> int:
        return math.prod(x.threads for x in self.groups)

    @property
    def slots(self) -> int:
        return math.prod(x.slots for x in self.groups)

    @property
    def stepped(self) -> int | None:
        return next((g for g, x in enumerate(self.groups) if x.steps > 1), None)

    @property
    def rows(self) -> list[int]:
        return [g for g, x in enumerate(self.groups) if x.in_row]

    @property
    def active(self) -> int:
        """The threads of a block that compute, and so need scratch."""
        is_full = self.task.is_cooperative
        return self.threads if is_full else min(self.threads, math.prod(self.task.shape))

    @property
    def scratch_bytes(self) -> int:
        return self.blocks * self.active * sum(x.size * x.dtype.itemsize for x in self.spilled)

    def folded(self, output: Output) -> list[int]:
        return [g for g, x in enumerate(self.groups) if set(x.axes) & set(output.folded)]

    def spanned(self, shape: Shape) -> list[int]:
        """The groups along which an array varies."""
        return [g for g, x in enumerate(self.groups) if any(shape[d] != 1 for d in x.axes)]

    def partials(self, output: Output) -> int:
        """How many blocks contribute to each element of an output."""
        return math.prod(self.groups[g].blocks for g in self.folded(output))

    def __str__(self) -> str:
        threads = " x ".join(str(x.threads) for x in self.groups)
        slots = " x ".join(str(x.slots) for x in self.groups)
        steps = math.prod(x.steps for x in self.groups)
        text = f"{self.blocks:,} block{'s' * (self.blocks > 1)} of {threads} threads"
        text += f" that take {slots} elements each" * (self.slots > 1)
        return text + f" in {steps} steps" * (steps > 1)


def cut_into_tiles(task: Task, target: ThreadTarget) -> list[Tiling]:
    if task.axes and task.memory.scratch():
        raise NotARow("it needs scratch as well as a row")
    if not task.passes:
        tilings = [_Cutter(task, target).freely()]
    elif whole := next(filter(None, _with_whole_rows(task, target)), None):
        tilings = [whole]
    else:
        tilings = [_Cutter(x, target).freely() for x in in_stages(task)]
    if (scratch := tilings[0].scratch_bytes) > target.most_scratch:
        raise Unsupported(
            f"its items need {scratch >> 30} GiB of scratch", "call it on smaller pieces"
        )
    if any(x.blocks > target.most_blocks for x in tilings):
        raise Unsupported("it needs more blocks than a CUDA grid has", "call it on smaller pieces")
    return tilings


def _with_whole_rows(task: Task, target: ThreadTarget) -> Iterator[Tiling | None]:
    """From the best. Along a leading axis, fewer neighbouring rows leave room for longer ones."""
    for way in (_Cutter.resident, _Cutter.swept):
        for run_bytes in (target.good_run_bytes, target.least_run_bytes):
            yield way(_Cutter(task, target), run_bytes)


def _power_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def _power_below(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


class _Cutter:
    """Grows the groups of one tiling.

    Attributes:
      _most: the elements that a thread may hold, for its registers and the size of its code.
      _usual: those that keep enough of its loads in flight.
    """

    def __init__(self, task: Task, target: ThreadTarget) -> None:
        self._task, self._target = task, target
        self._tiling = Tiling(task, _groups(task), _spilled(task, target))
        self._groups, self._last = self._tiling.groups, self._tiling.groups[-1]
        last = len(self._groups) - 1
        along = [x for x in task.arrays if last in self._tiling.spanned(x.layout.domain)]
        self._width = max((x.dtype.itemsize for x in along), default=target.access_bytes)
        work = max(cost(task.nodes), 1)
        self._most = min(target.most_elements, max(target.unrolled_cost // work, 1))
        self._usual = min(target.flight_bytes // self._width, self._most)
        # An item's own entries, or its loop, keep its thread busy and its registers full.
        has_items = any(x.has_items for x in (*task.operands, *task.results))
        is_costly = work > target.cheap_cost and not task.passes
        if has_items or is_costly or has_loops(task.nodes) or task.memory.scratch():
            self._usual = 1
        vector = _power_below(min(target.access_bytes // self._width, self._usual, self._last.size))
        self._last.vector = math.gcd(vector, self._run()) if task.is_cooperative else vector

    def _run(self) -> int:
        """How many of the last group's elements lie side by side in a whole array."""
        others = [d for x in self._groups[:-1] for d in x.axes]
        return math.prod(self._task.shape[max(others, default=-1) + 1 :])

    def _coalesce(self, run_bytes: int) -> None:
        threads = max(run_bytes // (self._last.vector * self._width), 1)
        self._widen(self._last, threads, self._target.most_threads)

    def _widen(self, group: Group, threads: int, block: int) -> None:
        """Gives a group up to so many threads, if it can use them and such a block has them."""
        spare = block * group.threads // self._tiling.threads
        group.threads = max(group.threads, min(threads, spare, _power_above(group.vectors)))

    def _fill_block(self, groups: Sequence[Group]) -> None:
        least = self._target.least_threads
        for group in reversed(groups):
            self._widen(group, least, least)
        # The domain is smaller than a block, so these threads idle.
        groups[0].threads *= max(least // self._tiling.threads, 1)

    def _hold(self, groups: Iterable[Group]) -> None:
        for group in groups:
            group.held *= max(min(self._usual // self._tiling.slots, group.tiles), 1)

    def freely(self) -> Tiling:
        """With no rows to keep whole."""
        tiling, groups = self._tiling, self._groups
        folded = {g for output in self._task.outputs for g in tiling.folded(output)}
        summed = [groups[g] for g in sorted(folded)]
        if len(groups) - 1 in folded:
            # A sum within a warp needs no barrier.
            self._widen(self._last, WARP, WARP)
            for group in reversed(groups[:-1]):
                self._widen(group, self._target.least_threads, self._target.least_threads)
        self._fill_block(groups)
        if self._task.is_cooperative:
            self._hold([*reversed(summed), *reversed(groups)])
        self._step_sums()
        self._reuse_scratch()
        return tiling

    def resident(self, run_bytes: int) -> Tiling | None:
        """Whole rows in registers, so that each element is loaded once."""
        task, tiling, target = self._task, self._tiling, self._target
        rows = [self._groups[g] for g in tiling.rows]
        domains = {x: array.layout.domain for x, (array, _) in task.sources.items()}
        held = [x for x, shape in domains.items() if any(shape[d] != 1 for d in task.row)]
        held += [x for y in task.outputs if y.folded and not y.per_row for x in y.nodes]
        size = sum(max(x.dtype.itemsize, 4) for x in held if not x.shape)
        most = min(self._most, max(target.held_bytes // max(size, 1), self._last.vector))
        # Across a leading axis, more threads along the row would only lengthen its reductions.
        wanted = min(self._usual, most) if self._last.in_row else most
        self._coalesce(run_bytes)
        while True:
            for group in rows:
                group.held = -(-group.vectors // group.threads)
            widest = max(rows, key=lambda x: x.held, default=self._last)
            if tiling.slots <= wanted or widest.held == 1 or tiling.threads == target.most_threads:
                break
            widest.threads *= 2
        if tiling.slots > most:
            return None
        batch = [x for x in self._groups if not x.in_row]
        self._fill_block(batch or rows)
        self._usual = min(self._usual, most)
        self._hold(reversed(batch))
        self._step_sums()
        # Only one group has steps, so a sum over another may be left with too many partials.
        summed = (x for x in task.outputs if x.folded)
        sizes = (tiling.partials(x) * x.array.size for x in summed)
        allowed = max(2 * math.prod(task.shape) // target.least_depth, target.few_partials)
        return tiling if max(sizes, default=0) <= allowed else None

    def swept(self, run_bytes: int) -> Tiling | None:
        """A loop along the rows for each pass. A sum over rows would have nowhere to accumulate."""
        tiling, target = self._tiling, self._target
        if any(x.folded for x in self._task.outputs):
            return None
        (row,) = (self._groups[g] for g in tiling.rows)
        self._coalesce(run_bytes)
        self._widen(row, target.most_threads, target.most_threads)
        self._fill_block(self._groups)
        self._hold([row])
        row.steps = row.tiles
        is_fit = tiling.blocks >= target.few_blocks and row.steps <= target.most_steps
        return tiling if is_fit else None

    def _step_sums(self) -> None:
        """Gives steps to the group whose sums would write the most partials."""
        tiling, target, written = self._tiling, self._target, [0] * len(self._groups)
        for output in self._task.outputs:
            for g in tiling.folded(output):
                written[g] += output.array.size * tiling.partials(output)
        if split := [g for g, x in enumerate(self._groups) if written[g] and x.blocks > 1]:
            group = self._groups[max(split, key=lambda g: (written[g], self._groups[g].blocks))]
            depth = target.least_depth // (group.threads * group.slots)
            self._step(group, max(tiling.blocks // target.many_blocks, depth))

    def _reuse_scratch(self) -> None:
        tiling, groups = self._tiling, self._groups
        group = max(groups, key=lambda x: (x.steps, x.blocks))
        self._step(group, group.steps * -(-tiling.scratch_bytes // self._target.ample_scratch))

    def _step(self, group: Group, steps: int) -> None:
        group.steps = max(min(steps, self._target.most_steps, group.tiles), group.steps)
        # The same blocks, with the least work past the end.
        group.steps = -(-group.tiles // group.blocks)


def _groups(task: Task) -> list[Group]:
    alike: dict[tuple[bool, ...], list[int]] = {}
    for d, n in enumerate(task.shape):
        if n != 1:
            in_row = bool(task.passes) and d in task.row
            alike.setdefault((in_row, *(d in x.folded for x in task.outputs)), []).append(d)
    groups = [
        Group(tuple(axes), math.prod(task.shape[d] for d in axes), in_row)
        for (in_row, *_), axes in alike.items()
    ]
    return sorted(groups, key=lambda group: group.axes[-1]) or [Group((), 1)]


def _spilled(task: Task, target: ThreadTarget) -> list[Storage]:
    """The smallest arrays stay on the stack, where the compiler may yet make them registers."""
    spilled, used = [], 0
    for storage in sorted(task.memory.scratch(), key=lambda x: x.size * x.dtype.itemsize):
        used += storage.size * storage.dtype.itemsize
        spilled += [storage] * (used > target.stack_bytes)
    return spilled
