"""The stages of a large stencil run a strip at a time, and that changes no bit."""

import dataclasses
from unittest import mock

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern import cpu
from jaxkern.cpu import launcher


def sliced(xp, u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def rolled(xp, u):
    return sum(xp.roll(u, k, axis) for k in (1, -2) for axis in (0, 1)) - 4 * u


def padded(mode):
    return lambda xp, u: sliced(xp, xp.pad(u, [(1, 1)] * 2 + [(0, 0)] * (u.ndim - 2), mode))


def halved(xp, u):
    return u[:-1:2] * u[1::2] + u[:-1:2, ::-1] - u[::-1][1::2]


STAGES = {
    "slices": sliced,
    "rolls": rolled,
    "zeros": padded("constant"),
    "reflections": padded("reflect"),
    "strides": halved,
}


def twice(stage, xp, u):
    return stage(xp, xp.sin(stage(xp, u)))


@harness.cpu_only
def skip_elsewhere(test):
    """Only a CPU has strips."""


class StripsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        skip_elsewhere(self)

    def run_alone(self, function, x, **changes):
        """The results, and whether each thread had scratch of its own."""
        groups = dataclasses.replace(cpu.TARGET.groups, **changes)
        with (
            forcing.forced(forcing.FORMS["group"]),
            mock.patch.object(launcher, "TARGET", dataclasses.replace(cpu.TARGET, groups=groups)),
        ):
            mapped = jk.vmap(lambda u: function(u))
            return jax.jit(mapped)(x), "task_scratch" in jk.explain(mapped, jnp.asarray(x))

    def check(self, function, x, want):
        got, has_strips = self.run_alone(function, x, **forcing.STRIPS)
        whole, had_strips = self.run_alone(function, x, long_rest=2)
        self.assertFalse(had_strips)
        self.assertClose(got, want, 64, scale=8)
        jax.tree.map(self.assertSame, got, whole)
        return has_strips

    @parameterized.product(name=list(STAGES), shape=[(1, 37, 35), (9, 23, 9, 10)])
    def test_two_stages(self, name, shape):
        x, stage = self.normal(shape, float), STAGES[name]
        want = np.stack([twice(stage, np, u) for u in x])
        self.assertTrue(self.check(lambda u: twice(stage, jnp, u), x, want))

    def test_in_a_time_loop(self):
        def step(xp, u):
            return u + twice(rolled, xp, u) / 99

        x = self.normal((1, 41, 34), float)
        want = step(np, step(np, step(np, x[0])))[None]
        self.assertTrue(
            self.check(lambda u: lax.fori_loop(0, 3, lambda _, u: step(jnp, u), u), x, want)
        )

    def test_a_strip_is_not_cut_again(self):
        def stages(xp, u):
            for _ in range(3):
                u = xp.sin(sum(k * xp.roll(u, k, 1) for k in range(1, 5)) / 9)
            return rolled(xp, u)

        x = self.normal((1, 47, 37), float)
        self.assertTrue(self.check(lambda u: stages(jnp, u), x, stages(np, x[0])[None]))

    def test_a_stage_that_has_a_result_too(self):
        def stages(xp, u):
            first = xp.sin(sliced(xp, u))
            return first * u[2:, 2:], sliced(xp, first)

        x = self.normal((1, 43, 17), float)
        self.assertTrue(
            self.check(lambda u: stages(jnp, u), x, [y[None] for y in stages(np, x[0])])
        )

    @parameterized.named_parameters(
        ("a total", lambda xp, y: sliced(xp, y) / abs(y).max()),
        ("a transposition", lambda xp, y: sliced(xp, y) + sliced(xp, y.T)),
        ("a gather", lambda xp, y: sliced(xp, y) * y[(y[2:, 0] > 0).astype(int) * 9, 2:]),
    )
    def test_a_stage_that_needs_the_whole_array(self, second):
        x = self.normal((1, 29, 29), float)
        want = second(np, np.sin(sliced(np, x[0])))[None]
        self.assertFalse(self.check(lambda u: second(jnp, jnp.sin(sliced(jnp, u))), x, want))

    def test_only_a_large_one_has_them_unasked(self):
        function = jk.vmap(lambda u: twice(rolled, jnp, u))
        for n, has_strips in ((500, False), (3000, True)):
            source = jk.explain(function, jax.ShapeDtypeStruct((1, n, n), np.float32))
            self.assertEqual("task_scratch" in source, has_strips)


if __name__ == "__main__":
    absltest.main()
