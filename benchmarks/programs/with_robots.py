"""MuJoCo MJX on the models in benchmarks/robots, and MuJoCo's C engine on the same."""

import os
from pathlib import Path
from typing import Any

import jax
import mujoco
import numpy as np
from jax import Array, lax
from mujoco import mjx, rollout

from benchmarks.programs import Run
from benchmarks.programs.cases import Case
from benchmarks.programs.unchanged import Program
from benchmarks.programs.with_jax import Vmap


def _model(case: Case) -> Any:
    return mujoco.MjModel.from_xml_path(str(Path(__file__).parents[1] / f"robots/{case.robot}.xml"))


def _operands(model: Any, case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Each world's starting velocities, and its controls in each step."""
    rng = np.random.default_rng(0)
    velocities = rng.normal(0, 0.1, (case.items, model.nv))
    controls = rng.uniform(-0.4, 0.4, (case.items, max(case.steps, 1), model.nu))
    return velocities.astype(np.float32), controls.astype(np.float32)


def _rollout(vmap: Vmap, model: Any) -> Any:
    physics, rest = mjx.put_model(model), mjx.make_data(model)

    def final_positions(velocities: Array, controls: Array) -> Array:
        def step(data: Any, control: Array) -> tuple[Any, None]:
            return mjx.step(physics, data.replace(ctrl=control)), None

        return lax.scan(step, rest.replace(qvel=velocities), controls)[0].qpos

    return vmap(final_positions)


def robot_rollout(vmap: Vmap, case: Case) -> Program:
    model = _model(case)
    return _rollout(vmap, model), _operands(model, case)


def robot_gradient(vmap: Vmap, case: Case) -> Program:
    """Reverse mode needs a solver with one iteration, as MJX's loop has no fixed length."""
    model = _model(case)
    model.opt.iterations = 1
    run = _rollout(vmap, model)
    return jax.grad(lambda *args: (run(*args) ** 2).sum(), 1), _operands(model, case)


def robot_step(vmap: Vmap, case: Case) -> Program:
    """The whole `Data` goes in and comes out, as in a training loop."""
    model = _model(case)
    physics, rest = mjx.put_model(model), mjx.make_data(model)
    worlds = jax.vmap(lambda v, u: rest.replace(qvel=v, ctrl=u[0]))(*_operands(model, case))
    step = vmap(lambda data: mjx.step(physics, data))
    return lambda worlds: ((after := step(worlds)).qpos, after), (worlds,)


def with_c_engine(case: Case) -> Run:
    """In float64, with a thread on each core."""
    model = _model(case)
    velocities, controls = (x.astype(np.float64) for x in _operands(model, case))
    threads = [mujoco.MjData(model) for _ in os.sched_getaffinity(0)]
    # A state is the time, the positions and the velocities.
    states = np.hstack([np.tile([0, *model.qpos0], (case.items, 1)), velocities])

    def run() -> tuple[np.ndarray]:
        paths, _ = rollout.rollout(model, threads, states, controls, persistent_pool=True)
        return (paths[:, -1, 1 : 1 + model.nq],)

    return run
