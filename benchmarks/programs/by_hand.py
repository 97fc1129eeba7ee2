"""The simulations as tuned loops for Numba: in float32, with buffers that swap and clean interiors.

Numba has no vectors for `exp` and `log`, so the cable and the Markov model are scalar.
"""

from typing import Any

import numba
import numpy as np
from numba import prange

Array = np.ndarray
_F = np.float32

_parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
_serial = numba.njit(fastmath=True, error_model="numpy")
_inlined = numba.njit(fastmath=True, error_model="numpy", inline="always")


@_serial
def wave(speed: Array, start: Array, steps: int) -> Array:
    n, square = len(start), speed * speed
    before, u = np.empty(n + 2, _F), np.empty(n + 2, _F)
    before[1:-1] = u[1:-1] = start
    for _ in range(steps):
        u[0], u[-1] = u[n], u[1]
        for i in range(n):
            bend = u[i] + u[i + 2] - _F(2) * u[i + 1]
            before[i + 1] = _F(2) * u[i + 1] - before[i + 1] + square[i] * bend
        before, u = u, before
    return u[1:-1]


@_inlined
def _laplacian(u: Array, i: int, j: int) -> Any:
    """Of the entry at (i + 1, j + 1)."""
    return u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2] - _F(4) * u[i + 1, j + 1]


@_serial
def diffusion(start: Array, rate: Array, steps: int) -> Array:
    u, new, r = start.copy(), start.copy(), rate[()]
    for _ in range(steps):
        for i in range(len(u) - 2):
            for j in range(len(u) - 2):
                new[i + 1, j + 1] = u[i + 1, j + 1] + r * _laplacian(u, i, j)
        u, new = new, u
    return u


@_serial
def _wrap(u: Array) -> None:
    n = len(u) - 2
    for i in range(n + 2):
        u[0, i], u[n + 1, i] = u[n, i], u[1, i]
    for i in range(n + 2):
        u[i, 0], u[i, n + 1] = u[i, n], u[i, 1]


@_serial
def gray_scott(rates: Array, first: Array, second: Array, steps: int) -> tuple[Array, Array]:
    n, feed, loss = len(first), rates[0], rates[0] + rates[1]
    u, v = np.zeros((n + 2, n + 2), _F), np.zeros((n + 2, n + 2), _F)
    u[1:-1, 1:-1], v[1:-1, 1:-1] = first, second
    p, q = u.copy(), v.copy()
    for _ in range(steps):
        _wrap(u)
        _wrap(v)
        for i in range(n):
            for j in range(n):
                a, b = u[i + 1, j + 1], v[i + 1, j + 1]
                p[i + 1, j + 1] = (
                    a + _F(0.16) * _laplacian(u, i, j) - a * b * b + feed * (_F(1) - a)
                )
            for j in range(n):
                a, b = u[i + 1, j + 1], v[i + 1, j + 1]
                q[i + 1, j + 1] = b + _F(0.08) * _laplacian(v, i, j) + a * b * b - loss * b
        u, v, p, q = p, q, u, v
    return u[1:-1, 1:-1], v[1:-1, 1:-1]


@_serial
def shallow_water(start: Array, steps: int) -> tuple[Array, Array, Array]:
    n, h, dt = len(start), start.copy(), _F(0.1)
    u, v = np.zeros((n + 1, n), _F), np.zeros((n, n + 1), _F)
    east, north = u.copy(), v.copy()
    for _ in range(steps):
        for i in range(n - 1):
            for j in range(n):
                x = u[i + 1, j] = u[i + 1, j] - dt * (h[i + 1, j] - h[i, j])
                east[i + 1, j] = max(x, _F(0)) * h[i, j] + min(x, _F(0)) * h[i + 1, j]
        for i in range(n):
            for j in range(n - 1):
                x = v[i, j + 1] = v[i, j + 1] - dt * (h[i, j + 1] - h[i, j])
                north[i, j + 1] = max(x, _F(0)) * h[i, j] + min(x, _F(0)) * h[i, j + 1]
        for i in range(n):
            for j in range(n):
                h[i, j] -= dt * (east[i + 1, j] - east[i, j] + north[i, j + 1] - north[i, j])
    return h, u, v


_MOVES = (0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)
_WEIGHTS = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1], _F) / 36
_OPPOSITE = 0, 3, 4, 1, 2, 7, 8, 5, 6


