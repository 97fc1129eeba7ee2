"""The row built-ins, on each way that the back ends cut rows up."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import op_table
import scipy.special
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

OPS = {op.name: op for op in op_table.ROWS}
LAYOUTS = [
    ((37, 301), -1),  # Along the row, with a tail.
    ((1003, 10), -1),  # Short rows, one in each lane.
    ((70, 3), 1),
    ((2, 5), -1),  # Too few rows to fill the lanes.
    ((9, 1), -1),
    ((70001,), 0),  # One row, split over threads.
    ((3, 66000), -1),
    ((130, 75), 0),  # A leading axis.
    ((2100, 19), 0),  # A long leading axis, split.
    ((300, 3), 0),  # A leading axis with a narrow inner one.
    ((5, 11, 40), 1),
    ((6, 7, 20), (1, 2)),
    ((6, 18, 5), (0, -1)),
]

OTHER_DTYPES = ["float16", "bfloat16", "float64"]


def gradient_terms(gradients, axis, own=0):
    """The size of the terms that cancel in each gradient, but never past its largest element.

    An element's are the rest of its row, or its `own`. A weight's are summed over all rows.
    """
    by_x, *by_weights = (abs(harness.exact(x)) for x in gradients)
    terms = np.clip(own, by_x.max(axis, keepdims=True), by_x.max())
    return [terms, *harness.typical(by_weights)]


def takes_turn(name, case, cases):
    """Deals the cases out to the ops, so that the default run has each case and each op."""
    count = min(len(OPS), len(cases))
    return list(OPS).index(name) % count == cases.index(case) % count


class RowsTest(harness.TestCase):
    def check(self, name, shape, axis, dtype, eps):
        op = OPS[name]
        args = op_table.row_arguments(op, self.rng, shape, axis, dtype)
        floats = [i for i, x in enumerate(args) if x.dtype.kind != "i"]
        function = functools.partial(getattr(jk, name), axis=axis)
        result, gradients = harness.with_gradients(function, args, floats)
        self.assertEqual([x.dtype for x in (result, *gradients)], [dtype] * (1 + len(floats)))
        exact = list(map(harness.exact, args))
        # In float64, the reference would lose more digits than the kernel does.
        wide = [
            x.astype(np.longdouble) if x.dtype == np.float64 else harness.exact(x) for x in args
        ]
        want = op.reference(*wide, axis)
        self.assertClose(result, want, eps, scale=harness.typical(want) if op.cancels else 0)
        if shape[-1] > 1:
            _, want = harness.with_gradients(lambda *a: op.formula(*a, axis), exact, floats)
            # A cotangent of up to 2, times a probability or over a spread of about 2. These cancel
            # to nearly nothing in a row that one element dominates, and in a norm's short row.
            own = 1 if "weight" in op.extra else 2 * scipy.special.softmax(exact[0], axis)
            self.assertClose(gradients, want, eps, scale=gradient_terms(want, axis, own))

    @harness.sweep(
        harness.product(name=OPS, layout=LAYOUTS, backend=harness.BACKENDS),
        quick=lambda name, layout, backend: takes_turn(name, layout, LAYOUTS),
    )
    def test_layouts(self, name, layout, backend):
        self.use(backend)
        self.check(name, *layout, jnp.dtype("float32"), eps=16)

    @harness.sweep(
        harness.product(name=OPS, dtype=OTHER_DTYPES, backend=harness.BACKENDS),
        quick=lambda name, dtype, backend: takes_turn(
            name, (dtype, backend), list(itertools.product(OTHER_DTYPES, harness.BACKENDS))
        ),
    )
    def test_dtypes(self, name, dtype, backend):
        self.use(backend)
        for shape in [(67, 101), (67, 10)][: 2 if backend == "native" else 1]:
            # A half type is rounded once, so it is within half a step.
            self.check(name, shape, -1, jnp.dtype(dtype), eps=16 if dtype == "float64" else 0.51)

    @harness.sweep(
        harness.product(name=["softmax", "log_softmax", "logsumexp"], backend=harness.BACKENDS),
        quick=lambda name, backend: backend == "native" or name == "softmax",
    )
    def test_masks(self, name, backend):
        self.use(backend)
        x, mask = self.normal((4, 9, 70)), self.rng.random((4, 1, 70)) < 0.6
        function = functools.partial(getattr(jk, name), axis=-1, where=mask)
        got = harness.with_gradients(function, [np.where(mask, x, np.float32("nan"))])
        self.assertClose(got[0], OPS[name].reference(np.where(mask, harness.exact(x), -np.inf), -1))
        formula = functools.partial(OPS[name].formula, axis=-1, where=mask)
        _, want = harness.with_gradients(formula, [harness.exact(x)])
        self.assertClose(got[1], want, scale=gradient_terms(want, -1))

    @harness.sweep(harness.product(name=OPS), quick=lambda name: name in ("softmax", "layer_norm"))
    def test_second_derivatives(self, name):
        op = OPS[name]
        x, *extra = op_table.row_arguments(op, self.rng, (2, 6), -1, "float64")

        def hessian(function):
            return jax.jit(jax.hessian(lambda x: jnp.sin(function(x, *extra, axis=-1)).sum()))(x)

        want = hessian(op.formula)
        # Each entry sums terms of either sign over the row.
        self.assertClose(hessian(getattr(jk, name)), want, eps=64, scale=harness.typical(want))

    @parameterized.parameters(*OPS)
    def test_the_backward_pass_is_one_kernel(self, name):
        x, *extra = op_table.row_arguments(OPS[name], self.rng, (8, 64), -1, "float32")
        function = functools.partial(getattr(jk, name), axis=-1)
        floats = (0, *(i for i, a in enumerate(extra, 1) if a.dtype.kind == "f"))
        gradient = jax.grad(lambda *args: function(*args).sum(), floats)
        # Only a kernel that gives a row runs forwards too, for its statistics.
        gives_row = function(x, *extra).shape == x.shape
        self.assertEqual(harness.kernel_calls(gradient, x, *extra), 1 + gives_row)

    @parameterized.parameters(*harness.BACKENDS)
    def test_labels_out_of_range(self, backend):
        self.use(backend)
        x, labels = self.normal((4, 5)), np.int64([-1, 5, 2**32 + 1, 2])
        loss, (gradient,) = harness.with_gradients(jk.softmax_cross_entropy, [x, labels], [0])
        np.testing.assert_array_equal(np.isnan(loss), [True, True, True, False])
        np.testing.assert_array_equal(gradient[:3], 0)

    def test_empty(self):
        for name in ("softmax", "log_softmax", "layer_norm", "rms_norm"):
            for shape in [(0, 5), (5, 0)]:
                got = harness.with_gradients(getattr(jk, name), [np.zeros(shape, np.float32)])
                self.assertEqual([x.shape for x in jax.tree.leaves(got)], [shape, shape])
        self.assertSame(jk.logsumexp(np.zeros((2, 0)), -1), [-np.inf, -np.inf])
        self.assertSame(jk.softmax_cross_entropy(np.zeros((1, 0)), np.int32([0])), [np.nan])
        by_weight = jax.grad(lambda w: jk.rms_norm(np.zeros((0, 3)), w).sum())
        self.assertSame(by_weight(np.ones(3)), np.zeros(3))

    def test_logsumexp_axes(self):
        x = self.normal((3, 4, 5))
        for axis, keepdims in [
            (None, False),
            (None, True),
            ((0, 2), True),
            (1, False),
            ((), False),
        ]:
            want = scipy.special.logsumexp(harness.exact(x), axis, keepdims=keepdims)
            self.assertClose(jk.logsumexp(x, axis, keepdims=keepdims), want)
        self.assertSame(jk.logsumexp(2.0), 2.0)

    def test_optional_and_mixed_weights(self):
        x, weight = self.normal((5, 33), jnp.bfloat16), self.normal(33)
        exact, ones = harness.exact(x), np.ones(33)
        reference = OPS["layer_norm"].reference
        self.assertClose(jk.layer_norm(x), reference(exact, ones, 0 * ones, -1), eps=0.51)
        got = jk.layer_norm(x, bias=weight)
        self.assertEqual(got.dtype, np.float32)
        # The bias cancels a normalised value, which is about 1.
        self.assertClose(got, reference(exact, ones, weight, -1), scale=1)
        self.assertClose(jk.softmax(np.int32([1, 2])), scipy.special.softmax([1.0, 2.0]))

    def test_a_long_sum_stays_accurate(self):
        x = np.full(2**24, 0.1, np.float32)
        self.assertUlp(jk.rowwise(lambda x: x.sum())(x), 2**24 * float(x[0]), 8)
        slope = jax.grad(lambda s: jk.multiply(x, s).sum())(np.float32(1))
        self.assertUlp(slope, 2**24 * float(x[0]), 8)
        slopes = jax.grad(lambda w: jk.multiply(x.reshape(-1, 256), w).sum())(x[:256])
        self.assertUlp(slopes, np.full(256, 2**16 * float(x[0])), 8)


@parameterized.parameters(*harness.BACKENDS)
class RowKernelTest(harness.TestCase):
    def check(self, function, *args, argnums=None):
        got = harness.with_gradients(jk.rowwise(function), args, argnums)
        exact = list(map(harness.exact, args))
        want = harness.with_gradients(jax.vmap(function), exact, argnums)
        # A sum over the row has terms of either sign.
        self.assertClose(got, want, eps=32, scale=harness.typical(want))

    def test_functions_of_jax_nn(self, backend):
        self.use(backend)
        self.check(
            lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x), jax.nn.standardize(x), jnp.var(x)),
            self.normal((7, 83)),
        )

    def test_reductions(self, backend):
        self.use(backend)

        def function(x):
            position = jnp.arange(len(x), dtype=jnp.int32)
            flags = jnp.any(x > 2), jnp.all(x > -2), jnp.argmax(x), jnp.sum(position * (x > 0))
            return x.max() - x.min(), x @ x, *(flag.astype(x.dtype) for flag in flags)

        for shape in [(7, 83), (41, 5)]:
            self.check(function, self.normal(shape))

    def test_nan_wins_a_reduction(self, backend):
        self.use(backend)
        x = np.where(np.eye(70), np.float32("nan"), self.normal((70, 70)))
        self.assertSame(jk.rowwise(lambda x: (x.max(), x.min()))(x), np.full((2, 70), np.nan))

    def test_one_value_for_each_row(self, backend):
        self.use(backend)
        args = self.normal((40, 9)), self.normal((40, 1)), self.rng.integers(9, size=(40, 1))
        self.check(lambda x, s, i: (x * s - x[i[0]], x[2] * s), *args, argnums=[0, 1])
        self.check(lambda x, s, i: (x[i] * s, x.at[i + 4].add(s) ** 2), *args, argnums=[0, 1])

    def test_kernels_inside(self, backend):
        self.use(backend)
        x, y = self.normal((5, 70)), self.normal((5, 70))
        kernel = jk.rowwise(lambda x, y: jk.softmax(jk.logaddexp(x, y.mean())))

        def plain(x, y):
            return jax.nn.softmax(jnp.logaddexp(x, y.mean(-1, keepdims=True)))

        got, want = (harness.with_gradients(f, [x, y]) for f in (kernel, plain))
        self.assertClose(got[0], want[0])
        self.assertClose(got[1], want[1], scale=gradient_terms(want[1], -1))
        if backend == "native":
            self.assertEqual(harness.kernel_calls(kernel, x, y), 1)

    def test_a_closed_over_row_is_an_operand(self, backend):
        self.use(backend)
        x, weight = self.normal((20, 6)), self.normal(20)
        got = jax.grad(lambda w: jk.rowwise(lambda x: jnp.sum(x * w))(x, axis=0).sum())(weight)
        # Terms of about 1 cancel.
        self.assertClose(got, harness.exact(x).sum(1), scale=1)


class StatisticsTest(harness.TestCase):
    def passes(self, function, x):
        """Of the kernel that gives the gradient."""
        text = jk.explain(jax.value_and_grad(lambda x: (function(x) ** 2).sum()), jnp.asarray(x))
        return text.split("The source of kernel")[-1].count("row.reduce")

    @harness.cpu_only
    def test_a_gradient_reuses_the_totals_of_its_value(self):
        for function in (jk.softmax, jk.layer_norm, jk.rms_norm):
            self.assertEqual(self.passes(function, self.normal((3, 50))), 1)

    def test_a_gradient_that_looks_for_the_peak_finds_it_by_itself(self):
        def function(row):
            return jnp.sin(row) / jnp.sin(row).max() + (row * row).sum()

        x = self.normal((3, 50), np.float64)
        got, want = (harness.with_gradients(f(function), [x]) for f in (jk.rowwise, jax.vmap))
        self.assertClose(got, want, scale=harness.typical(want))
        self.assertEqual(
            jk.explain(jax.jacfwd(jk.rowwise(function)), jnp.asarray(x)).count(" -> "), 1
        )

    @parameterized.parameters("native", "xla")
    def test_a_row_that_is_compared_with_its_own_total(self, backend):
        def function(row):
            y = row * lax.rsqrt(row @ row)
            peak = jnp.where(y >= y.max(), y, 0)
            return jnp.where(peak >= peak.sum(), peak, 0)

        self.use(backend)
        x, w = self.normal((2, 64, 1003))
        got, want = (jax.jvp(f(function), [x], [w])[1] for f in (jk.rowwise, jax.vmap))
        self.assertClose(got, want, scale=0.1)

    @parameterized.product(rows=[32, 33, 70], columns=[256, 257])
    def test_a_leading_axis_whose_lines_would_share_a_cache_set(self, rows, columns):
        x, weight = self.normal((rows, columns)), self.normal(rows)
        got = harness.with_gradients(lambda x, w: jk.rms_norm(x, w, axis=0), [x, weight])
        with jk.backend("xla"):
            want = harness.with_gradients(lambda x, w: jk.rms_norm(x, w, axis=0), [x, weight])
        self.assertClose(got, want, 64, harness.typical(want))


if __name__ == "__main__":
    absltest.main()
