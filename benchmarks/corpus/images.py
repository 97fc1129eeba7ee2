"""Filters of images and of signals."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import ndimage, signal

from benchmarks.corpus import Ids, program, repeat


def _shifts(x: Array, reach: int) -> list[Array]:
    padded = jnp.pad(x, [(reach, reach)] * 2 + [(0, 0)] * (x.ndim - 2), "edge")
    places = range(2 * reach + 1)
    return [padded[i : i + x.shape[0], j : j + x.shape[1]] for i in places for j in places]


def _box(x: Array) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, (5, 5), (1, 1), "SAME") / 25


@program(lambda n: [(n, n)], 64, 1000)
def sobel(x: Array) -> Array:
    kernel = jnp.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]], x.dtype)
    return jnp.hypot(*(signal.convolve2d(x, k, "same") for k in (kernel, kernel.T)))


@program(lambda n: [(n, n), 9], 60, 800)
def separable_blur(x: Array, taps: Array) -> Array:
    along_rows = jax.vmap(lambda row: jnp.convolve(row, taps, "same"))
    return along_rows(along_rows(x).T).T


@program(lambda n: [(n, n)], 64, 900)
def harris(x: Array) -> Array:
    gx, gy = jnp.gradient(x)
    a, b, c = _box(gx * gx), _box(gy * gy), _box(gx * gy)
    return a * b - c * c - 0.04 * (a + b) ** 2


@program(lambda n: [(n, n, 3)], 40, 400)
def bilateral(x: Array) -> Array:
    near = jnp.stack(_shifts(x, 2))
    weight = jnp.exp(-10 * ((near - x) ** 2).sum(-1, keepdims=True))
    return (weight * near).sum(0) / weight.sum(0)


@program(lambda n: [(n, n)], 50, 400)
def median_filter(x: Array) -> Array:
    return jnp.median(jnp.stack(_shifts(x, 1), -1), -1)


@program(lambda n: [(n, n)], 64, 1000)
def opening(x: Array) -> Array:
    eroded = lax.reduce_window(x, jnp.inf, lax.min, (3, 3), (1, 1), "SAME")
    return lax.reduce_window(eroded, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")


@program(lambda n: [(n, n, 3)], 48, 700)
def unsharp_mask(x: Array) -> Array:
    return jnp.clip(2 * x - sum(_shifts(x, 1)) / 9, 0, 1)


@program(lambda n: [(n, n, 3), (3, 3)], 50, 800)
def to_lab(rgb: Array, mix: Array) -> Array:
    xyz = jnp.where(rgb > 0.04, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92) @ mix
    x, y, z = jnp.unstack(jnp.where(xyz > 0.009, jnp.cbrt(xyz), 7.787 * xyz + 4 / 29), axis=-1)
    return jnp.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


@program(lambda n: [(n, n)], 64, 600)
def rotation(x: Array) -> Array:
    i, j = jnp.indices(x.shape).astype(x.dtype) - len(x) / 2
    return ndimage.map_coordinates(
        x, [0.8 * i - 0.6 * j + len(x) / 2, 0.6 * i + 0.8 * j + len(x) / 2], 1
    )


@program(lambda n: [(n, n, 3)], 40, 300)
def enlarge(x: Array) -> Array:
    return jax.image.resize(x, (2 * len(x), 2 * len(x), 3), "bilinear")


@program(lambda n: [(n, n)], 50, 300)
def total_variation(x: Array) -> Array:
    def divergence(p: Array) -> Array:
        return jnp.diff(p[0], axis=0, prepend=0) + jnp.diff(p[1], axis=1, prepend=0)

    def step(p: Array) -> Array:
        u = divergence(p) - 5 * x
        slope = jnp.stack(
            [jnp.diff(u, axis=0, append=u[-1:]), jnp.diff(u, axis=1, append=u[:, -1:])]
        )
        return (p + slope / 8) / (1 + jnp.linalg.norm(slope, axis=0) / 8)

    return x - divergence(repeat(30, step, jnp.zeros((2, *x.shape), x.dtype))) / 5


@program(lambda n: [(2, n, n)], 48, 256)
def optical_flow(frames: Array) -> Any:
    (gx, gy), gt = jnp.gradient(frames[0]), frames[1] - frames[0]

    def step(flow: Any) -> Any:
        u, v = (sum(_shifts(w, 1)) / 9 for w in flow)
        error = (gx * u + gy * v + gt) / (1 + gx**2 + gy**2)
        return u - gx * error, v - gy * error

    return repeat(30, step, (0 * gt, 0 * gt))


@program(lambda n: [(2, n, n)], 64, 512)
def similarity_gradient(pair: Array) -> Array:
    def similarity(x: Array, y: Array) -> Array:
        mx, my = _box(x), _box(y)
        top = (2 * mx * my + 0.01) * (2 * (_box(x * y) - mx * my) + 0.03)
        return jnp.mean(
            top / ((mx**2 + my**2 + 0.01) * (_box(x * x + y * y) - mx**2 - my**2 + 0.03))
        )

    return jax.grad(similarity)(*pair)


@program(lambda n: [(n, n)], 100, 1500)
def integral_image(x: Array) -> Array:
    total = (x - 0.5).cumsum(0).cumsum(1)
    return total[8:, 8:] - total[:-8, 8:] - total[8:, :-8] + total[:-8, :-8]


@program(lambda n: [(n, n + 30)], 60, 600)
def seam(energy: Array) -> Array:
    def row(best: Array, own: Array) -> Any:
        wide = jnp.pad(best, 1, constant_values=jnp.inf)
        return (own + jnp.minimum(best, jnp.minimum(wide[:-2], wide[2:])),) * 2

    return lax.scan(row, 0 * energy[0], energy)[1]


@program(lambda n: [(n, n), (8, 8)], 64, 1024)
def block_cosines(x: Array, basis: Array) -> Array:
    blocks = x.reshape(len(x) // 8, 8, -1, 8)
    return jnp.tanh(jnp.einsum("ai,minj,bj->manb", basis, blocks, basis) / 16).reshape(x.shape)


@program(lambda n: [(n, n)], 64, 1024)
def haar_shrinkage(x: Array) -> Array:
    low, high = (x[:, ::2] + x[:, 1::2]) / 2, (x[:, ::2] - x[:, 1::2]) / 2
    high = jnp.sign(high) * jnp.maximum(abs(high) - 0.1, 0)
    return jnp.stack([low + high, low - high], -1).reshape(x.shape)


@program(lambda n: [(n, n)], 50, 400)
def mandelbrot(x: Array) -> Array:
    def escape(c: Array) -> Any:
        return lax.while_loop(
            lambda s: (abs(s[0]) < 2) & (s[1] < 25), lambda s: (s[0] ** 2 + c, s[1] + 1), (c, 0)
        )[1]

    return jnp.vectorize(escape)(3 * x - 2 + 1j * x.T).mean(1)


@program(lambda n: [n], 2000, 200_000)
def biquad(x: Array) -> Array:
    def step(state: Array, sample: Array) -> Any:
        y = 0.2 * sample + state[0]
        return jnp.array([0.4 * sample + 0.6 * y + state[1], 0.2 * sample - 0.3 * y]), y

    return lax.scan(step, jnp.zeros(2, x.dtype), x)[1]


@program(lambda n: [(n, 32), n], 500, 20_000)
def adaptive_filter(frames: Array, wanted: Array) -> Array:
    def step(w: Array, pair: Any) -> Any:
        error = pair[1] - w @ pair[0]
        return w + 0.5 * error * pair[0] / (pair[0] @ pair[0]), error

    return lax.scan(step, 0 * frames[0], (frames, wanted))[1]


@program(lambda n: [(n, 256), (129, 40)], 30, 2000)
def mel_spectrum(frames: Array, bank: Array) -> Array:
    return jnp.log(abs(jnp.fft.rfft(frames * jnp.hanning(256).astype(frames.dtype))) ** 2 @ bank)


@program(lambda n: [Ids((n, n), 256)], 64, 1000)
def equalise(x: Array) -> Array:
    return (jnp.cumsum(jnp.bincount(x.ravel(), length=256)) / x.size)[x]
