"""Stages the machine for a test: its cache folder, its compilers, and other processes on it."""

import itertools
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile
import textwrap
import unittest
from unittest import mock

import harness
import jax
import numpy as np

import jaxkern as jk
from jaxkern.cpu import cache, compiler, store

TIMEOUT = 300
needs_proc = unittest.skipUnless(os.path.isdir("/proc/self"), "needs Linux's /proc")
X = np.arange(37, dtype=np.float32)

_PRELUDE = "import jax, jax.numpy as jnp, numpy as np, jaxkern as jk\n"
# A process never unloads a kernel, so a test of the cache needs one that no other test has made.
_offsets = itertools.count(70_001)


def new_kernel():
    """A kernel that this process has not loaded, and its result for X."""
    offset = next(_offsets)
    return jk.elementwise(lambda x: x + offset), X + offset


def source_of(kernel, *operands):
    """The C++ of a call, without compiling it."""
    with mock.patch("jaxkern.cpu.cache.load", return_value=""):
        return kernel.explain(*operands).split("The source of kernel 1:\n")[1]


class TestCase(harness.TestCase):
    """Has a scratch folder, and an empty kernel cache in it."""

    @harness.cpu_only
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.cache = self.folder / "cache"
        self.enterContext(mock.patch.dict(os.environ, JAXKERN_CACHE_DIR=str(self.cache)))

    def entries(self):
        """The kernels, and any file that should not be there."""
        return sorted(x for x in self.cache.iterdir() if x.suffix != ".plan")

    def plant(self, kernel, change=lambda source: source):
        """Caches a kernel without loading it, as another process would have."""
        target, source = compiler.target(), source_of(kernel, X)
        key, library = cache.key_of(source, target), self.folder / "planted.so"
        compiler.build([change(cache.translation_unit([source], target))], target, library)
        with store.user_folder() as folder:
            store.put(folder, f"{key}.so", library.read_bytes())
        return self.cache / f"{key}.so"

    def remove_compiler(self):
        os.environ["CXX"] = str(self.folder / "missing")

    def script_compiler(self, script):
        """Sets CXX to a shell script, in which `real` runs the true compiler."""
        path = self.folder / "staged c++"
        path.write_text(f'#!/bin/sh\nreal() {{ {shlex.join(compiler.find())} "$@"; }}\n{script}\n')
        path.chmod(0o700)
        os.environ["CXX"] = str(path)

    def start(self, code, *args, prelude=_PRELUDE, **env):
        """Another Python, with this one's jaxkern, under backend("native")."""
        roots = [str(pathlib.Path(module.__file__).parents[1]) for module in (jk, jax)]
        process = subprocess.Popen(
            [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)],
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(roots), "JAXKERN_BACKEND": "native", **env},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def output(self, process):
        out, err = process.communicate(timeout=TIMEOUT)
        self.assertEqual(process.returncode, 0, out + err)
        return out.strip()

    def python(self, code, *args, **options):
        return self.output(self.start(code, *args, **options))
