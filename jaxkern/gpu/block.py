"""Where one block lies in the domain: its offsets into each array, and which lanes are real.

Arrays are flat. Every value has the block's rank, with size 1 along the groups that it does not
depend on, so a broadcast operand is loaded once for the block.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jaxkern.frontend.program import Axes
from jaxkern.gpu.tiling import Tiling
from jaxkern.gpu.values import aligned
from jaxkern.ir.graph import Shape


class Block:
    """The block of one program, at one step of its loop."""

    def __init__(
        self, tiling: Tiling, program: Array, step: Array | None = None, all_real: bool = False
    ) -> None:
        self.tiling = tiling
        self._all_real = all_real
        self._id = program
        self._dtype = np.dtype(np.int64 if tiling.needs_64_bits else np.int32)
        self._ones = (1,) * len(tiling.groups)
        self._program = self._unravel(
            lax.convert_element_type(program, self._dtype),
            [group.programs for group in tiling.groups],
        )
        self._index = [self._positions(g, step) for g in range(len(tiling.groups))]

    def at(self, step: Array) -> "Block":
        return Block(self.tiling, self._id, step)

    def offsets(self, shape: Shape) -> Array:
        """Each lane's place in a row-major array that broadcasts to the domain."""
        strides = [math.prod(shape[d + 1 :]) * (n != 1) for d, n in enumerate(shape)]
        terms = [lax.broadcast(self._number(0), self._ones)]
        for group, index in zip(self.tiling.groups, self._index, strict=True):
            runs = _runs(group.axes, self.tiling.task.shape, strides)
            places = self._unravel(index, [size for size, _ in runs])
            terms += [
                lax.mul(place, self._number(stride))
                for place, (_, stride) in zip(places, runs, strict=True)
                if stride
            ]
        return functools.reduce(lambda a, b: lax.add(*aligned(a, b)), terms)

    def partial_offsets(self, shape: Shape, folded: Sequence[int]) -> Array:
        """The same, in this program's own copy of an array that is folded over some groups."""
        offsets, stride = self.offsets(shape), math.prod(shape)
        for g in folded:
            offsets = lax.add(offsets, lax.mul(self._program[g], self._number(stride)))
            stride *= self.tiling.groups[g].programs
        return offsets

    def own_offsets(self, size: int) -> Array:
        """Where each lane's array of this size starts, if an entry's lanes are neighbours."""
        block = self.tiling.block
        program = lax.convert_element_type(self._id, self._dtype)
        offsets = lax.broadcast(lax.mul(program, self._number(size * math.prod(block))), block)
        for g in range(len(block)):
            lanes = lax.broadcasted_iota(self._dtype, block, g)
            offsets = lax.add(offsets, lax.mul(lanes, self._number(math.prod(block[g + 1 :]))))
        return offsets

    def spanned(self, shape: Shape) -> list[int]:
        """The groups along which an array varies."""
        groups = enumerate(self.tiling.groups)
        return [g for g, group in groups if any(shape[d] != 1 for d in group.axes)]

    def real(self, groups: Iterable[int]) -> Array | None:
        """Which lanes are inside the domain along these groups, or None if all are."""
        masks = [
            lax.lt(self._index[g], self._number(group.size))
            for g in groups
            if (group := self.tiling.groups[g]).padded != group.size and not self._all_real
        ]
        return (
            functools.reduce(lambda a, b: lax.bitwise_and(*aligned(a, b)), masks) if masks else None
        )

    def _number(self, value: int) -> Any:
        return self._dtype.type(value)

    def _positions(self, g: int, step: Array | None) -> Array:
        group = self.tiling.groups[g]
        tiles = self._program[g]
        if step is not None and group.steps > 1:
            step = lax.convert_element_type(step, self._dtype)
            tiles = lax.add(lax.mul(tiles, self._number(group.steps)), step)
        shape = (*self._ones[:g], group.tile, *self._ones[g + 1 :])
        lanes = lax.broadcasted_iota(self._dtype, shape, g)
        return lax.add(lanes, lax.mul(tiles, self._number(group.tile)))

    def _unravel(self, index: Array, sizes: Sequence[int]) -> list[Array]:
        """The outermost place is not wrapped, so a run of whole axes costs no division."""
        places = []
        for size in reversed(sizes[1:]):
            places.append(lax.rem(index, self._number(size)))
            index = lax.div(index, self._number(size))
        return [index, *reversed(places)] if sizes else []


def _runs(axes: Axes, domain: Shape, strides: Sequence[int]) -> list[tuple[int, int]]:
    """The (size, stride) of each stretch of a group's axes that is evenly spaced in an array."""
    runs: list[tuple[int, int]] = []
    for d in axes:
        if runs and runs[-1][1] == domain[d] * strides[d]:
            runs[-1] = (runs[-1][0] * domain[d], strides[d])
        else:
            runs.append((domain[d], strides[d]))
    return runs
