"""What is measured: an operation, the shapes and dtype of its operands, and the direction."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

Shape = tuple[int, ...]

SQUARE = (1024, 1024)
ROW_OPS = ("softmax", "log_softmax", "logsumexp", "softmax_cross_entropy", "layer_norm", "rms_norm")
# XLA calls scalar code for these, so they would flatter any mean.
SLOW_IN_XLA = ("pow", "atan2", "remainder", "floor_divide")
MEMORY_BOUND = ("add", "subtract", "multiply", "squared_difference", "equal", "huber", "chain")
COMPUTE_BOUND = ("pow", "kepler", "betainc", "gammainc")

# Each operand is uniform over its range. The default is (-3, 3).
_POSITIVE, _PARAMETER = (0.1, 4.0), (0.5, 30.0)
_RANGES: dict[str, list[tuple[float, float]]] = {
    "pow": [_POSITIVE],
    "log_times": [_POSITIVE],
    "remainder": [(-100, 100), _POSITIVE],
    "floor_divide": [(-1000, 1000), (1, 9)],
    "adam": [(-1, 1), (-1, 1), (-1, 1), _POSITIVE],
    "kepler": [(0, 2 * math.pi), (0, 0.95)],
    "betainc": [_PARAMETER, _PARAMETER, (0, 1)],
    "gammainc": [_PARAMETER, _PARAMETER],
}


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shapes: tuple[Shape, ...]
    dtype: str = "float32"
    backward: bool = False
    axis: int = -1
    quick: bool = False

    @property
    def size(self) -> int:
        return math.prod(np.broadcast_shapes(*self.shapes[: self.floats]))

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def floats(self) -> int:
        """How many operands have the case's dtype. A label comes after them."""
        return len(self.shapes) - (self.op == "softmax_cross_entropy")

    @property
    def name(self) -> str:
        shown = self.shapes[:1] if self.op in ROW_OPS else dict.fromkeys(self.shapes)
        shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in shown)
        axis = f" axis {self.axis}" * (self.axis != -1)
        return f"{self.op} {self.dtype} {shapes}{axis}{' +backward' * self.backward}"

    def operands(self) -> list[np.ndarray]:
        """The same in every process. Floats are exact in the case's dtype, held in a wider one."""
        ranges = _RANGES.get(self.op, [])
        arrays = [
            uniform(i, shape, self.dtype, *(ranges[i] if i < len(ranges) else (-3, 3)))
            for i, shape in enumerate(self.shapes[: self.floats])
        ]
        labels = [uniform(9, s, "int32", 0, self.shapes[0][-1]) for s in self.shapes[self.floats :]]
        return arrays + labels


