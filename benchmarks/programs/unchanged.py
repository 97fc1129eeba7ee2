"""Whole programs for `jk.fuse`, none of which is written with it in mind.

Each function takes a generator and the case's two sizes, and gives the program and its arguments.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from benchmarks.programs import inputs, with_jax

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def _example(name: str) -> Any:
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    return importlib.import_module(name)


def _counts(
    rng: Generator, rows: int, groups: int
) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
    """The potential of a negative binomial regression with an intercept for each group."""
    import numpyro
    from numpyro import distributions as dist

    def model(group: Array, x: Array, seen: Array) -> None:
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        intercepts = numpyro.sample("intercepts", dist.Normal(0, spread).expand([groups]))
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        concentration = numpyro.sample("concentration", dist.Exponential(0.2))
        mean = jnp.exp(intercepts[group] + slope * x)
        numpyro.sample("seen", dist.NegativeBinomial2(mean, concentration), obs=seen)

    def potential(data: tuple[Array, ...], position: dict[str, Array]) -> Array:
        return numpyro.infer.util.potential_energy(model, data, {}, position)

    group, x, intercepts = (
        rng.integers(0, groups, rows),
        rng.normal(size=rows),
        rng.normal(size=groups),
    )
    seen = rng.negative_binomial(5, 5 / (5 + np.exp(intercepts[group] + 0.3 * x)))
    start = {"spread": 0.0, "intercepts": 0.9 * intercepts, "slope": 0.25, "concentration": 1.5}
    return potential, jax.tree.map(np.float32, start), (group, x, seen)


def count_density(rng: Generator, items: int, steps: int) -> Program:
    potential, start, data = _counts(rng, items, 100)
    return jax.value_and_grad(potential, 1), (data, start)


def count_nuts(rng: Generator, items: int, steps: int) -> Program:
    from numpyro.infer.hmc import hmc

    potential, start, data = _counts(rng, items, 100)

    def run(data: tuple[Array, ...], start: Any) -> tuple[Array, Any]:
        begin, advance = hmc(functools.partial(potential, data))
        state = begin(start, 0, step_size=0.002, max_tree_depth=4, rng_key=jax.random.key(0))
        _, draws = lax.scan(lambda state, _: (new := advance(state), new.z), state, length=steps)
        return state.potential_energy, draws

    return run, (data, start)


def _distances(x: Array, y: Array) -> Array:
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def process(rng: Generator, items: int, steps: int) -> Program:
    def product(x: Array, y: Array, v: Array, length: Array) -> Array:
        return jnp.exp(-0.5 * _distances(x / length, y / length)) @ v

    return product, (*inputs.gaussian(rng, items, steps), np.array(0.7))


def lennard_jones(rng: Generator, items: int, steps: int) -> Program:
    def energy(x: Array) -> Array:
        is_self = jnp.eye(len(x), dtype=bool)
        sixth = jnp.where(is_self, 1, _distances(x, x)) ** -3
        return 2 * jnp.where(is_self, 0, sixth**2 - sixth).sum()

    lattice = np.transpose(np.unravel_index(range(items), [int(items ** (1 / 3)) + 1] * 3))
    return jax.grad(energy), (1.1 * lattice + rng.normal(0, 0.05, (items, 3)),)


def sinkhorn_loop(rng: Generator, items: int, steps: int) -> Program:
    def potentials(x: Array, y: Array) -> tuple[Array, Array]:
        costs, blur = _distances(x, y), inputs.TEMPERATURE

        def step(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            f = -blur * jax.nn.logsumexp((pair[1][None] - costs) / blur, 1)
            return f, -blur * jax.nn.logsumexp((f[:, None] - costs) / blur, 0)

        return lax.fori_loop(0, steps, step, (jnp.zeros(len(x)), jnp.zeros(len(y))))

    return potentials, inputs.neighbours(rng, items, items)


def one_filter(rng: Generator, items: int, steps: int) -> Program:
    return with_jax.track, tuple(x[0] for x in inputs.kalman(rng, items, steps))


def filters(rng: Generator, items: int, steps: int) -> Program:
    return jax.vmap(with_jax.track), inputs.kalman(rng, items, steps)


def normal(rng: Generator, items: int, steps: int) -> Program:
    return lambda key: jax.random.normal(key, (items,)), (jax.random.key(0),)


def langevin(rng: Generator, items: int, steps: int) -> Program:
    force = jax.grad(lambda x: -jnp.sum((jnp.sum(x**2, -1) - 1) ** 2))

    def step(x: Array, key: Array) -> tuple[Array, None]:
        return x + 0.002 * force(x) + 0.004**0.5 * jax.random.normal(key, x.shape), None

    def run(x: Array, key: Array) -> Array:
        return lax.scan(step, x, jax.random.split(key, steps))[0]

    return run, (rng.normal(0, 0.5, (items, 3)), jax.random.key(0))


def _training(model: Any, x: np.ndarray, labels: np.ndarray) -> Program:
    import optax

    # The keys' bias has a gradient of rounding errors alone, which a tiny `eps` makes a full step.
    optimiser = optax.adamw(1e-3, eps=1e-4)

    def step(weights: Any, state: Any, x: Array, labels: Array, key: Array) -> Any:
        def loss(weights: Any) -> Array:
            logits = model.apply(weights, x, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, slopes = jax.value_and_grad(loss)(weights)
        updates, state = optimiser.update(slopes, state, weights)
        return value, optax.apply_updates(weights, updates), state

    weights = jax.jit(model.init)(jax.random.key(0), x)
    return step, (weights, optimiser.init(weights), x, labels, jax.random.key(1))


def encoder(rng: Generator, items: int, steps: int, dropout: float = 0) -> Program:
    from flax import linen as nn

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, tokens: Array) -> Array:
            x = nn.Embed(inputs.VOCABULARY, inputs.WIDTH)(tokens)
            for _ in range(inputs.LAYERS):
                attention = nn.MultiHeadAttention(
                    inputs.HEADS, dropout_rate=dropout, deterministic=False
                )
                x += nn.Dropout(dropout, deterministic=False)(attention(nn.LayerNorm()(x)))
                hidden = nn.gelu(nn.Dense(4 * inputs.WIDTH)(nn.LayerNorm()(x)))
                x += nn.Dropout(dropout, deterministic=False)(nn.Dense(inputs.WIDTH)(hidden))
            return nn.Dense(inputs.VOCABULARY)(nn.LayerNorm()(x))

    return _training(Encoder(), *rng.integers(0, inputs.VOCABULARY, (2, items, steps)))


encoder_with_dropout = functools.partial(encoder, dropout=0.1)


def gpt2(rng: Generator, items: int, steps: int) -> Program:
    """The example's model with DistilGPT2's sizes, and random weights."""
    example, width, layers = _example("gpt2"), 768, 6
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    parts = {name: (rows * width, columns * width) for name, (rows, columns) in dense.items()}
    layer = {**parts, "ln_1": (width,), "ln_2": (width,)}
    named = {f"h.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    every: dict[str, tuple[int, ...]] = dict(shapes)
    for name, shape in (named | {"ln_f": (width,)}).items():
        every |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    model = example.Gpt2(example.OPS["jax.numpy"], layers, 12, 1e-5)

    def step(params: Any, tokens: Array) -> Any:
        value, slopes = jax.value_and_grad(model.loss)(params, tokens)
        return value, jax.tree.map(lambda x, g: x - example.LEARNING_RATE * g, params, slopes)

    params = {name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in every.items()}
    return step, (params, rng.integers(0, 50257, (items, steps + 1)))


def chain(rng: Generator, items: int, steps: int, library: Any = jnp) -> Program:
    def program(a: Array, b: Array, c: Array, d: Array) -> Array:
        return library.add(library.multiply(library.subtract(a, b), c), d)

    return program, tuple(rng.normal(size=(4, items)))


def chain_of_built_ins(rng: Generator, items: int, steps: int) -> Program:
    return chain(rng, items, steps, importlib.import_module("jaxkern"))


def denoise(rng: Generator, items: int, steps: int) -> Program:
    example = _example("denoise")
    step = example.descent(lambda x, y: (x - y) ** 2, example.roughness)
    return step, tuple(rng.uniform(size=(2, items, steps, 3)))


def perceptron(rng: Generator, items: int, steps: int) -> Program:
    from flax import linen as nn

    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(10)])
    return _training(model, rng.normal(size=(items, 64)), rng.integers(0, 10, items))


def convolutional(rng: Generator, items: int, steps: int) -> Program:
    from flax import linen as nn

    pool = functools.partial(nn.avg_pool, window_shape=(2, 2), strides=(2, 2))
    layers = [part for n in (16, 32) for part in (nn.Conv(n, (3, 3)), nn.relu, pool)]
    model = nn.Sequential([*layers, lambda x: x.reshape(len(x), -1), nn.Dense(10)])
    return _training(model, rng.normal(size=(items, steps, steps, 3)), rng.integers(0, 10, items))


def heat(rng: Generator, items: int, steps: int) -> Program:
    def step(_: int, u: Array) -> Array:
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(0.2 * (around + u[1:-1, 1:-1]))

    return lambda u: lax.fori_loop(0, steps, step, u), (rng.uniform(size=(items, items)),)


def garch(rng: Generator, items: int, steps: int) -> Program:
    def surprise(weights: Array, returns: Array) -> Array:
        def step(variance: Array, change: Array) -> tuple[Array, Array]:
            return weights[0] + weights[1] * change**2 + weights[2] * variance, variance

        variances = lax.scan(step, returns.var(), returns)[1]
        return jnp.sum(jnp.log(variances) + returns**2 / variances)

    return surprise, (np.array([0.1, 0.1, 0.8]), rng.normal(size=steps))


def tiny(rng: Generator, items: int, steps: int) -> Program:
    return jax.grad(lambda x: jnp.sum(jax.nn.softmax(x) * jnp.tanh(x))), (rng.normal(size=items),)
