"""Takes the work that all items share out of an item's program, so that it is done once.

`jax.vmap` does the same: a Kalman filter whose noise levels are shared has one covariance, not one
for each item. The split is made before any derivative, which JAX then takes of both parts.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern import jaxprs
from jaxkern.frontend import registry
from jaxkern.frontend.expand import SMALL_SIZES
from jaxkern.frontend.repeats import Repeats
from jaxkern.jaxprs import compat, slicing

# Runs a function of no arguments, as a kernel of one item if it can.
Alone = Callable[[Callable[[], Any]], Any]

# These cost a kernel nothing, and XLA would build their results in memory.
_FREE = ("broadcast_in_dim", "iota")
# A loop is split if its shared part is this much of a step's work, and that many operations.
_LEAST_SHARE, _LEAST_WORK = 0.25, 64
# What a loop's shared part hands over for all its steps may have this many entries.
_MOST_HANDED = 2**24


def _size(variables: Iterable[Any]) -> Any:
    return sum(math.prod(jaxprs.type_of(x).shape) for x in variables)


def _is_free(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _FREE


def _without_jits(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    repeats = Repeats(jaxpr.jaxpr)
    with jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
        return slicing.without_jits(jaxpr, lambda eqn: not repeats.keeps(eqn))


class Split:
    """An item's jaxpr in two parts. Its inputs are mapped or shared, and its constants shared.

    Attributes:
      is_own: for each output, whether the item's part gives it.
    """

    def __init__(self, jaxpr: ClosedJaxpr, mapped: Sequence[bool], alone: Alone | None) -> None:
        """With `alone`, loops are split too."""
        jaxpr = _without_jits(jaxpr)
        self._jaxpr = jaxpr = _with_split_loops(jaxpr, mapped, alone) if alone else jaxpr
        inner = jaxpr.jaxpr
        own = slicing.reached(jaxpr, compress(inner.invars, mapped))
        large = [x for x in inner.constvars if _is_large([x])]
        traced = slicing.reached(jaxpr, [*inner.invars, *large])

        def is_shared(eqn: JaxprEqn) -> bool:
            if not own.isdisjoint(eqn.outvars) or _is_free(eqn):
                return False
            # Small constants are left to the kernel, which folds them. So are masks of positions.
            rule = registry.find(eqn)
            if not (rule and traced.isdisjoint(eqn.outvars)) or jaxprs.bodies(
                eqn.primitive.name, eqn.params
            ):
                return True
            is_whole = all(
                jaxprs.type_of(x).dtype in (bool, np.int32, np.int64) for x in eqn.outvars
            )
            return _is_large(eqn.outvars) and not (is_whole and rule.is_elementwise)

        self.is_own = [isinstance(x, Var) and x in own for x in inner.outvars]
        self._own = list(compress(inner.outvars, self.is_own))
        self._eqns, starts = slicing.needed(jaxpr, self._own, is_shared)
        self._taken = [x for x in starts if x in large or x not in inner.constvars]
        self.is_mapped = [x in own for x in self._taken]

    def shared(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The operands of the item's part, and the outputs that it does not give."""
        inner = self._jaxpr.jaxpr
        others = [x for x, is_own in zip(inner.outvars, self.is_own, strict=True) if not is_own]
        values = slicing.evaluate(
            self._jaxpr, dict(zip(inner.invars, args, strict=True)), self._taken + others
        )
        return values[: len(self._taken)], values[len(self._taken) :]

    def own(self) -> ClosedJaxpr:
        return jaxprs.trace(
            lambda *args: slicing.evaluate(
                self._jaxpr, dict(zip(self._taken, args, strict=True)), self._own
            ),
            [x.aval for x in self._taken],
        )


def _is_large(variables: Iterable[Any]) -> bool:
    size = _size(variables)
    return not isinstance(size, int) or size > SMALL_SIZES[0]


