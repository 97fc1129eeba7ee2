"""The body of a Pallas call: its passes over the row, its loop and its stores."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxkern.gpu.block import Block
from jaxkern.gpu.folds import Fold
from jaxkern.gpu.lanes import Lanes
from jaxkern.gpu.machine import Machine
from jaxkern.gpu.task import Output
from jaxkern.gpu.tiling import Tiling
from jaxkern.gpu.values import spread
from jaxkern.ir.graph import Node, Shape

T = TypeVar("T")


class Body:
    """Takes the refs of the task's sources and tables, and then of its outputs and scratch."""

    def __init__(self, machine: Machine, tiling: Tiling, in_place: bool, *refs: Any) -> None:
        task = tiling.task
        keys = [*task.sources, *task.tables(), *task.outputs, *task.memory.scratch()]
        self._machine = machine
        self._tiling = tiling
        self._in_place = in_place
        self._refs = dict(zip(keys, refs, strict=True))
        self._outputs = task.outputs
        self._row = [g for g, group in enumerate(tiling.groups) if group.in_row]

    def run(self) -> None:
        program = pl.program_id(0)
        if self._tiling.has_own_tail:
            lax.cond(
                lax.lt(program, np.int32(self._tiling.programs - 1)),
                lambda: self._run_block(Block(self._tiling, program, all_real=True)),
                lambda: self._run_block(Block(self._tiling, program)),
            )
        else:
            self._run_block(Block(self._tiling, program))

    def _run_block(self, block: Block) -> None:
        lanes = Lanes(self._machine, block, self._refs)
        stepped = self._tiling.stepped
        if stepped is None:
            self._in_one_step(lanes, list(self._outputs))
            return
        sources = self._tiling.task.sources.items()
        lanes.values(x for x, shape in sources if stepped not in lanes.block.spanned(shape))
        if stepped in self._row:
            self._along_rows(lanes)
        else:
            self._summing(lanes, stepped)

    def _in_one_step(self, lanes: Lanes, outputs: Sequence[Output]) -> None:
        for each in self._tiling.task.passes:
            for node in each.reductions:
                terms = self._row_terms(lanes, node)
                lanes.known[node] = self._fold(node).finish(terms, self._row)
        self._store(lanes, outputs)

    def _summing(self, lanes: Lanes, stepped: int) -> None:
        """Each lane accumulates by itself, and the lanes are folded once, after the loop."""
        summed = [x for x in self._outputs if stepped in self._tiling.folded(x)]

        def step(inner: Lanes) -> list[Array]:
            # An output may be written over an operand that the sums read.
            sources = self._tiling.task.sources
            inner.values(sources if self._in_place else ())
            self._in_one_step(inner, [x for x in self._outputs if x not in summed])
            return [self._output_terms(inner, x) for x in summed]

        shapes = [self._shape(lanes.block, x) for x in summed]
        totals = self._accumulate(lanes, list(map(self._fold, summed)), shapes, step)
        for output, total in zip(summed, totals, strict=True):
            self._write(
                lanes.block, output, self._fold(output).finish(total, self._tiling.folded(output))
            )

    def _along_rows(self, lanes: Lanes) -> None:
        *reducing, storing = self._tiling.task.passes
        for each in reducing:
            lanes.values(each.before)
            self._sweep(lanes, each.reductions)
        lanes.values(storing.before)
        if rows := [x for x in self._outputs if not x.per_row]:
            self._loop(lanes, lambda inner, _: self._store(inner, rows), None)
        self._store(lanes, [x for x in self._outputs if x.per_row])

    def _sweep(self, lanes: Lanes, reductions: Sequence[Node]) -> None:
        folds = list(map(self._fold, reductions))
        totals = self._accumulate(
            lanes,
            folds,
            [self._tiling.block] * len(folds),
            lambda inner: [self._row_terms(inner, x) for x in reductions],
        )
        for node, fold, total in zip(reductions, folds, totals, strict=True):
            lanes.known[node] = fold.finish(total, self._row)

    def _accumulate(
        self,
        lanes: Lanes,
        folds: Sequence[Fold],
        shapes: Sequence[Shape],
        terms: Callable[[Lanes], Sequence[Array]],
    ) -> list[Array]:
        def step(inner: Lanes, totals: list[Array]) -> list[Array]:
            return list(map(Fold.combine, folds, totals, terms(inner)))

        return self._loop(lanes, step, list(map(Fold.start, folds, shapes)))

    def _loop(self, lanes: Lanes, step: Callable[[Lanes, T], T], start: T) -> T:
        steps = np.int32(max(group.steps for group in self._tiling.groups))
        return lax.fori_loop(
            np.int32(0), steps, lambda i, carry: step(lanes.inside(lanes.block.at(i)), carry), start
        )

    def _row_terms(self, lanes: Lanes, node: Node) -> Array:
        return self._terms(lanes, self._fold(node), node.args[0], self._row)

    def _output_terms(self, lanes: Lanes, output: Output) -> Array:
        return self._terms(lanes, self._fold(output), output.node, self._tiling.folded(output))

    def _terms(self, lanes: Lanes, fold: Fold, node: Node, groups: Sequence[int]) -> Array:
        """A value counts once for each real lane, whether or not it varies along the groups."""
        (x,) = lanes.values([node])
        shape = tuple(self._tiling.block[g] if g in groups else n for g, n in enumerate(x.shape))
        return fold.terms(spread(x, shape), lanes.block.real(groups))

    def _shape(self, block: Block, output: Output) -> Shape:
        groups = {*block.spanned(output.shape), *self._tiling.folded(output)}
        return tuple(n if g in groups else 1 for g, n in enumerate(self._tiling.block))

    def _store(self, lanes: Lanes, outputs: Sequence[Output]) -> None:
        lanes.values(x.node for x in outputs if x.layout)
        outputs = [x for x in outputs if not x.layout]
        values = [
            self._fold(x).finish(self._output_terms(lanes, x), self._tiling.folded(x))
            if x.folded
            else lanes.values([x.node])[0]
            for x in outputs
        ]
        if self._in_place:
            # Several threads may load an element that one of them is about to overwrite.
            self._machine.barrier()
        for output, value in zip(outputs, values, strict=True):
            self._write(lanes.block, output, value)

    def _write(self, block: Block, output: Output, value: Array) -> None:
        ref = self._refs[output]
        offsets = block.partial_offsets(output.shape, self._tiling.folded(output))
        real = block.real(block.spanned(output.shape))
        mask = None if real is None else spread(real, offsets.shape)
        value = spread(self._machine.convert(value, ref.dtype), offsets.shape)
        self._machine.store(ref, offsets, mask, value)

    def _fold(self, x: Node | Output) -> Fold:
        op, node = (x.fold, x.node) if isinstance(x, Output) else (x.attr, x)
        return Fold(self._machine, op, node.dtype)
