"""Lets scratch that is needed no more serve again, so that the working set stays in the cache."""

import collections
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from jaxkern.ir import loops
from jaxkern.ir.loops import Buffer, Kernel, Place, Statement

T = TypeVar("T")
Span = tuple[int, int]


def lifetimes(
    body: Sequence[Statement], touched: Callable[[Statement], Iterable[T]]
) -> dict[T, Span]:
    """The first and the last moment of each thing, in the order of the first.

    What a loop touches, and did not make, is needed again in its next step.
    """
    clock = itertools.count()
    first: dict[T, int] = {}
    last: dict[T, int] = {}

    def visit(body: Sequence[Statement], start: int) -> set[T]:
        """Returns what it touches that is older than `start`."""
        older: set[T] = set()
        for x in body:
            now = next(clock)
            things = visit(x.body, now) if isinstance(x, loops.Compound) else touched(x)
            end = next(clock) if isinstance(x, loops.Loop | loops.While) else now
            for thing in things:
                last[thing] = max(last.get(thing, end), end)
                if first.setdefault(thing, now) < start:
                    older.add(thing)
        return older

    visit(body, 0)
    return {thing: (moment, last[thing]) for thing, moment in first.items()}


def predecessors(spans: Mapping[T, Span], kind: Callable[[T], Hashable]) -> dict[T, T]:
    """For each thing, the first owner of its place. It takes the last one freed of its kind."""
    owners: dict[T, T] = {}
    free: dict[Hashable, list[T]] = collections.defaultdict(list)
    live: list[tuple[int, int, T]] = []
    for thing, (first, last) in spans.items():
        while live and live[0][0] < first:
            *_, ended = heapq.heappop(live)
            free[kind(ended)].append(owners[ended])
        places = free[kind(thing)]
        owners[thing] = places.pop() if places else thing
        heapq.heappush(live, (last, len(owners), thing))
    return owners


def reuse_scratch(kernel: Kernel) -> None:
    """Only buffers of one type share a place: the compiler takes others not to overlap."""
    sizes = dict(loops.rooms(kernel.body))

    def touched(x: Statement) -> list[Buffer]:
        return [buffer for buffer in loops.buffers_of(x) if buffer in sizes]

    spans = lifetimes(kernel.body, touched) if sizes else {}
    ends = collections.Counter[Place]()
    for x, owner in predecessors(spans, lambda x: (x.place, x.dtype, sizes[x])).items():
        x.start = ends[x.place] if owner is x else owner.start
        ends[x.place] += sizes[x] * (owner is x)
