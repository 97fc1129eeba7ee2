"""The kernel cache and the compiler, with every fault that a machine may have."""

import contextlib
import errno
import importlib.util
import os
import pathlib
import shlex
import signal
import stat
import unittest
import warnings
from unittest import mock

import harness
import machine
from absl.testing import absltest, parameterized
from machine import X, new_kernel

import jaxkern as jk
from jaxkern import config
from jaxkern.cpu import cache, compiler, platform, store
from jaxkern.primitive import route

NOBODY = 65534
TRIPLE = "print(jk.elementwise(lambda x: 3 * x + 1)(jnp.arange(4.0)).sum())"


class CacheTest(machine.TestCase):
    def assertWorks(self):
        kernel, want = new_kernel()
        self.assertSame(kernel(X), want)

    def plant_forgery(self, kernel):
        """A well-formed entry that subtracts where it should add."""
        return self.plant(kernel, lambda source: source.replace(" + ", " - "))

    def test_only_the_user_can_read_or_write_it(self):
        self.addCleanup(os.umask, os.umask(0))
        self.assertWorks()
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (self.cache, *self.entries())]
        self.assertEqual(modes, [0o700, 0o600])

    def test_a_hit_runs_the_entry_and_needs_no_compiler(self):
        kernel, want = new_kernel()
        self.plant_forgery(kernel)
        self.remove_compiler()
        self.assertSame(kernel(X), 2 * X - want)

    @harness.slow
    def test_many_processes_on_a_cold_cache(self):
        # No compile starts until all four have missed.
        self.script_compiler(
            'touch arrived.$$; until [ "$(ls arrived.* | wc -l)" = 4 ] || [ $((n += 1)) = 2000 ]\n'
            'do sleep 0.05; done; real "$@"'
        )
        processes = [self.start(TRIPLE) for _ in range(4)]
        self.assertEqual([self.output(process) for process in processes], ["22.0"] * 4)
        self.assertLen(self.entries(), 1)
        self.remove_compiler()
        self.assertEqual(self.python(TRIPLE), "22.0")

    @harness.slow
    def test_a_process_killed_while_it_compiles(self):
        with mock.patch.dict(os.environ, TMPDIR=str(self.folder)):
            self.script_compiler(
                'real "$@"; for o; do :; done; truncate -s 999 "$o"; kill -9 $PPID'
            )
            self.assertEqual(self.start(TRIPLE).wait(machine.TIMEOUT), -signal.SIGKILL)
        self.assertEmpty(self.entries())
        self.assertEqual(self.python(TRIPLE), "22.0")

    def test_a_killed_compiler_leaves_no_entry(self):
        self.script_compiler('real "$@"; kill -9 $$')
        with self.assertRaisesRegex(NotImplementedError, "failed with status -9"):
            self.assertWorks()
        self.assertEmpty(self.entries())

    @parameterized.named_parameters(
        ("empty", lambda data: b""),
        ("truncated", lambda data: data[: len(data) // 2]),
        ("zeroed", lambda data: data[:1024] + bytes(1024) + data[2048:]),
        ("one_bit", lambda data: data[:1200] + bytes([data[1200] ^ 1]) + data[1201:]),
    )
    def test_a_damaged_entry_is_replaced(self, damage):
        kernel, want = new_kernel()
        entry = self.plant(kernel)
        entry.write_bytes(damage(entry.read_bytes()))
        self.assertIsNone(store.fetch(self.cache, entry.name))
        self.assertSame(kernel(X), want)
        self.assertEqual(store.fetch(self.cache, entry.name), entry.read_bytes()[:-32])

    @parameterized.named_parameters(
        ("group_entry", lambda entry: entry.chmod(0o660)),
        ("world_entry", lambda entry: entry.chmod(0o602)),
        ("group_folder", lambda entry: entry.parent.chmod(0o770)),
        ("world_folder", lambda entry: entry.parent.chmod(0o1707)),
        ("link", lambda entry: entry.symlink_to(entry.rename(entry.parents[1] / entry.name))),
    )
    def test_what_others_can_write_is_not_loaded(self, expose):
        kernel, want = new_kernel()
        expose(self.plant_forgery(kernel))
        self.assertSame(kernel(X), want)

    @parameterized.parameters("entry", "folder")
    def test_what_others_own_is_not_loaded(self, which):
        kernel, want = new_kernel()
        entry = self.plant_forgery(kernel)
        try:
            os.chown(entry if which == "entry" else self.cache, NOBODY, NOBODY)
        except OSError:
            self.skipTest("only root can give a file away, and not in a sandbox")
        self.assertSame(kernel(X), want)

    def test_a_loaded_kernel_outlives_a_change_to_its_file(self):
        kernel, want = new_kernel()
        entry = self.plant(kernel)
        self.remove_compiler()
        self.assertSame(kernel(X), want)
        entry.write_bytes(b"")
        self.assertSame(kernel(X), want)

    @machine.needs_proc
    def test_a_kernel_takes_few_mappings_and_no_descriptor(self):
        self.assertWorks()
        kernel, want = new_kernel()
        key, descriptors = self.plant(kernel).stem, os.listdir("/proc/self/fd")
        self.assertSame(kernel(X), want)
        self.assertBetween(pathlib.Path("/proc/self/maps").read_text().count(key), 1, 3)
        self.assertEqual(os.listdir("/proc/self/fd"), descriptors)

    def test_kernels_stop_loading_before_the_mappings_run_out(self):
        for name, text in ("sys/vm/max_map_count", "50\n"), ("self/maps", "a mapping\n" * 46):
            (self.folder / name).parent.mkdir(parents=True)
            (self.folder / name).write_text(text)
        self.enterContext(mock.patch.object(platform, "PROC", self.folder))
        self.enterContext(mock.patch.object(cache, "_FEW_KERNELS", 0))
        with self.assertRaisesRegex(NotImplementedError, "limit of 50 .*vm.max_map_count"):
            self.assertWorks()

    @machine.needs_proc
    def test_an_interrupt_stops_the_compiler_and_its_children(self):
        self.script_compiler("sleep 600 & echo $! >child; sleep 0.5; kill -INT $PPID; wait")
        # A shell makes what it runs in the background ignore the signal.
        code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {TRIPLE}"
        self.assertEqual(self.start(code).wait(machine.TIMEOUT), -signal.SIGINT)
        status = pathlib.Path("/proc", (self.folder / "child").read_text().strip(), "status")
        with contextlib.suppress(FileNotFoundError):
            self.assertIn("zombie", status.read_text())

    @machine.needs_proc
    def test_the_folder_cannot_be_swapped_after_its_check(self):
        with store.user_folder() as folder:
            self.cache.rename(self.folder / "moved")
            self.cache.mkdir()
            (self.cache / "forgery").touch()
            self.assertEmpty(os.listdir(folder))

    # Permissions do not stop root, so the file system's refusal is staged.
    @parameterized.parameters(("os.open", errno.EROFS), ("os.replace", errno.ENOSPC))
    def test_a_read_only_or_full_folder(self, name, code):
        real = getattr(os, name.removeprefix("os."))

        def refuse(path, *args, **kwargs):
            if ".so." in str(path):
                raise OSError(code, os.strerror(code))
            return real(path, *args, **kwargs)

        with mock.patch(name, refuse), self.assertLogs("jaxkern") as logs:
            self.assertWorks()
            self.assertWorks()
        self.assertLen(logs.output, 1)
        self.assertIn(os.strerror(code), logs.output[0])
        self.assertEmpty(self.entries())

    def test_a_folder_that_cannot_be_made(self):
        self.cache.touch()
        with self.assertLogs("jaxkern"):
            self.assertWorks()

    @parameterized.parameters("my caché/$(naïve) 'x'", "-latin-\udce9")
    def test_any_name_for_the_folders(self, name):
        self.cache, scratch = self.folder / name, self.folder / "scratch" / name
        scratch.mkdir(parents=True)
        os.environ["JAXKERN_CACHE_DIR"] = str(self.cache)
        with mock.patch("tempfile.tempdir", str(scratch)):
            self.assertWorks()
        self.assertLen(self.entries(), 1)
        self.assertEmpty(os.listdir(scratch))

    def test_no_home(self):
        for name in ("HOME", "XDG_CACHE_HOME", "JAXKERN_CACHE_DIR"):
            os.environ.pop(name, None)
        with mock.patch("pwd.getpwuid", side_effect=KeyError):
            self.assertIsNone(config.cache_dir())
            self.assertWorks()

    def test_the_least_recently_used_go_first(self):
        kernel, want = new_kernel()
        used = self.plant(kernel)
        old, recent, notes = (self.cache / f"{name}.so" for name in ("0" * 32, "1" * 32, "mine"))
        for age, path in enumerate((used, notes, old, recent)):
            if path != used:
                path.write_bytes(bytes(600_000))
            os.utime(path, (age, age))
        os.environ["JAXKERN_CACHE_MB"] = "1"
        self.assertSame(kernel(X), want)
        self.assertWorks()
        self.assertEqual(
            [p.exists() for p in (used, notes, old, recent)], [True, True, False, True]
        )

    def test_small_entries_seldom_look_through_the_folder(self):
        with store.user_folder() as folder, mock.patch("os.listdir", wraps=os.listdir) as listed:
            for i in range(200):
                store.put(folder, f"{i:032x}.plan", b"plan")
        self.assertLess(listed.call_count, 20)


class CompilerTest(machine.TestCase):
    def test_a_failure_shows_the_command_and_the_output(self):
        self.script_compiler('real -Dmaths=1 "$@"')
        with self.assertRaisesRegex(NotImplementedError, r"(?s)\$ '.*staged c\+\+' -std=.*error: "):
            new_kernel()[0](X)

    def test_without_one_kernels_run_as_plain_xla_after_one_warning(self):
        os.environ.pop("CXX", None)
        os.environ["PATH"] = str(self.folder)
        self.enterContext(mock.patch.dict("sys.modules", ziglang=None))
        self.enterContext(mock.patch.object(route, "_warned_here", set()))
        self.use("auto")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for kernel, want in (new_kernel(), new_kernel()):
                self.assertSame(kernel(X), want)
        self.assertEqual([warning.category for warning in caught], [jk.FallbackWarning])
        self.assertRegex(str(caught[0].message), r"no C\+\+ compiler.*jaxkern\[compiler\]")

    def test_cxx_may_have_arguments(self):
        os.environ["CXX"] = "sh -c 'echo told so; exit 3'"
        with self.assertRaisesRegex(NotImplementedError, r"(?s)status 3.*\ntold so\n"):
            new_kernel()[0](X)

    @unittest.skipUnless(importlib.util.find_spec("ziglang"), "needs the extra jaxkern[compiler]")
    def test_ziglang_is_the_last_resort_and_keeps_to_the_target(self):
        library = self.folder / "sse2.so"
        os.environ.pop("CXX", None)
        os.environ.pop("HOME", None)
        os.environ["PATH"] = str(self.folder)
        self.assertEndsWith(compiler.find()[0], "zig")
        kernel, want = new_kernel()
        self.assertSame(kernel(X), want)
        if compiler.target() != "neon":
            compiler.build(["#ifdef __SSE3__\n#error beyond SSE2\n#endif\n"], "sse2", library)

    def test_the_self_check(self):
        run = "import runpy; runpy.run_module('jaxkern', run_name='__main__')"
        report = dict((line[:12].strip(), line[12:]) for line in self.python(run).splitlines())
        want = {"simd": compiler.target(), "cache": str(self.cache), "own kernel": "ok"}
        self.assertDictContainsSubset(want, report)


class FlagsTest(machine.TestCase):
    NAN_TEST = "print(bool(jk.elementwise(lambda a: (a != a) & (a != 70123))(np.float32('nan'))))"

    @harness.slow
    def test_options_in_cxx_change_neither_this_run_nor_a_later_one(self):
        command = shlex.join([*compiler.find(), "-ffinite-math-only", "-ffast-math"])
        self.assertEqual(self.python(self.NAN_TEST, CXX=command), "True")
        self.assertEqual(self.python(self.NAN_TEST), "True")
        self.assertLen(self.entries(), 2)

    def test_a_wrapper_that_adds_fast_maths_is_refused(self):
        self.script_compiler('real "$@" -ffinite-math-only')
        with self.assertRaisesRegex(NotImplementedError, "needs IEEE arithmetic"):
            machine.new_kernel()[0](machine.X)
        self.assertEmpty(self.entries())


if __name__ == "__main__":
    absltest.main()
