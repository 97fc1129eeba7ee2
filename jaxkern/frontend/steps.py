"""A jaxpr with its calls opened, in variables of our own that the analyses can mark."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern import errors, jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import registry
from jaxkern.frontend.elements import is_half, lane_dtype, own_dtype
from jaxkern.frontend.program import Program, per_program
from jaxkern.frontend.regrouping import regrouped
from jaxkern.frontend.repeats import Repeats
from jaxkern.ir.builder import MAX_OPERATIONS, TooLarge
from jaxkern.ir.graph import Shape
from jaxkern.jaxprs import compat

CALLBACK = "pure_callback"


@dataclasses.dataclass(eq=False)
class Var:
    """An array in a program.

    Attributes:
      aval: its type as JAX has it.
      value: its value, if it is a constant.
      row: the axis that is the row, which then has size 1 in `shape`. See `axes.py`.
      rounds: it has a half type, and is rounded to it where it is made. See `halves.py`.
      is_read: some step or result takes it.
      items: how many joined items have one of their own. See `batches.py`.
      is_term: nothing takes it but a sum over joined items.
    """

    shape: Shape
    dtype: Any
    value: Any = None
    row: int | None = None
    rounds: bool = False
    is_read: bool = True
    aval: Any = None
    items: int = 1
    is_term: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)


@dataclasses.dataclass(eq=False)
class Step:
    """An equation.

    Attributes:
      callers: the calls that it was found in, outermost first.
      rounds: `Origin.rounds_every_step` of the innermost kernel that it is in.
      callee: for a call that is not opened, the block that it shares with the others.
    """

    eqn: JaxprEqn
    rule: registry.Rule | None
    inputs: list[Var]
    outputs: list[Var]
    bodies: list[Block]
    callers: tuple[JaxprEqn, ...]
    rounds: bool
    callee: Block | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def output(self) -> Var:
        return self.outputs[0]

    @property
    def is_control(self) -> bool:
        """Whether it is a loop or a branch."""
        return bool(jaxprs.bodies(self.name, self.params))

    def line(self) -> errors.Line | None:
        return jaxprs.user_line(functools.reduce(jaxprs.blamed, reversed(self.callers), self.eqn))


@dataclasses.dataclass(eq=False)
class Block:
    inputs: list[Var]
    steps: list[Step]
    outputs: list[Var]
    is_checked: bool = False

    def every_step(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()

    def copy(self) -> Block:
        """With steps and variables of its own. Callees, which are never marked, are shared."""
        new = functools.cache(copy.copy)
        steps = list(map(copy.copy, self.steps))
        for step in steps:
            step.inputs, step.outputs = list(map(new, step.inputs)), list(map(new, step.outputs))
            step.bodies = [body.copy() for body in step.bodies]
        return Block(list(map(new, self.inputs)), steps, list(map(new, self.outputs)))

    @functools.cached_property
    def makers(self) -> dict[Var, Step]:
        return {x: step for step in self.steps for x in step.outputs}

    @functools.cached_property
    def last_reads(self) -> dict[Var, int]:
        """The position of the last step that takes each variable. Results are taken after all."""
        found = {x: i for i, step in enumerate(self.steps) for x in step.inputs}
        return found | dict.fromkeys(self.outputs, len(self.steps))

    @functools.cached_property
    def readings(self) -> dict[Var, int]:
        """How many loops read each variable. An element-wise step joins its reader's loop."""
        readers: dict[Var, set[Any]] = collections.defaultdict(set)
        for var in self.outputs:
            readers[var].add(var)
        for step in reversed(self.steps):
            for var in step.inputs:
                fuses = step.rule and step.rule.is_elementwise and var.shape == step.output.shape
                loops = set[Any]().union(*(readers[y] for y in step.outputs)) if fuses else ()
                readers[var].update(loops if len(loops) == 1 else [step])
        return {var: len(loops) for var, loops in readers.items()}


def flatten(jaxpr: ClosedJaxpr, consts: Sequence[Var] | None = None) -> Block:
    """The block of a jaxpr, with every call opened. It fails only for one that is too large."""
    return Flattener(rounds=False).block(jaxpr, (), consts)


