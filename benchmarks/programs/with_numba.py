"""The forward programs, written by hand for Numba: scalar float32 loops, with items in parallel."""

from typing import Any

import numba
import numpy as np
from numba import prange

from benchmarks.programs.inputs import LORENZ_DURATION, PROCESS_NOISE, TRANSITION

Array = np.ndarray
Triple = tuple[float, float, float]

# Python's literals would turn the arithmetic into float64.
_ZERO, _HALF, _ONE, _TWO = np.array([0, 0.5, 1, 2], np.float32)
_EPS = np.finfo(np.float32).eps
# A 3 x 3 matrix needs about 4.
_MOST_SWEEPS = 30
# Points whose search stays in the first cache.
_BLOCK = 1024

_parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
_serial = numba.njit(fastmath=True, error_model="numpy")


@_serial
def _lorenz_slope(state: Triple, p: Triple) -> Triple:
    x, y, z = state
    return p[0] * (y - x), x * (p[1] - z) - y, x * y - p[2] * z


@_serial
def _moved(y: Triple, by: Any, k: Triple) -> Triple:
    return y[0] + by * k[0], y[1] + by * k[1], y[2] + by * k[2]


@_parallel
def lorenz(starts: Array, parameters: Array, steps: int) -> Array:
    ends = np.empty_like(starts)
    dt, sixth = np.float32(LORENZ_DURATION / steps), np.float32(LORENZ_DURATION / steps / 6)
    for i in prange(len(starts)):
        y = starts[i, 0], starts[i, 1], starts[i, 2]
        p = parameters[i, 0], parameters[i, 1], parameters[i, 2]
        for _ in range(steps):
            k1 = _lorenz_slope(y, p)
            k2 = _lorenz_slope(_moved(y, _HALF * dt, k1), p)
            k3 = _lorenz_slope(_moved(y, _HALF * dt, k2), p)
            k4 = _lorenz_slope(_moved(y, dt, k3), p)
            y = _moved(y, sixth, _moved(_moved(_moved(k1, _TWO, k2), _TWO, k3), _ONE, k4))
        ends[i, 0], ends[i, 1], ends[i, 2] = y
    return ends


@_serial
def _kalman_gains(noise: float, steps: int) -> tuple[Array, Array, float]:
    """What no observation affects: the gains, the inverse spreads, and their log determinants."""
    gains, inverses = np.empty((steps, 4, 2), np.float32), np.empty((steps, 3), np.float32)
    cov, moved = np.eye(4, dtype=np.float32), np.empty((4, 4), np.float32)
    logs = _ZERO
    for t in range(steps):
        for i in range(4):
            for j in range(4):
                total = _ZERO
                for k in range(4):
                    total += TRANSITION[i, k] * cov[k, j]
                moved[i, j] = total
        for i in range(4):
            for j in range(4):
                total = PROCESS_NOISE[i, j]
                for k in range(4):
                    total += moved[i, k] * TRANSITION[j, k]
                cov[i, j] = total
        a, b, c = cov[0, 0] + noise, cov[0, 1], cov[1, 1] + noise
        det = a * c - b * b
        logs += np.log(det)
        a, b, c = c / det, -b / det, a / det
        inverses[t, 0], inverses[t, 1], inverses[t, 2] = a, b, c
        for i in range(4):
            gains[t, i, 0] = cov[0, i] * a + cov[1, i] * b
            gains[t, i, 1] = cov[0, i] * b + cov[1, i] * c
        for j in range(4):
            x, y = cov[0, j], cov[1, j]
            for i in range(4):
                cov[i, j] -= gains[t, i, 0] * x + gains[t, i, 1] * y
    return gains, inverses, logs


@_serial
def _kalman_means(seen: Array, gains: Array, inverses: Array, logs: float, means: Array) -> float:
    """Fills `means`, and returns the log likelihood."""
    mean, surprise = np.zeros(4, np.float32), logs
    for t in range(len(seen)):
        for i in range(4):
            total = _ZERO
            for k in range(4):
                total += TRANSITION[i, k] * mean[k]
            means[t, i] = total
        x, y = seen[t, 0] - means[t, 0], seen[t, 1] - means[t, 1]
        surprise += inverses[t, 0] * x * x + _TWO * inverses[t, 1] * x * y + inverses[t, 2] * y * y
        for i in range(4):
            mean[i] = means[t, i] = means[t, i] + gains[t, i, 0] * x + gains[t, i, 1] * y
    return -_HALF * surprise


