"""Programs that are cut into pieces, call one function many times, or work in register tiles."""

import cProfile
import dataclasses
import functools
import re
import time
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern.cpu import compiler, launcher
from jaxkern.frontend import expand, repeats
from jaxkern.gpu import launcher as gpu_launcher
from jaxkern.primitive import lowering


def tangle(x, n, table):
    """Loops, branches, scratch and every kind of value, with long lives."""
    early, is_large, order = jnp.sin(x), x[0] > 0, jnp.argsort(x)

    def step(carry, i):
        y, history = carry
        y = lax.cond(y[0] > 0, lambda: jnp.tanh(y * early) + jnp.cos(y[::-1]), lambda: y / 2 + 1)
        _, y = lax.while_loop(
            lambda s: s[0] < n, lambda s: (s[0] + 1, jnp.sin(s[1]) + early * 0.1), (0, y)
        )
        return (y + jnp.asarray(table)[order[i % 5]], history.at[i].set(y.sum())), y[0] > 1

    (y, history), flags = lax.scan(step, (x, jnp.zeros(70, x.dtype)), jnp.arange(70))
    return jnp.where(is_large, y, early) * (1 + 2j), history[::-1] * 2, flags, order


def stage(y, h):
    for c in np.linspace(0.1, 0.9, 20):
        y = y + h * jnp.sin(c * y)
    return y[::-1]


class Checks(harness.TestCase):
    def assertAsJax(self, run, ulp=1e5):
        got, want = (jax.jit(functools.partial(run, vmap))() for vmap in (jk.vmap, jax.vmap))
        self.assertClose(got, want, ulp, harness.typical(want))

    def cut_after(self, statements):
        for module in launcher, gpu_launcher:
            limits = {"whole_statements": statements, "piece_statements": statements}
            target = dataclasses.replace(module.TARGET, **limits)
            self.enterContext(mock.patch.object(module, "TARGET", target))
        # A GPU's group is never cut, and tests/alone_test.py cuts a CPU's.
        self.enterContext(mock.patch("jaxkern.schedule.choice.may_gain_alone", return_value=False))


