"""Reductions, in the few forms that Triton gets right.

Triton's float max and min drop NaN, and it cannot reduce bool. So both are folded as integers. A
float becomes a key that sorts as it does, with NaN at the end that wins. That takes one reduction,
where a separate search for NaN would take two.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jax import Array, lax

from jaxkern.gpu.values import aligned, bits, full, like, where, word
from jaxkern.ir.graph import Shape
from jaxkern.ir.ops import BOOL, I32, Op, identity

_ON_KEYS = {Op.ADD: Op.ADD, Op.MAX: Op.MAX, Op.MIN: Op.MIN, Op.OR: Op.MAX, Op.AND: Op.MIN}
_COMBINE = {Op.ADD: lax.add, Op.MAX: lax.max, Op.MIN: lax.min}
_REDUCE = {Op.ADD: lax.reduce_sum, Op.MAX: lax.reduce_max, Op.MIN: lax.reduce_min}


@dataclasses.dataclass(frozen=True)
class Fold:
    """A `REDUCE` node's operation on values of one dtype. Totals are keys until `finish`."""

    op: Op
    dtype: np.dtype

    def start(self, shape: Shape) -> Array:
        return full(shape, self._identity)

    def terms(self, x: Array, real: Array | None = None) -> Array:
        """The keys of the real lanes, and the identity in the others."""
        if self._sorts_floats:
            limits = np.iinfo(word(self.dtype))
            x = where(lax.eq(x, x), _flip(bits(x)), limits.max if self.op == Op.MAX else limits.min)
        return where(real, lax.convert_element_type(x, self._identity.dtype), self._identity)

    def combine(self, a: Array, b: Array) -> Array:
        return _COMBINE[_ON_KEYS[self.op]](*aligned(a, b))

    def finish(self, total: Array, dimensions: Iterable[int]) -> Array:
        """Folds the lanes along some dimensions, which keep size 1."""
        for d in sorted(dimensions, reverse=True):
            if total.shape[d] != 1:
                total = lax.expand_dims(_REDUCE[_ON_KEYS[self.op]](total, (d,)), (d,))
        if self._sorts_floats:
            return lax.bitcast_convert_type(_flip(total), self.dtype)
        return lax.ne(total, np.int32(0)) if self.dtype == BOOL else total

    def scalar(self, total: Array) -> Array:
        """Folds all the lanes of an integer total, to what a loop or a branch can test."""
        while total.ndim:
            total = _REDUCE[_ON_KEYS[self.op]](total, (total.ndim - 1,))
        return total

    @property
    def _sorts_floats(self) -> bool:
        return self.dtype.kind == "f" and self.op != Op.ADD

    @property
    def _identity(self) -> np.generic:
        if self.dtype == BOOL:
            return I32.type(_ON_KEYS[self.op] == Op.MIN)
        dtype = word(self.dtype) if self._sorts_floats else self.dtype
        return dtype.type(identity(self.op, dtype))


def anywhere(mask: Array, real: Array | None = None) -> Array:
    """Whether a mask holds in some real lane, as a scalar that a loop or branch can test."""
    vote = Fold(Op.OR, BOOL)
    return lax.ne(vote.scalar(vote.terms(mask, real)), np.int32(0))


def _flip(x: Array) -> Array:
    """Between sign-and-magnitude and two's complement order, either way."""
    sign = lax.shift_right_arithmetic(x, like(x, 8 * x.dtype.itemsize - 1))
    return lax.bitwise_xor(x, lax.bitwise_and(sign, like(x, np.iinfo(x.dtype).max)))
