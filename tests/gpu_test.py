"""The GPU back end: lowering for CUDA, and its tilings, on a GPU or else in the interpreter."""

import dataclasses
import functools
import os
import pathlib
import subprocess
import sys
import types
import warnings
from unittest import mock

import h100
import harness
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import op_table
from absl.testing import absltest, parameterized
from h100 import KERNEL_CALL
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxkern as jk
from jaxkern.errors import UnsupportedHere
from jaxkern.gpu import check_devices, launcher
from jaxkern.ir.ops import MATHS
from jaxkern.maths.fma import fma
from jaxkern.primitive import route

ON_THREADS = "native" if jax.default_backend() == "gpu" else "interpret"


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def with_gradients(function, argnums=None):
    return lambda *args: harness.with_gradients(function, args, argnums)


def summaries(function, *args):
    return [line for line in jk.explain(function, *args).splitlines() if " runs as " in line]


class LoweringTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")
        # assertWarns looks into every loaded module, and mpmath's deprecated ones object to that.
        warnings.filterwarnings("ignore", "the (rational private|math2) module is deprecated")

    @parameterized.named_parameters((op.name, op) for op in op_table.BINARY)
    def test_binary_built_in(self, op):
        dtype = "float32" if "float32" in op.dtypes else "int32"
        function = getattr(jk, op.name)
        function = with_gradients(function) if op.smooth else function
        text = h100.lower(function, array(70, 33, dtype=dtype), array(33, dtype=dtype))
        self.assertEqual(text.count(KERNEL_CALL), 1 + op.smooth)

    @parameterized.named_parameters((op.name, op) for op in op_table.ROWS)
    def test_row_built_in(self, op):
        args = op_table.row_arguments(op, self.rng, (70, 33), -1, "bfloat16")
        floats = [i for i, x in enumerate(args) if x.dtype.kind != "i"]
        function = with_gradients(functools.partial(getattr(jk, op.name), axis=-1), floats)
        self.assertEqual(h100.lower(function, *args).count(KERNEL_CALL), 2)

    def test_bool_and_complex_arrays_are_passed_as_they_are(self):
        kernel = jk.elementwise(lambda z, keep: (jnp.where(keep, z * z, z), z.real > 0))
        text = h100.lower(kernel, array(99, dtype="complex64"), array(99, dtype="bool"))
        self.assertEqual(text.count(KERNEL_CALL), 1)
        self.assertNotRegex(text, r"stablehlo\.(real|imag|complex|convert|compare|pad)")

    def test_a_name_stays_text(self):
        def function(x):
            return x + 1

        function.__name__ = '"); .entry ../é\n{' + "x" * 999
        self.assertIn(KERNEL_CALL, h100.lower(jk.elementwise(function), array(8)))

    def test_donation_aliases_the_operand(self):
        for donate in (False, True):
            text = h100.lower(functools.partial(jk.softmax, donate=donate), array(8, 100))
            self.assertEqual("operand_index = 0" in text, donate)

    def test_an_operation_with_no_form_warns_once_or_raises(self):
        kernel = jk.rowwise(lambda x: abs(jnp.fft.fft(x)))
        with self.assertRaisesRegex(NotImplementedError, "fft"):
            h100.lower(kernel, array(4, 8))
        with self.assertWarnsRegex(jk.FallbackWarning, "fft.*gpu_test.py"):
            self.assertNotIn(KERNEL_CALL, h100.lower(kernel, array(4, 8), backend="auto"))
        h100.lower(kernel, array(5, 8), backend="auto")

    def test_without_mosaic_kernels_run_as_plain_xla_with_one_warning(self):
        self.enterContext(mock.patch.dict(sys.modules, {"jaxkern.gpu.mosaic": None}))
        self.enterContext(mock.patch.object(route, "_warned_here", set()))
        kernel = jk.elementwise(lambda x: x + 1)
        with self.assertRaisesRegex(NotImplementedError, "lacks a part of Mosaic"):
            h100.lower(kernel, array(8))
        with self.assertWarnsRegex(jk.FallbackWarning, "lacks a part of Mosaic"):
            self.assertNotIn(KERNEL_CALL, h100.lower(kernel, array(8), backend="auto"))
        h100.lower(jk.elementwise(lambda x: x + 2), array(8), backend="auto")

    def test_a_failure_inside_mosaic_falls_back(self):
        self.enterContext(mock.patch("jaxkern.gpu.printer.emit", side_effect=TypeError("changed")))
        kernel = jk.elementwise(jnp.sqrt)
        with self.assertRaisesRegex(NotImplementedError, "cannot run under.*changed"):
            h100.lower(kernel, array(8))
        with self.assertWarnsRegex(jk.FallbackWarning, "changed"):
            self.assertNotIn(KERNEL_CALL, h100.lower(kernel, array(8), backend="auto"))

    @parameterized.parameters(
        (["9.0", "10.0", "12.1"], (0, 10, 2), None),
        (["8.0", "7.5"], (0, 11, 2), None),
        (["9.0", "8.9"], (0, 10, 2), "8.9, which JAX"),
        (["9.0", "7.0"], (0, 12, 2), "capability 7.0"),
        (["gfx942"], (0, 12, 2), "capability none"),
    )
    def test_the_oldest_gpu_decides(self, capabilities, version, refusal):
        self.enterContext(mock.patch.object(jax, "__version_info__", version))
        devices = [types.SimpleNamespace(compute_capability=x) for x in capabilities]
        if refusal:
            self.assertRaisesRegex(UnsupportedHere, refusal, check_devices, devices)
        else:
            self.assertIsNone(check_devices(devices))

    def test_one_file_knows_mosaic(self):
        root = pathlib.Path(jk.__file__).parent
        users = [x for x in root.rglob("*.py") if "jax.experimental.pallas" in x.read_text()]
        self.assertEqual(users, [root / "gpu/mosaic.py"])

    def test_importing_jaxkern_does_not_import_pallas(self):
        code = "import sys, jaxkern; sys.exit('jax.experimental.pallas' in sys.modules)"
        self.assertEqual(subprocess.run([sys.executable, "-P", "-c", code]).returncode, 0)


