"""Inputs that numeric libraries get wrong, on every back end."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

INF, NAN, LOWEST = np.inf, np.nan, -(2**31)

ELEMENTWISE = [
    ("remainder", "float32", -4, 2, 0.0),
    ("remainder", "float32", 4, -2, -0.0),
    ("floor_divide", "float32", -0.0, 3, -0.0),
    ("floor_divide", "int32", 5, 0, 0),
    ("remainder", "int32", 5, 0, 0),
    ("floor_divide", "int32", LOWEST, -1, LOWEST),
    ("fmod", "float32", 1e10, 3, 1),
    ("floor_divide", "float32", INF, 3, NAN),
    ("floor_divide", "float32", 1, -INF, -1),
    ("floor_divide", "float64", 1, 0.1, 9),
    ("equal", "float32", NAN, NAN, False),
    ("not_equal", "float32", NAN, NAN, True),
    ("pow", "int32", 2, -1, 0),
    ("pow", "int32", -1, -3, -1),
    ("hypot", "float32", 3 * 2.0**100, 4 * 2.0**100, 5 * 2.0**100),
]


@parameterized.parameters(*harness.ALL_BACKENDS)
class CasesTest(harness.TestCase):
    def test_values_in_every_lane(self, backend):
        self.check_lanes(backend, [67])

    @harness.exhaustive
    def test_values_in_short_arrays(self, backend):
        self.check_lanes(backend, [1, 17])

    def check_lanes(self, backend, lengths):
        self.use(backend)
        for name, dtype, x, y, want in ELEMENTWISE:
            for length in lengths:
                # Row i has the case in position i, among ordinary values.
                here = np.eye(length, dtype=bool)
                got = getattr(jk, name)(*(np.where(here, v, 3).astype(dtype) for v in (x, y)))
                with self.subTest(name=name, x=x, y=y, length=length):
                    self.assertSame(np.diag(got), np.full(length, want))

    def test_operand_order_under_broadcast(self, backend):
        self.use(backend)
        self.assertSame(jk.subtract(np.float32([1]), np.float32([5, 7])), [-4, -6])

    def test_derivatives_of_guards(self, backend):
        self.use(backend)
        for name, x, y, want in [
            ("logaddexp", 1e10, 1e10, (0.5, 0.5)),
            ("logaddexp", -INF, -INF, (0, 0)),
            ("logaddexp", -INF, 0, (0, 1)),
            ("remainder", 4, -2, (1, 2)),
            ("hypot", 0, 0, (0, 0)),
            ("divide_no_nan", 1, 0, (0, 0)),
            ("xlogy", 0, 1, (0, 0)),
            ("pow", 0, 0, (0, 0)),
        ]:
            with self.subTest(name=name, x=x, y=y):
                got = jax.grad(getattr(jk, name), (0, 1))(np.float32(x), np.float32(y))
                np.testing.assert_array_equal(got, want)

    def test_zero_times_infinity(self, backend):
        self.use(backend)
        slope = jax.grad(lambda x: jk.pow(x, np.int32([0, 1, 2])).sum())
        self.assertSame(slope(np.float32(0)), 1)
        self.assertSame(jax.grad(slope)(np.float32(0)), 2)

    def test_integer_exponents(self, backend):
        self.use(backend)
        x, k = np.float32([3, -1.5, -1, -1, 0.1]), np.int32([2, 3, 2**24 + 1, -2, 2])
        if backend != "xla":
            self.assertSame(jk.pow(x, k), harness.exact(x) ** k)
        self.assertSame(jk.pow(x, 2), x * x)

    def test_a_fused_product_does_not_break_softmax(self, backend):
        self.use(backend)
        got = jax.jit(lambda x: jk.softmax(0.3 * x))(np.float32([3e10, 1e10, -2e10, 7e9]))
        self.assertSame(got, [1, 0, 0, 0])

    def test_infinite_logsumexp(self, backend):
        self.use(backend)
        x = np.float32([[INF, 2], [-INF, -INF], [NAN, INF]])
        self.assertSame(jk.logsumexp(x, -1), [INF, -INF, NAN])

    def test_empty_mass(self, backend):
        self.use(backend)
        np.testing.assert_array_equal(jax.grad(jk.logsumexp)(np.float32([-INF, -INF])), [0, 0])
        x, nothing = np.float32([1, NAN, 3]), np.zeros(3, bool)
        got = harness.with_gradients(lambda x: jk.softmax(x, where=nothing), [x])
        np.testing.assert_array_equal(jax.tree.leaves(got), np.zeros((2, 3)))

    def test_wide_accumulator(self, backend):
        self.use(backend)
        self.assertSame(jk.logsumexp(np.zeros(65536, np.float16)), np.log(65536))
        kernel = jk.rowwise(lambda x: jax.nn.logsumexp(x.astype(np.float32)).astype(x.dtype))
        self.assertSame(kernel(np.zeros(65536, np.float16)), np.log(65536))

    def test_small_log_probability(self, backend):
        self.use(backend)
        x, want = np.float32([0, -20]), np.log1p(np.exp(-20.0))
        self.assertUlp(jk.log_softmax(x)[0], -want, 4)
        self.assertUlp(jk.softmax_cross_entropy(x, 0), want, 4)

    def test_cancelling_variance(self, backend):
        self.use(backend)
        want = np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25 + 1e-5)
        self.assertUlp(jk.layer_norm(np.float32([40000, 40001, 40002, 40003])), want, 4)

    def test_half_types_round_once(self, backend):
        self.use(backend)
        kernel = jk.elementwise(lambda x, y: (x + y) - x)
        for dtype in (jnp.float16, jnp.bfloat16):
            self.assertSame(kernel(np.array(4096, dtype), np.array(1, dtype)), 1)

    def test_nothing_traps(self, backend):
        self.use(backend)
        kernel = jk.elementwise(lambda x, y: (lax.div(x, y), lax.rem(x, y), x << y, x >> y))
        got = kernel(np.int32([5, LOWEST, -8]), np.int32([0, -1, 40]))
        self.assertSame(got, [[-1, LOWEST, 0], [5, 0, -8], [5, 0, 0], [5, -1, -1]])
        to_integers = jk.elementwise(lambda x: (x.astype("int32"), x.astype("uint8")))
        signed, unsigned = to_integers(np.float32([NAN, INF, -INF, 3e9, -1.5]))
        self.assertSame(signed, [0, 2**31 - 1, LOWEST, 2**31 - 1, -1])
        self.assertSame(unsigned, [0, 255, 0, 255, 0])


class ContractionTest(harness.TestCase):
    def test_a_product_is_rounded_before_it_is_added(self):
        x = np.full(33, 1 + 2.0**-12, np.float32)
        self.assertSame(jk.elementwise(lambda a, b, c: a * b + c)(x, x, -(x * x)), np.zeros(33))


if __name__ == "__main__":
    absltest.main()
