"""Histograms, sparse products, graphs and searches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ops import segment_max, segment_sum

from benchmarks.corpus import Ids, program, repeat


@program(lambda n: [n], 5000, 1_000_000)
def histogram(x: Array) -> Array:
    return jnp.histogram(x, 100, (0, 1))[0]


@program(lambda n: [(3, n)], 5000, 300_000, dtype=np.float64)
def weighted_histogram_2d(x: Array) -> Array:
    return jnp.histogram2d(x[0], x[1], 32, weights=x[2])[0]


@program(lambda n: [n, n], 2000, 100_000, dtype=np.float64)
def radial_means(radius: Array, value: Array) -> Array:
    def ring(i: Array) -> Array:
        return value.mean(where=(radius >= i / 50) & (radius < (i + 1) / 50))

    return lax.map(ring, jnp.arange(50))


@program(lambda n: [n], 2000, 100_000)
def soft_histogram(x: Array) -> Array:
    centres = jnp.linspace(0, 1, 64, dtype=x.dtype)
    return jax.grad(lambda x: jnp.log(jnp.exp(-500 * (x[:, None] - centres) ** 2).sum(0)).sum())(x)


@program(
    lambda n: [10 * n, Ids(10 * n, n), np.arange(10 * n) // 10, n], 500, 100_000, dtype=np.float64
)
def coordinate_product(values: Array, columns: Array, rows: Array, x: Array) -> Array:
    return segment_sum(values * x[columns], rows, len(x), indices_are_sorted=True)


@program(lambda n: [(n, 9), Ids((n, 9), n), n], 500, 100_000, dtype=np.float64)
def padded_rows_jacobi(values: Array, columns: Array, b: Array) -> Array:
    return repeat(10, lambda x: (b - (values * x[columns]).sum(1)) / 10, b)


@program(lambda n: [8 * n, Ids((8 * n, 2), n), (n, 16)], 300, 20_000)
def bcoo_product(values: Array, places: Array, x: Array) -> Array:
    from jax.experimental.sparse import BCOO

    return BCOO((values, places), shape=(len(x), len(x))) @ x


@program(lambda n: [Ids((2, 8 * n), n), n], 300, 50_000)
def page_rank(edges: Array, rank: Array) -> Array:
    degree = jnp.maximum(jnp.bincount(edges[0], length=len(rank)), 1)
    return repeat(
        15, lambda r: 0.15 + 0.85 * segment_sum((r / degree)[edges[0]], edges[1], len(r)), rank
    )


@program(lambda n: [Ids((2, 6 * n), n), 6 * n], 200, 20_000)
def bellman_ford(edges: Array, lengths: Array) -> Array:
    start = jnp.full(len(lengths) // 6, 99, lengths.dtype).at[0].set(0)
    return repeat(20, lambda d: d.at[edges[1]].min(d[edges[0]] + lengths), start)


@program(lambda n: [(n, n)], 60, 700)
def dijkstra(lengths: Array) -> Array:
    def visit(state: Any) -> Any:
        distance, seen = state
        nearest = jnp.where(seen, jnp.inf, distance).argmin()
        return jnp.minimum(distance, distance[nearest] + lengths[nearest]), seen.at[nearest].set(
            True
        )

    return repeat(len(lengths), visit, (lengths[0], jnp.zeros(len(lengths), bool)))[0]


@program(lambda n: [Ids((2, 8 * n), n), (n, 32), (32, 32), 64], 200, 10_000)
def graph_attention(edges: Array, x: Array, w: Array, a: Array) -> Array:
    h, (source, target) = x @ w / 16, edges
    score = jax.nn.leaky_relu(jnp.concatenate([h[source], h[target]], 1) @ (a - 0.5))
    weight = jnp.exp(score - segment_max(score, target, len(x))[target])
    weight /= segment_sum(weight, target, len(x))[target]
    return segment_sum(weight[:, None] * h[source], target, len(x))


@program(lambda n: [(2, 500, 16), Ids((2, n), 500), n], 1000, 100_000)
def factorisation_gradient(tables: Array, pairs: Array, rating: Array) -> Array:
    return jax.grad(lambda t: jnp.mean(((t[0, pairs[0]] * t[1, pairs[1]]).sum(1) - rating) ** 2))(
        tables
    )


@program(lambda n: [(n, 2), Ids((2 * n, 3), n), n], 200, 30_000, dtype=np.float64)
def finite_elements(points: Array, triangles: Array, u: Array) -> Array:
    def force(corners: Array, values: Array) -> Array:
        edges = jnp.roll(corners, 1, 0) - jnp.roll(corners, -1, 0)
        return edges @ edges.T @ values / (0.1 + abs(jnp.linalg.det(edges[:2])))

    return jnp.zeros_like(u).at[triangles].add(jax.vmap(force)(points[triangles], u[triangles]))


@program(lambda n: [Ids(n, 30), n], 30, 400)
def knapsack(weights: Array, values: Array) -> Array:
    room = jnp.arange(5 * len(values))

    def item(best: Array, pair: Any) -> Any:
        return jnp.where(
            room >= pair[0], jnp.maximum(best, best[room - pair[0]] + pair[1]), best
        ), None

    return lax.scan(item, jnp.zeros(len(room), values.dtype), (weights, values))[0]


@program(lambda n: [Ids(n, 4), Ids(n + 9, 4)], 50, 800)
def edit_distance(a: Array, b: Array) -> Array:
    each = jnp.arange(len(b) + 1, dtype=a.dtype)

    def row(above: Array, letter: Array) -> Any:
        best = jnp.append(above[0] + 1, jnp.minimum(above[1:] + 1, above[:-1] + (b != letter)))
        return lax.cummin(best - each) + each, None

    return lax.scan(row, each, a)[0]


@program(lambda n: [(n, 8), Ids((30, 63), 8), (30, 127)], 200, 20_000)
def forest(x: Array, features: Array, numbers: Array) -> Array:
    def tree(x: Array, feature: Array, number: Array) -> Array:
        return number[repeat(6, lambda i: 2 * i + 1 + (x[feature[i]] > number[i]), jnp.int32(0))]

    return jax.vmap(lambda x: jax.vmap(tree, (None, 0, 0))(x, features, numbers).mean())(x)


@program(lambda n: [n, 200, 200], 2000, 500_000)
def spline(x: Array, knots: Array, values: Array) -> Array:
    knots = jnp.cumsum(knots + 0.5) / 200
    i = jnp.clip(jnp.searchsorted(knots, x), 1, 198)
    t = (x - knots[i - 1]) / (knots[i] - knots[i - 1])
    return values[i - 1] + t * t * (3 - 2 * t) * (values[i] - values[i - 1])


@program(lambda n: [n, Ids(n, 50)], 2000, 200_000)
def grouped_ranks(x: Array, group: Array) -> Array:
    centred = x - (segment_sum(x, group, 50) / jnp.bincount(group, length=50))[group]
    return jnp.sort(centred)[:: len(x) // 20]


@program(lambda n: [(n, 4), n], 50, 600)
def suppress_overlaps(boxes: Array, score: Array) -> Array:
    low, high = 10 * boxes[:, :2], 10 * boxes[:, :2] + boxes[:, 2:]

    def pick(score: Array, _: None) -> Any:
        i = score.argmax()
        overlap = jnp.maximum(jnp.minimum(high, high[i]) - jnp.maximum(low, low[i]), 0).prod(1)
        return jnp.where(overlap > 0.3 * boxes[:, 2:].prod(1), -1, score), i

    return lax.scan(pick, score, length=40)[1]
