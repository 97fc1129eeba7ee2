"""Calls of other libraries, as their own manuals write them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from benchmarks.corpus import Ids, program, repeat


@program(lambda n: [(n, 5), Ids(n, 20), n], 300, 50_000, library="numpyro")
def numpyro_density(x: Array, group: Array, y: Array) -> Any:
    import numpyro
    from numpyro import distributions as dist

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([5]))
        levels = numpyro.sample("levels", dist.Normal().expand([20]))
        noise = numpyro.sample("noise", dist.HalfNormal())
        numpyro.sample("y", dist.StudentT(4, x @ weights + levels[group], noise), obs=y)

    start = {"weights": x[0], "levels": y[:20], "noise": y[0]}
    return jax.value_and_grad(lambda z: numpyro.infer.util.potential_energy(model, (), {}, z))(
        start
    )


@program(lambda n: [(n, 10), Ids(n, 2)], 200, 10_000, library="numpyro")
def numpyro_variational(x: Array, y: Array) -> Array:
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([10]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    return lax.scan(lambda state, _: svi.update(state), svi.init(random.key(0)), length=100)[1]


@program(lambda n: [(n, 2)], 100, 3000, library="dynamax")
def dynamax_smoother(seen: Array) -> Array:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(4, 2)
    return model.smoother(model.initialize(random.key(0))[0], seen).smoothed_means


@program(lambda n: [(n, 3)], 200, 10_000, library="dynamax")
def dynamax_hidden_markov(seen: Array) -> Array:
    from dynamax.hidden_markov_model import GaussianHMM

    model = GaussianHMM(5, 3)
    return model.smoother(model.initialize(random.key(0))[0], seen).smoothed_probs


def _process_gradient(kernel: Any, gaps: Array, y: Array) -> Any:
    import tinygp

    def surprise(scale: Array) -> Array:
        process = tinygp.GaussianProcess(kernel(scale), jnp.cumsum(gaps), diag=jnp.array(0.1))
        return -process.log_probability(y)

    return jax.value_and_grad(surprise)(2.0)


@program(lambda n: [n, n], 200, 10_000, dtype=np.float64, library="tinygp")
def tinygp_quasiseparable(gaps: Array, y: Array) -> Any:
    import tinygp

    return _process_gradient(tinygp.kernels.quasisep.Matern32, gaps, y)


@program(lambda n: [n, n], 60, 500, dtype=np.float64, library="tinygp")
def tinygp_dense(gaps: Array, y: Array) -> Any:
    import tinygp

    return _process_gradient(tinygp.kernels.ExpSquared, gaps, y)


@program(lambda n: [(n, 3), (n + 10, 3)], 60, 1000, library="ott")
def ott_sinkhorn(x: Array, y: Array) -> Any:
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    return linear.solve(
        PointCloud(x, y, epsilon=0.05), min_iterations=30, max_iterations=30
    ).reg_ot_cost


@program(lambda n: [n], 30, 400, library="ott")
def ott_soft_sort(x: Array) -> Array:
    from ott.tools import soft_sort

    return soft_sort.sort(x)


@program(lambda n: [n], 400, 4000, library="jaxley")
def jaxley_cell(current: Array) -> Array:
    import jaxley

    with jax.ensure_compile_time_eval():
        branch = jaxley.Branch(jaxley.Compartment(), 4)
        cell = jaxley.Cell(branch, [-1, 0, 0, 1, 1])
        cell.insert(jaxley.channels.HH())
        cell.branch(0).comp(0).record(verbose=False)
    return jaxley.integrate(
        cell, data_stimuli=cell.branch(0).comp(0).data_stimulate(0.01 * current)
    )


@program(lambda n: [(n, 2)], 50, 800, library="jax_md")
def jax_md_soft_spheres(x: Array) -> Array:
    from jax_md import energy, simulate, space

    side = len(x) ** 0.5
    apart, shift = space.periodic(side)
    start, step = simulate.nve(energy.soft_sphere_pair(apart), shift, 1e-3)
    return repeat(20, step, start(random.key(0), side * x, kT=0.1)).position


@program(lambda n: [(n, 3)], 64, 1500, library="jax_md")
def jax_md_forces(x: Array) -> Array:
    from jax_md import energy, quantity, space

    apart, _ = space.periodic(4.0)
    return quantity.force(energy.morse_pair(apart))(4 * x)


@program(lambda n: [n], 3, 1000, library="diffrax")
def diffrax_with_save_points(start: Array) -> Array:
    import diffrax

    term = diffrax.ODETerm(lambda t, u, _: 5 * (jnp.roll(u, 1) - u) + jnp.sin(u + t))
    save, control = diffrax.SaveAt(ts=jnp.linspace(0, 9, 50)), diffrax.PIDController(1e-5, 1e-5)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 9, 0.1, start, saveat=save, stepsize_controller=control
    ).ys


@program(lambda n: [n], 30, 3000, dtype=np.float64, library="optimistix")
def optimistix_fit(noise: Array) -> Array:
    import optimistix

    t = jnp.linspace(0, 3, len(noise))

    def residuals(p: Array, _: Any) -> Array:
        return p[0] * jnp.exp(-p[1] * t) + p[2] - (2 * jnp.exp(-t) + 0.1 * noise)

    return optimistix.least_squares(
        residuals, optimistix.LevenbergMarquardt(1e-8, 1e-8), jnp.full(3, 0.5)
    ).value
