"""Control, robots, circuits, neurons and other loops on a small state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.experimental.ode import odeint

from benchmarks.corpus import Ids, program, repeat


@program(lambda n: [(n, 4, 4)], 50, 5000)
def chain_of_inverses(m: Array) -> Array:
    eye = jnp.eye(4, dtype=m.dtype)
    return lax.scan(lambda x, a: (jnp.linalg.inv(4 * eye + a + x),) * 2, eye, m)[1]


@program(lambda n: [n], 3, 7, 20)
def inverse_kinematics(angles: Array) -> Array:
    def hand(angles: Array) -> Array:
        turned = jnp.cumsum(angles)
        return jnp.stack([jnp.cos(turned).mean(), jnp.sin(turned).mean()])

    def step(angles: Array) -> Array:
        slope = jax.jacfwd(hand)(angles)
        return angles + slope.T @ jnp.linalg.solve(
            slope @ slope.T + jnp.eye(2, dtype=slope.dtype), 0.3 - hand(angles)
        )

    return repeat(200, step, angles)


@program(lambda n: [(n, n), (n, n // 2)], 4, 12, 40, dtype=np.float64)
def riccati(a: Array, b: Array) -> Array:
    a /= len(a)

    def step(p: Array) -> Array:
        gain = jnp.linalg.solve(jnp.eye(b.shape[1]) + b.T @ p @ b, b.T @ p @ a)
        return jnp.eye(len(a)) + a.T @ p @ (a - b @ gain)

    return repeat(100, step, jnp.eye(len(a)))


@program(lambda n: [(n, 2)], 100, 5000, dtype=np.float64)
def extended_kalman(seen: Array) -> Array:
    def move(x: Array) -> Array:
        return x + 0.1 * jnp.array([x[3] * jnp.cos(x[2]), x[3] * jnp.sin(x[2]), 0.1, -x[3]])

    def step(state: Any, y: Array) -> Any:
        slope = jax.jacobian(move)(state[0])
        x, p = move(state[0]), slope @ state[1] @ slope.T + 0.01 * jnp.eye(4)
        gain = p[:, :2] @ jnp.linalg.inv(p[:2, :2] + jnp.eye(2))
        return (x + gain @ (y - x[:2]), p - gain @ p[:2]), x

    return lax.scan(step, (jnp.ones(4), jnp.eye(4)), seen)[1]


@program(lambda n: [(n, 40), (30, 40)], 10, 100)
def ensemble_kalman(members: Array, seen: Array) -> Array:
    def step(x: Array, y: Array) -> Any:
        x += 0.02 * ((jnp.roll(x, -1, 1) - jnp.roll(x, 2, 1)) * jnp.roll(x, 1, 1) - x + 8)
        spread = jnp.cov(x.T)
        return x + (y - x) @ jnp.linalg.solve(spread + jnp.eye(40, dtype=x.dtype), spread), None

    return lax.scan(step, members, seen)[0]


@program(lambda n: [(n, 30)], 16, 2000)
def sampled_control(pushes: Array) -> Array:
    def cost(pushes: Array) -> Array:
        def step(state: Any, push: Array) -> Any:
            speed = state[1] + 0.05 * (push - 9.8 * jnp.sin(state[0]))
            return (state[0] + 0.05 * speed, speed), jnp.cos(state[0]) + 0.1 * speed**2

        return lax.scan(step, (0 * pushes[0], 0 * pushes[0]), pushes)[1].sum()

    return jax.nn.softmax(-jax.vmap(cost)(pushes)) @ pushes


@program(lambda n: [n], 2, 6, dtype=np.float64)
def lagrangian_pendulum(q: Array) -> Any:
    def lagrangian(q: Array, v: Array) -> Array:
        vx, vy = jnp.cumsum(v * jnp.cos(q)), jnp.cumsum(v * jnp.sin(q))
        return (vx @ vx + vy @ vy) / 2 + jnp.cumsum(jnp.cos(q)).sum()

    def step(state: Any) -> Any:
        (q, v), momentum = state, jax.grad(lagrangian, 1)
        force = jax.grad(lagrangian)(q, v) - jax.jacobian(momentum)(q, v) @ v
        v += 0.01 * jnp.linalg.solve(jax.jacobian(momentum, 1)(q, v), force)
        return q + 0.01 * v, v

    return repeat(300, step, (q, 0 * q))


@program(lambda n: [n, (n, n)], 3, 30, dtype=np.float64)
def food_web_gradient(start: Array, rates: Array) -> Array:
    def total(rates: Array) -> Array:
        return odeint(lambda x, _, a: x * (1 - a @ x), start, jnp.linspace(0, 3, 10), rates).sum()

    return jax.grad(total)(rates / len(rates) + jnp.eye(len(rates)))


@program(lambda n: [n, (n, n)], 16, 300)
def kuramoto(phase: Array, links: Array) -> Array:
    return repeat(
        50, lambda x: x + 0.05 * (phase + (links * jnp.sin(x - x[:, None])).mean(1)), phase
    )


@program(lambda n: [(n, n), n], 8, 100)
def epidemic_by_age(contacts: Array, ill: Array) -> Array:
    def day(state: Array, _: None) -> Any:
        healthy, exposed, ill = state
        new = healthy * (contacts @ ill) / len(ill)
        return state + jnp.stack([-new, new - exposed / 4, exposed / 4 - ill / 7]), new.sum()

    return lax.scan(day, jnp.stack([1 - ill / 99, 0 * ill, ill / 99]), length=365)[1]


@program(lambda n: [(n, n), 500], 30, 400)
def reservoir(w: Array, signal: Array) -> Array:
    w = (w - 0.5) / len(w) ** 0.5
    return lax.scan(lambda h, u: (0.7 * h + 0.3 * jnp.tanh(w @ h + u),) * 2, 0 * w[0], signal)[1]


@program(lambda n: [n], 20, 5000)
def izhikevich(current: Array) -> Array:
    def step(state: Any, _: None) -> Any:
        v, u = state
        v, u = v + 0.25 * (0.04 * v * v + 5 * v + 150 - u + current), u + 0.005 * (0.2 * v - u)
        return (jnp.where(v > 30, -65, v), jnp.where(v > 30, u + 8, u)), v > 30

    return lax.scan(step, (0 * current - 65, 0 * current - 13), length=400)[1].mean()


@program(lambda n: [(n, 64, 16), (64, 16)], 32, 1000)
def selective_scan(x: Array, decay: Array) -> Array:
    def loss(decay: Array) -> Array:
        def step(h: Array, u: Array) -> Any:
            h = jnp.exp(-decay * u[:, :1]) * h + u
            return h, h @ u[0]

        return jnp.mean(lax.scan(step, 0 * decay, x)[1] ** 2)

    return jax.grad(loss)(decay)


@program(lambda n: [(4, n)], 4, 12)
def quantum_circuit(angles: Array) -> Array:
    count = angles.shape[1]

    def layer(psi: Array, angles: Array) -> Any:
        for k in range(count):
            c, s = jnp.cos(angles[k]), -1j * jnp.sin(angles[k])
            psi = jnp.moveaxis(jnp.tensordot(jnp.array([[c, s], [s, c]]), psi, (1, k)), 0, k)
        return psi.at[1].set(psi[1, ::-1]), None

    start = jnp.zeros((2,) * count, jnp.complex64).at[(0,) * count].set(1)
    return abs(lax.scan(layer, start, angles)[0]) ** 2


@program(lambda n: [(2, n, n), 60], 3, 10)
def pulse_shaping(h: Array, pulse: Array) -> Array:
    def step(u: Array, strength: Array) -> Any:
        return jax.scipy.linalg.expm(-0.1j * (h[0] + h[0].T + strength * (h[1] + h[1].T))) @ u, None

    return abs(lax.scan(step, jnp.eye(h.shape[1], dtype=jnp.complex64), pulse)[0])


@program(lambda n: [(n, 12)], 50, 10_000)
def thin_films(depths: Array) -> Array:
    def reflected(depths: Array) -> Array:
        def layer(m: Array, depth: Array) -> Any:
            c, s = jnp.cos(5 * depth), 1j * jnp.sin(5 * depth)
            return m @ jnp.array([[c, s / (1 + depth)], [s * (1 + depth), c]]), None

        m = lax.scan(layer, jnp.eye(2, dtype=jnp.complex64), depths)[0]
        return abs((m[0].sum() - m[1].sum()) / m.sum()) ** 2

    return jax.vmap(reflected)(depths)


@program(lambda n: [n], 60, 500)
def savings_problem(wealth: Array) -> Array:
    wealth = jnp.cumsum(wealth) / len(wealth)
    reward = jnp.log(jnp.maximum(1.03 * wealth[:, None] + 0.1 - wealth, 1e-6))
    return repeat(50, lambda value: (reward + 0.95 * value).max(1), 0 * wealth)


@program(lambda n: [Ids((50, 4), 50), (50, 4), Ids(n, 4)], 1000, 50_000)
def q_learning(moves: Array, rewards: Array, actions: Array) -> Array:
    def step(state: Any, a: Array) -> Any:
        q, s = state
        return (
            q.at[s, a].add(0.1 * (rewards[s, a] + 0.9 * q[moves[s, a]].max() - q[s, a])),
            moves[s, a],
        ), None

    return lax.scan(step, (0 * rewards, moves[0, 0]), actions)[0][0]


@program(lambda n: [(n, 10)], 30, 2000)
def evolution_strategy(x: Array) -> Array:
    def step(mean: Array, key: Array) -> Any:
        noise = random.normal(key, x.shape, x.dtype)
        fit = jnp.sum((y := mean + 0.1 * noise) ** 2 - jnp.cos(y), 1)
        return mean - 0.05 * (fit - fit.mean()) @ noise / (len(x) * fit.std()), None

    return lax.scan(step, x[0], random.split(random.key(0), 30))[0]


@program(lambda n: [(2, n)], 200, 100_000, dtype=np.float64)
def kepler_orbits(orbits: Array) -> Array:
    mean, e = 6 * orbits[0], 0.9 * orbits[1]
    return repeat(8, lambda x: x - (x - e * jnp.sin(x) - mean) / (1 - e * jnp.cos(x)), mean + e / 2)


@program(lambda n: [n], 4, 40, dtype=np.float64)
def quasi_newton(x: Array) -> Array:
    from jax.scipy.optimize import minimize

    return minimize(
        lambda y: jnp.sum(jnp.cosh(y - x) + jnp.diff(y, append=0) ** 2), 0 * x, method="BFGS"
    ).x
