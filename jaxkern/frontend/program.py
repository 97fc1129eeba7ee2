"""A kernel's program, and one call of it over an array domain."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, compress
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jaxkern import jaxprs
from jaxkern.ir.graph import Shape

P = ParamSpec("P")
T = TypeVar("T")
Axes = tuple[int, ...]
Flags = tuple[bool, ...]


@dataclasses.dataclass(eq=False)
class Origin:
    """What all the programs of one kernel share: every dtype, and every derivative.

    Attributes:
      rounds_every_step: half types round after each operation, as in JAX. Otherwise they are
        computed in float32, from one cast to the next.
      warned: the causes of a fallback that the user has been told of.
    """

    name: str
    rounds_every_step: bool = False
    warned: set[str] = dataclasses.field(default_factory=set)


class Argument(NamedTuple):
    """An operand or a result of a call. `shape` has its axes besides the domain's."""

    dtype: Any
    shape: Shape
    is_row: bool


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The maths of one item, as a jaxpr.

    An input or output is either the row, whose axis is the domain's, or an array of the item's own,
    such as a scalar or a table. Which it is is stated here, and never read from its shape.

    Attributes:
      x64: whether 64-bit types were on when it was traced.
      repeats: another kernel computes some of its values too, and must get the same bits.
      steady: if it is in a body of XLA's, the inputs that no step changes. Only a price asks.
      entrywise: a call has an operand or a result for each entry of an item's own arrays.
    """

    origin: Origin
    jaxpr: ClosedJaxpr
    row_inputs: Flags
    row_outputs: Flags
    x64: bool
    suffix: str = ""
    repeats: bool = False
    steady: tuple[int, ...] | None = None
    entrywise: bool = False
    cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.origin.name + self.suffix

    @functools.cached_property
    def operands(self) -> list[Argument]:
        return self._arguments(self.jaxpr.in_avals, self.row_inputs)

    @functools.cached_property
    def results(self) -> list[Argument]:
        return self._arguments(self.jaxpr.out_avals, self.row_outputs)

    def _arguments(self, avals: Sequence[ShapedArray], rows: Flags) -> list[Argument]:
        found = []
        for aval, is_row in zip(avals, rows, strict=True):
            shape = () if is_row else aval.shape
            shapes = [()] * math.prod(shape) if self.entrywise else [shape]
            found += [Argument(aval.dtype, x, is_row) for x in shapes]
        return found

    @property
    def input_shapes(self) -> list[Shape]:
        return [x.shape for x in self.operands]

    @property
    def output_shapes(self) -> list[Shape]:
        return [x.shape for x in self.results]

    def settings(self) -> AbstractContextManager[None]:
        """What anything that is derived from the program is traced under."""
        return jaxprs.standard_settings(self.x64)

    def replace(self, **changes: Any) -> Program:
        unknown: dict[str, Any] = {"steady": None} if "jaxpr" in changes else {}
        return dataclasses.replace(self, **unknown | changes)

    def derive(
        self, function: Callable[..., Any], avals: Sequence[ShapedArray], **changes: Any
    ) -> Program:
        with self.settings():
            jaxpr = jaxprs.trace(function, avals)
        if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
            raise jax.errors.UnexpectedTracerError(
                f"{self.origin.name}() has a custom derivative whose rule holds a traced value, as "
                "a closure or in nondiff_argnums. That fails under jax.jit too. Make the value an "
                "ordinary argument of the rule's function."
            )
        return self.replace(jaxpr=jaxpr, **changes)

    def without_zeros(self, first: int = 0) -> tuple[Program, Flags]:
        """Drops the outputs from `first` on that are zeros, and says which of those it keeps.

        A derivative's zero must stay symbolic, or it may meet an infinite slope and give NaN.
        """
        kept = tuple(not flag for flag in jaxprs.zero_outputs(self.jaxpr)[first:])
        used = (True,) * first + kept
        jaxpr, _ = jaxprs.prune(self.jaxpr, used, keep_inputs=True)
        return self.replace(jaxpr=jaxpr, row_outputs=tuple(compress(self.row_outputs, used))), kept


def per_program(
    function: Callable[Concatenate[Program, P], T],
) -> Callable[Concatenate[Program, P], T]:
    """Keeps a function's results for as long as the program lives.

    Programs compare by identity, so JAX's caches hit only if derived ones are reused.
    """

    @functools.wraps(function)
    def cached(program: Program, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, *kwargs.items())
        if key not in program.cache:
            program.cache.setdefault(key, function(program, *args, **kwargs))
        return program.cache[key]

    return cached


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a row-major array holds its items: its shape is `before + domain + after`."""

    before: Shape
    domain: Shape
    after: Shape

    @classmethod
    def of(cls, item: Shape, lead: int, domain: Sequence[int]) -> Layout:
        return cls(item[:lead], tuple(domain), item[lead:])

    @property
    def shape(self) -> Shape:
        return (*self.before, *self.domain, *self.after)

    @property
    def axes(self) -> range:
        """Where the domain's axes are in the array."""
        return range(len(self.before), len(self.before) + len(self.domain))

    @property
    def item_strides(self) -> Shape:
        return tuple(math.prod(self.shape[d + 1 :]) for d in self._others())

    @property
    def domain_strides(self) -> Shape:
        """0 along an axis that is broadcast or summed."""
        return tuple(math.prod(self.shape[d + 1 :]) * (self.shape[d] != 1) for d in self.axes)

    def _others(self) -> list[int]:
        return [d for d in range(len(self.shape)) if d not in self.axes]


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """A program mapped over a domain.

    Operands and results have all the domain's axes, and those of their item. Size 1 in the domain
    means broadcast in an operand. In a result it means summed, or on the row axes, that the program
    gives one value for each row.

    Attributes:
      shape: the domain.
      axes: the row axes, ascending; together they flatten to the program's row. The other axes of
        the domain are batch axes.
      summed: for each result, the axes that it is summed over.
      operand_leads: for each operand, how many of its item's axes come before the domain's.
      result_leads: the same for each result.
      donated: the operands that a result may be written over, in the order that they are tried.
      is_chosen: whether `auto` makes it a kernel, if that was settled for it along with others.
    """

    program: Program
    shape: Shape
    axes: Axes
    summed: tuple[Axes, ...]
    operand_leads: tuple[int, ...]
    result_leads: tuple[int, ...]
    backend: str
    donated: tuple[int, ...] = ()
    is_chosen: bool | None = None

    @classmethod
    def of(cls, program: Program, shape: Shape, axes: Axes, backend: str) -> Call:
        """The plain case: nothing is summed, and the domain's axes come first."""
        operands, results = len(program.operands), len(program.results)
        leads = (0,) * operands, (0,) * results
        return cls(program, shape, axes, ((),) * results, *leads, backend)

    def __repr__(self) -> str:
        rows = f", axes={self.axes}" if self.axes else ""
        sums = f", summed={self.summed}" if any(self.summed) else ""
        return f"{self.program.name}(shape={self.shape}{rows}{sums})"

    def replace(self, **changes: Any) -> Call:
        return dataclasses.replace(self, **changes)

    def keeping(self, program: Program, operands: Sequence[bool], results: Sequence[bool]) -> Call:
        """The call of a program that has only some of the operands and results."""
        kept = list(compress(range(len(operands)), operands))
        return self.replace(
            program=program,
            donated=tuple(kept.index(i) for i in self.donated if operands[i]),
            summed=tuple(compress(self.summed, results)),
            operand_leads=tuple(compress(self.operand_leads, operands)),
            result_leads=tuple(compress(self.result_leads, results)),
        )

    def donated_pieces(self, counts: Sequence[int]) -> tuple[int, ...]:
        """`donated`, for a call that takes each operand in so many pieces."""
        ends = list(accumulate(counts))
        return tuple(k for i in self.donated for k in range(ends[i] - counts[i], ends[i]))

    def in_blocks(self, block: Shape) -> Call:
        """With a position of its domain for each block of so many items."""
        return self.replace(shape=tuple(n // k for n, k in zip(self.shape, block, strict=True)))

    def unsummed(self) -> Call:
        return self.replace(summed=((),) * len(self.summed))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[d] for d in self.axes)

    @property
    def really_summed(self) -> Flags:
        """Which results have more than one term."""
        return tuple(any(self.shape[d] != 1 for d in axes) for axes in self.summed)

    @property
    def has_arrays(self) -> bool:
        """Whether some operand or result has axes of its item's own."""
        return any(self.program.input_shapes) or any(self.program.output_shapes)

    def operand_layouts(self, operands: Sequence[Any]) -> list[Layout]:
        given = zip(self.program.input_shapes, self.operand_leads, operands, strict=True)
        return [Layout.of(item, n, x.shape[n : n + len(self.shape)]) for item, n, x in given]

    def result_layouts(self) -> list[Layout]:
        layouts = []
        for x, summed, lead in zip(
            self.program.results, self.summed, self.result_leads, strict=True
        ):
            collapsed = summed + (() if x.is_row else self.axes)
            domain = [1 if d in collapsed else n for d, n in enumerate(self.shape)]
            layouts.append(Layout.of(x.shape, lead, domain))
        return layouts

    def results(self) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(self.result_layouts(), self.program.results, strict=True)
        return [jax.ShapeDtypeStruct(layout.shape, x.dtype) for layout, x in pairs]

    def aliases(self, operands: Sequence[Any]) -> dict[int, int]:
        """Which result is written over which operand: the meaning of `donate` on every back end.

        Each result takes the first free donated operand of its shape and dtype. That is safe
        because a back end stores an element only after the last load of that element, which does
        not hold for the entries of an item's own array.
        """
        taken: dict[int, int] = {}
        inputs, outputs = self.program.input_shapes, self.program.output_shapes
        for r, result in enumerate(self.results()):
            for i in self.donated:
                fits = (operands[i].shape, operands[i].dtype) == (result.shape, result.dtype)
                if fits and i not in taken and not inputs[i] and not outputs[r]:
                    taken[i] = r
                    break
        return taken
