"""Programs aimed at the places where a compiler is tempted to guess. The right value is JAX's."""

import functools
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

E, R = jk.elementwise, jk.rowwise
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def repeat(steps, function, start):
    return lax.fori_loop(0, steps, lambda _, x: function(x), start)


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (ct * jnp.cos(x),))


class Checks(harness.TestCase):
    def assertAsJax(self, wrap, function, *args, eps=64, argnums=None):
        got = harness.with_gradients(wrap(function), args, argnums)
        want = harness.with_gradients(jax.vmap(function), args, argnums)
        self.assertClose(got, want, eps, harness.typical(want))


@parameterized.parameters(*harness.BACKENDS)
class TapeTest(Checks):
    def test_an_infinite_slope_stays_with_its_own_input(self, backend):
        self.use(backend)
        kernel = E(lambda a, b: repeat(9, jnp.sin, a) + jnp.sqrt(b))
        by_a, by_b = jax.grad(lambda *x: kernel(*x).sum(), (0, 1))(F32([0.5, 1]), F32([0, 0]))
        np.testing.assert_allclose(by_a, [0.411, 0.089], atol=1e-3)
        self.assertSame(by_b, [np.inf, np.inf])

    def test_a_half_gradient_that_fits_does_not_overflow(self, backend):
        self.use(backend)
        _, pullback = jax.vjp(E(lambda a: repeat(17, lambda x: 2 * x, a)), F16([2.0**-10]))
        self.assertSame(pullback(F16([2.0**-10]))[0], [128])

    def test_complex_and_real_operands_together(self, backend):
        self.use(backend)
        args = self.normal(9, np.complex128) / 3, self.normal(9, np.float64) / 3
        self.assertAsJax(E, lambda z, x: repeat(12, lambda c: c * c * x + z / 2, z), *args)

    def test_a_custom_vjp_in_a_long_loop(self, backend):
        self.use(backend)
        function = functools.partial(repeat, 3000, lambda x: x + sine(x) / 3000)
        self.assertAsJax(E, function, self.normal(20, np.float64), eps=1024)
        self.assertAsJax(
            R, lambda r: function(r) * r.sum(), self.normal((3, 20), np.float64), eps=1024
        )

    @harness.slow
    def test_checkpoints_of_every_shape(self, backend):
        """A prime length leaves a last, shorter block."""
        self.use(backend)

        def function(x, xs, reverse):
            def step(carry, u):
                return carry + jnp.sin(carry * u) / len(xs), jnp.cos(carry) * u

            return lax.scan(step, x, xs, reverse=reverse)

        for length, reverse in [(2503, True), (2500, False)][: 1 + (backend == "native")]:
            args = self.normal(3, np.float64), self.normal((3, length), np.float64)
            self.assertAsJax(jk.vmap, functools.partial(function, reverse=reverse), *args, eps=1024)

    def test_the_gradient_of_closed_over_weights(self, backend):
        self.use(backend)

        def solve(wrap, w, v, *start):
            def item(*y):
                return tuple(repeat(50, lambda y: y + 0.02 * v @ jnp.tanh(w @ y), jnp.stack(y)))

            return wrap(item)(*start)

        args = [self.normal(s, np.float64) for s in [(8, 3), (3, 8), 70, 70, 70]]
        got, want = (
            harness.with_gradients(functools.partial(solve, f), args) for f in (E, jax.vmap)
        )
        self.assertClose(got, want, 256, harness.typical(want))


