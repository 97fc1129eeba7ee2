"""How long XLA and a kernel would take over some steps.

The figures are nanoseconds on two cores with AVX2. `tools/measure_costs.py` prints them. Each of
XLA's is from the JAX version that does best, so a kernel is taken only if it beats them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxkern.errors import Unsupported
from jaxkern.frontend.gain import is_for_lapack
from jaxkern.frontend.rules.linalg import UNROLLED_ORDER
from jaxkern.frontend.rules.reductions import product_sides
from jaxkern.frontend.steps import Block, Step, Var
from jaxkern.maths import linalg

if TYPE_CHECKING:
    from jaxkern.fusion.cuts import Cut, Port
    from jaxkern.fusion.flow import Flow


class Price(NamedTuple):
    """Of one element for XLA and for a kernel, and what XLA adds for each run of the step."""

    xla: float
    ours: float
    start: float = 0


REDUCTIONS = (
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("reduce_xor", "reduce", "argmax", "argmin"),
)
SEQUENTIAL = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "top_k")
MOVES = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "concatenate"),
    *("pad", "rev", "stack", "unstack", "tile", "dynamic_slice", "dynamic_update_slice", "iota"),
    *("copy", "name", "stop_gradient", "random_wrap", "random_unwrap"),
)

_CHEAP = Price(0.015, 0.015, 0.3)
_KINDS = {
    MOVES: Price(0.015, 0, 0.3),
    ("div", "sqrt", "rsqrt"): Price(0.05, 0.05, 1),
    ("exp", "exp2", "expm1", "tanh", "logistic"): Price(0.75, 0.55, 2),
    ("log", "log2", "log1p"): Price(0.95, 0.9, 2),
    ("erf", "erfc", "sinh", "cosh", "asinh", "acosh", "atanh"): Price(0.5, 0.7, 2),
    ("erf_inv",): Price(2.1, 1.7, 2),
    ("sin", "cos", "tan", "asin", "acos", "atan"): Price(1.1, 0.6, 2),
    ("pow", "atan2", "rem", "cbrt"): Price(4.2, 1.8, 2),
    ("lgamma", "digamma", "bessel_i0e", "bessel_i1e"): Price(4.8, 2, 5),
    ("igamma", "igammac", "regularized_incomplete_beta", "polygamma", "zeta"): Price(26, 4.5, 500),
    ("threefry2x32",): Price(10, 2, 100),
    ("random_gamma", "random_poisson"): Price(300, 30, 1000),
    REDUCTIONS: Price(0.12, 0.04, 5),
    ("dot_general",): Price(0.1, 0.02, 30),
    ("gather",): Price(1, 0.7, 10),
    ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max"): Price(1.5, 1, 30),
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"): Price(4, 0.4, 100),
    ("sort",): Price(4.3, 0.5, 100),
    ("top_k",): Price(2.3, 1, 100),
    tuple(linalg.FORMS): Price(0.13, 0.3, 300),
    ("eigh", "svd"): Price(8, 0.8, 1000),
}
_PRICES = {name: price for names, price in _KINDS.items() for name in names}

# A byte that goes to or from the cache, and one in an array so large that its pages are new.
_BYTE, _FAR_BYTE, _FAR = 0.02, 0.2, 32 << 20
# A byte of an item's own array, which is transposed into lanes.
_TRANSPOSED_BYTE = 0.06
# An entry of a table that the items add to. Two threads keep it as a double each, in new pages.
_SUM, _SUM_BYTES = 4, 16
_SMALL_PRODUCT = 1.0
# An element of a decomposition that has vectors along its rows.
_BLOCKED = 0.04
# LAPACK's eigenvalues take this long for each entry, which from order 6 is less than that price.
_LAPACK_SQUARE = 48
_MANY_PAIRS, _PAIRS_EACH = 2**20, 64
_CALL = 3000
# A kernel's figures are for this many lanes, in all threads.
_LANES = 16
_GUESSED_STEPS = 8
# A kernel must be this much faster, for the error of the figures and the time that it compiles.
_MARGIN, _LEAST_GAIN = 1.1, 5000


class Estimate(NamedTuple):
    """Two times, and the bytes of the arrays that only a kernel would need in memory."""

    xla: float
    ours: float
    extra_bytes: int = 0

    @property
    def wins(self) -> bool:
        return self.xla > _MARGIN * self.ours + _LEAST_GAIN


def _is_product(step: Step) -> bool:
    """Of matrices that are large enough for XLA's tuned tiles."""
    return step.name == "dot_general" and min(product_sides(step)) > 8


def _has_vectors(step: Step) -> bool:
    """Whether it is a decomposition that is fast for one matrix alone."""
    return step.name in linalg.blocked.FORMS


def _is_blocked(step: Step) -> bool:
    return _has_vectors(step) and max(step.inputs[0].shape[-2:]) > UNROLLED_ORDER


def is_costly(step: Step) -> bool:
    return step.name in (*REDUCTIONS, "dot_general") or _PRICES.get(step.name, _CHEAP).ours > 0.1


