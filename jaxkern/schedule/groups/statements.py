"""The statements of a group of lanes that work on one item: the part that every machine shares."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxkern.ir.attributes import Sharing
from jaxkern.ir.code import Code
from jaxkern.ir.graph import Node, dependents, has_tasks
from jaxkern.ir.loops import Allocate, Buffer, Kind, Load, Place, Store, Value
from jaxkern.ir.memory import Storage
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import I64, Form, Op
from jaxkern.schedule.groups.swaps import Swaps
from jaxkern.schedule.statements import Statements, View
from jaxkern.schedule.task import Array, Task

_KINDS = {Sharing.NOBODY: Kind.SERIAL, Sharing.LANES: Kind.SPREAD, Sharing.THREADS: Kind.TASKS}


class GroupStatements(Statements):
    def __init__(
        self, task: Task, buffers: Mapping[Array, Buffer], differs: Callable[[Node], bool]
    ) -> None:
        varying = dependents(
            task.graph.nodes(), lambda x: x.op is Op.LANE or differs(x), in_group=True
        )
        super().__init__(Code(), task, buffers, varying)
        self.swaps = Swaps(self.memory)
        # For each storage that moves: its view less its place, and where that is kept.
        self._moving: dict[Storage, tuple[View, Buffer, Offset]] = {}
        # It counts the points at which storages may have moved.
        self._epoch = 0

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
        _, places, offset = self._moving[storage]
        return self.code.once((storage, self._epoch), lambda: self.code.load(places, offset, False))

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
            self._epoch += 1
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
        self._epoch += bool(node.region)
        first, made = len(code.body), super().statement(node)
        self._epoch += bool(node.region)
        if node.op.spec.form in (Form.READ, Form.WRITE):
            self._name_member(self.memory.home.get(node if node.shape else node.args[0]), first)
        return made

    def _name_member(self, storage: Storage | None, first: int) -> None:
        """Tells the statements of an access which storage of a ring they touch."""
        for x in self.code.body[first:] if storage in self._moving else ():
            if isinstance(x, Load | Store) and x.buffer.place is not Place.LANE:
                x.member = storage
