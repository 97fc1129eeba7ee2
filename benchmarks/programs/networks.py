"""Small neural networks and attention, as their users write them.

Each function takes a generator and two sizes, and gives the program and its arguments. A gradient
is taken with respect to the first of those.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from benchmarks.programs.unchanged import Program

Layers = Sequence[tuple[Array, Array]]

_FEATURES = 16


def _layers(rng: Generator, *widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = itertools.pairwise(widths)
    return [(rng.normal(0, m**-0.5, (m, n)), rng.normal(0, 0.1, n)) for m, n in pairs]


def _perceptron(layers: Layers, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _descend(loss: Callable[..., Array], weights: Any, batches: Any, rate: float) -> Any:
    import optax

    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        weights, state = carry
        updates, state = optimiser.update(jax.grad(loss)(weights, batch), state)
        return (optax.apply_updates(weights, updates), state), None

    return lax.scan(step, (weights, optimiser.init(weights)), batches)[0][0]


def gru(rng: Generator, size: int, steps: int, batch: int) -> Program:
    def run(weights: Layers, xs: Array) -> Array:
        (w, b), (u, c) = weights

        def step(h: Array, x: Array) -> tuple[Array, Array]:
            (xr, xz, xn), (hr, hz, hn) = (jnp.split(y, 3, -1) for y in (x @ w + b, h @ u + c))
            r, z = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
            h = (1 - z) * jnp.tanh(xn + r * hn) + z * h
            return h, h

        return lax.scan(step, jnp.zeros((batch, size)), xs)[1]

    weights = _layers(rng, _FEATURES, 3 * size) + _layers(rng, size, 3 * size)
    return run, (weights, rng.normal(size=(steps, batch, _FEATURES)))


def lstm(rng: Generator, size: int, steps: int, batch: int) -> Program:
    from flax import linen as nn

    model, xs = nn.RNN(nn.LSTMCell(size)), rng.normal(size=(batch, steps, _FEATURES))
    return model.apply, (jax.jit(model.init)(jax.random.key(0), xs), xs)


def training(rng: Generator, size: int, steps: int) -> Program:
    def loss(layers: Layers, x: Array) -> Array:
        return jnp.mean((_perceptron(layers, x)[:, 0] - jnp.sin(x.sum(1))) ** 2)

    batches = rng.normal(size=(steps, 32, _FEATURES))
    layers = _layers(rng, _FEATURES, size, size, 1)
    return lambda layers, batches: _descend(loss, layers, batches, 1e-3), (layers, batches)


def physics_informed(rng: Generator, size: int, steps: int) -> Program:
    """Burgers' equation, at 256 new points in each step."""

    def residual(layers: Layers, x: Array, t: Array) -> Array:
        def u(x: Array, t: Array) -> Array:
            return _perceptron(layers, jnp.stack([x, t]))[0]

        slope = jax.grad(u)
        return jax.grad(u, 1)(x, t) + u(x, t) * slope(x, t) - 0.01 * jax.grad(slope)(x, t)

    def loss(layers: Layers, points: Array) -> Array:
        x, t = points
        start = _perceptron(layers, jnp.stack([x, 0 * t], 1))[:, 0] + jnp.sin(jnp.pi * x)
        return jnp.mean(jax.vmap(residual, (None, 0, 0))(layers, x, t) ** 2 + start**2)

    layers, points = _layers(rng, 2, size, size, size, 1), rng.uniform(size=(steps, 2, 256))
    return lambda layers, points: _descend(loss, layers, points, 1e-3), (layers, points)


def ppo(rng: Generator, size: int, steps: int) -> Program:
    """One update on CartPole: a rollout of 4 worlds, and then 4 epochs of 4 batches."""
    import gymnax

    (world, settings), worlds = gymnax.make("CartPole-v1"), 4

    def judge(weights: Any, seen: Array) -> tuple[Array, Array]:
        actor, critic = weights
        return jax.nn.log_softmax(_perceptron(actor, seen)), _perceptron(critic, seen)[:, 0]

    def chosen(chances: Array, action: Array) -> Array:
        return jnp.take_along_axis(chances, action[:, None], 1)[:, 0]

    def loss(weights: Any, batch: Any) -> Array:
        seen, action, before, gain, target = batch
        chances, value = judge(weights, seen)
        ratio, gain = jnp.exp(chosen(chances, action) - before), (gain - gain.mean()) / gain.std()
        policy = -jnp.minimum(ratio * gain, jnp.clip(ratio, 0.8, 1.2) * gain).mean()
        entropy = -(jnp.exp(chances) * chances).sum(1).mean()
        return policy + 0.25 * jnp.mean((value - target) ** 2) - 0.01 * entropy

    def update(weights: Any, key: Array) -> Any:
        def act(carry: Any, key: Array) -> tuple[Any, Any]:
            (seen, state), keys = carry, jax.random.split(key, worlds + 1)
            chances, value = judge(weights, seen)
            action = jax.random.categorical(keys[0], chances)
            step = jax.vmap(world.step, (0, 0, 0, None))
            following, state, reward, done, *_ = step(keys[1:], state, action, settings)
            return (following, state), (seen, action, chosen(chances, action), value, reward, done)

        def back(later: tuple[Array, Array], now: Any) -> tuple[Any, Array]:
            value, reward, done = now
            gain = reward + 0.99 * (1 - done) * (later[1] + 0.95 * later[0]) - value
            return (gain, value), gain

        first, second, third = jax.random.split(key, 3)
        start = jax.vmap(world.reset, (0, None))(jax.random.split(first, worlds), settings)
        (seen, _), past = lax.scan(act, start, jax.random.split(second, steps))
        _, gains = lax.scan(
            back, (jnp.zeros(worlds), judge(weights, seen)[1]), past[3:], reverse=True
        )
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, steps * worlds))
        order = shuffle(jax.random.split(third, 4)).reshape(16, -1)
        batches = [x.reshape(-1, *x.shape[2:])[order] for x in (*past[:3], gains, gains + past[3])]
        return _descend(loss, weights, batches, 2.5e-4)

    return update, ([_layers(rng, 4, size, size, n) for n in (2, 1)], jax.random.key(0))


def attention_operands(rng: Generator, tokens: int, size: int) -> tuple[np.ndarray, ...]:
    """The queries, keys and values of four heads."""
    return tuple(rng.standard_normal((3, 1, tokens, 4, size), np.float32))


def attention(rng: Generator, tokens: int, size: int, is_causal: bool = False) -> Program:
    def run(operands: Sequence[Array]) -> Array:
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    return run, (attention_operands(rng, tokens, size),)


def dropped_attention(rng: Generator, tokens: int, size: int) -> Program:
    from flax import linen as nn

    def run(operands: Sequence[Array], bias: Array, key: Array) -> Array:
        q, k, v = operands
        return nn.dot_product_attention(q, k, v, bias, dropout_rng=key, dropout_rate=0.1)

    bias = rng.normal(size=(1, 4, 1, tokens))
    return run, (attention_operands(rng, tokens, size), bias, jax.random.key(0))
