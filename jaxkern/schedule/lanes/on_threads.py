"""How a GPU's threads make a sweep: over elements that they hold, or in a loop that loads them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from jaxkern.ir.code import Code
from jaxkern.ir.graph import Node, dependents, ordered
from jaxkern.ir.loops import Barrier, Kernel, Kind, Store, Use, Value, is_varying
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import U32, Op, identity
from jaxkern.ir.passes import Pass
from jaxkern.schedule import arguments
from jaxkern.schedule.lanes import folds
from jaxkern.schedule.lanes.elements import Element, Places, may_diverge
from jaxkern.schedule.lanes.positions import Leftovers, Positions, Slot
from jaxkern.schedule.lanes.staging import Staged
from jaxkern.schedule.lanes.sweeps import sweep
from jaxkern.schedule.lanes.tiling import Tiling
from jaxkern.schedule.stages import Stage
from jaxkern.schedule.target import ThreadTarget
from jaxkern.schedule.task import Array, Output


@dataclasses.dataclass(frozen=True)
class _Fold:
    """One total that a thread has a share in: a node over some groups, at a slot of the others."""

    node: Node
    op: Op
    groups: tuple[int, ...]
    slot: Slot


Elements = Mapping[Slot, Element]
Totals = Mapping[_Fold, Value]
# What to store at some offsets, under each mask.
Stores = dict[Value | None, dict[Offset, Value]]


def assign_threads(tiling: Tiling, target: ThreadTarget) -> Stage:
    code, task, count = Code(), tiling.task, tiling.blocks * tiling.active
    partials = {x: tiling.partials(x) for x in task.outputs}
    buffers = arguments.of_all_items(task, partials)
    scratch = {x: arguments.flat_buffer(x.dtype, x.size * count, Use.WRITE) for x in tiling.spilled}
    places = Places(buffers, Staged(tiling, target), scratch)
    with (
        code.loop(Kind.BLOCKS, code.const(tiling.blocks, U32)) as block,
        code.loop(Kind.THREADS, code.const(tiling.threads, U32)) as thread,
    ):
        _Thread(Positions(code, tiling, block, thread), places, target).run()
    kernel = Kernel(arguments.on_gpu(buffers, scratch.values()), code.body)
    return Stage(task, kernel, buffers, partials)


class _Thread:
    def __init__(self, positions: Positions, places: Places, target: ThreadTarget) -> None:
        self._start, self._places, self._target = positions, places, target
        self._code, self._tiling = positions.code, positions.tiling
        self._task = self._tiling.task
        self._all = range(len(self._tiling.groups))
        self._rows = tuple(self._tiling.rows)
        self._batch = [g for g in self._all if g not in self._rows]
        self._varying = dependents(ordered(_nodes_of(self._task.outputs)), self._differs)

    def _differs(self, node: Node) -> bool:
        if node in self._task.sources:
            return math.prod(self._task.sources[node][0].layout.domain) > 1 or node.op is Op.REDUCE
        has_diverged = node.op is Op.GET and may_diverge(node.args[0])
        return has_diverged or node.is_scratch or node.op in (Op.INDEX, Op.REDUCE)

    def run(self) -> None:
        start, stepped, outputs = self._start, self._tiling.stepped, self._task.outputs
        if not self._task.is_cooperative:
            self._alone()
        elif stepped is None:
            self._in_one_step(start, outputs)
        elif stepped in self._rows:
            sweep(_Looped(self, start), self._task.passes, outputs)
        else:
            summed = [x for x in outputs if stepped in self._tiling.folded(x)]
            others = [x for x in outputs if x not in summed]
            wanted = self._folds_of(summed)
            shares = self.accumulate(wanted, lambda at: self._in_one_step(at, others))
            self.store(start, {}, summed, self._finish(shares))

    def _alone(self) -> None:
        """A thread past the end does nothing."""
        start, code, (group,) = self._start, self._code, self._tiling.groups

        def step(at: Positions) -> None:
            with code.only_if(at.real([0], (0,))):
                self._in_one_step(at, self._task.outputs)

        staged, buffers = self._places.staged, self._places.buffers
        staged.allocate(code)
        staged.move(code, start.block, start.thread, buffers, inwards=True)
        self.each_step(step)
        staged.move(code, start.block, start.thread, buffers, inwards=False)
        if group.size % group.vector:
            leftovers = Leftovers(code, self._tiling, start.block, start.thread)
            with code.only_if(leftovers.is_taken):
                self._in_one_step(leftovers, self._task.outputs)

    def _in_one_step(self, at: Positions, outputs: Sequence[Output]) -> Elements:
        sweep(held := _Held(self, at), self._task.passes, outputs)
        return held.elements

    def each_step(self, step: Callable[[Positions], object]) -> None:
        if (g := self._tiling.stepped) is None:
            step(self._start)
            return
        with self._code.loop(Kind.SERIAL, self._code.const(self._tiling.groups[g].steps, U32)) as i:
            step(self._start.at(i))

    def row_elements(self, at: Positions) -> Elements:
        """For what is computed once for each of the thread's rows."""
        rows = {x: Element(at, x, self._places, self._varying) for x in at.slots(self._batch)}
        self._load(at, rows, {x for each in self._task.passes for x in each.before})
        return rows

    def elements(self, at: Positions, rows: Elements, roots: Sequence[Node]) -> Elements:
        """All loads come first, to be in flight together and to precede any store over them."""
        elements = {}
        for slot in at.slots(self._all):
            row = rows.get(tuple(0 if g in self._rows else n for g, n in enumerate(slot)))
            elements[slot] = Element(at, slot, self._places, self._varying, row)
        known = next(iter(elements.values())).known

        def is_given(x: Node) -> bool:
            return x in known or x in self._task.sources

        read = {*roots, *(x for node in ordered(roots, is_given) for x in node.args)}
        self._load(at, elements, {x for x in read if x not in known})
        return elements

    def _load(self, at: Positions, elements: Elements, wanted: Collection[Node]) -> None:
        parts: dict[Array, dict[int, Node]] = {}
        for node, (array, part) in self._task.sources.items():
            if node in wanted and not node.shape:
                parts.setdefault(array, {})[part] = node
        for array, nodes in parts.items():
            buffer = self._places.buffers[array]
            starts = {x: at.offset(array.layout.domain, x) * buffer.parts for x in elements}
            offsets = dict.fromkeys(x + k for x in starts.values() for k in range(buffer.parts))
            values = {x: self._code.load(buffer, x, is_varying(x)) for x in offsets}
            for slot, start in starts.items():
                elements[slot].known.update((x, values[start + part]) for part, x in nodes.items())

    def row_totals(
        self, each: Pass, rows: Elements, shares: Callable[[Sequence[_Fold]], Totals]
    ) -> list[list[Value]]:
        def fold(x: Node, slot: Slot) -> _Fold:
            return _Fold(x.args[0], x.attr, self._rows, slot)

        totals = self._finish(shares([fold(x, slot) for x in each.reductions for slot in rows]))
        return [[totals[fold(x, slot)] for x in each.reductions] for slot in rows]

    def store_folded(self, at: Positions, elements: Elements, outputs: Sequence[Output]) -> None:
        shares = self.shares(at, elements, self._folds_of(outputs))
        self.store(at, elements, outputs, self._finish(shares))

    def _folds_of(self, outputs: Sequence[Output]) -> list[_Fold]:
        return [
            self._fold(output, node, slot)
            for output in outputs
            if output.folded
            for slot in self._start.slots(self._tiling.spanned(output.array.layout.domain))
            for node in output.nodes
        ]

    def _fold(self, output: Output, node: Node, slot: Slot) -> _Fold:
        return _Fold(node, output.fold, tuple(self._tiling.folded(output)), slot)

    def shares(
        self,
        at: Positions,
        elements: Elements,
        wanted: Sequence[_Fold],
        earlier: Sequence[Value] = (),
    ) -> Totals:
        """A value counts once for each real slot, whether or not it varies along the groups."""
        code, shares = self._code, {}
        for fold, start in zip(wanted, earlier or self._identities(wanted), strict=True):
            neutral = identity(fold.op, fold.node.dtype)
            terms = [
                code.where(at.real(fold.groups, x), elements[x].values([fold.node])[0], neutral)
                for x in at.slots(fold.groups, fold.slot)
            ]
            share = folds.combined(code, fold.op, terms)
            shares[fold] = code.op(fold.op, share.dtype, start, share)
        return shares

    def _identities(self, wanted: Sequence[_Fold]) -> list[Value]:
        return [self._code.const(identity(x.op, x.node.dtype), x.node.dtype) for x in wanted]

    def accumulate(self, wanted: Sequence[_Fold], step: Callable[[Positions], Elements]) -> Totals:
        """Each thread accumulates by itself, so that threads meet once, after the loop."""
        wanted = list(dict.fromkeys(wanted))

        def turn(i: Value, *earlier: Value) -> list[Value]:
            at = self._start.at(i)
            return list(self.shares(at, step(at), wanted, earlier).values())

        steps = self._code.const(max(x.steps for x in self._tiling.groups), U32)
        finals = self._code.carrying(steps, self._identities(wanted), [True] * len(wanted), turn)
        return dict(zip(wanted, finals, strict=True))

    def _finish(self, shares: Totals) -> Totals:
        start = self._start
        parts = [folds.Share(x.op, value, start.bits(x.groups)) for x, value in shares.items()]
        values = folds.totals(self._code, parts, start.thread, self._tiling.threads, self._target)
        return dict(zip(shares, values, strict=True))

    def store(
        self, at: Positions, elements: Elements, outputs: Sequence[Output], totals: Totals
    ) -> None:
        for element in elements.values():
            element.values([x for y in outputs if y.array.has_items for x in y.nodes])
        stores = {
            x: self._stores(at, elements, x, totals) for x in outputs if not x.array.has_items
        }
        if self._task.is_cooperative and any(map(self._overwrites_shared_operand, stores)):
            self._code.add(Barrier())
        for output, masked in stores.items():
            for mask, values in masked.items():
                with self._code.only_if(mask):
                    for offset, value in values.items():
                        self._code.add(Store((value,), self._places.buffers[output.array], offset))

    def _overwrites_shared_operand(self, output: Output) -> bool:
        """Whether one thread writes over an element that others must have loaded first."""
        is_update = self._places.buffers[output.array].use is Use.UPDATE
        return is_update and bool(self._start.bits(self._lacked(output)))

    def _lacked(self, output: Output) -> list[int]:
        return [g for g in self._all if g not in self._tiling.spanned(output.array.layout.domain)]

    def _stores(self, at: Positions, elements: Elements, output: Output, totals: Totals) -> Stores:
        shape, parts = output.array.layout.domain, len(output.nodes)
        spanned = self._tiling.spanned(shape)
        copy = at.copy_of(math.prod(shape), self._tiling.folded(output))
        stores: Stores = {}
        for slot in at.slots(spanned):
            if output.folded:
                values = [totals[self._fold(output, x, slot)] for x in output.nodes]
            else:
                values = elements[slot].values(output.nodes)
            mask = None
            if self._task.is_cooperative:
                mask = self._code.all_of(at.real(spanned, slot), at.leads(self._lacked(output)))
            start = (at.offset(shape, slot) + copy) * parts
            stores.setdefault(mask, {}).update((start + i, x) for i, x in enumerate(values))
        return stores


