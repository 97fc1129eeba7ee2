"""Cases aimed at what the schedule of an item that runs alone assumes."""

from unittest import mock

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import jaxkern as jk
from jaxkern.ir.memory import Storage, memory_of
from jaxkern.schedule import groups


class AloneTest(harness.TestCase):
    def check(self, function, *args, form="group"):
        want = jax.jit(jax.vmap(function))(*args)
        with forcing.forced(forcing.FORMS[form]) as record:
            got = jax.jit(jk.vmap(function))(*args)
        self.assertTrue(record.ran())
        self.assertClose(got, want, scale=harness.typical(want))

    def whole(self, *shape):
        """Whole numbers, whose sums are exact in any order."""
        return self.rng.integers(-9, 10, shape).astype(np.float64)

    def test_lanes_past_the_end_of_a_table_stay_in_bounds(self):
        table = np.arange(37, dtype=np.int32) % 7 + 10**9
        self.check(
            lambda x: x[jnp.asarray(table) + 0 * lax.iota("int32", 37) - 10**9], self.whole(2, 37)
        )

    def test_an_empty_result(self):
        self.check(lambda x, y: (x + 1, y[:, None] * x), self.whole(2, 37), self.whole(2, 0))

    def test_a_carry_that_no_step_reads(self):
        def last(x):
            return lax.fori_loop(0, 50, lambda i, _: jnp.pad(x[1:-1, 1:-1] * i, 1), x)

        self.check(last, self.whole(2, 20, 37))

    def test_a_constant_edge_costs_no_copy(self):
        def smoothed(x):
            return lax.fori_loop(0, 50, lambda _, u: jnp.pad(u[2:, 1:-1] - u[1:-1, :-2], 1) / 2, x)

        if jax.default_backend() != "cpu" or harness.INTERPRETS:
            self.skipTest("it looks at a CPU's kernel")
        with mock.patch.object(
            groups, "item_on_each_thread", wraps=groups.item_on_each_thread
        ) as spy:
            self.check(smoothed, self.whole(2, 20, 37))
        copies = memory_of(spy.call_args.args[0].graph).opening.values()
        self.assertEmpty([x for each in copies for x in each if isinstance(x.source, Storage)])

    def test_choices_inside_choices_do_not_multiply(self):
        def unshuffled(x):
            for _ in range(16):
                x = jnp.concatenate([x[1::2], x[::2]])
            return x

        x = self.whole(2, 1000)
        want = np.stack([unshuffled(row) for row in x])
        with forcing.forced(forcing.FORMS["group"]):
            self.assertSame(jax.jit(jk.vmap(unshuffled))(x), want)

    def test_loops_end_in_lanes_past_the_end(self):
        def halvings(n):
            return lax.while_loop(lambda c: c[0] != 1, lambda c: (c[0] // 2, c[1] + 1), (n, 0))[1]

        x = self.rng.integers(1, 99, (2, 37))
        with forcing.forced(forcing.FORMS["group"]):
            got = jax.jit(jk.vmap(lambda row: jnp.pad(jk.vmap(halvings)(row), 3)))(x)
        self.assertSame(got, np.pad(np.log2(x).astype(int), ((0, 0), (3, 3))))

    def test_a_check_in_a_call_on_elements_is_made(self):
        def doubled(x):
            def zero(x):
                return jax.pure_callback(lambda y: y + 7, x, x, vmap_method="expand_dims")

            return lax.cond(x == 0, zero, lambda x: 2 * x, x)

        x = np.arange(-100.0, 100).reshape(2, 100)
        for form in ("group", "item_4"):
            with self.subTest(form), forcing.forced(forcing.FORMS[form]):
                got = jax.jit(jk.vmap(lambda row: jk.vmap(doubled)(row)))(x)
                self.assertSame(got, np.where(x == 0, 7, 2 * x))


if __name__ == "__main__":
    absltest.main()