def _with_split_loops(jaxpr: ClosedJaxpr, mapped: Sequence[bool], alone: Alone) -> ClosedJaxpr:
    own = slicing.reached(jaxpr, compress(jaxpr.jaxpr.invars, mapped))
    loops = {
        id(eqn): _SplitScan(eqn, [isinstance(x, Var) and x in own for x in eqn.invars])
        for eqn in jaxpr.jaxpr.eqns
        if eqn.primitive.name == "scan" and not own.isdisjoint(eqn.outvars)
    }
    loops = {key: loop for key, loop in loops.items() if loop.is_worth_it()}

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        return loops[id(eqn)].run(args, alone) if id(eqn) in loops else jaxprs.bind(eqn, args)

    return (
        jaxprs.trace(lambda *args: jaxprs.run(jaxpr, args, apply), jaxpr.in_avals)
        if loops
        else jaxpr
    )


class _SplitScan:
    """A scan as two. The first has the shared carries, and hands its values to the second."""

    def __init__(self, eqn: JaxprEqn, mapped: list[bool]) -> None:
        self._params, self._body = eqn.params, _without_jits(eqn.params["jaxpr"])
        self._constants, self._carries = first, count = compat.scan_counts(eqn.params)
        inner = self._body.jaxpr
        while True:
            own = slicing.reached(self._body, compress(inner.invars, mapped))
            self._own_outputs = [isinstance(x, Var) and x in own for x in inner.outvars]
            carried = [
                a or b
                for a, b in zip(mapped[first : first + count], self._own_outputs, strict=False)
            ]
            if carried == mapped[first : first + count]:
                break
            mapped[first : first + count] = carried
        self._mapped, self._own_outputs[:count] = mapped, carried
        changing = slicing.reached(self._body, inner.invars[first:]) - own

        def is_shared(eqn: JaxprEqn) -> bool:
            return not changing.isdisjoint(eqn.outvars) and not _is_free(eqn)

        _, starts = slicing.needed(
            self._body, list(compress(inner.outvars, self._own_outputs)), is_shared
        )
        self._handed = [x for x in starts if x in changing]
        self._shared_work = _size(x for e in filter(is_shared, inner.eqns) for x in e.outvars)
        self._work = _size(x for e in inner.eqns for x in e.outvars)

    def is_worth_it(self) -> bool:
        sizes = self._shared_work, self._work, self._params["length"] * _size(self._handed)
        if not all(isinstance(n, int) for n in sizes):
            return False
        return sizes[0] >= max(_LEAST_WORK, _LEAST_SHARE * sizes[1]) and sizes[2] <= _MOST_HANDED

    def run(self, args: Sequence[Any], alone: Alone) -> list[Any]:
        shared, handed = alone(lambda: self._part(False, args, {}, self._handed))
        own, _ = self._part(True, args, dict(zip(self._handed, handed, strict=True)), [])
        parts = iter(shared), iter(own)
        return [next(parts[is_own]) for is_own in self._own_outputs]

    def _part(
        self, is_own: bool, args: Sequence[Any], given: Mapping[Var, Any], extra: Sequence[Var]
    ) -> tuple[list[Any], list[Any]]:
        """The outputs of one of the two scans, and the values of `extra` in each step."""
        inner, first, count = self._body.jaxpr, self._constants, self._carries
        operands = list(zip(inner.invars, args, self._mapped, strict=True))
        constants = {var: x for var, x, _ in operands[:first]}
        carries, inputs = (
            {var: x for var, x, mapped in part if mapped == is_own}
            for part in (operands[first : first + count], operands[first + count :])
        )
        inputs |= given
        outputs = [
            x for x, flag in zip(inner.outvars, self._own_outputs, strict=True) if flag == is_own
        ]

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
            known = dict(zip((*carries, *inputs), (*carry, *xs), strict=True))
            values = slicing.evaluate(self._body, constants | known, [*outputs, *extra])
            return values[: len(carries)], (
                values[len(carries) : len(outputs)],
                values[len(outputs) :],
            )

        options = {key: self._params[key] for key in ("length", "reverse", "unroll")}
        final, (ys, extras) = lax.scan(
            step, list(carries.values()), list(inputs.values()), **options
        )
        return [*final, *ys], extras
