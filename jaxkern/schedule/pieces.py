"""Cuts a long kernel into functions, so that the compiler's time is in step with its size.

A value that another piece reads goes through a slot in the scratch of the lane, or of the group.
"""

import collections
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.ir import loops
from jaxkern.ir.code import variable
from jaxkern.ir.loops import Allocate, Buffer, Kernel, Kind, Pattern, Piece, Place, Statement, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op
from jaxkern.schedule.pruning import results_of
from jaxkern.schedule.reuse import lifetimes, predecessors
from jaxkern.schedule.target import Target

Read = Callable[[Value], Value]

_WIDEST_BYTES = 8
# The loops that are around the whole of a kernel's work.
_WHOLE = (Kind.LANES, Kind.ITEMS, Kind.BLOCKS, Kind.THREADS)


def cut_into_pieces(kernel: Kernel, target: Target) -> None:
    shared = kernel.shared_pieces()
    every = list(loops.walk([*shared, *kernel.body]))
    is_long = len(every) > target.whole_statements and kernel.holds_shapes
    if not (is_long or shared):
        return
    # A CPU's group has vectors of so many lanes, and scalars.
    lanes = kernel.vectors.lanes if kernel.vectors else 0
    place, slots = (Place.GROUP, lanes) if lanes else (Place.LANE, 1)
    parallel = [x for x in every if isinstance(x, loops.Loop) and x.kind in _WHOLE]
    lane = parallel[-1]
    lane.interleave, lane.peeled, end = 1, False, kernel.bytes_in(place)
    for piece in shared:
        if is_long:
            _split(piece.body, [], _Slots(place, slots), target)
        piece.buffers = tuple(_find_buffers(piece.body))
    # Threads that work together hold a few operations for each of many elements.
    if is_long and not any(isinstance(x, loops.Reduce | loops.Barrier) for x in every):
        _split(lane.body, [x.index for x in parallel if x.index], _Slots(place, slots), target)
    outside = {x.buffer for x in kernel.body if isinstance(x, Allocate)}
    for buffer in _find_buffers(lane.body):
        if buffer.place is place and buffer not in outside:
            buffer.start, buffer.room = end, (buffer.size or 0) * _WIDEST_BYTES
            end += buffer.room
            lane.body.insert(0, Allocate(buffer))


def _split(body: list[Statement], given: Sequence[Value], slots: "_Slots", target: Target) -> None:
    _cut(body, target.piece_statements)
    slots.load(body, collections.ChainMap({x: x for x in given}))
    slots.store(body, given)
    slots.pack(body)


def _cut(body: list[Statement], most: int) -> int:
    """Returns how many statements are left in the function that holds the body."""
    sizes = [1 + _inside(x, most) for x in body]
    # A loop that is cut passes values through memory in each step.
    if sum(sizes) <= 2 * most:
        return sum(sizes)
    pieces, room = list[Piece](), 0
    for x, size in zip(body, sizes, strict=True):
        if not isinstance(x, Allocate):
            if room <= 0:
                pieces.append(Piece([]))
                room = most
            pieces[-1].body.append(x)
            room -= size
    body[:] = [*(x for x in body if isinstance(x, Allocate)), *pieces]
    return len(pieces)


def _inside(x: Statement, most: int) -> int:
    if isinstance(x, loops.Loop) and x.kind is Kind.TASKS:
        # Its threads would share the slots.
        return sum(1 for _ in loops.walk(x.body))
    return _cut(x.body, most) if isinstance(x, loops.Compound) else 0


