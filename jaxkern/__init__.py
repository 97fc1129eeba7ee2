"""Write a JAX kernel once: SIMD C++ on CPU, Pallas on GPU, with derivatives, vmap and sharding."""

from jaxkern.api.fused import fuse
from jaxkern.api.reports import explain
from jaxkern.api.twins import vectorize, vmap
from jaxkern.config import backend
from jaxkern.errors import FallbackWarning
from jaxkern.kernel import elementwise, rowwise
from jaxkern.ops.arithmetic import (
    add,
    divide,
    divide_no_nan,
    floor_divide,
    fmod,
    multiply,
    pow,
    remainder,
    squared_difference,
    subtract,
)
from jaxkern.ops.comparison import (
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
)
from jaxkern.ops.logic import (
    bitwise_and,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    logical_and,
    logical_or,
    logical_xor,
)
from jaxkern.ops.maths import atan2, copysign, hypot, logaddexp, nextafter, prelu, xlog1py, xlogy
from jaxkern.ops.nn import (
    layer_norm,
    log_softmax,
    logsumexp,
    rms_norm,
    softmax,
    softmax_cross_entropy,
)

sub = subtract
mul = multiply
mod = remainder
power = pow
arctan2 = atan2

__all__ = [
    "FallbackWarning",
    "add",
    "arctan2",
    "atan2",
    "backend",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "copysign",
    "divide",
    "divide_no_nan",
    "elementwise",
    "equal",
    "explain",
    "floor_divide",
    "fmod",
    "fuse",
    "greater",
    "greater_equal",
    "hypot",
    "layer_norm",
    "less",
    "less_equal",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "maximum",
    "minimum",
    "mod",
    "mul",
    "multiply",
    "nextafter",
    "not_equal",
    "pow",
    "power",
    "prelu",
    "remainder",
    "rms_norm",
    "rowwise",
    "softmax",
    "softmax_cross_entropy",
    "squared_difference",
    "sub",
    "subtract",
    "vectorize",
    "vmap",
    "xlog1py",
    "xlogy",
]
