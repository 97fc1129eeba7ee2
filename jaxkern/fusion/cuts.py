"""Some steps as one item's program, and the call that runs it on the whole arrays."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxkern import jaxprs
from jaxkern.frontend.passages import Places
from jaxkern.frontend.program import Call, Layout, Origin
from jaxkern.frontend.shrinking import OneItem, run_steps
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.frontend.trace import program_of
from jaxkern.fusion.flow import Flow
from jaxkern.fusion.regions import Region
from jaxkern.ir.graph import Shape
from jaxkern.primitive import keys, sharding


@dataclasses.dataclass(frozen=True)
class Port:
    """An array that a region reads or makes.

    Attributes:
      is_summed: a result is the sum over the batch axes that it lacks. Otherwise any item has it.
    """

    var: Var
    places: Places
    is_summed: bool = False

    @property
    def own(self) -> list[int]:
        return [d for d, n in enumerate(self.var.shape) if d not in self.places and n != 1]

    @property
    def layout(self) -> Layout:
        shape, first = self.var.shape, min((d for d in self.places if d is not None), default=0)
        domain = [1 if d is None else shape[d] for d in self.places]
        return Layout.of(
            tuple(shape[d] for d in self.own), sum(d < first for d in self.own), domain
        )

    @property
    def order(self) -> list[int]:
        """Its axes as the kernel needs them, without those of size 1."""
        lead = len(self.layout.before)
        return [*self.own[:lead], *(d for d in self.places if d is not None), *self.own[lead:]]

    @property
    def is_transposed(self) -> bool:
        return self.order != sorted(self.order)

    def laid_out(self, x: Any) -> Any:
        ones = [d for d in range(self.var.ndim) if d not in self.order]
        return lax.reshape(lax.transpose(x, ones + self.order), self.layout.shape)

    def restored(self, y: Any) -> Any:
        for axis in (d for d, n in enumerate(self.layout.shape) if n != y.shape[d]):
            y = lax.slice_in_dim(y, 0, 1, axis=axis)
        y = lax.reshape(y, [self.var.shape[d] for d in self.order])
        return lax.reshape(lax.transpose(y, np.argsort(self.order).tolist()), self.var.shape)


@dataclasses.dataclass(eq=False)
class Cut:
    """Some steps of a block, as a kernel over a domain.

    Attributes:
      whole: its own steps, and those of the formulas that they read.
      item: the same on one item, in which each batch axis has size 1.
    """

    domain: Shape
    steps: list[Step]
    whole: list[Step]
    operands: list[Port]
    results: list[Port]
    item: Block

    @property
    def items(self) -> int:
        return math.prod(self.domain)

    def key(self) -> Hashable:
        """Equal for the regions of layers that repeat."""
        numbers = {x: i for i, x in enumerate(self.item.inputs)}

        def named(var: Var) -> Hashable:
            if var.value is None:
                return numbers.setdefault(var, len(numbers))
            is_plain = isinstance(var.value, np.ndarray | np.generic | int | float | complex)
            return (var.aval, np.asarray(var.value).tobytes()) if is_plain else var

        steps = tuple(
            (x.eqn.primitive, *x.params.items(), *map(named, x.inputs + x.outputs))
            for x in self.item.steps
        )
        ports = tuple((x.var.aval, x.places, x.is_summed) for x in self.operands + self.results)
        return self.domain, ports, steps, tuple(map(named, self.item.outputs))

    def call(self, origin: Origin, backend: str) -> Call:
        def function(*args: Any) -> list[Any]:
            pairs = zip(args, self.item.inputs, strict=True)
            results = run_steps(self.item, [lax.reshape(x, var.shape) for x, var in pairs])
            return [
                lax.reshape(y, _own(port)) for y, port in zip(results, self.results, strict=True)
            ]

        jaxpr = jaxprs.trace(function, [jaxprs.bare(x.var.aval, _own(x)) for x in self.operands])
        return Call(
            program_of(origin, jaxpr),
            self.domain,
            (),
            tuple(
                tuple(k for k, d in enumerate(x.places) if d is None and x.is_summed)
                for x in self.results
            ),
            tuple(len(x.layout.before) for x in self.operands),
            tuple(len(x.layout.before) for x in self.results),
            backend,
        )

    def run(self, call: Call, args: Sequence[Any]) -> list[Any]:
        """`args` has a value for each of the operands."""
        results = keys.bind(call, list(map(Port.laid_out, self.operands, args)))
        pairs = zip(self.results, results, strict=True)
        placed = ((sharding.placed_as(x.restored(y), x.var.aval), x.var.aval) for x, y in pairs)
        return [sharding.varying_as(y, aval) for y, aval in placed]


def cut_of(flow: Flow, region: Region, order: dict[Step, int]) -> Cut:
    batch, item, results = region.narrowed(), OneItem(), list[Port]()
    own = sorted(region.steps, key=order.__getitem__)
    for step in own:
        item.add(region.cones[step], passages := region.passages(step, batch))
        is_summed = any(x.is_summed for x in passages)
        results += [
            Port(var, tuple(x.outputs[i] for x in passages), is_summed)
            for i, var in enumerate(step.outputs)
            if var in region.exported
        ]
    # JAX gives donated buffers to a function's results in their order.
    results.sort(key=lambda port: flow.returned.get(port.var, len(flow.block.outputs)))
    operands = [Port(*x) for x in item.operands]
    inputs, outputs = ([item.values[x.var, x.places] for x in xs] for xs in (operands, results))
    domain, block = tuple(x.size for x in batch), Block(inputs, item.steps, outputs)
    return Cut(domain, own, list(item.whole), operands, results, block)


def _own(port: Port) -> Shape:
    return port.layout.before + port.layout.after
