"""The comparisons that the other tests rest on reject what they should."""

import harness
import jax.numpy as jnp
import numpy as np
import scipy.special
from absl.testing import absltest, parameterized

EPS = float(np.finfo(np.float32).eps)


class CloseTest(harness.TestCase):
    def assertRejected(self, *args, **options):
        with self.assertRaisesRegex(AssertionError, "wrong"):
            self.assertClose(*args, **options)

    @parameterized.parameters(0, 1)
    def test_a_softmax_without_its_small_entries_is_rejected(self, scale):
        want = scipy.special.softmax(2 * self.normal((67, 101), np.float64), -1)
        got = want.astype(jnp.bfloat16)
        self.assertClose(got, want, eps=0.51, scale=scale)
        got[want < np.quantile(want, 0.41)] = 0
        self.assertRejected(got, want, eps=0.51, scale=scale)

    def test_a_large_element_does_not_excuse_a_small_one(self):
        want = np.array([1e6, 1])
        self.assertClose(np.float32(want * (1 + 15 * EPS)), want)
        self.assertRejected(np.float32([1e6, 1 + 17 * EPS]), want)

    def test_a_scale_applies_only_where_it_is_given(self):
        got, want = np.float32([8 * EPS, 8 * EPS]), np.zeros(2)
        self.assertRejected(got, want)
        self.assertClose(got, want, scale=1)
        self.assertRejected(got, want, scale=0.25)
        self.assertRejected(got, want, scale=np.array([1, 0]))
        self.assertClose([got, 2 * got], [want, want], scale=[0.5, 1])
        self.assertRejected([got, 2 * got], [want, want], scale=[1, 0.5])

    def test_special_values_match_only_themselves(self):
        values = np.float32([1, np.inf, -np.inf, np.nan])
        self.assertClose(values, values)
        for shift in (1, 2, 3):
            for got, want in zip(values, np.roll(values, shift), strict=True):
                self.assertRejected(got, want, scale=1)

    def test_only_a_subnormal_may_flush(self):
        self.assertClose(np.float32(0), 1e-38)
        self.assertRejected(np.float32(0), 2e-38)
        self.assertRejected(np.float16(0), 1e-6, eps=0.51)


class SweepTest(absltest.TestCase):
    def test_every_case_is_a_test_and_only_the_quick_ones_are_unmarked(self):
        seen = []

        class Swept:
            @harness.sweep(harness.product(n=[1, -1], kind="ab"), quick=lambda n, kind: n == 1)
            def test(self, n, kind):
                seen.append((n, kind))

        tests = {name: test for name, test in vars(Swept).items() if name.startswith("test")}
        for test in tests.values():
            test(Swept())
        self.assertEqual(seen, [(1, "a"), (1, "b"), (-1, "a"), (-1, "b")])
        marked = [name for name, test in tests.items() if hasattr(test, "is_exhaustive")]
        self.assertEqual(marked, ["test_-1_a", "test_-1_b"])


if __name__ == "__main__":
    absltest.main()
