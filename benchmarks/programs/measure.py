"""Checks one program and then times it, with the contenders taking turns."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections.abc import Mapping
from unittest import mock

import numpy as np

from benchmarks.measure import OURS, XLA
from benchmarks.programs.cases import Case
from benchmarks.worker import Prepared, Worker

COLD, WARM = f"{OURS}, cold cache", f"{OURS}, warm cache"
OURS_NEWEST, OLDER = f"{OURS}, newest", "JAX 0.4.30"
# Their results are not checked: one has other weights, and the other its own solver.
TORCH, MUJOCO = "PyTorch", "MuJoCo"

_ROUNDS = 7
_TURN_SECONDS = 0.05
# Of the largest value in a result. The contenders round, sum and pivot in different ways.
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Result:
    """`turns` has each contender's time in each round."""

    case: Case
    turns: dict[str, list[float]]
    first_call_seconds: dict[str, float]

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.turns.items()}


@dataclasses.dataclass(frozen=True)
class Growth:
    """How jaxkern does on `case`, and with ten times its items or steps."""

    case: Case
    grown: str
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int]


def measure(case: Case, workers: Mapping[str, Worker], times_first_calls: bool) -> Result:
    answers = {name: worker.ask("prepare", case) for name, worker in workers.items()}
    prepared = {name: answer for name, answer in answers.items() if answer}
    check(case, prepared)
    turns = dict(zip(prepared, _take_turns([workers[name] for name in prepared]), strict=True))
    for worker in workers.values():
        worker.ask("prepare", None)
    first_calls = {XLA: _first_call("xla", case)} if times_first_calls else {}
    if OURS in workers and times_first_calls:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, JAXKERN_CACHE_DIR=cache),
        ):
            first_calls |= {name: _first_call("jaxkern", case) for name in (COLD, WARM)}
    return Result(case, turns, first_calls)


def growth(case: Case, grown: str, larger: Case) -> Growth:
    with _started("jaxkern") as less, _started("jaxkern") as more:
        peaks = less.ask("prepare", case).peak_bytes, more.ask("prepare", larger).peak_bytes
        before, after = map(statistics.median, _take_turns([less, more]))
    return Growth(case, grown, (before, after), peaks)


def _started(factory: str) -> contextlib.closing[Worker]:
    return contextlib.closing(Worker(f"programs.{factory}"))


def _first_call(contender: str, case: Case) -> float:
    """In a new process, which has traced and compiled nothing."""
    with _started(f"{contender}_first_call") as worker:
        return worker.ask("prepare", case).samples[0].item()


def _take_turns(workers: list[Worker]) -> list[list[float]]:
    rounds = [
        [statistics.median(worker.ask("time", _TURN_SECONDS)) for worker in workers]
        for _ in range(_ROUNDS)
    ]
    return [list(turns) for turns in zip(*rounds, strict=True)]


def check(case: Case, prepared: Mapping[str, Prepared]) -> None:
    # An older JAX makes other random numbers of a key.
    for name in prepared.keys() - {XLA, TORCH, MUJOCO, OLDER}:
        pairs = list(zip(prepared[name].samples, prepared[XLA].samples, strict=True))
        for got, want in pairs[: case.compared]:
            errors = abs(got - want if case.signed else abs(got) - abs(want))
            most = _TOLERANCE * np.nanmax(abs(want)) + case.noise
            if (strays := np.mean(~(errors <= most))) > case.strays:
                raise AssertionError(f"{case.name}: {name} and XLA disagree on {strays:.1%}")
