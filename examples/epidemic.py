"""How high might an epidemic peak? An ensemble of diffrax solves, with one changed word.

Each scenario draws its own transmission, incubation and recovery rates, and the day and strength of
a lockdown. diffrax solves each with adaptive steps. The plot shows the spread of the outcomes. The
model and its ranges are illustrative, and fit no real disease.
"""

import argparse
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from timing import compare

import jaxkern as jk

DAYS = np.linspace(0, 300, 61, dtype=np.float32)
# Contacts a day; days to incubate and to recover; the lockdown's day, and what it cuts contacts by.
LOW, HIGH = np.array([[0.35, 3, 5, 40, 0.1], [0.6, 6, 9, 80, 0.6]], np.float32)


def slope(day: Any, people: Array, scenario: Array) -> Array:
    susceptible, exposed, infectious = people
    contacts, incubation, recovery, lockdown, cut = scenario
    infections = (
        contacts * (1 - cut * jax.nn.sigmoid((day - lockdown) / 3)) * susceptible * infectious
    )
    onsets = exposed / incubation
    return jnp.array([-infections, infections - onsets, onsets - infectious / recovery])


def outbreak(key: Array) -> Array:
    """The share of people who are infectious on each of the days."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Tsit5(),
        t0=DAYS[0],
        t1=DAYS[-1],
        dt0=1.0,
        y0=jnp.array([1, 1e-4, 0]),
        args=jax.random.uniform(key, LOW.shape, minval=LOW, maxval=HIGH),
        saveat=diffrax.SaveAt(ts=DAYS.tolist()),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-8),
    )
    return solution.ys[:, 2]


def plot(curves: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for share in (50, 90, 99):
        band = np.percentile(100 * curves, [50 - share / 2, 50 + share / 2], axis=0)
        axes.fill_between(DAYS, *band, color="C0", alpha=12 / share, lw=0, label=f"{share}%")
    axes.plot(DAYS, 100 * curves[:5].T, color="C1", lw=0.8)
    axes.set(xlabel="day", ylabel="infectious, % of people")
    axes.legend(title=f"of {len(curves):,} scenarios")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=8192)
    parser.add_argument("--out", default="epidemic.png", help="the plot of the outcomes")
    options = parser.parse_args()
    if options.scenarios < 1:
        parser.error("--scenarios must be at least 1")

    keys = jax.random.split(jax.random.key(0), options.scenarios)
    plain = jax.jit(jax.vmap(outbreak))
    ours = jax.jit(jk.vmap(outbreak))  # The one changed word.
    with jk.backend("native"):
        times = compare({"jk.vmap": lambda: ours(keys), "jax.vmap": lambda: plain(keys)})
        curves = np.asarray(ours(keys))
        print(
            f"{len(keys):,} solves: {times}; they differ by {abs(curves - plain(keys)).max():.0e}"
        )
    print(
        f"In 1 scenario of 20, the peak is over {np.percentile(curves.max(1), 95):.1%} of people."
    )
    plot(curves, options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
