"""`vmap`, `vectorize` and `explain`, beside their twins in JAX."""

import re
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.scipy.ndimage import map_coordinates

import jaxkern as jk

F64 = np.float64
# Either side of the size up to which an array is unrolled.
SHAPES = [(4, 5), (9, 10)]


class Checks(harness.TestCase):
    def assertAsJax(self, function, *args, eps=64, gradients=True, **options):
        floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]

        def run(vmap):
            mapped = vmap(function, **options)
            return (
                harness.with_gradients(mapped, args, floats)
                if gradients
                else jax.jit(mapped)(*args)
            )

        got, want = run(jk.vmap), run(jax.vmap)
        self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (got, want)))
        self.assertClose(got, want, eps, harness.typical(want))


def moves(x, i):
    return [
        x.T[::-1, 1::2],
        x.reshape(-1)[3:].reshape(1, -1),
        lax.reshape(x, x.shape, (1, 0)),
        jnp.concatenate([x, 2 * x[:2]]),
        jnp.stack([x, -x], 1),
        jnp.pad(x, ((1, 2), (0, 1)), constant_values=x[0, 0]),
        lax.pad(x, F64(0), [(-1, 1, 1), (2, -1, 0)]),
        jnp.diag(x[0]) + jnp.diag(x, 1).sum(),
        jnp.tril(x),
        jnp.tile(x[1], 3),
        jnp.roll(x, i, 1),
    ]


def reads(x, i):
    several = jnp.array([i, 2 * i, -i, 1])
    return [
        x[i % 4],
        x[:, several % 5],
        x[several % 4, several % 3],
        x.at[several].get(mode="fill", fill_value=7.0),
        x.at[1, several].get(mode="clip"),
        jnp.take_along_axis(x, (several % 5)[:, None].repeat(3, 0)[: len(x)], 1),
        lax.dynamic_slice(x, (i, i - 3), (2, 3)),
    ]


def writes(x, i):
    several, row = jnp.array([i, 2 * i + 1, i]), jnp.sin(x[0])
    return [
        x.at[i].set(row),
        x.at[several].add(row),
        x.at[:, several].subtract(x[:, :3], mode="clip"),
        x.at[i, 1:3].multiply(row[:2], unique_indices=True),
        x.at[several].max(row),
        x.at[several, several].min(row[:3]),
        lax.dynamic_update_slice(x, 2 * x[:2, :3], (i, i - 3)),
    ]


def folds(x, i):
    return [
        jnp.einsum("ij,kj,kl->il", x, x, x),
        x.sum(0),
        (1 + x / 9).prod(1),
        x.max(),
        jnp.cumsum(x, 1),
        lax.cumprod(1 + x / 9, 0, reverse=True),
        lax.cummin(x, 1),
        jnp.sort(x, 0),
        x[1, x[0].argmax()],
        lax.top_k(x, 2)[0],
    ]


