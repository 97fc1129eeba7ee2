"""Puts a barrier wherever a thread might meet another thread's access to the same memory."""

import dataclasses
from collections.abc import Hashable, Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import Barrier, Kernel, Kind, Place, Statement, Use


@dataclasses.dataclass(frozen=True)
class _Touched:
    """Memory that has been read, written by any thread, or written by the first thread alone."""

    read: frozenset[Hashable] = frozenset()
    written: frozenset[Hashable] = frozenset()
    led: frozenset[Hashable] = frozenset()

    def __or__(self, other: "_Touched") -> "_Touched":
        return _Touched(self.read | other.read, self.written | other.written, self.led | other.led)

    def meets(self, later: "_Touched") -> bool:
        pairs = (self.read, later.written | later.led), (self.led, later.read | later.written)
        return any(
            a & b for a, b in (*pairs, (self.written, later.read | later.written | later.led))
        )


def add_barriers(kernel: Kernel) -> None:
    """After scratch has been given its places, which buffers may share."""
    threads = next(
        x for x in loops.walk(kernel.body) if isinstance(x, loops.Loop) and x.kind is Kind.THREADS
    )
    _separate(threads.body, _Touched())


def _touched(body: Sequence[Statement], is_spread: bool = False) -> _Touched:
    found = _Touched()
    for x in body:
        if isinstance(x, loops.Compound):
            found |= _touched(x.body, is_spread or _is_spread(x))
        elif isinstance(x, loops.Load | loops.Store) and x.buffer.place is not Place.LANE:
            key = frozenset([x.buffer.start if x.buffer.place is Place.GROUP else x.buffer])
            field = "read" if isinstance(x, loops.Load) else "written" if is_spread else "led"
            found |= _Touched(**{field: key} if x.buffer.use is not Use.READ else {})
    return found


def _is_spread(x: Statement) -> bool:
    return isinstance(x, loops.Loop) and x.kind is Kind.SPREAD


def _separate(body: list[Statement], pending: _Touched) -> _Touched:
    """Returns what has been touched since the last barrier."""
    statements, body[:] = list(body), []
    for x in statements:
        if pending.meets(own := _touched([x])):
            body.append(Barrier())
            pending = _Touched()
        if isinstance(x, loops.Compound) and not _is_spread(x) and own.meets(own):
            last = _separate(x.body, _Touched())
            x.body.extend([Barrier()] * last.meets(own))
            own = _Touched() if last.meets(own) else last
        body.append(x)
        pending |= own
    return pending
