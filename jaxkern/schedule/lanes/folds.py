"""Reductions on a GPU: within a thread, by shuffles within a warp, then through shared memory.

The order is fixed, so results repeat, and every thread that shares a total gets the same bits.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from jaxkern.ir.code import Code, variable
from jaxkern.ir.loops import WARP, Allocate, Barrier, Buffer, Place, Reduce, Store, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op
from jaxkern.schedule.target import ThreadTarget


@dataclasses.dataclass(frozen=True)
class Share:
    """A thread's part in a total. The other parts' threads differ from it only in `bits`."""

    op: Op
    value: Value
    bits: int


def combined(code: Code, op: Op, terms: Sequence[Value]) -> Value:
    """Pairwise, which keeps both the chain and a sum's error short."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    halves = combined(code, op, terms[:half]), combined(code, op, terms[half:])
    return code.op(op, terms[0].dtype, *halves)


def in_warp(code: Code, op: Op, value: Value, bits: int) -> Value:
    if not bits % WARP:
        return value
    code.add(Reduce(result := variable(value.dtype, True), op, value, bits % WARP))
    return result


def totals(
    code: Code, shares: Sequence[Share], thread: Value, threads: int, target: ThreadTarget
) -> list[Value]:
    """Shares go through shared memory together, as many as fit, to spare barriers."""
    values = [in_warp(code, x.op, x.value, x.bits) for x in shares]
    wide = [i for i, x in enumerate(shares) if x.bits >= WARP]
    room = threads * max((values[i].dtype.itemsize for i in wide), default=1)
    count = max(target.group_bytes // room, 1)
    for first in range(0, len(wide), count):
        dtypes = {i: values[i].dtype for i in wide[first : first + count]}
        buffers = {i: Buffer(Place.GROUP, x, threads, room=room) for i, x in dtypes.items()}
        for i, buffer in buffers.items():
            code.add(Allocate(buffer))
            code.add(Store((values[i],), buffer, Offset(((thread, 1),))))
        code.add(Barrier())
        for i, buffer in buffers.items():
            values[i] = _across_warps(code, shares[i], buffer, thread)
        # The next shares, which may be those of a loop's next step, go to the same memory.
        code.add(Barrier())
    return values


def _across_warps(code: Code, share: Share, buffer: Buffer, thread: Value) -> Value:
    """The threads of a warp that hold one total each fetch another warp's, and then shuffle."""
    bits = [1 << i for i in range(share.bits.bit_length()) if share.bits >> i & 1]
    lanes, warps = [x for x in bits if x < WARP], [x for x in bits if x >= WARP]
    own = code(Op.AND, thread, (buffer.size or 0) - 1 - sum(warps))
    pairs = list(zip(lanes, warps, strict=False))
    start = Offset(
        ((own, 1), *((code(Op.AND, thread, lane), warp // lane) for lane, warp in pairs))
    )
    others = itertools.product(*((0, warp) for warp in warps[len(pairs) :]))
    fetched = [code.load(buffer, start + sum(x), True) for x in others]
    total = combined(code, share.op, fetched)
    return in_warp(code, share.op, total, sum(lane for lane, _ in pairs))