class PieceTest(Checks):
    @parameterized.product(backend=harness.BACKENDS, statements=(3, 40))
    def test_every_kind_of_statement_crosses(self, backend, statements):
        self.use(backend)
        self.cut_after(statements)
        args = self.normal((19, 5), float), np.arange(19) % 4, self.normal(9, float)
        self.assertAsJax(lambda vmap: vmap(tangle, (0, 0, None))(*args))
        self.assertRegex(jk.vmap(tangle, (0, 0, None)).explain(*args), r"piece\d*\(")

    @parameterized.parameters(*harness.BACKENDS)
    def test_a_gradient_that_items_share(self, backend):
        self.use(backend)
        self.cut_after(10)
        x, w = self.normal((19, 3), float), self.normal((3, 3), float)

        def loss(vmap, w):
            return vmap(lambda y: lax.fori_loop(0, 9, lambda _, y: jnp.tanh(w @ y), y))(x).sum()

        self.assertAsJax(lambda vmap: jax.grad(loss, 1)(vmap, w))

    @harness.slow
    def test_a_long_element_wise_program(self):
        def long(x, lgamma=lax.lgamma):
            return functools.reduce(lambda y, c: lgamma(y + c) / c, np.arange(2.0, 60), x)

        x = np.arange(1.0, 4)
        self.assertUlp(jk.elementwise(long)(x), long(x, scipy.special.gammaln), 64)

    @harness.cpu_only
    def test_pieces_are_compiled_side_by_side(self):
        self.use("native")
        self.cut_after(20)
        with (
            mock.patch.object(compiler, "processes", return_value=3),
            mock.patch.object(compiler, "build", wraps=compiler.build) as build,
            mock.patch("jaxkern.config.cache_dir", return_value=None),
            jk.backend("native"),
        ):
            self.assertAsJax(lambda vmap: vmap(lambda y: stage(y, 0.0123))(np.ones((5, 3))))
        self.assertLen(build.call_args.args[0], 3)

    def test_a_program_is_expanded_once(self):
        def wide(x):
            return functools.reduce(lambda y, c: jnp.cumsum(y) * c + y * y, range(2, 90), x)

        graph = expand._Expansion.graph
        self.enterContext(mock.patch("jaxkern.cpu.cache.load", return_value=""))
        with mock.patch.object(expand._Expansion, "graph", autospec=True, side_effect=graph) as spy:
            jk.vmap(wide).explain(np.ones((40, 60)))
        # Once more to price it alone, where no array is unrolled.
        self.assertEqual(sum(not x.args[0]._alone for x in spy.call_args_list), 1)

    @harness.cpu_only
    def test_a_branch_with_many_operands_is_expanded_in_linear_time(self):
        def calls(count):
            def item(x):
                return sum(
                    lax.cond(x[0] > 0, list, lambda ys: ys[::-1], [x[1] + i for i in range(count)])
                )

            with cProfile.Profile() as profile:
                jk.vmap(item).explain(np.ones((8, 2)))
            return sum(x.callcount for x in profile.getstats() if "carries.py" in str(x.code))

        self.enterContext(mock.patch("jaxkern.cpu.cache.load", return_value=""))
        self.assertLess(calls(80), 5 * calls(20))

    def test_a_long_compile_says_so_once(self):
        def patient(x):
            return x + 1

        def slowly(*args):
            time.sleep(0.1)
            return choose(*args)

        choose, kernel = lowering.route.choose, jk.vmap(patient)
        with (
            mock.patch.object(lowering, "PATIENCE", 0.01),
            mock.patch.object(lowering.route, "choose", slowly),
            self.assertLogs("jaxkern") as logs,
        ):
            jax.jit(lambda x: (kernel(x), kernel(x[1:]))).lower(np.ones((5, 3)))
        self.assertLen(logs.output, 1)
        self.assertIn("patient()", logs.output[0])

    def test_a_compile_needs_no_new_thread(self):
        refusal = RuntimeError("can't create new thread at interpreter shutdown")
        with mock.patch("threading.Timer.start", side_effect=refusal):
            self.assertAsJax(lambda vmap: vmap(lambda x: x[::-1] + 1)(np.ones((5, 3))))


class RepeatedCallTest(Checks):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(repeats, "_WORTH_SPARING", 100))
        self.x = self.normal((11, 3), float)

    def often(self, body, times=4):
        body = jax.jit(body)
        return lambda y: functools.reduce(body, np.linspace(0.1, 0.2, times), y)

    @parameterized.parameters(*harness.BACKENDS)
    def test_the_body_is_compiled_once(self, backend):
        self.use(backend)
        few, many = (jk.vmap(self.often(stage, n)).explain(self.x) for n in (4, 12))
        self.assertLess(len(many), 2 * len(few))
        self.assertAsJax(lambda vmap: vmap(self.often(stage))(self.x))

    @parameterized.product(backend=harness.BACKENDS, statements=(30, 10**6))
    def test_with_loops_branches_and_calls_of_its_own(self, backend, statements):
        self.use(backend)
        self.cut_after(statements)
        inner = self.often(stage, 2)

        def body(y, h):
            y = lax.while_loop(lambda y: abs(y[0]) < 2, lambda y: y + h * 9, y)
            return lax.cond(y[1] > 0, inner, jnp.cos, y)

        def item(y):
            # In the lanes that skip this branch, the loop would never end.
            return lax.cond(y[2] > 0, lambda: self.often(body)(y), lambda: y) + inner(y)

        self.assertAsJax(lambda vmap: vmap(item)(self.x))

    @parameterized.parameters(*harness.BACKENDS)
    def test_a_lane_that_calls_back_keeps_none_of_its_loops_going(self, backend):
        self.use(backend)
        one = functools.partial(jax.pure_callback, lambda: np.ones(3), self.x[0])
        # It would never end for the zeros or the negatives that such a lane may hold.
        grow = self.often(
            lambda y, h: stage(lax.while_loop(lambda y: y[0] < 5, lambda y: 2 * y, y), h)
        )

        def item(y):
            return grow(lax.cond(y[0] > 0, lambda: abs(y), one))

        want = np.stack([grow(abs(y) if y[0] > 0 else np.ones(3)) for y in self.x])
        self.assertClose(jax.jit(jk.vmap(item))(self.x), want, 1e5, scale=1)

    def test_its_gradient(self):
        self.assertAsJax(lambda vmap: jax.grad(lambda x: vmap(self.often(stage))(x).sum())(self.x))

    def test_on_elements(self):
        function = self.often(lambda y, h: stage(y[None], h)[0])
        want = jax.vmap(jax.vmap(function))(self.x)
        self.assertClose(jk.elementwise(function)(self.x), want, 1e3, scale=1)

    def test_a_body_with_scratch_or_half_types_is_opened(self):
        def with_table(y, h):
            return stage(y, h) + jnp.sin(y[0] * jnp.arange(99)).cumsum()[jnp.argmax(y) * 30]

        def with_halves(y, h):
            return stage(y, h).astype(jnp.bfloat16).astype(y.dtype)

        for body in with_table, with_halves:
            self.assertAsJax(lambda vmap, body=body: vmap(self.often(body, 3))(self.x))