class LongLoopTest(Checks):
    @harness.cpu_only
    def test_a_million_steps_need_little_scratch(self):
        def function(a):
            return repeat(10**6, lambda x: x + 1e-6 * jnp.sin(x), a)

        gradient, a = jax.grad(lambda a: E(function)(a).sum()), np.array([0.5, 1.0, 2.0])
        self.assertLess(scratch_for_a_lane(jk.explain(gradient, jnp.asarray(a))), 200_000)
        self.assertClose(gradient(a), jax.vmap(jax.jacfwd(function))(a), eps=2**14)

    @harness.cpu_only
    def test_loops_in_loops_are_checkpointed_too(self):
        def function(a):
            return repeat(500, functools.partial(repeat, 500, lambda x: x + 4e-6 * jnp.sin(x)), a)

        gradient, a = jax.grad(lambda a: E(function)(a).sum()), np.array([0.5, 1.0, 2.0])
        self.assertLess(scratch_for_a_lane(jk.explain(gradient, jnp.asarray(a))), 200_000)
        self.assertClose(gradient(a), jax.vmap(jax.jacfwd(function))(a), eps=2**14)


class NestedLoopsTest(Checks):
    def test_short_loops_have_checkpoints_if_they_nest(self):
        function = jnp.sin
        for _ in range(4):
            function = functools.partial(repeat, 15, function)
        x = jnp.ones(3)
        if jax.default_backend() == "cpu" and not harness.INTERPRETS:
            source = jk.explain(jax.grad(lambda x: E(function)(x).sum()), x)
            self.assertLess(scratch_for_a_lane(source), 2**12)
        self.assertAsJax(E, function, x, eps=15**4)


def scratch_for_a_lane(source):
    return int(source.split("/*scratch_bytes=*/i64(")[1].split(")")[0])


@parameterized.parameters(*harness.ALL_BACKENDS)
class HalfTest(Checks):
    def test_every_cast_rounds_the_one_in_a_sum_too(self, backend):
        self.use(backend)
        row = F32([1000.25, 1000.25, 1000.5, 0.0625])
        self.assertSame(R(lambda r: r.sum().astype(F16).astype(F32))(row), 3002)
        self.assertSame(R(lambda r: r.astype(F32).sum().astype(F16) - 3000)(F16([1001, 2000])), 0)
        self.assertSame(R(lambda r: r.sum() - 3000)(F16([1001, 2000])), 0)
        self.assertSame(R(lambda r: r.sum(dtype=F32) - 3000)(F16([1001, 2000])), 1)
        self.assertSame(R(lambda r: r.sum(dtype=F32) / 64)(jnp.full(64, 60000, F16)), 60000)

    def test_a_reduction_rounds_to_the_dtype_that_it_is_given(self, backend):
        self.use(backend)
        row = F32([1000.25, 1000.25, 1000.5, 0.0625])
        self.assertSame(R(lambda r: r.sum(dtype=F16).astype(F32))(row), 3000)
        self.assertSame(R(lambda r: jnp.prod(r[:1], dtype=BF16).astype(F32))(row), 1000)

    def test_vmap_rounds_at_every_cast(self, backend):
        self.use(backend)
        if backend != "xla":
            self.assertSame(jk.vmap(lambda r: r.sum() - 3000)(F16([[1001, 2000]])), [0])

    def test_a_value_equals_itself_on_every_path(self, backend):
        self.use(backend)

        def paths(x):
            y = x / 11.3
            others = [
                lax.cond(x > 99, jnp.negative, lambda v: v, y),
                lax.switch(x.astype(int) * 0, [lambda v: v, jnp.sin], y),
            ]
            return [y == z for z in others]

        def rounded_paths(x):
            y = x / 11.3
            others = [
                repeat(5, lambda v: v, y),
                repeat(30, jnp.negative, y),
                lax.while_loop(lambda v: v > 99, jnp.sin, y),
                lax.bitcast_convert_type(lax.bitcast_convert_type(y, jnp.int16), BF16),
                y.astype(F32).astype(BF16),
                jnp.stack([y, x])[x.astype(int) * 0],
            ]
            return [y - z == 0 for z in others]

        x = jnp.linspace(1, 9, 50, dtype=BF16)
        for function in (
            paths,
            rounded_paths,
            lambda x: x / 11.3 == ((x / 11.3).astype(F32) * 1).astype(BF16),
        ):
            self.assertTrue(np.all(E(function)(x)))
        peak = R(lambda x: (y := x / 11.3) == y.astype(F32).max().astype(BF16))(x)
        self.assertSame(peak, np.arange(50) == 49)

    def test_arithmetic_still_rounds_once(self, backend):
        self.use(backend)
        a, b, c = (self.normal(200, BF16) for _ in range(3))
        want = a.astype(np.float32) * b.astype(np.float32) + c.astype(np.float32)
        self.assertSame(E(lambda a, b, c: a * b + c)(a, b, c), want)

    def test_a_product_with_an_out_dtype_rounds_its_operands(self, backend):
        self.use(backend)
        a, b = self.normal(200), self.normal(200)
        want = harness.exact(a.astype(BF16)) * harness.exact(b.astype(BF16))
        self.assertSame(E(lambda a, b: lax.mul(a, b, out_dtype=BF16))(a, b), want)


