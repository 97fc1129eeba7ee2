"""Programs that draw random numbers, or whose item is a call of another library, unchanged.

Each imports its own library, so that the others run without it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.programs.with_jax import Pair, Vmap


def _keys(like: Array) -> Array:
    return jax.random.split(jax.random.key(0), len(like))


def solve_predators(start: Array, rates: Array) -> Any:
    import diffrax

    def slope(t: Any, y: Array, rates: Array) -> Array:
        prey, predators = y
        meetings = prey * predators
        return jnp.array(
            [rates[0] * prey - rates[1] * meetings, rates[2] * meetings - rates[3] * predators]
        )

    return diffrax.diffeqsolve(
        diffrax.ODETerm(slope),
        diffrax.Tsit5(),
        t0=0.0,
        t1=10.0,
        dt0=0.1,
        y0=start,
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    )


def tsit5(vmap: Vmap, starts: Array, rates: Array) -> Array:
    return vmap(lambda start, rates: solve_predators(start, rates).ys)(starts, rates)


def tsit5_gradient(vmap: Vmap, starts: Array, rates: Array) -> Array:
    return jax.grad(lambda rates: jnp.sum(tsit5(vmap, starts, rates) ** 2))(rates)


def kvaerno5(vmap: Vmap, starts: Array, stiffness: Array) -> Array:
    import diffrax

    def van_der_pol(t: Any, y: Array, mu: Array) -> Array:
        return jnp.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def solve(start: Array, mu: Array) -> Array:
        steps = diffrax.PIDController(rtol=1e-4, atol=1e-5)
        term, solver = diffrax.ODETerm(van_der_pol), diffrax.Kvaerno5()
        return diffrax.diffeqsolve(
            term, solver, 0.0, 30.0, 0.01, start, mu, stepsize_controller=steps
        ).ys[0]

    return vmap(solve)(starts, stiffness)


def _schools_density(effects: Array, errors: Array, x: Array) -> Array:
    """A mean, the logarithm of a spread, and each of eight groups' offset from the mean."""
    mean, spread, offsets = x[0], jnp.exp(x[1]), x[2:]
    prior = -(mean**2) / 50 - jnp.log1p((spread / 5) ** 2) + x[1] - jnp.sum(offsets**2) / 2
    return prior - jnp.sum(((effects - mean - spread * offsets) / errors) ** 2) / 2


def nuts_draws(vmap: Vmap, starts: Array, effects: Array, errors: Array, steps: int) -> Pair:
    """Each chain's draws, and how many steps each of them took."""
    import blackjax

    density = functools.partial(_schools_density, effects, errors)
    sampler = blackjax.nuts(density, 0.3, jnp.ones(10).at[0].set(10))

    def chain(key: Array, start: Array) -> Pair:
        def step(state: Any, key: Array) -> tuple[Any, Pair]:
            state, info = sampler.step(key, state)
            return state, (state.position, info.num_integration_steps)

        return lax.scan(step, sampler.init(start), jax.random.split(key, steps))[1]

    return vmap(chain)(_keys(starts), starts)


def nuts(vmap: Vmap, starts: Array, effects: Array, errors: Array, *, steps: int) -> Pair:
    draws, _ = nuts_draws(vmap, starts, effects, errors, steps)
    return draws[:, :2], draws


def levenberg_marquardt(vmap: Vmap, times: Array, measured: Array) -> Array:
    import optimistix

    def residuals(p: Array, measured: Array) -> Array:
        return p[0] * jnp.exp(-p[1] * times) + p[2] - measured

    def fit(measured: Array) -> Array:
        solver: Any = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optimistix.least_squares(
            residuals, solver, jnp.array([1.0, 1, 0]), measured, throw=False
        ).value

    return vmap(fit)(measured)


def _asian_price(vmap: Vmap, spots: Array, market: Array, steps: int) -> Array:
    def payoff(key: Array, spot: Array) -> Array:
        rate, volatility = market

        def step(price: Array, key: Array) -> Pair:
            shock = volatility * jax.random.normal(key) / steps**0.5
            price = price * jnp.exp((rate - volatility**2 / 2) / steps + shock)
            return price, price

        prices = lax.scan(step, spot, jax.random.split(key, steps))[1]
        return jnp.exp(-rate) * jnp.maximum(prices.mean() - 100, 0)

    return vmap(payoff)(_keys(spots), spots).mean()


def asian(vmap: Vmap, spots: Array, market: Array, *, steps: int) -> Array:
    return _asian_price(vmap, spots, market, steps)


def asian_gradient(vmap: Vmap, spots: Array, market: Array, *, steps: int) -> Pair:
    return jax.value_and_grad(lambda market: _asian_price(vmap, spots, market, steps))(market)


def gamma(vmap: Vmap, shapes: Array) -> Array:
    return vmap(jax.random.gamma)(_keys(shapes), shapes)


def poisson(vmap: Vmap, rates: Array) -> Array:
    return vmap(jax.random.poisson)(_keys(rates), rates)


def rollout(vmap: Vmap, biases: Array, first: Array, second: Array, *, steps: int) -> Array:
    """The reward of a small policy on the cart and pole, with a bias of its own for each item."""
    import gymnax

    world, settings = gymnax.make("CartPole-v1")

    def episode(key: Array, bias: Array) -> Array:
        def step(carry: Any, key: Array) -> tuple[Any, Array]:
            (seen, state), (choosing, moving) = carry, jax.random.split(key)
            action = jax.random.categorical(choosing, second @ jnp.tanh(first @ seen + bias))
            seen, state, reward, *_ = world.step(moving, state, action, settings)
            return (seen, state), reward - abs(seen[2])

        starting, running = jax.random.split(key)
        _, rewards = lax.scan(
            step, world.reset(starting, settings), jax.random.split(running, steps)
        )
        return rewards.sum()

    return vmap(episode)(_keys(biases), biases)
