"""Expands a program into a graph, or raises `Unsupported` with the cause and the user's line."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from jaxkern.collector import paused_collector
from jaxkern.errors import NotARow, TooLargeForLane, Unsupported
from jaxkern.frontend import accumulators, axes, elements, halves, rows, steps
from jaxkern.frontend.arrays import Array, Filled, Stored
from jaxkern.frontend.batches import Joined
from jaxkern.frontend.elements import from_parts, lane_dtype, own_dtype, part_count, parts
from jaxkern.frontend.program import Argument, Call, Flags, Program, per_program
from jaxkern.frontend.registry import AlongRow
from jaxkern.frontend.scope import Scope, too_long
from jaxkern.frontend.staging import Staging
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.frontend.unrolling import unrolled_size
from jaxkern.frontend.updates import terms_of
from jaxkern.ir.affine import AffineBuilder
from jaxkern.ir.attributes import Part
from jaxkern.ir.builder import MAX_OPERATIONS, Builder, TooLarge
from jaxkern.ir.graph import Graph, Node, Port, Shape
from jaxkern.ir.memory import memory_of
from jaxkern.ir.ops import I32, Op
from jaxkern.ir.passes import varying_nodes
from jaxkern.ir.verify import verify

# Arrays are unrolled up to the first size, or if the compiler would then take seconds longer over
# the graph than XLA does over the program, up to the next.
SMALL_SIZES = (64, 16, 4)
_AMPLE_OPERATIONS, _OPERATIONS_PER_STEP = 8000, 10
# Many nodes turn out to be dead, such as the half of a symmetric matrix that is never read.
_MADE_PER_OPERATION = 2
# What an item in a lane may hold in scratch. A larger one runs alone.
MAX_SCRATCH_BYTES = 8 << 20
# Python's stack bounds how many formulas a read may go through.
_DEEPEST_FORMULA, _DEEPEST_ALONE = 40, 80
# A choice among pieces costs nothing, but each choice inside it multiplies the code.
_MOST_WAYS = 64


def graph_of(call: Call, platform: str, alone: bool = False, joined: Joined | None = None) -> Graph:
    """For an item in each lane, or if it runs `alone`, with nests for the scheduler to place."""
    if joined:
        summed = call.in_blocks(joined.shape).really_summed
    else:
        # Only an item's own array is built in another way when it is summed.
        pairs = zip(call.really_summed, call.program.output_shapes, strict=True)
        summed = tuple(is_summed and bool(shape) for is_summed, shape in pairs)
    row_length = call.row_length if call.axes else None
    return _graph_of(call.program, _Use(row_length, summed, alone, joined), platform)


class _Use(NamedTuple):
    """What a graph depends on of its call."""

    row_length: int | None
    summed: Flags
    alone: bool
    joined: Joined | None


@per_program
@paused_collector()
def _graph_of(program: Program, use: _Use, platform: str) -> Graph:
    with program.settings():
        block = steps.opened(program).copy()
        steps.check(block)
        accumulators.share(block)
        halves.check_bits(block)
        halves.mark_rounding(block)
        if use.joined:
            use.joined.mark(block)
        flags = (*program.row_inputs, *program.row_outputs)
        ports = zip((*block.inputs, *block.outputs), flags, strict=True)
        along = axes.erase_row(block, [x for x, is_row in ports if is_row]) if any(flags) else set()
        graph = _expanded(_Expansion(program, block, along, use), platform)
    if sum(x.op is not Op.CONST for x in graph.every) > MAX_OPERATIONS:
        raise TooLarge
    verify(graph)
    storages = memory_of(graph).scratch()
    if not use.alone and sum(x.size * x.dtype.itemsize for x in storages) > MAX_SCRATCH_BYTES:
        raise TooLargeForLane
    return graph


def _expanded(expansion: "_Expansion", platform: str) -> Graph:
    """Once, unless the estimate of its size proves far too low."""
    block = expansion.block
    sizes: Sequence[int] = SMALL_SIZES
    ample = _AMPLE_OPERATIONS + _OPERATIONS_PER_STEP * sum(1 for _ in block.every_step())
    while (estimate := unrolled_size(block, sizes[0])) > ample:
        # Loops are slower, so they must save much.
        if unrolled_size(block, sizes[-1]) > estimate * 2 // 3:
            break
        sizes = sizes[1:]
    if estimate > MAX_OPERATIONS:
        raise TooLarge
    for small in sizes[:-1]:
        with contextlib.suppress(TooLarge):
            return expansion.graph(small, platform, min(5 * max(ample, estimate), MAX_OPERATIONS))
    return expansion.graph(sizes[-1], platform, MAX_OPERATIONS)


class _Expansion:
    def __init__(
        self, program: Program, block: Block, along_row: Collection[Step], use: _Use
    ) -> None:
        def ports(arguments: Sequence[Argument]) -> tuple[Port, ...]:
            has_row = use.row_length is not None
            return tuple(
                Port(own_dtype(x.dtype), has_row and not x.is_row, x.shape) for x in arguments
            )

        self.block = block
        self._along_row = along_row
        self._row_length, self._summed, self._alone, self._joined = use
        self._repeats = program.repeats
        self._inputs, self._outputs = ports(program.operands), ports(program.results)
        if self._joined:
            # Together they have an array where each has a scalar.
            self._outputs = tuple(Port(x.dtype, shape=x.shape or (1,)) for x in self._outputs)
        self._entrywise = program.entrywise
        self._rows = set(compress(block.inputs, program.row_inputs))
        self._own_results = list(compress(block.outputs, (not x for x in program.row_outputs)))

    def graph(self, small: int, platform: str, most: int) -> Graph:
        may_stop = any(x.name == steps.CALLBACK for x in self.block.every_step())
        b = (AffineBuilder if self._alone else Builder)(_MADE_PER_OPERATION * most, may_stop)
        modes = self._alone, bool(self._joined), self._repeats
        scope = Scope(b, b.true, small, self._row_length, platform, self._run, *modes)
        ports = iter(range(len(self._inputs)))
        values = scope.run(self.block, [self._operand(scope, ports, x) for x in self.block.inputs])
        if any(x.row is not None for x in self._own_results):
            raise rows.moves_row()
        if self._entrywise:
            values = [Filled((), x.dtype, entry) for x in values for entry in x.entries()]
        if self._joined:
            values = [x if x.shape else Filled((1,), x.dtype, x.at(())) for x in values]
        results = [self._result(scope, i, x) for i, x in enumerate(values)]
        graph = Graph(self._inputs, self._outputs, tuple(results))
        if self._row_length is not None:
            results = self._once_per_row(scope, graph)
        elif any(port.shape for port in self._outputs):
            results = self._only_written(scope, graph, values)
        is_same = tuple(results) == graph.results
        return graph if is_same else Graph(self._inputs, self._outputs, tuple(results))

    def _operand(self, scope: Scope, ports: Iterator[int], var: Var) -> Array:
        def nodes(shape: Shape) -> list[Node]:
            i, lane, count = next(ports), lane_dtype(var.dtype), part_count(var.dtype)
            return [
                scope.b.node(Op.INPUT, lane, attr=Part(i, p), shape=shape) for p in range(count)
            ]

        if var in self._rows or not (shape := var.aval.shape):
            return Filled(var.shape, var.dtype, from_parts(nodes(())))
        if not self._entrywise:
            return rows.erased(scope, var, Stored(scope.b, var.dtype, nodes(shape)))
        entries = [from_parts(nodes(())) for _ in np.ndindex(shape)]
        return rows.erased(scope, var, scope.unrolled(Var(shape, var.dtype), entries))

    def _result(self, scope: Scope, i: int, x: Array) -> tuple[Node, ...]:
        if not self._outputs[i].shape:
            return tuple(_unrounded(node, x.dtype) for node in parts(x.entries()[0]))
        if not self._summed[i]:
            # Each entry of a sum over joined items must be stored once, and never read.
            is_total = self._joined and self._joined.summed[i]
            return self._copied(scope, i, x) if is_total else scope.stored(x).buffers
        terms = terms_of(x)
        if terms is None and isinstance(x, Stored) and x.is_scratch:
            return x.buffers
        return self._copied(scope, i, x)

    def _copied(self, scope: Scope, i: int, x: Array) -> tuple[Node, ...]:
        """The result, in buffers that nothing else uses."""
        b, terms = scope.b, terms_of(x) if self._summed[i] else None
        start, op = (Op.ZEROS, Op.ACCUMULATE) if self._summed[i] else (Op.EMPTY, Op.STORE)
        # Equal results would be one node, but each needs an output of its own.
        buffers = [b.fresh(start, lane_dtype(x.dtype), x.shape) for _ in range(part_count(x.dtype))]
        for writes in terms or [scope.whole(x)]:
            buffers = scope.write(op, buffers, writes, b.true)
        return tuple(buffers)

    def _only_written(
        self, scope: Scope, graph: Graph, values: Sequence[Array]
    ) -> list[tuple[Node, ...]]:
        # An item alone can read an array where it lies, unless a loop would lay it out otherwise.
        ports = zip(graph.outputs, graph.results, self._summed, strict=True)
        plain = (x for port, (x, *_), is_summed in ports if port.dtype == x.dtype and not is_summed)
        readable = [x for x in plain if self._alone and _is_made_at_once(x)]
        written, results = memory_of(graph).only_written(graph, readable), list(graph.results)
        for i, buffers in enumerate(results):
            op = Op.ACCUMULATE if self._summed[i] else Op.STORE
            if buffers[0].shape and not all(written.get(x) is op for x in buffers):
                # An array that is in scratch anyway is copied from there.
                is_cheap = not values[i].cost and not isinstance(values[i], Stored)
                source = values[i] if is_cheap else Stored(scope.b, values[i].dtype, buffers)
                results[i] = self._copied(scope, i, source)
        return results

    def _once_per_row(self, scope: Scope, graph: Graph) -> list[tuple[Node, ...]]:
        """A loop that carries a row runs for each element, and so do its other carries."""
        varying = varying_nodes(graph)
        return [
            parts(rows.pick(scope, from_parts(nodes), 0))
            if port.per_row and not varying.isdisjoint(nodes)
            else nodes
            for port, nodes in zip(graph.outputs, graph.results, strict=True)
        ]

    def _run(self, scope: Scope, block: Block, args: Sequence[Array]) -> list[Array]:
        values = {var: x.joined(var.items) for var, x in zip(block.inputs, args, strict=True)}

        def read(var: Var) -> Array:
            if var not in values:
                values[var] = rows.erased(scope, var, scope.constant(var.value, var.dtype))
            return values[var]

        staging = Staging(scope, block, values)
        for i, step in enumerate(block.steps):
            try:
                staging.before(i, step)
                results = self._step(scope, step, list(map(read, step.inputs)))
                for var, x in zip(step.outputs, results, strict=True):
                    values[var] = _finished(
                        scope, var, x.joined(var.items), block.readings.get(var, 0)
                    )
                staging.after(step)
            except Unsupported as error:
                error.line = error.line or step.line()
                raise
        return list(map(read, block.outputs))

    def _step(self, scope: Scope, step: Step, args: Sequence[Array]) -> list[Array]:
        assert step.rule
        if step not in self._along_row or step.rule.along_row is AlongRow.REDUCES:
            return _by_rule(scope, step, args)
        if step.rule.along_row is AlongRow.PULLS:
            return rows.pull(scope, step, args, _by_rule, self._varies)
        raise NotARow(f"it uses {step.name} along the row")

    def _varies(self, node: Node) -> bool:
        is_input = node.op is Op.INPUT and not self._inputs[node.attr.port].per_row
        return is_input or node.op is Op.INDEX


def _is_made_at_once(x: Node) -> bool:
    while x.op is Op.GET and x.args[0].op is Op.NEST:
        x = x.args[0].args[1 + x.attr]
    return x.op is Op.EMPTY


def _by_rule(scope: Scope, step: Step, args: Sequence[Array]) -> list[Array]:
    assert step.rule
    assert step.rule.expand
    sizes = [int(np.prod(x.shape, dtype=object)) for x in step.outputs]
    if max(sizes, default=0) > np.iinfo(I32).max:
        raise too_long(max(sizes))
    is_void = all(
        not n or x.dtype == jax.dtypes.float0 for n, x in zip(sizes, step.outputs, strict=True)
    )
    if is_void and not step.bodies and step.name != steps.CALLBACK:
        return [scope.filled(x, 0) for x in step.outputs]
    results = step.rule.expand(scope, step, *args)
    return [results] if isinstance(results, Array) else list(results)


def _finished(scope: Scope, var: Var, x: Array, readings: int) -> Array:
    if var.rounds:
        wide = x
        x = scope.array(var, lambda i: elements.rounded(scope.b, wide.at(i), var.dtype), 4)  # type: ignore[arg-type]
    if x.depth > (_DEEPEST_ALONE if scope.alone else _DEEPEST_FORMULA) or x.ways > _MOST_WAYS:
        return scope.settled(x)
    return scope.reusable(x, readings) if readings > 1 else x


def _unrounded(node: Node, dtype: np.dtype) -> Node:
    """A store rounds to its half type by itself, after any sum over broadcast axes."""
    rounds = node.op is Op.FROM_HALF and node.args[0].op is Op.TO_HALF
    return node.args[0].args[0] if rounds and node.attr == node.args[0].attr == dtype else node