class ArraysTest(Checks):
    def check(self, function):
        for shape in SHAPES:
            args = self.normal((19, *shape), F64), np.arange(-4, 15)
            self.assertAsJax(function, *args)

    def test_moving_entries(self):
        self.check(moves)

    def test_reading_at_traced_positions(self):
        self.check(reads)

    def test_writing_at_traced_positions(self):
        self.check(writes)

    def test_products_and_reductions(self):
        self.check(folds)

    def test_the_order_of_a_sort(self):
        x = self.rng.choice(np.float32([np.nan, -np.inf, -1, -0.0, 0, 1, np.inf]), (21, 7))

        def function(x):
            return jnp.sort(x), jnp.argsort(x), lax.top_k(x, 3), x.argmax(), x.argmin()

        jax.tree.map(self.assertSame, jk.vmap(function)(x), jax.vmap(function)(x))

    def test_a_while_loop_that_carries_a_buffer(self):
        def function(n, x):
            def step(state):
                i, kept, other = state
                kept = lax.cond(
                    i % 3 == 0, lambda b: b.at[i].set(x * i), lambda b: b.at[i // 2].add(1), kept
                )
                return i + 1, kept, jnp.where(i % 2 == 0, other.at[i].set(kept[i // 2]), other)

            return lax.while_loop(lambda s: s[0] < n, step, (0, jnp.zeros(100), jnp.ones(100)))

        self.assertAsJax(
            function, self.rng.integers(0, 130, 21), self.normal(21, F64), gradients=False
        )

    def test_buffers_that_swap_or_are_read_after_a_write(self):
        def function(a, b):
            def step(carry, i):
                a, b = carry
                new = a.at[i].set(b[i + 1])
                return (b, new), (a[i] + new[i], jnp.roll(a, 1)[i])

            return lax.scan(step, (a, b), jnp.arange(30))

        self.assertAsJax(
            function, *self.normal((2, 5, 70), F64), gradients=self.backend == "native"
        )

    def test_scans_in_scans(self):
        def function(x, w):
            @jax.checkpoint
            def line(carry, xs):
                return lax.scan(
                    lambda c, u: (jnp.tanh(w @ c + u), c[0] * u), carry, xs, reverse=True
                )

            return lax.scan(line, jnp.zeros(2), x)

        self.assertAsJax(
            function, self.normal((7, 20, 30), F64), self.normal((2, 2), F64) / 2, in_axes=(0, None)
        )

    def test_tables(self):
        x, grid = self.rng.uniform(-1, 31, 101), np.sort(self.rng.uniform(0, 30, 300))

        def function(x, grid, values, image):
            group = jnp.searchsorted(grid, x) % 300
            return (
                jnp.interp(x, grid, values),
                values[group] * x,
                map_coordinates(image, [x, x / 2], 1),
            )

        args = x, grid, self.normal(300, F64), self.normal((30, 20), F64)
        self.assertAsJax(function, *args, in_axes=(0, None, None, None), eps=1024)

    def test_the_gradient_of_a_table_that_is_read_in_another_shape(self):
        def function(i, table):
            return table.reshape(6, 5, 10).transpose(2, 0, 1)[i, 1 - i, 2 * i] ** 2

        args = np.arange(-4, 15), self.normal((20, 15), F64)
        self.assertAsJax(function, *args, in_axes=(0, None))
        gradient = jax.grad(lambda table: jk.vmap(function, (0, None))(args[0], table).sum())
        if self.backend == "native":
            self.assertNotIn("clear(", jk.explain(gradient, jnp.asarray(args[1])))

    def test_an_item_pays_only_for_the_entries_of_a_table_that_it_reads(self):
        gradient = jax.grad(lambda table: jk.vmap(lambda i: table[i] ** 2)(jnp.arange(99)).sum())
        # A GPU gives each of so few items a copy, for sums that repeat, and a block to clear it.
        on_cpu = self.backend == "native" and jax.default_backend() == "cpu"
        words = "an item in each lane" if on_cpu and not harness.INTERPRETS else "for each item"
        self.assertIn(words, jk.explain(gradient, jnp.ones(5000)))

    def test_every_type_in_memory(self):
        dtypes = [
            "bool",
            "int8",
            "uint16",
            "int32",
            "int64",
            "bfloat16",
            "float16",
            "float32",
            "complex64",
            "complex128",
        ]
        args = [
            (9 * self.normal((13, 7), "D" if "complex" in x else "d")).astype(jnp.dtype(x))
            for x in dtypes
        ]
        function = lambda *xs: [(x[::-1], x[1:4], x[5]) for x in xs]  # noqa: E731
        for axis in (0, 1):
            got, want = (vmap(function, axis, -1)(*args) for vmap in (jk.vmap, jax.vmap))
            jax.tree.map(np.testing.assert_array_equal, got, want)


@harness.exhaustive
class InterpretedArraysTest(ArraysTest):
    backend = "interpret"


def product(a, b):
    return jnp.sin(a) @ b, a.sum()


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


class RulesTest(Checks):
    def test_a_shared_values_backward_rule_sees_the_sum_over_items(self):
        def before(w, x):
            w = clipping(w)
            return lax.scan(lambda c, y: (c + w * clipping(y), None), 0.0, x)[0]

        def inside(w, x):
            return lax.scan(lambda c, y: (c + clipping(w) * y, None), 0.0, x)[0]

        args = np.ones(()), np.ones((10, 3))
        self.assertAsJax(before, *args, in_axes=(None, 0))
        self.use("auto")
        with self.assertWarnsRegex(jk.FallbackWarning, "custom_vjp of a shared value"):
            self.assertAsJax(inside, *args, in_axes=(None, 0))

    def test_a_custom_vmap_rule_is_followed(self):
        self.use("auto")
        function = jax.custom_batching.custom_vmap(lambda x: 2 * x)
        function.def_vmap(lambda size, is_batched, x: (3 * x, True))
        with self.assertWarnsRegex(jk.FallbackWarning, "custom_vmap"):
            self.assertSame(jk.vmap(function)(jnp.ones(2)), [3, 3])

    def test_a_result_without_items_is_not_computed_from_made_up_ones(self):
        def function(x, shared):
            def step(state):
                return state[0] + 1, state[1] + lax.while_loop(lambda z: z < 10, lambda z: 2 * z, x)

            looped = lax.while_loop(lambda state: state[0] < 3, step, (0, x))
            return looped, lax.optimization_barrier((shared, x))

        options, args = ((0, None), ((None, 0), (None, 0))), (jnp.arange(1.0, 4), jnp.ones(2))
        jax.tree.map(self.assertSame, *(f(function, *options)(*args) for f in (jk.vmap, jax.vmap)))

    def test_an_axis_that_its_index_type_cannot_count(self):
        x = jnp.zeros((3, 200)).at[:, 3].set(9)
        for axis in (0, 1):
            found = jk.vmap(lambda x: lax.argmax(x, 0, jnp.int8), axis)(x.T if axis else x)
            self.assertSame(found, [3] * 3)

    def test_loops_add_to_one_gradient_of_a_long_table(self):
        def function(table, picks):
            def step(c, i):
                return jnp.sin(c) * table[i] + 0.1, None

            first = lax.scan(step, table[picks[0, 0]], picks[0])[0]
            return lax.scan(lambda c, row: lax.scan(step, c, row), first, picks)[0]

        args = self.normal(2 * 10**6, F64), self.rng.integers(0, 50, (5, 40, 90)) * 30_000
        # Only one entry in 200**2 is read, which makes the typical one 200 times too small.
        self.assertAsJax(function, *args, in_axes=(None, 0), eps=64 * 200)

    def test_iterative_and_tall_solves(self):
        def function(a, b):
            return jnp.linalg.lstsq(a, b)[0], jax.scipy.sparse.linalg.cg(a.T @ a, b @ a, tol=1e-14)[
                0
            ]

        self.assertAsJax(
            function, self.normal((5, 70, 3), F64), self.normal((5, 70), F64), gradients=False
        )


class AxesTest(Checks):
    @parameterized.parameters(1, 2, 5, 16, 67, 1000)
    def test_any_number_of_items(self, count):
        args = self.normal((count, 3, 3)), self.normal((3, 2))
        self.assertAsJax(product, *args, in_axes=(0, None))

    @parameterized.product(axes=[((1, 2), (2, 0)), ((-1, 0), (-2, -1))], backend=harness.BACKENDS)
    def test_items_lie_as_the_user_has_them(self, axes, backend):
        self.use(backend)
        in_axes, out_axes = axes
        args = [
            np.moveaxis(self.normal((37, *s), F64), 0, d)
            for s, d in zip([(4, 3), (3, 5)], in_axes, strict=True)
        ]
        self.assertAsJax(product, *args, in_axes=in_axes, out_axes=out_axes)
        if backend == "native":
            self.assertNotRegex(
                harness.hlo(jk.vmap(product, in_axes, out_axes), *args), "transpose|copy"
            )

    def test_nested_maps_are_one_kernel(self):
        a, b = self.normal((9, 40, 2, 3), F64), self.normal((3, 40, 2), F64)

        def nestings(inner, outer):
            mapped = inner(product, (0, 1))
            return outer(mapped, (0, None)), outer(lambda a, b: mapped(a, b), (0, None))

        want = harness.with_gradients(nestings(jax.vmap, jax.vmap)[0], (a, b))
        for function in (*nestings(jk.vmap, jk.vmap), nestings(jk.vmap, jax.vmap)[0]):
            self.assertClose(
                harness.with_gradients(function, (a, b)), want, 64, harness.typical(want)
            )
            self.assertEqual(harness.kernel_calls(function, a, b), 1)

    def test_pytrees_keywords_and_python_values(self):
        def function(state, steps, name, *, rate):
            y = state["x"] + jnp.arange(steps).sum() * rate * len(name) * state["w"]
            return {"y": y, "shared": 2 * state["w"], "none": None}, 1.0

        options = ({"x": 0, "w": None}, None, None), ({"y": 1, "shared": None, "none": 0}, 0)
        args = {"x": self.normal((5, 2)), "w": self.normal(2)}, 4, "abc"
        got, want = (
            vmap(function, *options)(*args, rate=np.arange(5.0)) for vmap in (jk.vmap, jax.vmap)
        )
        self.assertEqual(*map(jax.tree.structure, (got, want)))
        self.assertClose(got, want, scale=1)

    def test_a_loops_counter_needs_no_mapped_axis(self):
        def function(x):
            return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1]), (0, x))

        count, x = jk.vmap(function, out_axes=(None, 0))(np.arange(4.0))
        self.assertSame([count, *x], [3, 0, 8, 16, 24])

    def test_no_items_no_entries_and_no_operands(self):
        self.assertEqual(jk.vmap(product)(np.ones((0, 2, 3)), np.ones((0, 3)))[0].shape, (0, 2))
        self.assertAsJax(product, np.ones((4, 0, 3)), np.ones((4, 3)))
        self.assertAsJax(product, np.ones((4, 2, 0)), np.ones((4, 0)))
        self.assertSame(jk.vmap(lambda: jnp.ones(2), axis_size=3)(), np.ones((3, 2)))

    @parameterized.parameters(
        ((np.ones(3), np.ones(4)), {}),
        ((np.ones(3), np.ones(3)), {"in_axes": 1}),
        ((np.ones(3), np.ones(3)), {"in_axes": (0,)}),
        ((np.ones(3), np.ones(3)), {"in_axes": None}),
        ((np.ones(3), np.ones(3)), {"in_axes": "0"}),
        ((np.ones(3), np.ones(3)), {"out_axes": None}),
        ((np.ones(3), np.ones(3)), {"out_axes": (0, 0)}),
        ((np.ones(3), np.ones(3)), {"out_axes": 2}),
        ((np.ones(3), np.ones(3)), {"axis_size": 4}),
    )
    def test_bad_axes_get_jaxs_own_error(self, args, options):
        def function(first, second):
            return first + second

        with self.assertRaises((TypeError, ValueError)) as want:
            jax.vmap(function, **options)(*args)
        with self.assertRaisesRegex(type(want.exception), re.escape(str(want.exception))):
            jk.vmap(function, **options)(*args)

    def test_a_sum_over_many_items_stays_accurate(self):
        x = np.full((2**21, 2), 0.1, np.float32)
        slope = jax.grad(lambda w: jk.vmap(lambda x: x @ w)(x).sum())(np.ones(2, np.float32))
        self.assertUlp(slope, np.full(2, 2**21 * float(x[0, 0])), 8)

    def test_a_long_sum_in_an_item_stays_accurate(self):
        x = np.full((4, 1_000_003), 0.1, np.float32)
        self.assertUlp(jk.vmap(jnp.sum)(x), np.full(4, 1_000_003 * float(x[0, 0])), 16)


def smooth(x, w):
    return lax.scan(lambda c, u: (jnp.tanh(w @ c + u), c.sum()), jnp.zeros(2), x)[1]


def total(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


class TransformsTest(Checks):
    @parameterized.parameters(
        lambda vmap: jax.hessian(total(vmap(smooth, (0, None))), 1),
        lambda vmap: jax.jacfwd(vmap(smooth, (0, None)), 0),
        lambda vmap: vmap(jax.grad(total(smooth), (0, 1)), (0, None)),
        lambda vmap: (
            lambda x, w: jax.vmap(jax.grad(total(vmap(smooth, (0, None))), 1), (None, 2))(
                x, jnp.stack([w, -w], 2)
            )
        ),
        lambda vmap: jax.grad(
            lambda x, w: lax.scan(lambda x, _: (vmap(smooth, (0, None))(x, w), None), x, length=3)[
                0
            ].sum(),
            1,
        ),
    )
    def test_matches_jax(self, transform):
        args = self.normal((5, 40), F64), self.normal((2, 2), F64) / 2
        got, want = (jax.jit(transform(vmap))(*args) for vmap in (jk.vmap, jax.vmap))
        self.assertClose(got, want, 256, harness.typical(want))

    def test_export(self):
        self.use("auto")
        function = jax.jit(jax.grad(total(jk.vmap(smooth, (0, None))), 1))
        args = self.normal((5, 40), F64), self.normal((2, 2), F64) / 2
        for shape in ("items, 40", "items, steps"):
            spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), F64)
            exported = jax.export.export(function)(spec, args[1])
            self.assertNotIn("jaxkern", exported.mlir_module().split("#loc")[0])
            self.assertClose(exported.call(*args), function(*args), 256, scale=1)


