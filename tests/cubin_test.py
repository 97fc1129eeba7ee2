"""Compiles kernels for an H100 without one, and reads their PTX for what the interpreter hides.

It needs a CUDA toolkit and JAX's CUDA plugin, either installed or in the folder named by
JAXKERN_TEST_CUDA_PLUGIN. A subprocess compiles the cases, because XLA reads its flags only once.
"""

import collections
import functools
import importlib.machinery
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import h100
import harness
import item_table
import jax
import jax.numpy as jnp
import numpy as np
import op_table
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern.gpu.interpreter import Interpreter
from jaxkern.gpu.triton import Triton
from jaxkern.ir.ops import MATHS
from jaxkern.maths.fma import fma

_INSTRUCTION = re.compile(r"(?:^|;)\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", re.MULTILINE)
_SIGN_EXTENSION = r"^(cvt\.s64\.s32|(mul|mad)\.wide\.s32)"
_PTX_FLOATS = {"float32": "f32", "float64": "f64"}


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def pullback(function):
    return lambda *args: jax.vjp(function, *args[:-1])[1](args[-1])


@jk.elementwise
def every_operation(a, b):
    table = jnp.asarray(np.array([1, 0, 3], a.dtype))
    results = [lax.max(a, b), lax.min(a, b), a == b, a < b, table[(a <= b).astype(jnp.int32)]]
    results += [a.astype(dtype) for dtype in op_table.REAL]
    if a.dtype != bool:
        results += [a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), -a, abs(a)]
    if jnp.issubdtype(a.dtype, jnp.floating):
        names = [name for name in MATHS if name not in ("pow", "atan2", "fmod", "logistic")]
        return [*results, a**b, lax.atan2(a, b), *(getattr(jnp, x, lax.rsqrt)(a) for x in names)]
    results += [a & b, a | b, a ^ b, ~a]
    return results if a.dtype == bool else [*results, a << b, a >> b]


@jk.rowwise
def every_reduction(x):
    return x.sum(dtype=x.dtype), x.max(), x.min(), x.any(), x.all(), x.argmax()


@jk.elementwise
def loop_and_branch(x):
    def halve(y):
        return lax.cond(y > 9, lambda: jnp.exp(jnp.log(y) / 2), lambda: y / 2)

    return lax.while_loop(lambda y: y > 1, halve, x)


def look_up(table):
    return jk.vmap(lambda i: table[i * i % table.size] ** 2)(jnp.arange(2**17))


def _cases():
    big, row = array(2**14, 1024), array(1024)
    cases = {
        "subtract": (jk.subtract, array(2**28), array(2**28)),
        "odd length": (jk.subtract, array(2**20 + 1), array(2**20 + 1)),
        "bfloat16": (jk.subtract, *[array(2**20, dtype="bfloat16")] * 2),
        "float16": (jk.subtract, *[array(2**20, dtype="float16")] * 2),
        "short inner axis": (jk.add, array(2**16, 3), array(3)),
        "softmax": (jk.softmax, array(2**14, 1000)),
        "short rows": (jk.softmax, array(2**16, 16)),
        "wide rows": (jk.softmax, array(1024, 50000)),
        "leading axis": (functools.partial(jk.softmax, axis=0), array(256, 4096)),
        "one huge row": (jk.logsumexp, array(2**26)),
        "layer norm backward": (pullback(jk.layer_norm), big, row, row, big),
        "outer product backward": (pullback(jk.multiply), array(2**14, 1), row, big),
        "donated": (functools.partial(jk.softmax, donate=True), big),
        "past 2**31 floats": (jk.add, array(2**21 + 1, 1024), row),
        "past 2**31 bytes": (jk.add, array(2**31 + 64, dtype="int8"), array(dtype="int8")),
        "past 2**31 bytes, unpadded": (
            jk.subtract,
            array(2**31 + 64, dtype="int8"),
            array(dtype="int8"),
        ),
        "loop": (loop_and_branch, array(1000)),
        "complex": (jk.divide, *[array(1000, dtype="complex64")] * 2),
        "bool": (jk.logical_xor, *[array(2**20, dtype="bool")] * 2),
        "row max": (jk.rowwise(lambda x: x.max()), big),
        "before Ampere": (jk.add, row, row),
        "table gradient": (pullback(look_up), array(5000), array(2**17)),
    }
    for dtype in ("bool", "int8", "uint16", "int32", "uint64", "bfloat16", "float32", "float64"):
        cases[f"operations {dtype}"] = (every_operation, *[array(100, dtype=dtype)] * 2)
        cases[f"reductions {dtype}"] = (every_reduction, array(5, 100, dtype=dtype))
    bodies = {
        "arithmetic": lambda a, b: (a * b + a, a / b, jnp.sqrt(a), lax.rsqrt(b), jnp.round(a)),
        "fma": lambda a, b: fma(a, b, b),
        "signs": lambda a, b: (-a, lax.max(a, b), lax.min(a, b)),
        "fmod": lambda a, b: lax.rem(a, b),
        "logarithms": lambda a, b: (jnp.log(a), jnp.log2(b), jnp.sin(a), jnp.cos(b)),
        "exp": lambda a, b: jnp.exp(a),
    }
    for dtype in _PTX_FLOATS:
        for name, body in bodies.items():
            cases[f"{name} {dtype}"] = (jk.elementwise(body), *[array(32, dtype=dtype)] * 2)
    return cases