def uniform(seed: int, shape: Shape, dtype: str, low: float, high: float) -> np.ndarray:
    # Repeating a block is quicker than drawing 2**26 numbers, and too long to be predicted.
    block = np.random.default_rng(seed).uniform(low, high, min(math.prod(shape), 1_000_003))
    if dtype == "bfloat16":
        block = (block.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    return np.resize(block if dtype == "bfloat16" else block.astype(dtype), shape)


def _flat(op: str, size: int, count: int = 2, **options: Any) -> Case:
    return Case(op, ((size,),) * count, **options)


def _rows(op: str, shape: Shape, axis: int = -1, **options: Any) -> Case:
    weights = {"layer_norm": 2, "rms_norm": 1}.get(op, 0)
    labels = (shape[:-1],) * (op == "softmax_cross_entropy")
    shapes = (shape, *((shape[axis],),) * weights, *labels)
    return Case(op, shapes, axis=axis, **options)


def _both_ways(case: Case) -> list[Case]:
    return [case, dataclasses.replace(case, backward=True)]


def _binary() -> Iterator[Case]:
    for op in ("subtract", "equal", "squared_difference"):
        for other in (SQUARE, (), (1024,), (1024, 1)):
            yield Case(op, (SQUARE, other), quick=op == "subtract")
    for size in (2**10, 2**14, 2**17, 1_000_003, 2**24, 2**26):
        yield _flat("subtract", size, quick=size == 2**24)
    for op in (*SLOW_IN_XLA, "hypot"):
        yield _flat(op, 2**20, quick=op != "hypot")
    yield from _both_ways(_flat("logaddexp", 2**20))
    yield _flat("pow", 2**20, dtype="float64")
    yield _flat("floor_divide", 2**20, dtype="int32")
    for op, dtype in (("add", "int32"), ("multiply", "bfloat16"), ("subtract", "float64")):
        yield _flat(op, 2**20, dtype=dtype)
    for shapes in [
        (SQUARE, (1024,)),
        ((349525, 3), (3,)),
        ((349525, 3), (349525, 1)),
        ((1024, 1), (1, 1024)),
    ]:
        yield from _both_ways(Case("multiply", shapes))


def _fused() -> Iterator[Case]:
    for op, other in (("swiglu", SQUARE), ("bias_gelu", (1024,)), ("huber", SQUARE)):
        yield from _both_ways(Case(op, (SQUARE, other), quick=op == "bias_gelu"))
    yield from _both_ways(Case("swiglu", (SQUARE, SQUARE), "bfloat16"))
    yield from _both_ways(Case("bias_gelu", (SQUARE, (1024,)), "float64"))
    yield from _both_ways(_flat("swiglu", 2**24))
    yield _flat("swiglu", 2**14)
    for size in (2**20, 2**24):
        yield _flat("adam", size, 4)
    for op in ("chain", "chain_of_built_ins"):
        yield _flat(op, 2**20, 4)
    for dtype in ("float64", "float32"):
        for op in ("exp_times", "log_times", "sin_times"):
            yield _flat(op, 2**20, dtype=dtype)
        yield _flat("gelu", 2**20, 1, dtype=dtype)


def _row_cases() -> Iterator[Case]:
    for op in ROW_OPS:
        yield from _both_ways(_rows(op, SQUARE, quick=True))
    for shape in ((65536, 16), (64, 32768)):
        yield from _both_ways(_rows("layer_norm", shape))
    for op in ("softmax", "layer_norm"):
        for shape in ((16, 1024), (128, 1024), (16384, 1024)):
            yield from _both_ways(_rows(op, shape))
        yield _rows(op, (1001, 999))
        yield from _both_ways(_rows(op, SQUARE, axis=0))
        for dtype in ("bfloat16", "float64"):
            yield from _both_ways(_rows(op, SQUARE, dtype=dtype))
    for op in ("softmax", "softmax_cross_entropy"):
        yield from _both_ways(_rows(op, (104858, 10)))
    for op in ("softmax", "logsumexp"):
        yield _rows(op, (1, 2**22))


def _solvers() -> Iterator[Case]:
    yield from _both_ways(_flat("kepler", 2**20, dtype="float64"))
    yield _flat("betainc", 2**20, 3, dtype="float64")
    yield _flat("gammainc", 2**20, dtype="float64")


CPU = [*_binary(), *_fused(), *_row_cases(), *_solvers()]

# Pairs that differ in size by a factor of ten, both beyond the cache.
SCALING = [
    (_flat("subtract", 10 * 2**20), _flat("subtract", 100 * 2**20)),
    tuple(_rows("layer_norm", (rows, 1024), backward=True) for rows in (10240, 102400)),
]


def on_gpu(shrink: int) -> list[Case]:
    """`shrink` divides the sizes, for a rehearsal."""
    rows = 2**18 // shrink
    forward = [
        *(_flat(op, 1024 * rows) for op in ("subtract", "pow", "swiglu")),
        Case("multiply", ((rows, 1024), (1024,))),
        Case("bias_gelu", ((rows, 1024), (1024,)), "bfloat16"),
        *(_rows(op, (rows, 1024)) for op in ("softmax", "layer_norm")),
    ]
    return [case for each in forward for case in _both_ways(each)]
