"""What a CPU's kernels of rows and of items share: scratch, tables, and vectors side by side."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkern.ir.code import Code
from jaxkern.ir.graph import Graph, Node, dependents, flattened, has_loops, steps_of
from jaxkern.ir.loops import Allocate, Buffer, Copy, Place, Statement, Use
from jaxkern.ir.memory import Memory, Storage
from jaxkern.ir.offsets import row_major
from jaxkern.ir.ops import BOOL, Form
from jaxkern.schedule.statements import Statements, View
from jaxkern.schedule.target import VectorTarget, climb

# So that every vector in scratch is aligned, whatever its type.
_ALIGNMENT = 8


def together(nodes: Sequence[Node], target: VectorTarget) -> int:
    """How many vectors go through a body with loops side by side."""
    return climb(target.together, len(list(flattened(nodes))), 1) if has_loops(nodes) else 1


class VectorStatements(Statements):
    """`widest` is the size of the widest type in the kernel, which is also that of a bool."""

    def __init__(
        self,
        graph: Graph,
        memory: Memory,
        differs: Callable[[Node], bool],
        arguments: Sequence[Buffer],
        target: VectorTarget,
    ) -> None:
        self.top = graph.nodes()
        super().__init__(Code(), memory, dependents(self.top, differs))
        self.graph, self.arguments, self.target = graph, arguments, target
        sizes = [x.dtype.itemsize for x in flattened(self.top)]
        self.widest = max(sizes + [x.real.itemsize for x in arguments])
        self._tables: dict[Node, View] = {}
        self._copies = 1
        self._scratch = 0

    def bytes_of(self, dtype: np.dtype) -> int:
        return self.widest if dtype == BOOL else dtype.itemsize

    def array(self, node: Node) -> View:
        if node not in self._tables:
            values = node.attr.values
            table = Buffer(Place.CONSTANT, node.dtype, values.size, Use.READ, values=values)
            self._tables[node] = View(table, row_major(node.shape))
        return self._tables[node]

    def allocate(self, storage: Storage) -> View:
        room = -(-storage.size * self.bytes_of(storage.dtype) // _ALIGNMENT) * _ALIGNMENT
        room += self.target.buffer_gap * (storage.size >= self.target.long_buffer)
        buffer = Buffer(Place.LANE, storage.dtype, storage.size, start=self._scratch, room=room)
        self._scratch += room * self._copies
        self.code.add(Allocate(buffer))
        return View(buffer, row_major(storage.shape))

    def fill(self, to: View, source: View | None, storage: Storage) -> None:
        self.code.add(Copy(to.buffer, source.buffer if source else None))

    def goes_by_lanes(self, node: Node) -> bool:
        """Whether it is an access that takes some instructions for each lane."""
        first = {Form.READ: 1, Form.WRITE: 3}.get(node.op.spec.form)
        return first is not None and any(x in self.varying for x in node.args[first:])

    @contextlib.contextmanager
    def side_by_side(self, copies: int) -> Iterator[list[Statement]]:
        """Opens the body of a loop over lanes that interleaves this many vectors."""
        self._copies = copies
        self.inlined = set(
            itertools.islice(self._busiest(), self.target.inlined_accesses // copies)
        )
        with self.scope(), self.code.block() as body:
            yield body
        self._copies = 1

    def _busiest(self) -> Iterator[Node]:
        """The accesses that go lane by lane, from the body that runs most often."""
        bodies: list[tuple[int, Sequence[Node]]] = []

        def visit(body: Sequence[Node], runs: int) -> None:
            bodies.append((runs, body))
            for node in body:
                if node.region:
                    visit(node.region.nodes, runs * steps_of(node))

        visit(self.top, 1)
        for _, body in sorted(bodies, key=lambda pair: -pair[0]):
            yield from filter(self.goes_by_lanes, body)