@jk.rowwise
def mixed(x, w, scale):
    """Three passes, a position, a result for each element and one for each row."""
    top = lax.stop_gradient(jnp.max(x * w))
    total = jnp.sum((x * w - top) * x)
    return x * w * scale - total + jnp.arange(x.size) % 3, top + total


def mixed_in_numpy(args, axis):
    """With the gradients of `harness.with_gradients`."""
    x, w, scale = np.broadcast_arrays(*args)
    axes = tuple(np.atleast_1d(axis) % x.ndim)
    row = [n if d in axes else 1 for d, n in enumerate(x.shape)]
    top = np.max(x * w, axes, keepdims=True)
    total = np.sum((x * w - top) * x, axes, keepdims=True)
    results = x * w * scale - total + np.arange(np.prod(row)).reshape(row) % 3, top + total
    by_element, by_row = (harness.cotangent(y.shape) for y in results)
    by_total = by_row - by_element.sum(axes, keepdims=True)
    gradients = (
        by_element * w * scale + by_total * (2 * x * w - top),
        by_element * x * scale + by_total * x * x,
        by_element * x * w,
    )
    shapes = map(np.shape, args)
    return (results[0], results[1].squeeze(axes)), tuple(map(summed_to, gradients, shapes))


def summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(d for d, n in enumerate(shape) if n == 1), keepdims=True)


