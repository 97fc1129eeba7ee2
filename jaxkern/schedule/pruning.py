"""Drops the values that nothing reads. Most are positions, whose terms an offset has taken over."""

from collections.abc import Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import Kernel, Statement, Value


def drop_unread_values(kernel: Kernel) -> None:
    _prune(kernel.body, set())


def _prune(body: list[Statement], read: set[Value | None]) -> None:
    kept = []
    for x in reversed(body):
        if isinstance(x, Value | loops.Load) and read.isdisjoint(_results(x)):
            continue
        read.update(_reads(x))
        if isinstance(x, loops.Compound):
            _prune(x.body, read)
        kept.append(x)
    body[:] = reversed(kept)


def _results(x: Value | loops.Load) -> Sequence[Value]:
    return (x,) if isinstance(x, Value) else x.results


def _reads(x: Statement) -> Sequence[Value | None]:
    match x:
        case Value() | loops.Call():
            return x.args
        case loops.Load():
            return [term for term, _ in x.offset.terms]
        case loops.Store():
            return [*x.values, x.mask, *(term for term, _ in x.offset.terms)]
        case loops.Sum():
            return [x.value, x.mask, *(term for term, _ in x.offset.terms)]
        case loops.If():
            return [x.condition, *(inner for _, inner in x.results)]
        case loops.Loop() | loops.While():
            count = x.count if isinstance(x, loops.Loop) else None
            return [count, *(y for carry in x.carries for y in (carry.start, carry.following))]
    return ()