CASES = _cases()
ITEMS = {
    name: (item.mapped(jk.vmap), *item.operands(np.random.default_rng(0)))
    for name, item in item_table.PROGRAMS.items()
}
GROUPS = {"kernels": CASES, "items": ITEMS}
_OPTIONS = {
    "donated": {"donate_argnums": 0},
    "before Ampere": {"backend": "auto", "name": "Tesla T4", "capability": (7, 5)},
}


def _compile_every_case(group, folder):
    """Runs in the subprocess."""
    reports = {}
    for name, (function, *operands) in GROUPS[group].items():
        allocation = Interpreter.allocation if "unpadded" in name else Triton.allocation
        try:
            with (
                jax.enable_x64("2**31" not in name and name != "table gradient"),
                mock.patch.object(Triton, "allocation", allocation),
                warnings.catch_warnings(record=True) as caught,
            ):
                executable = h100.build(function, *operands, **_OPTIONS.get(name, {}))
        except Exception:
            reports[name] = {"error": traceback.format_exc()}
            continue
        texts = []
        for path in folder.glob("*.ptx"):
            texts.append(path.read_text())
            path.unlink()
        reports[name] = {
            "ptx": "".join(text for text in texts if ".entry jaxkern_" in text),
            "warnings": [str(x.message) for x in caught],
            "cubin": b"\x7fELF" in executable.runtime_executable().serialize(),
            "temporary bytes": executable.memory_analysis().temp_size_in_bytes,
            "copies": executable.as_text().count(" copy("),
        }
    (folder / "reports.json").write_text(json.dumps(reports))


