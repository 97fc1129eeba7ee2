"""The loop IR: a scheduled kernel, as statements in order. Both back ends print it as it stands.

It describes one lane, which is a position in a SIMD vector on a CPU and a thread on a GPU. The
lanes of a vector run in step: they enter a branch or stay in a loop together, for as long as one
that holds an element needs to. A thread goes its own way.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op

# Threads that can exchange values with no barrier.
WARP = 32
# On a GPU every buffer starts at a multiple of this, which is the size of the widest access.
ALIGNMENT = 16


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A scalar. As a statement, it computes an operation of `ops.py` that touches no memory.

    A `CONST` needs no statement, and a `PARAM` is defined by a statement of another kind.

    Attributes:
      varying: whether it may differ between the lanes of a vector, or the threads of a block.
    """

    op: Op
    dtype: np.dtype
    args: tuple[Value, ...] = ()
    attr: Any = None
    varying: bool = False


class Place(enum.Enum):
    GLOBAL = enum.auto()  # An argument of the kernel.
    CONSTANT = enum.auto()  # A table in the code itself.
    GROUP = enum.auto()  # Shared by the threads of a block, or the lanes that work on one item.
    TASK = enum.auto()  # In a loop of tasks, each thread has its own.
    LANE = enum.auto()  # Each lane has its own.
    ROW = enum.auto()  # One entry for each element of the row, kept from one sweep to the next.


class Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()  # It starts with no value.
    UPDATE = enum.auto()  # An operand that a result is written over.
    SUM = enum.auto()  # It starts as zeros, and is touched only by `Sum`.


@dataclass(eq=False)
class Buffer:
    """A flat array. Sizes and offsets count real numbers, of which a complex entry has two.

    Attributes:
      dtype: as in memory. A load widens a half type to float32, and a store rounds to it.
      size: None if the kernel serves every shape.
      step: from one lane's entries to the next lane's, which is added to each offset in a loop
        over lanes. None if the runtime gives it.
      per_row: whether it has one entry for a whole row.
      start: its first byte in the memory of its place. For `LANE` and `ROW`, in one lane's share.
      room: the bytes that are set aside for it. Interleaved vectors take that much each.
      values: those of a `CONSTANT`.
    """

    place: Place
    dtype: np.dtype
    size: int | None
    use: Use = Use.WRITE
    step: int | None = 0
    per_row: bool = False
    start: int = 0
    room: int = 0
    values: np.ndarray | None = None

    @property
    def parts(self) -> int:
        return 2 if self.dtype.kind == "c" else 1

    @property
    def real(self) -> np.dtype:
        """The type of the numbers that it is made of."""
        return np.finfo(self.dtype).dtype if self.parts == 2 else self.dtype


@dataclass(eq=False)
class Allocate:
    """Brings a buffer of a lane or a group into scope. It starts with no value."""

    buffer: Buffer


class Pattern(enum.Enum):
    """Where the lanes of a vector go."""

    ANY = enum.auto()  # Each to its own offset.
    NEXT = enum.auto()  # To neighbouring entries, from an offset that they share.


@dataclass(eq=False)
class Load:
    """Reads neighbouring numbers. A thread reads them at once, so they are aligned to their size.

    Attributes:
      inlined: for an access that a vector makes lane by lane, whether its code is written out.
      guarded: some lanes may be outside the buffer. Those load nothing.
      member: if the buffer holds several arrays that never overlap, the one that it touches.
    """

    results: tuple[Value, ...]
    buffer: Buffer
    offset: Offset
    pattern: Pattern = Pattern.ANY
    inlined: bool = False
    guarded: bool = False
    member: Hashable = None


@dataclass(eq=False)
class Store:
    """Writes neighbouring numbers, as `Load` reads them, or adds to one that no other thread has.

    Attributes:
      first: unless it is 0, only so many lanes write.
    """

    values: tuple[Value, ...]
    buffer: Buffer
    offset: Offset
    mask: Value | None = None
    adds: bool = False
    inlined: bool = False
    pattern: Pattern = Pattern.ANY
    first: int = 0
    member: Hashable = None


@dataclass(eq=False)
class Sum:
    """Each lane that holds an element adds to an entry, which other lanes may be adding to."""

    value: Value
    buffer: Buffer
    offset: Offset
    mask: Value | None = None
    pattern: Pattern = Pattern.ANY


@dataclass(eq=False)
class Copy:
    """Fills a lane's buffer from another, or with zeros."""

    to: Buffer
    source: Buffer | None


class Fetch(enum.Enum):
    AHEAD = enum.auto()  # Further along the row.
    NEXT_ROW = enum.auto()
    OUTPUT = enum.auto()  # This element, which a later sweep will write.


@dataclass(eq=False)
class Prefetch:
    """Asks the cache for entries: always, or only if the arrays are too large for it."""

    wanted: tuple[tuple[Buffer, Fetch], ...]
    always: bool


class Kind(enum.Enum):
    """Who runs the steps of a loop."""

    SERIAL = enum.auto()
    LANES = enum.auto()  # The lanes of vectors. The runtime gives the elements or the items.
    ITEMS = enum.auto()  # A CPU's thread, which has all its lanes for each. The runtime gives them.
    TASKS = enum.auto()  # Any of a CPU's threads, in any order.
    SPREAD = enum.auto()  # Serial, and no thread touches an entry that another writes in it.
    BLOCKS = enum.auto()  # The blocks of a grid, in any order.
    THREADS = enum.auto()  # The threads of a block.


@dataclass(eq=False)
class Carry:
    """`variable` is `start` in the first step, and then the last step's `following`.

    Attributes:
      is_parked: it stays in memory, and leaves the registers to a loop inside.
    """

    variable: Value
    start: Value
    following: Value
    final: Value
    is_parked: bool = False


