"""Which regions of a fused function become kernels, and the function with those in place."""

import collections
import concurrent.futures
import dataclasses
import heapq
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxkern import jaxprs
from jaxkern.cpu import platform
from jaxkern.errors import OurFault, Unsupported
from jaxkern.frontend.launch import Launch
from jaxkern.frontend.program import Call, Program
from jaxkern.frontend.signs import fixed, has_free_signs
from jaxkern.frontend.steps import Step, Var
from jaxkern.fusion import costs, donation, opening, remaking, twice
from jaxkern.fusion.core import Wrapper, evaluate
from jaxkern.fusion.cuts import Cut
from jaxkern.fusion.flow import LEAST_FORMULA, Flow, Stencil
from jaxkern.fusion.regions import Regions
from jaxkern.fusion.stencils import Stencils
from jaxkern.primitive import route
from jaxkern.primitive.core import kernel_p

# A kernel may need copies of up to this share of the function's operands and results, or this size.
_MORE_MEMORY, _LITTLE_MEMORY = 0.1, 24 << 20
# After a fault of ours XLA runs the function, since `fuse` never refuses. The tests empty this.
FORGIVEN: tuple[type[Exception], ...] = (Exception,)


@dataclasses.dataclass(eq=False)
class Candidate:
    """What the regions that are alike share.

    Attributes:
      eqn: the primitive as the call binds it, with any keys as words.
      refusal: why it is no kernel after all.
      is_forced: XLA must not run it, even if that is faster.
      launch: what runs it.
    """

    call: Call | None = None
    eqn: JaxprEqn | None = None
    refusal: str = ""
    is_forced: bool = False
    launch: Launch | None = None