@functools.cache
def _reports(group, path):
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, __file__, "--compile", group, folder],
            env={**os.environ, **h100.dumping_ptx(folder), "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            return {name: {"error": done.stderr} for name in GROUPS[group]}
        return json.loads(pathlib.Path(folder, "reports.json").read_text())


class CubinTest(parameterized.TestCase):
    def report(self, name):
        path = [*filter(None, [os.getenv("JAXKERN_TEST_CUDA_PLUGIN")]), *sys.path]
        if not h100.HAS_TRITON:
            self.skipTest("this JAX has no Triton back end")
        if not h100.toolkit():
            self.skipTest("there is no CUDA toolkit: set CUDA_ROOT")
        find = importlib.machinery.PathFinder.find_spec
        if not any(find(f"jax_cuda{version}_plugin", path) for version in (12, 13)):
            self.skipTest("there is no CUDA plugin for JAX: set JAXKERN_TEST_CUDA_PLUGIN")
        report = _reports("kernels" if name in CASES else "items", os.pathsep.join(path))[name]
        if "error" in report:
            self.fail(report["error"])
        return report

    def instructions(self, name, pattern):
        found = _INSTRUCTION.findall(self.report(name)["ptx"])
        self.assertNotEmpty(found)
        return collections.Counter(x for x in found if re.search(pattern, x))

    @parameterized.parameters(x for x in CASES if x not in ("before Ampere", "table gradient"))
    def test_compiles_to_a_cubin_without_atomics(self, name):
        self.assertCompiles(name)

    def assertCompiles(self, name):
        self.assertTrue(self.report(name)["cubin"])
        self.assertIn(".target sm_90", self.report(name)["ptx"])
        self.assertEmpty(self.instructions(name, r"^(atom|red)\."))

    @harness.exhaustive
    def test_every_kind_of_item_compiles(self):
        for name in ITEMS:
            with self.subTest(name):
                self.assertCompiles(name)

    def test_a_large_table_has_its_gradient_added_atomically_in_float64(self):
        (atomic,) = self.instructions("table gradient", r"^(atom|red)\.")
        self.assertEndsWith(atomic, "add.f64")
        self.assertLess(self.report("table gradient")["temporary bytes"], 2**20)

    def test_an_older_gpu_runs_plain_xla(self):
        report = self.report("before Ampere")
        self.assertEqual((report["cubin"], report["ptx"]), (True, ""))
        self.assertRegex(*report["warnings"], "compute capability 7.5.*use an Ampere")

    @parameterized.parameters(
        "subtract",
        "bfloat16",
        "bool",
        "softmax",
        "short rows",
        "wide rows",
        "leading axis",
        "past 2**31 floats",
    )
    def test_every_access_moves_16_bytes(self, name):
        accesses = self.instructions(name, r"^(ld|st)\.global")
        self.assertEqual(set(accesses), {"ld.global.v4.b32", "st.global.v4.b32"})

    @parameterized.parameters("odd length", "short inner axis", "layer norm backward")
    def test_the_bulk_moves_in_vectors(self, name):
        self.assertLen(self.instructions(name, r"^(ld|st)\.global\.v4"), 2)

    @parameterized.parameters("subtract", "short inner axis", "short rows", "loop")
    def test_warps_do_not_wait_for_each_other(self, name):
        self.assertEmpty(self.instructions(name, r"^bar\.|\.shared"))

    @parameterized.parameters(_PTX_FLOATS.items())
    def test_arithmetic_is_ieee_and_is_not_contracted(self, dtype, f):
        used = set(self.instructions(f"arithmetic {dtype}", rf"\.{f}$"))
        exact = {f"{op}.rn.{f}" for op in ("mul", "div", "sqrt")} | {f"cvt.rni.{f}.{f}"}
        self.assertEqual(used - {f"add.{f}", f"add.rn.{f}"}, exact)

    @parameterized.parameters(_PTX_FLOATS.items())
    def test_fma_fuses(self, dtype, f):
        self.assertEqual(set(self.instructions(f"fma {dtype}", rf"\.{f}$")), {f"fma.rn.{f}"})

    @parameterized.parameters(_PTX_FLOATS.items())
    def test_nothing_drops_a_nan_or_the_sign_of_zero(self, dtype, f):
        self.assertEmpty(self.instructions(f"signs {dtype}", rf"^(max|min|sub|add).*\.{f}$"))
        self.assertNotEmpty(self.instructions(f"signs {dtype}", r"^setp\.(nan|num|gtu|ltu)"))

    def test_a_row_max_compares_integers(self):
        self.assertEmpty(self.instructions("row max", r"^max.*\.f32"))
        self.assertNotEmpty(self.instructions("row max", r"^redux\.sync\.max\.s32"))

    @parameterized.parameters(_PTX_FLOATS.items())
    def test_fmod_takes_exact_steps(self, dtype, f):
        used = self.instructions(f"fmod {dtype}", rf"^(div|cvt|fma).*\.{f}$")
        self.assertEqual(set(used), {f"div.rn.{f}", f"cvt.rni.{f}.{f}", f"fma.rn.{f}"})

    @parameterized.parameters(*_PTX_FLOATS)
    def test_logarithms_and_sines_are_not_the_approximate_instructions(self, dtype):
        self.assertEmpty(self.instructions(f"logarithms {dtype}", r"^(lg2|sin|cos)\."))

    def test_exp_reduces_its_argument_first(self):
        # Triton's own is one product and ex2.approx, whose error grows with the argument.
        self.assertGreaterEqual(self.instructions("exp float32", r"^fma\.").total(), 3)

    @parameterized.parameters(("bfloat16", "bf16"), ("float16", "f16"))
    def test_halves_round_to_nearest(self, name, half):
        roundings = self.instructions(name, rf"^cvt\..*\.{half}(x2)?\.f32|^sub\..*{half}")
        self.assertNotEmpty(roundings)
        for instruction in roundings:
            self.assertIn(".rn.", instruction)

    @parameterized.parameters("past 2**31 floats", "past 2**31 bytes")
    def test_large_offsets_are_never_signed_32_bit(self, name):
        self.assertEmpty(self.instructions(name, _SIGN_EXTENSION))

    def test_large_byte_arrays_still_need_their_padding(self):
        self.assertNotEmpty(self.instructions("past 2**31 bytes, unpadded", _SIGN_EXTENSION))

    @parameterized.parameters("subtract", "short inner axis", "leading axis", "donated")
    def test_needs_no_other_buffer(self, name):
        self.assertEqual(
            (self.report(name)["temporary bytes"], self.report(name)["copies"]), (0, 0)
        )

    @parameterized.parameters("layer norm backward", "outer product backward")
    def test_partial_sums_are_a_small_fraction_of_the_input(self, name):
        self.assertLess(self.report(name)["temporary bytes"], 0.13 * 4 * 2**24)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--compile"]:
        _compile_every_case(sys.argv[2], pathlib.Path(sys.argv[3]))
    else:
        absltest.main()
