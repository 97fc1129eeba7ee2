"""Keeps a value that is computed twice equal to itself.

The gradient of a maximum over all pairs looks for the pair that equals it. Our kernels agree with
each other to the bit, but not with XLA, which contracts products and has its own functions. So:

- In one plan, the regions that compute the same formula are all kernels, or none is.
- Two plans, such as a forward and a backward pass, cannot confer. What both compute carries a mark,
  and only kernels may compute that.
- A long sum is never computed twice: lanes may run along it in one kernel, and not in the other.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn

from jaxkern import jaxprs
from jaxkern.frontend import passages
from jaxkern.frontend.folding import LONG_SUM
from jaxkern.frontend.steps import Block, Step
from jaxkern.primitive.equality import MARK, rounds

T = TypeVar("T")


def is_short_sum(terms: int, totals: int) -> bool:
    return terms < LONG_SUM * totals


def marking(eqns: Iterable[JaxprEqn]) -> jaxprs.Apply:
    """Applies an equation, and marks its results if it is one of these."""
    chosen = {id(x) for x in eqns if any(map(rounds, jaxprs.within(x)))}

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        results = jaxprs.bind(eqn, args)
        return [checkpoint_name(y, MARK) for y in results] if id(eqn) in chosen else results

    return apply


def marked(block: Block) -> set[Step]:
    """The steps that make marked values. If that was a call's result, all those of the call."""
    producer = {x: step for step in block.steps for x in step.outputs}
    found = set[Step]()
    for mark in (x for x in block.steps if x.name == "name" and x.params["name"] == MARK):
        if (last := producer.get(mark.inputs[0])) is None:
            continue
        depth, pending = len(mark.callers), [last]
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                earlier = filter(None, map(producer.get, step.inputs))
                pending += [x for x in earlier if _are_in_one_call(x, last, depth)]
    return {x for x in found if rounds(x.eqn)}


def _are_in_one_call(a: Step, b: Step, depth: int) -> bool:
    return min(len(a.callers), len(b.callers)) > depth and a.callers[depth] is b.callers[depth]


def groups(steps: Mapping[T, Collection[Step]]) -> Iterator[list[T]]:
    """Groups the regions, given the steps that each computes."""
    order = {region: i for i, region in enumerate(steps)}
    makers: dict[Step, list[T]] = {}
    for region, own in steps.items():
        for step in (x for x in own if rounds(x.eqn)):
            makers.setdefault(step, []).append(region)
    links = [*([x] for x in steps), *(x for x in makers.values() if len(x) > 1)]
    return (sorted(group, key=order.__getitem__) for group in passages.classes(links))