@per_program
def opened(program: Program) -> Block:
    """The one block that a program's fingerprint and all its graphs come from. Mark only a copy.

    A program with no row keeps its repeated calls.
    """
    has_row = any((*program.row_inputs, *program.row_outputs))
    with program.settings():
        return _Snapshot(program.origin.rounds_every_step, not has_row).block(
            regrouped(program.jaxpr), ()
        )


@per_program
def has_checks(program: Program) -> bool:
    """A callback may be inside another library's primitive, which only opening it shows."""
    return any(x.name == CALLBACK for x in opened(program).every_step())


def var_of(aval: Any, value: Any = None) -> Var:
    dtype = getattr(aval, "dtype", aval)
    return Var(getattr(aval, "shape", ()), own_dtype(dtype), value, aval=aval)


class Flattener:
    MAX_EQUATIONS = MAX_OPERATIONS

    def __init__(self, rounds: bool, keeps_calls: bool = False) -> None:
        self._rounds = rounds
        self._keeps_calls = keeps_calls
        self._callees: dict[ClosedJaxpr, Block | None] = {}
        self._equations = 0
        self._depth = 0

    def opened(self, eqn: JaxprEqn, rule: registry.Rule | None, depth: int) -> ClosedJaxpr | None:
        """The jaxpr that takes an equation's place. `depth` counts the bodies around it."""
        is_understood = rule is not None and not rule.strange_parameter(eqn.params)
        return rule.inline(eqn) if rule and is_understood else _implementation(eqn, rule)

    def constant(self, aval: Any, value: Any) -> Var:
        return var_of(aval, value)

    def block(
        self, jaxpr: ClosedJaxpr, callers: tuple[JaxprEqn, ...], consts: Sequence[Var] | None = None
    ) -> Block:
        if not self._depth:
            self._repeats = Repeats(jaxpr.jaxpr)
            if self._repeats.size > self.MAX_EQUATIONS:
                raise TooLarge
        inputs, steps = list(map(var_of, jaxpr.in_avals)), list[Step]()
        outputs = self._add(steps, jaxpr, inputs, callers, consts)
        return Block(inputs, live(steps, outputs), outputs)

    def _add(
        self,
        steps: list[Step],
        jaxpr: ClosedJaxpr,
        args: Sequence[Var],
        callers: tuple[JaxprEqn, ...],
        consts: Sequence[Var] | None = None,
    ) -> list[Var]:
        inner = jaxpr.jaxpr
        if consts is None:
            consts = list(map(self.constant, (x.aval for x in inner.constvars), jaxpr.consts))
        known = dict(zip((*inner.constvars, *inner.invars), (*consts, *args), strict=True))

        def read(atom: Any) -> Var:
            return self.constant(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

        for eqn in inner.eqns:
            inputs, rule = list(map(read, eqn.invars)), registry.find(eqn)
            rounds = self._rounds
            if program := jaxprs.program_in(eqn):
                self._rounds = program.origin.rounds_every_step
            callee = self._callee(eqn, rule, callers)
            if body := not callee and self.opened(eqn, rule, self._depth):
                outputs = self._add(steps, body, inputs, (*callers, eqn))
            else:
                self._equations += 1
                if self._equations > self.MAX_EQUATIONS:
                    raise TooLarge
                outputs = [var_of(x.aval) for x in eqn.outvars]
                self._depth += 1
                bodies = [self.block(x, callers) for x in rule.bodies(eqn)] if rule else []
                self._depth -= 1
                steps.append(Step(eqn, rule, inputs, outputs, bodies, callers, rounds, callee))
            self._rounds = rounds
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, inner.outvars))

    def _callee(
        self, eqn: JaxprEqn, rule: registry.Rule | None, callers: tuple[JaxprEqn, ...]
    ) -> Block | None:
        """Where half types round, and whether a lane stops, depend on what is around a call."""
        if not (self._keeps_calls and self._repeats.keeps(eqn)):
            return None
        if not rule or rule.strange_parameter(eqn.params):
            return None
        if (jaxpr := jaxprs.callee(eqn)) not in self._callees:
            self._depth += 1
            block = self.block(jaxpr, (*callers, eqn))
            self._depth -= 1
            inner = list(block.every_step())
            variables = (*block.inputs, *(x for y in inner for x in (*y.inputs, *y.outputs)))
            stops = any(x.name == CALLBACK for x in inner)
            is_tied = stops or any(is_half(x.dtype) for x in variables)
            self._callees[jaxpr] = None if is_tied else block
        return self._callees[jaxpr]


