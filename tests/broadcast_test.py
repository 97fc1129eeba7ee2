"""Shapes: every broadcast pattern, forwards and summed back, and the memory that a call takes."""

import itertools
import os
import unittest

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkern as jk

PATTERNS = [
    ((), ()),
    ((1,), (1, 1)),
    ((100003,), ()),
    ((301, 257), (257,)),
    ((301, 257), (301, 1)),
    ((301, 1), (1, 257)),
    ((20011, 3), (3,)),
    ((20011, 3), (20011, 1)),
    ((2, 70001), (70001,)),
    ((70, 9001), (70, 1)),
    ((3001, 3, 1), (3001, 1, 3)),
    ((33, 5, 600), (33, 1, 600)),
    ((40, 50, 30), (1, 50, 1)),
    ((2, 1, 3, 1, 2, 1, 3, 1, 5), (3, 1, 2, 1, 4, 1, 2, 1)),
    ((0, 3), (3,)),
]


def summed(full, like):
    full = full.sum(tuple(range(full.ndim - like.ndim)))
    return full.sum(tuple(d for d, n in enumerate(like.shape) if n == 1), keepdims=True)


class BroadcastTest(harness.TestCase):
    def check(self, left, right, dtype, eps):
        args = self.normal(left, dtype), self.normal(right, dtype)
        product, slopes = harness.with_gradients(jk.multiply, args)
        x, y = map(harness.exact, args)
        self.assertClose(product, x * y, eps)
        weights = harness.cotangent(product.shape)
        for got, own, other in zip(slopes, (x, y), (y, x), strict=True):
            want = summed(weights * other, own)
            # The terms of a sum over a broadcast axis cancel.
            terms = np.minimum(summed(abs(weights * other), own), harness.typical(want))
            self.assertClose(got, want, eps, scale=terms)

    @harness.sweep(
        harness.product(pattern=PATTERNS, backend=harness.BACKENDS),
        quick=lambda pattern, backend: backend == "native" or pattern in PATTERNS[1::4],
    )
    def test_patterns(self, pattern, backend):
        self.use(backend)
        self.check(*pattern, np.float32, eps=32)

    @parameterized.parameters(
        (jnp.float16, 0.51), (jnp.bfloat16, 0.51), (np.float64, 32), (np.complex128, 32)
    )
    def test_patterns_in_other_types(self, dtype, eps):
        for pattern in PATTERNS[2:11]:
            self.check(*pattern, dtype, eps)

    @parameterized.parameters("bool", "int8", "int16", "int64")
    def test_patterns_of_integers(self, dtype):
        for pattern in PATTERNS:
            x, y = (self.rng.integers(-99, 99, shape).astype(dtype) for shape in pattern)
            self.assertSame(jk.bitwise_xor(x, y), x ^ y)

    @parameterized.parameters(np.float32, np.float64)
    def test_bits_do_not_depend_on_position(self, dtype):
        kernel = jk.elementwise(lambda x, y: jnp.exp(x) * jnp.sin(y) + jnp.abs(x) ** y)
        x, y = self.normal(70, dtype), self.normal(70, dtype)
        whole = np.asarray(kernel(x, y))
        for start, stop in itertools.pairwise([0, 1, 4, 19, 35, 70]):
            self.assertSame(kernel(x[start:stop], y[start:stop]), whole[start:stop])
        self.assertSame(np.diag(kernel(x[:, None], y)), whole)

    def test_costly_work_on_scalars(self):
        kernel = jk.elementwise(lambda x, beta, t: x / (1 - beta**t))
        x = self.normal((7, 100), np.float64)
        self.assertClose(kernel(x, 0.9, 3.0), x / (1 - 0.9**3))

    @harness.compiled_only
    def test_nothing_is_expanded(self):
        column, row = jnp.ones((1000, 1), "float32"), jnp.ones(1000, "float32")
        for function in [
            jk.squared_difference,
            jax.vmap(jk.squared_difference, (0, None)),
            lambda a, b: jk.layer_norm(a * jnp.ones(1000, "float32"), b, donate=True),
        ]:
            memory = jax.jit(function).lower(column, row).compile().memory_analysis()
            self.assertLess(memory.temp_size_in_bytes, 4096)

    def test_a_backward_pass_keeps_only_the_inputs_and_statistics(self):
        x, y = jnp.ones((50, 60)), jnp.ones(60)
        for function, statistics in ((jk.logaddexp, 0), (jk.layer_norm, 3 * len(x))):
            _, pullback = jax.vjp(function, x, y)
            kept = sum(leaf.size for leaf in jax.tree.leaves(pullback))
            self.assertLessEqual(kept, x.size + y.size + 1 + statistics)

    @unittest.skipUnless(os.environ.get("JAXKERN_TEST_HUGE"), "needs 5 GB; set JAXKERN_TEST_HUGE=1")
    def test_offsets_past_32_bits(self):
        x = jax.jit(lambda: jnp.ones((2**21 + 1, 2**10), "int8").at[-1, -1].set(5))()
        self.assertEqual(np.asarray(jk.add(x, np.int8(2)))[-1, -2:].tolist(), [3, 7])
        self.assertEqual(np.asarray(jk.rowwise(lambda x: x.max())(x))[-2:].tolist(), [1, 5])


if __name__ == "__main__":
    absltest.main()
