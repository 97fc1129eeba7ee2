"""Other people's libraries as an item, unchanged. It needs the extra `libraries`."""

import pathlib

import blackjax
import diffrax
import equinox as eqx
import gymnax
import harness
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import numpyro.distributions as dist
import optimistix
from absl.testing import absltest, parameterized
from jax import lax, random
from mujoco import mjx

import jaxkern as jk

ITEMS = 11
ROBOTS = pathlib.Path(__file__).parents[2] / "benchmarks/robots"


class Checks(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.keys = random.split(random.key(0), ITEMS)
        self.rates = self.rng.uniform(0.5, 2, (ITEMS, 2))

    def assertAsJax(self, run, tolerance=1e-9):
        """`run` takes a vmap. In float64, no step's acceptance hangs on a rounding."""
        got, want = (jax.jit(run, static_argnums=0)(vmap) for vmap in (jk.vmap, jax.vmap))
        self.assertClose(got, want, tolerance / np.finfo(float).eps, harness.typical(want))
        return got

    def gradient_of(self, function):
        return lambda vmap: jax.grad(lambda x: jnp.sum(vmap(function)(x) ** 2))(self.rates)


def oscillate(rates, solver=None, **options):
    def slope(t, y, rates):
        return jnp.array([y[1], -rates[0] * jnp.sin(y[0]) - 0.2 * rates[1] * y[1]])

    steps = diffrax.PIDController(rtol=1e-5, atol=1e-7)
    term, solver, start = diffrax.ODETerm(slope), solver or diffrax.Tsit5(), jnp.array([1.0, 0])
    return diffrax.diffeqsolve(
        term, solver, 0.0, 4.0, 0.1, start, rates, stepsize_controller=steps, **options
    )


class DiffraxTest(Checks):
    @parameterized.parameters(diffrax.Tsit5, diffrax.Kvaerno5)
    def test_saved_times(self, solver):
        def solve(rates):
            solution = oscillate(rates, solver(), saveat=diffrax.SaveAt(ts=jnp.linspace(0, 4, 40)))
            return solution.ys, solution.stats["num_steps"]

        self.assertAsJax(lambda vmap: vmap(solve)(self.rates), 1e-7)

    def test_an_event_stops_the_solve(self):
        event = diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(1e-10, 1e-10))

        def crossing(rates):
            solution = oscillate(rates, event=event)
            return solution.ts[0], solution.ys[0]

        times, states = self.assertAsJax(lambda vmap: vmap(crossing)(self.rates), 1e-7)
        self.assertLess(times.max(), 4)
        self.assertLess(abs(states[:, 0]).max(), 1e-8)

    def test_stochastic_equation(self):
        def solve(key, rates):
            noise = diffrax.VirtualBrownianTree(0, 1, 1e-3, (), key)
            terms = diffrax.MultiTerm(
                diffrax.ODETerm(lambda t, y, _: -rates[0] * y),
                diffrax.ControlTerm(lambda t, y, _: 0.3 * rates[1] * y, noise),
            )
            return diffrax.diffeqsolve(terms, diffrax.Heun(), 0.0, 1.0, 0.02, 1.0).ys

        self.assertAsJax(lambda vmap: vmap(solve)(self.keys, self.rates))

    def test_gradient_by_the_default_adjoint(self):
        self.assertAsJax(self.gradient_of(lambda rates: oscillate(rates).ys), 1e-7)

    def test_forward_mode(self):
        def solve(rates):
            return oscillate(rates, adjoint=diffrax.ForwardMode()).ys

        self.assertAsJax(lambda vmap: jax.jvp(vmap(solve), [self.rates], [self.rates**2]), 1e-7)

    def test_too_many_steps_give_the_same_error(self):
        with self.assertRaisesRegex(Exception, "maximum number of solver steps"):
            jax.jit(jk.vmap(lambda r: oscillate(r, max_steps=3).ys))(self.rates).block_until_ready()


MEAN, SPREAD = np.array([1.0, -2, 0.5]), np.array([0.5, 2, 1])


def log_density(x):
    return -jnp.sum(((x - MEAN) / SPREAD) ** 2) / 2


def draws(sampler, key, state, count):
    def step(state, key):
        state, _ = sampler.step(key, state)
        return state, state.position

    return lax.scan(step, state, random.split(key, count))[1]


SAMPLERS = [(blackjax.nuts, {}), (blackjax.hmc, {"num_integration_steps": 5})]


class BlackjaxTest(Checks):
    @parameterized.parameters(*SAMPLERS)
    def test_chains_are_those_of_jax(self, algorithm, options):
        sampler = algorithm(log_density, 0.3, jnp.ones(3), **options)

        def chain(key):
            return draws(sampler, key, sampler.init(jnp.zeros(3)), 10)

        self.assertAsJax(lambda vmap: vmap(chain)(self.keys))

    @parameterized.parameters(*SAMPLERS)
    def test_window_adaptation_finds_the_posterior(self, algorithm, options):
        def chain(key):
            adapting, sampling = random.split(key)
            warm_up = blackjax.window_adaptation(algorithm, log_density, **options)
            (state, found), _ = warm_up.run(adapting, jnp.zeros(3), 300)
            return draws(algorithm(log_density, **found), sampling, state, 500), found

        samples, found = jax.jit(jk.vmap(chain))(random.split(self.keys[0], 64))
        np.testing.assert_allclose((samples.mean((0, 1)) - MEAN) / SPREAD, 0, atol=0.05)
        np.testing.assert_allclose(samples.std((0, 1)), SPREAD, rtol=0.05)
        np.testing.assert_allclose(found["inverse_mass_matrix"].mean(0), SPREAD**2, rtol=0.2)


