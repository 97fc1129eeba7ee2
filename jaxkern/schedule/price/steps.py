"""What XLA computes for one step on a CPU, apart from moving its arrays."""

import math
from collections.abc import Mapping

from jaxkern.frontend.batches import Batch
from jaxkern.frontend.steps import Step, Var
from jaxkern.maths import linalg
from jaxkern.schedule.price.work import NEAR, Work

REDUCTIONS = (
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("reduce_xor", "reduce", "argmax", "argmin"),
)
RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
# These only say where each entry is.
VIEWS = (
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "split", "unstack", "dynamic_slice"),
    *("iota", "copy", "name", "stop_gradient", "random_wrap", "random_unwrap"),
)
_EDGES = ("concatenate", "pad", "stack")
_SHUFFLES = ("transpose", "rev", "tile")
MOVES = (*VIEWS, *_EDGES, *_SHUFFLES, "dynamic_update_slice")

_FUNCTIONS = {
    "quotient": ("div", "sqrt", "rsqrt", "rem"),
    "exp": ("exp", "exp2", "expm1", "tanh", "logistic", "erf", "erfc", "sinh", "cosh"),
    "log": ("log", "log2", "log1p", "asinh", "acosh", "atanh", "erf_inv", "cumlogsumexp"),
    "sin": ("sin", "cos", "tan", "asin", "acos", "atan", "sinpi", "tanpi", "cospi"),
    "pow": ("pow", "atan2", "cbrt", "lgamma", "digamma", "bessel_i0e", "bessel_i1e"),
    "series": ("igamma", "igammac", "regularized_incomplete_beta", "polygamma", "zeta"),
    "bits": ("threefry2x32",),
    "draw": ("random_gamma", "random_poisson"),
}
FUNCTIONS = {name: kind for kind, names in _FUNCTIONS.items() for name in names}
# XLA's vectors run along the last axis. A shorter one leaves them idle.
_SHORT_AXIS = 8
# Its library takes a reduction of so many entries. It adds fewer one by one.
_LIBRARY_TOTAL = 4096
# A product with no shorter side has its library's tiles. So has a convolution's of its features.
_TILED_SIDE, _TILED_FEATURES = 8, 8
# One with no longer side is written out.
_TINY_SIDE = 4
# Lines that lie a multiple of this apart evict each other.
_ALIASING_BYTES = 1024
_ITERATED = ("eigh", "svd")


def is_update(step: Step) -> bool:
    """Whether it writes over its first operand."""
    return step.name.startswith("scatter") or step.name == "dynamic_update_slice"


def is_fused(step: Step) -> bool:
    """Whether its readers can compute its entries as they need them."""
    if step.name in MOVES or step.name == "gather":
        return not is_update(step)
    is_plain = FUNCTIONS.get(step.name) not in ("series", "draw") and not step.bodies
    return bool(step.rule and step.rule.is_elementwise) and is_plain


def work_of(step: Step, batch: Batch) -> Mapping[str, float]:
    name = step.name
    if not step.outputs or not (size := batch.size(step.output)):
        return {}
    first = step.inputs[0] if step.inputs else step.output
    width = max(_width(first), _width(step.output))
    if name == "dot_general":
        return _product(step, batch)
    if name in linalg.FORMS:
        return _decomposition(step, batch)
    if name == "conv_general_dilated":
        weights, spec = step.inputs[1], step.params["dimension_numbers"].rhs_spec
        is_tiled = min(weights.shape[d] for d in spec[:2]) >= _TILED_FEATURES
        terms = size * weights.size / weights.shape[spec[0]] * width
        return {
            "library": 1,
            "tiled convolution" if is_tiled else "convolution": terms,
            "patch": terms / weights.shape[spec[0]],
        }
    if "window_dimensions" in step.params:
        return {
            "window": batch.size(first if "scatter" in name else step.output)
            * math.prod(step.params["window_dimensions"])
        }
    if name in REDUCTIONS:
        rows = {"short row": size} if (total := _reduction(step, batch)) == "short total" else {}
        return {total: batch.size(first) * width, **rows}
    if name in RUNNING:
        return {"running": size, **({FUNCTIONS[name]: size} if name in FUNCTIONS else {})}
    if name == "sort":
        return {"sort": size * math.log2(max(first.shape[step.params["dimension"]], 2))}
    if name == "fft":
        return {"fft": batch.size(first) * math.log2(max(math.prod(step.params["fft_lengths"]), 2))}
    if name == "top_k":
        return {"top": batch.size(first)}
    if is_update(step) or name in ("gather", "dynamic_slice"):
        return _indexed(step, batch)
    if name in _EDGES:
        return {"edge" if breaks_vectors(step) else "outer edge": batch.nbytes(step.output)}
    if name in _SHUFFLES or name == "slice":
        return {"shuffle" if breaks_vectors(step) else "slice": size * width}
    if name in VIEWS or (name == "convert_element_type" and first.dtype == step.output.dtype):
        return {}
    kind = FUNCTIONS.get(name)
    if "c" in (getattr(x.dtype, "kind", "") for x in (first, step.output)):
        return {"complex function" if kind else "complex": size}
    if kind:
        return {kind + " 64" * (width > 1 and kind in ("exp", "log", "sin", "pow")): size}
    last = next((n for n in reversed(step.output.shape) if n > 1), size)
    return {"short" if last < _SHORT_AXIS else "plain": size * width}


