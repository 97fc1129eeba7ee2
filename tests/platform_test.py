"""The paths that macOS and a Linux with no /proc take, and kernels compiled for macOS."""

import importlib.util
import os
import pathlib
import shlex
import unittest
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import machine
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from machine import X, new_kernel

import jaxkern as jk
from jaxkern.cpu import cache, compiler, platform

ZIG = importlib.util.find_spec("ziglang")
# A 64-bit Mach-O file's first words: its mark, Arm, and after the subtype, that it is a library.
MACH_O, ARM64, DYLIB = 0xFEEDFACF, 0x0100000C, 6


class WithoutProcTest(machine.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(platform, "PROC", self.folder / "nothing"))
        self.enterContext(mock.patch.object(cache, "_FEW_KERNELS", 0))
        (temporary := self.folder / "temporary").mkdir()
        self.temporary = self.enterContext(mock.patch("tempfile.tempdir", str(temporary)))

    def test_kernels_are_compiled_and_kept_and_leave_no_other_file(self):
        for kernel, want in (new_kernel(), new_kernel()):
            self.assertSame(kernel(X), want)
        self.assertLen(self.entries(), 2)
        self.assertEmpty(os.listdir(self.temporary))

    def test_a_cached_kernel_loads_and_outlives_its_file(self):
        kernel, want = new_kernel()
        entry = self.plant(kernel)
        self.remove_compiler()
        self.assertSame(kernel(X), want)
        entry.write_bytes(b"")
        self.assertSame(kernel(X), want)


class AppleCompilerTest(machine.TestCase):
    @parameterized.parameters((0, "c++"), (2, "zig"))
    def test_it_is_taken_only_if_the_tools_behind_it_are_installed(self, status, want):
        (script := self.folder / "xcode-select").write_text(f"#!/bin/sh\nexit {status}\n")
        script.chmod(0o700)
        os.environ.pop("CXX", None)
        os.environ["PATH"] = str(self.folder)
        with (
            mock.patch.object(platform, "IS_MACOS", True),
            mock.patch("shutil.which", {"c++": "/usr/bin/c++"}.get),
            mock.patch("importlib.util.find_spec", return_value=mock.Mock(origin="/zig/a.py")),
        ):
            self.assertEqual(pathlib.Path(compiler.find()[0]).name, want)


def heat(u):
    return lax.fori_loop(0, 9, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1)) / 2, u)


@unittest.skipUnless(ZIG, "needs the extra `compiler`")
class MacosTest(machine.TestCase):
    @parameterized.named_parameters(
        ("elements", jk.elementwise(lambda x: jnp.sin(x) ** x % lax.erf(x)), (99,), "f8"),
        ("rows", jax.grad(lambda x: jk.softmax(x)[0, 0]), (9, 99), "f2"),
        ("lanes", jk.vmap(lambda a: jnp.sort(jnp.linalg.inv(a))), (99, 3, 3), "f4"),
        ("tiles", jk.vmap(lambda a: jnp.linalg.cholesky(a @ a.T)), (99, 40, 40), "f4"),
        ("threads", jk.vmap(heat), (1, 500, 500), "f4"),
    )
    @harness.slow
    def test_a_kernel_of_each_kind_compiles(self, function, shape, dtype):
        zig = pathlib.Path(ZIG.origin).with_name("zig")
        os.environ["CXX"] = shlex.join([str(zig), "c++", "-target", "aarch64-macos", "-Werror"])
        with (
            mock.patch.object(platform, "IS_MACOS", True),
            mock.patch.object(compiler, "target", return_value="neon"),
            mock.patch.object(platform, "load_copy") as load,
        ):
            jax.jit(function).lower(jax.ShapeDtypeStruct(shape, dtype))
        _, library, symbol = load.call_args.args
        self.assertEqual(
            np.frombuffer(library, "<u4", 4)[[0, 1, 3]].tolist(), [MACH_O, ARM64, DYLIB]
        )
        self.assertIn(symbol.encode(), library)


if __name__ == "__main__":
    absltest.main()