class OptimistixTest(Checks):
    @parameterized.parameters("Newton", "LevenbergMarquardt", "BFGS")
    def test_solution_and_implicit_gradient(self, name):
        def residuals(y, rates):
            return jnp.array([y[0] + y[0] ** 3 / 4 - rates[0], y[1] + jnp.sin(y[0]) - rates[1]])

        def solve(rates):
            solver = getattr(optimistix, name)(1e-9, 1e-9)
            method = optimistix.root_find if name == "Newton" else optimistix.least_squares
            return method(residuals, solver, jnp.ones(2), rates).value

        def run(vmap):
            return vmap(solve)(self.rates), self.gradient_of(solve)(vmap)

        solutions, _ = self.assertAsJax(run, 1e-6)
        np.testing.assert_allclose(jax.vmap(residuals)(solutions, self.rates), 0, atol=1e-6)


DISTRIBUTIONS = {
    "Normal": dist.Normal,
    "Gamma": dist.Gamma,
    "Beta": dist.Beta,
    "StudentT": lambda a, b: dist.StudentT(3 + a, b),
    "NegativeBinomial2": dist.NegativeBinomial2,
    "Dirichlet": lambda a, b: dist.Dirichlet(jnp.array([a, b, 1])),
    "Categorical": lambda a, b: dist.Categorical(logits=jnp.array([a, b, 1])),
    "MultivariateNormal": lambda a, b: dist.MultivariateNormal(b, a * jnp.eye(3) + 0.5),
    "LKJCholesky": lambda a, b: dist.LKJCholesky(3, a),
}


class ModelsTest(Checks):
    @parameterized.parameters(*DISTRIBUTIONS)
    def test_numpyro(self, name):
        def item(key, rates):
            sample = DISTRIBUTIONS[name](*rates).sample(key)
            density = jax.value_and_grad(lambda r: DISTRIBUTIONS[name](*r).log_prob(sample))
            return sample, density(rates)

        self.assertAsJax(lambda vmap: vmap(item)(self.keys, self.rates))

    def test_gymnax_rollout(self):
        self.enterContext(jax.enable_x64(False))
        world, settings = gymnax.make("CartPole-v1")
        policy = eqx.nn.MLP(4, 2, 8, 1, key=random.key(1))

        def episode(key):
            def step(carry, key):
                (seen, state), (choosing, moving) = carry, random.split(key)
                action = random.categorical(choosing, policy(seen))
                seen, state, _, done, *_ = world.step(moving, state, action, settings)
                return (seen, state), (seen, action, done)

            return lax.scan(step, world.reset(key, settings), random.split(key, 40))[1]

        got, want = (jax.jit(vmap(episode))(self.keys) for vmap in (jk.vmap, jax.vmap))
        self.assertTrue(want[2].any())
        self.assertClose(got, want, 256, scale=1)

    def test_equinox_network_with_its_gradient(self):
        def run(vmap):
            network = eqx.nn.MLP(2, 3, 16, 2, jax.nn.gelu, key=random.key(1))
            loss = eqx.filter_value_and_grad(lambda net: jnp.sum(vmap(net)(self.rates) ** 2))
            return jax.tree.leaves(loss(network))

        self.assertAsJax(run)

    def test_error_if(self):
        root = jax.jit(jk.vmap(lambda x: jnp.sqrt(eqx.error_if(x, x < 0, "x is negative"))))
        self.assertUlp(root(self.rates[:, 0]), np.sqrt(self.rates[:, 0]), 1)
        with self.assertRaisesRegex(Exception, "x is negative"):
            root(self.rates[:, 0] - 1).block_until_ready()


class RobotTest(Checks):
    @parameterized.parameters("cartpole", "hopper")
    def test_mjx_beside_the_c_engine(self, name):
        model = mujoco.MjModel.from_xml_path(str(ROBOTS / f"{name}.xml"))
        model.opt.iterations = model.opt.ls_iterations = 50
        physics, rest = mjx.put_model(model), mjx.make_data(model)
        controls = self.rng.uniform(-0.4, 0.4, (ITEMS, 40, model.nu))

        def final(controls):
            def step(data, control):
                return mjx.step(physics, data.replace(ctrl=control)), None

            return lax.scan(step, rest, controls)[0].qpos

        got = jax.jit(jk.vmap(final))(controls)
        for positions, plan in zip(got, controls, strict=True):
            data = mujoco.MjData(model)
            for data.ctrl in plan:
                mujoco.mj_step(model, data)
            np.testing.assert_allclose(positions, data.qpos, atol=1e-6)


if __name__ == "__main__":
    absltest.main()