class _Slots:
    """Each value that crosses has a place of its own, until they are packed.

    One that varies takes `lanes` entries.
    """

    def __init__(self, place: Place, lanes: int) -> None:
        self._place, self._lanes = place, lanes
        self._buffers: dict[np.dtype, Buffer] = {}
        self._offsets: dict[Value, Offset] = {}
        self._accesses: dict[Statement, Value] = {}

    def load(
        self,
        body: list[Statement],
        visible: collections.ChainMap[Value, Value],
        owner: Statement | None = None,
    ) -> None:
        """Makes the statements read what is not visible from its slot."""
        statements, body[:] = list(body), []

        def read(x: Value) -> Value:
            if x.op is Op.CONST:
                return x
            if (found := visible.get(x)) is None:
                buffer = self._buffers.setdefault(x.dtype, Buffer(self._place, x.dtype, 0))
                found = visible[x] = variable(x.dtype, x.varying)
                body.append(loops.Load((found,), buffer, self._offsets.setdefault(x, Offset())))
                self._accesses[body[-1]] = x
            return found

        for x in statements:
            _replace_reads(x, read)
            if isinstance(x, Piece):
                self.load(x.body, collections.ChainMap())
            elif isinstance(x, loops.Compound):
                self.load(x.body, visible.new_child({y: y for y in _variables(x)}), x)
            body.append(x)
            visible.maps[0].update((y, y) for y in results_of(x))
        if isinstance(owner, loops.If):
            owner.results = tuple((result, read(inner)) for result, inner in owner.results)
        elif isinstance(owner, loops.Loop | loops.While):
            for carry in owner.carries:
                carry.following = read(carry.following)

    def store(self, body: list[Statement], given: Sequence[Value]) -> None:
        """Fills each slot as soon as its value is made."""

        def stores(values: Sequence[Value]) -> Iterator[Statement]:
            for x in filter(self._offsets.__contains__, values):
                store = loops.Store((x,), self._buffers[x.dtype], self._offsets[x])
                self._accesses[store] = x
                yield store

        statements, body[:] = list(body), stores(given)
        for x in statements:
            if isinstance(x, loops.Compound):
                self.store(x.body, _variables(x))
            body += (x, *stores(results_of(x)))

    def pack(self, body: Sequence[Statement]) -> None:
        spans = lifetimes(body, lambda x: [self._accesses[x]] if x in self._accesses else ())
        for x, owner in predecessors(spans, lambda x: (x.dtype, self._entries(x))).items():
            buffer = self._buffers[x.dtype]
            assert buffer.size is not None
            self._offsets[x] = Offset((), buffer.size) if owner is x else self._offsets[owner]
            buffer.size += self._entries(x) * (owner is x)
        for access, x in self._accesses.items():
            assert isinstance(access, loops.Load | loops.Store)
            access.offset = self._offsets[x]
            access.pattern = Pattern.NEXT if self._entries(x) > 1 else Pattern.ANY

    def _entries(self, x: Value) -> int:
        return self._lanes if x.varying else 1


def _replace_reads(x: Statement, read: Read) -> None:
    """Of those that a statement makes before any body of its own."""
    if isinstance(x, Value | loops.Call):
        x.args = tuple(map(read, x.args))
    elif isinstance(x, loops.Load | loops.Store | loops.Sum):
        x.offset = Offset(tuple((read(y), n) for y, n in x.offset.terms), x.offset.constant)
        if isinstance(x, loops.Store):
            x.values, x.mask = tuple(map(read, x.values)), x.mask and read(x.mask)
        elif isinstance(x, loops.Sum):
            x.value, x.mask = read(x.value), x.mask and read(x.mask)
    elif isinstance(x, loops.If):
        x.condition = read(x.condition)
    elif isinstance(x, loops.Loop | loops.While):
        for carry in x.carries:
            carry.start = read(carry.start)
        if isinstance(x, loops.Loop) and x.count:
            x.count = read(x.count)


def _variables(x: loops.Compound) -> list[Value]:
    """What a statement defines for its body."""
    if isinstance(x, loops.If | Piece):
        return []
    index = [x.index] if isinstance(x, loops.Loop) and x.index else []
    return index + [carry.variable for carry in x.carries]


def _find_buffers(body: Sequence[Statement]) -> dict[Buffer, None]:
    """Tells each piece those that it uses from outside, and returns the body's own."""
    used: dict[Buffer, None] = {}
    for x in body:
        if isinstance(x, loops.Compound):
            used |= (inner := _find_buffers(x.body))
            if isinstance(x, Piece):
                x.buffers = tuple(inner)
        used |= {y: None for y in loops.buffers_of(x) if y.place is not Place.CONSTANT}
    made = {x.buffer for x in body if isinstance(x, Allocate)}
    return {x: None for x in used if x not in made}
