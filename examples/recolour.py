"""Gives one photograph the colours of another, by optimal transport.

Each pixel is a point in colour space. Sinkhorn's iteration finds how to move a sample of the first
photograph's points onto the second's, and every pixel then goes to the mean of the colours that it
is sent to. Each step reduces over all pairs of points. Plain JAX would build that array of pairs;
`jk.vmap` holds one point in each lane, and loops over the others. See data/README.md for credits.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from matplotlib.image import imread
from timing import show_progress

import jaxkern as jk

DATA = Path(__file__).parent / "data"
# A blur that starts wide and narrows takes far fewer steps than a narrow one throughout.
BLURS = np.geomspace(0.3, 0.002, 12, dtype=np.float32)


def scores(point: Array, cloud: Array, potential: Array, blur: Array) -> Array:
    return (potential - ((point - cloud) ** 2).sum(-1)) * (1 / blur)


@jax.jit
def half_step(points: Array, cloud: Array, potential: Array, blur: Array) -> Array:
    """The potential of the points, given that of the cloud."""
    return jk.vmap(lambda p: -blur * jax.nn.logsumexp(scores(p, cloud, potential, blur)))(points)


def mover(vmap: Callable[..., Any]) -> Any:
    def destination(point: Array, cloud: Array, potential: Array) -> Array:
        return jax.nn.softmax(scores(point, cloud, potential, BLURS[-1])) @ cloud

    return jax.jit(vmap(destination, in_axes=(0, None, None)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="pixels of each photograph")
    parser.add_argument("--out", default="recoloured.png")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")

    photo, palette = (imread(DATA / name) / np.float32(255) for name in ("cat.jpg", "rocket.jpg"))
    rng, pixels = np.random.default_rng(0), photo.reshape(-1, 3)
    sources, targets = (rng.choice(x.reshape(-1, 3), options.samples) for x in (photo, palette))
    potential, start = jnp.zeros(options.samples), time.perf_counter()
    with jk.backend("native"):
        for step, blur in enumerate(BLURS, 1):
            potential = half_step(
                targets, sources, half_step(sources, targets, potential, blur), blur
            )
            potential.block_until_ready()
            show_progress(step, len(BLURS), f"blur {blur:.3f}")
        moved = np.asarray(mover(jk.vmap)(pixels, targets, potential)).reshape(photo.shape)
    seconds = time.perf_counter() - start
    plain = mover(jax.vmap).lower(pixels, targets, potential).compile().memory_analysis()
    print(f"Moved {len(pixels):,} pixels onto {len(targets):,} colours in {seconds:.1f} s.")
    print(f"For the last step, jax.vmap would need {plain.temp_size_in_bytes / 2**30:.1f} GiB.")

    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, image in zip(figure.subplots(1, 3), (photo, palette, moved), strict=True):
        axes.imshow(image.clip(0, 1))
        axes.axis("off")
    figure.savefig(options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
