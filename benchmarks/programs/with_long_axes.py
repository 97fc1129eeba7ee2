"""Programs whose item goes along a long axis: over all the points of a cloud, or along a row."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.programs.inputs import NEIGHBOURS, SOFTENING, TEMPERATURE
from benchmarks.programs.with_jax import Pair, Vmap


def _distances(p: Array, y: Array) -> Array:
    return ((p - y) ** 2).sum(-1)


def gaussian(vmap: Vmap, x: Array, y: Array, v: Array) -> Array:
    return vmap(lambda p: jnp.exp(-_distances(p, y)) @ v)(x)


gaussian_8_sides = gaussian_16 = gaussian_64 = gaussian


def gaussian_by_products(vmap: Vmap, x: Array, y: Array, v: Array) -> Array:
    """The formula that suits XLA when points have many features."""
    return jnp.exp(2 * x @ y.T - (x**2).sum(-1)[:, None] - (y**2).sum(-1)) @ v


def gaussian_gradient(vmap: Vmap, *operands: Array) -> tuple[Array, ...]:
    return jax.grad(lambda operands: jnp.sum(gaussian(vmap, *operands) ** 2))(operands)


def gravity(vmap: Vmap, x: Array, masses: Array) -> Array:
    def pull(p: Array, q: Array, mass: Array) -> Array:
        return mass * (q - p) * lax.rsqrt(jnp.sum((q - p) ** 2) + SOFTENING) ** 3

    return vmap(lambda p: jax.vmap(pull, (None, 0, 0))(p, x, masses).sum(0))(x)


def sinkhorn(vmap: Vmap, x: Array, y: Array, potential: Array) -> Array:
    def soft_minimum(p: Array) -> Array:
        return -TEMPERATURE * jax.nn.logsumexp((potential - _distances(p, y)) / TEMPERATURE)

    return vmap(soft_minimum)(x)


def neighbours(vmap: Vmap, x: Array, y: Array) -> Array:
    return vmap(lambda p: lax.top_k(-_distances(p, y), NEIGHBOURS)[1])(x)


def cumsum(vmap: Vmap, x: Array) -> Array:
    return vmap(jnp.cumsum)(x)


def cumsum_down(vmap: Vmap, x: Array) -> Array:
    return vmap(jnp.cumsum, 1, 1)(x)


def recurrence(vmap: Vmap, decay: Array, inputs: Array) -> Array:
    def step(state: Array, given: Pair) -> Pair:
        state = given[0] * state + given[1]
        return state, state

    return vmap(lambda *rows: lax.scan(step, jnp.zeros(()), rows)[1])(decay, inputs)


def recurrence_gradient(vmap: Vmap, decay: Array, inputs: Array, cotangent: Array) -> Pair:
    return jax.vjp(lambda *rows: recurrence(vmap, *rows), decay, inputs)[1](cotangent)


def median(vmap: Vmap, x: Array) -> Array:
    return vmap(jnp.median)(x)


def rotary(vmap: Vmap, x: Array, cos: Array, sin: Array) -> Array:
    def turn(row: Array, cos: Array, sin: Array) -> Array:
        low, high = jnp.split(row, 2)
        return row * cos + jnp.concatenate([-high, low]) * sin

    return jax.vmap(vmap(turn), (0, None, None))(x, cos, sin)


def swiglu(vmap: Vmap, x: Array) -> Array:
    def gated(row: Array) -> Array:
        gate, value = jnp.split(row, 2)
        return jax.nn.silu(gate) * value

    return vmap(gated)(x)
