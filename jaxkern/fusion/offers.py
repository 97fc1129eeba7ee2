"""What it would gain to make kernels of some cuts."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from jaxkern import jaxprs
from jaxkern.errors import OurFault, Unsupported
from jaxkern.frontend.program import Call, Program
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.fusion.cuts import Cut
from jaxkern.primitive import route
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.launch import Launch
from jaxkern.schedule.price import Price, Work, xla
from jaxkern.schedule.price.work import fresh

SLOWER = "XLA runs it as fast"
# A kernel may need copies of up to this share of the function's operands and results, or this size.
_MORE_MEMORY, _LITTLE_MEMORY = 0.1, 24 << 20
# Two threads keep an entry of a table that items add to, each as a double.
_SUM_BYTES = 16
# One that keeps so many bytes out of memory, as attention's scores, is worth this much more time.
_HUGE_BYTES, _WORTH_OF_MEMORY = 256 << 20, 3
# After a fault of ours XLA runs the function, since `fuse` never refuses. The tests empty this.
FORGIVEN: tuple[type[Exception], ...] = (Exception,)


@dataclasses.dataclass(eq=False)
class Candidate:
    """The kernel that the cuts which are alike share. With no launch, `refusal` says why."""

    call: Call | None = None
    launch: Launch | None = None
    refusal: str = ""

    def take(self, launch: Launch, error: Unsupported | None) -> None:
        if isinstance(error, OurFault) and not FORGIVEN:
            raise RuntimeError(error.cause) from error
        self.launch = None if launch.plain else launch
        self.refusal = error.cause if error else launch.summary * launch.plain

    def compile(self) -> None:
        assert self.call
        if self.launch:
            with self.call.program.settings():
                self.take(*route.prepared(self.call, self.launch))


class Market:
    """Prices the cuts of one block."""

    def __init__(self, block: Block, program: Program, backend: str, site: route.Site) -> None:
        self.block, self.on_cpu = block, site.platform == "cpu"
        self._origin, self._backend, self._site = program.origin, backend, site
        self.prices = site.back_end("auto").prices
        self._steady = [block.inputs[i] for i in program.steady or ()]
        self.is_in_body = program.steady is not None
        self._candidates: dict[Hashable, Candidate] = {}
        held = sum(x.nbytes for x in (*block.inputs, *block.outputs) if x.shape)
        self.spare_bytes = max(_MORE_MEMORY * held, _LITTLE_MEMORY)

    @functools.cached_property
    def schedule(self) -> xla.Schedule:
        return self.prices.Schedule(self.block, steady=self._steady)

    @functools.cached_property
    def times(self) -> dict[Step, float]:
        """XLA's, for each step."""
        return {step: self.prices.of_xla(work) for step, work in self.schedule.work.items()}

    def time_of(self, some: Iterable[Step]) -> float:
        return sum(self.times[x] for x in some)

    def asked_for(self, some: Iterable[Step]) -> float:
        """What a kernel must beat. A loop is seldom at its best: XLA copies what it carries."""
        return sum(self.times[x] * (self.prices.USUAL if x.is_control else 1) for x in some)

    def spared(self, taken: Collection[Step]) -> float:
        """What JAX no longer adds to the computation once these steps are kernels."""
        left = (x for x in self.block.steps if x not in taken)
        return self._handover and self._handover - self.prices.handover(left)

    @functools.cached_property
    def _handover(self) -> float:
        return self.prices.handover(self.block.steps) if self._site.is_whole else 0

    def is_in_memory(self, var: Var) -> bool:
        while (maker := self.block.makers.get(var)) and maker.name in ("reshape", "squeeze"):
            if var in self.schedule.in_memory:
                return True
            var = maker.inputs[0]
        return not maker or var in self.schedule.in_memory

    def candidate(self, cut: Cut, repeats: bool) -> Candidate:
        if (key := (cut.key(), repeats)) not in self._candidates:
            self._candidates[key] = self._scheduled(cut, repeats)
        return self._candidates[key]

    def _scheduled(self, cut: Cut, repeats: bool) -> Candidate:
        avals = [x.var.aval for x in cut.operands]
        try:
            call = cut.call(self._origin, self._backend)
            call = call.replace(program=call.program.replace(repeats=repeats), is_chosen=True)
            jaxpr, _ = jaxprs.trace_in_place(lambda *args: cut.run(call, args), avals)
        except FORGIVEN as error:
            return Candidate(refusal=f"it cannot be cut out: {error}")
        types = [
            [(x.shape, x.dtype, x.manual_axis_type) for x in each]
            for each in (jaxpr.out_avals, (x.var.aval for x in cut.results))
        ]
        if types[0] != types[1]:
            return Candidate(refusal="its results vary over other mesh axes than its operands")
        # Any keys are words by now.
        (eqn,) = (x for x in jaxpr.jaxpr.eqns if x.primitive is kernel_p)
        found, operands = Candidate(call), [x.aval for x in eqn.invars]
        with call.program.settings():
            found.take(*route.offer(eqn.params["call"], operands, self._site))
        return found


