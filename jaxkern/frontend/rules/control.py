"""Loops and branches, for each lane by itself."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import InsideLoop
from jaxkern.frontend import axes, counters, elements, merging, unrolling
from jaxkern.frontend.arrays import Array, Stored
from jaxkern.frontend.carries import held, packed, unpacked, updates
from jaxkern.frontend.elements import parts
from jaxkern.frontend.folding import any_of
from jaxkern.frontend.passages import Axis
from jaxkern.frontend.registry import Rule, register
from jaxkern.frontend.rules.elementwise import cost_of
from jaxkern.frontend.rules.moves import stacked
from jaxkern.frontend.scope import NEIGHBOURS, Scope
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.frontend.updates import Writes
from jaxkern.ir import indices
from jaxkern.ir.graph import GUESSED_STEPS, Node, cost, flattened
from jaxkern.ir.indices import Index, Position
from jaxkern.ir.ops import I32, I64, Op
from jaxkern.ir.passes import MAX_PASSES
from jaxkern.jaxprs import compat

# A branch cheaper than this is not worth a test that may be mispredicted.
_WORTH_SKIPPING = 24
# Up to this cost, a step's loads and stores take longer than its maths.
_CHEAP_STEP = 24

Flows = Iterator[tuple[Var, Sequence[Var]]]


def _while(scope: Scope, step: Step, *args: Array) -> list[Array]:
    b, (test, body) = scope.b, step.bodies
    split, carried = _while_counts(step)
    constants = list(map(scope.invariant, args[:carried]))
    start = held(scope, args[carried:], body, body.inputs[carried - split :])
    known = counters.counters_of(b, body, carried - split, start)
    if count := counters.steps_of_while(b, test, constants[:split], known):
        return _counted_while(scope, body, count, known, constants[split:], start)
    # Under jax.vmap the test is an array, and each of its entries has a part of each carry.
    flags = test.outputs[0]
    is_batched = math.prod(flags.shape) != 1

    def holds(carry: Sequence[Array], active: Node) -> Array:
        return scope.run(test, [*constants[:split], *carry], active)[0]

    def runs(carry: Sequence[Array], active: Node) -> Node:
        return b(Op.AND, active, any_of(scope, holds(carry, active)))

    def where_held(held: Array, new: Array, old: Array) -> Array:
        def entry(i: Index) -> elements.Element:
            return elements.choose(b, parts(held.at(i[: flags.ndim]))[0], new.at(i), old.at(i))

        return scope.array(old, entry)

    def frozen(running: Node, new: Array, old: Array, result: Var) -> Array:
        """A carry that nothing reads after the loop may go on changing in finished lanes."""
        if not isinstance(old, Stored):
            return merging.either(scope, running, new, old) if result.is_read else new
        if any(updates([new], [old], running)):
            return new
        return Stored(b, old.dtype, scope.write(Op.STORE, old.buffers, scope.whole(new), running))

    def advance(running: Node, nodes: list[Node]) -> list[Node]:
        kept = unpacked(scope, nodes, first)
        kept, unfrozen = kept[: len(start)], iter(kept[len(start) :])
        old = [next(unfrozen) if flag else x for x, flag in zip(kept, counts, strict=True)]
        new = scope.run(body, [*constants[split:], *old], running)
        if is_batched:
            going = scope.reusable(holds(old, running))
            new = list(map(functools.partial(where_held, going), new, old))
        following = list(map(functools.partial(frozen, running), new, kept, step.outputs))
        # The test reads the unfrozen entries, which keeps the selects off the critical path.
        tested = [y if isinstance(y, Stored) else x for x, y in zip(new, following, strict=True)]
        return [runs(tested, running), *packed(scope, [*following, *compress(new, counts)], first)]

    def advance_alone(_: Node, nodes: list[Node]) -> list[Node]:
        old = unpacked(scope, nodes, start)
        new = scope.run(body, [*constants[split:], *old], entered)
        if is_batched:
            going = scope.reusable(holds(old, entered))
            new = list(map(functools.partial(where_held, going), new, old))
        following = packed(scope.replace(active=entered), new, start)
        return [runs(unpacked(scope, following, start), entered), *following]

    if scope.skips:
        entered = runs(start, scope.active)
        final = b.while_loop(entered, packed(scope, start, start), advance_alone)
        return unpacked(scope, final, start)
    # The body has its own copy of each counter, which goes on in finished lanes. All lanes then
    # share it, and what it indexes is one plain access.
    counts = [x.dtype.kind == "i" and x.shape == () and x.is_read for x in step.outputs]
    first = [*start, *compress(start, counts)]
    final = b.while_loop(runs(start, scope.active), packed(scope, first, first), advance)
    return unpacked(scope, final, start)


def _counted_while(
    scope: Scope,
    body: Block,
    count: Node,
    known: dict[int, counters.Counter],
    constants: Sequence[Array],
    start: Sequence[Array],
) -> list[Array]:
    b = scope.b

    def advance(i: Node, nodes: list[Node]) -> list[Node]:
        old = counters.counted(b, unpacked(scope, nodes, start), known, i)
        return packed(scope, scope.run(body, [*constants, *old]), start)

    # XLA's price for it is a guess, so the kernel's must be the same one.
    first = packed(scope, start, start)
    nodes = b.for_loop(scope.count(count), first, advance, guess=GUESSED_STEPS)
    return unpacked(scope, nodes, start)


def _while_counts(step: Step) -> tuple[int, int]:
    """Where the body's constants start among the operands, and where the carries do."""
    return step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]


