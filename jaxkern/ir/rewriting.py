"""Makes a graph again, node by node, so that a pass need say only what it changes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxkern.ir.affine import AffineBuilder
from jaxkern.ir.attributes import Nest
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Graph, Node, Shape
from jaxkern.ir.ops import Form, Op

# From a nest's positions and carries to its next carries.
NestStep = Callable[[Sequence[Node], list[Node]], Sequence[Node]]


class Copier:
    """Whatever has become known, such as a narrower range, simplifies all that reads it.

    Attributes:
      known: the new node for each old one, or for a region, its new results.
    """

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.known: dict[Node, Any] = {}

    def value(self, x: Node) -> Node:
        if x.op is Op.CONST:
            return self.b.const(x.attr, x.dtype)
        return x if x.is_ambient else self.known[x]

    def values(self, xs: Sequence[Node]) -> list[Node]:
        return list(map(self.value, xs))

    def body(self, nodes: Sequence[Node], roots: Sequence[Node]) -> None:
        for node in nodes:
            if not node.is_ambient:
                self.known[node] = self.node(node)

    def step(self, node: Node, positions: Sequence[Node], carries: Sequence[Node]) -> list[Node]:
        """One run of a region's body. `positions` stand for its head or its axes."""
        region = node.attr
        self.known.update(zip(region.variables, (*positions, *carries), strict=True))
        self.body(region.nodes, region.roots)
        return self.values(region.roots)

    def starts(self, node: Node) -> list[Node]:
        return self.values(node.starts)

    def node(self, x: Node) -> Any:
        b, form = self.b, x.op.spec.form
        if form is Form.GET:
            return self.known[x.args[0]][x.attr]
        if form is Form.REGION:
            return self.nest(x) if x.op is Op.NEST else self.region(x)
        if form is Form.READ:
            return self.load(x)
        if form is Form.WRITE:
            return self.write(x)
        args = self.values(x.args)
        match x.op:
            case Op.SELECT:
                return b.select(*args)
            case Op.CAST:
                return b.cast(args[0], x.dtype)
            case Op.BITCAST:
                return b.bitcast(args[0], x.dtype)
            case Op.FIT:
                return b.fit(args[0], int(args[1].attr))
            case Op.TO_HALF:
                return b.half_bits(args[0], x.attr)
            case Op.REDUCE:
                return b.over_row(x.attr, args[0])
            case Op.LANE:
                return b.lane(x.attr)
        if form in (Form.SAME, Form.COMPARE) and x.attr is None:
            return b(x.op, *args)
        return b.node(x.op, x.dtype, *args, attr=x.attr)

    def load(self, x: Node) -> Node:
        return self.b.load(self.value(x.args[0]), self.values(x.args[1:]))

    def write(self, x: Node) -> Node:
        buffer, mask, value, *index = self.values(x.args)
        return self.b.write(x.op, buffer, mask, value, index)

    def region(self, x: Node) -> list[Node]:
        b, first = self.b, self.value(x.args[0])

        def step(head: Node, carries: list[Node]) -> list[Node]:
            return self.step(x, [head], carries)

        if x.op is Op.FOR:
            return b.for_loop(
                first, self.starts(x), step, sharing=x.attr.sharing, guess=x.attr.guess
            )
        if x.op is Op.WHILE:
            return b.while_loop(first, self.starts(x), step, guess=x.attr.guess)
        if first is b.false:
            return [b.const(0, y.dtype) for y in x.attr.results]
        mark, results = b.mark(), self.step(x, (), ())
        return results if first is b.true else b.when(first, b.branch(mark, results), results)

    def nest(self, x: Node) -> list[Node]:
        return self.remade(x, x.attr.shape, lambda *args: self.step(x, *args))

    def remade(self, x: Node, shape: Shape, step: NestStep, **traits: Any) -> list[Node]:
        """A nest with the same carries."""
        nest: Nest = x.attr
        changed = dataclasses.replace(nest.traits, **traits)
        return self.b.nest(shape, self.value(x.args[0]), self.starts(x), step, changed)


class Rewriter(Copier):
    """A pass over a graph with nests."""

    b: AffineBuilder

    def __init__(self, graph: Graph) -> None:
        super().__init__(AffineBuilder())
        self.old = graph

    def graph(self) -> Graph:
        self.body(self.old.nodes(), self.old.roots)
        results = tuple(tuple(self.values(parts)) for parts in self.old.results)
        return Graph(self.old.inputs, self.old.outputs, results)
