"""The work of one kernel on any machine: which nodes it reads from which arrays, and writes."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkern.frontend.program import Axes, Layout
from jaxkern.ir.graph import Graph, Node, Shape, buffers_read, ordered
from jaxkern.ir.memory import Memory, Storage, memory_of
from jaxkern.ir.ops import Op
from jaxkern.ir.passes import Pass, passes_of


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An operand, a result, a table, or what one kernel leaves for the next.

    Attributes:
      values: those of a table.
    """

    dtype: np.dtype
    layout: Layout
    values: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def has_items(self) -> bool:
        """Whether each item has an array of its own in it."""
        return bool(self.layout.before + self.layout.after)


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """An array that holds a node, or a complex value's two, after folding them over some axes.

    Attributes:
      fold: a `REDUCE` node's operation.
      is_shared: whether items add to it where it lies, instead of folding their terms first.
      over: the operand that it is written over.
      seed: the array that it starts as. If no kernel makes that, it is zeros.
    """

    array: Array
    nodes: tuple[Node, ...]
    folded: Axes = ()
    fold: Op = Op.ADD
    per_row: bool = False
    is_shared: bool = False
    over: Array | None = None
    seed: Array | None = None

    @property
    def is_summed(self) -> bool:
        return self.is_shared or bool(self.folded)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Outputs to compute over a domain.

    Attributes:
      axes: those of the row.
      row: the size of each of those that is longer than 1, even if `shape` is that of its totals.
      operands, results: those of the whole graph.
      sources: the array and the part of each node that is read from memory, tables included.
      passes: empty unless it must see whole rows.
    """

    graph: Graph
    shape: Shape
    axes: Axes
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
    def read(self) -> list[Array]:
        return list(dict.fromkeys(array for array, _ in self.sources.values()))

    @property
    def arrays(self) -> list[Array]:
        """Those that it reads or writes."""
        return [*self.read, *(x.array for x in self.outputs)]

    def tables(self, longer_than: int) -> list[Array]:
        return [x for x in self.read if x.values is not None and x.size > longer_than]

    @functools.cached_property
    def is_cooperative(self) -> bool:
        """Whether threads exchange values, so that those past the end must take part too."""
        return bool(self.passes) or any(x.is_summed for x in self.outputs)


def arrays_for(graph: Graph, layouts: Sequence[Layout]) -> list[Array]:
    """Its operands, and then its results."""
    ports = (*graph.inputs, *graph.outputs)
    return [Array(x.dtype, layout) for x, layout in zip(ports, layouts, strict=True)]


def task_of(graph: Graph, shape: Shape, arrays: Sequence[Array], axes: Axes = ()) -> Task:
    """A result is summed over the axes that it lacks, unless it has one value for a row."""
    operands, results = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
    sources = {}
    for x in dict.fromkeys((*graph.nodes(), *buffers_read(graph.nodes()))):
        if x.op is Op.INPUT:
            sources[x] = operands[x.attr.port], x.attr.part
        elif x.op is Op.TABLE:
            sources[x] = Array(x.dtype, Layout((), (1,) * len(shape), x.shape), x.attr.values), 0
    outputs = []
    for port, array, nodes in zip(graph.outputs, results, graph.results, strict=True):
        lacked = (d for d, n in enumerate(array.layout.domain) if n != shape[d])
        folded = tuple(d for d in lacked if not (port.per_row and d in axes))
        if port.shape:
            outputs.append(Output(array, nodes, is_shared=bool(folded)))
        else:
            outputs.append(Output(array, nodes, folded, per_row=port.per_row))
    passes = passes_of(graph) if axes else []
    passes *= len(passes) > 1 or any(x.per_row for x in outputs)
    row = {d: shape[d] for d in axes if shape[d] != 1}
    return Task(
        graph, shape, axes, row, operands, results, sources, outputs, memory_of(graph), passes
    )