def kalman(ys, noise):
    drift, seen = jnp.eye(4) + jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(state, y):
        mean, covariance = drift @ state[0], drift @ state[1] @ drift.T + jnp.eye(4) / 10
        gain = jnp.linalg.solve(
            seen @ covariance @ seen.T + noise * jnp.eye(2), seen @ covariance
        ).T
        mean = mean + gain @ (y - seen @ mean)
        return (mean, covariance - gain @ seen @ covariance), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)


class SharedWorkTest(Checks):
    def test_a_filters_shared_covariance_has_a_loop_of_its_own(self):
        args = self.normal((40, 25, 2), F64), np.array(0.5)
        self.assertAsJax(kalman, *args, in_axes=(0, None), eps=1024)
        shared, own = re.findall(
            r"kalman\(.*", jk.vmap(kalman, (0, None)).explain(*map(jnp.asarray, args))
        )
        self.assertNotIn("[40, ", shared)
        self.assertIn("[40, 25, 4]", own)

    def test_shared_work_needs_no_native_form(self):
        self.assertAsJax(
            lambda x, w: x * abs(jnp.fft.fft(w)),
            self.normal((9, 8), F64),
            self.normal(8, F64),
            in_axes=(0, None),
        )

    def test_closed_over_arrays_are_shared_whatever_their_shape(self):
        w, big = self.normal(3), jnp.asarray(self.normal((200, 3)))
        got = jk.vmap(jax.jit(lambda x: (x * w, big[x.astype(int)])))(
            np.arange(3, dtype=np.float32)
        )
        self.assertClose(got, (np.arange(3)[:, None] * w, big[:3]))


