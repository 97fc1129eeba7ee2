"""The forward programs for Dr.Jit's LLVM back end.

Operands and results are flat arrays in the layout that the other contenders use, so the gathers
and scatters that reach an item's entries are part of the kernel.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import drjit as dr
from drjit.llvm import Array3f, Array4f, Float, Matrix2f, Matrix3f, Matrix4f, UInt32

from benchmarks.programs import Run
from benchmarks.programs.cases import Case
from benchmarks.programs.inputs import LORENZ_DURATION, PROCESS_NOISE, TRANSITION

# Enough for float32 on a 3 x 3 matrix.
_SWEEPS = 4
_DEFAULT_BLOCK = 16_384


def _core(symbol: str) -> Any:
    """A function of Dr.Jit's public C++ interface that has no Python binding."""
    return ctypes.CDLL(str(Path(dr.__file__).with_name("libdrjit-core.so")))[symbol]


def hold_to_avx2() -> None:
    _core("_Z19jit_llvm_set_targetPKcS0_j")(b"haswell", b"+avx2,+fma,+f16c", 8)


def prepare(case: Case) -> Run | None:
    if case.program not in globals():
        return None
    cores = len(os.sched_getaffinity(0))
    dr.set_thread_count(cores)
    # With the default block, a few thousand long items would all go to one thread.
    block = min(max(case.items // (4 * cores), 16), _DEFAULT_BLOCK)
    _core("_Z23jit_llvm_set_block_sizej")(1 << (block.bit_length() - 1))
    function = globals()[case.program]
    # A frozen function is traced once, as a jitted one is.
    frozen = dr.freeze(lambda *args: function(case.items, case.steps, *args))
    args = [Float(x.reshape(-1)) for x in case.operands()]
    dr.make_opaque(args)
    return lambda: tuple(x.numpy() for x in frozen(*args))


def _load(flat: Float, index: UInt32, size: int) -> list[Float]:
    return list(dr.gather(dr.llvm.ArrayXf, flat, index, shape=(size, dr.width(index))))


def _store(flat: Float, index: UInt32, entries: Iterable[Any]) -> None:
    dr.scatter(flat, dr.llvm.ArrayXf(list(entries)), index)


def _entries(flat: Float, items: int) -> list[Float]:
    return _load(flat, dr.arange(UInt32, items), len(flat) // items)


def _flat(entries: Iterable[Any], items: int) -> Float:
    entries = list(entries)
    flat = dr.empty(Float, items * len(entries))
    _store(flat, dr.arange(UInt32, items), entries)
    return flat


def _matrix(flat: Float, items: int) -> Matrix3f:
    return Matrix3f(*_entries(flat, items))


def _flat_matrix(matrix: Matrix3f, items: int) -> Float:
    return _flat([matrix[i, j] for i in range(3) for j in range(3)], items)


def _loop(items: int, steps: int, step: Callable[..., tuple[Any, ...]], *state: Any) -> Any:
    """`state = step(k, *state)` for each k below `steps`, as a loop in the kernel."""
    return dr.while_loop(
        (dr.zeros(UInt32, items), *state),
        lambda k, *_: k < steps,
        lambda k, *state: (k + 1, *step(k, *state)),
    )[1:]


def lorenz(items: int, steps: int, starts: Float, parameters: Float) -> tuple[Float]:
    sigma, rho, beta = _entries(parameters, items)
    dt = LORENZ_DURATION / steps

    def slope(s: Array3f) -> Array3f:
        return Array3f(sigma * (s.y - s.x), s.x * (rho - s.z) - s.y, s.x * s.y - beta * s.z)

    def step(_: UInt32, y: Array3f) -> tuple[Array3f]:
        k1 = slope(y)
        k2 = slope(dr.fma(k1, dt / 2, y))
        k3 = slope(dr.fma(k2, dt / 2, y))
        k4 = slope(dr.fma(k3, dt, y))
        return (dr.fma(dr.fma(k2 + k3, 2, k1 + k4), dt / 6, y),)

    (end,) = _loop(items, steps, step, Array3f(_entries(starts, items)))
    return (_flat(end, items),)


def kalman(items: int, steps: int, observations: Float, noise: Float) -> tuple[Float, Float]:
    transition, process = Matrix4f(TRANSITION.tolist()), Matrix4f(PROCESS_NOISE.tolist())
    first, means = dr.arange(UInt32, items) * steps, dr.empty(Float, items * steps * 4)

    def step(t: UInt32, mean: Array4f, cov: Matrix4f, total: Float) -> tuple[Any, ...]:
        mean, cov = transition @ mean, transition @ cov @ transition.T + process
        residual = dr.llvm.Array2f(_load(observations, first + t, 2)) - mean.xy
        spread = Matrix2f(cov[0, 0] + noise, cov[0, 1], cov[1, 0], cov[1, 1] + noise)
        inverse: Any = dr.rcp(spread)
        x, y = (cov[0] * inverse[i, 0] + cov[1] * inverse[i, 1] for i in range(2))
        mean = mean + x * residual.x + y * residual.y
        _store(means, first + t, mean)
        cov = Matrix4f(*(cov[i] - cov[0] * x[i] - cov[1] * y[i] for i in range(4)))
        return mean, cov, total + dr.dot(residual, inverse @ residual) + dr.log(dr.det(spread))

    start = dr.zeros(Array4f, items), dr.identity(Matrix4f, items), dr.zeros(Float, items)
    return means, -0.5 * _loop(items, steps, step, *start)[2]


kalman_shared = kalman


def cholesky_solve(items: int, steps: int, a: Float, b: Float) -> tuple[Float]:
    entries, x = _entries(a, items), _entries(b, items)
    # The factor, with the reciprocals of its diagonal.
    factor: dict[tuple[int, int], Float] = {}
    for i in range(4):
        for j in range(i + 1):
            rest = entries[4 * i + j] - sum(factor[i, k] * factor[j, k] for k in range(j))
            factor[i, j] = dr.rsqrt(rest) if i == j else rest * factor[j, j]
        x[i] = (x[i] - sum(factor[i, k] * x[k] for k in range(i))) * factor[i, i]
    for i in reversed(range(4)):
        x[i] = (x[i] - sum(factor[k, i] * x[k] for k in range(i + 1, 4))) * factor[i, i]
    return (_flat(x, items),)


def inverse(items: int, steps: int, a: Float) -> tuple[Float]:
    return (_flat_matrix(dr.rcp(_matrix(a, items)), items),)


def eigh(items: int, steps: int, a: Float) -> tuple[Float, Float]:
    """Each Jacobi rotation takes the first two rows, and then the rows move up by one."""
    d0, a01, a02, _, d1, a12, _, _, d2 = _entries(a, items)
    u, v, w = Array3f(1, 0, 0), Array3f(0, 1, 0), Array3f(0, 0, 1)
    for _ in range(3 * _SWEEPS):
        gap, rise = d1 - d0, 2 * a01
        radius = dr.sqrt(gap * gap + rise * rise)
        t = dr.select(rise == 0, 0, rise / (gap + dr.select(gap < 0, -radius, radius)))
        c = dr.rsqrt(1 + t * t)
        s = t * c
        d0, d1, d2 = d1 + t * a01, d2, d0 - t * a01
        a01, a02, a12 = s * a02 + c * a12, Float(0), c * a02 - s * a12
        u, v, w = s * u + c * v, w, c * u - s * v
    pairs = [Array4f(d, *vector) for d, vector in ((d0, u), (d1, v), (d2, w))]
    for i in (0, 1, 0):
        low, high = pairs[i : i + 2]
        swap = low.x > high.x
        pairs[i : i + 2] = dr.select(swap, high, low), dr.select(swap, low, high)
    vectors = [pair[i] for i in (1, 2, 3) for pair in pairs]
    return _flat([pair.x for pair in pairs], items), _flat(vectors, items)


def product(items: int, steps: int, a: Float, b: Float) -> tuple[Float]:
    return (_flat_matrix(_matrix(a, items) @ _matrix(b, items), items),)


def rotate(items: int, steps: int, q: Float, v: Float) -> tuple[Float]:
    real, *imaginary = _entries(q, items)
    axis, x = Array3f(imaginary), Array3f(_entries(v, items))
    twist = 2 * dr.cross(axis, x)
    return (_flat(x + real * twist + dr.cross(axis, twist), items),)


def tridiagonal(items: int, steps: int, *operands: Float) -> tuple[Float]:
    first, x = dr.arange(UInt32, items) * steps, dr.empty(Float, items * steps)
    zero = dr.zeros(Float, items)

    def eliminate(k: UInt32, ratio: Float, value: Float, rows: Any) -> tuple[Any, ...]:
        lower, main, upper, side = (dr.gather(Float, flat, first + k) for flat in operands)
        r = dr.rcp(main - lower * ratio)
        ratio, value = upper * r, (side - lower * value) * r
        rows[k] = dr.llvm.Array2f(ratio, value)
        return ratio, value, rows

    def substitute(k: UInt32, below: Float, rows: Any) -> tuple[Any, ...]:
        ratio, value = rows[steps - 1 - k]
        value = value - ratio * below
        dr.scatter(x, value, first + steps - 1 - k)
        return value, rows

    scratch = dr.alloc_local(dr.llvm.Array2f, steps)
    rows = _loop(items, steps, eliminate, Float(zero), Float(zero), scratch)[2]
    _loop(items, steps, substitute, zero, rows)
    return (x,)


def interp(items: int, steps: int, x: Float, knots: Float, values: Float) -> tuple[Float]:
    high = dr.binary_search(1, steps - 1, lambda i: dr.gather(Float, knots, i) <= x)
    x0, x1, y0, y1 = (dr.gather(Float, t, i) for t in (knots, values) for i in (high - 1, high))
    # dr.clip needs instructions that LLVM 15 lacks on x86.
    return (dr.select(x < x0, y0, dr.select(x > x1, y1, dr.lerp(y0, y1, (x - x0) / (x1 - x0)))),)
