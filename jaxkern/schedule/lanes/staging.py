"""A block's small items go through shared memory, so that its loads and stores coalesce.

Otherwise each of a warp's accesses would touch 32 items, and use a few bytes of each line.
"""

import math
from collections.abc import Mapping

from jaxkern.ir.code import Code
from jaxkern.ir.graph import cost
from jaxkern.ir.loops import Allocate, Barrier, Buffer, Place, Store, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import I64, Op
from jaxkern.schedule.lanes.tiling import Tiling
from jaxkern.schedule.target import ThreadTarget
from jaxkern.schedule.task import Array


class Staged:
    """Attributes:
    buffers: the block's part of each staged array.
    """

    def __init__(self, tiling: Tiling, target: ThreadTarget) -> None:
        self._tiling, task = tiling, tiling.task
        self.buffers: dict[Array, Buffer] = {}
        is_plain = not task.is_cooperative and tiling.slots == 1 and tiling.stepped is None
        if not is_plain or tiling.blocks < target.few_blocks:
            return
        arrays, used = [x for x in task.arrays if self._gains(x, target)], 0
        if cost(task.nodes) > target.staged_cost * sum(map(_entries, arrays)):
            return
        # Stores gain the most, as the cache keeps a line for the loads that follow.
        for array in reversed(arrays):
            size = tiling.threads * self.pitch(array)
            if used + (room := size * array.dtype.itemsize) <= target.staged_bytes:
                self.buffers[array] = Buffer(Place.GROUP, array.dtype, size, room=room)
                used += room

    def _gains(self, array: Array, target: ThreadTarget) -> bool:
        """An item that one or two wide accesses cover is as fast where it lies."""
        layout, size = array.layout, _entries(array) * array.dtype.itemsize
        is_dense = not layout.before and layout.domain == self._tiling.task.shape
        is_wide = size > target.access_bytes and array.dtype.kind != "c"
        return is_dense and is_wide

    def pitch(self, array: Array) -> int:
        """It is odd, so the threads of a warp find one entry of their items in different banks."""
        return _entries(array) | 1

    def allocate(self, code: Code) -> None:
        for buffer in self.buffers.values():
            code.add(Allocate(buffer))

    def move(
        self,
        code: Code,
        block: Value,
        thread: Value,
        arguments: Mapping[Array, Buffer],
        inwards: bool,
    ) -> None:
        """All the loads come first, to be in flight together."""
        task, threads = self._tiling.task, self._tiling.threads
        arrays = [x for x in self.buffers if (x in task.operands) == inwards]
        moves = []
        if arrays and not inwards:
            code.add(Barrier())
        for array in arrays:
            entries = _entries(array)
            whole, first = (
                math.prod(task.shape) * entries,
                code(Op.MUL, code.cast(block, I64), threads * entries),
            )
            for k in range(entries):
                own = code(Op.ADD, thread, k * threads)
                near = Offset(
                    ((own, 1), *[(code(Op.DIV, own, entries), 1)] * (self.pitch(array) - entries))
                )
                far = code(Op.ADD, first, code.cast(own, I64))
                is_real = code(Op.LT, far, whole) if whole % (threads * entries) else None
                if inwards:
                    safe = Offset.of(code(Op.MIN, far, whole - 1) if is_real else far)
                    value = code.load(arguments[array], safe, True)
                    moves.append(Store((value,), self.buffers[array], near))
                else:
                    value = code.load(self.buffers[array], near, True)
                    moves.append(Store((value,), arguments[array], Offset.of(far), is_real))
        for store in moves:
            code.add(store)
        if arrays and inwards:
            code.add(Barrier())


def _entries(array: Array) -> int:
    return math.prod(array.layout.after)
