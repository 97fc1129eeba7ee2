"""PyTorch, eager and compiled, using its own fused operation wherever it has one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.cases import ROW_OPS, Case, uniform
from benchmarks.formulas import Library


def _layer_norm(x: Any, weight: Any, bias: Any, axis: int) -> Any:
    return F.layer_norm(x.movedim(axis, -1), weight.shape, weight, bias).movedim(-1, axis)


TORCH = Library(
    torch,
    equal=torch.eq,
    silu=F.silu,
    gelu=F.gelu,
    gelu_tanh=functools.partial(F.gelu, approximate="tanh"),
    gammainc=torch.special.gammainc,
    softmax=lambda x, axis: torch.softmax(x, axis),
    log_softmax=lambda x, axis: torch.log_softmax(x, axis),
    logsumexp=lambda x, axis: torch.logsumexp(x, axis),
    softmax_cross_entropy=lambda x, labels, axis: F.cross_entropy(x, labels, reduction="none"),
    layer_norm=_layer_norm,
    rms_norm=lambda x, weight, axis: F.rms_norm(x, weight.shape, weight, 1e-6),
)


def eager(case: Case, compile: bool = False) -> Callable[[], Any] | None:
    function: Any = TORCH.function(case.op)
    if function is None:
        return None
    if case.op in ROW_OPS:
        function = functools.partial(function, axis=case.axis)
    if compile:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    dtype = getattr(torch, case.dtype)
    given = enumerate(case.operands())
    args = [torch.from_numpy(x).to(dtype if i < case.floats else torch.int64) for i, x in given]
    if not case.backward:
        return lambda: function(*args)
    floats = [x.requires_grad_() for x in args[: case.floats]]
    cotangent = torch.from_numpy(uniform(8, function(*args).shape, case.dtype, -1, 1)).to(dtype)

    def run() -> Any:
        result = function(*args)
        return result, *torch.autograd.grad(result, floats, cotangent)

    return run


compiled = functools.partial(eager, compile=True)


def copy(size: int) -> Callable[[], Any]:
    """A parallel copy. Its target is reused, because a new one's page faults would be no limit."""
    source, target = (torch.from_numpy(np.ones(size, np.float32)) for _ in range(2))
    return lambda: target.copy_(source)


def to_numpy(x: Any) -> np.ndarray:
    return x.detach().double().numpy()
