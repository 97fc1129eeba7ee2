"""A fused function with its kernels in place."""

import collections
import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxkern import jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import halves
from jaxkern.frontend.program import Program
from jaxkern.frontend.signs import fixed, has_free_signs
from jaxkern.frontend.steps import Step, Var
from jaxkern.fusion import donation, offers, opening, remaking
from jaxkern.fusion.choosing import Choice
from jaxkern.fusion.core import Wrapper, evaluate
from jaxkern.fusion.cuts import Cut
from jaxkern.fusion.flow import LEAST_FORMULA
from jaxkern.fusion.offers import Candidate, Market
from jaxkern.primitive import equality, route, sharding
from jaxkern.schedule.price.xla import KEPT_WHOLE


class Plan:
    """A fused function at one site.

    Attributes:
      kernels: that of each cut that becomes one.
      refusals: why each other step stays with XLA.
      excuse: why all of it does, if it was not looked into.
    """

    def __init__(self, program: Program, backend: str, site: route.Site) -> None:
        self._program = program
        self._backend = backend
        self._site = site
        self.wrapper = Wrapper(program.origin, backend)
        self.kernels: dict[Cut, Candidate] = {}
        self.refusals: dict[Step, str] = {}
        self.steps: list[Step] = []
        self.excuse = ""
        try:
            with program.settings():
                self._find()
        except Unsupported as error:
            self.excuse = str(error)
        except offers.FORGIVEN as error:
            self.excuse = str(route.our_fault(error))
        if self.excuse:
            self.kernels, self.refusals, self.steps = {}, {}, []

    def _find(self) -> None:
        if self._site.exported:
            raise Unsupported("it is being exported")
        self._site.back_end(self._backend)  # Raises if the platform has none.
        if equality.compares_copies(self._program.jaxpr):
            raise Unsupported("it computes a value twice, and needs the same bits both times")
        # A loop's unread counter may be its one wide value, which would halve the lanes.
        every = [True] * len(self._program.jaxpr.out_avals)
        jaxpr = remaking.inside_loops(jaxprs.prune(self._program.jaxpr, every, keep_inputs=True)[0])
        self._block = opening.block_of(jaxpr, self._site.platform)
        # One kernel might make such a value, and another read it.
        halves.check_bits(self._block)
        market = Market(self._block, self._program, self._backend, self._site)
        choice = Choice(market, has_pieces=market.on_cpu and self._site.devices == 1)
        self.steps, self.kernels, self.refusals = self._block.steps, choice.kernels, choice.refusals

    def equation(self, step: Step) -> JaxprEqn:
        """What XLA is given for a step. A body that may hold regions has a plan of its own."""
        is_small = step.is_control and not any(map(_may_be_a_region, _inner_steps(step)))
        return step.eqn if is_small else self.wrapper.inside(step.eqn)

    def run(self, donated: Sequence[int], *args: Any) -> list[Any]:
        """`donated` has the positions of the operands that may be written over."""
        untouched = (self.equation(x) is x.eqn and not has_free_signs(x.eqn) for x in self.steps)
        if not self.kernels and all(untouched):
            return evaluate(self._program, args)
        values = dict(zip(self._block.inputs, args, strict=True))
        units = list(self._in_order())
        buffers = donation.Buffers(self._block, donated, list(map(_ports, units)))
        for unit in units:
            inputs, outputs = _ports(unit)
            given = [values.get(x, x.value) for x in inputs]
            if isinstance(unit, Cut):
                call = self.kernels[unit].call
                assert call
                results = unit.run(call.replace(donated=buffers.take(inputs, outputs)), given)
            else:
                with unit.eqn.ctx.manager:
                    given = list(map(sharding.varying_as, given, (x.aval for x in unit.eqn.invars)))
                    results = fixed(unit.eqn, jaxprs.bind(self.equation(unit), given))
            values.update(zip(outputs, results, strict=True))
        return [values.get(x, x.value) for x in self._block.outputs]

    def _in_order(self) -> Iterator[Step | Cut]:
        """The kernels and the steps that the results need, as near to the first order as can be."""
        taken = {step: cut for cut in self.kernels for step in cut.steps}
        units = [taken.get(x, x) for x in self.steps]
        makers = {var: i for i, step in enumerate(self.steps) for var in step.outputs}
        places = {unit: i for i, unit in enumerate(units)}

        def makers_of(variables: Sequence[Var]) -> set[int]:
            return {places[units[makers[x]]] for x in variables if x in makers}

        needs: dict[int, set[int]] = {}
        users = collections.defaultdict(list)
        pending = list(makers_of(self._block.outputs))
        while pending:
            if (i := pending.pop()) not in needs:
                needs[i] = makers_of(_ports(units[i])[0])
                pending += needs[i]
                for j in needs[i]:
                    users[j].append(i)
        ready = sorted(i for i in needs if not needs[i])
        while ready:
            yield units[i := heapq.heappop(ready)]
            for j in users[i]:
                needs[j].remove(i)
                if not needs[j]:
                    heapq.heappush(ready, j)
        assert not any(needs.values()), "regions read each other"


def _ports(unit: Step | Cut) -> tuple[list[Var], list[Var]]:
    if isinstance(unit, Step):
        return unit.inputs, unit.outputs
    return [x.var for x in unit.operands], [x.var for x in unit.results]


def _inner_steps(step: Step) -> Iterator[Step]:
    return (x for body in step.bodies for x in body.every_step())


def _may_be_a_region(step: Step) -> bool:
    return (
        step.is_control
        or step.name in KEPT_WHOLE
        or any(x.size >= LEAST_FORMULA // 4 for x in step.outputs)
    )
