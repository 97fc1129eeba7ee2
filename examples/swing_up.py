"""Swing a pole up and balance it, by planning with MuJoCo MJX and one changed word.

Before each move, the planner tries hundreds of noisy plans in simulation, and averages them by how
well they did. That is model-predictive path integral control. The plot shows the cart and the pole.
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array, lax
from matplotlib.figure import Figure
from mujoco import mjx
from timing import compare, show_progress

import jaxkern as jk

SECONDS, HORIZON, NOISE = 0.02, 50, 0.5
MODEL = mujoco.MjModel.from_xml_string(f"""
<mujoco>
  <option timestep="{SECONDS}"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0" damping="0.05"/>
      <geom type="box" size="0.15 0.1 0.05" mass="1"/>
      <body>
        <joint axis="0 1 0" damping="0.002"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.8" size="0.02" mass="0.15"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="20" ctrlrange="-1 1"/></actuator>
</mujoco>""")
PHYSICS, AT_REST = mjx.put_model(MODEL), mjx.make_data(MODEL)


def cost_of(plan: Array, positions: Array, velocities: Array) -> Array:
    """It is least with the pole upright and still, in the middle of the rail."""

    def step(data: Any, push: Array) -> tuple[Any, Array]:
        data = mjx.step(PHYSICS, data.replace(ctrl=push))
        place, angle = data.qpos
        return data, 10 * (1 - jnp.cos(angle)) + 2 * place**2 + 0.05 * data.qvel @ data.qvel

    return lax.scan(step, AT_REST.replace(qpos=positions, qvel=velocities), plan)[1].mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def improved(vmap: Any, tries: int, seed: int, plan: Array, *state: Array) -> Array:
    noise = NOISE * jax.random.normal(jax.random.key(seed), (tries, *plan.shape))
    plans = jnp.clip(plan + noise, -1, 1)
    costs = vmap(cost_of, (0, None, None))(plans, *state)
    return jnp.tensordot(jax.nn.softmax(-20 * costs), plans, 1)


def plot(path: np.ndarray, out: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, times = figure.subplots(), SECONDS * np.arange(len(path))
    axes.plot(times, np.cos(path[:, 1]), label="height of the pole's tip, in lengths")
    axes.plot(times, path[:, 0], label="place of the cart, in metres")
    axes.set(xlabel="seconds")
    axes.legend()
    figure.savefig(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moves", type=int, default=250)
    parser.add_argument("--tries", type=int, default=1024, help="plans tried before each move")
    parser.add_argument("--out", default="swing_up.png", help="the plot of the path")
    options = parser.parse_args()
    if min(options.moves, options.tries) < 1:
        parser.error("--moves and --tries must be at least 1")

    # MuJoCo's C engine plays the real world. The pole starts hanging down.
    world, plan, path = mujoco.MjData(MODEL), np.zeros((HORIZON, 1), np.float32), []
    world.qpos[1] = np.pi

    def planned(vmap: Any, move: int) -> np.ndarray:
        return np.asarray(improved(vmap, options.tries, move, plan, world.qpos, world.qvel))

    with jk.backend("native"):
        for move in range(options.moves):
            plan = planned(jk.vmap, move)  # The one changed word.
            world.ctrl[:], plan = plan[0], np.vstack([plan[1:], plan[-1:]])
            mujoco.mj_step(MODEL, world)
            path.append(world.qpos.copy())
            show_progress(move + 1, options.moves, f"height {np.cos(world.qpos[1]):+.2f}")
        times = compare(
            {"jk.vmap": lambda: planned(jk.vmap, 0), "jax.vmap": lambda: planned(jax.vmap, 0)}
        )
    print(f"Planning one move of {SECONDS * 1e3:g} ms: {times}")
    plot(np.array(path), options.out)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
