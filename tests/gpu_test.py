"""The Pallas back end without a GPU: lowering for CUDA, and its tiling under the interpreter."""

import fractions
import functools
import math
import pathlib
import subprocess
import sys
import warnings
from unittest import mock

import bounds
import h100
import harness
import jax
import jax.numpy as jnp
import numpy as np
import op_table
from absl.testing import absltest, parameterized
from h100 import TRITON_CALL
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxkern as jk
from jaxkern.gpu import block, tiling, triton
from jaxkern.gpu.interpreter import Interpreter
from jaxkern.ir.ops import MATHS, Op
from jaxkern.primitive import route

PALLAS = "native" if jax.default_backend() == "gpu" else "interpret"


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def with_gradients(function, argnums=None):
    return lambda *args: harness.with_gradients(function, args, argnums)


def summaries(function, *args):
    return [line for line in jk.explain(function, *args).splitlines() if " runs it as " in line]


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
        self.assertEqual(text.count(TRITON_CALL), 1 + op.smooth)

    @parameterized.named_parameters((op.name, op) for op in op_table.ROWS)
    def test_row_built_in(self, op):
        args = op_table.row_arguments(op, self.rng, (70, 33), -1, "bfloat16")
        floats = [i for i, x in enumerate(args) if x.dtype.kind != "i"]
        function = with_gradients(functools.partial(getattr(jk, op.name), axis=-1), floats)
        self.assertEqual(h100.lower(function, *args).count(TRITON_CALL), 2)

    def test_more_than_2_to_the_31_elements_with_x64_off(self):
        x = array(2**21 + 1, 1024)
        with jax.enable_x64(False):
            text = h100.lower(jk.add, x, array(1024))
            self.enterContext(jk.backend("interpret"))
            self.assertIn("i64[1024]", jk.add.explain(x, array(1024)))
            self.assertNotIn("i64[1024]", jk.add.explain(array(2**20, 1024), array(1024)))
        self.assertIn(TRITON_CALL, text)
        self.assertNotRegex(text, r"stablehlo\.(pad|broadcast_in_dim.*2097153)")

    def test_donation_aliases_the_operand(self):
        for donate in (False, True):
            text = h100.lower(functools.partial(jk.softmax, donate=donate), array(8, 100))
            self.assertEqual("operand_index = 0" in text, donate)

    def test_an_operation_with_no_form_warns_once_or_raises(self):
        kernel = jk.rowwise(lambda x: abs(jnp.fft.fft(x)))
        with self.assertRaisesRegex(NotImplementedError, "fft"):
            h100.lower(kernel, array(4, 8))
        with self.assertWarnsRegex(jk.FallbackWarning, "fft.*gpu_test.py"):
            self.assertNotIn(TRITON_CALL, h100.lower(kernel, array(4, 8), backend="auto"))
        h100.lower(kernel, array(5, 8), backend="auto")

    def test_without_triton_kernels_run_as_plain_xla(self):
        self.enterContext(mock.patch.dict(sys.modules, {"jax.experimental.pallas.triton": None}))
        self.enterContext(mock.patch.object(route, "_warned_here", set()))
        kernel = jk.elementwise(lambda x: x + 1)
        with self.assertRaisesRegex(NotImplementedError, "no Triton back end"):
            h100.lower(kernel, array(8))
        with self.assertWarnsRegex(jk.FallbackWarning, "no Triton back end"):
            self.assertNotIn(TRITON_CALL, h100.lower(kernel, array(8), backend="auto"))
        h100.lower(jk.elementwise(lambda x: x + 2), array(8), backend="auto")

    @parameterized.parameters("Tesla T4", "Tesla V100-SXM2-16GB", "Quadro RTX 8000", None)
    @harness.cpu_only
    def test_a_device_that_pallas_refuses_runs_plain_xla(self, name):
        if jax.__version_info__ < (0, 11):
            self.skipTest("Pallas does not look at the device's name")
        self.enterContext(mock.patch.object(route, "_warned_here", set()))
        kernel = jk.elementwise(lambda x: x + 1)
        with self.assertRaisesRegex(NotImplementedError, "Ampere"):
            h100.lower(kernel, array(8), name=name)
        with self.assertWarnsRegex(jk.FallbackWarning, "Ampere"):
            self.assertNotIn(TRITON_CALL, h100.lower(kernel, array(8), backend="auto", name=name))

    def test_an_operation_that_only_the_interpreter_runs_falls_back(self):
        self.enterContext(mock.patch.dict(triton.ON_FLOATS, {Op.SQRT: lambda m, x: lax.lgamma(x)}))
        kernel = jk.elementwise(jnp.sqrt)
        with self.assertRaisesRegex(NotImplementedError, "cannot run under.*lgamma"):
            h100.lower(kernel, array(8))
        with self.assertWarnsRegex(jk.FallbackWarning, "lgamma"):
            self.assertNotIn(TRITON_CALL, h100.lower(kernel, array(8), backend="auto"))

    def test_one_file_knows_triton(self):
        root = pathlib.Path(jk.__file__).parent
        uses = {str(x.relative_to(root)): x.read_text().count("Triton") for x in root.rglob("*.py")}
        del uses["gpu/triton.py"]
        # Each imports the class and names it once.
        want = {"gpu/lowering.py": 2, "gpu/interpreter.py": 2}
        self.assertEqual({path: count for path, count in uses.items() if count}, want)

    def test_importing_jaxkern_does_not_import_pallas(self):
        code = "import sys, jaxkern; sys.exit('jax.experimental.pallas' in sys.modules)"
        self.assertEqual(subprocess.run([sys.executable, "-P", "-c", code]).returncode, 0)


