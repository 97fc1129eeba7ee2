"""Programs on matrices of middling size, in the form that `networks` has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from benchmarks.programs.unchanged import Program


def _positive(rng: Generator, size: int) -> np.ndarray:
    a = rng.normal(size=(size, size))
    return a @ a.T / size + np.eye(size)


def products(rng: Generator, size: int, steps: int) -> Program:
    return lambda pair: pair[0] @ pair[1], (tuple(rng.normal(size=(2, size, size))),)


def cholesky_factor(rng: Generator, size: int, steps: int) -> Program:
    return jnp.linalg.cholesky, (_positive(rng, size),)


def positive_solve(rng: Generator, size: int, steps: int) -> Program:
    def solve(system: tuple[Array, Array]) -> Array:
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(system[0]), True), system[1])

    return solve, ((_positive(rng, size), rng.normal(size=size)),)


def general_solve(rng: Generator, size: int, steps: int) -> Program:
    system = _positive(rng, size)[rng.permutation(size)], rng.normal(size=size)
    return lambda system: jnp.linalg.solve(*system), (system,)


def matrix_inverse(rng: Generator, size: int, steps: int) -> Program:
    return jnp.linalg.inv, (_positive(rng, size)[rng.permutation(size)],)


def qr_factors(rng: Generator, size: int, steps: int) -> Program:
    return jnp.linalg.qr, (_positive(rng, size),)


def propagator(rng: Generator, size: int, steps: int) -> Program:
    return lambda h: jax.scipy.linalg.expm(-1j * h).real, (_positive(rng, size),)


def stiff(rng: Generator, size: int, steps: int) -> Program:
    """The Allen-Cahn equation, in a fixed number of implicit steps."""
    import diffrax
    import optimistix

    def slope(t: Any, u: Any, _: Any) -> Array:
        return 20 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + u - u**3

    def solve(start: Array) -> Any:
        solver = diffrax.Kvaerno3(root_finder=diffrax.VeryChord(1e-3, 1e-5, optimistix.rms_norm))
        return diffrax.diffeqsolve(diffrax.ODETerm(slope), solver, 0, 1, 1 / steps, start).ys

    return solve, (np.sin(np.linspace(0, 2 * np.pi, size, endpoint=False)),)


def smoother(rng: Generator, size: int, steps: int) -> Program:
    """A Kalman filter, and then the Rauch-Tung-Striebel pass."""

    def solve(a: Array, b: Array) -> Array:
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b)

    def smooth(motion: Array, sensor: Array, readings: Array) -> Array:
        def predict(mean: Array, spread: Array) -> tuple[Array, Array]:
            return motion @ mean, motion @ spread @ motion.T + 0.1 * jnp.eye(size)

        def forward(state: Any, reading: Array) -> tuple[Any, Any]:
            mean, spread = predict(*state)
            surprise = sensor @ spread @ sensor.T + jnp.eye(len(sensor))
            gain = solve(surprise, sensor @ spread).T
            spread -= gain @ surprise @ gain.T
            state = mean + gain @ (reading - sensor @ mean), (spread + spread.T) / 2
            return state, state

        def backward(later: Any, state: Any) -> tuple[Any, Any]:
            (mean, spread), expected = state, predict(*state)
            gain = solve(expected[1], motion @ spread).T
            mean += gain @ (later[0] - expected[0])
            state = mean, spread + gain @ (later[1] - expected[1]) @ gain.T
            return state, state

        last, states = lax.scan(forward, (jnp.zeros(size), jnp.eye(size)), readings)
        return lax.scan(backward, last, [x[:-1] for x in states], reverse=True)[1]

    motion, sensor = 0.95 * np.linalg.qr(_positive(rng, size))[0], _positive(rng, size)[::2]
    return smooth, (motion, sensor, rng.normal(size=(steps, len(sensor))))
