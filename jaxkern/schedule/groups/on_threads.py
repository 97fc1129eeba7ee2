"""A GPU's kernel in which a warp, a block or the whole grid works on one item."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxkern.errors import Unsupported
from jaxkern.ir.attributes import Sharing
from jaxkern.ir.graph import Node
from jaxkern.ir.loops import (
    ALIGNMENT,
    WARP,
    Allocate,
    Buffer,
    Kernel,
    Kind,
    Place,
    Store,
    Use,
    Value,
)
from jaxkern.ir.memory import Storage
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import I32, U32, Op
from jaxkern.schedule import arguments
from jaxkern.schedule.digits import placed
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.statements import GroupStatements
from jaxkern.schedule.stages import Stage
from jaxkern.schedule.statements import View
from jaxkern.schedule.target import ThreadTarget
from jaxkern.schedule.task import Array, Task


@dataclasses.dataclass(frozen=True)
class Job:
    """So many threads for each item.

    Attributes:
      is_grid: the threads are those of many blocks. A scalar result then has a share for each warp.
      folds: by its position, the operation that joins a result's shares.
      seeds: as in `Output`, for the results that have one.
    """

    item: Item
    threads: int
    is_grid: bool = False
    folds: Mapping[int, Op] = dataclasses.field(default_factory=dict)
    seeds: Mapping[int, Array] = dataclasses.field(default_factory=dict)


def item_on_each_group(job: Job, target: ThreadTarget) -> Stage:
    task = job.item.task()
    outputs = [
        dataclasses.replace(x, fold=job.folds.get(i, x.fold), seed=job.seeds.get(i))
        for i, x in enumerate(task.outputs)
    ]
    task = dataclasses.replace(task, outputs=outputs)
    partials = {x: job.threads // WARP for x in outputs if job.is_grid and not x.array.has_items}
    buffers = arguments.of_all_items(task, partials)
    block = target.grid_threads if job.is_grid else max(job.threads, target.least_threads)
    group = _Group(job, task, buffers, block, target)
    code, blocks = group.code, -(-job.item.items * job.threads // block)
    # A group's number is in 32 bits, and a block may have several groups.
    if blocks * max(block // job.threads, 1) > target.most_blocks:
        raise Unsupported(
            "it has more items than a CUDA grid has blocks", "call it on smaller pieces"
        )
    with (
        code.loop(Kind.BLOCKS, code.const(blocks, U32)) as number,
        code.loop(Kind.THREADS, code.const(block, U32)) as thread,
    ):
        group.run(code.cast(number, I32), code.cast(thread, I32))
    if sum((x.size or 0) * x.dtype.itemsize for x in group.scratch) > target.most_scratch:
        raise Unsupported(
            f"its items need over {target.most_scratch >> 30} GiB of scratch",
            "call it on smaller pieces",
        )
    return Stage(
        task, Kernel(arguments.on_gpu(buffers, group.scratch), code.body), buffers, partials
    )


class _Group(GroupStatements):
    def __init__(
        self, job: Job, task: Task, buffers: arguments.Buffers, block: int, target: ThreadTarget
    ) -> None:
        self._sharing = max(block // job.threads, 1)
        # Where a block has several items, all that is loaded may differ between its threads.
        super().__init__(task, buffers, lambda x: self._sharing > 1 and x.op in (Op.LOAD, Op.INPUT))
        self._job, self._block, self._target = job, block, target
        self.scratch: list[Buffer] = []
        self._shared, self._depth = self._in_shared_memory(), 0

    def _in_shared_memory(self) -> set[Storage]:
        """The smallest arrays, as many as fit."""
        found, used = set(), 0
        for x in sorted(self.memory.scratch(), key=lambda x: x.size * x.dtype.itemsize):
            ring = self.swaps.rings.get(x, [x])
            size = self._sharing * len(ring) * x.size * x.dtype.itemsize + ALIGNMENT
            if x not in found and (used := used + size) <= self._target.group_scratch:
                found.update(ring)
        return found

    def run(self, block: Value, thread: Value) -> None:
        code, job, items = self.code, self._job, self._job.item.items
        self._slot = code.const(0, I32) if self._sharing == 1 else code(Op.DIV, thread, job.threads)
        self._local = thread if self._sharing == 1 else code(Op.AND, thread, job.threads - 1)
        self._lane = (
            code(Op.ADD, code(Op.MUL, block, self._block), thread) if job.is_grid else self._local
        )
        home = (
            block if job.is_grid else code(Op.ADD, code(Op.MUL, block, self._sharing), self._slot)
        )
        # A group past the end repeats the last item, as it must meet the block's barriers.
        self._is_real = code(Op.LT, home, items) if items % self._sharing else None
        self._item = code(Op.MIN, home, items - 1) if self._is_real else home
        self.values(self.task.graph.roots)
        if not job.is_grid:
            return self.store(self.task.outputs)
        self._depth, leads = 1, code(Op.EQ, code(Op.AND, thread, WARP - 1), 0)
        for output in (x for x in self.task.outputs if not x.array.has_items):
            (total,), warp = output.nodes, Offset.of(code(Op.DIV, self._lane, WARP))
            self.put(total, self.buffers[output.array], warp, self.value(total), leads)
        return None

    def start_of(self, array: Array) -> Offset:
        shape, strides = self.task.shape, array.layout.domain_strides
        return placed(self.code, self._item, list(zip(shape, strides, strict=True)))

    def source(self, node: Node) -> Value:
        return self._lane if node.op is Op.LANE else super().source(node)

    def pitch(self, storage: Storage) -> int:
        return storage.shape[-1]

    def reserve(self, storage: Storage, entries: int, count: int) -> tuple[Buffer, list[Offset]]:
        job, size = self._job, entries * count
        if storage in self._shared:
            room = -(-self._sharing * size * storage.dtype.itemsize // ALIGNMENT) * ALIGNMENT
            self.code.add(
                Allocate(
                    buffer := Buffer(Place.GROUP, storage.dtype, self._sharing * size, room=room)
                )
            )
            start = Offset.of(self._slot) * size if self._sharing > 1 else Offset()
        else:
            groups = -(-job.threads // self._block) if job.is_grid else job.item.items
            self.scratch.append(
                buffer := arguments.flat_buffer(storage.dtype, groups * size, Use.WRITE)
            )
            start = Offset.of(self._item) * size
        return buffer, [start + i * entries for i in range(count)]

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        code, threads = self.code, min(self._job.threads, self._block)
        with code.loop(Kind.SPREAD, code.const(-(-storage.size // threads), I32)) as i:
            entry = code(Op.ADD, code(Op.MUL, i, threads), self._local)
            with code.only_if(code(Op.LT, entry, storage.size) if storage.size % threads else None):
                zero, here = code.const(0, storage.dtype), Offset.of(entry)
                value = code.load(source.buffer, source.start + here, True) if source else zero
                code.add(Store((value,), to.buffer, to.start + here, self._may_write(to.buffer)))

    def statement(self, node: Node) -> object:
        if node.op is Op.UNIFORM and self._sharing > 1:
            return self.value(node.args[0])
        is_spread = bool(node.region) and node.attr.sharing is Sharing.LANES
        self._depth += is_spread
        made = super().statement(node)
        self._depth -= is_spread
        return made

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = True) -> Offset:
        return super().offset(view, index, opens_sums)

    def running(self, flag: Value) -> Value:
        return self.code.const(True, flag.dtype)

    def put(self, node: Node, buffer: Buffer, offset: Offset, x: Value, mask: Value | None) -> None:
        """What all of a group's threads have computed, its first writes."""
        leads = None if self._depth else self.code(Op.EQ, self._local, 0)
        super().put(node, buffer, offset, x, self.code.all_of(mask, leads, self._may_write(buffer)))

    def _may_write(self, buffer: Buffer) -> Value | None:
        """A group past the end would add to a sum, or update an entry, a second time."""
        return self._is_real if buffer.place is Place.GLOBAL else None
