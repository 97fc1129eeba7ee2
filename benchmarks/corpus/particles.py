"""Bodies, molecules, rays and clouds of points."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.corpus import Ids, program, repeat


def _squares(x: Array, y: Array) -> Array:
    return ((x[:, None] - y) ** 2).sum(-1)


@program(lambda n: [(n, 3), n], 5, 50, 1000, dtype=np.float64)
def n_body(x: Array, mass: Array) -> Any:
    def step(state: Any) -> Any:
        apart = state[0] - state[0][:, None]
        v = state[1] + 1e-4 * (apart * (mass * ((apart**2).sum(-1) + 0.01) ** -1.5)[..., None]).sum(
            1
        )
        return state[0] + 0.01 * v, v

    return repeat(max(2000 // len(x), 3), step, (x, 0 * x))


@program(lambda n: [(n, 3), n], 100, 3000)
def coulomb_in_a_box(x: Array, charge: Array) -> Any:
    def energy(x: Array) -> Array:
        apart = x[:, None] - x
        r = jnp.sqrt(((apart - jnp.round(apart)) ** 2).sum(-1) + 0.01)
        return jnp.triu(jnp.outer(charge, charge) * jax.scipy.special.erfc(3 * r) / r, 1).sum()

    return jax.value_and_grad(energy)(x)


@program(lambda n: [(n, 3), Ids((n, 24), n)], 300, 50_000)
def neighbour_forces(x: Array, neighbours: Array) -> Array:
    def energy(x: Array) -> Array:
        r = jnp.sqrt(((x[:, None] - x[neighbours]) ** 2).sum(-1) + 0.1)
        return jnp.sum((1 - jnp.exp(-2 * (r - 0.5))) ** 2)

    return jax.grad(energy)(x)


@program(lambda n: [(n, 3), Ids((4, n), n)], 200, 50_000)
def dihedrals(x: Array, atoms: Array) -> Array:
    def energy(x: Array) -> Array:
        a, b, c = jnp.diff(x[atoms], axis=0) + 2 * jnp.eye(3, dtype=x.dtype)[:, None]
        m, n = jnp.cross(a, b), jnp.cross(b, c)
        angle = jnp.arctan2(jnp.linalg.norm(b, axis=1) * (a * n).sum(1), (m * n).sum(1))
        return jnp.sum(1 + jnp.cos(3 * angle))

    return jax.grad(energy)(x)


@program(lambda n: [(n, 2)], 100, 1500)
def smoothed_particles(x: Array) -> Array:
    apart = x[:, None] - x
    weight = jnp.exp(-50 * (apart**2).sum(-1))
    pressure = weight.sum(1) ** -0.6
    return ((pressure[:, None] + pressure)[..., None] * weight[..., None] * apart).sum(1)


@program(lambda n: [(n, 2), (n, 2)], 40, 600)
def flocking(x: Array, v: Array) -> Any:
    def step(state: Any) -> Any:
        x, v = state
        near = jnp.exp(-30 * _squares(x, x))
        v += 0.1 * (near @ v / near.sum(1, keepdims=True) - v)
        return x + 0.01 * v, v

    return repeat(20, step, (x, v))


@program(lambda n: [(n, 2), n], 30, 1000, dtype=np.float64)
def point_vortices(x: Array, strength: Array) -> Array:
    def step(z: Array) -> Array:
        apart = z[:, None] - z
        return z + 1e-4j * (strength * apart / (abs(apart) ** 2 + 0.01)).sum(1)

    return repeat(10, step, x[:, 0] + 1j * x[:, 1])


@program(lambda n: [n, n], 1000, 200_000)
def particle_in_cell(x: Array, v: Array) -> Any:
    def step(state: Any) -> Any:
        x, v = state
        cell, part = jnp.floor(64 * x).astype(jnp.int32) % 64, 64 * x % 1
        charge = jnp.zeros(64, x.dtype).at[cell].add(1 - part).at[(cell + 1) % 64].add(part)
        field = jnp.cumsum(charge - charge.mean()) / len(x)
        v += 0.1 * (field[cell] * (1 - part) + field[(cell + 1) % 64] * part)
        return x + 0.01 * v, v

    return repeat(10, step, (x, v))


@program(lambda n: [(n, 3), (n, 3)], 10, 20_000)
def boris_push(x: Array, v: Array) -> Any:
    def step(state: Any) -> Any:
        x, v = state
        t = 0.05 * jnp.stack([-x[:, 0] * x[:, 2], -x[:, 1] * x[:, 2], 1 + x[:, 2] ** 2], 1)
        v += jnp.cross(v + jnp.cross(v, t), 2 * t / (1 + (t * t).sum(1, keepdims=True)))
        return x + 0.01 * v, v

    return repeat(100, step, (x, v))


@program(lambda n: [(n, n, 3)], 12, 100)
def cloth(x: Array) -> Any:
    def energy(x: Array) -> Array:
        lengths = (jnp.linalg.norm(jnp.diff(x, axis=d), axis=2) for d in (0, 1))
        return sum((((r - 0.5) ** 2).sum() for r in lengths), x[..., 2].sum())

    return repeat(
        50, lambda s: (s[0] + 0.02 * (v := s[1] - 0.02 * jax.grad(energy)(s[0])), v), (x, 0 * x)
    )


@program(lambda n: [(n, 3), (20, 4)], 500, 100_000)
def ray_spheres(rays: Array, spheres: Array) -> Array:
    rays /= jnp.linalg.norm(rays, axis=1, keepdims=True)
    centres = 1 + 3 * spheres[:, :3]
    along = rays @ centres.T
    inside = along**2 - (centres**2).sum(1) + spheres[:, 3] ** 2
    return jnp.minimum(along - jnp.sqrt(jax.nn.softplus(5 * inside)), 9).min(1)


@program(lambda n: [(n, 3)], 400, 40_000)
def ray_marching(rays: Array) -> Array:
    def distance(p: Array) -> Array:
        return jnp.hypot(jnp.linalg.norm(p[:2] - 1) - 0.7, p[2] - 1) - 0.2

    return jax.vmap(
        lambda ray: repeat(24, lambda t: t + 0.4 * jnp.tanh(distance(t * ray)), ray[0])
    )(rays)


@program(lambda n: [(n, 64), (n, 64, 3)], 100, 8000)
def volume_rendering(density: Array, colour: Array) -> Any:
    def loss(density: Array, colour: Array) -> Array:
        alpha = 1 - jnp.exp(-0.1 * jax.nn.softplus(density))
        weight = alpha * jnp.cumprod(1 - alpha, 1) / (1 - alpha)
        return jnp.mean((weight[..., None] * jax.nn.sigmoid(colour)).sum(1) ** 2)

    return jax.grad(loss, (0, 1))(density, colour)


@program(lambda n: [(n, 3), (n + 100, 3)], 100, 4000)
def chamfer(x: Array, y: Array) -> Any:
    return jax.value_and_grad(lambda x: (d := _squares(x, y)).min(0).mean() + d.min(1).mean())(x)


@program(lambda n: [(n, 3)], 300, 20_000)
def farthest_points(x: Array) -> Array:
    def pick(nearest: Array, _: None) -> Any:
        chosen = x[nearest.argmax()]
        return jnp.minimum(nearest, ((x - chosen) ** 2).sum(1)), chosen

    return lax.scan(pick, 9 + x[:, 0], length=64)[1]


@program(lambda n: [(n, 3), (n, 3)], 60, 1000)
def closest_point_fit(x: Array, y: Array) -> Array:
    def step(x: Array) -> Array:
        matched = y[_squares(x, y).argmin(1)]
        u, _, vt = jnp.linalg.svd((x - x.mean(0)).T @ (matched - matched.mean(0)))
        return (x - x.mean(0)) @ u @ vt + matched.mean(0)

    return repeat(5, step, x)


@program(lambda n: [(n, 2), (n, n)], 80, 900)
def t_sne(y: Array, p: Array) -> Array:
    def step(y: Array) -> Array:
        near = 1 / (1 + _squares(y, y))
        pull = (p / p.sum() - near / near.sum()) * near
        return y - 40 * (pull.sum(1)[:, None] * y - pull @ y)

    return repeat(10, step, y)


@program(lambda n: [(n, 3), (200, 3)], 100, 5000)
def structure_factor(x: Array, waves: Array) -> Array:
    return abs(jnp.exp(10j * waves @ x.T).sum(1)) ** 2


@program(lambda n: [(n, 3, 3)], 200, 50_000)
def elastic_stress(f: Array) -> Array:
    def energy(f: Array) -> Array:
        volume = jnp.log(jnp.linalg.det(f))
        return jnp.trace(f.T @ f) - 2 * volume + volume**2

    return jax.vmap(jax.grad(energy))(0.2 * f + jnp.eye(3, dtype=f.dtype))