@parameterized.parameters(*harness.BACKENDS)
class ValuesTest(Checks):
    def test_a_half_fma_rounds_once(self, backend):
        from jaxkern.maths.arithmetic import fused_multiply_add

        self.use(backend)
        # The product is halfway between two numbers, and the addend is below float32's last place.
        a, b, c = BF16([1.0625] * 2), BF16([1.0625] * 2), BF16([2.0**-40, -(2.0**-40)])
        kernel = E(getattr(lax, "fma", fused_multiply_add))
        self.assertSame(kernel(a, b, c), [1.1328125, 1.125])

    def test_every_update_of_a_row(self, backend):
        self.use(backend)

        def updates(r):
            methods = ("set", "add", "subtract", "multiply", "divide", "power", "min", "max")
            return r.at[1].apply(jnp.negative), *(getattr(r.at[2], name)(2.0) for name in methods)

        row = F32([1, 2, 3, 4])
        self.assertClose(R(updates)(row), updates(row), eps=2)

    def test_a_picked_element_keeps_its_bits(self, backend):
        self.use(backend)
        rows = F32([[-0.0, np.nan, 1], [0.0, np.inf, -np.inf]])
        self.assertSame(R(lambda r: (1 / r[0], r[2]))(rows), [[-np.inf, np.inf], [1, -np.inf]])

    def test_betainc_of_huge_parameters(self, backend):
        self.use(backend)
        a, b, x = F32(
            [[1.8e38, 1.8e38, 0.5], [3e38, 1e38, 0.7], [3e38, 1e38, 0.8], [3e38, 2, 0.5]]
        ).T
        self.assertSame(E(jax.scipy.special.betainc)(a, b, x), [0.5, 0, 1, 0])
        self.assertSame(E(jax.scipy.special.betainc)(1e308, 1e308, 0.5), 0.5)

    def test_a_branch_in_a_loop(self, backend):
        self.use(backend)

        def step(c):
            return lax.cond(c > 1, lambda t: jnp.tanh(jnp.exp(-t)), lambda t: t, -c)

        function, x = functools.partial(repeat, 4, step), 2 * self.normal(40, np.float64)
        got, want = (harness.with_gradients(wrap(function), [x]) for wrap in (E, jax.vmap))
        # The slope of tanh is 1 - tanh**2. Those terms are times exp(c), which is up to 20 before
        # tanh rounds to 1.
        self.assertClose(got, want, scale=20)

    def test_a_while_loop_under_vmap_inside(self, backend):
        self.use(backend)
        doubled = jax.vmap(lambda y: lax.while_loop(lambda y: y < 9, lambda y: 2 * y, y))
        x = F32([0.3, 1, 20])
        function = lambda x: doubled(jnp.stack([x, 3 * x, 7 * x])) @ F32([1, 100, 1e4])  # noqa: E731
        self.assertClose(E(function)(x), jax.vmap(function)(x), eps=2)
        self.assertSame(R(doubled)(x), doubled(x))

    def test_empty_arrays_inside(self, backend):
        self.use(backend)

        def function(x):
            none = jnp.full(0, x)
            ys = lax.scan(lambda c, u: (c + u, c), x, none)[1]
            return x + jnp.cumsum(none).sum() + none @ none + none.prod() + jnp.append(ys, x).max()

        self.assertAsJax(E, function, self.normal(5))

    def test_second_derivatives_through_a_custom_vjp(self, backend):
        self.use(backend)
        a = self.normal(3, np.float64)
        got, want = (jax.hessian(lambda a, f=f: (f(a) ** 2).sum())(a) for f in (E(sine), sine))
        self.assertClose(got, want)

    def test_a_custom_rules_value_is_what_a_second_derivative_sees(self, backend):
        self.use(backend)
        function = jax.custom_jvp(jnp.sin)
        function.defjvp(lambda x, t: (jnp.sin(x[0]), 3 * t[0]))
        a = self.normal(3, np.float64)
        got, want = (
            jax.hessian(lambda a, f=f: (f(a) ** 2).sum())(a) for f in (E(function), function)
        )
        self.assertClose(got, want)

    def test_a_table_as_long_as_the_row_is_no_row(self, backend):
        self.use(backend)
        x, c = self.normal((6, 4), np.float64), self.normal(4, np.float64)

        def function(wrap, x, c):
            return wrap(lambda r: jnp.polyval(c, r))(x), wrap(lambda r: jnp.polyval(c, r) * c)(x)

        got, want = (
            harness.with_gradients(functools.partial(function, f), (x, c)) for f in (R, jax.vmap)
        )
        self.assertClose(got, want, 64, harness.typical(want))
        concrete = R(lambda r: jnp.polyval(c, r))
        self.assertClose(concrete(x), np.polyval(c, x), 64, scale=1)
        self.assertNotIn("an item in each lane", concrete.explain(x))

    def test_an_element_of_the_row_inside_a_loop(self, backend):
        self.use(backend)
        x = self.normal((19, 7), np.float64)
        for steps in (3, 40):
            self.assertAsJax(
                R, functools.partial(repeat, steps, lambda y: jnp.sin(y + y[0])), x, eps=512
            )
        self.assertAsJax(R, lambda r: repeat(40, lambda c: jnp.sin(c + r[0]), r[1]), x, eps=512)

    def test_second_derivatives_through_an_element(self, backend):
        self.use(backend)
        x, function = self.normal((2, 70), np.float64), lambda r: jnp.sin(r[1] * r).sum()

        def second(f):
            return jax.grad(lambda x: (jax.grad(lambda x: f(x).sum())(x) ** 2).sum())

        want = second(jax.vmap(function))(x)
        self.assertClose(second(R(function))(x), want, 256, harness.typical(want))
        self.assertNotIn("an item in each lane", jk.explain(second(R(function)), jnp.asarray(x)))

    def test_rows_that_move_their_elements(self, backend):
        self.use(backend)

        def function(x):
            pairs = jnp.sum(x[:, None] * x[None, :] ** 2, 1)
            return jnp.cumsum(x), x[::-1], jnp.roll(x, 1), pairs, jnp.prod(x / 2)

        for shape in [(19, 70), (5, 4)]:
            self.assertAsJax(R, function, x := self.normal(shape, np.float64))
        self.assertClose(R(function)(x.T, axis=0)[0], np.cumsum(x.T, 0), scale=8)

    def test_twelve_loops_in_one_another(self, backend):
        self.use(backend)

        def nested(depth, x):
            if not depth:
                return x + 1
            body = lambda s: (s[0] + 1, nested(depth - 1, s[1]))  # noqa: E731
            return lax.while_loop(lambda s: s[0] < 1 + (depth % 6 == 0), body, (0, x))[1]

        self.assertSame(E(functools.partial(nested, 12))(F32([0, 5])), [4, 9])


