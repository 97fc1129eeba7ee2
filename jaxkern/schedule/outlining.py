"""Makes functions of a kernel's long maths, if writing out every use would slow the compiler."""

import numpy as np

from jaxkern.ir.code import Code, variable
from jaxkern.ir.loops import Call, Compound, Function, Kernel, Value, walk
from jaxkern.ir.ops import Op
from jaxkern.schedule.target import Target


def outline_maths(kernel: Kernel, target: Target) -> None:
    every = list(walk([*kernel.shared_pieces(), *kernel.body]))
    uses = {x for x in every if isinstance(x, Value) and x.op in target.long_maths}
    if len(uses) <= target.inlined_maths:
        return
    functions: dict[tuple[Op, np.dtype], Function] = {}
    bodies = [x.body for x in every if isinstance(x, Compound)]
    for body in (kernel.body, *bodies):
        for i, x in enumerate(body):
            if isinstance(x, Value) and x in uses:
                if (key := (x.op, x.dtype)) not in functions:
                    functions[key] = _function(x)
                body[i] = Call(x, functions[key], x.args)
                x.op, x.args = Op.PARAM, ()
    kernel.functions = list(functions.values())


def _function(like: Value) -> Function:
    code, params = Code(), tuple(variable(x.dtype, True) for x in like.args)
    return Function(params, code.body, code.op(like.op, like.dtype, *params))