@_serial
def _collide_and_stream(f: Array, new: Array, i: Any, rate: Any, is_solid: Array) -> None:
    n = len(is_solid)
    density, x, y, row = np.empty(n, _F), np.empty(n, _F), np.empty(n, _F), np.empty(n, _F)
    for j in range(n):
        a, b = f[5, i, j] - f[7, i, j], f[8, i, j] - f[6, i, j]
        axial = f[0, i, j] + f[1, i, j] + f[2, i, j] + f[3, i, j] + f[4, i, j]
        density[j] = axial + f[5, i, j] + f[6, i, j] + f[7, i, j] + f[8, i, j]
        x[j] = (f[1, i, j] - f[3, i, j] + a + b) / density[j]
        y[j] = (f[2, i, j] - f[4, i, j] + a - b) / density[j]
    for k in range(9):
        (down, right), weight = _MOVES[k], _WEIGHTS[k]
        own, back, solid = f[k, i], f[_OPPOSITE[k], i], is_solid[i]
        for j in range(n):
            along = _F(down) * x[j] + _F(right) * y[j]
            shape = _F(1) + along * (_F(3) + _F(4.5) * along) - _F(1.5) * (x[j] ** 2 + y[j] ** 2)
            relaxed, bounced = own[j] + rate * (weight * density[j] * shape - own[j]), back[j]
            row[j] = bounced if solid[j] else relaxed
        to = new[k, (i + down) % n]
        inner = to[1 + right :]
        for j in range(n - 2):
            inner[j] = row[j + 1]
        to[right % n], to[(right - 1) % n] = row[0], row[n - 1]


@_parallel
def boltzmann(start: Array, rate: Array, is_solid: Array, steps: int) -> Array:
    f = np.ascontiguousarray(start.transpose(2, 0, 1))
    new, share = np.empty_like(f), rate.item()
    for _ in range(steps):
        for i in prange(len(is_solid)):
            _collide_and_stream(f, new, np.int64(i), share, is_solid)
        f, new = new, f
    return np.ascontiguousarray(f.transpose(1, 2, 0))


@_serial
def _stage(
    x: Array, at: Array, to: Array, total: Array, forcing: Any, by: Any, weight: Any
) -> None:
    """`at` and `to` have two more entries before, and one after."""
    n = len(x)
    at[0], at[1], at[n + 2] = at[n], at[n + 1], at[2]
    for i in range(n):
        slope = (at[i + 3] - at[i]) * at[i + 1] - at[i + 2] + forcing
        to[i + 2] = x[i] + by * slope
        total[i] += weight * slope


@_serial
def runge_kutta(start: Array, forcing: Array, steps: int) -> Array:
    n, dt, f = len(start), _F(1 / steps), forcing[()]
    x, total, a, b = start.copy(), start.copy(), np.zeros(n + 3, _F), np.zeros(n + 3, _F)
    for _ in range(steps):
        for i in range(n):
            a[i + 2] = x[i] = total[i]
        _stage(x, a, b, total, f, dt / _F(2), dt / _F(6))
        _stage(x, b, a, total, f, dt / _F(2), dt / _F(3))
        _stage(x, a, b, total, f, dt, dt / _F(3))
        _stage(x, b, a, total, f, dt, dt / _F(6))
    return total


@_inlined
def _gate(x: Any, opening: Any, closing: Any) -> Any:
    rest = opening / (opening + closing)
    return rest + (x - rest) * np.exp(_F(-0.01) * (opening + closing))


@_serial
def cable(conductances: Array, currents: Array, steps: int) -> Array:
    n, trace = conductances.shape[1], np.empty(steps, _F)
    v, new = np.full(n + 2, -65, _F), np.empty(n + 2, _F)
    m, h, k = np.full(n, 0.05, _F), np.full(n, 0.6, _F), np.full(n, 0.32, _F)
    for t in range(steps):
        for i in range(n):
            x = v[i + 1]
            a, b, c = (x + _F(40.01)) / _F(10), (x + _F(55.01)) / _F(10), -(x + _F(65))
            m[i] = _gate(m[i], a / -np.expm1(-a), _F(4) * np.exp(c / _F(18)))
            closing = _F(1) / (_F(1) + np.exp(-(x + _F(35)) / _F(10)))
            h[i] = _gate(h[i], _F(0.07) * np.exp(c / _F(20)), closing)
            k[i] = _gate(k[i], b / _F(10) / -np.expm1(-b), np.exp(c / _F(80)) / _F(8))
            out = conductances[0, i] * m[i] ** 3 * h[i] * (x - _F(50)) + _F(0.3) * (x + _F(54.4))
            out += conductances[1, i] * k[i] ** 4 * (x + _F(77))
            new[i + 1] = x + _F(0.01) * (v[i] + v[i + 2] - _F(2) * x - out)
        new[1] += _F(0.01) * currents[t]
        new[0], new[-1], trace[t] = new[1], new[n], new[1]
        v, new = new, v
    return trace