@_parallel
def kalman(observations: Array, noise: Array) -> tuple[Array, Array]:
    items, steps, _ = observations.shape
    means, likelihoods = np.empty((items, steps, 4), np.float32), np.empty(items, np.float32)
    for i in prange(items):
        gains, inverses, logs = _kalman_gains(noise[i], steps)
        likelihoods[i] = _kalman_means(observations[i], gains, inverses, logs, means[i])
    return means, likelihoods


@_parallel
def kalman_shared(observations: Array, noise: Array) -> tuple[Array, Array]:
    items, steps, _ = observations.shape
    means, likelihoods = np.empty((items, steps, 4), np.float32), np.empty(items, np.float32)
    gains, inverses, logs = _kalman_gains(noise.item(), steps)
    for i in prange(items):
        likelihoods[i] = _kalman_means(observations[i], gains, inverses, logs, means[i])
    return means, likelihoods


@_parallel
def cholesky_solve(a: Array, b: Array) -> Array:
    x = np.empty_like(b)
    for i in prange(len(a)):
        # Each r is the reciprocal of an entry on the factor's diagonal.
        r0 = _ONE / np.sqrt(a[i, 0, 0])
        l10, l20, l30 = a[i, 1, 0] * r0, a[i, 2, 0] * r0, a[i, 3, 0] * r0
        r1 = _ONE / np.sqrt(a[i, 1, 1] - l10 * l10)
        l21, l31 = (a[i, 2, 1] - l20 * l10) * r1, (a[i, 3, 1] - l30 * l10) * r1
        r2 = _ONE / np.sqrt(a[i, 2, 2] - l20 * l20 - l21 * l21)
        l32 = (a[i, 3, 2] - l30 * l20 - l31 * l21) * r2
        r3 = _ONE / np.sqrt(a[i, 3, 3] - l30 * l30 - l31 * l31 - l32 * l32)
        y0 = b[i, 0] * r0
        y1 = (b[i, 1] - l10 * y0) * r1
        y2 = (b[i, 2] - l20 * y0 - l21 * y1) * r2
        x3 = (b[i, 3] - l30 * y0 - l31 * y1 - l32 * y2) * r3 * r3
        x2 = (y2 - l32 * x3) * r2
        x1 = (y1 - l21 * x2 - l31 * x3) * r1
        x0 = (y0 - l10 * x1 - l20 * x2 - l30 * x3) * r0
        x[i, 0], x[i, 1], x[i, 2], x[i, 3] = x0, x1, x2, x3
    return x


@_serial
def _cross(a: Triple, b: Triple) -> Triple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@_parallel
def inverse(a: Array) -> Array:
    """By cofactors, as one would by hand. That is less work than JAX's pivoting."""
    out = np.empty_like(a)
    for i in prange(len(a)):
        x = a[i, 0, 0], a[i, 0, 1], a[i, 0, 2]
        y = a[i, 1, 0], a[i, 1, 1], a[i, 1, 2]
        z = a[i, 2, 0], a[i, 2, 1], a[i, 2, 2]
        yz, zx, xy = _cross(y, z), _cross(z, x), _cross(x, y)
        r = _ONE / (x[0] * yz[0] + x[1] * yz[1] + x[2] * yz[2])
        for j in range(3):
            out[i, j, 0], out[i, j, 1], out[i, j, 2] = yz[j] * r, zx[j] * r, xy[j] * r
    return out