class SettingsTest(Checks):
    def test_explicit_64_bit_types_with_x64_off(self):
        self.enterContext(jax.enable_x64(False))
        self.addCleanup(
            jax.config.update, "jax_explicit_x64_dtypes", jax.config.jax_explicit_x64_dtypes
        )
        jax.config.update("jax_explicit_x64_dtypes", "allow")
        with jax.enable_x64(True):
            x = jnp.asarray([1e300, 1 + 2.0**-40])
        self.assertEqual(x.dtype, np.float64)
        for backend in harness.ALL_BACKENDS:
            with jk.backend(backend):
                self.assertEqual(jk.add(x, x).dtype, np.float64)
                self.assertSame(jk.add(x, x), 2 * np.asarray(x))
                self.assertUlp(jk.hypot(x, x), np.hypot(np.asarray(x), np.asarray(x)), 2)
                self.assertSame(jax.grad(lambda x: jk.multiply(x, x).sum())(x), 2 * np.asarray(x))

    def test_x64_that_is_on_only_while_tracing(self):
        self.enterContext(jax.enable_x64(False))
        kernel = E(lambda x: (lax.erf(x), lax.digamma(x)))

        @jax.jit
        def function(x):
            with jax.enable_x64(True):
                wide = x.astype(jnp.float64)
                return [(y - y.astype(F32)).astype(F32) for y in kernel(wide)]

        x = np.float32([0.5, 1.5])
        wanted = scipy.special.erf(np.float64(x)), scipy.special.digamma(np.float64(x))
        np.testing.assert_allclose(function(x), [y - np.float32(y) for y in wanted], atol=1e-14)
        self.assertClose(kernel(x), wanted)


