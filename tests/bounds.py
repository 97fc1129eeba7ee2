"""Catches an interpreted kernel that would touch memory outside its arrays on a GPU.

The interpreter clamps such a load and drops such a store, so the values may well be right. Each
kernel gets one more output, which holds a faulty access if there was one.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxkern.gpu.interpreter import Interpreter
from jaxkern.gpu.values import where

# Part of the jit cache key, so that nothing compiled without the checks is reused with them.
_checking = jax.make_user_context(False)
_pallas_call = pl.pallas_call
_faults = []
# That of the kernel that is being traced.
_records = []
# A record is an access's number times this, plus its offset.
_OFFSETS, _NONE = 2**40, np.int64(2**63 - 1)
_accesses = []


def _report(record):
    number, offset = divmod(int(np.asarray(record).view(np.int64)[0, 0]) + _OFFSETS // 2, _OFFSETS)
    name, size = _accesses[number]
    _faults.append(f"{name} at offset {offset - _OFFSETS // 2} of an array of {size} elements")


def _checked(name):
    access = getattr(Interpreter, name)

    def checked(self, ref, offsets, mask, *value):
        wide = lax.convert_element_type(offsets, np.int64)
        outside = lax.ge(lax.bitcast_convert_type(wide, np.uint64), np.uint64(ref.size))
        outside = outside if mask is None else lax.bitwise_and(outside, mask)
        records = where(outside, lax.add(wide, np.int64(len(_accesses) * _OFFSETS)), _NONE)
        _accesses.append((name, ref.size))
        first = lax.reduce_min(records, tuple(range(records.ndim)))
        _records[-1][...] = lax.min(_records[-1][...], first)
        return access(self, ref, offsets, mask, *value)

    return checked


def _recording_call(kernel, *, out_shape, interpret=False, **options):
    if not interpret:
        return _pallas_call(kernel, out_shape=out_shape, **options)

    def recording(*refs):
        _records.append(record := refs[-1])
        record[...] = jnp.where(pl.program_id(0) == 0, _NONE, record[...])
        try:
            kernel(*refs[:-1])
        finally:
            _records.pop()

    def call(*operands):
        shapes = [*out_shape, out_shape[0].update(shape=(1,), dtype=np.int64)]
        *results, record = _pallas_call(recording, shapes, interpret=True, **options)(*operands)
        # A callback's thread may have 64-bit types off.
        words = lax.bitcast_convert_type(record, np.int32)
        lax.cond(record[0] != _NONE, lambda: jax.debug.callback(_report, words), lambda: None)
        return results

    return call


_CHECKED = {name: _checked(name) for name in ("load", "store", "add")}


@contextlib.contextmanager
def checked_bounds():
    """Raises AssertionError at its end if an unmasked lane of any access was out of bounds."""
    _faults.clear()
    with (
        _checking(True),
        mock.patch.multiple(Interpreter, **_CHECKED),
        mock.patch.object(pl, "pallas_call", _recording_call),
    ):
        yield
    # The callbacks are added in lowering, so jax.effects_barrier does not know of them.
    jax.block_until_ready([x for x in jax.live_arrays() if not x.is_deleted()])
    if _faults:
        raise AssertionError(f"out of bounds: {_faults[0]}")
