"""Linear algebra inside jk.vmap: values, gradients, backward error and bad input.

Each kernel takes seconds to compile, so a test gives one kernel a batch of many kinds of matrix.
"""

import itertools

import harness
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
from absl.testing import absltest, parameterized
from jax import lax
from jax.scipy.stats import multivariate_normal

import jaxkern as jk
from jaxkern.maths.linalg import REFUSALS

F32, F64 = np.float32, np.float64
# Not a whole number of vectors, so some lanes are idle.
ITEMS = 19


def transposed(x):
    return np.swapaxes(x, -1, -2)


def largest(x):
    """Of each item."""
    return np.abs(x).reshape(len(x), -1).max(axis=1, initial=0)


def largest_of_each_item(x):
    sizes = np.nan_to_num(abs(harness.exact(x)), posinf=0)
    return sizes.max(tuple(range(1, x.ndim)), keepdims=True, initial=0)


def on_cpu(function, *args):
    """There JAX calls LAPACK. On a GPU it chooses other pivots, and other signs."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*jax.device_get(args)))


class LinalgTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.numpy_dtype_promotion("strict"))

    def orthogonal(self, n):
        return scipy.linalg.qr(self.normal((n, n), F64))[0]

    def with_spectrum(self, values, shape, symmetric=False):
        u = self.orthogonal(shape[0])[:, : len(values)]
        v = u if symmetric else self.orthogonal(shape[1])[:, : len(values)]
        return (u * values) @ v.T

    def conditioned(self, shape, dtype, condition, symmetric=False):
        """Matrices whose condition numbers rise from 2 to `condition`."""
        spectra = (np.geomspace(1, 1 / c, min(shape)) for c in np.geomspace(2, condition, ITEMS))
        return np.array([self.with_spectrum(s, shape, symmetric) for s in spectra], dtype)

    def ill_conditioned(self, shape, dtype, symmetric=False):
        return self.conditioned(shape, dtype, 0.01 / np.finfo(dtype).eps, symmetric)

    def awkward(self, shape, dtype, symmetric=False):
        """Ill-conditioned, rank-deficient, clustered, graded, huge and tiny matrices."""
        info, rank = np.finfo(dtype), min(shape)
        steps = np.arange(rank)
        spectra = [steps == 0, steps < rank - 1, steps % 2 + 1, 1 + steps * info.eps, (-1) ** steps]
        plain = self.with_spectrum(self.normal(rank, F64), shape, symmetric)
        grades = np.outer(*(np.geomspace(1, info.eps, n) for n in shape))
        scales = [grades, grades[::-1, ::-1], float(info.max) / 64, float(info.tiny / info.eps**2)]
        special = [
            *(self.with_spectrum(s, shape, symmetric) for s in spectra),
            *(plain * scale for scale in scales),
            *(make(shape) for make in (np.zeros, np.ones)),
            -np.eye(*shape),
        ]
        return np.concatenate([self.ill_conditioned(shape, dtype, symmetric), special], dtype=dtype)

    def spoiled(self, value):
        """A positive definite 3 x 3 matrix, with `value` at each place and its mirror in turn."""
        places = list(zip(*np.tril_indices(3), strict=True))
        a = np.tile(F32([[4, 1, 2], [1, 5, 1], [2, 1, 6]]), (len(places), 1, 1))
        for item, (i, j) in zip(a, places, strict=True):
            item[i, j] = item[j, i] = value
        return a

    def run_exact(self, function, *args):
        """The kernel's results in float64."""
        return jax.tree.map(lambda x: harness.exact(np.asarray(x)), jk.vmap(function)(*args))

    def assertLikeJax(self, function, *args, eps=64):
        got, want = jk.vmap(function)(*args), on_cpu(jax.jit(jax.vmap(function)), *args)
        self.assertEqual(jax.tree.map(jnp.result_type, got), jax.tree.map(jnp.result_type, want))
        # A decomposition's error is small beside the whole matrix, not beside each entry.
        self.assertClose(got, want, eps, jax.tree.map(largest_of_each_item, want))

    def assertSmall(self, error, scale, dtype, eps):
        """Each item's error is within `eps` roundings of that item's scale."""
        bound = eps * float(np.finfo(dtype).eps) * scale
        np.testing.assert_array_less(largest(error), np.nextafter(bound, np.inf))

    def assertOrthonormal(self, q, dtype):
        self.assertSmall(transposed(q) @ q - np.eye(q.shape[2]), 1, dtype, 4 + 3 * q.shape[1])

    @parameterized.parameters((1, F32), (3, F32), (4, F64), (9, F64), (16, F32))
    def test_solve_has_a_small_backward_error(self, n, dtype):
        a, b = self.ill_conditioned((n, n), dtype), self.normal((ITEMS, n, 2), dtype)
        x = self.run_exact(jnp.linalg.solve, a, b)
        self.assertSmall(F64(a) @ x - b, largest(a) * largest(x), dtype, 2 * n)
        want = scipy.linalg.solve(F64(a), F64(b))
        self.assertSmall(x - want, np.linalg.cond(F64(a)) * largest(want), dtype, 2 * n)

    @parameterized.parameters((2, F64), (5, F32))
    def test_inverse_and_determinants(self, n, dtype):
        def function(a):
            by_qr = jnp.linalg.slogdet(a, method="qr")
            return jnp.linalg.inv(a), jnp.linalg.det(a), jnp.linalg.slogdet(a), by_qr

        self.assertLikeJax(function, self.conditioned((n, n), dtype, 10))

    def test_lu_of_rectangles(self):
        def function(a):
            factors = lax.linalg.lu(a)
            return factors, lax.linalg.lu(a.T), lax.linalg.lu_pivots_to_permutation(factors[1], 7)

        self.assertLikeJax(function, self.normal((ITEMS, 5, 3)))

    def test_lu_takes_the_first_largest_pivot_and_skips_a_zero(self):
        # Elimination is exact on these, and most have a tie or are singular.
        a = F32(list(itertools.product((-1, 0, 1), repeat=9))).reshape(-1, 3, 3)
        self.assertLikeJax(lax.linalg.lu, a, eps=0)

    @parameterized.parameters((1, F64), (4, F32), (16, F64))
    def test_cholesky_has_a_small_backward_error(self, n, dtype):
        def function(a, b):
            factor = jnp.linalg.cholesky(a)
            return factor, jsl.cho_solve((factor, True), b)

        a, b = self.ill_conditioned((n, n), dtype, True), self.normal((ITEMS, n, 1), dtype)
        factor, x = self.run_exact(function, a, b)
        np.testing.assert_array_equal(factor, np.tril(factor))
        self.assertSmall(factor @ transposed(factor) - a, largest(a), dtype, 2 + n)
        self.assertSmall(F64(a) @ x - b, largest(a) * largest(x), dtype, 2 + 2 * n)

    def test_every_kind_of_triangular_solve(self):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        kinds = [
            dict(zip(names, x, strict=True)) for x in itertools.product((False, True), repeat=4)
        ]

        def function(a, b):
            return [
                lax.linalg.triangular_solve(a, b if k["left_side"] else b.T, **k) for k in kinds
            ]

        a = self.normal((ITEMS, 3, 3)) + 5 * np.eye(3, dtype=F32)
        self.assertLikeJax(function, a, self.normal((ITEMS, 3, 2)))

    @parameterized.parameters(((3, 3), F32), ((5, 2), F64), ((16, 12), F32))
    def test_qr_has_a_small_backward_error(self, shape, dtype):
        a = self.awkward(shape, dtype)
        q, r = self.run_exact(lambda a: jnp.linalg.qr(a, mode="complete"), a)
        self.assertOrthonormal(q, dtype)
        np.testing.assert_array_equal(r, np.triu(r))
        self.assertSmall(q @ r - a, largest(a), dtype, 4 + 2 * shape[0])

    def test_qr_has_the_signs_and_layout_of_lapack(self):
        def function(a, c):
            packed, taus = jnp.linalg.qr(a, mode="raw")
            products = [
                lax.linalg.ormqr(packed.T, taus, c if left else c.T, left=left, transpose=transpose)
                for left, transpose in itertools.product((False, True), repeat=2)
            ]
            partial = lax.linalg.householder_product(packed.T, taus[:2])
            return jnp.linalg.qr(a), jnp.linalg.qr(a.T), packed, taus, partial, products

        a = self.conditioned((4, 3), F32, 10)
        a[0], a[1], a[2, 0, 0], a[3, 0, 0] = np.triu(a[0]), 0, 0.0, -0.0
        self.assertLikeJax(function, a, self.normal((ITEMS, 4, 2)))

    @parameterized.parameters((1, F32), (2, F64), (3, F32), (7, F64), (16, F32))
    def test_eigh_has_a_small_backward_error(self, n, dtype):
        a = self.awkward((n, n), dtype, symmetric=True)
        a = np.tril(a) + transposed(np.tril(a, -1))
        values, vectors = self.run_exact(jnp.linalg.eigh, a)
        want = np.array([scipy.linalg.eigvalsh(x) for x in F64(a)])
        self.assertOrthonormal(vectors, dtype)
        self.assertSmall(values - want, largest(want), dtype, 4 + 2 * n)
        self.assertSmall(F64(a) @ vectors - vectors * values[:, None], largest(want), dtype, 4 + n)

    def test_eigh_reads_one_triangle_and_keeps_a_small_block(self):
        a = F32([[[1e12, 0, 0], [np.nan, 2, 1], [np.nan, np.nan, 2]]] * 2)
        values = jk.vmap(lambda a: lax.linalg.eigh(a, lower=False, symmetrize_input=False)[1])(a)
        np.testing.assert_allclose(values, [[1, 3, 1e12]] * 2, rtol=1e-6)

    @parameterized.parameters(
        ((3, 1), F32, True),
        ((3, 3), F32, True),
        ((2, 5), F64, True),
        ((7, 4), F64, False),
        ((16, 16), F32, False),
    )
    def test_svd_has_a_small_backward_error(self, shape, dtype, full):
        a, rank = self.awkward(shape, dtype), min(shape)
        u, values, vt = self.run_exact(lambda a: jnp.linalg.svd(a, full_matrices=full), a)
        want = np.array([scipy.linalg.svdvals(x) for x in F64(a)])
        self.assertEqual((u.shape[2], vt.shape[1]), shape if full else (rank, rank))
        self.assertOrthonormal(u, dtype)
        self.assertOrthonormal(transposed(vt), dtype)
        eps = 4 + 2 * max(shape)
        self.assertSmall(values - want, largest(want), dtype, eps)
        product = (u[:, :, :rank] * values[:, None]) @ vt[:, :rank]
        self.assertSmall(product - a, largest(want), dtype, eps)

    def far_apart(self, dtype):
        """Symmetric matrices in every order of rows, and their eigenvalues, each to its last digit.

        Each has a diagonal, a block of two, or is graded, over nearly all the range of the type.
        """
        matrices, values, block = [], [], F64([[2, 1], [1, 2]])
        for share in (0.22, 0.53, 0.85):
            big = float(np.finfo(dtype).max) ** share
            roots, small = np.sqrt([big, 1, 1 / big]), 1 / big
            # So steeply graded, its eigenvalues are the pivots of elimination.
            graded = roots[:, None] * [[4, 2, 2], [2, 3, 2], [2, 2, 3]] * roots
            found = [
                (np.diag([big, small, 1]), [small, 1, big]),
                (scipy.linalg.block_diag(big, small * block), [small, 3 * small, big]),
                (scipy.linalg.block_diag(small, big * block), [small, big, 3 * big]),
                (graded, [1.5 * small, 2, 4 * big]),
            ]
            for (a, want), order in itertools.product(found, itertools.permutations(range(3))):
                matrices.append(a[np.ix_(order, order)])
                values.append(want)
        return np.array(matrices, dtype), np.array(values)

    @parameterized.parameters(F32, F64)
    def test_small_eigenvalues_and_singular_values_beside_large_ones(self, dtype):
        a, want = self.far_apart(dtype)
        got = jk.vmap(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)[::-1]))(a)
        self.assertClose(got, (want, want), eps=32)

    @parameterized.parameters(F32, F64)
    def test_singular_values_of_graded_rows_and_columns(self, dtype):
        """They are the grades times the diagonal of R, in the QR of the columns, longest first."""
        big = float(np.finfo(dtype).max) ** 0.53
        grades, plain = F64([big, 1, 1 / big]), self.conditioned((4, 3), F64, 4)
        want = grades * abs(np.linalg.qr(plain)[1].diagonal(0, 1, 2))
        a = dtype(plain * grades)
        got = jk.vmap(jnp.linalg.svdvals)(np.concatenate([a, a[..., ::-1]]))
        self.assertClose(got, np.concatenate([want, want]), eps=32)
        square = self.conditioned((3, 3), F64, 4)
        want = grades * abs(np.linalg.qr(square)[1].diagonal(0, 1, 2))
        got = jk.vmap(jnp.linalg.svdvals)(dtype(transposed(square * grades)))
        self.assertClose(got, want, eps=32)

    @parameterized.parameters(F32, F64)
    def test_factors_and_solutions_of_columns_far_apart(self, dtype):
        """Scaling by powers of two changes no digit, so LAPACK gives the answers without it."""
        grades = dtype(2) ** (np.finfo(dtype).maxexp * 7 // 16 * dtype([1, -1, 0]))
        a, b = self.conditioned((3, 3), dtype, 4, symmetric=True), self.normal((ITEMS, 3), dtype)

        def function(a, b):
            r = jnp.linalg.qr(a * grades**2)[1] / grades**2
            factor = jnp.linalg.cholesky(grades[:, None] * a * grades) / grades[:, None]
            return r, factor, jnp.linalg.solve(a * grades**2, b) * grades**2

        want = np.linalg.qr(a)[1], np.linalg.cholesky(a), np.linalg.solve(a, b[..., None])[..., 0]
        self.assertClose(jk.vmap(function)(a, b), want, 32, harness.typical(want))

    def test_least_squares_of_deficient_rank(self):
        def function(a, b):
            x, _, rank, values = jnp.linalg.lstsq(a, b, rcond=1e-8)
            return x, rank, values, jnp.linalg.pinv(a, rtol=1e-8)

        a = np.array([self.with_spectrum([2, 1, i % 2 / 2], (4, 3)) for i in range(ITEMS)])
        with jax.numpy_dtype_promotion("standard"):
            self.assertLikeJax(function, a, self.normal((ITEMS, 4), F64))

    @parameterized.parameters((4, F32), (50, F64))
    def test_tridiagonal_solve_pivots(self, n, dtype):
        dl, d, du = self.normal((3, ITEMS, n), dtype)
        b = self.normal((ITEMS, n, 2), dtype)
        d[0] = 0
        d[1, 0] = dl[1, 1] = 0
        a = F64(
            [np.diag(dl[i, 1:], -1) + np.diag(d[i]) + np.diag(du[i, :-1], 1) for i in range(ITEMS)]
        )
        dl[:, 0] = du[:, -1] = np.nan
        x = self.run_exact(lax.linalg.tridiagonal_solve, dl, d, du, b)
        self.assertTrue(np.isnan(x[1]).all())
        a, x, b = (np.delete(y, 1, axis=0) for y in (a, x, b))
        self.assertSmall(a @ x - b, largest(a) * largest(x), dtype, 4)

    @parameterized.named_parameters(
        ("lu", 4, lambda a, b: jnp.linalg.solve(a, b)[0] + jnp.linalg.det(a)),
        ("density", 3, lambda a, b: multivariate_normal.logpdf(b, 0 * b, a @ a.T)),
        ("qr", 3, lambda a, b: sum(jnp.sum(x @ b) for x in jnp.linalg.qr(a))),
        ("eigh", 3, lambda a, b: (b @ (e := jnp.linalg.eigh(a))[1]) ** 2 @ jnp.sin(e[0])),
        ("svd", 3, lambda a, b: b @ (s := jnp.linalg.svd(a, full_matrices=False))[0] @ s[2] @ b),
    )
    def test_gradients(self, n, loss):
        a, b = self.conditioned((n, n), F64, 10), self.normal((ITEMS, n), F64)
        self.assertLikeJax(jax.value_and_grad(loss, (0, 1)), a, b, eps=4096)

    def test_gradient_outside_the_kernel(self):
        def function(a, b):
            return jsl.lu_solve(jsl.lu_factor(a), b, trans=1)

        args = self.conditioned((3, 3), F32, 10), self.normal((ITEMS, 3))
        want = on_cpu(lambda *args: harness.with_gradients(jax.vmap(function), args), *args)
        self.assertClose(harness.with_gradients(jk.vmap(function), args), want, 256)

    def test_singular_indefinite_and_non_finite_input(self):
        def function(a, b):
            values = jnp.linalg.eigvalsh(a), jnp.linalg.svd(a, compute_uv=False)
            solved = jnp.linalg.solve(a, b), jsl.solve_triangular(a, b, lower=True)
            return jnp.linalg.slogdet(a), solved, values

        singular = F32([np.zeros((3, 3)), np.ones((3, 3)), np.diag([1, 0, 2])])
        a = np.concatenate([singular, *map(self.spoiled, (0.5, np.inf, -8, -np.inf))])
        self.assertLikeJax(function, a, np.tile(F32([1, 2, 4]), (len(a), 1)))

    def test_a_pivot_that_is_not_positive_spoils_the_whole_cholesky_factor(self):
        bad = [np.zeros((1, 3, 3), F32), *map(self.spoiled, (np.nan, -8, -np.inf))]
        want = np.tril(np.full((19, 3, 3), np.nan, F32))
        self.assertSame(jk.vmap(jnp.linalg.cholesky)(np.concatenate(bad)), want)

    def test_a_nan_spoils_the_whole_solution(self):
        def function(a):
            values = jnp.linalg.eigvalsh(a), jnp.linalg.svd(a, compute_uv=False)
            return jnp.linalg.solve(a, F32([1, 2, 4])), jnp.linalg.slogdet(a)[1], *values

        for x in jk.vmap(function)(self.spoiled(np.nan)):
            self.assertTrue(np.isnan(x).all())

    def test_vectors_of_non_finite_input_are_nan(self):
        a = np.concatenate([self.spoiled(np.nan), self.spoiled(np.inf)])
        for x in jk.vmap(lambda a: (*jnp.linalg.eigh(a), *jnp.linalg.svd(a)))(a):
            self.assertTrue(np.isnan(x).all())

    def test_empty_matrices(self):
        def function(a):
            square, b = a[:0, :0], a[:0]
            of_square = jnp.linalg.cholesky(square), jnp.linalg.eigh(square)
            of_any = [
                f(x) for f in (lax.linalg.lu, lax.linalg.qr, lax.linalg.svd) for x in (b, b.T)
            ]
            return of_square, of_any, jnp.linalg.solve(square, b), jnp.linalg.solve(a, b.T)

        self.assertLikeJax(function, self.normal((ITEMS, 2, 2)))

    def test_refusals_name_their_cause(self):
        options = {"full_matrices": True, "use_magma": None}
        self.assertIn("pivoting", REFUSALS["qr"](pivoting=True, **options))
        self.assertIsNone(REFUSALS["qr"](pivoting=False, **options))
        self.assertIn("perturb_singular", REFUSALS["tridiagonal_solve"](perturb_singular=True))
        self.assertIsNone(REFUSALS["tridiagonal_solve"](perturb_singular=False))


if __name__ == "__main__":
    absltest.main()
