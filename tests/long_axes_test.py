"""Pairwise reductions, and scans, slices and sorts along a row, beside plain JAX."""

import functools
import math
import re

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

F64 = np.float64


def distances(p, y):
    return ((p - y) ** 2).sum(-1)


# Functions of one point, a cloud, and two weights for each point of the cloud.
PAIRWISE = {
    "product": lambda p, y, v: jnp.exp(-distances(p, y)) @ v,
    "forces": lambda p, y, v: jax.vmap(lambda q: (q - p) / (1 + distances(p, q)))(y).mean(0),
    "extremes": lambda p, y, v: (distances(p, y).max(), (y @ p).min(), distances(p, y).argmin()),
    "masked": lambda p, y, v: jax.nn.logsumexp(v[:, 0] - distances(p, y), where=v[:, 1] > -1),
    "attention": lambda p, y, v: jax.nn.softmax(y @ p) @ v,
    "neighbours": lambda p, y, v: lax.top_k(-distances(p, y), 5),
}
# Points, points of the cloud, and features. Few points put the lanes along a long cloud.
CLOUDS = [(37, 200, 3), (2, 2100, 2), (1, 2100, 1), (35, 4200, 1), (9, 130, 70)]


def recurrence(row, reverse=False):
    return lax.scan(lambda c, u: (jnp.tanh(c) * 0.5 + u,) * 2, 0.0, row, reverse=reverse)[1]


def compose(first, second):
    return first[0] * second[0], second[0] * first[1] + second[1]


def rotary(row):
    low, high = jnp.split(row, 2)
    return row * jnp.cos(row) + jnp.concatenate([-high, low]) * jnp.sin(row)


ALONG_A_ROW = {
    "totals": lambda r: [
        total(r / 8 + 1, reverse=reverse)
        for total in (lax.cumsum, lax.cumprod, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "records": lambda r: [lax.cummax(r), lax.cummin(r, reverse=True)],
    "scans": lambda r: [recurrence(r), recurrence(r, reverse=True), jnp.prod(1 + r / 8)],
    "associative": lambda r: [
        lax.associative_scan(compose, (jnp.tanh(r), r), reverse=reverse)[1] for reverse in (0, 1)
    ],
    "slices": lambda r: [r[1::2] * r[::2], r[5:-2], r[::-3], jnp.diff(r)],
    "moves": lambda r: [jnp.roll(r, 3), jnp.flip(r), jnp.pad(r, (2, 5)), r.at[4].set(r[7])],
    "rotary": rotary,
    "gated": lambda r: jax.nn.glu(r),
    "stencil": lambda r: jnp.convolve(r, jnp.array([1.0, -2, 0.5]), "same"),
    "groups": lambda r: [(g := r.reshape(-1, 2)).sum(1), (g - g.mean(0)).reshape(-1)],
    "loop": lambda r: lax.fori_loop(0, 70, lambda i, r: r - 0.01 * r * jnp.mean(r * r), r),
    "table": lambda r: r[jnp.argmax(r) - (r > 0)] * jnp.arange(3.0)[(r > 0) + 1],
}
SLOW = ("associative", "totals", "records")


class Checks(harness.TestCase):
    def assertAlike(self, ours, theirs, *args, eps=512):
        """Their results and their gradients."""
        got, want = (harness.with_gradients(function, args) for function in (ours, theirs))
        self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (got, want)))
        self.assertClose(got, want, eps, harness.typical(want))


def scratch_bytes(text):
    return max(map(int, re.findall(r"scratch_bytes=\*/i64\((\d+)\)", text)))