class TilingTest(harness.TestCase):
    backend = ON_THREADS

    def retarget(self, **numbers):
        target = dataclasses.replace(launcher.TARGET, **numbers)
        self.enterContext(mock.patch.object(launcher, "TARGET", target))

    def whole(self, shape, dtype=np.float64):
        """Small whole numbers, whose products and sums are exact in any order."""
        return np.asarray(np.round(2 * self.normal(shape, dtype))).astype(dtype)

    def assertEqualArrays(self, got, want):
        got, want = (list(map(harness.exact, jax.tree.leaves(x))) for x in (got, want))
        for a, b in zip(got, want, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)

    def check_product(self, shapes, dtype):
        args = [self.whole(shape, dtype) for shape in shapes]
        x, y = map(harness.exact, args)
        weights = harness.cotangent((x * y).shape)
        want = x * y, summed_to(weights * y, x.shape), summed_to(weights * x, y.shape)
        got = harness.with_gradients(jk.multiply, args)
        self.assertEqualArrays(got, [np.asarray(z).astype(dtype) for z in want])

    def check_rows(self, shapes, axis):
        args = list(map(self.whole, shapes))
        got = harness.with_gradients(functools.partial(mixed, axis=axis), args)
        self.assertEqualArrays(got, mixed_in_numpy(args, axis))

    @parameterized.parameters(
        ((), (), "float32"),
        ((1024,), (), "float32"),
        ((2051,), (2051,), "float32"),
        ((2055,), (), "bfloat16"),
        ((700, 3), (3,), "float32"),
        ((300, 1), (1, 132), "complex64"),
        ((90, 2048), (2048,), "float16"),
        ((37, 1, 5, 1), (1, 19, 5, 3), "float64"),
    )
    def test_broadcasts_and_their_sums(self, x, y, dtype):
        self.check_product((x, y), jnp.dtype(dtype))

    @parameterized.named_parameters(
        ("part_of_a_warp", -1, [(300, 3), (3,), (300, 1)], "of 32 x 4 threads"),
        ("a_warp", -1, [(37, 128), (128,), ()], r"of 4 x 32 threads .* in \d+ steps"),
        ("a_block", -1, [(9, 2000), (2000,), (9, 1)], "of 1 x 512 threads"),
        ("leading", 0, [(50, 70), (50, 1), (70,)], r"of \d+ x \d+ threads"),
        ("apart", (0, 2), [(5, 9, 7), (5, 1, 1), (9, 1)], r"\d+ x \d+ x \d+ threads"),
        ("few_and_wide", -1, [(2, 17000), (17000,), (2, 1)], "; then "),
    )
    def test_rows(self, axis, shapes, plan):
        function = with_gradients(functools.partial(mixed, axis=axis))
        operands = [array(*shape, dtype="float64") for shape in shapes]
        self.assertRegex(" ".join(summaries(function, *operands)), plan)
        self.check_rows(shapes, axis)

    @harness.sweep(harness.product(seed=range(150)), quick=lambda seed: seed < 6)
    def test_any_shapes_on_any_target(self, seed):
        """Small limits bring every way to cut a domain within reach of small arrays."""
        rng = np.random.default_rng(seed)
        self.retarget(
            most_threads=int(rng.choice([128, 512])),
            most_elements=int(rng.choice([1, 4, 32])),
            few_blocks=int(rng.choice([1, 128])),
            many_blocks=int(rng.choice([1, 2048])),
            group_bytes=int(rng.choice([1, 8192])),
        )
        domain = [2**20]
        while np.prod(domain) > 30_000:
            domain = rng.choice([1, 2, 3, 4, 8, 12, 33, 64, 130, 260, 1028], rng.integers(1, 5))

        def part():
            return tuple(int(n) if rng.random() < 0.6 else 1 for n in domain)

        axis = tuple(d for d in range(len(domain)) if rng.random() < 0.5) or -1
        self.check_product(
            (part(), part()), jnp.dtype(["float32", "bfloat16", "complex64"][seed % 3])
        )
        self.check_rows((tuple(map(int, domain)), part(), part()), axis)

    @parameterized.parameters((-1, (3, 9001)), (0, (5000, 20)))
    def test_wide_rows_loop_inside_the_kernel(self, axis, shape):
        self.retarget(few_blocks=1, most_elements=8)
        function = functools.partial(mixed, axis=axis, donate=True)
        args = [self.whole(shape), self.whole(shape), 2.0]
        self.assertRegex(summaries(function, *args)[0], r"^[^;]* in \d+ steps\.$")
        self.assertEqualArrays(function(*args), mixed_in_numpy(args, axis)[0])

    def test_a_result_for_each_row_is_written_over_an_operand_that_all_its_threads_read(self):
        kernel = jk.rowwise(lambda x, s: (x * s, x.sum()))
        x, s = self.whole((5, 999)), np.arange(5.0)[:, None]
        donating = functools.partial(kernel, donate=True)
        self.assertEqual(jk.explain(donating, *map(jnp.asarray, (x, s))).count("] update"), 2)
        self.assertEqualArrays(donating(x, s), (x * s, x.sum(1)))

    @parameterized.parameters("bool", "int8", "uint16", "int64", "float16", "float64")
    def test_every_type_crosses_warps(self, dtype):
        x = self.rng.integers(
            -(2**40) if dtype == "int64" else 0, 2 if dtype == "bool" else 9, (3, 4099)
        )
        x = x.astype(dtype)
        kernel = jk.rowwise(lambda x: (x.sum(dtype=x.dtype), x.max(), x.min(), x.any(), x.all()))
        total = harness.exact(x).sum(1, dtype=None if dtype == "float16" else dtype)
        for got, want in zip(
            kernel(x), (total, x.max(1), x.min(1), x.any(1), x.all(1)), strict=True
        ):
            self.assertSame(got, want)

    def test_positions_have_64_bits_only_where_they_need_them(self):
        self.use("interpret")
        with jax.enable_x64(False):
            self.assertIn("int64", jk.add.explain(*[array(2**32 + 64, dtype="int8")] * 2))
            self.assertNotIn("int64", jk.add.explain(*[array(2**31 + 64, dtype="int8")] * 2))

    def test_64_bit_positions_with_x64_off(self):
        self.enterContext(mock.patch("jaxkern.schedule.lanes.positions.U32", np.dtype(np.int64)))
        self.enterContext(jax.enable_x64(False))
        x, y = self.normal((701, 3)), self.normal(3)
        self.assertSame(jk.elementwise(lambda a, b: a - b)(x, y), x - y)

    def test_explain_gives_the_grid_and_the_kernel(self):
        self.use("interpret")
        text = jk.add.explain(array(1000, 3), array(3))
        self.assertIn("interpreter, 6 blocks of 128 threads that take 4 elements each", text)
        self.assertRegex(text, r"for threads v1 in 128:(.|\n)*v\d+, v\d+, v\d+, v\d+ = b0\[")

    @parameterized.parameters(False, True)
    def test_threads_past_the_end_do_not_keep_a_loop_alive(self, has_total):
        # Neither 0 nor a result would ever double to 100.
        def double(x):
            return -lax.while_loop(lambda y: y < 100, lambda y: 2 * y, x)

        kernel = (
            jk.rowwise(lambda x: jax.vmap(double)(x) + 0 * x.sum())
            if has_total
            else jk.elementwise(double)
        )
        self.assertSame(kernel(np.full(67, 3.0), donate=True), np.full(67, -192.0))

    def test_strict_settings_do_not_reach_the_kernel(self):
        kernel = jk.rowwise(lambda x: x - x.max())
        x = self.normal((3, 5))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            self.assertSame(kernel(x), x - x.max(1, keepdims=True))
            self.assertIn(KERNEL_CALL, h100.lower(kernel, x))

    def test_in_a_scan_under_vmap_and_grad(self):
        def loss(softmax, xs):
            return lax.scan(lambda c, x: (softmax(c * x), None), xs[0], xs)[0][0]

        xs = self.normal((3, 4, 10), np.float64)
        got, want = (
            jax.jit(jax.vmap(jax.grad(functools.partial(loss, f))))(xs)
            for f in (jk.softmax, jax.nn.softmax)
        )
        self.assertClose(got, want, scale=harness.typical(want))

    @parameterized.parameters(False, True)
    def test_inside_shard_map(self, check_vma):
        mesh = Mesh(jax.devices()[:1], ("rows",), axis_types=(AxisType.Auto,))
        specs = PartitionSpec("rows"), PartitionSpec()
        sharded = jax.shard_map(
            jk.rms_norm, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma
        )
        args = self.normal((6, 10)), self.normal(10)
        got = harness.with_gradients(sharded, args)
        self.assertClose(got, harness.with_gradients(jk.rms_norm, args))