@_serial
def _jacobi(a: Array, values: Array, vectors: Array) -> None:
    """Each rotation takes the first two rows, and then the rows move up by one."""
    d0, d1, d2, a01, a02, a12 = a[0, 0], a[1, 1], a[2, 2], a[0, 1], a[0, 2], a[1, 2]
    u, v, w = (_ONE, _ZERO, _ZERO), (_ZERO, _ONE, _ZERO), (_ZERO, _ZERO, _ONE)
    negligible = _EPS * max(abs(d0), abs(d1), abs(d2))
    for _ in range(3 * _MOST_SWEEPS):
        if max(abs(a01), abs(a02), abs(a12)) <= negligible:
            break
        gap, rise = d1 - d0, _TWO * a01
        t = rise / (gap + np.copysign(np.sqrt(gap * gap + rise * rise), gap)) if rise else _ZERO
        c = _ONE / np.sqrt(_ONE + t * t)
        s = t * c
        d0, d1, d2 = d1 + t * a01, d2, d0 - t * a01
        a01, a02, a12 = s * a02 + c * a12, _ZERO, c * a02 - s * a12
        first = c * u[0] - s * v[0], c * u[1] - s * v[1], c * u[2] - s * v[2]
        u, v, w = (s * u[0] + c * v[0], s * u[1] + c * v[1], s * u[2] + c * v[2]), w, first
    if d0 > d1:
        d0, d1, u, v = d1, d0, v, u
    if d1 > d2:
        d1, d2, v, w = d2, d1, w, v
    if d0 > d1:
        d0, d1, u, v = d1, d0, v, u
    values[0], values[1], values[2] = d0, d1, d2
    for j in range(3):
        vectors[j, 0], vectors[j, 1], vectors[j, 2] = u[j], v[j], w[j]


@_parallel
def eigh(a: Array) -> tuple[Array, Array]:
    values, vectors = np.empty((len(a), 3), np.float32), np.empty_like(a)
    for i in prange(len(a)):
        _jacobi(a[i], values[i], vectors[i])
    return values, vectors


@_parallel
def product(a: Array, b: Array) -> Array:
    out = np.empty_like(a)
    for i in prange(len(a)):
        for j in range(3):
            x, y, z = a[i, j, 0], a[i, j, 1], a[i, j, 2]
            for k in range(3):
                out[i, j, k] = x * b[i, 0, k] + y * b[i, 1, k] + z * b[i, 2, k]
    return out


@_parallel
def rotate(q: Array, v: Array) -> Array:
    out = np.empty_like(v)
    for i in prange(len(q)):
        axis, x = (q[i, 1], q[i, 2], q[i, 3]), (v[i, 0], v[i, 1], v[i, 2])
        twist = _cross(axis, x)
        turned = _moved(x, _TWO, _moved(_cross(axis, twist), q[i, 0], twist))
        out[i, 0], out[i, 1], out[i, 2] = turned
    return out


@_parallel
def tridiagonal(lower: Array, main: Array, upper: Array, side: Array) -> Array:
    x = np.empty_like(side)
    items, steps = x.shape
    for i in prange(items):
        ratios = np.empty(steps, np.float32)
        ratio = value = _ZERO
        for k in range(steps):
            r = _ONE / (main[i, k] - lower[i, k] * ratio)
            ratios[k] = ratio = upper[i, k] * r
            x[i, k] = value = (side[i, k] - lower[i, k] * value) * r
        for k in range(steps - 2, -1, -1):
            x[i, k] = value = x[i, k] - ratios[k] * value
    return x


@_parallel
def interp(x: Array, knots: Array, values: Array) -> Array:
    """A block of points is searched level by level, which needs no branch and can use SIMD."""
    out = np.empty_like(x)
    for block in prange((len(x) + _BLOCK - 1) // _BLOCK):
        points = x[block * _BLOCK : (block + 1) * _BLOCK]
        lows, span = np.zeros(len(points), np.uint32), len(knots) - 1
        while span > 1:
            half = np.uint32(span // 2)
            for i in range(len(points)):
                lows[i] += half * np.uint32(knots[lows[i] + half] <= points[i])
            span -= span // 2
        for i in range(len(points)):
            low = lows[i]
            share = (points[i] - knots[low]) / (knots[low + 1] - knots[low])
            share = min(max(share, _ZERO), _ONE)
            out[block * _BLOCK + i] = values[low] + share * (values[low + 1] - values[low])
    return out
