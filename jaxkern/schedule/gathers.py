"""Chooses which of a vector's accesses that go lane by lane have their code written out."""

from collections.abc import Iterator, Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import Kernel, Kind, Load, Loop, Statement, Store, is_varying
from jaxkern.schedule.target import Target


def write_out_gathers(kernel: Kernel, target: Target) -> None:
    """Those of the bodies that run most often, as each takes long to compile."""
    for sweep in (x for x in kernel.body if isinstance(x, Loop) and x.kind is Kind.LANES):
        accesses = sorted(_by_lanes(sweep.body, 1), key=lambda pair: -pair[0])
        for _, x in accesses[: target.inlined_accesses // sweep.interleave]:
            x.inlined = True


def _by_lanes(body: Sequence[Statement], runs: float) -> Iterator[tuple[float, Load | Store]]:
    for x in body:
        if isinstance(x, Load | Store) and ((x.buffer.step or 0) > 1 or is_varying(x.offset)):
            yield runs, x
        elif isinstance(x, loops.Compound):
            steps = x.guess if isinstance(x, Loop | loops.While) else None
            yield from _by_lanes(x.body, runs * (steps or 1))
