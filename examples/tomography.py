"""Find the speed of sound inside a slab from echoes alone, by gradient through the wave equation.

Pulses go in along two sides, and microphones listen along all four. The speed at every point is a
parameter, fitted until the simulated recordings match. The picture shows the truth and the fit.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from matplotlib.figure import Figure
from timing import compare, show_progress

import jaxkern as jk

SIZE, TICKS, MARGIN = 72, 260, 8
X, Y = np.meshgrid(*[np.linspace(-1, 1, SIZE, dtype=np.float32)] * 2, indexing="ij")
# The margin soaks the waves up, so that little comes back from the grid's own edges.
DAMPING = 1 - 0.15 * jnp.clip((np.maximum(abs(X), abs(Y)) - 0.8) / 0.2, 0, 1) ** 2
PULSE = jnp.sin(np.arange(TICKS) / 4) * np.exp(-(((np.arange(TICKS) - 25) / 12) ** 2))


def blob(x: float, y: float, width: float) -> np.ndarray:
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / width**2)


TRUTH = 0.5 + 0.06 * blob(-0.25, 0.2, 0.25) - 0.06 * blob(0.3, -0.2, 0.18)
SPEAKERS = jnp.stack([blob(*at, 0.05) for k in (-0.4, 0.4) for at in ((-0.72, k), (k, -0.72))])


def recording(speaker: Array, speed: Array) -> Array:
    def tick(state: tuple[Array, Array], push: Array) -> tuple[tuple[Array, Array], Array]:
        before, u = state
        bend = sum(jnp.roll(u, k, axis) for k in (1, -1) for axis in (0, 1)) - 4 * u
        after = DAMPING * (2 * u - DAMPING * before + speed**2 * bend + push * speaker)
        return (u, after), jnp.stack([u[MARGIN], u[-MARGIN], u[:, MARGIN], u[:, -MARGIN]])

    return lax.scan(tick, (jnp.zeros_like(speed), jnp.zeros_like(speed)), PULSE)[1]


@functools.partial(jax.jit, static_argnums=0)
def misfit_and_slope(vmap: Callable[..., Any], speed: Array, heard: Array) -> tuple[Array, Array]:
    def misfit(speed: Array) -> Array:
        rough = sum((jnp.diff(speed, axis=axis) ** 2).mean() for axis in (0, 1))
        simulated = vmap(recording, (0, None))(SPEAKERS, speed)
        return ((simulated - heard) ** 2).mean() / (heard**2).mean() + 100 * rough

    return jax.value_and_grad(misfit)(speed)


def plot(fit: np.ndarray, out: str) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, title, speed in zip(panels, ("truth", "fit"), (TRUTH, fit), strict=True):
        image = axes.imshow(speed, vmin=0.44, vmax=0.56, cmap="RdBu_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label="speed, in cells for each tick")
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", default="tomography.png", help="the picture")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    heard = jax.vmap(recording, (0, None))(SPEAKERS, jnp.asarray(TRUTH))
    speed, optimiser = jnp.full((SIZE, SIZE), 0.5, jnp.float32), optax.adam(1e-3)
    state = optimiser.init(speed)
    with jk.backend("native"):
        for step in range(options.steps):
            misfit, slope = misfit_and_slope(jk.vmap, speed, heard)  # The one changed word.
            change, state = optimiser.update(slope, state)
            speed += change
            show_progress(step + 1, options.steps, f"misfit {misfit:.2e}")
        twins = {"jk.vmap": jk.vmap, "jax.vmap": jax.vmap}
        times = compare(
            {k: functools.partial(misfit_and_slope, x, speed, heard) for k, x in twins.items()}
        )
    error = np.linalg.norm(speed - TRUTH) / np.linalg.norm(0.5 - TRUTH)
    print(f"The speed's error is {error:.0%} of what it was. One gradient: {times}")
    plot(np.asarray(speed), options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