class FallbackTest(Checks):
    @parameterized.parameters(
        (lambda x: abs(jnp.fft.fft(x)), "fft"),
        (lambda x: x - lax.pmean(x, "items"), "collectives"),
    )
    def test_it_runs_as_jax_vmap_after_one_warning(self, function, cause):
        x, mapped = self.normal((5, 4), F64), jk.vmap(function, axis_name="items")
        with self.assertRaisesRegex(NotImplementedError, cause):
            mapped(x)
        self.assertRegex(mapped.explain(x), f"cannot run .*, because .*{cause}")
        with jk.backend("auto"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = [harness.with_gradients(mapped, [x]) for _ in range(2)][1]
        want = harness.with_gradients(jax.vmap(function, axis_name="items"), [x])
        self.assertClose(got, want, scale=1)
        (warning,) = caught
        self.assertRegex(str(warning.message), rf"{cause}.*vmap_test.py:\d+")

    def test_python_may_test_a_shared_array_outside_jit(self):
        self.use("auto")
        with self.assertWarnsRegex(jk.FallbackWarning, "concrete"):
            got = jk.vmap(lambda x, w: x if w.sum() > 0 else -x, (0, None))(
                np.ones(2), -jnp.ones(3)
            )
        self.assertSame(got, [-1, -1])


def rotate(q, v, scale=1):
    return scale * (v + 2 * jnp.cross(q[1:], jnp.cross(q[1:], v) + q[0] * v))


class VectorizeTest(Checks):
    def test_core_dimensions_broadcasting_and_exclusions(self):
        args = self.normal((6, 1, 4), F64), self.normal((35, 3), F64)

        def function(vectorize):
            rotated = vectorize(rotate, excluded={2}, signature="(4),(3)->(3)")
            return lambda q, v: vectorize(jnp.hypot)(rotated(q, v, 2), v)

        got, want = (
            harness.with_gradients(function(f), args) for f in (jk.vectorize, jnp.vectorize)
        )
        self.assertClose(got, want, 64, harness.typical(want))
        self.assertEqual(harness.kernel_calls(function(jk.vectorize), *args), 2)

    def test_a_wrong_core_shape(self):
        with self.assertRaisesRegex(ValueError, "inconsistent size for core dimension"):
            jk.vectorize(jnp.dot, signature="(n),(n)->()")(np.ones((2, 3)), np.ones(4))


if __name__ == "__main__":
    absltest.main()