def _nodes_of(outputs: Sequence[Output]) -> list[Node]:
    return [x for output in outputs for x in output.nodes]


class _Held:
    """All of a thread's elements are in its registers, from the first sweep to the last."""

    def __init__(self, thread: _Thread, at: Positions) -> None:
        task, self._thread, self._at = at.tiling.task, thread, at
        self._rows = thread.row_elements(at) if task.passes else {}
        self.rows = list(self._rows.values())
        self.elements = thread.elements(at, self._rows, _nodes_of(task.outputs))

    def reduce(self, each: Pass) -> list[list[Value]]:
        shares = functools.partial(self._thread.shares, self._at, self.elements)
        return self._thread.row_totals(each, self._rows, shares)

    def store_elements(self, outputs: Sequence[Output]) -> None:
        self._thread.store_folded(self._at, self.elements, outputs)

    store_rows = store_elements


class _Looped:
    """Each sweep is a loop, which loads its elements again."""

    def __init__(self, thread: _Thread, start: Positions) -> None:
        self._thread, self._start, self._rows = thread, start, thread.row_elements(start)
        self.rows = list(self._rows.values())

    def _loading(self, roots: Sequence[Node]) -> Callable[[Positions], Elements]:
        return lambda at: self._thread.elements(at, self._rows, roots)

    def reduce(self, each: Pass) -> list[list[Value]]:
        step = self._loading([x.args[0] for x in each.reductions])
        shares = functools.partial(self._thread.accumulate, step=step)
        return self._thread.row_totals(each, self._rows, shares)

    def store_elements(self, outputs: Sequence[Output]) -> None:
        thread, step = self._thread, self._loading(_nodes_of(outputs))
        thread.each_step(lambda at: thread.store(at, step(at), outputs, {}))

    def store_rows(self, outputs: Sequence[Output]) -> None:
        self._thread.store(self._start, self._rows, outputs, {})
