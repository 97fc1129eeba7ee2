"""A graph's buffers as flat arrays in the device's memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.frontend.program import Layout
from jaxkern.gpu.block import Block
from jaxkern.gpu.folds import Fold
from jaxkern.gpu.machine import Machine
from jaxkern.gpu.values import aligned, spread, where
from jaxkern.ir.graph import Node, Shape
from jaxkern.ir.memory import Copy, Storage
from jaxkern.ir.ops import BOOL, Op


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array for each lane.

    Attributes:
      starts: the offset of each lane's first entry.
      real: the lanes that may touch it, or None for all.
    """

    machine: Machine
    ref: Any
    starts: Array
    strides: Shape
    real: Array | None = None

    @classmethod
    def of_items(cls, machine: Machine, ref: Any, block: Block, layout: Layout) -> Buffer:
        starts = block.offsets(layout.domain)
        starts = lax.mul(starts, starts.dtype.type(math.prod(layout.after)))
        return cls(
            machine, ref, starts, layout.item_strides, block.real(block.spanned(layout.domain))
        )

    @classmethod
    def of_scratch(cls, machine: Machine, ref: Any, block: Block, storage: Storage) -> Buffer:
        """Neighbouring lanes touch neighbouring addresses."""
        strides = Layout(storage.shape, (math.prod(block.tiling.block),), ()).item_strides
        return cls(machine, ref, block.own_offsets(storage.size), strides)

    @property
    def shape(self) -> Shape:
        return self.starts.shape

    def load(self, index: Sequence[Array], dtype: np.dtype) -> Array:
        offsets = self._offsets(index)
        mask = None if self.real is None else spread(self.real, offsets.shape)
        return self.machine.convert(self.machine.load(self.ref, offsets, mask), dtype)

    def store(self, index: Sequence[Array], value: Array, mask: Array | None = None) -> None:
        masks = [x for x in (mask, self.real) if x is not None]
        offsets, value, *masks = aligned(self._offsets(index), value, *masks)
        self.machine.store(
            self.ref, offsets, _all(masks), self.machine.convert(value, self.ref.dtype)
        )

    def add(self, index: Sequence[Array], value: Array, mask: Array | None, block: Block) -> None:
        """Each real lane adds its value to an array that other items share."""
        lanes, offsets = block.tiling.block, self._offsets(index)
        masks = (mask, block.real(range(len(lanes))))
        mask = _all([spread(x, lanes) for x in masks if x is not None])
        value = spread(value, lanes)
        # Lanes with one offset, as in a loop over another cloud's points, need one addition.
        if alike := [d for d, n in enumerate(lanes) if offsets.shape[d] != n]:
            value = Fold(self.machine, Op.ADD, value.dtype).finish(where(mask, value, 0), alike)
            if mask is not None:
                vote = Fold(self.machine, Op.OR, BOOL)
                mask = vote.finish(vote.terms(mask), alike)
        self.machine.add(self.ref, offsets, mask, self.machine.convert(value, self.ref.dtype))

    def _offsets(self, index: Sequence[Array]) -> Array:
        offsets, dtype = self.starts, self.starts.dtype
        for i, stride in zip(index, self.strides, strict=True):
            term = lax.mul(lax.convert_element_type(i, dtype), dtype.type(stride))
            offsets = lax.add(*aligned(offsets, term))
        return offsets


def _all(masks: Sequence[Array]) -> Array | None:
    return functools.reduce(lax.bitwise_and, masks) if masks else None


class Buffers:
    """Those of one block."""

    def __init__(self, machine: Machine, block: Block, refs: Mapping[Any, Any]) -> None:
        self._machine = machine
        self._block = block
        self._refs = refs
        task = self._task = block.tiling.task
        self._outputs = {task.memory.home.get(x.node): x for x in task.outputs if x.layout}

    def of(self, node: Node) -> Buffer:
        machine, block = self._machine, self._block
        if node.op is Op.INPUT:
            return Buffer.of_items(machine, self._refs[node], block, self._task.layouts[node])
        if node.op is Op.TABLE:
            layout = Layout((), (1,) * len(self._task.shape), node.shape)
            return Buffer.of_items(machine, self._refs[node], block, layout)
        return self._stored(self._task.memory.home[node])

    def write(self, node: Node, index: Sequence[Array], value: Array, mask: Array | None) -> None:
        buffer, output = self.of(node), self._outputs.get(self._task.memory.home[node])
        if output and output.is_shared:
            buffer.add(index, value, mask, self._block)
        elif output:
            # A store at a traced position may replace an earlier one.
            if any(math.prod(i.shape) > 1 for i in index):
                self._machine.barrier()
            buffer.store(index, value, mask)
        else:
            if node.op is Op.ACCUMULATE:
                value = lax.add(*aligned(buffer.load(index, node.dtype), value))
            self._machine.barrier()
            buffer.store(index, value, mask)
            self._machine.barrier()

    def _stored(self, storage: Storage) -> Buffer:
        if (output := self._outputs.get(storage)) and output.layout:
            return Buffer.of_items(self._machine, self._refs[output], self._block, output.layout)
        return Buffer.of_scratch(self._machine, self._refs[storage], self._block, storage)

    def copy(self, copy: Copy) -> None:
        to, source = copy.to, copy.source
        if source is Op.EMPTY or to in self._outputs:
            return
        lanes, ones = (math.prod(self._block.tiling.block),), (1,) * len(self._block.tiling.block)

        def flat(storage: Storage) -> Buffer:
            return dataclasses.replace(self._stored(storage), strides=lanes)

        def step(i: Array, _: None) -> None:
            index = [lax.broadcast(i, ones)]
            value = self._machine.constant(ones, to.dtype.type(0))
            if isinstance(source, Storage):
                value = flat(source).load(index, to.dtype)
            flat(to).store(index, value)

        self._machine.barrier()
        lax.fori_loop(np.int32(0), np.int32(to.size), step, None)
        self._machine.barrier()
