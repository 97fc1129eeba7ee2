"""What the scheduler hands to a back end."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxkern.ir.loops import Buffer, Kernel
from jaxkern.schedule.domain import Domain
from jaxkern.schedule.task import Array, Output, Task


@dataclasses.dataclass(frozen=True)
class Stage:
    """One launch.

    Attributes:
      buffers: that of each array. The kernel's other arguments are scratch.
      partials: for an output that is left to be folded, how many copies of it the kernel writes.
      domain: for a CPU's kernel that knows its shapes.
    """

    task: Task
    kernel: Kernel
    buffers: Mapping[Array, Buffer]
    partials: Mapping[Output, int] = dataclasses.field(default_factory=dict)
    domain: Domain | None = None


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """The stages of a call, to be launched in turn. A CPU has one.

    Attributes:
      results: for each, its array, or one for its real part and one for its imaginary part.
      words: who runs what, for `explain`.
      work: rough instructions.
    """

    stages: Sequence[Stage]
    operands: Sequence[Array]
    results: Sequence[Sequence[Array]]
    words: str
    work: int

    @classmethod
    def of(cls, stages: Sequence[Stage], words: str, work: int) -> "Scheduled":
        """If the first stage's task has the call's own arrays."""
        task = stages[0].task
        return cls(stages, task.operands, [[x] for x in task.results], words, work)
