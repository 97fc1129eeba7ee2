"""The work of a GPU's kernel, counted from its loop IR."""

from collections.abc import Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import WARP, Kernel, Kind, Place, Statement, Value, is_varying
from jaxkern.ir.ops import Op
from jaxkern.schedule.price.work import Work
from jaxkern.schedule.target import ThreadTarget


def cycles(warps: float, instructions: float, target: ThreadTarget, block: int = 0) -> float:
    """A warp waits for its last instruction, for its core's other warps, or for the machine's."""
    return instructions * max(
        target.latency, block / target.core_lanes, warps * WARP / target.lanes
    )


def work_of(kernel: Kernel, target: ThreadTarget) -> Work:
    block = kernel.count(Kind.THREADS)
    threads, own = kernel.count(Kind.BLOCKS) * block, _of_thread(kernel.body, target)
    return Work(
        {
            "launch": 1,
            "cycle": cycles(threads / WARP, own["instruction"], target, block),
            "byte": sum((x.size or 0) * x.real.itemsize for x in kernel.arguments),
            "access": own["access"] * threads,
            "atomic": own["atomic"] * threads,
        }
    )


def _of_thread(body: Sequence[Statement], target: ThreadTarget) -> Work:
    work = Work()
    for x in body:
        if isinstance(x, Value):
            work["instruction"] += _instructions(x)
        elif isinstance(x, loops.Load | loops.Store | loops.Sum):
            work["instruction"] += 1
            work["access"] += x.buffer.place is Place.GLOBAL and is_varying(x.offset)
            work["atomic"] += isinstance(x, loops.Sum) / (1 if is_varying(x.offset) else WARP)
        elif isinstance(x, loops.Reduce):
            work["instruction"] += 2 * x.bits.bit_count()
        elif isinstance(x, loops.Barrier):
            work["instruction"] += target.barrier
        elif isinstance(x, loops.Call):
            work.add(_of_thread(x.function.body, target))
        elif isinstance(x, loops.Run):
            work.add(_of_thread(x.piece.body, target))
        elif isinstance(x, loops.Compound):
            work.add(_of_thread(x.body, target), _steps(x))
    return work


def _instructions(x: Value) -> int:
    """A GPU has one for an extreme, and most of its quotients of integers are by constants."""
    if x.op in (Op.MAX, Op.MIN) or x.dtype.kind in "iu":
        return min(x.op.spec.cost, 1)
    return x.op.spec.cost * (2 if x.dtype.itemsize > 4 else 1)


def _steps(x: loops.Compound) -> float:
    if isinstance(x, loops.If | loops.Piece):
        return 1
    if isinstance(x, loops.While) or x.guess is not None:
        return x.guess or 1
    assert x.count
    return 1 if x.kind in (Kind.BLOCKS, Kind.THREADS) else int(x.count.attr)
