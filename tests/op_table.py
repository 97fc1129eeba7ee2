"""One row for each built-in. A test fails if a built-in has none."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

BOOL = ("bool",)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
REAL = (*BOOL, *INTEGERS, *FLOATS)
ALL = (*REAL, *COMPLEX)


@dataclasses.dataclass(frozen=True)
class Op:
    """A binary built-in.

    Attributes:
      reference: gives the values. Floats reach it in a wider type, unless it is `in_own_type`.
      twin: gives the result's type.
      ulp: the bound for real floats; 0 means correctly rounded.
      smooth: whether it has a derivative to check.
    """

    name: str
    reference: Callable
    twin: Callable
    dtypes: tuple[str, ...] = ALL
    ulp: float = 0
    smooth: bool = True
    in_own_type: bool = False


def numpy_op(name, dtypes=ALL, **options):
    return Op(name, getattr(np, name), getattr(jnp, name), dtypes, **options)


def _extreme(function, prefers_negative):
    """NumPy leaves the sign of equal zeros to the platform. IEEE 754 does not."""

    def reference(x, y):
        if x.dtype.kind != "f":
            return function(x, y)
        return np.where(x == y, np.where(np.signbit(x) == prefers_negative, x, y), function(x, y))

    return reference


def _power(x, y):
    if x.dtype.kind not in "iu":
        return np.power(x, y)
    reciprocal = np.where(x == 1, 1, np.where(x == -1, 1 - 2 * (y & 1), 0)).astype(x.dtype)
    return np.where(y < 0, reciprocal, np.power(x, np.maximum(y, 0)))


def _nextafter(x, y):
    """NumPy's float16 alone gives x for equal zeros, where C gives y."""
    return np.where(x == y, y, np.nextafter(x, y))


def _x_times(logarithm):
    return lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * logarithm(y))


def _prelu(module):
    return lambda x, slope: module.where(x >= 0, x, slope * x)


_NUMBERS = (*INTEGERS, *FLOATS, *COMPLEX)
_BITS = (*BOOL, *INTEGERS)
_RELATIONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

BINARY = (
    numpy_op("add", in_own_type=True),
    numpy_op("subtract", _NUMBERS, in_own_type=True),
    numpy_op("multiply", in_own_type=True),
    numpy_op("divide", in_own_type=True),
    numpy_op("floor_divide", REAL, smooth=False, in_own_type=True),
    numpy_op("remainder", REAL, in_own_type=True),
    numpy_op("fmod", REAL),
    Op("pow", _power, jnp.power, ulp=1),
    Op("squared_difference", lambda x, y: (x - y) * (x - y), jnp.subtract, _NUMBERS, ulp=3),
    Op("divide_no_nan", lambda x, y: np.where(y == 0, 0, x / y), jnp.divide, in_own_type=True),
    *(numpy_op(name, smooth=False) for name in _RELATIONS),
    Op("maximum", _extreme(np.maximum, False), jnp.maximum),
    Op("minimum", _extreme(np.minimum, True), jnp.minimum),
    *(numpy_op(f"logical_{name}", smooth=False) for name in ("and", "or", "xor")),
    *(numpy_op(f"bitwise_{name}", _BITS, smooth=False) for name in ("and", "or", "xor")),
    *(numpy_op(f"bitwise_{side}_shift", _BITS, smooth=False) for side in ("left", "right")),
    numpy_op("atan2", REAL, ulp=3),
    numpy_op("hypot", REAL, ulp=1.5),
    numpy_op("logaddexp", REAL, ulp=3.5),
    numpy_op("copysign", REAL),
    Op("nextafter", _nextafter, jnp.nextafter, REAL, smooth=False, in_own_type=True),
    Op("xlogy", _x_times(np.log), jnp.divide, REAL, ulp=2.5),
    Op("xlog1py", _x_times(np.log1p), jnp.divide, REAL, ulp=3.5),
    Op("prelu", _prelu(np), _prelu(jnp), REAL, in_own_type=True),
)

ALIASES = {
    "sub": "subtract",
    "mul": "multiply",
    "mod": "remainder",
    "power": "pow",
    "arctan2": "atan2",
}


@dataclasses.dataclass(frozen=True)
class RowOp:
    """A row built-in, as a function of `(x, *extra, axis)`.

    Attributes:
      reference: NumPy or SciPy, for the values.
      formula: plain jax.numpy, for the derivatives.
      extra: `"weight"` for an array of the row's shape, `"label"` for an integer for each row.
      cancels: whether the result is a sum of terms of either sign.
    """

    name: str
    reference: Callable
    formula: Callable
    extra: tuple[str, ...] = ()
    cancels: bool = False


def _spread(weight, x, axis):
    axes = np.atleast_1d(axis) % x.ndim
    return weight.reshape([n if d in axes else 1 for d, n in enumerate(x.shape)])


def _layer_norm(x, weight, bias, axis):
    centred = x - x.mean(axis, keepdims=True)
    normal = centred / ((centred**2).mean(axis, keepdims=True) + 1e-5) ** 0.5
    return normal * _spread(weight, x, axis) + _spread(bias, x, axis)


def _rms_norm(x, weight, axis):
    return x / ((x**2).mean(axis, keepdims=True) + 1e-6) ** 0.5 * _spread(weight, x, axis)


def _cross_entropy(module, log_softmax):
    def loss(logits, labels, axis):
        axes = sorted(np.atleast_1d(axis) % logits.ndim)
        rows = module.moveaxis(logits, axes, range(-len(axes), 0)).reshape(*labels.shape, -1)
        return -module.take_along_axis(log_softmax(rows, -1), labels[..., None], -1)[..., 0]

    return loss


ROWS = (
    RowOp("softmax", scipy.special.softmax, jax.nn.softmax),
    RowOp("log_softmax", scipy.special.log_softmax, jax.nn.log_softmax),
    RowOp("logsumexp", scipy.special.logsumexp, jax.nn.logsumexp, cancels=True),
    RowOp("layer_norm", _layer_norm, _layer_norm, ("weight", "weight"), cancels=True),
    RowOp("rms_norm", _rms_norm, _rms_norm, ("weight",)),
    RowOp(
        "softmax_cross_entropy",
        _cross_entropy(np, scipy.special.log_softmax),
        _cross_entropy(jnp, jax.nn.log_softmax),
        ("label",),
    ),
)


def row_arguments(op, rng, shape, axis, dtype):
    axes = sorted(np.atleast_1d(axis) % len(shape))
    row = [shape[d] for d in axes]
    batch = [n for d, n in enumerate(shape) if d not in axes]
    make = {
        "weight": lambda: rng.normal(size=row).astype(jnp.dtype(dtype)),
        "label": lambda: np.asarray(rng.integers(np.prod(row), size=batch, dtype=np.int32)),
    }
    return [(2 * rng.normal(size=shape)).astype(jnp.dtype(dtype)), *(make[k]() for k in op.extra)]
