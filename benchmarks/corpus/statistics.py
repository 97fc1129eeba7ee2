"""Estimators, likelihoods and small learners."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.scipy import special, stats

from benchmarks.corpus import Ids, program, repeat


@program(lambda n: [(n, 8)], 300, 30_000)
def k_means(x: Array) -> Array:
    def step(centres: Array) -> Array:
        members = jax.nn.one_hot(((x[:, None] - centres) ** 2).sum(-1).argmin(1), 10, dtype=x.dtype)
        return members.T @ x / (1 + members.sum(0)[:, None])

    return repeat(3, step, x[:10])


@program(lambda n: [(n, 3)], 300, 20_000, dtype=np.float64)
def mixture_em(x: Array) -> Any:
    def step(state: Any) -> Any:
        share = jax.nn.softmax(
            jax.vmap(stats.multivariate_normal.logpdf, (None, 0, 0))(x, *state), 0
        )
        share /= share.sum(1, keepdims=True)
        apart = x - (share @ x)[:, None]
        return share @ x, jnp.einsum("kn,kni,knj->kij", share, apart, apart)

    return repeat(8, step, (x[:4], jnp.tile(jnp.eye(3), (4, 1, 1))))


@program(lambda n: [(n, 12), Ids(n, 2)], 200, 30_000, dtype=np.float64)
def logistic_newton(x: Array, y: Array) -> Array:
    def step(w: Array) -> Array:
        p = jax.nn.sigmoid(x @ w)
        return w + jnp.linalg.solve(x.T @ (x * (p * (1 - p))[:, None]), x.T @ (y - p))

    return repeat(6, step, 0 * x[0])


@program(lambda n: [(n, n // 2), n], 60, 1200)
def soft_thresholding(a: Array, b: Array) -> Array:
    def step(x: Array) -> Array:
        x -= a.T @ (a @ x - b) / a.size
        return jnp.sign(x) * jnp.maximum(abs(x) - 1e-4, 0)

    return repeat(50, step, 0 * a[0])


@program(lambda n: [(n, n + 20), (n, 8), (8, n + 20)], 50, 600)
def nonnegative_factors(v: Array, w: Array, h: Array) -> Any:
    def step(state: Any) -> Any:
        w, h = state
        h *= w.T @ v / (w.T @ w @ h)
        return w * (v @ h.T) / (w @ (h @ h.T)), h

    return repeat(20, step, (w, h))


@program(lambda n: [(n, 2), n], 30, 150, 600, dtype=np.float64)
def gaussian_process(x: Array, y: Array) -> Any:
    def surprise(scales: Array) -> Array:
        kernel = scales[0] * jnp.exp(-((x[:, None] - x) ** 2).sum(-1) / scales[1]) + scales[
            2
        ] * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(kernel)
        return (
            y @ jax.scipy.linalg.cho_solve((factor, True), y) / 2 + jnp.log(factor.diagonal()).sum()
        )

    return jax.value_and_grad(surprise)(jnp.array([1, 0.3, 0.1]))


@program(lambda n: [n], 100, 3000)
def bootstrap(x: Array) -> Array:
    return jax.vmap(lambda key: random.choice(key, x, x.shape).std())(
        random.split(random.key(0), 300)
    )


@program(lambda n: [n], 40, 500)
def permutation_test(x: Array) -> Array:
    def gap(key: Array) -> Array:
        return jnp.subtract(*random.permutation(key, x).reshape(2, -1).mean(1))

    return jax.vmap(gap)(random.split(random.key(0), 200))


@program(lambda n: [n, n], 100, 3000)
def kendall(x: Array, y: Array) -> Array:
    return jnp.mean(jnp.sign(x[:, None] - x) * jnp.sign(y[:, None] - y))


@program(lambda n: [(n, 6), n], 100, 2500)
def cox_likelihood(x: Array, time: Array) -> Array:
    def surprise(w: Array) -> Array:
        return jnp.sum(jnp.log((time >= time[:, None]) @ jnp.exp(x @ w)) - x @ w)

    return jax.grad(surprise)(x[0])


@program(lambda n: [(n, 30), Ids((n, 30), 2)], 100, 20_000)
def item_response(start: Array, right: Array) -> Any:
    def surprise(skill: Array, slope: Array, level: Array) -> Array:
        return -stats.bernoulli.logpmf(
            right, jax.nn.sigmoid(slope * (skill[:, None] - level))
        ).sum()

    return jax.grad(surprise, (0, 1, 2))(start[:, 0], start[0], start[1])


@program(lambda n: [(n, 20), Ids((n, 20), 9)], 50, 10_000)
def dirichlet_counts(alpha: Array, counts: Array) -> Array:
    def surprise(a: Array) -> Array:
        terms = special.gammaln(a + counts) - special.gammaln(a)
        return (
            terms.sum() + (special.gammaln(a.sum(1)) - special.gammaln((a + counts).sum(1))).sum()
        )

    return jax.grad(surprise)(alpha + 0.5)


@program(lambda n: [(5, n)], 1000, 500_000)
def black_scholes(market: Array) -> Any:
    def price(spot: Array, strike: Array, time: Array, rate: Array, spread: Array) -> Array:
        d = (jnp.log(spot / strike) + (rate + spread**2 / 2) * time) / (spread * jnp.sqrt(time))
        return spot * stats.norm.cdf(d) - strike * jnp.exp(-rate * time) * stats.norm.cdf(
            d - spread * jnp.sqrt(time)
        )

    return jax.vmap(jax.value_and_grad(price, (0, 4)))(*(market + 0.5))


@program(lambda n: [n], 100, 2000)
def binomial_tree(noise: Array) -> Array:
    spot = jnp.exp(0.02 * (2 * jnp.arange(len(noise), dtype=noise.dtype) - len(noise)))

    def back(i: Array, value: Array) -> Array:
        return jnp.maximum(0.4999 * (value + jnp.roll(value, -1)), 1 - spot * jnp.exp(0.02 * i))

    return lax.fori_loop(1, len(noise), back, jnp.maximum(1 - spot, 0) + 1e-3 * noise)[0]


@program(lambda n: [(n, 20)], 200, 10_000)
def rolling_moments(x: Array) -> Any:
    windows = jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 30))(jnp.arange(len(x) - 29))
    return windows.mean(1) / windows.std(1), (lax.cummax(x) - x).max(0)


@program(lambda n: [n], 200, 10_000)
def holt_winters(y: Array) -> Array:
    def misfit(rates: Array) -> Array:
        def step(state: Any, seen: Array) -> Any:
            level, trend, season = state
            error = seen - level - trend - season[0]
            season = jnp.append(season[1:], season[0] + rates[2] * error)
            return (level + trend + rates[0] * error, trend + rates[1] * error, season), error

        return jnp.mean(lax.scan(step, (y[0], 0 * y[0], 0 * y[:12]), y)[1] ** 2)

    return jax.grad(misfit)(jnp.array([0.3, 0.01, 0.1], y.dtype))


@program(lambda n: [(n, 12), (12, 12)], 100, 10_000)
def viterbi(seen: Array, moves: Array) -> Array:
    def forward(best: Array, own: Array) -> Any:
        paths = best[:, None] + moves
        return paths.max(0) - best.max() + own, paths.argmax(0)

    last, pointers = lax.scan(forward, seen[0], seen[1:])
    return lax.scan(lambda i, back: (back[i], i), last.argmax(), pointers, reverse=True)[1]


@program(lambda n: [(n, 4, 4)], 100, 20_000)
def parallel_products(steps: Array) -> Array:
    return lax.associative_scan(jnp.matmul, steps / steps.sum(2, keepdims=True))


@program(lambda n: [100, n], 100, 5000)
def particle_filter(seen: Array, x: Array) -> Array:
    def step(x: Array, pair: Any) -> Any:
        x = 0.9 * x + 0.3 * random.normal(pair[1], x.shape, x.dtype)
        weights = jax.nn.softmax(-((x - pair[0]) ** 2))
        chosen = jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(len(x)) + 0.5) / len(x))
        return x[chosen], weights @ x

    return lax.scan(step, x, (seen, random.split(random.key(0), len(seen))))[1].mean()


@program(lambda n: [n], 30, 3000)
def metropolis(data: Array) -> Array:
    def density(mean: Array) -> Array:
        return stats.t.logpdf(data, 4.0, mean).sum()

    def step(x: Array, key: Array) -> Any:
        first, second = random.split(key)
        new = x + random.normal(first, dtype=x.dtype) / len(data) ** 0.5
        return (jnp.where(jnp.log(random.uniform(second)) < density(new) - density(x), new, x),) * 2

    return lax.scan(step, data.mean(), random.split(random.key(0), 500))[1].mean()


@program(lambda n: [(n, 4)], 50, 600)
def stein_descent(x: Array) -> Array:
    def step(x: Array) -> Array:
        apart = x[:, None] - x
        kernel = jnp.exp(-(apart**2).sum(-1))
        return x + 0.1 * (kernel @ -x + 2 * (kernel[..., None] * apart).sum(1)) / len(x)

    return repeat(15, step, x)


@program(lambda n: [(n, 64), (n, 64)], 64, 2000)
def contrastive_loss(a: Array, b: Array) -> Any:
    def loss(a: Array, b: Array) -> Array:
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        return -jax.nn.log_softmax(10 * a @ b.T).diagonal().mean()

    return jax.value_and_grad(loss, (0, 1))(a, b)


@program(lambda n: [(n, n)], 40, 1000, dtype=np.float64)
def power_iteration(a: Array) -> Array:
    return repeat(30, lambda v: (w := a @ v) / jnp.linalg.norm(w), a[0])


@program(lambda n: [(40, n, n)], 6, 20, 60)
def spectra(a: Array) -> Array:
    return jnp.log1p(jnp.linalg.eigvalsh(a @ a.mT)).sum(1)