class Offer:
    """Cuts that are all kernels, or of which none is. See `twice.py`.

    Attributes:
      is_forced: XLA must not run them, even if that is faster.
    """

    def __init__(self, market: Market, cuts: Sequence[Cut], is_forced: bool = False) -> None:
        self._market, self.cuts, self.is_forced = market, cuts, is_forced
        self.steps = dict.fromkeys(x for cut in cuts for x in cut.whole)

    @functools.cached_property
    def kernels(self) -> list[Candidate]:
        repeats = self.is_forced or len(self.cuts) > 1
        return [self._market.candidate(x, repeats) for x in self.cuts]

    @functools.cached_property
    def _work(self) -> Work:
        return self._market.schedule.total(self.steps)

    @property
    def _sizes(self) -> list[int]:
        return [x.var.nbytes for cut in self.cuts for x in cut.operands + cut.results]

    @property
    def saves_memory(self) -> bool:
        return self._work["fresh"] - sum(self._sizes) >= _HUGE_BYTES

    @functools.cached_property
    def least(self) -> Price:
        """The best that it could be. That takes no scheduling, and so spares the hopeless ones."""
        market, worth = self._market, _WORTH_OF_MEMORY if self.saves_memory else 1
        own = market.prices.least(self._work, self._sizes) + self._around
        theirs = worth * market.asked_for(self.steps)
        return Price(own, theirs + market.spared(self.steps))

    @functools.cached_property
    def price(self) -> Price:
        given = [x.launch.price if x.launch else Price(math.inf) for x in self.kernels]
        is_long = any(x.launch and x.launch.is_long for x in self.kernels)
        theirs = self.least.xla - is_long * self._market.spared(self.steps)
        return Price(sum(x.ours for x in given) + self._around, theirs)

    @property
    def refusal(self) -> str:
        if not self.is_forced and not self.least.wins:
            return SLOWER
        if not self.is_forced and sum(self._copies()) > self._market.spare_bytes:
            return "a kernel would need copies of large arrays"
        causes = (x.refusal for x in self.kernels if x.refusal)
        return next(causes, "" if self.is_forced or self.price.wins else SLOWER)

    def _copies(self) -> Iterator[int]:
        """The bytes of each array that only a kernel would need in memory."""
        for cut in self.cuts:
            for port in cut.operands + cut.results:
                is_new = not self._market.is_in_memory(port.var)
                yield from [port.var.nbytes] * (is_new + port.is_transposed)
            yield from (_SUM_BYTES * x.var.size for x in cut.results if x.is_summed and x.own)
            # Each item makes its own copy of a result that they all share.
            shared = (x for x in cut.results if not x.is_summed)
            yield from (
                x.var.nbytes * (cut.items // math.prod(x.layout.domain) - 1) for x in shared
            )

    @functools.cached_property
    def _around(self) -> float:
        """What XLA takes to make those arrays, or to read them."""
        work, prices = Work(), self._market.prices
        for size in filter(None, self._copies()):
            work.add(xla.moving(size)).add({"start": 1, "fresh": fresh(size)})
        turned = (x for cut in self.cuts for x in cut.operands + cut.results if x.is_transposed)
        work["shuffle"] += sum(x.var.size for x in turned)
        return prices.of_xla(work)


def beats(offer: Offer, rivals: Sequence[Offer], market: Market) -> bool:
    """Whether it is faster than its steps would be with those kernels, and with XLA."""

    def share(rival: Offer) -> float:
        """The lesser of its steps' and its time's, since a kernel that is split does not halve."""
        taken = [x for x in rival.steps if x in offer.steps]
        by_time = market.time_of(taken) / (market.time_of(rival.steps) or 1)
        return min(len(taken) / len(rival.steps), by_time) if len(taken) < len(rival.steps) else 1

    def apart(given: Sequence[Price]) -> float:
        taken = [(x, price) for x, price in zip(rivals, given, strict=True) if price.wins]
        left = offer.steps.keys() - {step for x, _ in taken for step in x.steps}
        ours = sum(share(x) * price.ours for x, price in taken)
        is_spared = any(market.spared(x.steps) for x, _ in taken)
        theirs = market.prices.USUAL * market.time_of(left)
        return ours + theirs + market.spared(offer.steps) * (not is_spared)

    if offer.refusal:
        return False
    # The rivals are scheduled only if they might be better.
    own = offer.price.ours
    return own < apart([x.least for x in rivals]) or own < apart(
        [Price(0, 0) if x.refusal else x.price for x in rivals]
    )
