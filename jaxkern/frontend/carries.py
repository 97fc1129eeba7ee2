"""How arrays pass through a loop or a branch, whose own variables are nodes."""

import collections
import math
from collections.abc import Iterator, Sequence

from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.elements import from_parts, part_count, parts
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.steps import Block, Var
from jaxkern.ir.graph import Node
from jaxkern.ir.updates import same_outside

# An array of more entries than this is a buffer if a loop writes to it at some position. Unrolled,
# each write would cost a select for every entry.
_WRITTEN_ENTRIES = 16


def held(scope: Scope, arrays: Sequence[Array], body: Block, carries: Sequence[Var]) -> list[Array]:
    """A loop's first carries, each `Stored` if it is to be a buffer, and otherwise unrolled."""
    written = _written(body) if any(x.size > _WRITTEN_ENTRIES for x in arrays) else set()
    return [
        scope.stored(x)
        if not scope.unrolls(x.shape) or (var in written and x.size > _WRITTEN_ENTRIES)
        else scope.unrolled(x, x.entries())
        for x, var in zip(arrays, carries, strict=True)
    ]


def _written(body: Block) -> set[Var]:
    """The variables whose values go on, as they are, to an update of some of their entries."""
    steps = [(x, x.rule) for x in body.every_step() if x.rule]
    sources = {var: given for step, rule in steps for var, given in rule.sources(step)}
    found, stack = set(), [var for step, rule in steps for var, _ in rule.indexes(step)]
    while stack:
        if (var := stack.pop()) not in found:
            found.add(var)
            stack.extend(x for x in sources.get(var, ()) if x.shape == var.shape)
    return found


def packed(scope: Scope, arrays: Sequence[Array], like: Sequence[Array]) -> list[Node]:
    """The buffers of the arrays whose `like` is stored, and the entries of the others."""
    return [
        node
        for x, model in zip(arrays, like, strict=True)
        for element in (scope.stored(x).buffers if isinstance(model, Stored) else x.entries())
        for node in parts(element)
    ]


def unpacked(scope: Scope, nodes: Sequence[Node], like: Sequence[Array]) -> list[Array]:
    """The inverse of `packed`. It leaves any further nodes."""
    rest = iter(nodes)

    def array(x: Array) -> Array:
        count, size = part_count(x.dtype), math.prod(x.shape)
        if isinstance(x, Stored):
            return Stored(scope.b, x.dtype, [next(rest) for _ in range(count)])
        return scope.unrolled(
            x, [from_parts(next(rest) for _ in range(count)) for _ in range(size)]
        )

    return list(map(array, like))


def updates(new: Sequence[Array], old: Sequence[Array], lanes: Node) -> list[list[int]]:
    """For each of `new`, the positions of those of `old` that it differs from only in `lanes`."""
    places = collections.defaultdict(list)
    for j, x in enumerate(old):
        if isinstance(x, Stored):
            places[x.buffers].append(j)

    def versions(x: Array) -> Iterator[tuple[Node, ...]]:
        buffers = x.buffers if isinstance(x, Stored) else ()
        return zip(*(same_outside(y, lanes) for y in buffers), strict=False)

    return [[j for each in versions(x) for j in places.get(each, ())] for x in new]
