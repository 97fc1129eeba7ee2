"""Single long simulations, as their users write them.

Each function takes a generator, a size and a number of steps, and gives the program and its
arguments. A gradient is taken with respect to the first of those.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from benchmarks.programs.unchanged import Program


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def loss(*args: Any) -> Array:
        return jnp.mean((jax.tree.leaves(function(*args))[0] - 1) ** 2)

    return jax.grad(loss)


def run_by(
    twin: Callable[..., Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    copies: int,
    gradient: bool,
) -> Program:
    """Several copies start a little apart, and `twin` maps over them."""
    if copies == 1:
        function = twin(function)
    else:
        scales = 1 + np.arange(copies) / 1000
        function = twin(function, (0, *[None] * len(args[1:])))
        args = jax.tree.map(lambda x: np.multiply.outer(scales, x), args[0]), *args[1:]
    return with_gradient(function) if gradient else function, args


def _repeat(steps: int, step: Callable[[Any], Any], start: Any) -> Any:
    return lax.scan(lambda state, _: (step(state), None), start, length=steps)[0]


def _laplacian(u: Array) -> Array:
    return sum((jnp.roll(u, k, d) for k in (1, -1) for d in range(u.ndim)), -2 * u.ndim * u)


def wave(rng: Generator, size: int, steps: int) -> Program:
    def run(speed: Array, start: Array) -> Array:
        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            before, u = state
            return u, 2 * u - before + speed**2 * _laplacian(u)

        return _repeat(steps, step, (start, start))[1]

    return run, (rng.uniform(0.4, 0.5, size), np.exp(-(np.linspace(-9, 9, size) ** 2)))


def diffusion(rng: Generator, size: int, steps: int) -> Program:
    def run(start: Array, rate: Array) -> Array:
        def step(u: Array) -> Array:
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            return u.at[1:-1, 1:-1].add(rate * (around - 4 * u[1:-1, 1:-1]))

        return _repeat(steps, step, start)

    return run, (rng.random((size, size)), np.array(0.2))


def gray_scott(rng: Generator, size: int, steps: int) -> Program:
    def run(rates: Array, u: Array, v: Array) -> Any:
        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            u, v = state
            reaction = u * v**2
            du = 0.16 * _laplacian(u) - reaction + rates[0] * (1 - u)
            return u + du, v + 0.08 * _laplacian(v) + reaction - rates.sum() * v

        return _repeat(steps, step, (u, v))

    return run, (np.array([0.035, 0.06]), *rng.uniform([[[0.5]], [[0.2]]], 0.6, (2, size, size)))


def shallow_water(rng: Generator, size: int, steps: int) -> Program:
    def run(start: Array) -> Any:
        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            h, u, v = state
            u = u.at[1:-1].add(-0.1 * jnp.diff(h, axis=0))
            v = v.at[:, 1:-1].add(-0.1 * jnp.diff(h, axis=1))
            wide = jnp.pad(h, 1, mode="edge")
            east = u * jnp.where(u > 0, wide[:-1, 1:-1], wide[1:, 1:-1])
            north = v * jnp.where(v > 0, wide[1:-1, :-1], wide[1:-1, 1:])
            return h - 0.1 * (jnp.diff(east, axis=0) + jnp.diff(north, axis=1)), u, v

        return _repeat(
            steps, step, (start, jnp.zeros((size + 1, size)), jnp.zeros((size, size + 1)))
        )

    x = np.linspace(-3, 3, size)
    return run, (1 + 0.1 * np.exp(-(x[:, None] ** 2) - (x - 0.3) ** 2),)


def boltzmann(rng: Generator, size: int, steps: int) -> Program:
    moves = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)])
    weights = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1], np.float32) / 36
    opposite = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])

    def run(start: Array, rate: Array, is_solid: Array) -> Array:
        def step(f: Array) -> Array:
            density = f.sum(-1, keepdims=True)
            velocity = f @ moves.astype(np.float32) / density
            along = velocity @ moves.T.astype(np.float32)
            speed = (velocity**2).sum(-1, keepdims=True)
            balance = weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed)
            f = jnp.where(is_solid[..., None], f[..., opposite], f + rate * (balance - f))
            return jnp.stack(
                [jnp.roll(f[..., i], tuple(c), (0, 1)) for i, c in enumerate(moves)], -1
            )

        return _repeat(steps, step, start)

    x = np.linspace(-1, 1, size)
    start = weights * rng.uniform(0.95, 1.05, (size, size, 9))
    return run, (start, np.array(1.2), x[:, None] ** 2 + x**2 < 0.05)


def ocean(rng: Generator, size: int, steps: int) -> Program:
    """A tracer is carried by limited fluxes along three axes, and mixed."""

    def flux(tracer: Array, velocity: Array, axis: int) -> Array:
        jump = jnp.roll(tracer, -1, axis) - tracer
        upstream = jnp.where(velocity > 0, jnp.roll(jump, 1, axis), jnp.roll(jump, -1, axis))
        slope = jnp.where(jump * upstream > 0, 2 * jump * upstream / (jump + upstream + 1e-20), 0)
        return velocity * (tracer + jump / 2) - abs(velocity) * (jump - slope) / 2

    def run(start: Array, velocities: Array, mixing: Array) -> Array:
        def step(tracer: Array) -> Array:
            fluxes = [flux(tracer, velocities[d], d) for d in range(3)]
            change = sum(jnp.roll(f, 1, d) - f for d, f in enumerate(fluxes))
            return tracer + 0.1 * change + mixing * _laplacian(tracer)

        return _repeat(steps, step, start)

    shape = size, size, 48
    return run, (rng.random(shape), rng.uniform(-1, 1, (3, *shape)), rng.uniform(0, 0.1, shape))


def _lorenz_96(x: Array, forcing: Array) -> Array:
    return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing


def runge_kutta(rng: Generator, size: int, steps: int) -> Program:
    def run(start: Array, forcing: Array) -> Array:
        def step(x: Array, dt: float = 1 / steps) -> Array:
            k1 = _lorenz_96(x, forcing)
            k2 = _lorenz_96(x + dt / 2 * k1, forcing)
            k3 = _lorenz_96(x + dt / 2 * k2, forcing)
            return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + _lorenz_96(x + dt * k3, forcing))

        return _repeat(steps, step, start)

    return run, (rng.normal(size=size), np.array(4.0))


def adaptive(rng: Generator, size: int, steps: int) -> Program:
    import diffrax

    def run(start: Array, forcing: Array) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, forcing: _lorenz_96(x, forcing)),
            diffrax.Tsit5(),
            *(0, 20, 0.01, start, forcing),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, steps)),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-6),
            throw=False,
        ).ys

    return run, (rng.normal(size=size), np.array(0.8))


def cable(rng: Generator, size: int, steps: int) -> Program:
    """Hodgkin and Huxley's channels, in a row of compartments."""

    def gate(x: Array, opening: Array, closing: Array) -> Array:
        rest = opening / (opening + closing)
        return rest + (x - rest) * jnp.exp(-0.01 * (opening + closing))

    def run(conductances: Array, currents: Array) -> Array:
        def step(state: tuple[Array, ...], current: Array) -> tuple[tuple[Array, ...], Array]:
            v, m, h, n = state
            m = gate(
                m, (v + 40.01) / 10 / -jnp.expm1(-(v + 40.01) / 10), 4 * jnp.exp(-(v + 65) / 18)
            )
            h = gate(h, 0.07 * jnp.exp(-(v + 65) / 20), jax.nn.sigmoid((v + 35) / 10))
            n = gate(
                n, (v + 55.01) / 100 / -jnp.expm1(-(v + 55.01) / 10), jnp.exp(-(v + 65) / 80) / 8
            )
            sodium, potassium = conductances[0] * m**3 * h, conductances[1] * n**4
            inflow = jnp.diff(jnp.pad(v, 1, mode="edge"), 2).at[0].add(current)
            v += 0.01 * (inflow - sodium * (v - 50) - potassium * (v + 77) - 0.3 * (v + 54.4))
            return (v, m, h, n), v[0]

        return lax.scan(step, tuple(jnp.full(size, x) for x in (-65.0, 0.05, 0.6, 0.32)), currents)[
            1
        ]

    return run, (np.array([[120.0], [36.0]]) * rng.uniform(0.9, 1.1, size), np.ones(steps))


