"""Puts a graph's nodes in order as statements, with its loops, branches, buffers and copies.

This is the part of scheduling that every machine shares. A subclass says where its item and
its scratch lie.
"""

import abc
import collections
import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from jaxkern.errors import Unsupported
from jaxkern.frontend.program import Layout
from jaxkern.ir.code import Code, variable
from jaxkern.ir.graph import Graph, Node, Shape, dependents, ordered, steps_of
from jaxkern.ir.loops import Buffer, If, Kind, Store, Sum, Use, Value, is_varying
from jaxkern.ir.memory import Copy, Storage
from jaxkern.ir.offsets import Offset, offset_of
from jaxkern.ir.ops import Form, Op
from jaxkern.schedule.calls import Routine
from jaxkern.schedule.task import Array, Output, Task, arrays_for, task_of


@dataclasses.dataclass(frozen=True)
class View:
    """One lane's array, within a buffer."""

    buffer: Buffer
    strides: Shape
    start: Offset = dataclasses.field(default_factory=Offset)

    def require_short(self) -> None:
        """For a vector of offsets, which have 32 bits."""
        if (self.buffer.size or 0) >= 2**31:
            raise Unsupported(
                "it reads at traced positions in an array of over 2**31 entries", "split it"
            )


class Statements(abc.ABC):
    """The statements of one lane.

    Attributes:
      varying: the nodes that may differ between lanes.
      known: the values of the nodes that are in scope, and the views of the storages.
    """

    def __init__(
        self, code: Code, task: Task, buffers: Mapping[Array, Buffer], varying: Collection[Node]
    ) -> None:
        self.code, self.task, self.memory = code, task, task.memory
        self.buffers, self.varying = buffers, varying
        self.known: collections.ChainMap[Node | Storage, Any] = collections.ChainMap()

    def start_of(self, array: Array) -> Offset:
        """The first entry of the lane's item. A CPU's runtime has added that already."""
        return Offset()

    def item(self, array: Array, part: int) -> View:
        buffer = self.buffers[array]
        strides = tuple(n * buffer.parts for n in array.layout.item_strides)
        return View(buffer, strides, self.start_of(array) * buffer.parts + part)

    def source(self, node: Node) -> Value:
        """A scalar operand. A subclass has any other, such as the position in the row."""
        view = self.item(*self.task.sources[node])
        return self.code.load(view.buffer, view.start, node in self.varying)

    def result(self, storage: Storage) -> View | None:
        """The part of an output that a storage is, unless it is scratch."""
        found = self.task.stored.get(storage)
        return self.item(*found) if found else None

    def store(self, outputs: Sequence[Output]) -> None:
        """Those that are scalars. An array has been written where it lies."""
        for output in outputs:
            for part, node in ((k, x) for k, x in enumerate(output.nodes) if not x.shape):
                view = self.item(output.array, part)
                self.put(node, view.buffer, view.start, self.value(node), None)

    @abc.abstractmethod
    def allocate(self, storage: Storage) -> View: ...

    @abc.abstractmethod
    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        """Copies scratch, or clears it."""

    def running(self, flag: Value) -> Value:
        """The mask of running lanes in the body of a `WHILE`, given the loop's own flag."""
        return flag

    def diverges(self, region: Node) -> bool:
        """Whether lanes may go different ways through a region. Those of a vector never do."""
        return False

    def value(self, node: Node) -> Value:
        return self.code.const(node.attr, node.dtype) if node.op is Op.CONST else self.known[node]

    def values(self, roots: Collection[Node]) -> list[Value]:
        """Computes what they still need, and gives the scalars among them."""
        self.compute(ordered(roots, self.known.__contains__, self.memory.after))
        return [self.value(x) for x in roots if not x.shape]

    def compute(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.is_ambient or node in self.known.maps[0]:
                continue
            for copy in self.memory.opening.get(node, ()):
                self.copy(copy)
            self.known[node] = self.statement(node)

    def statement(self, node: Node) -> Any:
        """A scalar's value, or a region's results by their position."""
        match node.op.spec.form:
            case Form.SOURCE:
                return self.source(node)
            case Form.READ:
                return self.load(node)
            case Form.WRITE:
                return self.write(node)
            case Form.REGION:
                return self._branch(node) if node.op is Op.WHEN else self._loop(node)
            case Form.GET:
                return self.known[node.args[0]].get(node.attr)
            case Form.CALL if node.op is Op.CALL:
                return self._call(node)
            case Form.CALL:
                return self.known[node.args[0]][node.attr]
        return self.code.op(node.op, node.dtype, *map(self.value, node.args), attr=node.attr)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def view(self, buffer: Node) -> View:
        if not buffer.is_scratch:
            return self.item(*self.task.sources[buffer])
        storage = self.memory.home[buffer]
        return self.result(storage) or self.stored(storage)

    def stored(self, storage: Storage) -> View:
        return self.known[storage]

    def offset(self, view: View, index: Sequence[Node], opens_sums: bool = False) -> Offset:
        """A uniform index is always opened, as its sums are then scalar arithmetic."""
        opens_sums |= not any(x in self.varying for x in index)
        nodes = offset_of(index, view.strides, opens_sums)
        terms = tuple((self.value(x), n) for x, n in nodes.terms)
        return view.start + Offset(terms, nodes.constant)

    def load(self, node: Node) -> Value:
        view = self.view(node.args[0])
        offset = self.offset(view, node.args[1:])
        varying = node in self.varying or is_varying(offset)
        return self.code.load(view.buffer, offset, varying)

    def write(self, node: Node) -> None:
        _, mask, value, *index = node.args
        view, where = self.view(node), None if mask.op is Op.CONST else self.value(mask)
        self.put(node, view.buffer, self.offset(view, index), self.value(value), where)

    def put(self, node: Node, buffer: Buffer, offset: Offset, x: Value, mask: Value | None) -> None:
        if buffer.use is Use.SUM:
            self.code.add(Sum(x, buffer, offset, mask))
        else:
            self.code.add(Store((x,), buffer, offset, mask, adds=node.op is Op.ACCUMULATE))

    def copy(self, copy: Copy) -> None:
        to, source = copy.to, copy.source
        if self.result(to):
            return
        if to not in self.known:
            self.known[to] = self.allocate(to)
        if source is not Op.EMPTY:
            self.fill(
                self.stored(to), self.stored(source) if isinstance(source, Storage) else None, to
            )

    def close(self, loop: Node) -> None:
        """Ends a step: its results become the carries."""
        for copy in self.memory.closing.get(loop, ()):
            self.copy(copy)

    def compute_step(self, region: Node, nodes: Sequence[Node]) -> None:
        """A body's nodes come depth first, which keeps the fewest values alive."""
        self.compute(nodes)

    def kind(self, loop: Node) -> Kind:
        return Kind.SERIAL

    def _body(self, node: Node, given: dict[Node, Value]) -> list[Value]:
        """The scalars among a region's roots, after one run of its body."""
        region, inside = node.attr, set(node.attr.nodes)
        with self.scope():
            self.known.update(given.items())
            nodes = ordered(region.roots, lambda x: x not in inside, self.memory.after)
            self.compute_step(node, nodes)
            self.close(node)
            return [self.value(x) for x in region.roots if not x.shape]

    def _call(self, node: Node) -> list[Value]:
        routines, graph = self.code.routines, node.attr
        if graph not in routines:
            routines[graph] = _Callee(self, graph).routine
        args = list(map(self.value, node.args))
        return routines[graph].call(self.code, args, node in self.varying)

    def _branch(self, node: Node) -> dict[int, Value]:
        condition = self.value(node.args[0])
        with self.code.block(condition) as body:
            inner = self._body(node, {})
        pairs = zip(inner, node.attr.results, strict=True)
        results = [variable(x.dtype, y in self.varying or self.diverges(node)) for x, y in pairs]
        self.code.add(If(condition, body, tuple(zip(results, inner, strict=True))))
        return dict(enumerate(results))

    def _loop(self, node: Node) -> dict[int, Value]:
        region, first = node.attr, self.value(node.args[0])
        scalars = [i for i, x in enumerate(region.carries) if not x.shape]
        carries = [region.head] * bool(region.test) + [region.carries[i] for i in scalars]
        starts = [first] * bool(region.test) + [self.value(node.args[1 + i]) for i in scalars]

        def step(head: Value, *values: Value) -> list[Value]:
            head = self.running(head) if region.test else head
            variables = region.head, *(region.carries[i] for i in scalars)
            return self._body(node, dict(zip(variables, (head, *values), strict=True)))

        varying = [x in self.varying for x in carries]
        count, guess = None if region.test else first, region.guess or steps_of(node)
        finals = self.code.carrying(count, starts, varying, step, self.kind(node), guess)
        for x in finals:
            x.varying |= self.diverges(node)
        return dict(zip(scalars, finals[bool(region.test) :], strict=True))


class _Callee(Statements):
    """A graph that is called. It has no arrays."""

    def __init__(self, caller: Statements, graph: Graph) -> None:
        def differs(x: Node) -> bool:
            return x.op is Op.INPUT or (x.op is Op.GET and caller.diverges(x.args[0]))

        scalar = Layout((), (), ())
        arrays = arrays_for(graph, [scalar] * len(graph.inputs + graph.outputs))
        task = task_of(graph, (), arrays)
        super().__init__(caller.code, task, {}, dependents(graph.nodes(), differs))
        self._caller = caller
        self.routine = Routine([x.dtype for x in graph.inputs], [x.dtype for x in graph.outputs])
        places = (*self.routine.arguments, *self.routine.results)
        self._places = dict(zip(arrays, places, strict=True))
        with self.code.block() as self.routine.piece.body:
            self.compute(graph.nodes())
            self.store(task.outputs)

    def item(self, array: Array, part: int) -> View:
        buffer, offset = self._places[array]
        return View(buffer, (), offset)

    def running(self, flag: Value) -> Value:
        return self._caller.running(flag)

    def diverges(self, region: Node) -> bool:
        return self._caller.diverges(region)

    def allocate(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("an array in a graph that is called")

    fill = allocate
