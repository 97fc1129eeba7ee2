"""Compiles kernels for a GPU without one, and reads their PTX for what the interpreter hides.

It needs ptxas and JAX's CUDA plugin, either installed or in the folder named by
JAXKERN_TEST_CUDA_PLUGIN. If that is set, nothing is skipped for want of them. A subprocess compiles
the cases, because XLA reads its flags only once.
"""

import collections
import dataclasses
import functools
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

import forcing
import h100
import harness
import jax
from absl.testing import absltest, parameterized
from cubin_cases import CASES, ITEMS, PTX_FLOATS

import jaxkern as jk
from jaxkern.frontend import repeats
from jaxkern.gpu import launcher

_INSTRUCTION = re.compile(r"(?:^|;)\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s", re.MULTILINE)
_ATOMIC = r"^(atom|red)\."
# One of each kind.
KINDS = ["odd length", "softmax", "wide rows", "one huge row", "layer norm backward", "donated"]
KINDS += ["loop", "tape", "table gradient", "cloud gradient", "small items", "functions", "complex"]
KINDS += ["operations bfloat16", "reductions bool", "reductions float32", "reductions float64"]
KINDS += ["cut", "repeated", "stencil", "chains", "cumsum", "odd items"]
_ALL = CASES | ITEMS
# What is compiled in one process, and for which compute capability.
GROUPS = {
    "sm_90": (list(CASES), (9, 0)),
    "items": (list(ITEMS), (9, 0)),
    "sm_80": (KINDS, (8, 0)),
    "sm_75": (["softmax", "operations bfloat16"], (7, 5)),
}
_WITH_ATOMICS = "table gradient"
_COMPILES_FOR_AMPERE = jax.__version_info__ >= (0, 11)


def _compile(name, capability, folder):
    options = {"donate_argnums": 0} if name == "donated" else {}
    limits = {"whole_statements": 20, "piece_statements": 20} if name.startswith("cut") else {}
    sparing = 100 if name == "repeated" else repeats._WORTH_SPARING
    with (
        mock.patch.object(launcher, "TARGET", dataclasses.replace(launcher.TARGET, **limits)),
        forcing.forced(forcing.FORMS["item_64" if limits else "chosen"]),
        mock.patch.object(repeats, "_WORTH_SPARING", sparing),
        jax.enable_x64("2**3" not in name and name not in (_WITH_ATOMICS, "cloud gradient")),
        mock.patch.dict(os.environ, JAXKERN_GPU_UNALIGNED=str(int(name == "unaligned"))),
        warnings.catch_warnings(record=True) as caught,
    ):
        backend = "native" if capability >= (9, 0) else "auto"
        executable = h100.build(*_ALL[name], backend=backend, capability=capability, **options)
    return {
        "kernels": list(map(dataclasses.asdict, h100.take_kernels(folder))),
        "warnings": [str(x.message) for x in caught if x.category is jk.FallbackWarning],
        "cubin": b"\x7fELF" in executable.runtime_executable().serialize(),
        "temporary bytes": executable.memory_analysis().temp_size_in_bytes,
        "copies": executable.as_text().count(" copy("),
    }


def _compile_every_case(group, folder):
    """Runs in the subprocess."""
    (names, capability), reports = GROUPS[group], {}
    for name in names:
        try:
            reports[name] = _compile(name, capability, folder)
        except Exception:
            reports[name] = {"error": traceback.format_exc()}
    (folder / "reports.json").write_text(json.dumps(reports))


@functools.cache
def _reports(group):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--compile", group, folder]
        done = subprocess.run(command, env=h100.environment(folder), capture_output=True, text=True)
        if done.returncode:
            return {name: {"error": done.stderr} for name in GROUPS[group][0]}
        return json.loads(pathlib.Path(folder, "reports.json").read_text())


class CubinTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if missing := h100.missing():
            (self.fail if os.getenv("JAXKERN_TEST_CUDA_PLUGIN") else self.skipTest)(missing)

    def report(self, name, group="sm_90"):
        report = _reports(group)[name]
        if "error" in report:
            self.fail(report["error"])
        return report

    def kernels(self, name, group="sm_90"):
        return [h100.Compiled(**x) for x in self.report(name, group)["kernels"]]

    def instructions(self, name, pattern, group="sm_90"):
        """A load counts the same whether or not it may use the cache for constants."""
        ptx = "".join(x.ptx for x in self.kernels(name, group)).replace(".global.nc.", ".global.")
        found = _INSTRUCTION.findall(ptx)
        self.assertNotEmpty(found)
        return collections.Counter(x for x in found if re.search(pattern, x))

    def assertCompiles(self, name, group):
        report, target = self.report(name, group), "sm_{}{}".format(*GROUPS[group][1])
        self.assertEqual((report["cubin"], report["warnings"]), (True, []))
        self.assertIn(f".target {target}", self.kernels(name, group)[0].ptx)
        self.assertEqual(bool(self.instructions(name, _ATOMIC, group)), name == _WITH_ATOMICS)

    def assertFallsBack(self, group, cause):
        reports = [self.report(name, group) for name in GROUPS[group][0]]
        self.assertEqual([x["kernels"] for x in reports], [[]] * len(reports))
        self.assertRegex(*(x for report in reports for x in report["warnings"]), cause)

    @parameterized.parameters(*CASES)
    def test_compiles_to_a_cubin_with_atomics_only_where_meant(self, name):
        self.assertCompiles(name, "sm_90")

    @harness.slow
    def test_every_kind_of_item_compiles(self):
        for name in ITEMS:
            with self.subTest(name):
                self.assertCompiles(name, "items")

    @harness.slow
    def test_older_gpus_compile_or_fall_back_with_one_warning(self):
        for group in ("sm_80", "sm_75"):
            if not _COMPILES_FOR_AMPERE:
                self.assertFallsBack(group, "install JAX 0.11")
                continue
            for name in GROUPS[group][0]:
                with self.subTest(f"{group} {name}"):
                    self.assertCompiles(name, group)
            self.assertSixteenBytes("softmax", group)

    def test_a_large_gradient_is_added_in_float64_with_no_ordering(self):
        (atomic,) = self.instructions(_WITH_ATOMICS, _ATOMIC)
        self.assertRegex(atomic, r"^(?!.*(acq|rel\b|release|sys)).*add\.f64$")
        self.assertLess(self.report(_WITH_ATOMICS)["temporary bytes"], 2**20)

    def test_a_stencil_stays_in_one_blocks_shared_memory(self):
        (kernel,) = self.kernels("stencil")
        threads = int(re.search(r"\.maxntid (\d+)", kernel.ptx)[1])
        # Each cell is loaded once and stored once, however many steps there are.
        cells = dict.fromkeys(("ld.global.b32", "st.global.b32"), 64 * 64 // threads)
        self.assertEqual(self.instructions("stencil", r"^(ld|st)\.global"), cells)
        # One barrier is after the loads, and one after each step.
        self.assertEqual(self.barriers("stencil"), 2)

    def test_a_chain_has_a_block_that_sums_by_shuffles(self):
        self.assertLen(self.kernels("chains"), 1)
        self.assertNotEmpty(self.instructions("chains", r"^shfl.*bfly"))
        self.assertBetween(self.barriers("chains"), 1, 4)

    def test_a_sum_over_pairs_has_a_warp_for_each_point(self):
        self.assertEqual(self.instructions("pairs", r"^shfl.*bfly").total(), 5)
        self.assertEqual(self.report("pairs")["temporary bytes"], 0)

    def test_a_clouds_gradient_builds_no_pairs(self):
        self.assertLess(self.report("cloud gradient")["temporary bytes"], 2**20)

    def test_a_warp_scans_a_row_by_shuffles(self):
        loads = self.instructions("cumsum", r"^ld\.global").total()
        self.assertEqual(self.instructions("cumsum", r"^shfl.*bfly").total(), 5 * loads)
        self.assertEmpty(self.instructions("cumsum", r"\.shared"))

    def test_small_items_are_staged(self):
        moves = {"ld.global.b32": 18, "st.shared.b32": 27, "ld.shared.b32": 27, "st.global.b32": 9}
        self.assertEqual(self.instructions("odd items", r"^(ld|st)\.(global|shared)"), moves)

    def barriers(self, name):
        """Mosaic's prologue has some in every kernel."""
        ours, any_kernels = (self.instructions(x, r"^bar").total() for x in (name, "odd name"))
        return ours - any_kernels

    def assertSixteenBytes(self, name, group="sm_90"):
        accesses = self.instructions(name, r"^(ld|st)\.global", group)
        kinds = {re.sub(r"v4\.[bf]32|v2\.[bf]64", "16", x) for x in accesses}
        self.assertEqual(kinds, {"ld.global.16", "st.global.16"})

    @parameterized.parameters(
        "subtract",
        "bfloat16",
        "bool",
        "softmax",
        "short rows",
        "wide rows",
        "leading axis",
        "past 2**31 floats",
        "past 2**32 bytes",
        "complex",
        "donated",
    )
    def test_every_access_moves_16_bytes(self, name):
        self.assertSixteenBytes(name)

    @parameterized.parameters("odd length", "short inner axis", "layer norm backward")
    def test_the_bulk_moves_in_vectors(self, name):
        wide = self.instructions(name, r"^(ld|st)\.global\.(v4\..32|v2\..64)")
        self.assertEqual({x[:2] for x in wide}, {"ld", "st"})

    def test_warps_meet_in_shared_memory_between_barriers(self):
        (kernel,) = self.kernels("softmax")
        order = re.findall(r"\b(st\.shared|ld\.shared|bar\.sync)", kernel.ptx)
        self.assertEqual(order[-8:], ["st.shared", "bar.sync", "ld.shared", "bar.sync"] * 2)

    def test_a_row_that_fits_is_loaded_once(self):
        # Each of 128 threads has two vectors of the 1,000 elements.
        self.assertEqual(self.instructions("softmax", r"^ld\.global").total(), 2)

    @parameterized.parameters(
        *("subtract", "odd length", "softmax", "short rows", "wide rows", "leading axis", "loop"),
        *("layer norm backward", "outer product backward", "small items", "tape", "cloud gradient"),
        *("stencil", "chains", "pairs", "cumsum", "odd items"),
    )
    def test_needs_no_local_memory(self, name):
        self.assertEqual({(x.frame, x.spilled) for x in self.kernels(name)}, {(0, 0)})

    def test_a_short_tape_is_on_the_stack(self):
        self.assertBetween(self.kernels("short tape")[0].frame, 1600, 2048)
        self.assertEqual(self.report("short tape")["temporary bytes"], 0)

    def test_a_function_is_compiled_once(self):
        self.assertEqual(self.instructions("functions", r"^call\.").total(), 70)

    @parameterized.parameters("cut", "cut tape", "cut operations")
    def test_the_pieces_of_a_long_kernel_stay_functions(self, name):
        self.assertGreater(len(set(re.findall(r"jaxkern_piece\d+", self.kernels(name)[0].ptx))), 1)

    @parameterized.parameters("cut", "cut operations", "repeated")
    def test_scratch_is_aligned_for_the_vectors_that_a_piece_moves(self, name):
        (kernel,) = self.kernels(name)
        caller = kernel.ptx.partition(".entry ")[2].partition(".func ")[0]
        self.assertRegex(caller, r"\.local \.align 16 ")
        starts = re.findall(r"%SPL?, (\d+);", caller)
        self.assertEqual({int(x) % 16 for x in starts}, {0})

    def test_a_repeated_body_is_compiled_once(self):
        self.assertEqual(self.kernels("repeated")[0].ptx.count("call.uni jaxkern_piece0"), 4)

    @parameterized.parameters("subtract", "short inner axis", "short rows", "loop")
    def test_warps_do_not_wait_for_each_other(self, name):
        self.assertEmpty(self.instructions(name, r"\.shared"))
        self.assertEqual(self.barriers(name), 0)

    @parameterized.parameters(PTX_FLOATS.items())
    def test_arithmetic_is_ieee_and_is_not_contracted(self, dtype, f):
        used = set(self.instructions(f"arithmetic {dtype}", rf"\.{f}$"))
        exact = {f"{op}.rn.{f}" for op in ("mul", "div", "sqrt")} | {f"cvt.rni.{f}.{f}"}
        self.assertEqual(used - {f"add.rn.{f}", f"rcp.rn.{f}"}, exact)

    @parameterized.parameters(PTX_FLOATS.items())
    def test_fma_fuses(self, dtype, f):
        self.assertEqual(set(self.instructions(f"fma {dtype}", rf"\.{f}$")), {f"fma.rn.{f}"})

    def test_nothing_drops_a_nan_or_the_sign_of_zero(self):
        used = set(self.instructions("signs float32", r"\.f32$"))
        self.assertEqual(used, {"max.NaN.f32", "min.NaN.f32", "neg.f32"})
        self.assertEqual(set(self.instructions("row max", r"^max")), {"max.NaN.f32"})
        self.assertNotEmpty(self.instructions("signs float64", r"^setp\.(nan|num)"))

    @parameterized.parameters(*PTX_FLOATS)
    def test_logarithms_and_sines_are_not_the_approximate_instructions(self, dtype):
        self.assertEmpty(self.instructions(f"logarithms {dtype}", r"^(lg2|sin|cos)\."))

    def test_exp_reduces_its_argument_first(self):
        # One product and ex2.approx would have an error that grows with the argument.
        self.assertGreaterEqual(self.instructions("exp float32", r"^fma\.").total(), 3)

    @parameterized.parameters(("bfloat16", "bf16"), ("float16", "f16"))
    def test_halves_round_to_nearest(self, name, half):
        roundings = self.instructions(name, rf"^cvt\..*\.{half}(x2)?\.f32|^sub\..*{half}")
        self.assertNotEmpty(roundings)
        for instruction in roundings:
            self.assertIn(".rn.", instruction)

    @parameterized.parameters("past 2**31 floats", "past 2**31 bytes", "past 2**32 bytes")
    def test_large_offsets_are_never_signed_32_bit(self, name):
        self.assertEmpty(self.instructions(name, r"^(cvt\.s64\.s32|(mul|mad)\.wide\.s32)"))

    def test_operands_that_may_be_unaligned_are_copied(self):
        self.assertEqual(self.report("unaligned")["copies"], 2)

    @parameterized.parameters(
        "subtract",
        "short inner axis",
        "leading axis",
        "donated",
        "complex",
        "bool",
        "past 2**31 bytes",
    )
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
