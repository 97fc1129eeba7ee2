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

# Part of the jit cache key, so that nothing compiled without the checks is reused with them.
_checking = jax.make_user_context(False)
_ACCESSES = ("load", "store", "add")
_pallas_call = pl.pallas_call
_faults = []
# That of the kernel that is being traced.
_records = []


def _report(record):
    access, offset, size = np.asarray(record)
    _faults.append(f"{_ACCESSES[access]} at offset {offset} of an array of {size} elements")


def _checked(name):
    access = getattr(Interpreter, name)

    def checked(self, ref, offsets, mask, *value):
        outside = (offsets < 0) | (offsets >= ref.size)
        if mask is not None:
            outside &= mask
        first = jnp.min(offsets, where=outside, initial=np.iinfo(offsets.dtype).max)
        record = jnp.array([_ACCESSES.index(name), first, ref.size], np.int64)
        _records[-1][...] = lax.select(outside.any(), record, _records[-1][...])
        return access(self, ref, offsets, mask, *value)

    return checked


def _recording_call(kernel, *, out_shape, interpret=False, **options):
    if not interpret:
        return _pallas_call(kernel, out_shape=out_shape, **options)

    def recording(*refs):
        _records.append(record := refs[-1])
        record[...] = jnp.where(pl.program_id(0) == 0, -1, record[...])
        try:
            kernel(*refs[:-1])
        finally:
            _records.pop()

    def call(*operands):
        shapes = [*out_shape, out_shape[0].update(shape=(3,), dtype=np.int64)]
        *results, record = _pallas_call(recording, shapes, interpret=True, **options)(*operands)
        lax.cond(record[0] >= 0, lambda: jax.debug.callback(_report, record), lambda: None)
        return results

    return call


_CHECKED = {name: _checked(name) for name in _ACCESSES}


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
