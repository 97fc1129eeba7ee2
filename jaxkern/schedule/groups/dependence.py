"""Which steps of a nest may touch the same entry. Every pass that reorders them asks here."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Sequence

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node, Shape, dependents
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import Form, Op


@dataclasses.dataclass(frozen=True)
class Subscript:
    """One position of an index: multiples of the nest's axes, by number, and a fixed part."""

    steps: Offset
    fixed: frozenset[tuple[Node, int]]


@dataclasses.dataclass(frozen=True)
class Access:
    """A load or a write.

    Attributes:
      buffer: a carry of the nest, whatever has been written to it since; or else a buffer outside.
      index: None for a position that is no sum of multiples, such as one that was loaded.
      is_direct: it is in no loop or branch of the body.
    """

    node: Node
    buffer: Node
    index: tuple[Subscript | None, ...]
    is_direct: bool

    @property
    def writes(self) -> bool:
        return self.node.op is not Op.LOAD


def index_of(access: Node) -> Sequence[Node]:
    return access.args[1 if access.op is Op.LOAD else 3 :]


_accesses: weakref.WeakKeyDictionary[Nest, list[Access]] = weakref.WeakKeyDictionary()


def accesses(nest: Nest) -> list[Access]:
    if nest in _accesses:
        return _accesses[nest]
    found = _accesses[nest] = []
    numbers, origin = {x: i for i, x in enumerate(nest.axes)}, dict[Node, Node]()

    def subscript(position: Node) -> Subscript | None:
        form = offset_of([position], [1])
        fixed = frozenset(term for term in form.terms if term[0] not in numbers)
        steps = sorted((numbers[x], n) for x, n in form.terms if x in numbers)
        is_known = all(x.level < nest.axes[0].level for x, _ in fixed)
        return Subscript(Offset(tuple(steps), form.constant), fixed) if is_known else None

    def visit(nodes: Sequence[Node], is_direct: bool) -> None:
        for x in nodes:
            if x.op.spec.form in (Form.READ, Form.WRITE):
                buffer = origin[x] = origin.get(x.args[0], x.args[0])
                found.append(Access(x, buffer, tuple(map(subscript, index_of(x))), is_direct))
            elif region := x.region:
                starts = zip(region.carries, x.args[1:], strict=False)
                origin.update((carry, origin.get(start, start)) for carry, start in starts)
                visit(region.nodes, False)
            elif x.op is Op.GET and x.shape:
                origin[x] = origin[x.args[0].attr.carries[x.attr]]

    visit(nest.nodes, True)
    return found


def meeting(a: Access, b: Access, shape: Shape) -> set[int] | None:
    """The axes along which two steps are level if these touch one entry. None if they never do."""
    level: set[int] = set()
    for p, q in zip(a.index, b.index, strict=True):
        if not (p and q and p.fixed == q.fixed):
            continue
        (low, high), (least, most) = (x.steps.span(lambda k: (0, shape[k] - 1)) for x in (p, q))
        divisor = math.gcd(*(n for x in (p, q) for _, n in x.steps.terms))
        if (
            high < least
            or most < low
            or (divisor and (p.steps.constant - q.steps.constant) % divisor)
        ):
            return None
        if p == q and _is_one_to_one(p.steps, shape):
            level.update(k for k, _ in p.steps.terms)
    return level


def _is_one_to_one(steps: Offset, shape: Shape) -> bool:
    """As the digits of a number are: each factor is more than the smaller ones can add up to."""
    reach = 0
    for k, factor in sorted(steps.terms, key=lambda term: abs(term[1])):
        if abs(factor) <= reach:
            return False
        reach += abs(factor) * (shape[k] - 1)
    return True


def moving_with(nest: Nest, k: int) -> set[Node]:
    """The values that change along an axis."""
    return dependents(nest.nodes, lambda x: nest.axes[k] in x.args) | {nest.axes[k]}


def has_own_scratch(nest: Nest) -> bool:
    """Whether a step makes an array for itself. Lanes and threads would all share that."""
    return any(x.writes and x.buffer not in nest.carries for x in accesses(nest))


def free_axes(nest: Nest) -> list[int]:
    """Those along which steps never meet at an entry that one of them writes."""
    free = set() if has_own_scratch(nest) else set(range(len(nest.shape)))
    for carry in nest.carries:
        own = [x for x in accesses(nest) if x.buffer is carry]
        for a, b in itertools.combinations_with_replacement(own, 2):
            if (a.writes or b.writes) and (level := meeting(a, b, nest.shape)) is not None:
                free &= level
    return sorted(free)


def is_parallel(nest: Nest) -> bool:
    return len(free_axes(nest)) == len(nest.shape) and not nest.traits.is_running


def arrays_of(graph: Graph) -> dict[Node, Node]:
    """For each buffer in scratch, one node that stands for all that must be laid out like it."""
    parents: dict[Node, Node] = {}

    def root(x: Node) -> Node:
        while parents.setdefault(x, x) is not x:
            x = parents[x]
        return x

    def join(*buffers: Node) -> None:
        first, *rest = (root(x) for x in buffers if not x.is_ambient)
        parents.update(dict.fromkeys(rest, first))

    for x in graph.every:
        if x.writes:
            join(x, x.args[0])
        elif x.op is Op.GET and x.shape:
            join(x, x.args[0].attr.carries[x.attr])
        elif x.region:
            for flow in zip(x.attr.carries, x.args[1:], x.attr.results, strict=False):
                if flow[0].shape:
                    join(*flow)
    return {x: root(x) for x in list(parents)}
