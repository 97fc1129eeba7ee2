"""How many of a CPU's vectors one turn of a sweep takes, and how wide they may be."""

import math
from typing import NamedTuple

from jaxkern.ir.graph import cost, flattened, has_loops
from jaxkern.ir.passes import Pass
from jaxkern.schedule.domain import Domain
from jaxkern.schedule.target import VectorTarget, climb
from jaxkern.schedule.task import Task


class Turn(NamedTuple):
    """As in `Loop`."""

    unroll: int = 1
    interleave: int = 1
    peeled: bool = False


def _together(each: Pass, target: VectorTarget) -> int:
    """How many vectors go through a body with loops side by side."""
    size = len(list(flattened(each.body)))
    return climb(target.together, size, 1) if has_loops(each.body) else 1


def of_elements(each: Pass, task: Task, target: VectorTarget) -> Turn:
    """Without loops, vectors interleave only in a long chain."""
    if not task.axes and (copies := _together(each, target)) > 1:
        return Turn(interleave=copies)
    if len(task.passes) > target.unrolled_passes:
        return Turn()
    has_arrays = any(x.shape for x in flattened(each.body))
    if not (each.reductions or has_arrays) and cost(each.body) in target.long_chain:
        return Turn(1, target.abreast, True)
    return _unrolled(each, target)


def _unrolled(each: Pass, target: VectorTarget) -> Turn:
    """Unless it is peeled, the tail's masked body serves every vector."""
    is_plain = not any(x.region or x.shape for x in each.body)
    ways = climb(target.unrolling, cost(each.body) + 2 * len(each.reductions), 0) * is_plain
    ways = ways if each.reductions else min(ways, target.unrolled_stores)
    return Turn(ways or 1, peeled=bool(ways))


def of_items(each: Pass, group_bytes: int, target: VectorTarget) -> Turn:
    copies = min(_together(each, target), max(group_bytes // target.widest_vector, 1))
    size = copies * len(list(flattened(each.body)))
    return Turn(1, copies, size <= target.peeled_operations)


def group_bytes(domain: Domain, work: int, lane_bytes: int, target: VectorTarget) -> int:
    """The most bytes that the lanes of a turn should have, so that few items waste few lanes.

    It stops growing where it no longer limits anything, so large batches share their code.
    """
    lanes = min(domain.shape[-1], -(-math.prod(domain.shape) // target.least_groups))
    apart = {x: strides[-1] for x, strides in domain.strides.items() if strides[-1] > 1}
    entries = sum(math.prod(x.layout.before + x.layout.after) for x in apart)
    # Items that lie a large power of two apart share few sets of the cache.
    if work < target.hides_misses * max(entries, 1):
        for x, step in apart.items():
            way = target.cache_way_bytes
            sets = way // math.gcd(step * x.dtype.itemsize, way)
            lanes = min(lanes, max(target.cache_ways, sets * target.cache_ways // 2))
    wanted = 1 << (lanes * lane_bytes - 1).bit_length()
    return min(max(wanted, target.narrowest_vector), target.widest_vector * target.together[0][1])