@_serial
def alternating(start: Array, rate: Array, steps: int) -> Array:
    n, r, u = len(start), rate[()], start.copy()
    p, q = np.zeros((n, n), _F), np.empty((n, n), _F)
    for _ in range(2 * steps):
        u = np.ascontiguousarray(u.T)
        q[0] = u[0]
        for j in range(n - 2):
            for i in range(n):
                pivot = _F(1) / (_F(1) + _F(2) * r - r * p[j, i])
                p[j + 1, i], q[j + 1, i] = r * pivot, (u[j + 1, i] + r * q[j, i]) * pivot
        for j in range(n - 2, 0, -1):
            here, after, factors, terms = u[j], u[j + 1], p[j], q[j]
            for i in range(n):
                here[i] = factors[i] * after[i] + terms[i]
    return u


@_serial
def elimination(given: Array, steps: int) -> Array:
    """Unlike the JAX program, it skips the entries that are done."""
    a = given.copy()
    for k in range(len(a)):
        pivots = a[k, k + 1 :]
        for i in range(k + 1, len(a)):
            factor = a[i, k] = a[i, k] / a[k, k]
            row = a[i, k + 1 :]
            for j in range(len(row)):
                row[j] -= factor * pivots[j]
    return a


@_inlined
def _dot(x: Array, y: Array, count: int) -> Any:
    total = _F(0)
    for k in range(count):
        total += x[k] * y[k]
    return total


@_serial
def factorisation(a: Array, steps: int) -> Array:
    """It too skips the entries that are zero."""
    low = np.zeros_like(a)
    for j in range(len(a)):
        low[j, j] = np.sqrt(a[j, j] - _dot(low[j], low[j], j))
        for i in range(j + 1, len(a)):
            low[i, j] = (a[i, j] - _dot(low[i], low[j], j)) / low[j, j]
    return low


@_serial
def gram_schmidt(a: Array, steps: int) -> Array:
    q, n = np.ascontiguousarray(a.T), len(a)
    for k in range(len(q)):
        column, v = q[k].copy(), q[k]
        for j in range(k):
            earlier, share = q[j], _dot(q[j], column, n)
            for i in range(n):
                v[i] -= share * earlier[i]
        v /= np.sqrt(_dot(v, v, n))
    return np.ascontiguousarray(q.T)


@_serial
def warping(x: Array, y: Array, steps: int) -> Array:
    table = np.full((len(x) + 1, steps + 1), 1e9, _F)
    table[0, 0] = 0
    for i in range(len(x)):
        left = table[i + 1, 0]
        for j in range(steps):
            left = (x[i] - y[j]) ** 2 + min(min(table[i, j], table[i, j + 1]), left)
            table[i + 1, j + 1] = left
    return table[-1]


@_serial
def hidden_markov(logits: Array, means: Array, seen: Array, steps: int) -> Array:
    n, mean = len(means), 0.0
    moves = np.ascontiguousarray((logits - np.log(np.exp(logits).sum(1)).reshape(n, 1)).T)
    belief, new = np.zeros(n, _F), np.empty(n, _F)
    for y in seen:
        for j in range(n):
            most, total = _F(-1e30), _F(0)
            for i in range(n):
                most = max(most, belief[i] + moves[j, i])
            for i in range(n):
                total += np.exp(belief[i] + moves[j, i] - most)
            new[j] = most + np.log(total) - (y - means[j]) ** 2 / _F(2)
        most, total = new.max(), _F(0)
        for j in range(n):
            total += np.exp(new[j] - most)
        total = most + np.log(total)
        for j in range(n):
            belief[j] = new[j] - total
        mean += total / steps
    return np.array([mean])
