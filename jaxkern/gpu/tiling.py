"""Cuts a task's domain into blocks.

Axes that every output treats alike form a group, which is flattened and is one dimension of the
block. So an element-wise kernel has a 1-D block however its operands broadcast, and a short inner
axis wastes no lane. A row kernel has two groups, and each distinct sum may add one.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxkern.frontend.program import Axes
from jaxkern.gpu.task import Output, Task, in_stages
from jaxkern.ir.graph import Shape, cost, flattened
from jaxkern.ir.memory import Storage
from jaxkern.ir.ops import Op

_WARP = 32
_WARPS = 4
_MOST_WARPS = 16
_VECTOR_BYTES = 16
# Two 16-byte loads of float32 in flight for each thread and operand cover the memory's latency.
_PER_THREAD = 8
# Up to this cost a kernel waits on memory.
_CHEAP = 200
# (cost, elements for each thread). Each has its own code, so costly maths takes fewer.
_FEWER_PER_THREAD = ((1000, 1), (_CHEAP, 4))
# Past this much scratch, blocks take several tiles each, and reuse theirs.
_AMPLE_SCRATCH = 1 << 30
# Neighbours in memory that a block keeps together: two sectors of float32, and a warp's vectors.
_LEAST_RUN = 16
_GOOD_RUN = 128
# A row stays in registers if it has no more lanes than this, and takes half of an SM's at most.
_RESIDENT_LANES = 16384
_RESIDENT_BYTES = 128 * 1024
_SWEEP_LANES = 4096
# Each partial sum covers this many elements, so the partials are a small fraction of the input.
_LEAST_DEPTH = 16
# Adding in sequence loses accuracy, so a lane adds no more terms than this.
_MOST_STEPS = 256
# An H100 has 132 SMs. It is idle with fewer programs than the first, and full with the second.
_FEW_PROGRAMS = 128
_MANY_PROGRAMS = 2048


@dataclasses.dataclass(frozen=True)
class Group:
    """Axes flattened into one. A program takes `steps` tiles of it, one after the other."""

    axes: Axes
    size: int
    in_row: bool
    tile: int = 1
    steps: int = 1

    @property
    def programs(self) -> int:
        return -(-self.size // (self.tile * self.steps))

    @property
    def padded(self) -> int:
        return self.programs * self.tile * self.steps


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A task's groups, innermost last. One at most has several steps."""

    task: Task
    groups: tuple[Group, ...]
    warps: int

    @property
    def block(self) -> Shape:
        return tuple(group.tile for group in self.groups)

    @property
    def programs(self) -> int:
        return math.prod(group.programs for group in self.groups)

    @property
    def stepped(self) -> int | None:
        return next((g for g, group in enumerate(self.groups) if group.steps > 1), None)

    @property
    def needs_64_bits(self) -> bool:
        task = self.task
        layouts = [*task.layouts.values(), *(x.layout for x in task.outputs if x.layout)]
        sizes = [math.prod(x.shape) for x in layouts]
        return max([self.lanes, *sizes, *map(self.scratch_size, task.memory.scratch())]) >= 2**31

    @property
    def lanes(self) -> int:
        """Those of all the programs, in all their steps."""
        return math.prod(group.padded for group in self.groups)

    def scratch_size(self, storage: Storage) -> int:
        return self.programs * math.prod(self.block) * max(storage.size, 1)

    @property
    def scratch_bytes(self) -> int:
        return sum(self.scratch_size(x) * x.dtype.itemsize for x in self.task.memory.scratch())

    @property
    def has_own_tail(self) -> bool:
        """Whether only the last program masks. A mask that splits a vector makes loads scalar."""
        group, *others = self.groups
        ragged = group.size % _VECTOR_BYTES != 0 and group.programs > 1 and group.steps == 1
        return ragged and not others and cost(self.task.nodes()) <= _CHEAP

    def folded(self, output: Output) -> list[int]:
        """The groups that an output is folded over."""
        return _folded(self.groups, output)

    def partials(self, output: Output) -> int:
        """How many programs contribute to each element of an output."""
        return math.prod(self.groups[g].programs for g in self.folded(output))

    def __str__(self) -> str:
        steps = math.prod(group.steps for group in self.groups)
        loop = f" in {steps} steps" * (steps > 1)
        return f"grid ({self.programs},), blocks {self.block}{loop}, num_warps {self.warps}"


def plan(task: Task) -> list[Tiling]:
    """The Pallas calls that do a task: one, unless its rows are better shared among programs."""
    if not task.passes:
        return [_freely(task)]
    tiling = _resident_rows(task) or _swept_rows(task)
    return [tiling] if tiling else [_freely(stage) for stage in in_stages(task)]


def _freely(task: Task) -> Tiling:
    lanes, per_thread = _budget(task)
    groups = _filled(task, _groups(task), lanes)
    return _with_less_scratch(_with_warps(task, _with_summing_steps(task, groups), per_thread))


