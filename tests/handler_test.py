"""The FFI handler: wrong calls, stale executables, its version, and its use of memory."""

import os
import shutil
import unittest

import jax
import machine
import numpy as np
from absl.testing import absltest, parameterized

import jaxkern as jk
from jaxkern.cpu import cache

X = np.arange(15, dtype=np.float32).reshape(3, 5)


def ffi_call(key, operands, results, shape=X.shape, axes=()):
    call = jax.ffi.ffi_call("jaxkern", [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in results])
    shape, axes = np.array(shape, np.int64), np.array(axes, np.int64)
    return jax.block_until_ready(call(*operands, key=key, name="by_hand", shape=shape, axes=axes))


class WrongCallTest(machine.TestCase):
    def key(self, kernel, *operands):
        return cache.load(machine.source_of(kernel, *operands))

    def assertRefused(self, cause):
        errors = (jax.errors.JaxRuntimeError, ValueError)
        return self.assertRaisesRegex(errors, rf"cannot run by_hand\(\): .*{cause}")

    def test_a_right_call_works(self):
        self.assertSame(ffi_call(self.key(jk.add, X, X), [X, X[:1]], [X])[0], X + X[:1])

    @parameterized.named_parameters(
        ("few_operands", "takes 2 operands", {"operands": [X]}),
        ("many_operands", "takes 2 operands", {"operands": [X] * 3}),
        ("many_results", "gives 1 results", {"results": [X] * 2}),
        ("operand_dtype", "buffer 1 has XLA element type", {"operands": [X, X.astype("i1")]}),
        ("result_dtype", "buffer 2 has XLA element type", {"results": [X.astype("f2")]}),
        ("operand_shape", r"buffer 1 has shape \(3, 4\)", {"operands": [X, X[:, :4]]}),
        ("operand_rank", r"buffer 0 has shape \(5\)", {"operands": [X[0], X]}),
        ("result_shape", r"buffer 2 has shape \(2, 5\)", {"results": [X[:2]]}),
        ("larger_domain", r"does not fit the domain \(3, 50\)", {"shape": (3, 50)}),
        ("negative_domain", "empty or too large", {"shape": (3, -5)}),
        ("overflowing_domain", "empty or too large", {"shape": (2**40, 2**40)}),
        ("row_axes", "cannot take row axes", {"axes": (1,)}),
        ("unknown_key", "not loaded", {"key": "0" * 32}),
    )
    def test_element_wise(self, cause, change):
        right = {"key": self.key(jk.add, X, X), "operands": [X, X], "results": [X]}
        with self.assertRefused(cause):
            ffi_call(**right | change)

    @parameterized.parameters([((),), ((2,),), ((-1,),), ((1, 0),), ((1, 1),)])
    def test_row_axes(self, axes):
        with self.assertRefused("cannot take row axes"):
            ffi_call(self.key(jk.softmax, X), [X], [X], axes=axes)

    def test_a_row_where_one_value_belongs(self):
        with self.assertRefused(r"buffer 1 has shape \(3, 5\)"):
            ffi_call(self.key(jk.logsumexp, X), [X], [X], axes=(1,))

    def test_a_sum_of_bools(self):
        with self.assertRefused(r"buffer 2 has shape \(1, 5\)"):
            ffi_call(self.key(jk.less, X, X), [X, X], [X[:1] > 0])


class OtherProcessTest(machine.TestCase):
    def test_the_persistent_compilation_cache_hits_with_or_without_the_kernel_cache(self):
        code = """
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            result = jax.jit(jax.grad(jk.elementwise(lambda x: x * x * x)))(np.float32(2))
            counts = (events.count(f"/jax/compilation_cache/cache_{x}") for x in ("hits", "misses"))
            print(result, *counts)
        """
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(self.folder / "xla")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        self.assertEqual(self.python(code), "12.0 0 1")
        self.assertEqual(self.python(code), "12.0 1 0")
        shutil.rmtree(self.cache)
        self.assertEqual(self.python(code), "12.0 1 0")

    def test_an_executable_without_its_kernel_is_an_error(self):
        code = """
            import pathlib, pickle, sys
            from jax.experimental import serialize_executable as executables
            file, x = pathlib.Path("executable"), np.ones(3, np.float32)
            if file.exists():
                jk.add(x, x)
                try:
                    print(executables.deserialize_and_load(*pickle.loads(file.read_bytes()))(x, x))
                except (jax.errors.JaxRuntimeError, ValueError) as error:
                    print(error)
            else:
                compiled = jax.jit(jk.hypot).lower(x, x).compile()
                file.write_bytes(pickle.dumps(executables.serialize(compiled)))
        """
        self.python(code)
        self.assertIn("cannot run hypot(): its code is not loaded", self.python(code))

    def test_a_jaxlib_that_refuses_the_handler_gives_a_fallback(self):
        # A handler that answers no question is refused, as one of an unknown version is.
        code = """
            import ctypes, importlib.util, pathlib, sys, warnings
            import jax
            folder = pathlib.Path(importlib.util.find_spec("jaxkern").origin).parent
            spec = importlib.machinery.PathFinder.find_spec("jaxkern._runtime", [str(folder)])
            runtime = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(runtime)
            mute = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
            runtime.handler, runtime.ffi_version = lambda: jax.ffi.pycapsule(mute), (0, 0)
            import jaxkern as jk
            with warnings.catch_warnings(record=True) as caught:
                print(jk.add(jax.numpy.arange(4), 1).sum(), jk.multiply(2, 3))
            print(*(x.message for x in caught))
        """
        self.assertRegex(
            self.python(code, prelude="", JAXKERN_BACKEND="auto"),
            r"^10 6\nadd\(\) runs as plain XLA.* FFI 0\.0.*build jaxkern again[^(]*$",
        )

    @machine.needs_proc
    def test_memory_is_flat_over_100_000_calls(self):
        code = """
            import resource
            # One call has scratch and a sum over rows, and the other is worth threads.
            step = jax.jit(jax.grad(lambda w, x: jk.rms_norm(x, w).sum()))
            operands = jnp.ones(256), jnp.ones((8, 256))
            costly = jax.jit(jk.pow), (jnp.ones(2**15),) * 2
            for calls in (10_000, 100_000):
                for i in range(calls):
                    function, args = (step, operands) if i % 4 else costly
                    function(*args).block_until_ready()
                print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
        """
        warm, after = map(int, self.python(code).split())
        # The smallest allocation, leaked by each call, would be three times this.
        self.assertLess(after - warm, 2**20)

    @unittest.skipUnless(os.path.isdir("/sys/kernel/mm/transparent_hugepage"), "needs huge pages")
    @parameterized.parameters(("", "True"), ("0", "False"))
    def test_the_switch_for_huge_pages(self, setting, advised):
        code = """
            import re
            result = jk.add(np.ones((4096, 1), np.float32), np.ones(4096, np.float32))
            middle = result.block_until_ready().unsafe_buffer_pointer() + result.nbytes // 2
            maps = open("/proc/self/smaps").read()
            for start, end, flags in re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", maps):
                if int(start, 16) <= middle < int(end, 16):
                    print("hg" in flags.split())
        """
        self.assertEqual(self.python(code, JAXKERN_HUGE_PAGES=setting), advised)


if __name__ == "__main__":
    absltest.main()
