"""Times on a CPU, in nanoseconds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxkern import _runtime
from jaxkern.cpu import compiler, figures
from jaxkern.frontend.steps import Step
from jaxkern.ir.graph import Shape
from jaxkern.ir.loops import Kernel
from jaxkern.schedule.price import Work, vectors, xla
from jaxkern.schedule.price.work import THREADS

Schedule = xla.OnCpu
# A version of JAX that has not been measured is taken to be as fast as any that has.
_XLA = [figures.XLA[jax.__version__]] if jax.__version__ in figures.XLA else figures.XLA.values()
LIBRARY = figures.LIBRARY
USUAL = min(x["usual"] for x in _XLA)
# The kinds that XLA's library computes. It takes the widest vectors, whichever ours are held to.
_TILES = ("tile", "tiled convolution")
# The least share of XLA's time that a kernel takes for those, and for moving bytes.
_AT_BEST = 0.8


def of_kernel(kernel: Kernel, domain: Shape, row: int, arguments: Sequence[Any]) -> float:
    """Each of the arguments has a shape."""
    shapes = [x.shape for x in arguments]
    work = vectors.work_of(kernel, domain, row, compiler.vector_bytes(), shapes)
    return work.nanoseconds(figures.KERNEL)


def least(work: Work, arguments: Sequence[int]) -> float:
    own = Work({kind: work[kind] for kind in _TILES})
    for size in arguments:
        own.add(xla.moving(size), 1 / THREADS)
    return figures.KERNEL["call"] + _AT_BEST * of_xla(own)


def handover(every: Iterable[Step], items: int = 1) -> float:
    return of_xla(Work({"handover": 1})) * xla.is_handed_over(every, items)


def of_xla(work: Work) -> float:
    share = compiler.vector_bytes() / compiler.vector_bytes(_runtime.simd_targets()[0])
    scaled = {kind: units * (share if kind in _TILES else 1) for kind, units in work.items()}
    return min(map(Work(scaled).nanoseconds, _XLA))
