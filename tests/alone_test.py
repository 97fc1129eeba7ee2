"""Items that run alone: single simulations, with vectors along their own axes."""

import importlib
import pathlib
import re
import sys

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

# Last on the path, so that an installed jaxkern is still the one tested.
sys.path.append(str(pathlib.Path(__file__).parents[1]))
simulations = importlib.import_module("benchmarks.programs.simulations")

# Each program of the benchmark, at a size that is no multiple of a vector.
PROGRAMS = {
    "wave": (37, 5),
    "diffusion": (19, 3),
    "gray_scott": (13, 3),
    "shallow_water": (11, 3),
    "boltzmann": (17, 2),
    "ocean": (5, 2),
    "runge_kutta": (21, 3),
    "cable": (11, 4),
    "alternating": (13, 1),
    "elimination": (11, 0),
    "factorisation": (11, 0),
    "gram_schmidt": (7, 0),
    "warping": (6, 9),
    "hidden_markov": (7, 5),
    "leapfrog": (131, 2),
}
QUICK = {
    ("wave", "machine", True),
    ("shallow_water", "plain", False),
    ("boltzmann", "group", False),
    ("alternating", "short", False),
    ("hidden_markov", "group", True),
    ("leapfrog", "machine", False),
    ("cable", "pieces", True),
}


def once(function):
    """`function` as a batch of one."""
    return lambda *args: jax.tree.map(lambda y: y[0], jk.vmap(function)(*(x[None] for x in args)))


def innermost_loops(source):
    return [x[0] for x in re.finditer(r"for \(i64.*\{\n(.*;\n)+ *\}", source)]


class AloneTest(harness.TestCase):
    def program(self, name, size, steps):
        function, args = getattr(simulations, name)(self.rng, size, steps)
        return function, jax.device_put(args)

    def alone(self, function, *args, form="group"):
        with forcing.forced(forcing.FORMS[form]) as record:
            results = jax.jit(lambda *args: function(*args))(*args)
        self.assertTrue(record.ran())
        return results


class ValuesTest(AloneTest):
    @harness.sweep(
        harness.product(name=PROGRAMS, form=forcing.GROUPS, gradient=[False, True]),
        quick=lambda name, form, gradient: (name, form, gradient) in QUICK,
    )
    def test_simulations(self, name, form, gradient):
        function, args = self.program(name, *PROGRAMS[name])
        ours, plain = once(function), function
        if gradient:
            ours, plain = map(simulations.with_gradient, (ours, plain))
        want = jax.jit(plain)(*args)
        self.assertClose(self.alone(ours, *args, form=form), want, 4096, harness.typical(want))

    def test_decompositions_are_lapacks(self):
        function, (a,) = self.program("factorisation", 21, 0)
        want = scipy.linalg.cholesky(a, lower=True)
        self.assertClose(self.alone(once(function), a), want, 64, 1)
        function, (a,) = self.program("elimination", 21, 0)
        self.assertClose(self.alone(once(function), a), scipy.linalg.lu_factor(a)[0], 64, 1)

    def test_a_wave_is_numpys(self):
        function, (speed, start) = self.program("wave", 43, 20)
        before = u = np.asarray(start)
        for _ in range(20):
            bend = -2 * u + np.roll(u, 1) + np.roll(u, -1)
            before, u = u, 2 * u - before + np.asarray(speed) ** 2 * bend
        self.assertSame(self.alone(once(function), speed, start), u)

    @parameterized.parameters("group", "machine")
    def test_a_long_sum_keeps_its_digits(self, form):
        x = (1 + self.rng.random(300_001)).astype(np.float32)
        total, running = self.alone(once(lambda x: (x.sum(), x.cumsum())), x, form=form)
        self.assertUlp(total, x.sum(dtype=float), 4)
        self.assertUlp(running, x.cumsum(dtype=float), 8)

    def test_carries_that_rotate_or_become_one(self):
        def function(a, b, c):
            def step(state, _):
                a, b, c, d = state
                return (b, c, a + jnp.roll(d, 1), b), a.sum()

            return lax.scan(step, (a, b, c, jnp.zeros_like(a)), length=7)

        args = self.normal((3, 21), float)
        self.assertClose(self.alone(once(function), *args), function(*args), 16, 8)

    def test_a_branch_that_is_not_taken_writes_nothing(self):
        def function(x, flags):
            def step(x, flag):
                return lax.cond(flag, lambda: x.at[3:9].add(x[:6]), lambda: x), None

            return lax.scan(step, x, flags)[0]

        x, flags = self.normal(40, float), np.array([True, False, False, True, False])
        want = x.copy()
        for _ in range(2):
            want[3:9] += want[:6].copy()
        self.assertSame(self.alone(once(function), x, flags), want)

    def test_a_histogram_counts_every_lane(self):
        bins = self.rng.integers(0, 9, 203)
        counts = self.alone(once(lambda i: jnp.zeros(9, int).at[i].add(1)), bins)
        self.assertSame(counts, np.bincount(bins, minlength=9))

    def test_the_largest_of_some_sums_is_one_of_them(self):
        def item(a, w):
            sums = jnp.tanh(a) @ w
            return (sums == sums.max()).sum() + (sums[::-1] == sums.min()).sum()

        a, w = self.normal((37, 301)), self.normal(301)
        self.assertSame(self.alone(once(item), a, w), np.array(2))


