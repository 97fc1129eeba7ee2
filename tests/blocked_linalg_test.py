"""Decompositions of a matrix that runs alone, and of complex ones, beside SciPy's."""

import itertools

import forcing
import harness
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk


class BlockedTest(harness.TestCase):
    def alone(self, function, *args, form="group"):
        """The results for one matrix."""
        with forcing.forced(forcing.FORMS[form]) as record:
            results = jax.jit(jk.vmap(function))(*(x[None] for x in args))
        self.assertTrue(record.ran())
        return jax.tree.map(lambda y: np.asarray(y[0]), results)

    def positive(self, n, dtype=float):
        a = self.normal((n, n), float)
        return (a @ a.T / n + np.eye(n)).astype(dtype)

    @harness.sweep(
        harness.product(n=[9, 16, 17, 35, 256], dtype=["f4", "f8"], form=["group", "machine"]),
        quick=lambda n, dtype, form: (n, dtype, form) == (35, "f4", "group"),
    )
    def test_cholesky(self, n, dtype, form):
        a = self.positive(n, dtype)
        spoiled = np.where(np.tri(n, dtype=bool), a, np.nan)
        got = self.alone(
            lambda a: lax.linalg.cholesky(a, symmetrize_input=False), spoiled, form=form
        )
        self.assertClose(got, scipy.linalg.cholesky(harness.exact(a), lower=True), 32, 1)

    def test_a_pivot_that_is_not_positive_spoils_all_and_squares_are_exact(self):
        squares = np.diag(np.arange(1.0, 14) ** 2)
        bad = squares - 200 * np.diag(np.arange(13) == 11)
        got = self.alone(jnp.linalg.cholesky, np.stack([squares, bad]))
        self.assertSame(abs(got), [np.sqrt(squares), np.where(np.tri(13), np.nan, 0)])

    @harness.sweep(
        harness.product(
            shape=[(9, 9), (18, 18), (51, 51), (23, 10), (3, 21), (256, 256)],
            dtype=["f4", "f8", "c8", "c16"],
        ),
        quick=lambda shape, dtype: (shape, dtype) in [((51, 51), "f8"), ((23, 10), "c8")],
    )
    def test_lu(self, shape, dtype):
        a = self.normal(shape, dtype)
        packed, pivots, order = self.alone(lax.linalg.lu, a)
        count, packed = min(shape), harness.exact(packed)
        lower, upper = (
            np.tril(packed[:, :count], -1) + np.eye(shape[0], count),
            np.triu(packed[:count]),
        )
        error = abs(lower @ upper - a[order]) / (abs(lower) @ abs(upper))
        self.assertLess(error.max(), 16 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])

    def test_lu_takes_the_first_largest_pivot_and_skips_a_zero(self):
        a = np.eye(12)[self.rng.permutation(12)] + np.eye(12)[self.rng.permutation(12)]
        a[:, 5] = 0
        with self.assertWarns(scipy.linalg.LinAlgWarning):
            want = scipy.linalg.lu_factor(a)
        got = self.alone(jsl.lu_factor, a)
        for x, y in zip(got, want, strict=True):
            np.testing.assert_array_equal(x, y)

    @harness.sweep(
        harness.product(n=[9, 21], sides=[1, 2, 3, 17], dtype=["f8", "c8"], left=[False, True]),
        quick=lambda n, sides, dtype, left: (
            (n, dtype, sides, left) in [(21, "f8", 1, True), (9, "c8", 17, False)]
        ),
    )
    def test_triangular_solves(self, n, sides, dtype, left):
        a, b = (
            self.normal((n, n), dtype) / n + 2 * np.eye(n, dtype=dtype),
            self.normal((n, sides), dtype),
        )
        kinds = [
            (True, False, False),
            (False, False, True),
            (True, True, True),
            (False, True, False),
        ]

        def function(a, b):
            # The other triangle must not be read.
            halves = {
                x: jnp.where(np.tri(n, dtype=bool)[:: 2 * x - 1, :: 2 * x - 1], a, jnp.nan)
                for x in (0, 1)
            }
            return [
                lax.linalg.triangular_solve(
                    halves[lower], b if left else b.T, left_side=left, lower=lower,
                    transpose_a=turned, conjugate_a=turned, unit_diagonal=unit,
                )
                for lower, turned, unit in kinds
            ]  # fmt: skip

        for x, (lower, turned, unit) in zip(self.alone(function, a, b), kinds, strict=True):
            m = harness.exact(np.tril(a) if lower else np.triu(a))
            np.fill_diagonal(m, 1 if unit else m.diagonal())
            m = m.conj().T if turned else m
            self.assertClose(x if left else x.T, scipy.linalg.solve(m if left else m.T, b), 32, 1)

    @harness.sweep(
        harness.product(shape=[(9, 9), (21, 10), (6, 19), (70, 70)], mode=["reduced", "complete"]),
        quick=lambda shape, mode: (shape, mode) == ((21, 10), "complete"),
    )
    def test_qr(self, shape, mode):
        a = self.normal(shape, float)
        got = self.alone(lambda a: tuple(jnp.linalg.qr(a, mode)), a)
        self.assertClose(got, tuple(np.linalg.qr(a, mode)), 1024, 1)

    @harness.exhaustive
    def test_a_nan_spoils_no_earlier_column_of_q(self):
        a = self.normal((21, 10), float)
        want = np.linalg.qr(a[:, :6])[0]
        a[9, 6] = np.nan
        self.assertClose(self.alone(lambda a: jnp.linalg.qr(a)[0], a)[:, :6], want, 1024, 1)

    @harness.exhaustive
    def test_products_with_reflectors(self):
        a, c = self.normal((19, 10), float), self.normal((19, 18), float)
        (packed, taus), _ = scipy.linalg.qr(a, mode="raw")
        q, kinds = scipy.linalg.qr(a)[0], list(itertools.product((False, True), repeat=2))

        def function(packed, taus, c):
            return [
                lax.linalg.ormqr(packed, taus, c if left else c.T, left=left, transpose=turned)
                for left, turned in kinds
            ]

        factors = ((left, q.T if turned else q) for left, turned in kinds)
        want = [m @ c if left else c.T @ m for left, m in factors]
        self.assertClose(self.alone(function, packed, taus, c), want, 64, 1)

    def test_gradients_of_a_solve(self):
        def function(a, b):
            return jnp.linalg.solve(a, b), jnp.linalg.cholesky(a @ a.T)

        args = self.positive(11)[None], self.normal((1, 11), float)
        got = self.alone(
            lambda a, b: harness.with_gradients(function, (a, b)), *(x[0] for x in args)
        )
        self.assertClose(got, harness.with_gradients(function, [x[0] for x in args]), 256, 1)


class ComplexTest(harness.TestCase):
    @parameterized.parameters(("c8", 3), ("c16", 10))
    def test_a_frequency_response(self, dtype, n):
        a, b = self.normal((n, n), dtype).real, self.normal(n, dtype)
        frequencies = np.linspace(3, 9, 67).astype(a.dtype)
        with forcing.forced(forcing.FORMS["item_64"]):
            got = jk.vmap(lambda w: jnp.linalg.solve(1j * w * jnp.eye(n, dtype=dtype) - a, b))(
                frequencies
            )
        want = [scipy.linalg.solve(1j * float(w) * np.eye(n) - a, b) for w in frequencies]
        self.assertClose(got, np.array(want), 256, 1)

    def test_the_exponential_of_a_hamiltonian(self):
        h = self.normal((5, 3, 3), complex)
        h += h.conj().mT
        got = jk.vmap(lambda h: jsl.expm(-1j * h))(h)
        self.assertClose(got, scipy.linalg.expm(-1j * h), 64, 1)


if __name__ == "__main__":
    absltest.main()
