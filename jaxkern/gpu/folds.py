"""Reductions over the lanes of a block."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jax import Array, lax

from jaxkern.gpu.machine import Machine
from jaxkern.gpu.values import aligned
from jaxkern.ir.graph import Shape
from jaxkern.ir.ops import BOOL, Op, identity

_ON_KEYS = {Op.ADD: Op.ADD, Op.MAX: Op.MAX, Op.MIN: Op.MIN, Op.OR: Op.MAX, Op.AND: Op.MIN}
_COMBINE = {Op.ADD: lax.add, Op.MAX: lax.max, Op.MIN: lax.min}
_REDUCE = {Op.ADD: lax.reduce_sum, Op.MAX: lax.reduce_max, Op.MIN: lax.reduce_min}


@dataclasses.dataclass(frozen=True)
class Fold:
    """A `REDUCE` node's operation on values of one dtype. Totals are keys until they are folded."""

    machine: Machine
    op: Op
    dtype: np.dtype

    def start(self, shape: Shape) -> Array:
        neutral = self.dtype.type(identity(self.op, self.dtype))
        return self.machine.to_keys(self.op, self.machine.constant(shape, neutral))

    def terms(self, x: Array, real: Array | None = None) -> Array:
        """The keys of the real lanes, and the identity in the others."""
        keys = self.machine.to_keys(self.op, x)
        if real is None:
            return keys
        real, keys = aligned(real, keys)
        return lax.select(real, keys, self.start(keys.shape))

    def combine(self, a: Array, b: Array) -> Array:
        return _COMBINE[_ON_KEYS[self.op]](*aligned(a, b))

    def finish(self, total: Array, dimensions: Iterable[int]) -> Array:
        """Folds the lanes along some dimensions, which keep size 1."""
        for d in sorted(dimensions, reverse=True):
            if total.shape[d] != 1:
                total = lax.expand_dims(_REDUCE[_ON_KEYS[self.op]](total, (d,)), (d,))
        return self.machine.from_keys(self.op, total, self.dtype)

    def scalar(self, total: Array) -> Array:
        """Folds all the lanes, to what a loop or a branch can test."""
        while total.ndim:
            total = _REDUCE[_ON_KEYS[self.op]](total, (total.ndim - 1,))
        return self.machine.from_keys(self.op, total, self.dtype)


def anywhere(machine: Machine, mask: Array, real: Array | None = None) -> Array:
    """Whether a mask holds in some real lane."""
    vote = Fold(machine, Op.OR, BOOL)
    return vote.scalar(vote.terms(mask, real))
