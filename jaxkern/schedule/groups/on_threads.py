"""A GPU's kernel in which a warp, a block or the whole grid works on one item."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxkern.errors import Unsupported
from jaxkern.frontend.program import Layout
from jaxkern.ir.attributes import Sharing
from jaxkern.ir.graph import Graph, Node, Shape, buffers_read, ordered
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
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import I32, U32, Op
from jaxkern.schedule.groups.statements import GroupStatements
from jaxkern.schedule.lanes.arguments import flat_buffer, summed_buffer
from jaxkern.schedule.statements import View
from jaxkern.schedule.target import ThreadTarget


@dataclasses.dataclass(frozen=True)
class Job:
    """A graph over a domain, with so many threads for each item.

    Attributes:
      layouts: those of its operands, and then of its results.
      summed: for each result, whether several items add to it.
      seeded: the results that start with values, which it may read.
      is_grid: the threads are those of many blocks. A scalar result then has one for each warp.
    """

    graph: Graph
    shape: Shape
    layouts: Sequence[Layout]
    summed: Sequence[bool]
    threads: int
    seeded: Collection[int] = ()
    is_grid: bool = False


@dataclasses.dataclass(frozen=True)
class Bound:
    """A kernel, and which of a job's arrays its arguments are. The others are scratch."""

    kernel: Kernel
    operands: Mapping[Buffer, int]
    tables: Mapping[Buffer, np.ndarray]
    results: Sequence[Buffer]


def item_on_each_group(job: Job, target: ThreadTarget) -> Bound:
    block = target.grid_threads if job.is_grid else max(job.threads, target.least_threads)
    group = _Group(job, block, target)
    code, blocks = group.code, -(-math.prod(job.shape) * job.threads // block)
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
    return group.bound()


class _Group(GroupStatements):
    def __init__(self, job: Job, block: int, target: ThreadTarget) -> None:
        graph, self._sharing = job.graph, max(block // job.threads, 1)
        # Where a block has several items, all that is loaded may differ between its threads.
        super().__init__(graph, lambda x: self._sharing > 1 and x.op in (Op.LOAD, Op.INPUT))
        self._job, self._block, self._target = job, block, target
        self._operands: dict[int, Buffer] = {}
        self._tables = {
            x: flat_buffer(x.dtype, x.attr.values.size, Use.READ)
            for x in buffers_read(graph.nodes())
            if x.op is Op.TABLE
        }
        self._outputs = list(map(self._output, range(len(graph.outputs))))
        self._stored, self._scratch = self.memory.results(), list[Buffer]()
        self._shared, self._depth = self._in_shared_memory(), 0

    def _output(self, i: int) -> Buffer:
        job, port = self._job, self._job.graph.outputs[i]
        size = math.prod(job.layouts[len(job.graph.inputs) + i].shape)
        if job.summed[i]:
            return summed_buffer(port.dtype, size)
        return flat_buffer(port.dtype, size, Use.UPDATE if i in job.seeded else Use.WRITE)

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
        code, job, items = self.code, self._job, math.prod(self._job.shape)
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
        self.compute(ordered(job.graph.roots, after=self.memory.after))
        for i, parts in enumerate(job.graph.results):
            for part, node in ((k, x) for k, x in enumerate(parts) if not x.shape):
                view, mask = self._view(self._outputs[i], len(job.graph.inputs) + i, part), None
                if job.is_grid:
                    mask = code(Op.EQ, code(Op.AND, thread, WARP - 1), 0)
                    view = View(view.buffer, (), Offset.of(code(Op.DIV, self._lane, WARP)))
                self._depth = int(job.is_grid)
                self.put(node, view.buffer, view.start, self.value(node), mask)

    def bound(self) -> Bound:
        if sum((x.size or 0) * x.dtype.itemsize for x in self._scratch) > self._target.most_scratch:
            raise Unsupported(
                f"its items need over {self._target.most_scratch >> 30} GiB of scratch",
                "call it on smaller pieces",
            )
        every = [*self._operands.values(), *self._tables.values(), *self._outputs, *self._scratch]
        kernel = Kernel(sorted(every, key=lambda x: x.use is Use.WRITE), self.code.body)
        tables = {buffer: x.attr.values for x, buffer in self._tables.items()}
        return Bound(kernel, {x: i for i, x in self._operands.items()}, tables, self._outputs)

    def _view(self, buffer: Buffer, number: int, part: int) -> View:
        code, shape, layout = self.code, self._job.shape, self._job.layouts[number]
        start = Offset()
        for size, below, stride in zip(shape, row_major(shape), layout.domain_strides, strict=True):
            if stride:
                whole = code(Op.DIV, self._item, below)
                is_first = size * below == math.prod(shape)
                start += (
                    Offset.of(
                        whole
                        if is_first
                        else code(Op.SUB, whole, code(Op.MUL, code(Op.DIV, whole, size), size))
                    )
                    * stride
                )
        return View(
            buffer,
            tuple(n * buffer.parts for n in layout.item_strides),
            start * buffer.parts + part,
        )

    def source(self, node: Node) -> Value:
        if node.op is Op.LANE:
            return self._lane
        view = self.array(node)
        return self.code.load(view.buffer, view.start, node in self.varying)[0]

    def array(self, node: Node) -> View:
        if node.op is Op.TABLE:
            return View(self._tables[node], row_major(node.shape))
        i, job = node.attr.port, self._job
        if i not in self._operands:
            self._operands[i] = flat_buffer(
                job.graph.inputs[i].dtype, math.prod(job.layouts[i].shape), Use.READ
            )
        return self._view(self._operands[i], i, node.attr.part)

    def result(self, storage: Storage) -> View | None:
        if storage not in self._stored:
            return None
        i, part = self._stored[storage]
        return self._view(self._outputs[i], len(self._job.graph.inputs) + i, part)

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
            groups = -(-job.threads // self._block) if job.is_grid else math.prod(job.shape)
            self._scratch.append(buffer := flat_buffer(storage.dtype, groups * size, Use.WRITE))
            start = Offset.of(self._item) * size
        return buffer, [start + i * entries for i in range(count)]

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        code, threads = self.code, min(self._job.threads, self._block)
        with code.loop(Kind.SPREAD, code.const(-(-storage.size // threads), I32)) as i:
            entry = code(Op.ADD, code(Op.MUL, i, threads), self._local)
            with code.only_if(code(Op.LT, entry, storage.size) if storage.size % threads else None):
                zero, here = (code.const(0, storage.dtype),), Offset.of(entry)
                values = code.load(source.buffer, source.start + here, True) if source else zero
                code.add(Store(values, to.buffer, to.start + here, self._may_write(to.buffer)))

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