def _elements(step: Step) -> float:
    """How often a step's price is paid."""
    name, first = step.name, step.inputs[0] if step.inputs else step.output
    if name == "convert_element_type" and first.dtype == step.output.dtype:
        return 0
    if name == "dot_general":
        return step.output.size * product_sides(step)[2]
    if name in linalg.FORMS:
        matrix = step.inputs[-1] if name in ("triangular_solve", "ormqr") else first
        return matrix.size * (1 if name == "lu_pivots_to_permutation" else min(first.shape[-2:]))
    if name == "sort":
        return first.size * math.log2(max(first.shape[step.params["dimension"]], 2))
    if name.startswith("scatter") or name == "dynamic_update_slice":
        return step.inputs[1 + name.startswith("scatter")].size
    is_read_whole = name in (*REDUCTIONS, "top_k")
    width = max(getattr(x.dtype, "itemsize", 4) for x in (first, step.output)) / 4
    return (first if is_read_whole else step.output).size * max(width, 1)


def _runs(step: Step) -> float:
    """How often a step's bodies run, or for a kernel of elements, its one body."""
    if step.name in ("scan", "while", "cond"):
        return step.params.get("length", _GUESSED_STEPS if step.name == "while" else 1)
    return step.output.size if "call" in step.params else 0


def _ours(steps: Iterable[Step]) -> float:
    return sum(
        _PRICES.get(x.name, _CHEAP).ours * _elements(x)
        + _runs(x) * sum(_ours(body.steps) for body in x.bodies)
        for x in steps
    )


def _alone(steps: Iterable[Step]) -> float:
    """The best that they might do if each item has vectors along its own axes.

    The scheduled kernel has the last word. This only spares the hopeless ones a compile.
    """
    total = 0.0
    for x in steps:
        price = _PRICES.get(x.name, _CHEAP)
        own = min(price.ours, price.xla)
        if _has_vectors(x):
            own = _BLOCKED
        elif x.name in ("sort", "top_k", *linalg.FORMS):
            own = price.ours * _LANES / 2
        total += _elements(x) * own
        total += _runs(x) * sum(_alone(body.steps) for body in x.bodies)
    return total


def _bytes(size: float) -> float:
    return size * (_FAR_BYTE if size >= _FAR else _BYTE)


def _product_price(step: Step) -> float:
    """XLA is at its best on a plain product of matrices, and its worst on a batch of small ones."""
    sides, price = product_sides(step), _PRICES["dot_general"]
    is_batched = step.output.size > sides[0] * sides[1]
    if _is_product(step):
        return price.ours
    return _SMALL_PRODUCT if is_batched and max(sides) <= 16 and min(sides) > 1 else price.xla


def _xla(steps: Iterable[Step]) -> float:
    """XLA fuses chains of element-wise steps and moves. What any other step reads is in memory."""
    total, made = 0.0, set()
    for step in steps:
        price, name = _PRICES.get(step.name, _CHEAP), step.name
        if "call" in step.params:
            total += (
                _CALL + _ours([step]) + sum(_bytes(x.nbytes) for x in step.inputs + step.outputs)
            )
            continue
        if name == "dot_general":
            price = price._replace(xla=_product_price(step))
        if name in linalg.FORMS:
            # LAPACK is called for each matrix.
            *batch, order = step.inputs[0].shape[:-1] or (1,)
            xla = min(price.xla, _LAPACK_SQUARE / order) if name in ("eigh", "svd") else price.xla
            price = Price(xla, price.ours, price.start * math.prod(batch))
        total += price.start + price.xla * _elements(step)
        total += _runs(step) * sum(_xla(body.steps) for body in step.bodies)
        if name in ("scan", "while") and step.output.size:
            total += _runs(step) * sum(2 * _bytes(x.nbytes) for x in _remade(step.bodies[-1]))
            # It fills these with zeros, and then copies each step's entry in.
            total += sum(2 * _BYTE * x.nbytes for x in _stacked(step))
        elif price.start >= _PRICES["reduce_sum"].start:
            total += sum(2 * _bytes(x.nbytes) for x in step.inputs if x in made)
        made.update(step.outputs)
    return total


def _remade(body: Block) -> list[Var]:
    """The arrays that a loop's step gives, less those that it updates in place or passes on."""
    makers = ((x, body.makers.get(x)) for x in body.outputs if x.shape)
    return [x for x, step in makers if step and not (step.is_control or _is_thin_update(step))]


def _is_thin_update(step: Step) -> bool:
    is_update = step.name.startswith("scatter") or step.name == "dynamic_update_slice"
    return is_update and 2 * _elements(step) < step.output.size


def _idle(items: int) -> float:
    return max(_LANES / items, 1)


def _has_pairs(loop: Step) -> bool:
    """Its steps are then long, and as regions of their own keep a row of pairs in the cache."""
    made = (x.size for body in loop.bodies for step in body.every_step() for x in step.outputs)
    return max(made, default=0) >= max([_MANY_PAIRS, *(_PAIRS_EACH * x.size for x in loop.inputs)])


