"""A GPU's item on a warp, a block or the whole grid, and small items through shared memory."""

import dataclasses
from unittest import mock

import forcing
import h100
import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern.frontend.expand import SMALL_SIZES
from jaxkern.gpu import launcher
from jaxkern.ir.loops import Place
from jaxkern.schedule.forms import sums

_WHO = {
    "plain": "a warp for each item",
    "group": "a block of 128 threads for each item",
    "short": "a block of 256 threads for each item",
    "machine": "the whole grid",
}


def _layer(x, w):
    return jax.nn.softmax(jnp.tanh(w @ x))


class GpuGroupsTest(harness.TestCase):
    backend = "native" if jax.default_backend() == "gpu" else "interpret"

    def check(self, form, function, *args, in_axes=0, gradients=False):
        def run(vmap):
            mapped = vmap(lambda *args: function(*args), in_axes)
            return harness.with_gradients(mapped, args) if gradients else jax.jit(mapped)(*args)

        with forcing.forced(forcing.FORMS[form]) as record:
            got = run(jk.vmap)
        self.assertTrue(record.ran())
        if form in _WHO:
            self.assertIn(_WHO[form], record.summaries[0])
        self.assertClose(got, want := run(jax.vmap), scale=harness.typical(want))

    def doubles(self, *shape):
        return self.normal(shape, np.float64)

    @parameterized.parameters(*_WHO)
    def test_values_and_gradients(self, form):
        x, w = self.doubles(5, 40), self.doubles(33, 40) / 8
        self.check(form, _layer, x, w, in_axes=(0, None), gradients=True)

    @parameterized.parameters(*_WHO)
    def test_a_result_may_be_empty(self, form):
        self.check(form, lambda x, y: (x / x.sum(), y), self.doubles(3, 70), self.doubles(3, 0))

    def test_the_gradient_of_a_shared_number_needs_no_atomics(self):
        slope = jax.grad(lambda s, x: jk.vmap(lambda x: jnp.sin(s * x).cumsum().max())(x).sum())
        with forcing.forced(forcing.FORMS["group"]):
            text = jk.explain(slope, jnp.ones(()), jnp.ones((5, 70)))
        self.assertIn(_WHO["group"], text)
        self.assertNotIn("atomic", text)

    @parameterized.parameters("plain", "group")
    def test_atomic_sums_count_each_item_once(self, form):
        x, w = self.doubles(5, 40), self.doubles(33, 40) / 8
        with mock.patch.object(sums, "_FEW_TERMS", 0):
            self.check(form, _layer, x, w, in_axes=(0, None), gradients=True)

    @parameterized.parameters(*_WHO)
    def test_totals_of_integers_and_flags(self, form):
        def totals(x):
            return x.sum(), x.max(), jnp.bitwise_xor.reduce(x), (x > 98).any(), (x > 0).all()

        self.check(form, totals, self.rng.integers(0, 100, (1, 300)).astype(np.int8))

    def test_items_loop_for_different_counts(self):
        def shrink(x):
            return lax.while_loop(lambda y: (y * y).sum() > 1, lambda y: jnp.roll(y, 1) * 0.5, x)

        self.check("group", shrink, self.doubles(3, 70) * np.array([[0.01], [1], [30]]))

    @parameterized.parameters(1, 5, 7)
    def test_a_warp_past_the_end_does_not_update_the_last_result(self, items):
        def scale_row(x, i):
            return jnp.exp(x).at[i].multiply(x[3])

        self.check("plain", scale_row, self.doubles(items, 7, 70), self.rng.integers(0, 7, items))

    def test_a_warp_past_the_end_leaves_global_scratch_alone(self):
        def steps(x, i):
            y = jnp.exp(x).at[i].multiply(x[1])
            return y, lax.fori_loop(0, 2, lambda _, z: z[::-1] + 1, y)

        self.check("plain", steps, self.doubles(5, 2, 1100), self.rng.integers(0, 2, 5))

    def test_warps_are_not_numbered_past_32_bits(self):
        def lowered_in_groups(items):
            mapped = jk.vmap(lambda x, w: jnp.sin(x * w).sum(), (0, None))
            with forcing.forced(forcing.FORMS["plain"]) as record:
                h100.lower(mapped, jax.ShapeDtypeStruct((items,), np.float32), self.normal(64))
            return forcing.ALONE in record.lanes

        self.assertTrue(lowered_in_groups(2**31 - 4))
        self.assertFalse(lowered_in_groups(2**31 + 4))

    @parameterized.named_parameters(
        ("zeros", lambda x, i: jnp.zeros_like(x).at[i].set(x.sum()).at[2 * i].add(x[0])[::-1] * x),
        ("result", lambda x, i: jnp.exp(x).at[i].multiply(x[0])),
        ("both_versions", lambda x, i: ((y := jnp.exp(x)).at[i].add(y[0])[::-1] * y, y)),
        ("outside", lambda x, i: jnp.zeros_like(x).at[i + x.size].set(1.0) + x),
    )
    def test_blocks_share_a_large_array_with_single_writes(self, function):
        x = self.doubles(1, 20_000)
        with mock.patch.object(launcher, "run_kernel", wraps=launcher.run_kernel) as run:
            self.check("machine", function, x, np.array([77]))
        sizes = [y.size for call in run.call_args_list for y in call.args[2].arguments]
        self.assertEqual(max(sizes), x.size)

    @parameterized.product(dtype=(np.int8, np.float16, np.float32), entries=(18, 19))
    def test_staged_items(self, dtype, entries):
        x = self.rng.integers(-50, 50, (300, entries)).astype(dtype)
        self.check_staged(lambda x: (x[::-1], x + x[0]), x)

    def test_staged_gradients(self):
        x, w = self.doubles(300, 7), self.doubles(7)
        self.check_staged(lambda x, w: x[::-1] * w, x, w, in_axes=(0, None), gradients=True)

    def check_staged(self, *args, **options):
        with (
            mock.patch.object(
                launcher, "TARGET", dataclasses.replace(launcher.TARGET, few_blocks=1)
            ),
            mock.patch.object(launcher, "run_kernel", wraps=launcher.run_kernel) as run,
        ):
            self.check(f"item_{SMALL_SIZES[0]}", *args, **options)
        self.assertTrue(all(x.args[2].bytes_in(Place.GROUP) for x in run.call_args_list))


if __name__ == "__main__":
    absltest.main()
