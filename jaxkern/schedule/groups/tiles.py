"""Chooses the tile of a product: the steps of a nest whose totals stay in registers together."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxkern.ir import loops
from jaxkern.ir.attributes import Nest
from jaxkern.ir.loops import Kernel, Loop
from jaxkern.ir.ops import Op
from jaxkern.schedule.groups.dependence import moving_with
from jaxkern.schedule.groups.item import instructions
from jaxkern.schedule.target import GroupTarget

# A vector comes from further away than a number that all lanes share, and takes this much longer.
_VECTOR_LOAD = 1 / 8


@dataclasses.dataclass(frozen=True)
class Tile:
    """`width` vectors along the lanes' axis, for each of `height` steps along another."""

    axis: int
    height: int
    width: int


def is_product(nest: Nest, target: GroupTarget) -> bool:
    """Whether it is one of matrices, with nothing but loads and multiply-adds in its sums."""
    folds = [x.attr for x in nest.nodes if x.op is Op.NEST]
    maths = {x.op for fold in folds for x in fold.nodes if x.dtype.kind == "f"} - {Op.LOAD, Op.NEG}
    return maths == {Op.FMA} and sum(n >= target.busy_totals for n in nest.shape) > 1


def best_tile(nest: Nest, units: Sequence[int], room: int, target: GroupTarget) -> Tile:
    """The one of up to `room` steps that takes the least time, with what is left at the edges.

    `units` has the number of vectors along the lanes' axis, and of steps along each other.
    """
    along, folds = nest.traits.along, [x.attr for x in nest.nodes if x.op is Op.NEST]
    assert along is not None
    nodes, totals = [x for fold in folds for x in fold.nodes], sum(len(x.carries) for x in folds)
    loads = {x for x in nodes if x.op is Op.LOAD}
    work = sum(instructions(x) for x in nodes if x not in loads and x.op is not Op.NEG)
    vectors = loads & moving_with(nest, along)

    def priced(axis: int) -> Iterator[tuple[float, Tile]]:
        moving = loads & moving_with(nest, axis)
        own, shared, scalars = len(vectors & moving), len(vectors - moving), len(moving - vectors)

        def time(m: int, n: int) -> float:
            read = (own * m + shared) * n
            return max(work * m * n, target.busy_totals, read + scalars * m) + read * _VECTOR_LOAD

        for n in range(1, min(room, units[along]) + 1):
            for m in range(1, min(room // n, units[axis]) + 1):
                held = totals * m * n + shared * n * (m > 1) + scalars
                if held <= target.registers or m * n == 1:
                    pieces = itertools.product(_pieces(units[axis], m), _pieces(units[along], n))
                    total = sum(time(rows, columns) * i * j for (rows, i), (columns, j) in pieces)
                    yield total / units[axis], Tile(axis, m, n)

    axes = [k for k in reversed(range(len(units))) if k != along]
    return min((x for k in axes for x in priced(k)), key=lambda pair: pair[0])[1]


def _pieces(units: int, size: int) -> list[tuple[int, int]]:
    """Each size of piece, and how many there are."""
    return [(size, units // size), *[(units % size, 1)] * bool(units % size)]


def park_totals(kernel: Kernel, target: GroupTarget) -> None:
    """A long sum has a total of its blocks too. Left to choose, compilers spill the tile's own."""
    body = kernel.body if kernel.vectors and kernel.vectors.lanes else []
    for loop in (x for x in loops.walk(body) if isinstance(x, Loop)):
        inner = (x.carries for x in loops.walk(loop.body) if isinstance(x, Loop))
        sums = [x for x in loop.carries if x.variable.varying and x.following.op is Op.ADD]
        if (most := max(map(len, inner), default=0)) and most + len(sums) >= target.registers:
            for carry in sums:
                carry.is_parked = True
