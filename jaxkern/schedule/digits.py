"""A GPU's thread finds its place in each array from one number, as if from that number's digits."""

import math
from collections.abc import Sequence

from jaxkern.ir.code import Code
from jaxkern.ir.loops import Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import Op


def digit(code: Code, index: Value, sizes: Sequence[int], i: int) -> Value:
    """The outermost is not wrapped, so a run of whole axes costs no division."""
    x = code(Op.DIV, index, math.prod(sizes[i + 1 :]))
    if math.prod(sizes[:i]) == 1:
        return x
    return code(Op.SUB, x, code(Op.MUL, code(Op.DIV, x, sizes[i]), sizes[i]))


def placed(code: Code, index: Value, axes: Sequence[tuple[int, int]]) -> Offset:
    """`axes` has the size and the stride of each."""
    sizes = [size for size, _ in axes]
    return Offset(tuple((digit(code, index, sizes, i), n) for i, (_, n) in enumerate(axes) if n))