def _may_run_alone(step: Step) -> bool:
    return _is_blocked(step) or (step.is_control and not _has_pairs(step))


def check_alone(step: Step, threads: Sequence[int]) -> None:
    """Refuses a loop, or a decomposition, that a kernel would be slower at."""
    if any(is_for_lapack(x.eqn) for x in _every([step])):
        raise Unsupported("XLA runs it as fast")
    items = math.prod(threads)
    xla = _xla([step])
    alone = _alone([step]) if _may_run_alone(step) else math.inf
    if not Estimate(xla, _CALL + min(_ours([step]) * _idle(items), alone)).wins:
        raise Unsupported("XLA runs it as fast")


def estimate(cut: Cut, flow: Flow, readers: dict[Var, list[Step]]) -> Estimate:
    """`readers` has the steps that read each value."""
    ports, is_loop = cut.operands + cut.results, any(x.is_control for x in cut.steps)
    has_scores = any(map(flow.has_scores, cut.steps))
    is_alone = (
        has_scores or any(map(_is_blocked, _every(cut.steps))) or (is_loop and cut.items < _LANES)
    )
    shared = sum(x.var.nbytes * _BYTE for x in ports)
    is_row = _is_one_row(cut)
    work = _ours(cut.item.steps) * (1 if is_row else _idle(cut.items))
    if is_alone and (alone := _alone(cut.item.steps)) < work:
        # Its carries are copied in and out.
        work, is_row = alone + 3 * _BYTE * _carried(cut) / cut.items, True
    ours = _CALL + work * cut.items + shared
    for port in ports:
        is_apart = port.layout.after and math.prod(port.layout.domain) > 1 and not is_row
        ours += port.var.nbytes * (_TRANSPOSED_BYTE * _idle(cut.items) * bool(is_apart))
        ours += 2 * _bytes(port.var.nbytes) * port.is_transposed
    # XLA would have fused the moves on either side, and now makes their arrays.
    moved = [x for x in cut.operands if _is_fused_move(flow.producer.get(x.var))]
    moved += [x for x in cut.results if any(map(_is_fused_move, readers.get(x.var, ())))]
    copies = [x.var.nbytes for x in (*moved, *(x for x in ports if x.is_transposed))]
    copies += [_repeats(x, cut.items) for x in cut.results]
    wanted = (
        max(_share_read(x.var, readers.get(x.var, ()), is_loop) for x in cut.results)
        if cut.results
        else 0
    )
    ours += sum(2 * _bytes(size) for size in copies)
    sums = sum(x.var.size for x in cut.results if x.is_summed and x.own and not is_row)
    # A loop of XLA's works on its carries where they lie.
    xla = wanted * (_xla(cut.whole) + max(shared - 2 * _BYTE * _carried(cut) * is_alone, 0))
    return Estimate(xla, ours + _SUM * sums, sum(copies) * (not has_scores) + _SUM_BYTES * sums)


def _every(steps: Iterable[Step]) -> Iterator[Step]:
    return Block([], list(steps), []).every_step()


def _stacked(step: Step) -> list[Var]:
    """The results of a scan that have an entry for each of its steps."""
    pairs = zip(step.outputs, step.bodies[0].outputs, strict=True) if step.name == "scan" else ()
    return [whole for whole, part in pairs if whole.ndim > part.ndim]


def _carried(cut: Cut) -> int:
    """The bytes of its other results."""
    stacked = {x for step in cut.steps for x in _stacked(step)}
    return sum(x.var.nbytes for x in cut.results if x.var not in stacked)


def _repeats(result: Port, items: int) -> int:
    """Each item makes its own copy of a result that they all share."""
    copies = 1 if result.is_summed else items // math.prod(result.layout.domain)
    return result.var.nbytes * (copies - 1)


def _share_read(var: Var, readers: Sequence[Step], is_loop: bool) -> float:
    """XLA computes only the entries that a slice takes, unless a loop makes them."""
    if is_loop or not readers or any(x.name not in ("slice", "dynamic_slice") for x in readers):
        return 1
    return min(sum(x.output.size for x in readers) / var.size, 1)


def _is_fused_move(step: Step | None) -> bool:
    return step is not None and step.name in MOVES and step.name not in ("reshape", "squeeze")


def _is_one_row(cut: Cut) -> bool:
    """Whether vectors can run along the one axis that its items have."""
    shapes = {x.layout.before + x.layout.after for x in cut.operands + cut.results} - {()}
    plain = all(x.name in (*REDUCTIONS, *MOVES) or not x.bodies for x in cut.item.steps)
    is_ordered = any(x.name in SEQUENTIAL for x in cut.item.steps)
    return (
        len(shapes) == 1 and len(*shapes) == 1 and max(shapes)[0] >= 64 and plain and not is_ordered
    )
