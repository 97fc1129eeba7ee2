"""Splits a graph into the fewest passes over the row that its reductions allow.

An element-wise graph is the simple case: no reduction, and one pass that stores.
"""

import dataclasses
import math

from jaxkern.errors import NotARow
from jaxkern.ir.graph import Graph, Node, cost, ordered
from jaxkern.ir.ops import Op

# Each pass is a loop of its own for the compiler. The backward pass of a layer norm has three.
MAX_PASSES = 64


@dataclasses.dataclass
class Pass:
    """One sweep along the row. The last sweep stores, after every other has read its operands.

    Attributes:
      before: what to compute once for the row, before the sweep.
      body: what to compute for each element. It includes what the reductions read.
      reductions: the `REDUCE` nodes that the sweep completes.
      keeps: nodes of `body` to put in scratch for a later pass.
      recalls: nodes to take from scratch.
    """

    before: list[Node]
    body: list[Node]
    reductions: list[Node]
    keeps: list[Node]
    recalls: list[Node]


def varying_nodes(graph: Graph) -> set[Node]:
    """The nodes that differ from one element of the row to the next."""
    varying: set[Node] = set()
    for node in graph.nodes():
        source = node.op is Op.INDEX or (
            node.op is Op.INPUT and not graph.inputs[node.attr.port].per_row
        )
        if source or (node.op is not Op.REDUCE and not varying.isdisjoint(node.args)):
            varying.add(node)
    return varying


def passes_of(graph: Graph, worth_keeping: float = math.inf) -> list[Pass]:
    """The reducing passes and then the storing one, whose body is empty if no result is a row.

    A value that costs `worth_keeping` or more is kept for later passes, and not computed again.
    """
    nodes, varying = graph.nodes(), varying_nodes(graph)
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max((level[x] for x in node.args), default=0) + (node.op is Op.REDUCE)
    count = max(level.values(), default=0) + 1
    if count > MAX_PASSES:
        raise NotARow(f"it needs more than {MAX_PASSES} passes over the row")
    passes = [Pass([], [], [], [], []) for _ in range(count)]
    for node in nodes:
        if node.op is Op.REDUCE:
            passes[level[node] - 1].reductions.append(node)
        elif node not in varying:
            passes[level[node]].before.append(node)
    stored = [
        node
        for port, parts in zip(graph.outputs, graph.results, strict=True)
        for node in parts
        if not port.per_row
    ]

    computed_in: dict[Node, Pass] = {}

    def is_kept(node: Node) -> bool:
        if worth_keeping == math.inf or node not in computed_in or node.region or node.shape:
            return False
        return cost(ordered([node], lambda x: x not in varying)) >= worth_keeping

    for current in passes:
        roots = stored if current is passes[-1] else [x.args[0] for x in current.reductions]
        current.body = ordered(roots, lambda x: x not in varying or is_kept(x))
        read = dict.fromkeys([*roots, *(x for node in current.body for x in node.args)])
        current.recalls = [x for x in read if is_kept(x)]
        for node in current.recalls:
            if node not in computed_in[node].keeps:
                computed_in[node].keeps.append(node)
        for node in current.body:
            computed_in.setdefault(node, current)
    return passes
