"""Forecasts every country's fertility rate with a Kalman filter whose parameters are fitted.

Each country has a level and a trend that dies away, with noise levels of its own. They are fitted
by gradient descent on the filter's likelihood, from several starts at once. The only line that
differs from plain JAX is the one that says `jk.vmap`. The data are the World Bank's: see
data/README.md.
"""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from matplotlib.figure import Figure
from timing import compare, show_progress

import jaxkern as jk

STARTS = 8
HELD_OUT = 10
SHOWN = ("Brazil", "India", "Korea, Rep.", "Mexico", "Nigeria", "Sweden")
# The rates are published with three decimals.
LEAST_NOISE = 1e-3


def track(parameters: Array, rates: Array) -> tuple[Array, Array, Array]:
    """One country's log likelihood, and each year's prediction and its spread. NaN is no data."""
    level, trend, seen = (LEAST_NOISE + jnp.exp(parameters[:3])) ** 2
    damping = jax.nn.sigmoid(parameters[3])
    move = jnp.array([[1, 1], [0, damping]])

    def step(state: Any, rate: Array) -> tuple[Any, Any]:
        mean, cov = state
        variance, is_known = cov[0, 0] + seen, ~jnp.isnan(rate)
        error = jnp.where(is_known, rate, mean[0]) - mean[0]
        gain = is_known * cov[0] / variance
        keep = jnp.eye(2) - jnp.outer(gain, jnp.array([1, 0]))
        cov = keep @ cov @ keep.T + seen * jnp.outer(gain, gain)
        following = (
            move @ (mean + gain * error),
            move @ cov @ move.T + jnp.diag(jnp.array([level, trend])),
        )
        surprise = is_known * (error**2 / variance + jnp.log(variance)) / 2
        return following, (surprise, mean[0], jnp.sqrt(variance))

    start = jnp.array([5.0, 0]), jnp.diag(jnp.array([4, 0.01]))
    _, (surprises, predictions, spreads) = lax.scan(step, start, rates)
    return -surprises.sum(), predictions, spreads


def make_step(vmap: Callable[..., Any], rates: Array, optimiser: Any) -> Callable[..., Any]:
    every_fit = vmap(vmap(track), in_axes=(0, None))

    def loss(parameters: Array) -> tuple[Array, Array]:
        likelihoods = every_fit(parameters, rates)[0]
        return -likelihoods.sum(), likelihoods

    @jax.jit
    def step(parameters: Array, state: Any) -> tuple[Array, Any, Array]:
        slopes, likelihoods = jax.grad(loss, has_aux=True)(parameters)
        updates, state = optimiser.update(slopes, state)
        return parameters + updates, state, likelihoods

    return step


def load() -> tuple[list[str], np.ndarray, np.ndarray]:
    with open(Path(__file__).parent / "data/fertility.csv", newline="") as file:
        (_, *years), *rows = csv.reader(file)
    rates = [[float(x or "nan") for x in row[1:]] for row in rows]
    return [row[0] for row in rows], np.array(years, int), np.array(rates, np.float32)


def plot(names: list[str], years: Any, rates: Any, means: Any, spreads: Any, path: str) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, name in zip(figure.subplots(2, 3, sharex=True).flat, SHOWN, strict=True):
        ahead = names.index(name), slice(-HELD_OUT, None)
        low, high = means[ahead] - 2 * spreads[ahead], means[ahead] + 2 * spreads[ahead]
        axes.plot(years, rates[ahead[0]], ".", label="measured")
        axes.plot(years[ahead[1]], means[ahead], label=f"forecast from {years[-HELD_OUT - 1]}")
        axes.fill_between(years[ahead[1]], low, high, color="C1", alpha=0.2)
        axes.set_title(name)
    figure.supylabel("births per woman")
    figure.axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", default="forecast.png", help="the plot of the forecasts")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    names, years, rates = load()
    seen = jnp.asarray(rates).at[:, -HELD_OUT:].set(jnp.nan)
    noise = jax.random.normal(jax.random.key(0), (STARTS, len(names), 4))
    parameters, optimiser = jnp.array([-4.0, -4, -4, 2]) + noise, optax.adam(0.05)
    state = optimiser.init(parameters)
    ours, plain = make_step(jk.vmap, seen, optimiser), make_step(jax.vmap, seen, optimiser)
    with jk.backend("native"):
        for step in range(1, options.steps + 1):
            parameters, state, likelihoods = ours(parameters, state)
            show_progress(step, options.steps, f"log likelihood {likelihoods.max(0).mean():.1f}")
        times = compare(
            {
                "jk.vmap": lambda: ours(parameters, state),
                "jax.vmap": lambda: plain(parameters, state),
            }
        )
        best = parameters[likelihoods.argmax(0), jnp.arange(len(names))]
        _, means, spreads = map(np.asarray, jk.vmap(track)(best, seen))
    print(f"One step of {STARTS} fits for each of {len(names)} series: {times}")
    errors = (np.nanmean(abs(x - rates[:, -1])) for x in (means[:, -1], rates[:, -HELD_OUT - 1]))
    print("Mean error after {} years: {:.2f}; assuming no change: {:.2f}".format(HELD_OUT, *errors))
    plot(names, years, rates, means, spreads, options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