def _while_flows(step: Step) -> Flows:
    (test, body), (split, carried) = step.bodies, _while_counts(step)
    constants = (*test.inputs[:split], *body.inputs[: carried - split])
    yield from ((inner, [outer]) for inner, outer in zip(constants, step.inputs, strict=False))
    for carries in (test.inputs[split:], body.inputs[carried - split :], step.outputs):
        sources = zip(step.inputs[carried:], body.outputs, strict=True)
        yield from zip(carries, sources, strict=True)


def _while_links(step: Step) -> Iterator[list[Axis]]:
    yield from _linked(_while_flows(step))
    flags = step.bodies[0].outputs[0]
    yield from ([(x, d) for x in (flags, *step.outputs)] for d in range(flags.ndim))


def _scan(scope: Scope, step: Step, *args: Array) -> list[Array]:
    length, (constants, _) = step.params["length"], compat.scan_counts(step.params)
    args = (*map(scope.invariant, args[:constants]), *args[constants:])
    if unrolling.unrolls_scan(step, scope.small):
        return _unrolled_scan(scope, step, args)
    if scope.row_length is None or length >= MAX_PASSES // 4:
        return _scan_loop(scope, step, args)
    # Unrolled, each step's reductions are a pass over the row.
    with contextlib.suppress(InsideLoop):
        return _scan_loop(scope, step, args)
    return _unrolled_scan(scope, step, args)


def _scan_step(
    scope: Scope, step: Step, args: Sequence[Array], carry: Sequence[Array], i: Position
) -> tuple[list[Array], list[Array]]:
    """The next carries and the outputs, for the inputs at `i`."""
    (body,), (constants, carries) = step.bodies, compat.scan_counts(step.params)
    pairs = zip(body.inputs[constants + carries :], args[constants + carries :], strict=True)
    inputs = [scope.view(var, x, lambda index: (i, *index)) for var, x in pairs]
    results = scope.run(body, [*args[:constants], *carry, *inputs])
    return results[:carries], results[carries:]


def _unrolled_scan(scope: Scope, step: Step, args: Sequence[Array]) -> list[Array]:
    length, (constants, carries) = step.params["length"], compat.scan_counts(step.params)
    carry, outputs = list(args[constants : constants + carries]), {}
    for i in range(length)[:: -1 if step.params["reverse"] else 1]:
        carry, outputs[i] = _scan_step(scope, step, args, carry, i)
        carry = list(map(scope.reusable, carry))
    return carry + [
        stacked(scope, y, [outputs[i][k] for i in range(length)], 0)
        if math.prod(y.shape)
        else scope.filled(y, 0)
        for k, y in enumerate(step.outputs[carries:])
    ]


