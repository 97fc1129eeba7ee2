"""Turns many thin products into one of matrices, which loads each entry far less often.

A recurrent net adds an outer product to its weights' gradient in each step, and so reads and writes
all of that gradient. Kept for the end, the steps' vectors are the two sides of one product. Only
the order of sums changes.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxkern import jaxprs
from jaxkern.jaxprs import compat, slicing, type_of

# A product is thin if one side has up to this many entries. The other two have at least the next
# number each, and make a matrix of the last.
_THIN, _LEAST_SIDE, _LEAST_MATRIX = 8, 12, 512
# What a loop keeps for its products may have this many entries.
_MOST_KEPT = 2**22
_ADDITIONS = ("add", "add_any")


def sides_of(shapes: Sequence[Sequence[int]], numbers: Any) -> tuple[int, int, int]:
    """The entries of a `dot_general`'s two free sides, and of the side that it sums."""
    left, right = (
        math.prod(n for d, n in enumerate(shape) if d not in (*summed, *batch))
        for shape, summed, batch in zip(shapes, *numbers, strict=True)
    )
    return left, right, math.prod(shapes[0][d] for d in numbers[0][0])


def _sides(eqn: JaxprEqn) -> tuple[int, ...]:
    """None at all, unless it is a product whose terms can be regrouped without more rounding."""
    if eqn.primitive.name != "dot_general":
        return ()
    shapes, dtype = [type_of(x).shape for x in eqn.invars], type_of(eqn.outvars[0]).dtype
    is_known = all(isinstance(n, int) for shape in shapes for n in shape)
    return (
        sides_of(shapes, eqn.params["dimension_numbers"])
        if is_known and dtype.kind in "fc" and dtype.itemsize >= 4
        else ()
    )


def _is_matrix(m: int, n: int) -> bool:
    return min(m, n) >= _LEAST_SIDE and m * n >= _LEAST_MATRIX


def _is_thin(eqn: JaxprEqn) -> bool:
    return bool(sides := sorted(_sides(eqn))) and sides[0] <= _THIN and _is_matrix(*sides[1:])


def _size(variables: Sequence[Any]) -> int:
    return sum(math.prod(type_of(x).shape) for x in variables)


def _anywhere(test: Callable[[JaxprEqn], bool], eqn: JaxprEqn) -> bool:
    return any(map(test, jaxprs.within(eqn)))


