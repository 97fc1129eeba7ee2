"""A CPU's kernel in which a thread takes one item, and each nest has vectors of its own."""

import math
from collections.abc import Iterator, Sequence

from jaxkern.ir.code import variable
from jaxkern.ir.graph import Node, has_tasks, in_tasks
from jaxkern.ir.loops import (
    Allocate,
    Buffer,
    Kernel,
    Kind,
    Load,
    Loop,
    Pattern,
    Place,
    Store,
    Sum,
    Use,
    Value,
    Vectors,
)
from jaxkern.ir.memory import Storage
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import F32, I32, Op, is_half
from jaxkern.schedule import arguments
from jaxkern.schedule.domain import domain_of
from jaxkern.schedule.groups.item import Item
from jaxkern.schedule.groups.statements import GroupStatements
from jaxkern.schedule.stages import Stage
from jaxkern.schedule.statements import View
from jaxkern.schedule.target import VectorTarget
from jaxkern.schedule.task import Task

_LINE_BYTES = 64
# Instructions to copy a vector.
_COPY_COST = 2


def item_on_each_thread(item: Item, vectors: Vectors, target: VectorTarget) -> Stage:
    task = item.task()
    buffers = arguments.of_one_item(task, domain := domain_of(task, 0, target))
    group = _Group(task, buffers, vectors.lanes, target)
    with group.code.block() as body:
        group.values(task.graph.roots)
        group.store(task.outputs)
    kernel = Kernel(arguments.on_cpu(buffers), [Loop(Kind.ITEMS, body)], vectors)
    return Stage(task, kernel, buffers, domain=domain)


