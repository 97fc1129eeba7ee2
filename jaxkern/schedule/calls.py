"""A graph that others call, as one piece. Its arguments and results lie in the lane's scratch."""

from collections.abc import Sequence

import numpy as np

from jaxkern.ir.code import Code
from jaxkern.ir.loops import Buffer, Piece, Place, Run, Store, Value
from jaxkern.ir.offsets import Offset


class Routine:
    """No call is recursive, so one place for each argument and result serves them all."""

    def __init__(self, arguments: Sequence[np.dtype], results: Sequence[np.dtype]) -> None:
        self._buffers: dict[np.dtype, Buffer] = {}
        self.arguments, self.results = (list(map(self._place, x)) for x in (arguments, results))
        self.piece = Piece([])

    def _place(self, dtype: np.dtype) -> tuple[Buffer, Offset]:
        buffer = self._buffers.setdefault(dtype, Buffer(Place.LANE, dtype, 0))
        buffer.size = (offset := buffer.size or 0) + 1
        return buffer, Offset((), offset)

    def call(self, code: Code, args: Sequence[Value], varying: bool) -> list[Value]:
        for x, place in zip(args, self.arguments, strict=True):
            code.add(Store((x,), *place))
        code.add(Run(self.piece))
        return [code.load(*place, varying) for place in self.results]