def _with_less_scratch(tiling: Tiling) -> Tiling:
    groups, g = list(tiling.groups), tiling.stepped
    if g is None:
        g = max(range(len(groups)), key=lambda g: groups[g].programs)
    factor = min(-(-tiling.scratch_bytes // _AMPLE_SCRATCH), groups[g].programs)
    steps = min(groups[g].steps * max(factor, 1), _MOST_STEPS)
    groups[g] = dataclasses.replace(groups[g], steps=steps)
    return dataclasses.replace(tiling, groups=tuple(groups))


def _resident_rows(task: Task) -> Tiling | None:
    """Whole rows in a block, so that each element is loaded once."""
    groups = [_grown(x, x.size) if x.in_row else x for x in _groups(task)]
    groups[-1] = _grown(groups[-1], _LEAST_RUN)
    held = [x for x, shape in task.sources.items() if any(shape[d] != 1 for d in task.row)]
    held += [x.node for x in task.outputs if x.folded and not x.per_row]
    size = _lanes(groups) * sum(max(x.dtype.itemsize, 4) for x in held)
    if _lanes(groups) > _RESIDENT_LANES or size > _RESIDENT_BYTES:
        return None
    lanes, per_thread = _budget(task)
    groups = _with_summing_steps(task, _filled(task, groups, lanes))
    tiling = _with_warps(task, groups, per_thread)
    # Only one group has steps, so a sum over another may be left with too many partials.
    sizes = (tiling.partials(x) * math.prod(x.shape) for x in task.outputs if x.folded)
    allowed = max(2 * math.prod(task.shape) // _LEAST_DEPTH, 4 * _RESIDENT_LANES)
    return tiling if max(sizes, default=0) <= allowed else None


def _swept_rows(task: Task) -> Tiling | None:
    """A loop along the rows for each pass. A sum over rows would have nowhere to accumulate."""
    if any(x.folded for x in task.outputs):
        return None
    groups = _groups(task)
    (g,) = (g for g, group in enumerate(groups) if group.in_row)
    lanes, per_thread = _budget(task)
    groups[-1] = _grown(groups[-1], _LEAST_RUN)
    groups[g] = _grown(groups[g], min(4 * lanes, _SWEEP_LANES) * groups[g].tile // _lanes(groups))
    groups[g] = dataclasses.replace(groups[g], steps=groups[g].programs)
    tiling = _with_warps(task, groups, per_thread)
    return tiling if tiling.programs >= _FEW_PROGRAMS and groups[g].steps <= _MOST_STEPS else None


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
    return sorted(groups, key=lambda group: group.axes[-1]) or [Group((), 1, False)]


def _budget(task: Task) -> tuple[int, int]:
    """The lanes that a block should have, and how many of them a thread should take."""
    nodes = task.nodes()
    if task.memory.scratch() or any(node.op in (Op.FOR, Op.WHILE) for node in flattened(nodes)):
        # A loop runs until its whole block is done. One warp can vote on that without a barrier.
        return _WARP, 1
    if any(x.shape for x in task.sources) or any(x.layout for x in task.outputs):
        # An item's entries are its thread's loads in flight, and fill its registers.
        return _WARPS * _WARP, 1
    narrowest = min(
        [x.dtype.itemsize for x in task.sources] + [x.dtype.itemsize for x in task.outputs]
    )
    work, usual = cost(nodes), max(_PER_THREAD, _VECTOR_BYTES // narrowest)
    per_thread = next((n for limit, n in _FEWER_PER_THREAD if work > limit), usual)
    return _WARPS * _WARP * per_thread, per_thread


def _lanes(groups: Sequence[Group]) -> int:
    return math.prod(group.tile for group in groups)


def _folded(groups: Sequence[Group], output: Output) -> list[int]:
    return [g for g, group in enumerate(groups) if set(group.axes) & set(output.folded)]


def _grown(group: Group, tile: int) -> Group:
    """Tiles are powers of two, so that they divide a block's lanes."""
    wanted = 1 << (max(min(tile, group.size), 1) - 1).bit_length()
    return dataclasses.replace(group, tile=max(group.tile, wanted))


def _filled(task: Task, groups: list[Group], lanes: int) -> list[Group]:
    """Spends the lanes on coalescing, then on depth for the sums, then from the inside out."""
    inside_out = range(len(groups) - 1, -1, -1)
    summed = {g for output in task.outputs for g in _folded(groups, output)}
    wishes = [
        (-1, _LEAST_RUN),
        *((g, _LEAST_DEPTH) for g in inside_out if g in summed and len(summed) > 1),
        (-1, _GOOD_RUN),
        *((g, _LEAST_DEPTH) for g in inside_out if g in summed and g != len(groups) - 1),
        *((g, lanes) for g in inside_out),
    ]
    if len(summed) == 1 and len(groups) - 1 in summed:
        wishes = [(g, lanes) for g in inside_out]
    for g, tile in wishes:
        groups[g] = _grown(groups[g], min(tile, lanes * groups[g].tile // _lanes(groups)))
    return groups


def _with_summing_steps(task: Task, groups: list[Group]) -> list[Group]:
    """Gives steps to the group whose sums would write the most partials."""
    written = [0] * len(groups)
    for output in task.outputs:
        folded = _folded(groups, output)
        for g in folded:
            written[g] += math.prod(output.shape) * math.prod(groups[h].programs for h in folded)
    split = [g for g, group in enumerate(groups) if written[g] and group.programs > 1]
    if split:
        g = max(split, key=lambda g: (written[g], groups[g].programs))
        spare = math.prod(group.programs for group in groups) // _MANY_PROGRAMS
        steps = min(max(spare, _LEAST_DEPTH // groups[g].tile, 1), _MOST_STEPS)
        groups[g] = dataclasses.replace(groups[g], steps=min(steps, groups[g].programs))
    return groups


def _with_warps(task: Task, groups: Sequence[Group], per_thread: int) -> Tiling:
    warps = _lanes(groups) // (_WARP * per_thread)
    return Tiling(task, tuple(groups), min(max(warps, 1), _MOST_WARPS))
