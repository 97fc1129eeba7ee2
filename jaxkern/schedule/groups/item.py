"""What is known of an item that may run alone, before it has a schedule."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from jaxkern.frontend.expand import SMALL_SIZES
from jaxkern.frontend.program import Layout
from jaxkern.ir.graph import Graph, Node, Shape, dependents, steps_of
from jaxkern.ir.memory import memory_of
from jaxkern.ir.ops import Form, Op
from jaxkern.schedule.task import Array, Task, task_of


def instructions(x: Node) -> int:
    """Arithmetic on positions mostly goes into the addresses, or away."""
    if x.op.spec.form in (Form.READ, Form.WRITE):
        return 1
    return 0 if x.args and x.args[0].dtype.kind == "i" and x.op is not Op.DIV else x.op.spec.cost


def runs_of(
    nodes: Sequence[Node], count: float = 1, inside_nests: bool = True
) -> Iterator[tuple[Node, float]]:
    """Each node, and how often it runs."""
    for x in nodes:
        yield x, count
        if x.region and (inside_nests or x.op is not Op.NEST):
            yield from runs_of(x.attr.nodes, count * steps_of(x), inside_nests)


@dataclasses.dataclass
class Item:
    """An item's graph alone, and the domain that it runs over.

    Attributes:
      arrays: its operands, and then its results.
    """

    graph: Graph
    shape: Shape
    arrays: Sequence[Array]

    def task(self) -> Task:
        """Items that share a result add to it where it lies."""
        task = task_of(self.graph, self.shape, self.arrays)
        outputs = [dataclasses.replace(x, folded=(), is_shared=x.is_summed) for x in task.outputs]
        return dataclasses.replace(task, outputs=outputs)

    @property
    def items(self) -> int:
        return math.prod(self.shape)

    def _ports(self) -> Iterator[tuple[Node, Layout, bool]]:
        """Each buffer that is an argument, and whether it is complex."""
        graph, count, layouts = self.graph, len(self.graph.inputs), [x.layout for x in self.arrays]
        for x in dict.fromkeys(
            y for node in graph.every for y in node.args if y.op is Op.INPUT and y.shape
        ):
            yield x, layouts[x.attr.port], graph.inputs[x.attr.port].dtype.kind == "c"
        for layout, parts in zip(layouts[count:], graph.results, strict=True):
            yield from ((x, layout, len(parts) > 1) for x in parts if x.shape)

    @functools.cached_property
    def strided(self) -> Collection[Node]:
        """The arguments in which no two of an item's entries are neighbours."""
        return {
            x
            for x, y, is_complex in self._ports()
            if is_complex or (math.prod(y.after) == 1 < math.prod(y.domain))
        }

    @functools.cached_property
    def pitches(self) -> dict[Node, int]:
        """The entries from one row of each argument to the next. A vector has 0."""
        return {
            x: [
                0,
                0,
                *(stride for stride, n in zip(y.item_strides, x.shape, strict=True) if n > 1),
            ][-2]
            for x, y, _ in self._ports()
        }

    @functools.cached_property
    def work(self) -> collections.Counter[str]:
        """What it takes in one lane: instructions, and accesses to arguments of certain kinds."""
        memory, found = memory_of(self.graph), collections.Counter[str]()
        layouts = {memory.home.get(x, x): y for x, y, _ in self._ports()}
        for x, count in runs_of(self.graph.nodes()):
            found["instructions"] += instructions(x) * count  # type: ignore[assignment]
            if x.op.spec.form in (Form.READ, Form.WRITE) and (
                y := layouts.get(memory.home.get(x, x.args[0]))
            ):
                # A lane loads a small array once, and keeps it in registers.
                is_own, size = math.prod(y.domain) > 1, math.prod(y.before + y.after)
                count = min(count, size) if size <= SMALL_SIZES[0] else count
                found["apart"] += count * (is_own and math.prod(y.after) > 1)  # type: ignore[assignment]
                found["sums"] += count * (x.op is Op.ACCUMULATE and not is_own)  # type: ignore[assignment]
        return found

    @functools.cached_property
    def nests(self) -> float:
        """How often an outermost nest starts."""
        return sum(n for x, n in runs_of(self.graph.nodes(), inside_nests=False) if x.op is Op.NEST)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in memory_of(self.graph).scratch())

    @functools.cached_property
    def diverges(self) -> bool:
        """Whether items may go different ways through a loop, or around a nest."""
        nodes = self.graph.nodes()
        own = dependents(nodes, lambda x: x.op in (Op.INPUT, Op.LOAD))
        return any(
            x.region and not own.isdisjoint((x.args[0], x.attr.head)) for x in self.graph.every
        )
