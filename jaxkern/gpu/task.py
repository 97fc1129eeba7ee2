"""The work of one Pallas call, and how a kernel call becomes one or several of them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkern.frontend.program import Axes, Call, Layout
from jaxkern.ir.graph import Graph, Node, Shape, flattened, ordered
from jaxkern.ir.memory import Memory
from jaxkern.ir.ops import Op
from jaxkern.ir.passes import Pass, schedule


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """A node's values in memory, after folding them over some axes.

    Attributes:
      key: the (result, part) that it is, or the `REDUCE` node that it completes.
      shape: has the domain's rank, with size 1 where it is folded or is one value for the row.
      fold: a `REDUCE` node's operation.
      layout: how its items lie, if they are arrays. Its node's stores then write it.
      is_shared: whether many items add to each of those arrays.
    """

    key: tuple[int, int] | Node
    node: Node
    dtype: np.dtype
    shape: Shape
    folded: Axes
    fold: Op = Op.ADD
    per_row: bool = False
    layout: Layout | None = None
    is_shared: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Outputs to compute over a domain.

    Attributes:
      row: the size of each row axis, for `index` and `length`.
      sources: the shapes of the nodes that are read from memory.
      layouts: how the items of the sources that are buffers lie.
      passes: empty unless each program must see whole rows.
    """

    shape: Shape
    row: Mapping[int, int]
    sources: Mapping[Node, Shape]
    outputs: Sequence[Output]
    memory: Memory
    layouts: Mapping[Node, Layout]
    passes: Sequence[Pass] = ()

    def nodes(self) -> list[Node]:
        """What it computes, without what it loads."""
        return ordered((x.node for x in self.outputs), self.sources.__contains__)

    def tables(self) -> list[Node]:
        read = (x.args[0] for x in flattened(self.nodes()) if x.op is Op.LOAD)
        return [x for x in dict.fromkeys(read) if x.op is Op.TABLE]


def whole(call: Call, graph: Graph, operands: Sequence[Layout]) -> Task:
    """The call as one task."""
    row = {d: call.shape[d] for d in call.axes if call.shape[d] != 1}
    outputs = []
    for i, (port, layout) in enumerate(zip(graph.outputs, call.result_layouts(), strict=True)):
        spans = (d for d in call.summed[i] if not (port.per_row and d in row))
        folded = tuple(d for d in spans if call.shape[d] != 1)
        for part, node in enumerate(graph.results[i]):
            dtype = node.dtype if port.dtype.kind == "c" else port.dtype
            output = Output((i, part), node, dtype, layout.domain, folded, per_row=port.per_row)
            if port.shape:
                output = dataclasses.replace(
                    output, folded=(), layout=layout, is_shared=bool(folded)
                )
            outputs.append(output)
    read = [*graph.nodes(), *(x.args[0] for x in flattened(graph.nodes()) if x.op is Op.LOAD)]
    layouts = {x: operands[x.attr.port] for x in read if x.op is Op.INPUT}
    sources = {x: layout.domain for x, layout in layouts.items()}
    passes = schedule(graph, keep=False)
    needs_rows = len(passes) > 1 or any(x.per_row for x in outputs)
    return Task(
        call.shape, row, sources, outputs, Memory(graph), layouts, passes if needs_rows else ()
    )


def in_stages(task: Task) -> list[Task]:
    """One task for each pass. Reductions go through memory, so programs can share a row."""
    one_per_row = tuple(1 if d in task.row else n for d, n in enumerate(task.shape))
    known = dict(task.sources)

    def stage(shape: Shape, outputs: Sequence[Output]) -> Task:
        roots = [x.node for x in outputs]
        read = {*roots, *(x for node in ordered(roots, known.__contains__) for x in node.args)}
        sources = {x: known[x] for x in known if x in read}
        return dataclasses.replace(task, shape=shape, sources=sources, outputs=outputs, passes=())

    stages = []
    for each in task.passes[:-1]:
        totals = [
            Output(x, x.args[0], x.dtype, one_per_row, tuple(task.row), x.attr)
            for x in each.reductions
        ]
        stages.append(stage(task.shape, totals))
        known.update(dict.fromkeys(each.reductions, one_per_row))
    for shape, per_row in ((one_per_row, True), (task.shape, False)):
        if outputs := [x for x in task.outputs if x.per_row == per_row]:
            stages.append(stage(shape, outputs))
    return stages