class _Snapshot(Flattener):
    """Copies NumPy constants, which a jaxpr shares with a user who may change them in place."""

    def __init__(self, rounds: bool, keeps_calls: bool) -> None:
        super().__init__(rounds, keeps_calls)
        # The original is kept, so that no other object gets its id.
        self._copies: dict[int, tuple[Any, np.ndarray]] = {}

    def constant(self, aval: Any, value: Any) -> Var:
        if isinstance(value, jax.Array | np.generic) or not hasattr(value, "__array__"):
            return var_of(aval, value)
        if id(value) not in self._copies:
            self._copies[id(value)] = value, np.asarray(value).copy()
        return var_of(aval, self._copies[id(value)][1])


def _implementation(eqn: JaxprEqn, rule: registry.Rule | None) -> ClosedJaxpr | None:
    """Other libraries' primitives often run eagerly as plain JAX, which is then their form."""
    if rule or eqn.effects or registry.is_jaxs_own(eqn.primitive):
        return None
    try:
        jaxpr = jaxprs.trace(
            lambda *args: eqn.primitive.impl(*args, **eqn.params), [x.aval for x in eqn.invars]
        )
    except Exception:
        # It is not written in JAX, or there is none.
        return None
    is_itself = any(x.primitive is eqn.primitive for x in jaxprs.equations(jaxpr.jaxpr))
    types = [
        [(x.shape, x.dtype) for x in avals]
        for avals in (jaxpr.out_avals, map(jaxprs.type_of, eqn.outvars))
    ]
    return None if is_itself or types[0] != types[1] else jaxpr


def live(steps: Sequence[Step], outputs: Sequence[Var]) -> list[Step]:
    """JAX's own pass leaves dead equations inside loops and custom derivatives."""
    needed, live = set(outputs), []
    for step in reversed(steps):
        if step.eqn.effects or not needed.isdisjoint(step.outputs):
            for var in step.outputs:
                var.is_read = var in needed
            needed.update(step.inputs)
            live.append(step)
    return live[::-1]


def check(block: Block, in_branch: bool = False) -> None:
    """Raises `Unsupported` for the first step that has no native form."""
    for var in (*block.inputs, *block.outputs):
        lane_dtype(var.dtype)
    for step in block.steps:
        check_step(step, in_branch)


def check_step(step: Step, in_branch: bool = False) -> None:
    try:
        _check(step, in_branch)
    except Unsupported as error:
        error.line = step.line()
        raise
    for body in step.bodies:
        check(body, in_branch or step.name == "cond")
    if step.callee and not step.callee.is_checked:
        check(step.callee)
        step.callee.is_checked = True


def _check(step: Step, in_branch: bool) -> None:
    name, rule = step.name, step.rule
    if name == CALLBACK and not in_branch:
        raise Unsupported(
            "it calls back into Python each time it runs", "move the callback outside it"
        )
    if name in compat.ONLY_TRANSPOSABLE:
        raise Unsupported(
            "it is differentiated in forward mode through a jax.custom_vjp", "use jax.custom_jvp"
        )
    if step.eqn.effects and not step.bodies:
        raise Unsupported(f"it has side effects or collectives ({name})", "move them outside it")
    if rule is None:
        numbers = " on complex numbers" * bool(registry.named(name, False))
        raise Unsupported(f"it uses {name}{numbers}, which has no native form")
    if strange := rule.strange_parameter(step.params):
        raise Unsupported(
            f"it uses {name} with {strange}={step.params[strange]}, which has no native form",
            "leave that parameter out",
        )
    for var in (*step.inputs, *step.outputs):
        lane_dtype(var.dtype)
    if cause := rule.refuse(step):
        raise Unsupported(cause)


def why_not(jaxpr: ClosedJaxpr) -> Unsupported | None:
    """Why a jaxpr has no native form, without making one. It may still prove too large."""
    try:
        check(Flattener(rounds=False, keeps_calls=True).block(jaxpr, ()))
    except Unsupported as error:
        return error
    return None