_ON_FOUR_DEVICES = """
import jax, numpy as np, jaxkern as jk
from jax.sharding import AxisType, PartitionSpec

x, w = np.arange(80.0).reshape(8, 10), np.arange(10.0)
with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))), jk.backend("interpret"):
    function = jax.jit(jax.value_and_grad(lambda w, x: jk.multiply(x, w).sum()))
    value, gradient = function(w, sharded := jax.device_put(x, PartitionSpec("rows")))
    assert "all-gather" not in function.lower(w, sharded).compile().as_text()
np.testing.assert_array_equal(gradient, x.sum(0))
np.testing.assert_array_equal(value, (x * w).sum())
"""


class MeshTest(absltest.TestCase):
    def test_each_shard_of_an_explicit_mesh_is_interpreted(self):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
        command = [sys.executable, "-P", "-c", _ON_FOUR_DEVICES]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)


class MeaningTest(harness.TestCase):
    def floats(self, dtype, count):
        """Spread by exponent, and so far from subnormal that the CPU flushes no remainder."""
        info = np.finfo(dtype)
        exponents = self.rng.integers(info.minexp + info.nmant, info.maxexp, count)
        values = np.ldexp(self.rng.uniform(1, 2, count), exponents)
        return (values * self.rng.choice([-1, 1], count)).astype(dtype)

    @parameterized.parameters("float32", "float64")
    def test_an_fma_rounds_once_and_subnormals_are_kept(self, dtype):
        self.use(ON_THREADS)
        a, b = self.normal(200, dtype), self.normal(200, dtype)
        with mpmath.workprec(200):
            errors = [
                float(mpmath.mpf(float(x)) * float(y) - float(x * y))
                for x, y in zip(a, b, strict=True)
            ]
        self.assertSame(jk.elementwise(lambda a, b: fma(a, b, -(a * b)))(a, b), np.array(errors))
        tiny = np.full(5, np.finfo(dtype).tiny)
        self.assertEqual(
            np.asarray(jk.elementwise(lambda x: x / 4)(tiny)).tobytes(), (tiny / 4).tobytes()
        )

    def test_many_long_functions_are_compiled_once_and_give_the_same_bits(self):
        self.use(ON_THREADS)
        x = self.normal(50)
        many = jk.elementwise(lambda x: [jnp.sin(x + i) ** 1.5 for i in range(40)])
        self.assertIn("def f1(", many.explain(jnp.asarray(x)))
        one = jk.elementwise(lambda x: jnp.sin(x) ** 1.5)
        self.assertSame(np.array(many(x)), one(x + np.arange(40, dtype=np.float32)[:, None]))

    @parameterized.product(dtype=["float32", "float64"], backend=harness.BACKENDS)
    def test_arithmetic_is_done_as_written(self, dtype, backend):
        def formulas(a, b, c):
            return a * b + c, a / 3, a / b / c, a / c, (a + 0.1) + 0.2, a * 0.1 * 0.3, a * 0 + 0

        self.use(backend)
        args = self.normal(500, dtype), self.normal(500, dtype), self.normal((), dtype)
        for got, want in zip(jk.elementwise(formulas)(*args), formulas(*args), strict=True):
            self.assertSame(got, want)

    @parameterized.parameters("float32", "float64")
    def test_maths(self, dtype):
        def each(x, y, find):
            return {f: find(f)(*(x, y)[: 1 + (f in ("pow", "atan2", "fmod"))]) for f in MATHS}

        def in_jax(name):
            return lax.rem if name == "fmod" else getattr(jnp, name, None) or getattr(lax, name)

        def in_numpy(name):
            extra = {"rsqrt": lambda x: 1 / np.sqrt(x), "logistic": lambda x: 1 / (1 + np.exp(-x))}
            return extra.get(name) or getattr(np, name)

        self.use(ON_THREADS)
        special = [0, -0.0, 1, -1, 0.5, 2.5, 8, np.inf, -np.inf, np.nan, 89, -89, 710.2, -710.2]
        near_one = 1 + np.ldexp(self.normal(100), self.rng.integers(-50, 0, 100))
        ordinary = [special, near_one, -near_one, self.normal(300), 30 * self.normal(300)]
        x = np.concatenate([*ordinary, self.floats(dtype, 500)]).astype(dtype)
        y = self.rng.permutation(x)
        got = jk.elementwise(lambda x, y: each(x, y, in_jax))(x, y)
        with np.errstate(all="ignore"):
            want = each(x.astype(np.longdouble), y.astype(np.longdouble), in_numpy)
        for name in MATHS:
            with self.subTest(name):
                self.assertUlp(got[name], want[name], 3.5)

    @parameterized.product(name=["max", "min"], backend=harness.BACKENDS)
    def test_a_nan_of_either_sign_wins_a_row(self, name, backend):
        self.use(backend)
        x = np.array([[1, np.nan, 3], [1, -np.nan, 3], [-np.inf, -2, np.inf], [-1, -2, -3]])
        self.assertSame(jk.rowwise(lambda row: getattr(row, name)())(x), getattr(x, name)(1))


if __name__ == "__main__":
    absltest.main()
