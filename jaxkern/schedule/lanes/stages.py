"""The work of one kernel on a GPU, and how a call becomes one or several of them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxkern.errors import NotARow
from jaxkern.frontend.program import Axes, Call, Layout
from jaxkern.ir.graph import Graph, Node, Shape, buffers_read, ordered
from jaxkern.ir.memory import Memory, Storage, memory_of
from jaxkern.ir.ops import Op
from jaxkern.ir.passes import Pass, passes_of


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An operand, a result, a table, or what one kernel leaves for the next."""

    dtype: np.dtype
    layout: Layout

    @property
    def has_items(self) -> bool:
        """Whether each item has an array of its own in it."""
        return bool(self.layout.before + self.layout.after)


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """An array that holds a node, or a complex value's two, after folding them over some axes.

    Attributes:
      fold: a `REDUCE` node's operation.
      is_shared: whether its items are arrays, each of which many items of the domain add to.
      over: the operand that it is written over.
    """

    array: Array
    nodes: tuple[Node, ...]
    folded: Axes = ()
    fold: Op = Op.ADD
    per_row: bool = False
    is_shared: bool = False
    over: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Outputs to compute over a domain.

    Attributes:
      row: the size of each row axis.
      operands, results: those of the whole call.
      sources: the array and the part of each node that is read from memory, tables included.
      passes: empty unless a block must see whole rows.
    """

    shape: Shape
    row: Mapping[int, int]
    operands: Sequence[Array]
    results: Sequence[Array]
    sources: Mapping[Node, tuple[Array, int]]
    outputs: Sequence[Output]
    memory: Memory
    passes: Sequence[Pass] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """What it computes, without what it loads."""
        return ordered((x for y in self.outputs for x in y.nodes), self.sources.__contains__)

    @functools.cached_property
    def stored(self) -> dict[Storage, tuple[Array, int]]:
        """The result and the part that some storages are."""
        return {x: (self.results[i], part) for x, (i, part) in self.memory.results().items()}

    @property
    def arrays(self) -> list[Array]:
        """Those that it reads or writes."""
        read = (array for array, _ in self.sources.values())
        return [*dict.fromkeys(read), *(x.array for x in self.outputs)]

    @functools.cached_property
    def is_cooperative(self) -> bool:
        """Whether threads exchange values, so that those past the end must take part too."""
        return bool(self.passes) or any(x.folded or x.is_shared for x in self.outputs)


def whole_task(call: Call, graph: Graph, avals: Sequence[Any]) -> Task:
    memory, passes, nodes = memory_of(graph), passes_of(graph), graph.nodes()
    if call.axes and memory.scratch():
        raise NotARow("it needs scratch as well as a row")
    row = {d: call.shape[d] for d in call.axes if call.shape[d] != 1}
    operands = list(map(Array, (x.dtype for x in graph.inputs), call.operand_layouts(avals)))
    results = list(map(Array, (x.dtype for x in graph.outputs), call.result_layouts()))
    sources = {}
    for x in (*nodes, *buffers_read(nodes)):
        if x.op is Op.INPUT:
            sources[x] = operands[x.attr.port], x.attr.part
        elif x.op is Op.TABLE:
            sources[x] = Array(x.dtype, Layout((), (1,) * len(call.shape), x.shape)), 0
    donated = {result: operands[i] for i, result in call.aliases(avals).items()}
    outputs = []
    for i, (port, array) in enumerate(zip(graph.outputs, results, strict=True)):
        spans = (d for d in call.summed[i] if not (port.per_row and d in row))
        folded = tuple(d for d in spans if call.shape[d] != 1)
        if port.shape:
            outputs.append(Output(array, graph.results[i], is_shared=bool(folded)))
        else:
            # Other blocks still read the operand that has a sum's shape.
            over = None if folded else donated.get(i)
            outputs.append(Output(array, graph.results[i], folded, per_row=port.per_row, over=over))
    needs_rows = len(passes) > 1 or any(x.per_row for x in outputs)
    return Task(call.shape, row, operands, results, sources, outputs, memory, passes * needs_rows)


def in_stages(task: Task) -> list[Task]:
    """One task for each pass. Reductions go through memory, so blocks can share a row."""
    one_per_row = tuple(1 if d in task.row else n for d, n in enumerate(task.shape))
    known = dict(task.sources)

    def stage(shape: Shape, outputs: Sequence[Output]) -> Task:
        roots = [x for output in outputs for x in output.nodes]
        nodes = ordered(roots, known.__contains__)
        read = {*roots, *(x for node in nodes for x in node.args), *buffers_read(nodes)}
        sources = {x: known[x] for x in known if x in read}
        return dataclasses.replace(task, shape=shape, sources=sources, outputs=outputs, passes=())

    stages = []
    for each in task.passes[:-1]:
        arrays = {x: Array(x.dtype, Layout((), one_per_row, ())) for x in each.reductions}
        totals = [Output(array, x.args, tuple(task.row), x.attr) for x, array in arrays.items()]
        stages.append(stage(task.shape, totals))
        known |= {x: (array, 0) for x, array in arrays.items()}
    for shape, per_row in ((one_per_row, True), (task.shape, False)):
        if outputs := [x for x in task.outputs if x.per_row == per_row]:
            stages.append(stage(shape, outputs))
    return stages
