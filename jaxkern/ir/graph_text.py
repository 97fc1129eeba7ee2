"""A graph as text, for the verifier's errors and for whoever works on a pass.

graph(in0: float32[8]):
  n0 = nest n1 in 8 if True, n2 = 0.0 by add:
    n3: float32 = load in0 n1
    n4: float32 = add n2 n3
    next n4
  n5: float32 = get n0 0
  return n5
"""

from collections.abc import Iterable, Iterator, Sequence

from jaxkern.ir.attributes import Nest
from jaxkern.ir.graph import Graph, Node, Port
from jaxkern.ir.ops import Op


def text_of(graph: Graph) -> str:
    text = GraphText()
    ports = ", ".join(f"in{i}: {_type(x)}" for i, x in enumerate(graph.inputs))
    lines = list(text.lines(graph.nodes()))
    return "\n".join([f"graph({ports}):", *lines, f"  return {text.names(graph.roots)}", ""])


def _type(x: Node | Port) -> str:
    return f"{x.dtype}{list(x.shape) or ''}"


class GraphText:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def name(self, x: Node) -> str:
        if x.op is Op.CONST:
            return str(x.attr)
        if x.op is Op.INPUT:
            return f"in{x.attr.port}" + f".{x.attr.part}" * bool(x.attr.part)
        if x.is_ambient:
            return f"{x.op!r}{list(x.shape)}"
        return f"n{self._numbers.setdefault(x, len(self._numbers))}"

    def names(self, nodes: Iterable[Node]) -> str:
        return ", ".join(map(self.name, nodes))

    def lines(self, nodes: Sequence[Node]) -> Iterator[str]:
        for x in (x for x in nodes if not (x.is_ambient or x.op is Op.INPUT)):
            yield f"  {self.heading(x)}"
            if region := x.region:
                yield from (f"  {line}" for line in self.lines(region.nodes))
                yield f"    next {self.names(region.roots)}"

    def heading(self, x: Node) -> str:
        """A node without its body."""
        name = self.name(x)
        if x.region:
            return f"{name} = {x.op!r} {self._range(x)}{''.join(self._starts(x))}:"
        attr = [str(x.attr)] * (x.attr is not None and x.op is not Op.CALL)
        return f"{name}: {_type(x)} = {' '.join([repr(x.op), *map(self.name, x.args), *attr])}"

    def _range(self, x: Node) -> str:
        region, first = x.attr, self.name(x.args[0])
        if not isinstance(region, Nest):
            joint = "in" if x.op is Op.FOR else "="
            return f"{self.name(region.head)} {joint} {first}" if region.head else first
        axes = (
            f"{self.name(axis)} in {n}" + " along lanes" * (k == region.traits.along)
            for k, (axis, n) in enumerate(zip(region.axes, region.shape, strict=True))
        )
        return f"{', '.join(axes)} if {first}"

    def _starts(self, x: Node) -> Iterator[str]:
        carries = x.attr.carries
        folds = x.attr.traits.folds if x.op is Op.NEST else [None] * len(carries)
        for carry, start, op in zip(carries, x.starts, folds, strict=True):
            yield f", {self.name(carry)} = {self.name(start)}" + f" by {op!r}" * bool(op)
