"""The arguments of a GPU's kernel, and a thread's accesses to the elements in them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkern.ir.code import Code
from jaxkern.ir.graph import has_loops
from jaxkern.ir.loops import Buffer, Place, Store, Use, Value, is_varying
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import F32, F64, is_half
from jaxkern.schedule.lanes.stages import Array, Output
from jaxkern.schedule.lanes.staging import Staged
from jaxkern.schedule.lanes.tiling import Tiling
from jaxkern.schedule.target import ThreadTarget


class Arguments:
    """Attributes:
    buffers: that of each array. An output that several blocks fold has a copy for each.
    scratch: that of each spilled storage. Entry `i` of neighbouring threads are neighbours.
    """

    def __init__(self, code: Code, tiling: Tiling, target: ThreadTarget) -> None:
        task, self._code, self._target = tiling.task, code, target
        self.buffers = {
            x: flat_buffer(x.dtype, _size(x), Use.READ) for x, _ in task.sources.values()
        }
        # A slot past the end may load what is already a result, on which a loop need not end.
        may_overwrite = not (task.is_cooperative and has_loops(task.nodes))
        for output in task.outputs:
            if may_overwrite and output.over in self.buffers:
                assert output.over
                self.buffers[output.array] = self.buffers[output.over]
                self.buffers[output.array].use = Use.UPDATE
            else:
                self.buffers[output.array] = _written(output, tiling.partials(output))
        self.staged = Staged(tiling, target)
        count = tiling.blocks * tiling.active
        self.scratch = {x: flat_buffer(x.dtype, x.size * count, Use.WRITE) for x in tiling.spilled}

    def in_order(self) -> list[Buffer]:
        every = dict.fromkeys([*self.buffers.values(), *self.scratch.values()])
        return sorted(every, key=lambda x: x.use is Use.WRITE)

    def load(self, buffer: Buffer, offsets: Sequence[Offset]) -> dict[Offset, Value]:
        """Each distinct offset is loaded once."""
        values: dict[Offset, Value] = {}
        for run in self._runs(buffer, list(dict.fromkeys(offsets))):
            loaded = self._code.load(buffer, run[0], is_varying(run[0]), len(run))
            values.update(zip(run, loaded, strict=True))
        return values

    def store(self, buffer: Buffer, values: dict[Offset, Value]) -> None:
        for run in self._runs(buffer, list(values)):
            self._code.add(Store(tuple(values[x] for x in run), buffer, run[0]))

    def _runs(self, buffer: Buffer, offsets: list[Offset]) -> Iterator[list[Offset]]:
        """Cuts offsets, in their order, into the longest aligned runs of neighbours."""
        while offsets:
            first, count = offsets[0], self._target.access_bytes // buffer.real.itemsize
            while first.divisor % count or offsets[:count] != [first + i for i in range(count)]:
                count //= 2
            yield offsets[:count]
            offsets = offsets[count:]


def _size(array: Array) -> int:
    return math.prod(array.layout.shape)


def flat_buffer(dtype: np.dtype, entries: int, use: Use) -> Buffer:
    return Buffer(Place.GLOBAL, dtype, entries * (1 + (dtype.kind == "c")), use)


def summed_buffer(dtype: np.dtype, entries: int) -> Buffer:
    """A long run of atomic additions would lose float32's digits, and show its order."""
    return flat_buffer(np.dtype(np.complex128) if dtype.kind == "c" else F64, entries, Use.SUM)


def _written(output: Output, partials: int) -> Buffer:
    dtype, size = output.array.dtype, _size(output.array)
    if output.is_shared:
        return summed_buffer(dtype, size)
    return flat_buffer(
        F32 if partials > 1 and is_half(dtype) else dtype, partials * size, Use.WRITE
    )
