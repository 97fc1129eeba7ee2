"""Drops the values that nothing reads. Most are positions, whose terms an offset has taken over."""

from collections.abc import Sequence

from jaxkern.ir import loops
from jaxkern.ir.loops import Kernel, Statement, Value


def drop_unread_values(kernel: Kernel) -> None:
    _prune(kernel.body, set())


def _prune(body: list[Statement], read: set[Value | None]) -> None:
    kept = []
    for x in reversed(body):
        if isinstance(x, Value | loops.Load) and read.isdisjoint(results_of(x)):
            continue
        read.update(_reads(x))
        if isinstance(x, loops.Compound):
            _prune(x.body, read)
        kept.append(x)
    body[:] = reversed(kept)


def results_of(x: Statement) -> Sequence[Value]:
    match x:
        case Value():
            return (x,)
        case loops.Call():
            return (x.result,)
        case loops.Load():
            return x.results
        case loops.If():
            return [result for result, _ in x.results]
        case loops.Loop() | loops.While():
            return [carry.final for carry in x.carries]
    return ()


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
        case loops.Reduce():
            return [x.value]
        case loops.If():
            return [x.condition, *(inner for _, inner in x.results)]
        case loops.Loop() | loops.While():
            own = [x.count, *(y.term for y in x.totals)] if isinstance(x, loops.Loop) else []
            return [*own, *(y for carry in x.carries for y in (carry.start, carry.following))]
    return ()