class CodeTest(AloneTest):
    def source(self, name, size, steps):
        function, args = self.program(name, size, steps)
        return jk.explain(once(function), *args)

    @parameterized.parameters("wave", "diffusion", "shallow_water")
    @harness.cpu_only
    def test_a_stencils_interior_has_no_edge(self, name):
        bodies = innermost_loops(self.source(name, 200, 300))
        longest = max(bodies, key=lambda body: body.count("G::load"))
        self.assertNotRegex(longest, "gather|scatter|minimum|maximum|divide")

    @harness.cpu_only
    def test_the_code_does_not_grow_with_the_data(self):
        few, many = (len(self.source("leapfrog", n, 100).splitlines()) for n in (20_000, 200_000))
        self.assertLess(many, 1.2 * few)

    @harness.cpu_only
    def test_a_column_sweep_has_contiguous_vectors(self):
        text = self.source("alternating", 96, 4)
        sweeps = [x for x in innermost_loops(text) if "divide" in x]
        self.assertNotEmpty(sweeps)
        # Along the other axis, the right-hand side alone is read across its rows.
        for body in sweeps:
            self.assertLess(body.count("G::gather"), body.count("G::load"))
            self.assertNotIn("G::scatter", body)

    @parameterized.parameters(
        ("wave", 700, 3000, "a thread for each item, with vectors along its own axes"),
        ("gray_scott", 300, 10, "all threads for each item, with vectors along its own axes"),
    )
    @harness.cpu_only
    def test_explain_says_which_schedule_runs(self, name, size, steps, words):
        function, args = self.program(name, size, steps)
        self.assertIn(words, jk.explain(once(function), *args))
        self.assertIn(words, jk.explain(jk.fuse(function), *args))

    @harness.cpu_only
    def test_many_small_items_keep_their_lanes(self):
        function, (start, forcing_term) = self.program("runge_kutta", 10, 50)
        text = jk.vmap(function, (0, None)).explain(jnp.tile(start, (500, 1)), forcing_term)
        self.assertIn(forcing.ITEM, text)

    @harness.cpu_only
    def test_fuse_finds_a_stencil_outside_any_loop(self):
        def smoothed(u):
            bend = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) - 3 * u
            return u.at[1:-1].add(jnp.diff(bend, 2, 0)), bend.max()

        u = jnp.asarray(self.normal((70, 90), float))
        self.assertRegex(jk.explain(jk.fuse(smoothed), u), r"1\. whole arrays")
        self.assertClose(jax.jit(jk.fuse(smoothed))(u), smoothed(u), 16, 8)

    @harness.cpu_only
    def test_an_item_may_need_any_scratch(self):
        def item(x):
            return jnp.cumsum(jnp.cumsum(x)[::-1])[::1000]

        x = self.rng.integers(-3, 4, (2, 1_500_000)).astype(float)
        self.assertSame(jax.jit(jk.vmap(item))(x), x.cumsum(1)[:, ::-1].cumsum(1)[:, ::1000])


if __name__ == "__main__":
    absltest.main()
