"""The programs as a JAX user writes them. `vmap` is `jax.vmap`, or its twin from jaxkern."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax

from benchmarks.programs.inputs import (
    LORENZ_DURATION,
    OBSERVATION,
    ODE_STEP,
    PROCESS_NOISE,
    TRANSITION,
)

Vmap = Callable[..., Callable[..., Any]]
Pair = tuple[Array, Array]


def _integrate_lorenz(start: Array, parameters: Array, steps: int) -> Pair:
    """The last state and the trajectory, by the classical Runge-Kutta method."""
    sigma, rho, beta = parameters
    dt = LORENZ_DURATION / steps

    def slope(state: Array) -> Array:
        x, y, z = state
        return jnp.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    def step(state: Array, _: None) -> Pair:
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return lax.scan(step, start, length=steps)


def lorenz(vmap: Vmap, starts: Array, parameters: Array, *, steps: int) -> Array:
    return vmap(lambda y, p: _integrate_lorenz(y, p, steps)[0])(starts, parameters)


def lorenz_gradient(vmap: Vmap, starts: Array, parameters: Array, *, steps: int) -> Pair:
    def loss(start: Array, parameters: Array) -> Array:
        return jnp.mean(_integrate_lorenz(start, parameters, steps)[1] ** 2)

    return jax.grad(lambda y, p: vmap(loss)(y, p).sum(), (0, 1))(starts, parameters)


def track(observations: Array, noise: Array) -> Pair:
    """The filtered means, and the log likelihood without its constant."""
    f, h, q = map(jnp.asarray, (TRANSITION, OBSERVATION, PROCESS_NOISE))

    def step(state: Any, observed: Array) -> tuple[Any, Any]:
        mean, cov = state
        mean, cov = f @ mean, f @ cov @ f.T + q
        residual = observed - h @ mean
        spread = h @ cov @ h.T + noise * jnp.eye(2)
        gain = jnp.linalg.solve(spread, h @ cov).T
        surprise = residual @ jnp.linalg.solve(spread, residual) + jnp.linalg.slogdet(spread)[1]
        mean = mean + gain @ residual
        return (mean, cov - gain @ spread @ gain.T), (mean, surprise)

    _, (means, surprises) = lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)
    return means, -0.5 * surprises.sum()


def kalman(vmap: Vmap, observations: Array, noise: Array) -> Pair:
    return vmap(track)(observations, noise)


def kalman_gradient(vmap: Vmap, observations: Array, noise: Array) -> Array:
    likelihoods = vmap(lambda y, noise: track(y, noise)[1])
    return jax.grad(lambda noise: likelihoods(observations, noise).sum())(noise)


def kalman_shared(vmap: Vmap, observations: Array, noise: Array) -> Pair:
    return vmap(track, in_axes=(0, None))(observations, noise)


def cholesky_solve(vmap: Vmap, a: Array, b: Array) -> Array:
    return vmap(lambda a, b: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b))(a, b)


def inverse(vmap: Vmap, a: Array) -> Array:
    return vmap(jnp.linalg.inv)(a)


def eigh(vmap: Vmap, a: Array) -> Pair:
    return vmap(jnp.linalg.eigh)(a)


def product(vmap: Vmap, a: Array, b: Array) -> Array:
    return vmap(jnp.matmul)(a, b)


def rotate(vmap: Vmap, q: Array, v: Array) -> Array:
    def one(q: Array, v: Array) -> Array:
        twist = 2 * jnp.cross(q[1:], v)
        return v + q[0] * twist + jnp.cross(q[1:], twist)

    return vmap(one)(q, v)


def tridiagonal(vmap: Vmap, *operands: Array) -> Array:
    def eliminate(above: Pair, row: tuple[Array, ...]) -> tuple[Pair, Pair]:
        lower, main, upper, side = row
        pivot = main - lower * above[0]
        reduced = upper / pivot, (side - lower * above[1]) / pivot
        return reduced, reduced

    def substitute(below: Array, row: Pair) -> Pair:
        x = row[1] - row[0] * below
        return x, x

    def solve(*rows: Array) -> Array:
        zero = jnp.zeros(())
        _, reduced = lax.scan(eliminate, (zero, zero), rows)
        return lax.scan(substitute, zero, reduced, reverse=True)[1]

    return vmap(solve)(*operands)


def _euler(slope: Callable[[Array], Array], start: Array, steps: int) -> Array:
    return lax.fori_loop(0, steps, lambda _, y: y + ODE_STEP * slope(y), start)


def neural_ode_gradient(vmap: Vmap, *operands: Array, steps: int) -> tuple[Array, ...]:
    def error(weights: tuple[Array, ...], start: Array, goal: Array) -> Array:
        w1, b1, w2, b2 = weights
        end = _euler(lambda y: w2 @ jnp.tanh(w1 @ y + b1) + b2, start, steps)
        return jnp.sum((end - goal) ** 2)

    errors = vmap(error, in_axes=(None, 0, 0))
    return jax.grad(lambda weights: errors(weights, *operands[4:]).mean())(operands[:4])


def scalar_ode_gradient(vmap: Vmap, w: Array, v: Array, *starts: Array, steps: int) -> Pair:
    def loss(w: Array, v: Array) -> Array:
        def size(x: Array, y: Array, z: Array) -> Array:
            end = _euler(lambda y: v @ jnp.tanh(w @ y), jnp.stack([x, y, z]), steps)
            return jnp.sum(end**2)

        return vmap(size)(*starts).mean()

    return jax.grad(loss, (0, 1))(w, v)


def interp(vmap: Vmap, x: Array, knots: Array, values: Array) -> Array:
    return vmap(jnp.interp, in_axes=(0, None, None))(x, knots, values)
