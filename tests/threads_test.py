"""Results do not depend on who else is calling, on the number of cores, or on the process."""

import concurrent.futures
import multiprocessing
import os
import threading

import harness
import jax.numpy as jnp
import machine
from absl.testing import absltest
from machine import X

import jaxkern as jk

# Prints one digest for each distinct outcome among the callers. A deadlock is a timeout.
DIGESTS = """
    import concurrent.futures, hashlib, os, sys, threading
    callers, cores = map(int, sys.argv[1:])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import jax, numpy as np, jaxkern as jk

    def normal(*shape):
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)

    def with_gradients(function, *args):
        def both(*args):
            result, pullback = jax.vjp(function, *args)
            return result, *pullback(result)
        return jax.jit(both), args

    def spread(u):
        def step(u, _):
            return u + 0.1 * (jax.numpy.roll(u, 1, 0) - u) - u.mean(), (u**2).sum(0)
        return jax.lax.scan(step, u, length=5)

    cases = [
        with_gradients(jk.atan2, normal(700, 1), normal(515)),  # Sums over each axis.
        with_gradients(jk.atan2, normal(300_001), normal()),  # A sum of everything.
        with_gradients(jk.layer_norm, normal(900, 333), normal(333), normal(333)),
        with_gradients(jk.softmax, normal(1, 600_001)),  # A split row.
        with_gradients(lambda x: jk.softmax(x, axis=0), normal(50_001, 7)),
        with_gradients(jk.fuse(spread), normal(301, 303)),  # One item on all threads.
    ]
    barrier = threading.Barrier(callers)

    def digest(_):
        barrier.wait()
        results = [function(*args) for _ in range(2) for function, args in cases]
        return hashlib.sha256(b"".join(y.tobytes() for y in jax.tree.leaves(results))).hexdigest()

    with concurrent.futures.ThreadPoolExecutor(callers) as pool:
        print(*set(pool.map(digest, range(callers))))
"""


@jk.elementwise
def decorated(x, *, power=2):
    return x**power


def undecorated(row):
    return row - jnp.max(row)


def run_natively(kernels):
    with jk.backend("native"):
        return [kernel(*operands).tolist() for kernel, *operands in kernels]


class ThreadsTest(machine.TestCase):
    @harness.slow
    @absltest.skipUnless(hasattr(os, "sched_setaffinity"), "needs to choose its cores")
    def test_the_same_bits_from_one_core_and_from_16_threads(self):
        def digests(callers, cores, **env):
            return self.python(DIGESTS, callers, cores, prelude="", **env).split()

        # XLA gives its pool a thread for each device, even on a machine with fewer cores.
        crowded = digests(16, 64, XLA_FLAGS="--xla_force_host_platform_device_count=4")
        self.assertLen(crowded, 1)
        self.assertEqual(digests(1, 1), crowded)
        self.assertEqual(digests(16, 1), crowded)

    def test_threads_that_meet_a_new_kernel_compile_it_once(self):
        log = self.folder / "log"
        self.script_compiler('echo >> "$(dirname "$0")/log"; real "$@"')
        kernel, want = machine.new_kernel()
        barrier = threading.Barrier(16)

        def call(length):
            barrier.wait()
            with jk.backend("native"):
                return kernel(X[:length])

        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            for length, got in enumerate(pool.map(call, range(1, 17)), 1):
                self.assertSame(got, want[:length])
        self.assertEqual(log.read_text(), "\n")

    def test_kernels_pickle_for_a_spawned_worker(self):
        kernels = [(decorated, X), (jk.rowwise(undecorated), X), (jk.sub, X, 1), (jk.softmax, X)]
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            got = pool.submit(run_natively, kernels).result(machine.TIMEOUT)
        self.assertEqual(got, run_natively(kernels))
        self.assertEqual(got[:3], [(X**2).tolist(), (X - 36).tolist(), (X - 1).tolist()])


if __name__ == "__main__":
    absltest.main()
