"""The statements of a group of lanes that work on one item: the part that every machine shares."""

import abc
import math
from collections.abc import Callable
from typing import Any

from jaxkern.ir.attributes import Sharing
from jaxkern.ir.code import Code
from jaxkern.ir.graph import Graph, Node, dependents, has_tasks
from jaxkern.ir.loops import Allocate, Buffer, Kind, Place, Store, Value
from jaxkern.ir.memory import Storage, memory_of
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import I64, Op
from jaxkern.schedule.groups.swaps import Swaps
from jaxkern.schedule.statements import Statements, View

_KINDS = {Sharing.NOBODY: Kind.SERIAL, Sharing.LANES: Kind.SPREAD, Sharing.THREADS: Kind.TASKS}


class GroupStatements(Statements):
    def __init__(self, graph: Graph, differs: Callable[[Node], bool]) -> None:
        varying = dependents(graph.nodes(), lambda x: x.op is Op.LANE or differs(x), in_group=True)
        super().__init__(Code(), memory_of(graph), varying)
        self.swaps = Swaps(self.memory)
        # For each storage that moves: its view less its place, and where that is kept.
        self._moving: dict[Storage, tuple[View, Buffer, Offset]] = {}

    @abc.abstractmethod
    def pitch(self, storage: Storage) -> int:
        """From one row of a storage to the next."""

    @abc.abstractmethod
    def reserve(self, storage: Storage, entries: int, count: int) -> tuple[Buffer, list[Offset]]:
        """Room for some arrays of so many entries, and where each starts."""

    def entries(self, storage: Storage) -> int:
        return math.prod(storage.shape[:-1]) * self.pitch(storage)

    def allocate(self, storage: Storage) -> View:
        """The first of a ring is a carry of the outermost loop that moves any of them."""
        if storage in self._moving:
            return self._moving[storage][0]
        ring = self.swaps.rings.get(storage, [storage])
        buffer, starts = self.reserve(storage, self.entries(storage), len(ring))
        view = View(buffer, row_major((*storage.shape[:-1], self.pitch(storage))), starts[0])
        if len(ring) > 1:
            self.code.add(Allocate(places := Buffer(Place.LANE, I64, len(ring))))
            for i, (x, start) in enumerate(zip(ring, starts, strict=True)):
                self._moving[x] = view, places, Offset((), i)
                distance = self.code.const(start.constant - starts[0].constant, I64)
                self.code.add(Store((distance,), places, Offset((), i)))
        return view

    def _place(self, storage: Storage) -> Value:
        return self.code.load(*self._moving[storage][1:], False)[0]

    def stored(self, storage: Storage) -> View:
        view = self.known[storage]
        if storage not in self._moving:
            return view
        return View(view.buffer, view.strides, view.start + Offset.of(self._place(storage)))

    def close(self, loop: Node) -> None:
        is_copied = bool(self.memory.closing.get(loop))
        assert not (is_copied and has_tasks(loop)), "its tasks would race"
        if closing := self.swaps.closings.get(loop):
            places = {x: self._place(source) for x, source in closing.moves.items()}
            for x, place in places.items():
                self.code.add(Store((place,), *self._moving[x][1:]))
            for copy in closing.copies:
                self.copy(copy)

    def kind(self, loop: Node) -> Kind:
        return _KINDS[loop.attr.sharing]

    def diverges(self, region: Node) -> bool:
        return region.args[0] in self.varying or region.attr.head in self.varying

    def statement(self, node: Node) -> Any:
        code = self.code
        if node.op is Op.FIT:
            x, last = map(self.value, node.args)
            return code.op(
                Op.MIN, x.dtype, code.op(Op.MAX, x.dtype, x, code.const(0, x.dtype)), last
            )
        if node.op in (Op.EXCHANGE, Op.UNIFORM) and not self.value(node.args[0]).varying:
            return self.value(node.args[0])
        return super().statement(node)