@dataclass(eq=False)
class Total:
    """`term` reduced over every element of a loop over lanes, in an order that repeats."""

    result: Value
    op: Op
    term: Value


@dataclass(eq=False)
class Loop:
    """Runs its body `count` times. A loop over lanes or items has no index and no count.

    Attributes:
      unroll: how many vectors one turn takes, one after the other.
      interleave: how many vectors go through each statement side by side.
      peeled: whether whole vectors have a copy of the body that is spared the masks.
      guess: how many steps it is priced as taking, if not `count`.
    """

    kind: Kind
    body: list[Statement]
    index: Value | None = None
    count: Value | None = None
    carries: tuple[Carry, ...] = ()
    totals: tuple[Total, ...] = ()
    unroll: int = 1
    interleave: int = 1
    peeled: bool = False
    guess: float | None = None


@dataclass(eq=False)
class While:
    """Runs its body for as long as the first carry holds. `guess` is as in `Loop`."""

    body: list[Statement]
    carries: tuple[Carry, ...]
    guess: float | None = None


@dataclass(eq=False)
class If:
    """Each result is its value in the body, or zero if the body is skipped.

    Attributes:
      results: pairs of a result and that value.
    """

    condition: Value
    body: list[Statement]
    results: tuple[tuple[Value, Value], ...] = ()


@dataclass(eq=False)
class Reduce:
    """Reduces across the threads of a warp whose numbers differ only in `bits`. All get the result.

    Every thread of the block must reach it.
    """

    result: Value
    op: Op
    value: Value
    bits: int


@dataclass(eq=False)
class Barrier:
    """Waits for every thread of the block, and then sees what they have written."""


@dataclass(eq=False)
class Function:
    """Arithmetic that is compiled once, however often it is called."""

    params: tuple[Value, ...]
    body: list[Statement]
    result: Value


@dataclass(eq=False)
class Call:
    result: Value
    function: Function
    args: tuple[Value, ...]


@dataclass(eq=False)
class Piece:
    """Statements that are compiled as a function. It sees no value from outside, and gives none.

    Attributes:
      buffers: those from outside that it uses, besides tables.
    """

    body: list[Statement]
    buffers: tuple[Buffer, ...] = ()


@dataclass(eq=False)
class Run:
    """Runs a piece that is run from other places too."""

    piece: Piece


Statement = (
    Value
    | Allocate
    | Load
    | Store
    | Sum
    | Copy
    | Prefetch
    | Loop
    | While
    | If
    | Reduce
    | Barrier
    | Call
    | Piece
    | Run
)
Compound = Loop | While | If | Piece


@dataclass(frozen=True)
class Vectors:
    """What a CPU's kernel says of itself, for the runtime to cut the work by.

    Attributes:
      lane_bytes: the size of its widest type, which sets how many lanes a vector has.
      most_bytes: a limit on the size of a vector, below the instruction set's own.
      cost: rough instructions for one vector of elements.
      rowwise: whether it must see whole rows.
      lanes: how many a vector has, if the code depends on that.
      sharers: how many threads one item can keep busy.
    """

    lane_bytes: int
    most_bytes: int | None
    cost: int
    rowwise: bool = False
    lanes: int = 0
    sharers: int = 0


@dataclass(eq=False)
class Kernel:
    """On a CPU the body has loops over lanes. On a GPU it is one over blocks, of one over threads.

    Attributes:
      arguments: on a CPU, those that are only read come first. On a GPU, `Use.WRITE` come last.
    """

    arguments: Sequence[Buffer]
    body: list[Statement]
    vectors: Vectors | None = None
    functions: Sequence[Function] = ()

    def shared_pieces(self) -> list[Piece]:
        """Those that `Run` names, each after the ones that it runs."""
        found: dict[Piece, None] = {}

        def visit(body: Sequence[Statement]) -> None:
            for x in walk(body):
                if isinstance(x, Run) and x.piece not in found:
                    visit(x.piece.body)
                    found[x.piece] = None

        visit(self.body)
        return list(found)

    def count(self, kind: Kind) -> int:
        """How many blocks it has, or how many threads in each."""
        loop = next(x for x in walk(self.body) if isinstance(x, Loop) and x.kind is kind)
        assert loop.count
        return int(loop.count.attr)

    def bytes_in(self, place: Place) -> int:
        """The memory that a block or a lane needs there."""
        kept = ((x.buffer, x.buffer.room) for x in walk(self.body) if isinstance(x, Store))
        every = (*rooms(self.body), *kept)
        return max((x.start + room for x, room in every if x.place is place), default=0)

    @property
    def holds_shapes(self) -> bool:
        return all(x.size is not None for x in self.arguments)


def rooms(body: Sequence[Statement], copies: int = 1) -> Iterator[tuple[Buffer, int]]:
    """Each buffer that is allocated, and its bytes for all the vectors that are interleaved."""
    for x in body:
        if isinstance(x, Allocate):
            yield x.buffer, x.buffer.room * copies
        elif isinstance(x, Compound):
            yield from rooms(x.body, copies * (x.interleave if isinstance(x, Loop) else 1))


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    """The statements, and those in their bodies."""
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from walk(statement.body)


def buffers_of(x: Statement) -> Sequence[Buffer]:
    """Those that a statement itself names."""
    if isinstance(x, Run):
        return x.piece.buffers
    if isinstance(x, Copy):
        return (x.to, x.source or x.to)
    return (x.buffer,) if isinstance(x, Allocate | Load | Store | Sum) else ()


def is_varying(offset: Offset) -> bool:
    return any(x.varying for x, _ in offset.terms)
