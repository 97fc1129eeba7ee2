"""Makes one access of several to neighbouring entries.

For a CPU's lanes that each have a place of their own, that is one transposition in registers. For a
GPU's thread it is one wide load or store. A load moves up to the first of its run, and a store down
to the last, but neither past anything else that touches its buffer.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator

from jaxkern.ir import loops
from jaxkern.ir.loops import (
    Buffer,
    Kernel,
    Load,
    Pattern,
    Place,
    Statement,
    Store,
    Use,
    Value,
    is_varying,
)
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import I32
from jaxkern.schedule.target import Target

Access = Load | Store
Member = tuple[Buffer, Hashable]
# Accesses whose offsets differ only in their constants, by those, in the order of the statements.
Alike = dict[int, Access]
# Gives the offset of an access that gains from having neighbours.
Placer = Callable[[Access], Offset | None]


def join_neighbours(kernel: Kernel, target: Target) -> None:
    def place(x: Access) -> Offset | None:
        buffer, offset = x.buffer, x.offset
        if not kernel.vectors:
            return offset if buffer.place is Place.GLOBAL else None
        if buffer.real.itemsize < I32.itemsize or x.pattern is not Pattern.ANY:
            return None
        if kernel.vectors.lanes:
            return _opened(offset) if is_varying(offset) else None
        return offset if (buffer.step or 0) > 1 and not is_varying(offset) else None

    for x in loops.walk(kernel.body):
        if isinstance(x, loops.Compound):
            _join(x.body, place, target.access_bytes, is_aligned=not kernel.vectors)


def _opened(offset: Offset) -> Offset:
    return offset_of([x for x, _ in offset.terms], [n for _, n in offset.terms]) + offset.constant


def _values(x: Access) -> tuple[Value, ...]:
    return x.results if isinstance(x, Load) else x.values


def _is_single(x: Access) -> bool:
    return len(_values(x)) == 1 and (isinstance(x, Load) or not (x.mask or x.adds))


def _sets(body: list[Statement], place: Placer) -> Iterator[Alike]:
    # For each array, its loads by their terms, and its last stores with theirs.
    loads: dict[Member, dict[Hashable, Alike]] = {}
    stores: dict[Member, tuple[Hashable, Alike]] = {}

    def end(array: Member, ends_loads: bool = True) -> Iterator[Alike]:
        yield from loads.pop(array, {}).values() if ends_loads else ()
        yield from stores.pop(array, ())[1:]

    for x in body:
        if isinstance(x, Access):
            array, is_load = (x.buffer, x.member), isinstance(x, Load)
            offset = place(x) if _is_single(x) else None
            # The results of one load all vary, or none does.
            key = offset and (frozenset(offset.terms), _values(x)[0].varying or not is_load)
            earlier, alike = stores.get(array, (None, {}))
            if is_load or not offset or earlier != key or offset.constant in alike:
                yield from end(array, not is_load)
            if offset and is_load:
                loads.setdefault(array, {}).setdefault(key, {}).setdefault(offset.constant, x)
            elif offset:
                stores.setdefault(array, (key, {}))[1][offset.constant] = x
        elif isinstance(x, loops.Compound | loops.Barrier | loops.Run | loops.Copy):
            for array in [y for y in (*loads, *stores) if y[0].use is not Use.READ]:
                yield from end(array)
    for array in [*loads, *stores]:
        yield from end(array)


def _runs(alike: Alike, access_bytes: int, is_aligned: bool) -> Iterator[list[Access]]:
    """Each in the order of memory, and of two or more."""
    places = collections.deque(sorted(alike))
    while len(places) > 1:
        first = alike[start := places[0]]
        count, most = 1, min(access_bytes // first.buffer.real.itemsize, len(places))
        while count < most and places[count] == start + count:
            count += 1
        while is_aligned and (count.bit_count() > 1 or first.offset.divisor % count):
            count -= 1
        run = [alike[places.popleft()] for _ in range(count)]
        yield from [run] * (count > 1)


def _join(body: list[Statement], place: Placer, access_bytes: int, is_aligned: bool) -> None:
    sets = [x for x in _sets(body, place) if len(x) > 1]
    order = {x: i for i, x in enumerate(body if sets else ())}
    joined: dict[Statement, Access | None] = {}
    for run in (run for x in sets for run in _runs(x, access_bytes, is_aligned)):
        kept = (min if isinstance(run[0], Load) else max)(run, key=order.__getitem__)
        joined.update(dict.fromkeys(run))
        joined[kept] = _together(kept, run)
    body[:] = filter(None, (joined.get(x, x) for x in body))


def _together(kept: Access, run: list[Access]) -> Access:
    """The terms of the first one's offset may not have been computed where it stands."""
    offset = kept.offset + -run.index(kept)
    values = tuple(_values(x)[0] for x in run)
    if isinstance(kept, Load):
        return dataclasses.replace(kept, results=values, offset=offset)
    return dataclasses.replace(kept, values=values, offset=offset)