def _steps_in_a_turn(scope: Scope, step: Step, args: Sequence[Array]) -> int:
    """Cheap steps go several at a time, so that their entries are read and written together."""
    inputs, _ = _scan_arrays(step)
    is_read = any(
        isinstance(x, Stored) and x.buffers[0].op is Op.INPUT and math.prod(piece.shape) == 1
        for x, (_, piece) in zip(args[len(args) - len(inputs) :], inputs, strict=True)
    )
    is_written = any(math.prod(piece.shape) == 1 for _, piece in _scan_arrays(step)[1])
    (body,) = step.bodies
    is_cheap = cost_of(body) <= _CHEAP_STEP and unrolling.work(body) <= scope.small // 2
    is_long = step.params["length"] >= 4 * NEIGHBOURS
    return (
        NEIGHBOURS
        if (is_read or is_written)
        and is_cheap
        and is_long
        and not (scope.row_length or scope.alone)
        else 1
    )


def _at(scope: Scope, i: Position, y: Array) -> Writes:
    return scope.writes(y.shape, lambda index: ((i, *index), scope.b.true, y.at(index)), y.cost)


def _scan_loop(scope: Scope, step: Step, args: Sequence[Array]) -> list[Array]:
    b, length, (constants, carries) = (
        scope.b,
        step.params["length"],
        compat.scan_counts(step.params),
    )
    (body,), places = step.bodies, slice(constants, constants + carries)
    start = held(scope, args[places], body, body.inputs[places])
    first, outputs = packed(scope, start, start), step.outputs[carries:]
    known = counters.counters_of(b, body, constants, start)
    empty = [scope.buffers(Op.EMPTY, y) for y in outputs]
    reverse = step.params["reverse"]

    def buffers_in(nodes: Sequence[Node]) -> list[list[Node]]:
        rest = iter(nodes[len(first) :])
        return [[next(rest) for _ in buffers] for buffers in empty]

    def steps_from(low: Position, taken: Position, count: int, nodes: Sequence[Node]) -> list[Node]:
        """Those whose inputs lie from `low` on. Their outputs are stored in the order of memory."""
        carry = counters.counted(b, unpacked(scope, nodes, start), known, taken)
        places, results = [indices.plus(b, low, k) for k in range(count)], {}
        for i in places[:: -1 if reverse else 1]:
            carry, results[i] = _scan_step(scope, step, args, carry, i)
        following = packed(scope, carry, start)
        for k, buffers in enumerate(buffers_in(nodes)):
            for i in places:
                buffers = scope.write(Op.STORE, buffers, _at(scope, i, results[i][k]), b.true)
            following += buffers
        return following

    def loop(done: int, turns: int, count: int, nodes: Sequence[Node]) -> list[Node]:
        def advance(counter: Node, nodes: list[Node]) -> list[Node]:
            passed = indices.times(b, counter, count)
            low = (
                indices.minus(b, length - done - count, passed)
                if reverse
                else indices.plus(b, passed, done)
            )
            return steps_from(low, indices.plus(b, passed, done), count, nodes)

        steps = b.const(turns, I32 if length <= np.iinfo(I32).max else I64)
        return b.for_loop(scope.count(steps), nodes, advance)

    width = _steps_in_a_turn(scope, step, args)
    turns, left = divmod(length, width)
    final = loop(0, turns, width, [*first, *(x for buffers in empty for x in buffers)])
    final = loop(length - left, left, 1, final)
    given = zip(outputs, buffers_in(final), strict=True)
    return unpacked(scope, final, start) + [Stored(b, y.dtype, buffers) for y, buffers in given]


def _scan_carries(step: Step) -> Flows:
    (body,), (constants, carries) = step.bodies, compat.scan_counts(step.params)
    yield from (
        (inner, [outer]) for inner, outer in zip(body.inputs[:constants], step.inputs, strict=False)
    )
    for variables in (body.inputs[constants:], step.outputs):
        sources = zip(step.inputs[constants:], body.outputs[:carries], strict=False)
        yield from zip(variables, sources, strict=False)


def _scan_arrays(step: Step) -> tuple[list[tuple[Var, Var]], list[tuple[Var, Var]]]:
    """The inputs and the outputs, each with the piece of it that a step has."""
    (body,), (constants, carries) = step.bodies, compat.scan_counts(step.params)
    inputs = list(zip(step.inputs, body.inputs, strict=True))[constants + carries :]
    return inputs, list(zip(step.outputs, body.outputs, strict=True))[carries:]


def _scan_flows(step: Step) -> Flows:
    inputs, outputs = _scan_arrays(step)
    yield from _scan_carries(step)
    yield from ((piece, [whole]) for whole, piece in inputs)
    yield from ((whole, [piece]) for whole, piece in outputs)


