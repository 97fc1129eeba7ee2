"""The kinds of kernel that PolyBench has, in float64."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import corpus
from benchmarks.corpus import Ids, repeat

program = functools.partial(corpus.program, dtype=np.float64)


def _dominant(a: Array) -> Array:
    return a + len(a) * jnp.eye(len(a), dtype=a.dtype)


@program(lambda n: [(n, n + 7), n + 7], 120, 1900)
def atax(a: Array, x: Array) -> Array:
    return (a @ x) @ a


@program(lambda n: [(n, n * 7 // 6), n * 7 // 6, n], 150, 3000)
def bicg(a: Array, p: Array, r: Array) -> Any:
    return r @ a, a @ p


@program(lambda n: [(n, n), (4, n)], 101, 2000)
def mvt(a: Array, v: Array) -> Any:
    return v[0] + a @ v[1], v[2] + v[3] @ a


@program(lambda n: [(n, n), (6, n)], 100, 1500)
def gemver(a: Array, v: Array) -> Any:
    a += jnp.outer(v[0], v[1]) + jnp.outer(v[2], v[3])
    x = 1.2 * v[4] @ a + v[5]
    return a, 1.5 * a @ x


@program(lambda n: [(n, n), (n, n), n], 90, 1300)
def gesummv(a: Array, b: Array, x: Array) -> Array:
    return 1.5 * a @ x + 1.2 * b @ x


@program(lambda n: [(n, n + 20), (n + 20, n + 10), (n, n + 10)], 40, 500)
def gemm(a: Array, b: Array, c: Array) -> Array:
    return 1.5 * a @ b + 1.2 * c


@program(lambda n: [(4, n, n)], 33, 400)
def three_products(m: Array) -> Array:
    return (m[0] @ m[1]) @ (m[2] @ m[3])


@program(lambda n: [(n, n + 5, 32), (32, 32)], 20, 110)
def doitgen(a: Array, c: Array) -> Array:
    return jnp.einsum("rqs,sp->rqp", a, c)


@program(lambda n: [(n, n), (n, n - 10)], 50, 200)
def syrk(c: Array, a: Array) -> Array:
    def row(i: Array, c: Array) -> Array:
        return c.at[i].set(jnp.where(jnp.arange(len(c)) <= i, 1.2 * c[i] + 1.5 * a @ a[i], c[i]))

    return lax.fori_loop(0, len(c), row, c)


@program(lambda n: [(n, n), (2, n, n - 10)], 40, 120)
def syr2k(c: Array, ab: Array) -> Array:
    def row(i: Array, c: Array) -> Array:
        def term(k: Array, c: Array) -> Array:
            new = ab[0, :, k] * ab[1, i, k] + ab[1, :, k] * ab[0, i, k]
            return c.at[i].add(jnp.where(jnp.arange(len(c)) <= i, new, 0))

        return lax.fori_loop(0, ab.shape[2], term, c)

    return lax.fori_loop(0, len(c), row, c)


@program(lambda n: [(n, n), (n, n + 15)], 40, 130)
def trmm(a: Array, b: Array) -> Array:
    def row(i: Array, b: Array) -> Array:
        below = jnp.where(jnp.arange(len(a)) > i, a[:, i], 0)
        return lax.fori_loop(0, b.shape[1], lambda j, b: b.at[i, j].add(below @ b[:, j]), b)

    return 1.5 * lax.fori_loop(0, len(a), row, b)


@program(lambda n: [(n, n), (2, n, n + 10)], 40, 180)
def symm(a: Array, bc: Array) -> Array:
    def row(i: Array, c: Array) -> Array:
        left = jnp.where(jnp.arange(len(a)) < i, a[i], 0)
        c += 1.5 * jnp.outer(left, bc[0, i])
        return c.at[i].add(1.5 * (bc[0, i] * a[i, i] + left @ bc[0]))

    return lax.fori_loop(0, len(a), row, 1.2 * bc[1])


@program(lambda n: [(n, n), n], 100, 2000)
def trisolv(a: Array, b: Array) -> Array:
    return lax.fori_loop(
        0, len(b), lambda i, x: x.at[i].set((b[i] - a[i] @ x) / (a[i, i] + len(b))), 0 * b
    )


@program(lambda n: [n], 100, 1500)
def durbin(r: Array) -> Array:
    r /= 4 * len(r)

    def step(k: Array, state: Any) -> Any:
        y, alpha, beta = state
        beta *= 1 - alpha**2
        earlier = jnp.arange(len(r)) < k
        alpha = -(r[k] + jnp.where(earlier, jnp.roll(r[::-1], k) * y, 0).sum()) / beta
        y += jnp.where(earlier, alpha * jnp.roll(y[::-1], k), 0)
        return y.at[k].set(alpha), alpha, beta

    return lax.fori_loop(1, len(r), step, ((0 * r).at[0].set(-r[0]), -r[0], 1.0))[0]


@program(lambda n: [(n, n)], 30, 90)
def lu_by_entries(a: Array) -> Array:
    def row(i: Array, a: Array) -> Array:
        def entry(j: Array, a: Array) -> Array:
            rest = (
                a[i, j] - jnp.where(jnp.arange(len(a)) < jnp.minimum(i, j), a[i] * a[:, j], 0).sum()
            )
            return a.at[i, j].set(jnp.where(j < i, rest / a[j, j], rest))

        return lax.fori_loop(0, len(a), entry, a)

    return lax.fori_loop(0, len(a), row, _dominant(a))


@program(lambda n: [(n, n)], 40, 300)
def gauss_jordan(a: Array) -> Array:
    def column(k: Array, a: Array) -> Array:
        def row(i: Array, a: Array) -> Array:
            return a.at[i].add(jnp.where(i == k, 0, -a[i, k] / a[k, k]) * a[k])

        return lax.fori_loop(0, len(a), row, a)

    return lax.fori_loop(0, len(a), column, _dominant(a)).diagonal()


@program(lambda n: [(n, n), n], 24, 200)
def ludcmp(a: Array, b: Array) -> Array:
    return jnp.linalg.solve(_dominant(a), b)


@program(lambda n: [(n + 100, n)], 30, 500)
def correlation(data: Array) -> Array:
    data = (data - data.mean(0)) / (len(data) ** 0.5 * jnp.maximum(data.std(0), 0.1))
    return data.T @ data


@program(lambda n: [(n + 50, n)], 40, 250)
def covariance_by_rows(data: Array) -> Array:
    data -= data.mean(0)
    return lax.map(lambda column: column @ data / (len(data) - 1), data.T)


@program(lambda n: [Ids((n, n), 99)], 60, 300)
def floyd_warshall(paths: Array) -> Array:
    return lax.fori_loop(0, len(paths), lambda k, p: jnp.minimum(p, p[:, k, None] + p[k]), paths)


@program(lambda n: [Ids(n, 4)], 40, 110)
def nussinov(bases: Array) -> Array:
    n, each = len(bases), jnp.arange(len(bases))

    def row(back: Array, table: Array) -> Array:
        i = n - 1 - back

        def entry(j: Array, t: Array) -> Array:
            paired = t[i + 1, j - 1] + ((bases[i] + bases[j] == 3) & (i < j - 1))
            split = jnp.where((each >= i) & (each < j), t[i] + jnp.roll(t[:, j], -1), 0).max()
            return t.at[i, j].set(jnp.maximum(paired, split))

        return lax.fori_loop(i + 1, n, entry, table)

    return lax.fori_loop(0, n, row, jnp.zeros((n, n), bases.dtype))


@program(lambda n: [(n, n + 40)], 64, 700)
def deriche(image: Array) -> Array:
    def smooth(x: Array) -> Array:
        def step(state: Any, row: Array) -> Any:
            y = 0.2 * row + 0.1 * state[0] + 0.8 * state[1] - 0.3 * state[2]
            return (row, y, state[1]), y

        start = (0 * x[0],) * 3
        return lax.scan(step, start, x)[1] + lax.scan(step, start, x, reverse=True)[1]

    return smooth(smooth(image.T).T)


@program(lambda n: [n, n], 400, 30_000)
def jacobi_1d(a: Array, b: Array) -> Any:
    def half(a: Array, b: Array) -> Array:
        return b.at[1:-1].set((a[:-2] + a[1:-1] + a[2:]) / 3)

    return repeat(300, lambda s: (half(new := half(*s), s[0]), new), (a, b))


@program(lambda n: [(n, n)], 50, 700)
def jacobi_2d(a: Array) -> Array:
    def step(a: Array) -> Array:
        around = a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1]
        return a.at[1:-1, 1:-1].set(0.2 * (a[1:-1, 1:-1] + around))

    return repeat(40, step, a)


@program(lambda n: [(n, n)], 30, 120)
def seidel_2d(a: Array) -> Array:
    def row(i: Array, a: Array) -> Array:
        around = sum(
            a[i + k, s] for k in (-1, 1) for s in (slice(-2), slice(1, -1), slice(2, None))
        )
        a = a.at[i, 1:-1].add(around + a[i, 2:])
        return lax.fori_loop(
            1, len(a) - 1, lambda j, a: a.at[i, j].set((a[i, j] + a[i, j - 1]) / 9), a
        )

    return repeat(8, lambda a: lax.fori_loop(1, len(a) - 1, row, a), a)


@program(lambda n: [(n, n, n)], 15, 70)
def heat_3d(a: Array) -> Array:
    inner = (slice(1, -1),) * 3

    def step(a: Array) -> Array:
        bends = (jnp.diff(a, 2, d)[(*inner[:d], slice(None), *inner[d + 1 :])] for d in range(3))
        return a.at[inner].add(0.125 * sum(bends))

    return repeat(30, step, a)


@program(lambda n: [(3, n, n + 20), 40], 60, 400)
def fdtd_2d(fields: Array, source: Array) -> Any:
    def step(state: Any, pulse: Array) -> Any:
        ex, ey, hz = state
        ey = ey.at[0].set(pulse).at[1:].add(-0.5 * (hz[1:] - hz[:-1]))
        ex = ex.at[:, 1:].add(-0.5 * (hz[:, 1:] - hz[:, :-1]))
        curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
        return (ex, ey, hz.at[:-1, :-1].add(-0.7 * curl)), None

    return lax.scan(step, tuple(fields), source)[0]


@program(lambda n: [(n, n)], 40, 250)
def adi(u: Array) -> Array:
    def sweep(u: Array) -> Array:
        def forward(state: Any, rhs: Array) -> Any:
            pivot = 3 - state[0]
            return (new := (1 / pivot, (rhs + state[1]) / pivot)), new

        ps, qs = lax.scan(
            forward, (0 * u[0], 0 * u[0]), jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - u
        )[1]
        return lax.scan(lambda v, pq: (pq[0] * v + pq[1],) * 2, 0 * u[0], (ps, qs), reverse=True)[
            1
        ].T

    return repeat(5, lambda u: sweep(sweep(u)), u)