class CountedLoopTest(Checks):
    @parameterized.product(backend=harness.BACKENDS, dtype=(np.int8, np.int32, np.int64))
    def test_bounds_that_follow_an_outer_counter(self, backend, dtype):
        self.use(backend)

        def item(x):
            def row(i, y):
                # Some of these ranges are empty, and some positions are negative or too large.
                return lax.fori_loop(5 - i, 2 * i - 4, lambda j, y: y.at[j].add(y[i - j] / 3), y)

            return lax.fori_loop(dtype(-2), dtype(16), row, x)

        x = self.normal((9, 20), float)
        self.assertAsJax(lambda vmap: vmap(item)(x))

    def test_a_counter_that_wraps(self):
        def item(x):
            def step(state, _):
                i, total = state
                return (i + np.int8(50), total + x[jnp.clip(i, 0, 99)]), i

            return lax.scan(step, (np.int8(3), x[0]), length=30)

        x = self.normal((9, 100), float)
        self.assertAsJax(lambda vmap: vmap(item)(x))


class TileTest(Checks):
    @harness.sweep(
        [{"n": n, "backend": x} for n in (9, 10, 11, 27, 64) for x in harness.BACKENDS],
        quick=lambda n, backend: n in ((9, 10, 11) if backend == "native" else (11,)),
    )
    def test_cholesky_and_solves(self, n, backend):
        self.use(backend)
        roots, b = self.normal((5, n, n), float), self.normal((5, n, 7), float)
        a = roots @ roots.mT + n * np.eye(n)
        a[4, n - 1, n - 1] = -1

        def item(a, b):
            factor = jnp.linalg.cholesky(a)
            return factor, jax.scipy.linalg.cho_solve((factor, True), b)

        factors, solutions = jax.jit(jk.vmap(item))(a, b)
        self.assertClose(factors[:4], np.linalg.cholesky(a[:4]), 64, scale=n)
        self.assertClose(solutions[:4], np.linalg.solve(a[:4], b[:4]), 64, scale=1)
        self.assertTrue(np.isnan(factors[4][np.tril_indices(n)]).all())

    @parameterized.parameters(
        ("ik,kj->ij", (9, 16), (16, 9)),
        ("ki,jk->ji", (130, 3), (23, 130)),
        ("bik,bkj->bij", (2, 7, 17), (2, 17, 5)),
        ("aikl,lkj->aij", (2, 7, 6, 3), (3, 6, 5)),
    )
    def test_products(self, formula, left, right):
        x, y = self.normal((9, *left), float), self.normal((9, *right), complex)
        got = jk.vmap(lambda x, y: jnp.einsum(formula, x + 1, y))(x, y)
        want = np.einsum(re.sub(r"(^|,|>)", r"\1n", formula), x + 1, y)
        self.assertClose(got, want, 64, scale=10)


if __name__ == "__main__":
    absltest.main()
