"""Every binary built-in in every dtype, against NumPy."""

import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import op_table
from absl.testing import absltest, parameterized

import jaxkern as jk

OPS = {op.name: op for op in op_table.BINARY}
CASES = [
    case
    for op in op_table.BINARY
    for case in harness.product(name=[op.name], dtype=op.dtypes, backend=harness.BACKENDS)
]
SMOOTH = [op.name for op in op_table.BINARY if op.smooth]
# Complex results are compared by their distance, in roundings of their size.
COMPLEX_ULP = {"multiply": 2, "divide": 4, "divide_no_nan": 4, "squared_difference": 6, "pow": 32}


def usual_dtype(name):
    return "float32" if "float32" in OPS[name].dtypes else "int32"


def edge_values(dtype):
    if dtype.kind == "b":
        return [False, True]
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 65]
        return [*small, info.max, info.min, *(-x for x in small[1:5] if info.min)]
    if dtype.kind == "c":
        return [1, -1 + 1j, 2j, 0.5 - 3j, 1 + 1j]
    info = jnp.finfo(dtype)
    sizes = [0.0, 0.1, 0.5, 1.0, 2.0, 3.0, 1000.0, float(info.max), np.inf]
    return [*sizes, *(-x for x in sizes), np.nan]


def operands(rng, dtype):
    """Every pair of edge values, then random ones, to a length that leaves a tail."""
    edges = np.array(edge_values(dtype), dtype)
    for grid in np.meshgrid(edges, edges):
        if dtype.kind in "biu":
            info = np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
            random = rng.integers(info.min, info.max, 301, info.dtype)
            random >>= rng.integers(0, info.bits, 301).astype(info.dtype)
        else:
            random = rng.normal(size=301) * 2 + (dtype.kind == "c" and 1j * rng.normal(size=301))
        yield np.concatenate([grid.ravel(), random.astype(dtype)])


def expected(op, x, y, result_dtype):
    if x.dtype.kind in "biu" and result_dtype.kind != "b":
        x, y = x.astype(result_dtype), y.astype(result_dtype)
    if x.dtype.itemsize == 2 and x.dtype.kind not in "iu" and op.name != "nextafter":
        # Half types compute in float32.
        x, y = x.astype(np.float32), y.astype(np.float32)
    if not op.in_own_type and x.dtype.kind in "fc":
        wider = np.clongdouble if x.dtype.kind == "c" else np.longdouble
        x, y = x.astype(wider), y.astype(wider)
    with np.errstate(all="ignore"):
        return op.reference(x, y)


