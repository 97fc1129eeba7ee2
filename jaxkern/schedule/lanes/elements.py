"""The statements of one element or item in a GPU's thread."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from jaxkern.ir.graph import Node
from jaxkern.ir.loops import WARP, Allocate, Buffer, Kind, Place, Store, Use, Value, is_varying
from jaxkern.ir.memory import Storage
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import BOOL, I32, Op
from jaxkern.schedule.lanes import folds
from jaxkern.schedule.lanes.positions import Positions, Slot
from jaxkern.schedule.lanes.staging import Staged
from jaxkern.schedule.statements import Statements, View
from jaxkern.schedule.task import Array


@dataclasses.dataclass(frozen=True)
class Places:
    """Where a kernel's arrays lie.

    Attributes:
      scratch: that of each spilled storage. Entry `i` of neighbouring threads are neighbours.
    """

    buffers: Mapping[Array, Buffer]
    staged: Staged
    scratch: Mapping[Storage, Buffer]


class Element(Statements):
    """Its scalar operands are loaded for it, with those of the thread's other slots.

    What `outer` knows, which is the same for all of a row, it knows too.
    """

    def __init__(
        self,
        positions: Positions,
        slot: Slot,
        places: Places,
        varying: Collection[Node],
        outer: "Element | None" = None,
    ) -> None:
        super().__init__(positions.code, positions.tiling.task, places.buffers, varying)
        self._positions, self._slot, self._places = positions, slot, places
        if outer:
            self.known = outer.known.new_child()

    def source(self, node: Node) -> Value:
        code, task = self.code, self.task
        if node.op is Op.LENGTH:
            return code.const(math.prod(task.row.values()), node.dtype)
        row = tuple(task.row.get(d, 1) for d in range(len(task.shape)))
        offset = self._positions.offset(row, self._slot)
        index = code.const(offset.constant, node.dtype)
        for x, factor in offset.terms:
            index = code(Op.ADD, index, code(Op.MUL, code.cast(x, node.dtype), factor))
        return index

    def start_of(self, array: Array) -> Offset:
        layout = array.layout
        return self._positions.offset(layout.domain, self._slot) * math.prod(layout.after)

    def item(self, array: Array, part: int) -> View:
        if array not in (staged := self._places.staged).buffers:
            return super().item(array, part)
        own = Offset(((self._positions.thread, staged.pitch(array)),))
        return View(staged.buffers[array], array.layout.item_strides, own)

    def allocate(self, storage: Storage) -> View:
        positions, threads = self._positions, self._positions.tiling.active
        if buffer := self._places.scratch.get(storage):
            start = Offset(((positions.block, storage.size * threads), (positions.thread, 1)))
            return View(buffer, tuple(n * threads for n in row_major(storage.shape)), start)
        self.code.add(Allocate(buffer := Buffer(Place.LANE, storage.dtype, storage.size)))
        return View(buffer, row_major(storage.shape))

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        code = self.code
        with code.loop(Kind.SERIAL, code.const(storage.size, I32)) as i:

            def entry(view: View) -> Offset:
                return view.start + Offset(((i, view.strides[-1]),))

            zero = code.const(0, storage.dtype)
            value = code.load(source.buffer, entry(source), True) if source else zero
            code.add(Store((value,), to.buffer, entry(to)))

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = True) -> Offset:
        """An open sum shows the compiler which accesses are neighbours, and their alignment."""
        return super().offset(view, index, opens_sums)

    def running(self, flag: Value) -> Value:
        """A thread that is in the body is running, so the selects that freeze carries fold away."""
        return self.code.const(True, BOOL)

    def diverges(self, region: Node) -> bool:
        return may_diverge(region)

    def put(self, node: Node, buffer: Buffer, offset: Offset, x: Value, mask: Value | None) -> None:
        code, positions = self.code, self._positions
        if self.task.is_cooperative and self.memory.home[node] in self.task.stored:
            mask = code.all_of(mask, positions.real(range(len(self._slot)), self._slot))
        # A warp whose threads all add to one entry, as in a loop over a cloud, adds to it once.
        if buffer.use is Use.SUM and not (is_varying(offset) or code.diverged):
            x = folds.in_warp(code, Op.ADD, code.where(mask, x, 0), WARP - 1)
            leads = code(Op.EQ, code(Op.AND, positions.thread, WARP - 1), 0)
            mask = code.all_of(leads, code(Op.NE, x, 0))
        super().put(node, buffer, offset, x, mask)


def may_diverge(region: Node) -> bool:
    """Whether threads may go different ways through a loop or a branch."""
    return region.op is not Op.FOR or region.args[0].op is not Op.CONST
