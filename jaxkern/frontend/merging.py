"""Sums of long arrays, and choices between them, that touch only the entries that differ.

A loop that changes one entry of a buffer in each step, or adds one term to a table's gradient,
would otherwise go through the whole array each time.
"""

from jaxkern.frontend import elements
from jaxkern.frontend.arrays import Array, Filled, Stored
from jaxkern.frontend.scope import Scope
from jaxkern.frontend.updates import Update, Writes, terms_of
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Node
from jaxkern.ir.ops import Op
from jaxkern.ir.updates import first_version


def added(scope: Scope, x: Array, y: Array) -> Array | None:
    """`x + y`, if there is a better way than entry by entry."""
    if x.shape != y.shape or (scope.is_unrolled(x) and scope.is_unrolled(y)) or x.dtype.kind == "b":
        return None
    left, right = terms_of(x), terms_of(y)
    if left is not None and right is not None:
        return Update(scope, x, left + right) if left + right else None
    for total, other, terms in ((x, y, right), (y, x, left)):
        if isinstance(total, Stored) and total.is_scratch:
            if terms:
                return scope.plus_terms(total, terms)
            if not scope.alone and first_version(total.buffers[0]).op is Op.PARAM:
                return scope.plus_terms(total, [scope.whole(other)])
    return None


def either(scope: Scope, mask: Node, yes: Array, no: Array) -> Array:
    """The whole of one array or of the other."""
    b = scope.b
    if mask.op is Op.CONST or yes is no:
        return yes if mask is b.true else no
    if isinstance(yes, Filled) and isinstance(no, Filled):
        return Filled(yes.shape, yes.dtype, elements.choose(b, mask, yes.element, no.element))
    if not (scope.is_unrolled(yes) and scope.is_unrolled(no)):
        sides = ((mask, yes, no), (b(Op.NOT, mask), no, yes))
        if terms_of(yes) is not None and terms_of(no) is not None:
            terms = [_masked(b, term, m) for m, x, _ in sides for term in terms_of(x) or ()]
            return Update(scope, yes, terms, _selected(scope, mask, yes, no))
        for m, new, old in sides:
            if isinstance(new, Stored) and isinstance(old, Stored):
                pairs = zip(new.buffers, old.buffers, strict=True)
                buffers = [x for pair in pairs if (x := _rewritten(b, m, *pair))]
                if len(buffers) == len(old.buffers):
                    return Stored(b, old.dtype, buffers)
    return _selected(scope, mask, yes, no)


def _selected(scope: Scope, mask: Node, yes: Array, no: Array) -> Array:
    return scope.array(yes, lambda i: elements.choose(scope.b, mask, yes.at(i), no.at(i)))


def _masked(b: Builder, term: Writes, mask: Node) -> Writes:
    return term.changed(b, lambda position, wanted, x: (position, b(Op.AND, mask, wanted), x))


def _rewritten(b: Builder, mask: Node, new: Node, old: Node) -> Node | None:
    """If some writes made `new` from `old`: the same writes, but only where the mask holds."""
    writes = []
    while new is not old:
        if not new.writes:
            return None
        writes.append(new)
        new = new.args[0]
    for write in reversed(writes):
        _, wanted, value, *index = write.args
        old = b.write(write.op, old, b(Op.AND, mask, wanted), value, index)
    return old