def alternating(rng: Generator, size: int, steps: int) -> Program:
    """Implicit diffusion along the rows and then the columns, by tridiagonal sweeps."""

    def sweep(u: Array, r: Array) -> Array:
        def forward(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            p, q = state
            pivot = 1 + 2 * r - r * p[:, j - 1]
            return p.at[:, j].set(r / pivot), q.at[:, j].set((u[:, j] + r * q[:, j - 1]) / pivot)

        def backward(k: Array, v: Array) -> Array:
            j = size - 2 - k
            return v.at[:, j].set(p[:, j] * v[:, j + 1] + q[:, j])

        p, q = lax.fori_loop(1, size - 1, forward, (jnp.zeros_like(u), u))
        return lax.fori_loop(0, size - 2, backward, u)

    def run(start: Array, r: Array) -> Array:
        return _repeat(steps, lambda u: sweep(sweep(u, r).T, r).T, start)

    return run, (rng.random((size, size)), np.array(0.5))


def elimination(rng: Generator, size: int, steps: int) -> Program:
    """LU without pivoting."""

    def run(a: Array) -> Array:
        def step(k: Array, a: Array) -> Array:
            is_later = jnp.arange(size) > k
            factors = jnp.where(is_later, a[:, k] / a[k, k], 0)
            a -= jnp.outer(factors, jnp.where(is_later, a[k], 0))
            return a.at[:, k].set(jnp.where(is_later, factors, a[:, k]))

        return lax.fori_loop(0, size, step, a)

    return run, (rng.random((size, size)) + size * np.eye(size),)


def factorisation(rng: Generator, size: int, steps: int) -> Program:
    """Cholesky's, a column at a time."""

    def run(a: Array) -> Array:
        def step(j: Array, low: Array) -> Array:
            column = a[:, j] - low @ low[j]
            return low.at[:, j].set(
                jnp.where(jnp.arange(size) >= j, column / jnp.sqrt(column[j]), 0)
            )

        return lax.fori_loop(0, size, step, jnp.zeros_like(a))

    a = rng.random((size, size))
    return run, (a + a.T + size * np.eye(size),)


def gram_schmidt(rng: Generator, size: int, steps: int) -> Program:
    def run(a: Array) -> Array:
        def step(k: Array, q: Array) -> Array:
            v = a[:, k] - q @ (q.T @ a[:, k])
            return q.at[:, k].set(v / jnp.linalg.norm(v))

        return lax.fori_loop(0, size, step, jnp.zeros_like(a))

    return run, (rng.normal(size=(2 * size, size)),)


def warping(rng: Generator, size: int, steps: int) -> Program:
    """Dynamic time warping, whose table is filled cell by cell."""

    def run(x: Array, y: Array) -> Array:
        def row(i: Array, table: Array) -> Array:
            def cell(j: Array, table: Array) -> Array:
                best = jnp.minimum(jnp.minimum(table[i, j], table[i, j + 1]), table[i + 1, j])
                return table.at[i + 1, j + 1].set((x[i] - y[j]) ** 2 + best)

            return lax.fori_loop(0, steps, cell, table)

        return lax.fori_loop(0, size, row, jnp.full((size + 1, steps + 1), 1e9).at[0, 0].set(0))[-1]

    return run, (rng.normal(size=size), rng.normal(size=steps))


def hidden_markov(rng: Generator, size: int, steps: int) -> Program:
    def run(logits: Array, means: Array, seen: Array) -> Array:
        transitions = jax.nn.log_softmax(logits)

        def step(belief: Array, y: Array) -> tuple[Array, Array]:
            belief = jax.nn.logsumexp(belief[:, None] + transitions, 0) - (y - means) ** 2 / 2
            total = jax.nn.logsumexp(belief)
            return belief - total, total

        return lax.scan(step, jnp.zeros(size), seen)[1].mean()

    return run, (rng.normal(size=(size, size)), rng.normal(size=size), rng.normal(size=steps))


def leapfrog(rng: Generator, size: int, steps: int) -> Program:
    def run(start: Array, x: Array, y: Array) -> Array:
        slope = jax.grad(lambda w: jnp.sum(y * (x @ w) - jax.nn.softplus(x @ w)) - w @ w / 2)

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            momentum = state[1] + 0.3 / size * slope(state[0])
            return state[0] + 0.01 * momentum, momentum

        return _repeat(steps, step, (start, jnp.ones_like(start)))[0]

    return run, (
        rng.normal(0, 0.1, 25),
        rng.normal(size=(size, 25)),
        rng.integers(0, 2, size) * 1.0,
    )