class BoundsTest(parameterized.TestCase):
    @parameterized.parameters(("load", lambda x: x.sum()), ("store", lambda x: jnp.arange(x.size)))
    def test_a_missing_mask_is_caught(self, access, body):
        with (
            self.assertRaisesRegex(AssertionError, f"{access} at offset 100 of an array of 100"),
            mock.patch.object(block.Block, "real", lambda *_: None),
            jk.backend("interpret"),
            bounds.checked_bounds(),
        ):
            jk.rowwise(body)(np.ones(100, np.float32))


@jk.rowwise
def mixed(x, w, scale):
    """Two passes, a position, a result for each element and one for each row."""
    top = jnp.max(x * w)
    total = jnp.sum(jnp.exp(x * w - top))
    return x * w * scale / total + jnp.arange(x.size) % 3, top + jnp.log(total)


class TilingTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.use(PALLAS)

    def assertAsPlainXla(self, function, *shapes):
        args = [self.normal(shape, np.float64) for shape in shapes]
        got = harness.with_gradients(function, args)
        with jk.backend("xla"):
            want = harness.with_gradients(function, args)
        # Sums over rows and broadcast axes have terms of either sign.
        self.assertClose(got, want, eps=64, scale=harness.typical(want))

    @parameterized.parameters(
        ((), ()),
        ((1024,), ()),
        ((2049,), (2049,)),
        ((700, 3), (3,)),
        ((300, 1), (1, 130)),
        ((37, 1, 5, 1), (1, 19, 5, 3)),
    )
    def test_broadcasts_and_their_sums(self, *shapes):
        self.assertAsPlainXla(jk.multiply, *shapes)

    @parameterized.named_parameters(
        ("short", -1, [(300, 3), (3,), (300, 1)], r"blocks \(256, 4\)"),
        ("summing_steps", -1, [(37, 600), (600,), ()], r"\(1, 1024\) in 16 steps"),
        ("leading", 0, [(50, 70), (50, 1), (70,)], r"blocks \(64, 16\)"),
        ("apart", (0, 2), [(5, 9, 7), (5, 1, 1), (9, 1)], r"grid \(1,\)"),
        ("few_and_wide", -1, [(2, 17000), (17000,), (2, 1)], "; then "),
    )
    def test_rows(self, axis, shapes, plan):
        function = functools.partial(mixed, axis=axis)
        operands = [array(*shape, dtype="float64") for shape in shapes]
        self.assertRegex(" ".join(summaries(with_gradients(function), *operands)), plan)
        self.assertAsPlainXla(function, *shapes)

    @parameterized.parameters((-1, (3, 9001)), (0, (1500, 20)))
    def test_wide_rows_loop_inside_the_kernel(self, axis, shape):
        self.enterContext(mock.patch.multiple(tiling, _FEW_PROGRAMS=1, _RESIDENT_LANES=4096))
        function = functools.partial(mixed, axis=axis, donate=True)
        args = [self.normal(shape, np.float64), self.normal(shape, np.float64), 2.0]
        self.assertRegex(summaries(function, *args)[0], r"in \d steps, num_warps \d+\.$")
        got = function(*args)
        with jk.backend("xla"):
            want = function(*args)
        # The quotient can cancel the position that is added to it.
        self.assertClose(got, want, scale=harness.typical(want))

    def test_64_bit_offsets_with_x64_off(self):
        self.enterContext(mock.patch.object(tiling.Tiling, "needs_64_bits", True))
        self.enterContext(jax.enable_x64(False))
        x, y = self.normal((700, 3)), self.normal(3)
        self.assertSame(jk.elementwise(lambda a, b: a - b)(x, y), x - y)

    def test_explain_gives_the_grid_and_the_kernel(self):
        self.use("interpret")
        text = jk.add.explain(array(1000, 3), array(3))
        self.assertIn("Pallas, interpreted, grid (3,), blocks (1024,), num_warps 4", text)
        self.assertIn("pallas_call", text)

    def test_padding_lanes_do_not_keep_a_loop_alive(self):
        # A padding lane loads 0, which never doubles to 100.
        kernel = jk.elementwise(lambda x: lax.while_loop(lambda y: y < 100, lambda y: 2 * y, x))
        self.assertSame(kernel(np.full(67, 3.0)), np.full(67, 192.0))

    def test_strict_settings_do_not_reach_the_kernel(self):
        kernel = jk.rowwise(lambda x: x - x.max())
        x = self.normal((3, 5))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            self.assertSame(kernel(x), x - x.max(1, keepdims=True))
            self.assertIn(TRITON_CALL, h100.lower(kernel, x))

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