def _scan_links(step: Step) -> Iterator[list[Axis]]:
    inputs, outputs = _scan_arrays(step)
    yield from _linked(_scan_carries(step))
    yield from (link for pair in inputs + outputs for link in axes.axes_besides(0, *pair))


def _branch(scope: Scope, block: Block, taken: Node, args: Sequence[Array]) -> list[Array]:
    """The results of one branch, which is skipped if it is costly and no lane takes it."""
    b, taken = scope.b, scope.b(Op.AND, scope.active, taken)
    mark, earlier = b.mark(), b.stopped
    values = scope.run(block, args, taken)
    if scope.alone and taken.op is not Op.CONST:
        # As a formula, it would be computed outside the branch.
        values = [x if x in args else scope.replace(active=taken).reusable(x) for x in values]
    if taken.op is Op.CONST or not all(map(scope.is_unrolled, values)):
        return values
    like = [scope.filled(x, 0) for x in values]
    results = [*packed(scope, values, like), b.stopped]
    inner = b.branch(mark, results)
    uses_scratch = any(x.is_scratch for node in flattened(inner) for x in (node, *node.args))
    # In a row kernel, what is worked out once for the row must not join a sweep.
    uses_row = any(x.op is Op.REDUCE for node in inner for x in node.args)
    has_nests = any(x.op is Op.NEST for x in flattened(inner))
    if uses_scratch or uses_row or has_nests or cost(inner) < _WORTH_SKIPPING:
        return values
    *results, stops = b.when(taken, inner, results)
    b.stopped = b(Op.OR, earlier, stops)
    return unpacked(scope, results, like)


def _cond(scope: Scope, step: Step, index: Array, *args: Array) -> list[Array]:
    """A branch that updates a buffer hands it to the next, as no lane takes them both."""
    b, which, last = scope.b, index.item(), len(step.bodies) - 1
    merged: list[Array] = []
    operands = list(args)
    handed: dict[int, int] = {}
    for i, block in enumerate(step.bodies):
        beyond = elements.reaches(b, which, i + 1) if i < last else b.false
        reached = elements.reaches(b, which, i) if i else b.true
        if (taken := b(Op.AND, reached, b(Op.NOT, beyond))) is b.false:
            continue
        results = _branch(scope, block, taken, operands)
        for k, (new, updated) in enumerate(
            zip(results, updates(results, operands, taken), strict=True)
        ):
            if not merged and updated and updated[0] not in handed.values():
                handed[k] = updated[0]
            if handed.get(k) in updated:
                operands[handed[k]] = new
            elif merged:
                handed.pop(k, None)
                results[k] = merging.either(scope, reached, new, merged[k])
        merged = results
    return merged


def _cond_flows(step: Step) -> Flows:
    for body in step.bodies:
        yield from (
            (inner, [outer]) for inner, outer in zip(body.inputs, step.inputs[1:], strict=True)
        )
    yield from zip(step.outputs, zip(*(x.outputs for x in step.bodies), strict=True), strict=True)


def _linked(flows: Flows) -> Iterator[list[Axis]]:
    return (link for var, sources in flows for link in axes.same_axes(var, *sources))


def _platform_index(scope: Scope, step: Step) -> Array:
    choices = enumerate(step.params["platforms"])
    return scope.filled(
        step.output, next(i for i, x in choices if x is None or scope.platform in x)
    )


def _bodies(eqn: JaxprEqn) -> Sequence[ClosedJaxpr]:
    return jaxprs.bodies(eqn.primitive.name, eqn.params)


register(
    "while",
    Rule(
        _while,
        ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"),
        bodies=_bodies,
        links=_while_links,
        sources=_while_flows,
    ),
)
register(
    "scan",
    Rule(
        _scan,
        ("jaxpr", "length", "reverse", "unroll", *compat.SCAN_STRUCTURE),
        bodies=_bodies,
        links=_scan_links,
        sources=_scan_flows,
    ),
)
register(
    "cond",
    Rule(
        _cond,
        # With `branches_platforms`, the index is that of `platform_index`.
        ("branches", "branches_platforms"),
        bodies=_bodies,
        links=lambda step: _linked(_cond_flows(step)),
        sources=_cond_flows,
    ),
)
register("platform_index", Rule(_platform_index, ("platforms",)))