def breaks_vectors(step: Step) -> bool:
    """Whether neighbours in its result are not all neighbours in one operand."""
    name, params = step.name, step.params
    if name in _EDGES:
        return any(x.shape[-1:] != step.output.shape[-1:] for x in step.inputs if x.shape)
    if name == "transpose":
        return tuple(params["permutation"][-1:]) != (step.output.ndim - 1,)
    if name == "gather":
        return tuple(params["slice_sizes"][-1:]) <= (1,)
    return name == "slice" and tuple(params["strides"] or ())[-1:] > (1,)


def _width(x: Var) -> float:
    return max(getattr(x.dtype, "itemsize", 4) / 4, 1)


def _reduction(step: Step, batch: Batch) -> str:
    x = step.inputs[0]
    if not (axes := step.params.get("axes")) or step.name in ("argmax", "argmin"):
        return "search"
    last = max((d for d, n in enumerate(x.shape) if n > 1), default=0)
    if last not in axes and x.shape[last] >= _SHORT_AXIS:
        return "column total"
    if batch.size(x) < _LIBRARY_TOTAL:
        return "small total"
    return "short total" if x.size < 4 * _SHORT_AXIS * step.output.size else "total"


def _product(step: Step, batch: Batch) -> Work:
    rows, columns, terms = batch.sides(step)
    size, width = batch.size(step.output), _width(step.output)
    count, entries = size / (rows * columns), terms * (rows + columns) + rows * columns
    (least, _, most), products = sorted((rows, columns, terms)), size * terms * width
    is_complex = step.output.dtype.kind == "c"
    if least >= _TILED_SIDE:
        tiles = {"tile": products * (1 + is_complex), "packed": count * entries * width}
        return Work({"library": 1, "matrix": count} | tiles)
    if is_complex and count == 1:
        return Work({"narrow product": 4 * products})
    if is_complex or most <= _TINY_SIDE:
        return Work({"complex product" if is_complex else "tiny product": products})
    kind = "thin" if least == 1 else "small" if most <= 2 * _TILED_SIDE else "narrow"
    return Work({"matrix": count, f"{kind} product": products})


def _decomposition(step: Step, batch: Batch) -> Work:
    name, first = step.name, step.inputs[0]
    if name in ("lu_pivots_to_permutation", "tridiagonal_solve"):
        return Work({"running": batch.size(step.output)})
    matrix = step.inputs[-1] if name in ("triangular_solve", "ormqr") else first
    count = batch.count(batch.of(*step.inputs)) * math.prod(first.shape[:-2])
    entries, order = count * math.prod(matrix.shape[-2:]), min(first.shape[-2:])
    kind = "iterated" if name in _ITERATED else "factored"
    work = Work({"lapack call": 1, "lapack": count, f"{kind} entry": entries})
    return work.add({f"{kind} term": entries * order * _width(first)})


def _indexed(step: Step, batch: Batch) -> Mapping[str, float]:
    """Each window has a place to find, and then its entries are neighbours."""
    is_slice = "dynamic" in step.name
    data = step.inputs[1 if is_slice else 2] if is_update(step) else step.output
    places = step.inputs[1 + is_update(step) :] if is_slice else step.inputs[1:2]
    size = data.size * batch.count(batch.of(*step.inputs))
    each = 1 if is_slice else math.prod(places[0].shape[:-1])
    windows = each * batch.count(batch.of(*places))
    if windows == 1:
        return {"copied": size * _width(data) * is_update(step), **_column(step, data, size)}
    kind = "scatter" if is_update(step) else "gather"
    misses = windows * (batch.nbytes(step.inputs[0]) > NEAR)
    return {kind: windows, f"{kind} entry": size, "miss": misses}


def _column(step: Step, window: Var, size: int) -> Mapping[str, float]:
    """Each entry of a column is in a cache line of its own."""
    whole = step.inputs[0]
    if "dynamic" not in step.name or window.size < _SHORT_AXIS or window.shape[-1] > 1:
        return {}
    stride = whole.nbytes // math.prod(whole.shape[:-1])
    is_aliased = stride % _ALIASING_BYTES == 0
    return {"aliased column" if is_aliased else "column": size * (whole.shape[-1] > 1)}