scale, table = 2.0, np.arange(4.0)


class ClosureTest(Checks):
    def test_a_closed_over_array_that_gains_axes(self):
        x, w = self.normal(7), jnp.asarray(self.normal(7))
        self.assertSame(E(lambda a: a * w[None])(x), x * w[None])
        self.assertSame(E(lambda a: a * jnp.broadcast_to(w, (4, 7)))(x), np.tile(x * w, (4, 1)))
        with self.assertRaisesRegex(TypeError, "Pass the closed-over arrays"):
            E(lambda a: jnp.polyval(w[:4], a) * w)(x)

    def test_a_new_shape_sees_a_changed_global(self):
        kernel = E(lambda a: a * scale)
        self.assertSame(kernel(np.ones(2)), [2, 2])
        with mock.patch.dict(globals(), scale=3.0):
            self.assertSame(kernel(np.ones(3)), [3, 3, 3])

    def test_a_value_and_its_gradient_see_one_table(self):
        self.enterContext(mock.patch.dict(globals(), table=np.arange(4.0)))
        kernel, x = E(lambda a: a * jnp.asarray(table)[a.astype(int)]), np.array([1.0, 2.0])
        before = kernel(x)
        table[:] = 7
        value, slope = jax.jvp(kernel, (x,), (np.ones(2),))
        self.assertSame([value, slope * x], [before, before])

    def test_a_cell_may_hold_a_new_tracer_each_time(self):
        cell = [None]
        kernel = E(lambda a: a * cell[0] ** 2)

        def loss(w):
            cell[0] = w
            return kernel(np.ones(3)).sum()

        self.assertSame([jax.grad(loss)(1.0), jax.grad(loss)(2.0), jax.jit(loss)(3.0)], [6, 12, 27])

    def test_a_large_traced_table(self):
        x, t = self.rng.integers(0, 5000, (3, 50)), self.normal(5000, np.float64)
        for wrap in (E, R):
            got = harness.with_gradients(lambda t, wrap=wrap: wrap(lambda i: t[i] ** 2)(x), [t])
            self.assertClose(got, harness.with_gradients(lambda t: t[x] ** 2, [t]), scale=1)


class ForwardOnlyTest(Checks):
    def test_the_jvp_of_a_fused_function_that_cannot_be_linearized(self):
        function, x = jax.custom_batching.sequential_vmap(lambda x: x * x), np.arange(3.0)
        self.assertSame(jax.jvp(jk.fuse(function), (x,), (np.ones(3),)), [x * x, 2 * x])


if __name__ == "__main__":
    absltest.main()
