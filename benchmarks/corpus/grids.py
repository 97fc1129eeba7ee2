"""Weather, ocean and other fields on a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.corpus import program, repeat


def _laplacian(u: Array) -> Array:
    return sum((jnp.roll(u, k, d) - u for d in range(u.ndim) for k in (1, -1)), 0 * u)


def _slope(u: Array, axis: int) -> Array:
    return (jnp.roll(u, -1, axis) - jnp.roll(u, 1, axis)) / 2


@program(lambda n: [(n + 4, n + 4, 40), (n, n, 40)], 24, 160, dtype=np.float64)
def horizontal_diffusion(u: Array, rate: Array) -> Array:
    bend = 4 * u[1:-1, 1:-1] - (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    fx, fy = bend[1:, 1:-1] - bend[:-1, 1:-1], bend[1:-1, 1:] - bend[1:-1, :-1]
    fx = jnp.where(fx * (u[2:-1, 2:-2] - u[1:-2, 2:-2]) > 0, 0, fx)
    fy = jnp.where(fy * (u[2:-2, 2:-1] - u[2:-2, 1:-2]) > 0, 0, fy)
    return u[2:-2, 2:-2] - rate * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])


@program(lambda n: [(n, n, 30), (n, n, 30)], 20, 128, dtype=np.float64)
def vertical_advection(u: Array, w: Array) -> Array:
    def down(k: Array, state: Any) -> Any:
        c, d = state
        pivot = 1 / (3 + w[..., k - 1] * c[..., k - 1])
        return c.at[..., k].set(w[..., k] * pivot), d.at[..., k].set(
            (u[..., k] + w[..., k - 1] * d[..., k - 1]) * pivot
        )

    c, d = lax.fori_loop(1, 30, down, (w / 3, u / 3))
    return lax.fori_loop(
        0, 29, lambda k, x: x.at[..., 28 - k].add(-c[..., 28 - k] * x[..., 29 - k]), d
    )


@program(lambda n: [(3, n)], 2000, 1_000_000, dtype=np.float64)
def equation_of_state(fields: Array) -> Any:
    def density(salt: Array, heat: Array, depth: Array) -> Array:
        top = jnp.polyval(jnp.linspace(0.1, 1, 6), heat) + salt * (
            2 + heat * (0.3 + jnp.sqrt(salt))
        )
        return (top + depth * (0.5 + heat**2 + depth * salt)) / (1 + heat * salt + depth**3)

    return jax.vmap(jax.value_and_grad(density, (0, 1)))(*fields)


@program(lambda n: [(n, n, 16), (n, n, 16)], 30, 150, dtype=np.float64)
def neutral_slopes(heat: Array, salt: Array) -> Array:
    rho = 0.8 * salt - 0.2 * heat + jnp.arange(16)
    up = jnp.pad(jnp.diff(rho, axis=2), [(0, 0), (0, 0), (0, 1)], constant_values=1)
    total = jnp.zeros_like(rho)
    for axis in (0, 1):
        slope = -_slope(rho, axis) / jnp.maximum(up, 0.01)
        total += 0.5 * (1 + jnp.tanh((0.5 - abs(slope)) * 10)) * slope**2
    return total


@program(lambda n: [(n, n)], 41, 200)
def cavity_flow(p: Array) -> Any:
    def step(state: Any) -> Any:
        u, v, p = state
        source = _slope(u, 1) + _slope(v, 0) - 2 * _slope(u, 0) * _slope(v, 1)

        def relax(p: Array) -> Array:
            p += (_laplacian(p) - source) / 4
            return p.at[:, -1].set(p[:, -2]).at[0].set(p[1]).at[:, 0].set(p[:, 1]).at[-1].set(0)

        p = repeat(15, relax, p)
        u, v = (
            w + 0.05 * (_laplacian(w) - u * _slope(w, 1) - v * _slope(w, 0) - _slope(p, d))
            for w, d in ((u, 1), (v, 0))
        )
        return u.at[0].set(0).at[-1].set(1), v.at[0].set(0).at[-1].set(0), p

    return repeat(10, step, (0 * p, 0 * p, p))


@program(lambda n: [n], 200, 20_000)
def burgers_weno(u: Array) -> Array:
    def step(u: Array) -> Array:
        a, b, c = (jnp.roll(u * u / 2, k) for k in (1, 0, -1))
        left, right = 1 / (3 * (1e-3 + (b - a) ** 2) ** 2), 2 / (3 * (1e-3 + (c - b) ** 2) ** 2)
        flux = (left * (3 * b - a) + right * (b + c)) / (2 * (left + right))
        return u - 0.1 * (flux - jnp.roll(flux, 1))

    return repeat(100, step, u)


@program(lambda n: [(3, n)], 300, 10_000, dtype=np.float64)
def shock_tube(state: Array) -> Array:
    def step(q: Array) -> Array:
        speed = q[1] / q[0]
        pressure = 0.4 * (q[2] - q[1] * speed / 2)
        flux = jnp.stack([q[1], q[1] * speed + pressure, speed * (q[2] + pressure)])
        fastest = jnp.max(abs(speed) + jnp.sqrt(1.4 * pressure / q[0]))
        face = (flux[:, 1:] + flux[:, :-1] - fastest * jnp.diff(q)) / 2
        return q.at[:, 1:-1].add(-0.4 / fastest * jnp.diff(face))

    return repeat(100, step, state + jnp.array([[1], [0], [2]]))


@program(lambda n: [(n, n)], 48, 300)
def cahn_hilliard(c: Array) -> Array:
    return repeat(60, lambda c: c + 0.01 * _laplacian(c**3 - c - _laplacian(c)), c - 0.5)


@program(lambda n: [(n, n)], 33, 257, dtype=np.float64)
def multigrid(f: Array) -> Array:
    def cycle(u: Array, f: Array) -> Array:
        def smooth(u: Array) -> Array:
            return u.at[1:-1, 1:-1].add(0.2 * (_laplacian(u) - f)[1:-1, 1:-1])

        u = smooth(smooth(u))
        if len(u) > 9:
            coarse = cycle(0 * u[::2, ::2], 4 * (f - _laplacian(u))[::2, ::2])
            u += jnp.repeat(jnp.repeat(coarse, 2, 0), 2, 1)[:-1, :-1]
        return smooth(u)

    return repeat(4, lambda u: cycle(u, f), 0 * f)


@program(lambda n: [(n, n)], 40, 256, dtype=np.float64)
def poisson_by_cg(f: Array) -> Array:
    return jax.scipy.sparse.linalg.cg(lambda u: 0.1 * u - _laplacian(u), f, tol=0, maxiter=40)[0]


@program(lambda n: [(n, n)], 50, 300)
def red_black(f: Array) -> Array:
    is_red = (jnp.arange(len(f))[:, None] + jnp.arange(len(f))) % 2 == 0

    def half(i: Array, u: Array) -> Array:
        return jnp.where(is_red ^ (i % 2 == 1), u + 0.3 * (_laplacian(u) - 0.1 * u - f), u)

    return lax.fori_loop(0, 80, half, 0 * f)


@program(lambda n: [(n, n), (2, n, n)], 40, 256)
def semi_lagrangian(dye: Array, wind: Array) -> Array:
    origin = jnp.indices(dye.shape) - 2 * wind
    return repeat(10, lambda x: jax.scipy.ndimage.map_coordinates(x, list(origin), 1, "wrap"), dye)


@program(lambda n: [(n, n)], 32, 128)
def spectral_vorticity(w: Array) -> Array:
    k = jnp.fft.fftfreq(len(w)).astype(w.dtype)
    squares = k[:, None] ** 2 + k**2 + 1

    def step(w: Array) -> Array:
        stream = jnp.fft.ifft2(jnp.fft.fft2(w) / squares).real
        return w + 0.1 * (
            _slope(stream, 0) * _slope(w, 1) - _slope(stream, 1) * _slope(w, 0) + _laplacian(w)
        )

    return repeat(20, step, w)


@program(lambda n: [(n, n)], 64, 500)
def game_of_life(cells: Array) -> Array:
    def step(x: Array) -> Array:
        around = sum(jnp.roll(x, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - x
        return ((around == 3) | ((around == 2) & (x == 1))).astype(x.dtype)

    return repeat(40, step, (cells > 0.5).astype(jnp.int8))


@program(lambda n: [(n, n, n)], 20, 80)
def acoustic_3d(speed: Array) -> Array:
    def step(state: Any) -> Any:
        before, u = state
        bend = sum(
            w * (jnp.roll(u, k, d) + jnp.roll(u, -k, d) - 2 * u)
            for d in range(3)
            for k, w in ((1, 4 / 3), (2, -1 / 12))
        )
        return u, 2 * u - before + 0.1 * speed * bend

    return repeat(15, step, (speed, speed))[1]


@program(lambda n: [(n, n)], 40, 150)
def inversion_gradient(rate: Array) -> Array:
    def misfit(rate: Array) -> Array:
        def step(u: Array, _: None) -> Any:
            u += 0.2 * rate * _laplacian(u)
            return u, u[3, ::4]

        return jnp.sum(lax.scan(step, jnp.eye(len(rate), dtype=rate.dtype), length=50)[1] ** 2)

    return jax.grad(misfit)(rate)


@program(lambda n: [(n, 40), (n, 40)], 100, 20_000)
def column_radiation(depth: Array, heat: Array) -> Array:
    through = jnp.exp(-jnp.cumsum(depth, 1) / 10)
    return jnp.cumsum(((1 + heat) ** 4 * -jnp.diff(through, prepend=1))[:, ::-1], 1)


@program(lambda n: [(3, n, 30)], 50, 10_000)
def saturation(fields: Array) -> Any:
    def adjust(state: Any) -> Any:
        heat, vapour = state
        most = 0.004 * jnp.exp(17.27 * (heat - 273) / (heat - 36)) / (1 + fields[2])
        change = (vapour - most) / (1 + 5400 * 2500 * most / heat**2)
        return heat + 2500 * change, vapour - change

    return repeat(4, adjust, (280 + 10 * fields[0], 0.01 * fields[1]))


@program(lambda n: [(365, n), (365, n)], 10, 2000)
def bucket_runoff(rain: Array, warmth: Array) -> Array:
    def day(state: Any, weather: Any) -> Any:
        (snow, soil), (wet, warm) = state, weather
        melt = jnp.minimum(snow, jnp.maximum(warm - 0.3, 0))
        soil += jnp.where(warm > 0.3, wet, 0) + melt
        flow = 0.05 * soil**1.5
        return (snow + jnp.where(warm > 0.3, 0, wet) - melt, soil - flow), flow

    return lax.scan(day, (0 * rain[0], 0 * rain[0]), (rain, warmth))[1]


@program(lambda n: [(n, n)], 50, 300)
def ice_sheet(height: Array) -> Array:
    def step(h: Array) -> Array:
        sx, sy = jnp.gradient(h)
        flow = h**5 * (sx**2 + sy**2)
        return h + 0.001 * (jnp.gradient(flow * sx)[0] + jnp.gradient(flow * sy)[1])

    return repeat(30, step, height)


@program(lambda n: [n], 256, 8192)
def schroedinger(potential: Array) -> Array:
    def step(psi: Array) -> Array:
        half = psi + 0.005j * (_laplacian(psi) - (potential + abs(psi) ** 2) * psi)
        return psi + 0.01j * (_laplacian(half) - (potential + abs(half) ** 2) * half)

    return abs(repeat(200, step, jnp.exp(1j * potential)))
