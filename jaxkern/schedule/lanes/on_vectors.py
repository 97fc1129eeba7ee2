"""How a CPU's vectors make a sweep: it is a loop over lanes, whose turns the runtime gives."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxkern.errors import NotARow
from jaxkern.ir import loops
from jaxkern.ir.code import Code, variable
from jaxkern.ir.graph import Node, cost, dependents, ordered
from jaxkern.ir.loops import Buffer, Fetch, Kernel, Kind, Place, Store, Use, Value
from jaxkern.ir.memory import Memory, Storage
from jaxkern.ir.offsets import Offset, row_major
from jaxkern.ir.ops import BOOL, I32, Op
from jaxkern.ir.passes import Pass, passes_of, varying_nodes
from jaxkern.schedule import arguments
from jaxkern.schedule.domain import Domain, domain_of
from jaxkern.schedule.lanes import turns
from jaxkern.schedule.lanes.sweeps import sweep
from jaxkern.schedule.stages import Stage
from jaxkern.schedule.statements import Statements, View
from jaxkern.schedule.target import VectorTarget
from jaxkern.schedule.task import Output, Task

# So that every vector in scratch is aligned, whatever its type.
_ALIGNMENT = 8


def assign_vectors(task: Task, target: VectorTarget) -> Stage:
    """The code holds no shape if it can do without, and then one library serves every call."""
    if _needs_shapes(task, target):
        whole = Pass([], ordered(task.graph.roots, after=task.memory.after), [], [], [])
        task, domain = (
            dataclasses.replace(task, passes=[whole]),
            domain_of(task, target.written_table, target),
        )
    else:
        task, domain = _in_passes(task, target), None
    lanes = _Vectors(task, domain, target)
    sweep(lanes, task.passes, task.outputs)
    return Stage(task, lanes.kernel(), lanes.buffers, domain=domain)


def _needs_shapes(task: Task, target: VectorTarget) -> bool:
    # Only such a kernel is cut into pieces.
    every, most = (
        task.graph.every,
        target.longest_row_program if task.axes else target.whole_statements,
    )
    has_pieces = len(every) > most or any(x.op is Op.CALL for x in every)
    has_items = any(x.has_items for x in (*task.operands, *task.results))
    found = bool(has_items or task.tables(target.longest_table) or has_pieces)
    if found and task.axes:
        raise NotARow("it has a long table or a long program as well as a row")
    return found


def _in_passes(task: Task, target: VectorTarget) -> Task:
    """Operands of one element count as one for a row, if much depends on them alone."""
    graph, scalars = task.graph, [x.size == 1 and not task.axes for x in task.operands]
    if any(scalars) and not all(scalars):
        pairs = zip(graph.inputs, scalars, strict=True)
        inputs = tuple(dataclasses.replace(port, per_row=flag) for port, flag in pairs)
        varying = varying_nodes(hoisted := dataclasses.replace(graph, inputs=inputs))
        if cost(x for x in graph.nodes() if x not in varying) >= target.worth_hoisting:
            graph = hoisted
    memory, passes = Memory(graph, varying_nodes(graph)), passes_of(graph, target.worth_keeping)
    return dataclasses.replace(task, graph=graph, memory=memory, passes=passes)


class _Vectors(Statements):
    def __init__(self, task: Task, domain: Domain | None, target: VectorTarget) -> None:
        buffers = arguments.of_one_item(task, domain) if domain else arguments.of_any_shape(task)

        # The runtime may put a row in each lane, and then a row's own values differ too.
        def differs(x: Node) -> bool:
            is_own = x.op is Op.INPUT and buffers[task.operands[x.attr.port]].step != 0
            return is_own or x.op in (Op.INDEX, Op.REDUCE)

        super().__init__(Code(), task, buffers, dependents(task.graph.nodes(), differs))
        self.rows, self._target, self._arguments = [self], target, arguments.on_cpu(buffers)
        sizes = (x.dtype.itemsize for x in task.graph.every)
        # The size of the widest type in the kernel, which is also that of a bool.
        self._widest = max((*sizes, *(x.real.itemsize for x in self._arguments)))
        self._work = sum(cost(x.body) + len(x.reductions) for x in task.passes)
        self._group = domain and turns.group_bytes(domain, self._work, self._widest, target)
        self._kept: dict[Node, Buffer] = {}
        self._lane_sums: dict[Buffer, Buffer] = {}

    def kernel(self) -> Kernel:
        most = self._group if self._group and self._group < self._target.widest_vector else None
        vectors = loops.Vectors(self._widest, most, self._work, bool(self.task.axes))
        return Kernel(self._arguments, self.code.body, vectors)

    def reduce(self, each: Pass) -> list[list[Value]]:
        with self.scope(), self.code.block() as body:
            self._elements(each)
            terms = [(x, self.value(x.args[0])) for x in each.reductions]
        totals = tuple(loops.Total(variable(x.dtype, True), x.attr, term) for x, term in terms)
        self.code.add(loops.Loop(Kind.LANES, body, totals=totals, **self._turn(each)._asdict()))
        return [[x.result for x in totals]]

    def store_elements(self, outputs: Sequence[Output]) -> None:
        code, each = self.code, self.task.passes[-1]
        self._lane_sums = {
            self.buffers[x.array]: self._zeros(x) for x in outputs if self._sums_in_lanes(x)
        }
        with self.scope(), code.block() as body:
            self._elements(each)
            self.store(outputs)
        code.add(loops.Loop(Kind.LANES, body, **self._turn(each)._asdict()))
        for output, sums in self._lane_sums.items():
            with code.loop(Kind.SERIAL, code.const(sums.size, I32)) as i:
                code.add(loops.Sum(code.load(sums, Offset.of(i), True), output, Offset.of(i)))

    def store_rows(self, outputs: Sequence[Output]) -> None:
        self.store(outputs)

    def store(self, outputs: Sequence[Output]) -> None:
        if self._group:
            return super().store(outputs)
        # The runtime takes a complex element whole.
        for x in outputs:
            self.code.add(Store(tuple(map(self.value, x.nodes)), self.buffers[x.array], Offset()))
        return None

    def _turn(self, each: Pass) -> turns.Turn:
        if self._group:
            return turns.of_items(each, self._group, self._target)
        return turns.of_elements(each, self.task, self._target)

    def _elements(self, each: Pass) -> None:
        passes = self.task.passes
        for node in each.recalls:
            self.known[node] = self.code.load(self._kept[node], Offset(), node in self.varying)
        self.compute(each.body)
        if not self._group and each is max(passes[:-1] or passes, key=lambda x: cost(x.body)):
            self._prefetch(each)
        for node in each.keeps:
            start, room = sum(x.room for x in self._kept.values()), self._bytes_of(node.dtype)
            self._kept[node] = Buffer(Place.ROW, node.dtype, 1, start=start, room=room)
            self.code.add(Store((self.value(node),), self._kept[node], Offset()))

    def _prefetch(self, each: Pass) -> None:
        """Memory is idle in the costliest pass, unless that fetches what later ones will touch."""
        later = {Use.READ: Fetch.NEXT_ROW, Use.WRITE: Fetch.OUTPUT}
        rows = (x for x in self._arguments if not x.per_row)
        wanted = tuple((x, later[x.use] if each.reductions else Fetch.AHEAD) for x in rows)
        is_hidden = cost(each.body) >= self._target.hides_prefetch
        if wanted and (is_hidden or each.reductions):
            self.code.add(loops.Prefetch(wanted, always=is_hidden))

    def _sums_in_lanes(self, output: Output) -> bool:
        """Adding across lanes is slow, so it is left until a call's last group is done."""
        buffer, (result, *_) = self.buffers[output.array], output.nodes
        size = math.prod(result.shape) * buffer.parts
        is_dense = buffer.size == size and 0 < size <= self._target.lane_sums
        if not (buffer.use is Use.SUM and is_dense) or buffer.step:
            return False
        homes, own = self.memory.home, {self.memory.home.get(x) for x in output.nodes}
        writes = (x for x in self.task.graph.every if x.op is Op.ACCUMULATE and homes[x] in own)
        return not any(i in self.varying for x in writes for i in x.args[3:])

    def _zeros(self, output: Output) -> Buffer:
        storage = Storage(output.nodes[0].dtype, (self.buffers[output.array].size or 0,))
        self.fill(sums := self.allocate(storage), None, storage)
        return sums.buffer

    def put(self, node: Node, buffer: Buffer, offset: Offset, x: Value, mask: Value | None) -> None:
        if buffer in self._lane_sums:
            return self.code.add(loops.Sum(x, self._lane_sums[buffer], offset, mask))
        return super().put(node, buffer, offset, x, mask)

    def source(self, node: Node) -> Value:
        return super().source(node) if node.op is Op.INPUT else self.code.op(node.op, node.dtype)

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = False) -> Offset:
        offset = super().offset(view, index, opens_sums)
        if loops.is_varying(offset):
            view.require_short()
        return offset

    def _bytes_of(self, dtype: np.dtype) -> int:
        return self._widest if dtype == BOOL else dtype.itemsize

    def allocate(self, storage: Storage) -> View:
        room = -(-storage.size * self._bytes_of(storage.dtype) // _ALIGNMENT) * _ALIGNMENT
        room += self._target.buffer_gap * (storage.size >= self._target.long_buffer)
        self.code.add(
            loops.Allocate(buffer := Buffer(Place.LANE, storage.dtype, storage.size, room=room))
        )
        return View(buffer, row_major(storage.shape))

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        self.code.add(loops.Copy(to.buffer, source.buffer if source else None))