class _Group(GroupStatements):
    def __init__(
        self, task: Task, buffers: arguments.Buffers, lanes: int, target: VectorTarget
    ) -> None:
        super().__init__(task, buffers, lambda _: False)
        self._lanes, self._target = lanes, target
        self._is_in_task = False
        touched = (x.args[0] for x in in_tasks(task.graph) if x.writes or x.op is Op.LOAD)
        self._shared = set(map(self.memory.home.get, touched))
        # A lane's own loop might never end on a value from beyond an array's ends.
        self._may_stray = not any(x.op is Op.WHILE and self.diverges(x) for x in task.graph.every)

    def compute_step(self, region: Node, nodes: Sequence[Node]) -> None:
        outer = self._is_in_task
        self._is_in_task |= has_tasks(region)
        self.compute(self._in_order(nodes))
        self._is_in_task = outer

    def source(self, node: Node) -> Value:
        if node.op is Op.LANE:
            return self.code.op(Op.LANE, I32, attr=self._lanes)
        return super().source(node)

    def _in_order(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """Slow operations that do not wait for each other come together, for a core to overlap."""
        stage: dict[Node, int] = {}
        for x in nodes:
            if x.region:
                return nodes
            before = (y for y in (*x.args, *self.memory.after.get(x, ())) if y in stage)
            stage[x] = max(
                (stage[y] + (y.op in self._target.long_maths) for y in before), default=0
            )
        return sorted(nodes, key=stage.__getitem__)

    def pitch(self, storage: Storage) -> int:
        """Whole vectors, and not so round that a column would crowd a few sets of the cache."""
        length, lanes = storage.shape[-1], self._lanes
        if 2 * length <= lanes and len(storage.shape) > 1:
            return length
        pitch = -(-length // lanes) * lanes
        is_round = (
            len(storage.shape) > 1 and not pitch * storage.dtype.itemsize % self._target.round_pitch
        )
        return pitch + max(_LINE_BYTES // storage.dtype.itemsize, lanes) * is_round

    def reserve(self, storage: Storage, entries: int, count: int) -> tuple[Buffer, list[Offset]]:
        """A vector may reach past either end of an array, into a gap."""
        gap = max(_LINE_BYTES // storage.dtype.itemsize, self._lanes)
        step = (-(-entries // gap) + 1) * gap
        size = gap + count * step
        place = Place.TASK if self._is_in_task else Place.GROUP
        buffer = Buffer(place, storage.dtype, size, room=size * storage.dtype.itemsize)
        self.code.add(Allocate(buffer))
        return buffer, [Offset((), gap + i * step) for i in range(count)]

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        """Threads that share an array share this too, or its lines would go back and forth."""
        code, groups, lanes = self.code, self._target.groups, self._lanes
        vectors, pitch = -(-self.entries(storage) // lanes), self.pitch(storage)
        is_shared = storage in self._shared and not self._is_in_task
        is_shared &= _COPY_COST * vectors >= groups.least_shared
        # With few rows, its nests give each thread a part of every one.
        rows = math.prod(storage.shape[:-1])
        rows = rows if is_shared and rows < groups.least_tasks and not pitch % lanes else 1
        kind = Kind.TASKS if is_shared else Kind.SERIAL
        with code.loop(kind, code.const(vectors // rows, I32)) as i:
            for here in (Offset(((i, lanes),), row * pitch) for row in range(rows)):
                zero = code.const(0, storage.dtype)
                x = self._vector(source.buffer, source.start + here) if source else zero
                code.add(Store((x,), to.buffer, to.start + here, pattern=Pattern.NEXT))

    def _vector(self, buffer: Buffer, offset: Offset, guarded: bool = False) -> Value:
        result = variable(F32 if is_half(buffer.real) else buffer.real, True)
        self.code.add(Load((result,), buffer, offset, Pattern.NEXT, guarded=guarded))
        return result

    def _reversed(self, x: Value) -> Value:
        return self.code.op(Op.EXCHANGE, x.dtype, x, attr=self._lanes - 1) if x.varying else x

    def _run(self, view: View, index: Sequence[Node]) -> tuple[Offset, int, int] | None:
        """If lanes touch neighbours: the lowest, their direction, and how far they may stray."""
        form, astray = offset_of(index, view.strides), 0
        while fits := [x for x in form.terms if x[0].op is Op.FIT and x[0] in self.varying]:
            astray += sum(x.attr * abs(n) for x, n in fits)
            opened = offset_of([x.args[0] for x, _ in fits], [n for _, n in fits])
            form = (
                Offset(tuple(x for x in form.terms if x not in fits), form.constant) + opened
            ).collected()
        moving = [(x.op, n) for x, n in form.terms if x in self.varying]
        if moving not in ([(Op.LANE, 1)], [(Op.LANE, -1)]):
            return None
        direction, terms = (
            moving[0][1],
            tuple((self.value(x), n) for x, n in form.terms if x not in self.varying),
        )
        return (
            view.start + Offset(terms, form.constant - (self._lanes - 1) * (direction < 0)),
            direction,
            astray,
        )

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = False) -> Offset:
        """A vector of offsets has 32 bits, so it is made only of positions that are in range."""
        total = view.start
        for position, stride in zip(index, view.strides, strict=True):
            form = offset_of([position], [stride])
            if any(x in self.varying and x.op is not Op.LANE for x, _ in form.terms):
                form = Offset(((position, stride),))
            if position in self.varying:
                view.require_short()
            total += Offset(tuple((self.value(x), n) for x, n in form.terms), form.constant)
        return total

    def load(self, node: Node) -> Value:
        view, index = self.view(node.args[0]), node.args[1:]
        run = self._run(view, index)
        if not run or (run[2] and not self._may_stray):
            return self.code.load(view.buffer, self.offset(view, index), node in self.varying)
        offset, direction, astray = run
        x = self._vector(
            view.buffer, offset, astray > self._lanes * (view.buffer.place is not Place.GLOBAL)
        )
        return x if direction > 0 else self._reversed(x)

    def write(self, node: Node) -> None:
        code, tests = self.code, list(_conjuncts(node.args[1]))
        counts = {x: int(x.args[1].attr) for x in tests if _is_first_lanes(x)}
        with code.only_if(code.all_of(*(self.value(x) for x in tests if x not in self.varying))):
            view, x, index = self.view(node), self.value(node.args[2]), node.args[3:]
            masks, count = (
                [y for y in tests if y in self.varying],
                min(counts.values(), default=self._lanes),
            )
            run = self._run(view, index) if len(masks) == len(counts) else None
            is_plain = run and (
                count == self._lanes or (run[1] > 0 and view.buffer.use is not Use.SUM)
            )
            if run and is_plain:
                count = self._lanes if self._ends_row(node, count) else count
                self._write_run(
                    node, view.buffer, run[0], x if run[1] > 0 else self._reversed(x), count
                )
            elif count == len(masks) == 1 and not any(i in self.varying for i in index):
                first = code.op(Op.UNIFORM, x.dtype, x) if x.varying else x
                self.put(node, view.buffer, self.offset(view, index), first, None)
            else:
                mask = code.all_of(*map(self.value, masks))
                self.put(node, view.buffer, self.offset(view, index), x, mask)

    def _ends_row(self, node: Node, count: int) -> bool:
        """Whether the lanes from `count` on would write to nothing but the padding of a row."""
        storage, last = self.memory.home[node], node.args[-1]
        if last.op is not Op.FIT or self.result(storage) or self.pitch(storage) % self._lanes:
            return False
        form = offset_of(last.args[:1], [1])
        is_known = [(x.op, n) for x, n in form.terms] == [(Op.LANE, 1)]
        return (
            is_known
            and not form.constant % self._lanes
            and form.constant + count == storage.shape[-1]
        )

    def _write_run(self, node: Node, buffer: Buffer, offset: Offset, x: Value, count: int) -> None:
        if buffer.use is Use.SUM:
            return self.code.add(Sum(x, buffer, offset, pattern=Pattern.NEXT))
        if node.op is Op.ACCUMULATE:
            x = self.code.op(Op.ADD, x.dtype, self._vector(buffer, offset), x)
        return self.code.add(
            Store((x,), buffer, offset, pattern=Pattern.NEXT, first=count % self._lanes)
        )


def _conjuncts(mask: Node) -> Iterator[Node]:
    if mask.op is Op.AND:
        yield from (x for arg in mask.args for x in _conjuncts(arg))
    elif mask.op is not Op.CONST:
        yield mask


def _is_first_lanes(mask: Node) -> bool:
    return mask.op is Op.LT and (mask.args[0].op, mask.args[1].op) == (Op.LANE, Op.CONST)
