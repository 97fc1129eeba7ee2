"""Times on a GPU, in nanoseconds."""

from collections.abc import Iterable, Sequence

from jaxkern.frontend.steps import Step
from jaxkern.gpu import figures
from jaxkern.gpu.target import TARGET
from jaxkern.ir.loops import Kernel
from jaxkern.schedule.price import Work, threads, xla
from jaxkern.schedule.stages import Scheduled

Schedule = xla.OnGpu
LIBRARY = figures.LIBRARY
USUAL = figures.XLA["usual"]


def of_stages(scheduled: Scheduled) -> float:
    return sum(work_of(x.kernel).nanoseconds(figures.KERNEL) for x in scheduled.stages)


def work_of(kernel: Kernel) -> Work:
    """Some warps compute while others wait for memory, so only the slower of the two counts."""
    work = threads.work_of(kernel, TARGET)
    sides = ("cycle",), ("byte", "access")
    hidden = min(sides, key=lambda side: sum(work[x] * figures.KERNEL[x] for x in side))
    return Work({kind: units for kind, units in work.items() if kind not in hidden})


def least(work: Work, arguments: Sequence[int]) -> float:
    return Work({"launch": 1, "byte": sum(arguments)}).nanoseconds(figures.KERNEL)


def handover(every: Iterable[Step], items: int = 1) -> float:
    return 0


def of_xla(work: Work) -> float:
    return xla.on_gpu(work).nanoseconds(figures.XLA)
