"""Gives each nest of one large item a GPU's whole grid. Blocks cannot meet, so each is a kernel."""

import dataclasses
import math
from collections.abc import Sequence

from jaxkern.frontend.program import Layout
from jaxkern.ir.attributes import Part
from jaxkern.ir.graph import Graph, Node, Port, flattened, ordered
from jaxkern.ir.loops import WARP
from jaxkern.ir.ops import Form, Op, is_half
from jaxkern.ir.rewriting import Rewriter
from jaxkern.schedule.groups.dependence import free_axes
from jaxkern.schedule.groups.on_threads import Job
from jaxkern.schedule.groups.threads import by_warps, copies_of
from jaxkern.schedule.target import ThreadTarget


@dataclasses.dataclass(frozen=True)
class Phase:
    """One kernel.

    Attributes:
      reads: the nodes that its operands are, after those of the whole graph.
      makes: those that its results are. A total is still to be folded over its warps.
      seeds: for each result that starts with values, the array that they are, or `Op.ZEROS`.
    """

    job: Job
    reads: Sequence[Node]
    makes: Sequence[Node]
    seeds: dict[int, Node]


def _is_made(x: Node) -> bool:
    return x.op is Op.GET and x.args[0].op is Op.NEST


def fits_grids(graph: Graph) -> bool:
    """Whether all that lies between its nests is scalar work, which each kernel can do again."""
    made = set[Node]()
    for x in graph.nodes():
        starts = (
            x.args[1 : 1 + len(x.attr.carries)]
            if x.region
            else x.args[:1] * (x.op.spec.form is Form.WRITE)
        )
        if x.op is Op.NEST:
            traits = x.attr.traits
            is_spread = (traits.along is not None or by_warps(x.attr)) and not traits.is_running
            if not is_spread or not all(y.is_ambient or y in made for y in starts):
                return False
        elif any(y.op is Op.NEST for y in flattened([x])) or any(
            y in made and y.shape for y in starts
        ):
            return False
        made.update([x] * _is_made(x))
    return bool(made)


def phases_of(graph: Graph, target: ThreadTarget) -> list[Phase]:
    """The last gives whatever results no nest does, if there are any."""
    results = [x for x in graph.nodes() if _is_made(x)]
    nests = (x for x in graph.nodes() if x.op is Op.NEST)
    phases = [_Cut(graph, [y for y in results if y.args[0] is x], x).phase(target) for x in nests]
    rest = [x for x in dict.fromkeys(graph.roots) if not _is_made(x)]
    return phases + ([_Cut(graph, rest, None).phase(target)] if rest else [])


class _Cut(Rewriter):
    """The part of a graph that gives some nodes, with earlier nests' results as operands."""

    def __init__(self, graph: Graph, makes: Sequence[Node], nest: Node | None) -> None:
        super().__init__(graph)
        self._makes, self._nest = makes, nest

    def starts(self, node: Node) -> list[Node]:
        if node is not self._nest:
            return super().starts(node)
        given = zip(node.attr.carries, node.args[1:], strict=False)
        return [
            self.b.fresh(Op.EMPTY, x.dtype, x.shape) if x.shape else self.value(y) for x, y in given
        ]

    def phase(self, target: ThreadTarget) -> Phase:
        old, makes, nest = self.old, self._makes, self._nest
        nodes = ordered(makes, lambda x: _is_made(x) and x.args[0] is not nest)
        earlier = (y for x in nodes for y in x.args if _is_made(y) and y.args[0] is not nest)
        reads = list(dict.fromkeys(earlier))
        for i, x in enumerate(reads, len(old.inputs)):
            self.known[x] = self.b.node(Op.INPUT, x.dtype, attr=Part(i), shape=x.shape)
        self.body(nodes, makes)
        starts = [nest.args[1 + x.attr] for x in makes] if nest else []
        seeds = {i: x for i, x in enumerate(starts) if x.shape and x.op is not Op.EMPTY}
        halves = {
            x: port.dtype
            for port, (x, *_) in zip(old.outputs, old.results, strict=True)
            if is_half(port.dtype) and x.shape
        }
        outputs = tuple(
            Port(halves.get(x, x.dtype) if i not in seeds else x.dtype, shape=x.shape)
            for i, x in enumerate(makes)
        )
        inputs = (*old.inputs, *(Port(x.dtype, shape=x.shape) for x in reads))
        graph = Graph(inputs, outputs, tuple((x,) for x in self.values(makes)))
        threads = _threads(nest, target) if nest else target.least_threads
        shapes = [
            *(x.shape for x in inputs),
            *(x.shape or (threads // WARP,) * bool(nest) for x in outputs),
        ]
        layouts = [Layout((), (), shape) for shape in shapes]
        job = Job(graph, (), layouts, [False] * len(makes), threads, seeds.keys(), bool(nest))
        return Phase(job, reads, makes, seeds)


def _threads(node: Node, target: ThreadTarget) -> int:
    """Steps are taken together only as far as that leaves the machine full."""
    nest, block = node.attr, target.grid_threads
    lanes = math.prod(nest.shape[k] for k in free_axes(nest)) * (WARP if by_warps(nest) else 1)
    copies = min(copies_of(nest, target.groups), max(lanes // target.busy_threads, 1))
    most = target.many_blocks * block if any(nest.traits.folds) else target.most_grid_threads
    return min(-(-lanes // (copies * block)) * block, most)
