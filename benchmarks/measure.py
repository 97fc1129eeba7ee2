"""Checks one case and then times it, with the contenders taking turns."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

import numpy as np

from benchmarks.cases import COMPUTE_BOUND, MEMORY_BOUND, Case
from benchmarks.worker import Prepared, Worker

OURS, XLA, ONE_THREAD, COPY = "jaxkern", "XLA", "one thread", "copy"

_ROUNDS, _TURN_SECONDS = 3, 0.025
# Of the largest value in a result. Peers round after each step, and sum in other orders.
_TOLERANCES = {"bfloat16": 0.1, "float32": 1e-3, "float64": 1e-9, "int32": 0}


@dataclasses.dataclass
class Result:
    """`runs` has each contender's time in each run. Every run has new processes."""

    case: Case
    runs: list[dict[str, float]]
    peak_bytes: dict[str, int]

    @classmethod
    def joined(cls, results: Sequence["Result"]) -> "Result":
        return dataclasses.replace(results[0], runs=[run for x in results for run in x.runs])

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(run[name] for run in self.runs) for name in self.runs[0]}

    def peers(self) -> list[str]:
        return [name for name in self.runs[0] if name not in (OURS, ONE_THREAD, COPY)]

    def xlas(self) -> list[str]:
        return [name for name in self.runs[0] if name.startswith(XLA)]

    def speed_ups(self, *over: str) -> list[float]:
        """In each run, against the fastest of some contenders."""
        return [min(run[name] for name in over) / run[OURS] for run in self.runs]

    def speed_up(self, *over: str) -> float:
        return statistics.median(self.speed_ups(*over))

    def over_xla(self) -> float:
        return self.speed_up(*self.xlas())

    def over_fastest(self) -> float:
        return self.speed_up(*self.peers())


def measure(case: Case, workers: dict[str, Worker]) -> Result:
    prepared: dict[str, Prepared] = {}
    for name, worker in workers.items():
        wanted = {
            ONE_THREAD: case.op in COMPUTE_BOUND,
            COPY: case.op in MEMORY_BOUND and not case.backward,
        }
        job: Case | int | None = case if wanted.get(name, True) else None
        if job and name == COPY:
            job = (operand_bytes(case) + prepared[OURS].result_bytes) // 8
        if answer := worker.ask("prepare", job):
            prepared[name] = answer
    check(case, prepared)
    times: dict[str, list[float]] = {name: [] for name in prepared}
    for _ in range(_ROUNDS):
        for name in prepared:
            times[name].append(statistics.median(workers[name].ask("time", _TURN_SECONDS)))
    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    return Result(case, [seconds], {name: answer.peak_bytes for name, answer in prepared.items()})


def operand_bytes(case: Case) -> int:
    return case.itemsize * sum(map(math.prod, case.shapes))


def check(case: Case, prepared: dict[str, Prepared]) -> None:
    for name in prepared.keys() - {OURS, COPY}:
        for ours, theirs in zip(prepared[OURS].samples, prepared[name].samples, strict=True):
            tolerance = _TOLERANCES[case.dtype] * np.abs(theirs).max()
            message = f"{case.name}: jaxkern and {name} disagree"
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=message)