def regrouped(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """For a jaxpr that is differentiated no more."""
    if any(
        eqn.primitive.name == "scan" and _anywhere(_is_thin, eqn)
        for eqn in jaxprs.equations(jaxpr.jaxpr)
    ):
        jaxpr = _retraced(jaxpr, _out_of_loops)
    return _with_sums_in_products(jaxpr)


def _retraced(jaxpr: ClosedJaxpr, apply: jaxprs.Apply) -> ClosedJaxpr:
    new = jaxprs.trace(lambda *args: jaxprs.run(jaxpr, args, apply), jaxpr.in_avals)
    return jaxprs.prune(new, [True] * len(new.out_avals), keep_inputs=True)[0]


def _out_of_loops(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    if not _anywhere(_is_thin, eqn) or _anywhere(
        lambda x: x.primitive.name == "pure_callback", eqn
    ):
        return jaxprs.bind(eqn, args)
    if eqn.primitive.name == "scan" and eqn.params["length"] > _THIN:
        return _Scan(eqn).run(args)
    return jaxprs.rebind(eqn, args, _out_of_loops)


class _Uses:
    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        inner = jaxpr.jaxpr
        self._makers = {x: eqn for eqn in inner.eqns for x in eqn.outvars}
        read = (x for eqn in inner.eqns for x in eqn.invars)
        self.count = collections.Counter(slicing.variables([*read, *inner.outvars]))

    def maker(self, x: Any, *names: str) -> JaxprEqn | None:
        """The equation that makes a value for one reader alone, if it is of such a primitive."""
        eqn = self._makers.get(x) if isinstance(x, Var) and self.count[x] == 1 else None
        return eqn if eqn and eqn.primitive.name in names else None

    def terms(self, x: Any) -> Iterator[Any]:
        eqn = self.maker(x, *_ADDITIONS)
        if eqn and all(type_of(y).shape == type_of(x).shape for y in eqn.invars):
            yield from (term for y in eqn.invars for term in self.terms(y))
        else:
            yield x

    def product(self, x: Any) -> JaxprEqn | None:
        """The one that a value is, but for the order of its axes."""
        while eqn := self.maker(x, "transpose"):
            x = eqn.invars[0]
        return self.maker(x, "dot_general")


class _Scan:
    """A scan whose thin products are taken for all steps at once, if no step waits for them."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self._params = eqn.params
        self._body = body = _retraced(slicing.without_jits(eqn.params["jaxpr"]), _out_of_loops)
        first, count = compat.scan_counts(eqn.params)
        inner, self._uses = body.jaxpr, _Uses(body)
        self._constants, self._carries = inner.invars[:first], inner.invars[first : first + count]
        self._inputs, self._outputs = inner.invars[first + count :], inner.outvars[count:]
        self._changing = slicing.reached(body, inner.invars[first:])
        self._room = _MOST_KEPT // eqn.params["length"]
        # For each carry: the terms that stay in the loop, and those that are added after it.
        self._terms = list(map(self._split, self._carries, inner.outvars))
        self._late = [x for x in self._outputs if self._moves(self._uses.product(x), is_sum=False)]
        waiting = slicing.reached(body, self._carries)
        early = (x for x in inner.eqns if waiting.isdisjoint(x.outvars) and x not in self._after())
        self._early = [x.outvars[0] for x in early if self._moves(x, is_sum=False)]

    def _moves(self, eqn: JaxprEqn | None, is_sum: bool) -> bool:
        """Whether the steps, taken together, give a product its missing side."""
        if not eqn or not _is_thin(eqn):
            return False
        sides = _sides(eqn)
        changes = [isinstance(x, Var) and x in self._changing for x in eqn.invars]
        if is_sum:
            is_thin = all(changes) and sides[2] <= _THIN
        else:
            is_thin = changes.count(True) == 1 and sides[changes.index(True)] <= _THIN
        kept = _size([*(x for x, flag in zip(eqn.invars, changes, strict=True) if flag)])
        kept += _size(eqn.outvars) * (not is_sum)
        self._room -= kept * (fits := is_thin and kept <= self._room)
        return fits

    def _split(self, carry: Var, result: Any) -> tuple[list[Any], list[Var]]:
        terms = list(self._uses.terms(result))
        if self._uses.count[carry] != 1 or not any(x is carry for x in terms):
            return [result], []
        late = [x for x in terms if self._moves(self._uses.product(x), is_sum=True)]
        return (
            ([x for x in terms if not any(x is y for y in late)], late) if late else ([result], [])
        )

    def _after(self) -> list[JaxprEqn]:
        moved = [*self._late, *(x for _, late in self._terms for x in late)]
        return list(filter(None, map(self._uses.product, moved)))

    def run(self, args: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._body.jaxpr.invars, args, strict=True))
        constants, inputs = (
            {x: given[x] for x in each} for each in (self._constants, self._inputs)
        )
        factors = (x for eqn in self._after() for x in slicing.variables(eqn.invars))
        kept = [x for x in dict.fromkeys(factors) if x in self._changing and x not in inputs]
        kept += [x for x in self._outputs if not any(x is y for y in self._late)]

        def for_all(known: dict[Var, Any], wanted: Sequence[Var]) -> list[Any]:
            def one(*xs: Any) -> list[Any]:
                return slicing.evaluate(
                    self._body, constants | dict(zip(known, xs, strict=True)), wanted
                )

            return jax.vmap(one)(*known.values()) if wanted else []

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            known = constants | dict(zip((*self._carries, *inputs), (*carry, *xs), strict=True))
            staying = [x for terms, _ in self._terms for x in terms]
            values = iter(slicing.evaluate(self._body, known, [*staying, *kept]))
            sums = [[next(values) for _ in terms] for terms, _ in self._terms]
            return [sum(rest, first) for first, *rest in sums], list(values)

        inputs |= dict(zip(self._early, for_all(inputs, self._early), strict=True))
        options = {key: self._params[key] for key in ("length", "reverse", "unroll")}
        start = [given[x] for x in self._carries]
        carries, stacked = lax.scan(step, start, list(inputs.values()), **options)
        known = inputs | {x: y for x, y in zip(kept, stacked, strict=True) if isinstance(x, Var)}
        for k, (_, late) in enumerate(self._terms):
            carries[k] = sum((lax.reduce_sum(x, [0]) for x in for_all(known, late)), carries[k])
        found = dict(
            zip(map(id, (*kept, *self._late)), (*stacked, *for_all(known, self._late)), strict=True)
        )
        return [*carries, *(found[id(x)] for x in self._outputs)]


def _with_sums_in_products(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A sum over a batch of products is one product, with that batch as part of its summed side."""

    def is_wanted(eqn: JaxprEqn) -> bool:
        sides = _sides(eqn)
        return bool(sides and eqn.params["dimension_numbers"][1][0]) and _is_matrix(*sides[:2])

    names = {x.primitive.name for x in jaxprs.equations(jaxpr.jaxpr)}
    if "reduce_sum" not in names or not any(map(is_wanted, jaxprs.equations(jaxpr.jaxpr))):
        return jaxpr
    flat = slicing.without_jits(jaxpr)
    uses, values = _Uses(flat), dict[Var, Any]()

    def read(x: Any) -> Any:
        return values[x] if isinstance(x, Var) else x.val

    def total(x: Any, axes: Sequence[int]) -> Any:
        if len(terms := list(uses.terms(x))) > 1 and any(uses.product(y) for y in terms):
            first, *rest = (total(y, axes) for y in terms)
            return sum(rest, first)
        if eqn := uses.maker(x, "transpose"):
            order = eqn.params["permutation"]
            kept = [old for new, old in enumerate(order) if new not in axes]
            inner = total(eqn.invars[0], sorted(order[d] for d in axes))
            return lax.transpose(inner, [sorted(kept).index(d) for d in kept])
        if eqn := uses.maker(x, "reduce_sum"):
            (y,), summed = eqn.invars, eqn.params["axes"]
            kept = [d for d in range(type_of(y).ndim) if d not in summed]
            return total(y, sorted([*summed, *(kept[d] for d in axes)]))
        if (eqn := uses.maker(x, "dot_general")) and is_wanted(eqn):
            summed, batch = eqn.params["dimension_numbers"]
            if max(axes, default=0) < len(batch[0]):
                numbers = (
                    tuple((*(b[d] for d in axes), *s) for s, b in zip(summed, batch, strict=True)),
                    tuple(tuple(n for d, n in enumerate(b) if d not in axes) for b in batch),
                )
                params = {**eqn.params, "dimension_numbers": numbers, "out_sharding": None}
                return jaxprs.bind(eqn, list(map(read, eqn.invars)), params)[0]
        return lax.reduce_sum(read(x), axes)

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        values.update((x, y) for x, y in zip(eqn.invars, args, strict=True) if isinstance(x, Var))
        if eqn.primitive.name == "reduce_sum":
            return [total(eqn.invars[0], eqn.params["axes"])]
        return jaxprs.bind(eqn, args)

    return _retraced(flat, apply)