class ExactFma(Interpreter):
    """The interpreter with the GPU's fused multiply-add."""

    def exact(self, op, *args):
        if op != "fma":
            return super().exact(op, *args)

        def fused(*numbers):
            if not all(map(math.isfinite, numbers)):
                return math.nan
            a, b, c = map(fractions.Fraction, numbers)
            return float(a * b + c)

        def on_arrays(*arrays):
            lanes = zip(*(np.asarray(x).tolist() for x in arrays), strict=True)
            return np.array([fused(*lane) for lane in lanes], args[0].dtype)

        return jax.pure_callback(on_arrays, args[0], *args)


class MeaningTest(harness.TestCase):
    def floats(self, dtype, count):
        """Spread by exponent, and so far from subnormal that the CPU flushes no remainder."""
        info = np.finfo(dtype)
        exponents = self.rng.integers(info.minexp + info.nmant, info.maxexp, count)
        values = np.ldexp(self.rng.uniform(1, 2, count), exponents)
        return (values * self.rng.choice([-1, 1], count)).astype(dtype)

    @parameterized.parameters("float32", "float64")
    @harness.cpu_only
    def test_the_gpus_fmod_is_exact(self, dtype):
        special = np.array([0, -0.0, 1, -3, 6, 1e10, np.finfo(dtype).max, np.inf, np.nan], dtype)
        x = np.concatenate([np.repeat(special, special.size), self.floats(dtype, 300)])
        y = np.concatenate([np.tile(special, special.size), self.floats(dtype, 300)])
        # Callbacks run on threads of their own, which see only the global setting.
        self.addCleanup(jax.config.update, "jax_enable_x64", jax.enable_x64.get_global())
        jax.config.update("jax_enable_x64", True)
        with np.errstate(all="ignore"):
            self.assertSame(
                jax.jit(functools.partial(triton.fmod, ExactFma()))(x, y), np.fmod(x, y)
            )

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

        self.use(PALLAS)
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
