"""Chains of NUTS, as `simulations.py` gives its programs. Each gives its first draws first.

Rounding decides whether a step is accepted, so later draws part from XLA's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from benchmarks.programs.unchanged import Program

# Every trajectory reaches this depth, so all contenders take the same number of steps.
_DEPTH = 5


def _draws(step: Callable[[Any, Array], tuple[Any, Any]], state: Any, steps: int) -> Any:
    draws = lax.scan(step, state, jax.random.split(jax.random.key(1), steps))[1]
    return jax.flatten_util.ravel_pytree(jax.tree.map(lambda x: x[:2], draws))[0], draws


def _regression(rng: Generator, rows: int) -> tuple[np.ndarray, ...]:
    x, w = rng.normal(size=(rows, 25)), rng.normal(0, 0.3, 25)
    return w, x, 1.0 * (rng.logistic(size=rows) < x @ w)


def blackjax_logistic(rng: Generator, size: int, steps: int) -> Program:
    import blackjax

    def run(start: Array, x: Array, y: Array) -> Any:
        def density(w: Array) -> Array:
            logits = x @ w
            return jnp.sum(y * logits - jax.nn.softplus(logits)) - w @ w / 2

        sampler = blackjax.nuts(density, 0.02 / size**0.5, jnp.ones(25), max_num_doublings=_DEPTH)

        def step(state: Any, key: Array) -> tuple[Any, Array]:
            state, _ = sampler.step(key, state)
            return state, state.position

        return _draws(step, sampler.init(start), steps)

    return run, _regression(rng, size)


def _with_numpyro(model: Callable[..., None], step_size: float, steps: int) -> Callable[..., Any]:
    import numpyro

    def run(start: Any, *data: Array) -> Any:
        potential = functools.partial(numpyro.infer.util.potential_energy, model, data, {})
        begin, advance = numpyro.infer.hmc.hmc(potential)
        key = jax.random.key(0)
        state = begin(start, 0, step_size=step_size, max_tree_depth=_DEPTH, rng_key=key)
        return _draws(lambda state, _: (new := advance(state), new.z), state, steps)

    return run


def numpyro_logistic(rng: Generator, size: int, steps: int) -> Program:
    import numpyro
    from numpyro import distributions as dist

    def model(x: Array, y: Array) -> None:
        w = numpyro.sample("w", dist.Normal().expand([25]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    w, *data = _regression(rng, size)
    return _with_numpyro(model, 0.02 / size**0.5, steps), ({"w": w}, *data)


def numpyro_hierarchy(rng: Generator, size: int, steps: int) -> Program:
    import numpyro
    from numpyro import distributions as dist

    def model(group: Array, x: Array, y: Array) -> None:
        spread, noise = (numpyro.sample(name, dist.HalfNormal()) for name in ("spread", "noise"))
        levels = numpyro.sample("levels", dist.Normal(0, spread).expand([85]))
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(levels[group] + slope * x, noise), obs=y)

    group, x, levels = rng.integers(0, 85, size), rng.normal(size=size), rng.normal(size=85)
    start = {"spread": np.zeros(()), "noise": np.zeros(()), "levels": levels, "slope": np.ones(())}
    data = group, x, rng.normal(levels[group] + x)
    return _with_numpyro(model, 0.02 / size**0.5, steps), (start, *data)


def numpyro_volatility(rng: Generator, size: int, steps: int) -> Program:
    import numpyro
    from numpyro import distributions as dist

    def model(returns: Array) -> None:
        scale = numpyro.sample("scale", dist.Exponential(50))
        path = numpyro.sample("path", dist.GaussianRandomWalk(scale, size))
        tails = numpyro.sample("tails", dist.Exponential(0.1))
        numpyro.sample("returns", dist.StudentT(tails, 0, jnp.exp(path)), obs=returns)

    path = rng.normal(0, 0.05, size).cumsum()
    start = {"scale": np.array(-3.0), "path": path, "tails": np.array(2.0)}
    return _with_numpyro(model, 2e-4, steps), (start, rng.normal(0, np.exp(path)))