class BinaryTest(harness.TestCase):
    def test_every_built_in_has_a_row(self):
        rows = {*OPS, *op_table.ALIASES, *(op.name for op in op_table.ROWS)}
        others = {"FallbackWarning", "backend", "elementwise", "rowwise"}
        others |= {"explain", "fuse", "vectorize", "vmap"}
        self.assertEqual(set(jk.__all__) - others, rows)
        for alias, name in op_table.ALIASES.items():
            self.assertIs(getattr(jk, alias), getattr(jk, name))

    # The default run leaves the other dtypes to test_values_in_one_kernel.
    @harness.sweep(
        CASES, quick=lambda name, dtype, backend: (dtype, backend) == (usual_dtype(name), "native")
    )
    def test_values(self, name, dtype, backend):
        self.use(backend)
        x, y = operands(self.rng, jnp.dtype(dtype))
        self.check_values(name, x, y, getattr(jk, name)(x, y))

    @parameterized.product(dtype=op_table.ALL, backend=harness.BACKENDS)
    def test_values_in_one_kernel(self, dtype, backend):
        self.use(backend)
        names = [op.name for op in op_table.BINARY if dtype in op.dtypes]
        x, y = operands(self.rng, jnp.dtype(dtype))
        kernel = jk.elementwise(lambda x, y: {name: getattr(jk, name)(x, y) for name in names})
        for name, got in kernel(x, y).items():
            with self.subTest(name):
                self.check_values(name, x, y, got)

    def check_values(self, name, x, y, got):
        op, got = OPS[name], np.asarray(got)
        self.assertEqual(got.dtype, jax.eval_shape(op.twin, x, y).dtype)
        want = expected(op, x, y, got.dtype)
        if name == "logaddexp":
            # Near its zero, any formula is accurate only beside the larger operand.
            near_zero = abs(want) < 0.5
            terms = abs(want[near_zero]).max(initial=0)
            self.assertClose(got[near_zero], want[near_zero], eps=4, scale=terms)
            got, want = got[~near_zero], want[~near_zero]
        self.assertUlp(got, want, COMPLEX_ULP.get(name, 0) if got.dtype.kind == "c" else op.ulp)

    def check_gradients(self, names, call):
        """`call` takes an x for each name and then a y for each, and gives each name's result."""
        xs = [self.rng.uniform(0.5, 3, (5, 37)) for _ in names]
        ys = [self.rng.uniform(0.5, 3, 37) for _ in names]
        for name, x in zip(names, xs, strict=True):
            x *= 1 if name == "pow" else self.rng.choice([-1, 1], x.shape)
        _, slopes = harness.with_gradients(call, [*xs, *ys])
        weights, step = harness.cotangent((5, 37)), 1e-6
        for i, (name, x, y) in enumerate(zip(names, xs, ys, strict=True)):
            dx, dy, reference = slopes[i], slopes[len(names) + i], OPS[name].reference
            by_x = (reference(x + step, y) - reference(x - step, y)) / (2 * step)
            by_y = (reference(x, y + step) - reference(x, y - step)) / (2 * step)
            np.testing.assert_allclose(dx, weights * by_x, atol=1e-7, err_msg=name)
            np.testing.assert_allclose(dy, (weights * by_y).sum(0), atol=1e-7, err_msg=name)

    @harness.sweep(
        harness.product(name=SMOOTH, backend=harness.BACKENDS),
        quick=lambda name, **_: name == "pow",
    )
    def test_gradients_match_finite_differences(self, name, backend):
        self.use(backend)
        self.check_gradients([name], getattr(jk, name))

    @parameterized.parameters(*harness.BACKENDS)
    def test_gradients_in_one_kernel(self, backend):
        self.use(backend)

        def each(*args):
            return [getattr(jk, name)(*args[i :: len(SMOOTH)]) for i, name in enumerate(SMOOTH)]

        self.check_gradients(SMOOTH, jk.elementwise(each))

    @harness.sweep(
        harness.product(name=["multiply", "divide", "pow"], backend=harness.BACKENDS),
        quick=lambda name, backend: backend == "native" or name == "multiply",
    )
    def test_complex_gradients(self, name, backend):
        self.use(backend)
        args = self.normal((3, 21), np.complex128), self.normal((3, 1), np.complex128)
        got = harness.with_gradients(getattr(jk, name), args)
        self.assertClose(got, harness.with_gradients(OPS[name].twin, args), eps=64)

    @harness.sweep(harness.product(name=OPS, x64=[False, True]), quick=lambda x64, **_: not x64)
    def test_result_types_are_those_of_jax_numpy(self, name, x64):
        self.enterContext(jax.enable_x64(x64))
        dtypes = ["bool", "uint8", "int32", "bfloat16", "float32"]
        values = [2, 2.0, *(jnp.ones(3, dtype) for dtype in dtypes)]
        for x, y in itertools.combinations_with_replacement(values, 2):
            try:
                want = jax.eval_shape(OPS[name].twin, x, y)
            except TypeError:
                with self.assertRaisesRegex(TypeError, name):
                    jax.eval_shape(getattr(jk, name), x, y)
                continue
            got = jax.eval_shape(getattr(jk, name), x, y)
            self.assertEqual(got.dtype, want.dtype, (x, y))
            # Beside a bool, whether jax.numpy's result is weak depends on the bool's rank.
            scalars = (jax.eval_shape(jnp.max, v) if jnp.ndim(v) else v for v in (x, y))
            self.assertEqual(got.weak_type, jax.eval_shape(OPS[name].twin, *scalars).weak_type)

    @parameterized.parameters(*OPS)
    def test_strict_promotion(self, name):
        self.enterContext(jax.numpy_dtype_promotion("strict"))
        for dtype in {"int32", "bfloat16", "float32"} & set(OPS[name].dtypes):
            x = jnp.ones(3, dtype)
            self.assertEqual(jax.eval_shape(getattr(jk, name), x, x).shape, (3,))
        if not name.startswith("logical"):
            with self.assertRaisesRegex((TypeError, ValueError), name):
                getattr(jk, name)(
                    jnp.ones(3, "int8"), jnp.ones(3, "int32" if "bit" in name else "float32")
                )

    def test_signed_compares_with_unsigned_by_value(self):
        self.enterContext(jax.enable_x64(False))
        x, y = np.int32([-1, -1, 5, 7]), np.uint32([2**32 - 1, 0, 2**31, 7])
        for name in ("equal", "less", "greater_equal"):
            self.assertSame(getattr(jk, name)(x, y), getattr(np, name)(x, y))
            self.assertSame(getattr(jk, name)(y, x), getattr(np, name)(y, x))


if __name__ == "__main__":
    absltest.main()