class PairwiseTest(Checks):
    def clouds(self, n, m, features, dtype=F64):
        scale = features**-0.5
        shapes = (n, features), (m, features), (m, 2)
        return [(scale * self.normal(shape, F64)).astype(dtype) for shape in shapes]

    def mapped(self, name):
        return (vmap(PAIRWISE[name], (0, None, None)) for vmap in (jk.vmap, jax.vmap))

    @harness.sweep(
        harness.product(name=PAIRWISE, sizes=CLOUDS),
        quick=lambda name, sizes: sizes == CLOUDS[0] or (name, sizes) == ("attention", CLOUDS[1]),
    )
    def test_values_and_gradients(self, name, sizes):
        self.assertAlike(*self.mapped(name), *self.clouds(*sizes))

    @harness.sweep(harness.product(name=PAIRWISE), quick=lambda name: name == "neighbours")
    def test_interpreted(self, name):
        self.use("interpret")
        self.assertAlike(*self.mapped(name), *self.clouds(*CLOUDS[0]))

    def test_second_derivatives_of_a_batch_of_clouds(self):
        def curvature(function):
            slope = jax.grad(lambda args: jnp.sum(jax.vmap(function)(*args) ** 2))
            return jax.jit(lambda *args: jax.jvp(slope, [args], [args])[1])

        args = [np.stack([x, x[::-1], x / 2]) for x in self.clouds(20, 150, 2)]
        got, want = (curvature(function)(*args) for function in self.mapped("product"))
        self.assertClose(got, want, 512, harness.typical(want))

    @harness.cpu_only
    def test_few_points_put_the_lanes_along_the_cloud(self):
        function, _ = self.mapped("attention")
        args = jax.device_put(self.clouds(2, 2**18, 3))
        self.assertIn("vectors along its own axes", function.explain(*args))

    @harness.cpu_only
    def test_a_gradient_stores_nothing_for_each_pair(self):
        for name in ("product", "masked", "attention"):
            function, _ = self.mapped(name)
            slope = jax.grad(lambda *args, f=function: f(*args).sum(), (0, 1, 2))
            args = jax.device_put(self.clouds(10**5, 10**5, 3, np.float32))
            # That of a lane: at most a few entries for each point of the cloud.
            self.assertLess(scratch_bytes(jk.explain(slope, *args)), 2**20)
            memory = jax.jit(slope).lower(*args).compile().memory_analysis()
            self.assertLess(memory.temp_size_in_bytes, 2**23)

    @parameterized.parameters(1, 40)
    def test_a_sum_of_a_million_terms(self, count):
        terms = self.rng.uniform(0, 1, 10**6).astype(np.float32)
        scales = np.float32(2) ** np.arange(count, dtype=np.float32)
        got = jax.jit(jk.vmap(lambda scale: jnp.sum(scale * terms)))(scales)
        self.assertUlp(got, scales.astype(F64) * math.fsum(terms), 1.5)

    @parameterized.parameters([(100, 100, 100)], [(16384, 64)], [(30, 129, 3, 5)], [(300, 1)])
    def test_a_sum_over_several_axes(self, shape):
        terms = self.rng.choice(np.float32([0.1, 0.3]), shape)
        got = jax.jit(jk.vmap(lambda scale: jnp.sum(scale * terms)))(np.ones(40, np.float32))
        # Such terms round the same way: up to a quarter ULP for each of a block's 64 additions.
        self.assertUlp(got, [math.fsum(terms.ravel())] * 40, 16)

    def test_running_totals_of_a_long_row(self):
        rows, counts = np.ones((2, 2**18 + 70), np.float32), np.arange(1, 2**18 + 71)
        sums, logarithms = jk.rowwise(lambda r: (lax.cumsum(r / 10), lax.cumlogsumexp(r * 1000)))(
            rows
        )
        self.assertUlp(sums[1], counts * F64(np.float32(0.1)), 32)
        self.assertUlp(logarithms[1], 1000 + np.log(counts), 32)

    @parameterized.parameters("float32", "int32", "uint8")
    def test_the_order_of_the_largest(self, dtype):
        values = np.array([np.nan, -np.nan, -np.inf, -1, -0.0, 0, 1, np.inf], np.float32)
        if dtype != "float32":
            values = np.array([np.iinfo(dtype).min] * 6 + [1, np.iinfo(dtype).max], dtype)
        # Each row has only its first few values, so that the least is among the largest too.
        x = np.stack([self.rng.choice(np.sort(values)[: 1 + i % 8], 1100) for i in range(19)])
        x[8:, 20:] = x[0, 0]

        def function(x):
            return lax.top_k(x, 32), lax.top_k(x[:40], 1), x.argmax(), x.argmin()

        jax.tree.map(self.assertSame, jk.vmap(function)(x), jax.vmap(function)(x))


