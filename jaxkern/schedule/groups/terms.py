"""Tells which terms of a sum are themselves sums of products, and so can be opened into it."""

from collections.abc import Sequence

from jaxkern.ir.attributes import Traits
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op


def _is_zero(x: Node) -> bool:
    return x.op is Op.CONST and not x.attr


def sum_behind(x: Node) -> Node | None:
    """The nest whose one plain sum it is."""
    if x.op is not Op.GET or (owner := x.args[0]).op is not Op.NEST:
        return None
    is_plain = owner.attr.traits == Traits((Op.ADD,)) and owner.args[0].op is Op.CONST
    return owner if is_plain and _is_zero(owner.starts[0]) else None


def factors(x: Node) -> list[Sequence[Node]]:
    """Those of each term, if it is an unrolled sum of products."""
    pairs: list[Sequence[Node]] = []
    while x.op is Op.FMA:
        pairs.append(x.args[:2])
        x = x.args[2]
    return pairs[::-1] if _is_zero(x) else []


def has_product(x: Node) -> bool:
    return any(map(has_product, x.args)) if x.op is Op.ADD else bool(factors(x) or sum_behind(x))
