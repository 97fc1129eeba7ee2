"""Makes a call on arrays into one on elements or rows, by giving each entry an operand."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import axes, steps
from jaxkern.frontend.program import Call, Layout, Program, per_program
from jaxkern.ir.graph import Shape
from jaxkern.primitive.forms import Launcher, through
from jaxkern.schedule.launch import Launch

# Each entry costs an operand, and a copy by XLA.
_MOST_ENTRIES = 64
# Fewer items than this run alone, on code that knows their length.
_FEW_ITEMS = 2
# From this length, vectors along an item's own row beat transposing the rows into lanes.
LONG_ROW = 64


@dataclasses.dataclass(frozen=True)
class _Port:
    """An item's own shape of an operand or a result, and which of its axes is to be the row."""

    shape: Shape
    row: int | None = None

    @property
    def small(self) -> Shape:
        return tuple(n for d, n in enumerate(self.shape) if d != self.row)

    @property
    def count(self) -> int:
        return math.prod(self.small)

    @property
    def entry(self) -> Shape:
        return () if self.row is None else (self.shape[self.row],)

    def order(self, layout: Layout) -> list[int]:
        """An array's small axes, then the domain's, and then the row."""
        own = [d for d in range(len(layout.shape)) if d not in layout.axes]
        row = [] if self.row is None else [own.pop(self.row)]
        return [*own, *layout.axes, *row]

    def split(self, x: Any, layout: Layout, shape: Shape) -> Sequence[Any]:
        x = lax.transpose(x, self.order(layout))
        return jnp.unstack(x.reshape(self.count, *shape)) if self.small else [x.reshape(shape)]

    def joined(self, entries: Sequence[Any], layout: Layout) -> Any:
        order = self.order(layout)
        x = jnp.stack(entries) if self.small else entries[0]
        return lax.transpose(
            x.reshape([layout.shape[d] for d in order]), np.argsort(order).tolist()
        )


Ports = tuple[_Port, ...]


def _repeated(values: Sequence[Any], ports: Ports) -> tuple[Any, ...]:
    return tuple(x for x, port in zip(values, ports, strict=True) for _ in range(port.count))


def _groups(entries: Sequence[Any], ports: Ports) -> list[list[Any]]:
    rest = iter(entries)
    return [[next(rest) for _ in range(port.count)] for port in ports]


@per_program
def _entrywise(program: Program, inputs: Ports, outputs: Ports) -> Program:
    def function(*args: Any) -> list[Any]:
        given = [
            port.joined(xs, Layout((), (), port.shape)) if port.shape else xs[0]
            for xs, port in zip(_groups(args, inputs), inputs, strict=True)
        ]
        return [
            x
            for y, port in zip(jaxprs.run(program.jaxpr, given), outputs, strict=True)
            for x in (port.split(y, Layout((), (), port.shape), port.entry) if port.shape else [y])
        ]

    def rows(flags: Sequence[bool], ports: Ports) -> tuple[bool, ...]:
        pairs = zip(flags, ports, strict=True)
        return _repeated([flag or port.row is not None for flag, port in pairs], ports)

    pairs = zip(program.jaxpr.in_avals, inputs, strict=True)
    return program.derive(
        function,
        _repeated([jaxprs.bare(x, port.entry) if port.shape else x for x, port in pairs], inputs),
        row_inputs=rows(program.row_inputs, inputs),
        row_outputs=rows(program.row_outputs, outputs),
    )


def _by_entries(launch: Launcher, call: Call, operands: Sequence[Any], ports: Ports) -> Launch:
    inputs, outputs = ports[: len(operands)], ports[len(operands) :]
    row = max((port.entry for port in ports), default=())
    inner = Call.of(
        _entrywise(call.program, inputs, outputs),
        call.shape + row,
        (len(call.shape),) if row else call.axes,
        call.backend,
    )

    def before(args: Sequence[Any]) -> list[Any]:
        return [
            entry
            for x, port, layout in zip(args, inputs, call.operand_layouts(operands), strict=True)
            for entry in port.split(x, layout, layout.domain + (port.entry or (1,) * len(row)))
        ]

    def after(results: Sequence[Any]) -> list[Any]:
        return list(map(_Port.joined, outputs, _groups(results, outputs), call.result_layouts()))

    inner = inner.replace(
        summed=_repeated(call.summed, outputs),
        donated=call.donated_pieces([port.count for port in inputs]),
    )
    return through(launch, inner, operands, before, after)


def _layouts(call: Call, operands: Sequence[Any]) -> list[Layout]:
    return call.operand_layouts(operands) + call.result_layouts()


def without_tables(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """For a call whose arrays are all small and shared."""
    tables = [x for x in _layouts(call, operands) if x.before + x.after]
    if not all(0 < math.prod(x.shape) <= _MOST_ENTRIES and set(x.domain) <= {1} for x in tables):
        return None
    shapes = call.program.input_shapes + call.program.output_shapes
    return _by_entries(launch, call, operands, tuple(map(_Port, shapes)))


@per_program
def _longest_axis(program: Program) -> Ports | None:
    """Where each port has the longest axis of the operands, unless one has it twice."""
    block = steps.opened(program)
    candidates = [(x, d) for x in block.inputs for d in range(x.ndim)]
    if not candidates:
        return None
    same = axes.linked(block, [max(candidates, key=lambda axis: axis[0].shape[axis[1]])])
    variables = (*block.inputs, *block.outputs)
    rows = [[d for d in range(x.ndim) if (x, d) in same] for x in variables]
    if any(len(found) > 1 for found in rows):
        return None
    return tuple(_Port(x.shape, *found) for x, found in zip(variables, rows, strict=True))


def as_rows(launch: Launcher, call: Call, operands: Sequence[Any]) -> Launch | None:
    """For many items that are rows as they lie. The kernels of rows serve every length."""
    shapes = [*call.program.input_shapes, *call.program.output_shapes]
    if call.size < _FEW_ITEMS or max(map(len, shapes)) != 1 or max(shapes)[0] < LONG_ROW:
        return None
    # The flag of a run-time check is for a whole item.
    if steps.has_checks(call.program) or not (ports := _longest_axis(call.program)):
        return None
    rows = [x for x, port in zip(_layouts(call, operands), ports, strict=True) if port.entry]
    lie_as_rows = all(port.count == 1 for port in ports) and not any(x.before for x in rows)
    if not (lie_as_rows and any(math.prod(x.domain) > 1 for x in rows)):
        return None
    with contextlib.suppress(Unsupported):
        return _by_entries(launch, call, operands, ports).noted("lanes along an item's row")
    return None