class RowsTest(Checks):
    @harness.sweep(
        [
            *harness.product(name=ALONG_A_ROW, length=[10, 202], axis=[1]),
            *harness.product(name=["scans", "slices", "rotary", "groups"], length=[202], axis=[0]),
        ],
        quick=lambda name, length, axis: (length, axis) == (202, 1) and name not in SLOW,
    )
    def test_values_and_gradients(self, name, length, axis):
        function, x = ALONG_A_ROW[name], np.moveaxis(self.normal((19, length), F64), 1, axis)

        def plain(x):
            results = jax.vmap(function, 1 - axis)(x)
            return jax.tree.map(lambda y: y if axis else y.T, results)

        self.assertAlike(functools.partial(jk.rowwise(function), axis=axis), plain, x)

    @harness.sweep(harness.product(name=ALONG_A_ROW), quick=lambda name: name == "rotary")
    def test_interpreted(self, name):
        self.use("interpret")
        function = ALONG_A_ROW[name]
        self.assertAlike(jk.rowwise(function), jax.vmap(function), self.normal((5, 140), F64))

    @parameterized.parameters(0, 1, 2, ((0, 2),), ((1, 2),))
    def test_a_result_of_another_length_takes_the_place_of_the_row(self, axis):
        x, axes = self.normal((4, 5, 6)), np.atleast_1d(axis)
        rows = np.moveaxis(x, axes, range(len(axes)))
        want = np.diff(rows.reshape(-1, *rows.shape[len(axes) :]), axis=0)
        self.assertSame(jk.rowwise(jnp.diff)(x, axis=axis), np.moveaxis(want, 0, axes[0]))

    @harness.cpu_only
    def test_moving_entries_keeps_the_lanes_along_the_row(self):
        x, cos = self.normal((3, 7, 128)), self.normal((7, 128))
        kernel = jk.rowwise(lambda row, cos: rotary(row) * cos)
        text = jk.explain(jax.value_and_grad(lambda x: kernel(x, cos).sum()), jnp.asarray(x))
        self.assertEqual(text.count("vectors along its own axes"), 2)
        self.assertAlike(kernel, lambda x, cos: jax.vmap(jax.vmap(rotary))(x) * cos, x, cos)

    @harness.sweep(harness.product(length=[2, 9, 32, 33, 64]), quick=lambda length: length == 9)
    def test_the_order_of_a_sort(self, length):
        x = self.rng.choice(np.float32([np.nan, -np.inf, -1, -0.0, 0, 1, np.inf]), (21, length))
        x[::2] = self.rng.integers(-9, 9, x[::2].shape)

        def function(x):
            return jnp.sort(x), jnp.argsort(x, descending=True), lax.top_k(x, 2), jnp.median(x)

        jax.tree.map(self.assertSame, jk.rowwise(function)(x), jax.vmap(function)(x))

    @harness.cpu_only
    def test_a_long_line_is_sorted_once(self):
        def work(function, length):
            text = jk.explain(jk.vmap(function), jnp.ones((64, length)))
            return int(re.search(r"cost=\*/(\d+)", text)[1])

        # Four times the length has 6.3 times the swaps. A sort for each entry has 25 times.
        for function in jnp.argsort, lambda x: jnp.sort(x.reshape(2, -1)):
            self.assertBetween(work(function, 800) / work(function, 200), 4, 8)

    @parameterized.parameters(
        {"window_strides": (2, 1), "padding": [(1, 2), (-1, 0)], "rhs_dilation": (1, 2)},
        {"window_strides": (1, 1), "padding": [(2, 0), (0, 1)], "lhs_dilation": (2, 1)},
        {"window_strides": (1, 2), "padding": "VALID", "feature_group_count": 2},
        {"window_strides": (1, 2), "padding": "SAME", "batch_group_count": 2},
    )
    def test_convolutions(self, **options):
        def function(x, w):
            y = lax.conv_general_dilated(
                x, w, dimension_numbers=("NHWC", "HOIW", "CNHW"), **options
            )
            pads, dilations = [(0, 0), (0, 0), (1, 0), (0, 2)], (1, 1, 2, 1)
            return y, lax.reduce_window(
                y, 0.0, lax.add, (2, 1, 1, 2), (2, 1, 1, 1), pads, dilations
            )

        features = 4 // options.get("feature_group_count", 1)
        args = self.normal((5, 2, 5, 6, 4), F64), self.normal((2, 6, features, 3), F64)
        self.assertAlike(jk.vmap(function, (0, None)), jax.vmap(function, (0, None)), *args)


class PoolingTest(harness.TestCase):
    def test_both_modes_take_the_first_of_equal_entries(self):
        def slopes(x):
            def pool(x):
                return lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 2), "SAME")

            return jax.jacfwd(pool)(x), jax.jacrev(pool)(x)

        x = self.normal((3, 5, 5)).round()
        for got in jax.jit(jk.vmap(slopes))(x):
            want = np.zeros_like(got)
            for k, i, j in np.ndindex(3, 3, 3):
                top, left = max(2 * i - 1, 0), 2 * j
                window = x[k, top : 2 * i + 2, left : left + 2]
                row, column = np.unravel_index(window.argmax(), window.shape)
                want[k, i, j, top + row, left + column] = 1
            np.testing.assert_array_equal(got, want)

    @parameterized.product(op=[lax.max, lax.min], size=[6, 90], padding=["SAME", "VALID"])
    def test_ties_and_windows_of_infinities(self, op, size, padding):
        start = -np.inf if op is lax.max else np.inf

        def both(x, t):
            def pool(x):
                return lax.reduce_window(x, start, op, (3,), (2,), padding)

            y, moved = jax.jvp(pool, [x], [t])
            return y, moved, jax.vjp(pool, x)[1](1 + jnp.arange(len(y), dtype=x.dtype))[0]

        x, t = self.normal((2, 20, size))
        x = np.where(x < 0.3, start, x.round()).astype(np.float32)
        jax.tree.map(self.assertSame, jax.jit(jk.vmap(both))(x, t), jax.vmap(both)(x, t))


if __name__ == "__main__":
    absltest.main()
