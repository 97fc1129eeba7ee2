"""Chooses a block's kernels: its regions that win, and the pieces that beat those."""

import collections
import concurrent.futures
import functools
from collections.abc import Iterator, Sequence

from jaxkern.cpu import platform
from jaxkern.frontend.batches import Batch
from jaxkern.frontend.steps import Block, Step
from jaxkern.fusion import pieces, twice
from jaxkern.fusion.cuts import Cut, cut_of
from jaxkern.fusion.flow import Flow, has_pairs
from jaxkern.fusion.offers import SLOWER, Candidate, Market, Offer, beats
from jaxkern.fusion.regions import regions_of
from jaxkern.schedule.price import library

# Kernels that gain less of the whole time are not worth what they take from XLA's own fusions.
# In a loop of XLA's they need more: its threads and ours then hand the arrays over in each step.
LEAST_SHARE, _IN_A_BODY = 0.08, 2.5


class Choice:
    """Attributes:
    kernels: that of each cut that is chosen, compiled.
    refusals: why each other step stays with XLA.
    """

    def __init__(self, market: Market, has_pieces: bool) -> None:
        self._market = market
        self.kernels: dict[Cut, Candidate] = {}
        self.refusals: dict[Step, str] = {}
        share = LEAST_SHARE * (_IN_A_BODY if market.is_in_body else 1)
        self._least_gain = share * sum(market.times.values())
        flow_of = functools.partial(Flow, on_cpu=market.on_cpu, least=market.prices.LIBRARY)
        flow = flow_of(market.block)
        regions, whole = list(self._regions(flow)), list[Offer]()
        wanted = [x for x in flow.native if has_pieces and self._suits_a_piece(x, flow)]
        if self._is_hopeless(regions, wanted):
            self.refusals = dict.fromkeys(flow.native, SLOWER) | flow.refusals
            return
        if wanted:
            whole, block = self._pieces(flow, regions, wanted)
            if whole:
                regions = list(self._regions(flow := flow_of(block)))
        if not self._settle(flow, whole + regions):
            flow = flow_of(flow.block, keeps_remade_apart=True)
            self._settle(flow, [*whole, *self._regions(flow)])

    def _regions(self, flow: Flow) -> Iterator[Offer]:
        order = {step: i for i, step in enumerate(flow.block.steps)}
        cuts = (cut_of(flow, x, order) for x in regions_of(flow))
        for group in twice.groups({cut: cut.whole for cut in cuts}):
            is_forced = any(not flow.remade.isdisjoint(x.whole) for x in group)
            yield Offer(self._market, group, is_forced)

    def _is_hopeless(self, regions: Sequence[Offer], wanted: Sequence[Step]) -> bool:
        """Whether kernels that took no time would gain too little. Then none is scheduled."""
        market, every = self._market, {*wanted, *(x for offer in regions for x in offer.steps)}
        most = market.time_of(every) + market.spared(every)
        is_needed = any(x.is_forced or x.saves_memory for x in regions)
        return most < self._least_gain and not is_needed

    def _pieces(
        self, flow: Flow, regions: Sequence[Offer], steps: Sequence[Step]
    ) -> tuple[list[Offer], Block]:
        """Those that win, and the block with one step for each."""
        market, block, chosen = self._market, flow.block, list[Offer]()
        rivals: dict[Step, list[Offer]] = collections.defaultdict(list)
        for offer in regions:
            for step in offer.steps:
                rivals[step].append(offer)
        wanted = [x for x in steps if not any(y.is_forced for y in rivals[x])]
        for takes in pieces.LEVELS:
            found = pieces.Pieces(block, set(filter(takes, wanted)))
            winners = []
            for cut in found.all():
                others = list(dict.fromkeys(y for x in cut.steps for y in rivals[x]))
                if beats(offer := Offer(market, [cut]), others, market):
                    winners.append(cut)
                    chosen.append(offer)
            block = found.gathered(winners) if winners else block
        return chosen, block

    def _suits_a_piece(self, step: Step, flow: Flow) -> bool:
        """A piece would keep a large formula in memory."""
        formula = flow.formulas.get(step.output) if step.outputs else None
        if formula and not formula.is_free and step.output.nbytes > self._market.spare_bytes:
            return False
        least = self._market.prices.LIBRARY
        return not (has_pairs(step) or library.has_any([step], Batch(), least))

    def _settle(self, flow: Flow, offers: Sequence[Offer]) -> bool:
        """Sets the kernels. Returns whether they compute all that another plan computes too."""
        taken = dict.fromkeys(x for x in offers if not x.refusal)
        gain = sum(x.price.xla - x.price.ours for x in taken)
        if gain < self._least_gain:
            taken = dict.fromkeys(x for x in taken if x.is_forced)
        winners = dict.fromkeys(y for x in taken for y in x.kernels)
        # Each thread spends most of its time waiting for a compiler.
        with concurrent.futures.ThreadPoolExecutor(platform.cores()) as pool:
            list(pool.map(Candidate.compile, winners))
        self.kernels, self.refusals = {}, flow.refusals
        for offer in offers:
            if cause := offer.refusal or SLOWER * (offer not in taken):
                self.refusals.update((step, cause) for x in offer.cuts for step in x.steps)
            else:
                self.kernels.update(zip(offer.cuts, offer.kernels, strict=True))
        for step in (step for x in self.kernels for step in x.whole):
            self.refusals.pop(step, None)
        return not any(x.is_forced and x.refusal for x in offers)
