"""Whole items as GPU kernels, on a GPU if there is one and otherwise interpreted."""

import dataclasses
import re
from unittest import mock

import h100
import harness
import item_table
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import jaxkern as jk
from jaxkern.gpu import launcher
from jaxkern.schedule import choice
from jaxkern.schedule.forms import sums

QUICK = ("small arrays", "buffer")


def array(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def kernel_product(x, y, v):
    return jk.vmap(lambda p: jnp.exp(-((p - y) ** 2).sum(-1)) @ v)(x).sum()


class ItemsTest(harness.TestCase):
    backend = "native" if jax.default_backend() == "gpu" else "interpret"

    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(choice, "may_gain_alone", return_value=False))

    def check(self, name):
        item = item_table.PROGRAMS[name]
        args = item.operands(self.rng)
        got, want = (jax.jit(item.mapped(vmap))(*args) for vmap in (jk.vmap, jax.vmap))
        self.assertClose(got, want, 1024, harness.typical(want))
        return jk.explain(item.mapped(jk.vmap), *map(jnp.asarray, args))

    def use_atomics(self):
        self.enterContext(mock.patch.multiple(sums, _FEW_TERMS=0, _FEW_ENTRIES=0))

    @harness.sweep(harness.product(name=item_table.PROGRAMS), quick=lambda name: name in QUICK)
    def test_values_and_gradients(self, name):
        self.assertNotIn("atomic", self.check(name))

    @harness.sweep(
        harness.product(name=["table", "pairwise product", "pairwise masked", "interp"]),
        quick=lambda name: name == "table",
    )
    def test_gradients_by_atomics(self, name):
        self.use_atomics()
        self.assertIn("with atomic sums", self.check(name))

    def test_atomics_for_each_of_a_batch_of_tables(self):
        self.use_atomics()
        i, tables = self.rng.integers(0, 70, (3, 21)), self.normal((3, 70), np.complex64)

        def gradient(vmap):
            batch = jax.vmap(vmap(lambda i, table: abs(table[i] * table[0]), (0, None)))
            return jax.jit(jax.grad(lambda tables: batch(i, tables).sum()))(tables)

        want = gradient(jax.vmap)
        self.assertClose(gradient(jk.vmap), want, scale=harness.typical(want))

    def test_blocks_reuse_their_scratch(self):
        target = dataclasses.replace(launcher.TARGET, ample_scratch=1, stack_bytes=0)
        self.enterContext(mock.patch.object(launcher, "TARGET", target))
        self.enterContext(mock.patch.object(item_table, "ITEMS", 300))
        for name in ("scan", "buffer"):
            self.assertIn("1 block of 128 threads in 3 steps", self.check(name))

    def test_a_warp_adds_to_a_shared_entry_once(self):
        self.use_atomics()
        self.assertRegex(self.check("pairwise product"), r"add v\d+ across 0b11111")


class PlanTest(harness.TestCase):
    backend = "interpret"

    def test_a_thread_has_one_item(self):
        self.assertIn(
            "8 blocks of 128 threads,", jk.vmap(lambda a: a @ a).explain(array(999, 3, 3))
        )

    def test_a_pairwise_gradient_holds_no_array_of_pairs(self):
        n = 100_000
        operands = array(n, 3), array(n, 3), array(n)
        text = h100.lower(jax.grad(kernel_product, (0, 1, 2)), *operands)
        shapes = re.findall(r"tensor<((?:\d+x)+)", text)
        self.assertLess(max(np.prod(list(map(int, x.split("x")[:-1]))) for x in shapes), 4 * n)

    def test_one_long_item_has_scratch_for_one_thread(self):
        self.enterContext(mock.patch.object(choice, "may_gain_alone", return_value=False))
        reverse = jk.vmap(lambda x: jnp.cumsum(jnp.cumsum(x)[::-1])[::3])
        sizes = re.findall(r"global float32\[(\d+)\]", reverse.explain(array(1, 30_000)))
        self.assertGreater(len(sizes), 2)
        self.assertLessEqual(max(map(int, sizes)), 30_000)

    def test_many_items_add_to_a_short_table_in_place(self):
        gradient = jax.grad(lambda table, i: jk.vmap(lambda i: table[i] ** 2)(i).sum())
        positions = jax.ShapeDtypeStruct((2**22,), np.int32)
        self.assertIn("with atomic sums", jk.explain(gradient, array(100), positions))

    def test_fuse_takes_only_loops_and_pairs(self):
        def loop(x):
            return lax.fori_loop(0, 500, lambda _, y: jnp.sin(y) + x, x)

        def pairs(x):
            return jnp.exp(-((x[:, None] - x) ** 2)) @ x

        def chain(x):
            return jax.nn.softmax(jnp.sin(x.reshape(-1, 128)) ** x[0])

        for function, size, calls in ((loop, 4096, 1), (pairs, 4096, 1), (chain, 2**20, 0)):
            text = h100.lower(jk.fuse(function), array(size))
            self.assertEqual(text.count(h100.KERNEL_CALL), calls, function)


if __name__ == "__main__":
    absltest.main()