class Plan:
    """A fused function at one site.

    Attributes:
      kernels: that of each region that becomes one.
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
        except FORGIVEN as error:
            self.excuse = str(route.our_fault(error))
        if self.excuse:
            self.kernels, self.refusals, self.steps = {}, {}, []

    def _find(self) -> None:
        if self._site.exported:
            raise Unsupported("it is being exported")
        if self._site.platform not in ("cpu", "cuda", "gpu"):
            raise Unsupported(f"there is no back end for {self._site.platform}")
        # A loop's unread counter may be its one wide value, which would halve the lanes.
        every = [True] * len(self._program.jaxpr.out_avals)
        jaxpr = remaking.inside_loops(jaxprs.prune(self._program.jaxpr, every, keep_inputs=True)[0])
        # A GPU's tensor cores, and its kernels for stencils, are left to XLA.
        on_cpu = self._site.platform == "cpu"
        stencils = Stencils(opening.block_of(jaxpr, self._site.platform), on_cpu)
        while True:
            self._block = stencils.gathered()
            self.steps = self._block.steps
            if not self._choose(Flow(self._block, on_cpu)):
                self._choose(Flow(self._block, on_cpu, keeps_remade_apart=True))
            # The steps of one that is refused may yet be in other regions.
            if not (refused := stencils.found.keys() & self.refusals.keys()):
                return
            for stencil in refused:
                del stencils.found[stencil]

    def _choose(self, flow: Flow) -> bool:
        """Sets the kernels. Returns whether they compute all that another plan computes too."""
        self.refusals, self.kernels = flow.refusals, {}
        groups, alike = list(self._winners(flow)), dict[Hashable, Candidate]()
        for group in groups:
            is_forced = any(not flow.remade.isdisjoint(cut.whole) for cut in group)
            for cut in group:
                if (key := (cut.key(), is_forced, len(group) > 1)) not in alike:
                    alike[key] = self._kernel(cut, repeats=is_forced or len(group) > 1)
                    alike[key].is_forced = is_forced
                self.kernels[cut] = alike[key]
        # Each thread spends most of its time waiting for a compiler.
        with concurrent.futures.ThreadPoolExecutor(platform.cores()) as pool:
            list(pool.map(self._compile, alike.values()))
        refused = []
        for group in groups:
            if cause := next(filter(None, (self.kernels[x].refusal for x in group)), None):
                self._refuse(group, cause)
                refused += group
        return all(flow.remade.isdisjoint(cut.whole) for cut in refused)

    def _refuse(self, group: Sequence[Cut], cause: str) -> None:
        for cut in group:
            self.refusals.update(dict.fromkeys(cut.steps, cause))
            self.kernels.pop(cut, None)

    def _winners(self, flow: Flow) -> Iterator[list[Cut]]:
        """The groups of regions that are to be kernels. See `twice.py`."""
        regions, order = Regions(flow), {step: i for i, step in enumerate(self.steps)}
        readers: dict[Var, list[Step]] = collections.defaultdict(list)
        for step in (x for x in self.steps if x not in flow.threads):
            for var in step.inputs:
                readers[var].append(step)
        held = sum(x.nbytes for x in (*self._block.inputs, *self._block.outputs) if x.shape)
        cuts = [Cut(flow, regions, region, order) for region in regions.all()]
        for group in twice.groups({cut: cut.whole for cut in cuts}):
            estimates = [costs.estimate(cut, flow, readers) for cut in group]
            estimate = costs.Estimate(*map(sum, zip(*estimates, strict=True)))
            if any(x in flow.remade or isinstance(x, Stencil) for cut in group for x in cut.whole):
                yield group
            elif self._site.platform != "cpu" and not any(_is_sure_to_win(x, flow) for x in group):
                self._refuse(group, "on a GPU, only loops and pairwise formulas are taken")
            elif not estimate.wins:
                self._refuse(group, "XLA runs it as fast")
            elif estimate.extra_bytes > max(_MORE_MEMORY * held, _LITTLE_MEMORY):
                self._refuse(group, "a kernel would need copies of large arrays")
            else:
                yield group

    def _kernel(self, cut: Cut, repeats: bool) -> Candidate:
        avals = [x.var.aval for x in cut.operands]
        try:
            call = cut.call(self._program.origin, self._backend)
            call = call.replace(program=call.program.replace(repeats=repeats))
            jaxpr, _ = jaxprs.trace_in_place(lambda *args: cut.run(call, args), avals)
        except FORGIVEN as error:
            return Candidate(refusal=f"it cannot be cut out: {error}")
        types = [
            [(x.shape, x.dtype, x.manual_axis_type) for x in each]
            for each in (jaxpr.out_avals, (x.var.aval for x in cut.results))
        ]
        if types[0] != types[1]:
            return Candidate(refusal="its results vary over other mesh axes than its operands")
        (eqn,) = (x for x in jaxpr.jaxpr.eqns if x.primitive is kernel_p)
        return Candidate(call, eqn)

    def _compile(self, kernel: Candidate) -> None:
        if eqn := kernel.eqn:
            call, operands = eqn.params["call"], [x.aval for x in eqn.invars]
            with call.program.settings():
                # Whether XLA is better is settled here, for a whole group of regions.
                forced = call.replace(backend="native") if call.backend == "auto" else call
                launch, error = route.choose(forced, operands, self._site)
            if isinstance(error, OurFault) and not FORGIVEN:
                raise RuntimeError(error.cause) from error
            kernel.launch = launch
            is_slower = launch.loses and not kernel.is_forced
            kernel.refusal = error.cause if error else "XLA runs it as fast" * is_slower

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
        or step.name in opening.KEPT_WHOLE
        or any(x.size >= LEAST_FORMULA // 4 for x in step.outputs)
    )


def _is_sure_to_win(cut: Cut, flow: Flow) -> bool:
    """Whether it runs a whole loop in one launch, or avoids an array of all pairs."""
    formulas = (flow.formulas.get(x) for step in cut.steps for x in step.inputs)
    is_pairwise = any(x and x.is_costly for x in formulas) and any(x.own for x in cut.operands)
    return is_pairwise or any(x.name in ("scan", "while") for x in cut.steps)
