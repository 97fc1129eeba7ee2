"""The choices that change how fast a kernel runs or compiles, and never what it computes."""

import itertools
import math
from collections.abc import Callable, Sequence

from jaxkern.cpu.expressions import LIBRARY
from jaxkern.ir.graph import Graph, Node, cost, flattened, steps_of
from jaxkern.ir.ops import Op
from jaxkern.ir.passes import Pass, varying_nodes

# The most that a pass may cost and still take 4, 2 or 1 vectors in a turn of its loop.
_WAYS = ((10, 4), (32, 2), (200, 1))
# A pass of such a cost interleaves this many vectors. A costlier one has chains of its own.
_LONG_CHAIN, _ABREAST = range(33, 401), 3
# With more passes than this, copies of their bodies cost more in the compiler than they gain.
_UNROLLED_PASSES = 12
# Inlining more maths functions than this costs more in the compiler than it gains.
_INLINED_MATHS = 24
# Each of these takes the compiler about as long as a hundred other operations.
_INLINED_ACCESSES = 16
# A pass this costly leaves the memory system time to prefetch.
_HIDES_PREFETCH = 16
# Each step of a loop waits for the last, so up to this many operations take 4 or 2 vectors at once.
_TOGETHER = ((120, 4), (1000, 2))
# Work on scalar operands alone is done once for a block, if it costs this much. That takes a
# library of its own, so cheaper work is not worth it.
_WORTH_HOISTING = 24
# Up to this many operations, a kernel of items has a second body for its whole groups.
_TWICE = 400
# There should be this many groups of items, for the threads to share.
_LEAST_GROUPS = 4
_NARROWEST_VECTOR, _WIDEST_VECTOR = 16, 64
_CACHE_WAYS, _CACHE_WAY_BYTES, _HIDES_MISSES = 8, 4096, 24
# The sums of a shared array of up to this many entries are kept for each lane, in scratch.
LANE_SUMS = 4096


def outlines_maths(nodes: Sequence[Node]) -> bool:
    return sum(x.op in LIBRARY for x in flattened(nodes)) > _INLINED_MATHS


def inlined_accesses(
    nodes: Sequence[Node], is_long: Callable[[Node], bool], copies: int
) -> set[Node]:
    """Which of the accesses that go lane by lane are inlined: those of the busiest bodies."""
    bodies: list[tuple[int, list[Node]]] = []

    def walk(body: Sequence[Node], runs: int) -> None:
        bodies.append((runs, list(filter(is_long, body))))
        for node in body:
            if node.region:
                walk(node.region.nodes, runs * steps_of(node))

    walk(nodes, 1)
    accesses = (x for _, body in sorted(bodies, key=lambda pair: -pair[0]) for x in body)
    return set(itertools.islice(accesses, _INLINED_ACCESSES // copies))


def ways(each: Pass, passes: int) -> int:
    """How many vectors one turn of a pass takes, one after the other. See `Row` in kernel/row.h."""
    if passes > _UNROLLED_PASSES or any(x.region or x.shape for x in each.body):
        return 0
    work = cost(each.body) + 2 * len(each.reductions)
    return next((count for limit, count in _WAYS if work <= limit), 0)


def abreast(each: Pass, passes: int) -> int:
    """How many vectors a storing pass with no loop interleaves.

    A core looks only about a hundred operations ahead. So one long formula after another leaves it
    waiting for each result in turn.
    """
    if passes > _UNROLLED_PASSES or any(x.shape for x in flattened(each.body)):
        return 1
    return _ABREAST if cost(each.body) in _LONG_CHAIN else 1


def together(nodes: Sequence[Node]) -> int:
    """How many vectors go through the nodes side by side."""
    every = list(flattened(nodes))
    loops = any(x.op in (Op.FOR, Op.WHILE) for x in every)
    return next((count for limit, count in _TOGETHER if loops and len(every) <= limit), 1)


def prefetching(passes: Sequence[Pass]) -> Pass:
    return max(passes[:-1] or passes, key=lambda each: cost(each.body))


def hides_prefetch(each: Pass) -> bool:
    return cost(each.body) >= _HIDES_PREFETCH


def is_worth_hoisting(graph: Graph) -> bool:
    varying = varying_nodes(graph)
    return cost(node for node in graph.nodes() if node not in varying) >= _WORTH_HOISTING


def has_second_body(nodes: Sequence[Node], copies: int) -> bool:
    return copies * sum(1 for _ in flattened(nodes)) <= _TWICE


def group_bytes(run: int, items: int, widest: int) -> int:
    """The most bytes that a group's lanes should have in all, so that few items waste few lanes.

    It stops growing where it no longer limits anything, so large batches share their code.
    """
    wanted = min(run, -(-items // _LEAST_GROUPS)) * widest
    most = _WIDEST_VECTOR * _TOGETHER[0][1]
    return min(max(1 << (wanted - 1).bit_length(), _NARROWEST_VECTOR), most)


def most_lanes(pitch: int, work_for_each_entry: float) -> float:
    """Items that lie a large power of two apart share few sets of the cache.

    That matters only if the maths does not hide it.
    """
    sets = _CACHE_WAY_BYTES // math.gcd(pitch, _CACHE_WAY_BYTES)
    return (
        max(_CACHE_WAYS, sets * _CACHE_WAYS // 2)
        if work_for_each_entry < _HIDES_MISSES
        else math.inf
    )


def vectors_in(group: int) -> int:
    return max(group // _WIDEST_VECTOR, 1)
