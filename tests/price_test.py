"""One price decides between a kernel and XLA, for `vmap` and `fuse`. No test here takes a time."""

import dataclasses
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern import fusion, jaxprs
from jaxkern.cpu import cache, figures, prices
from jaxkern.frontend.program import Call, Origin
from jaxkern.frontend.trace import program_of
from jaxkern.primitive import route
from jaxkern.schedule.price import Price, xla


def array(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def call_of(function, items, *avals):
    program = program_of(Origin("priced"), jax.make_jaxpr(function)(*avals))
    return Call.of(program, (items,), (), "auto")


def price_of(function, items, *shapes):
    call, operands = (
        call_of(function, items, *(array(*x) for x in shapes)),
        (array(items, *x) for x in shapes),
    )
    return route.offer(call, list(map(jax.typeof, operands)), route.Site("cpu", 1))[0].price


def swing(steps):
    return lambda y: lax.fori_loop(0, steps, lambda _, y: y + 0.1 * jnp.sin(y[::-1]), y)


def kalman(seen):
    move, sensor = jnp.eye(6) + 0.1 * jnp.eye(6, k=3), jnp.eye(3, 6)

    def step(state, reading):
        mean, cov = move @ state[0], move @ state[1] @ move.T + jnp.eye(6)
        gain = jnp.linalg.solve(sensor @ cov @ sensor.T + jnp.eye(3), sensor @ cov).T
        return (mean + gain @ (reading - sensor @ mean), cov - gain @ sensor @ cov), mean

    return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), seen)[1]


@harness.cpu_only
def skip_elsewhere(test):
    """The figures are a CPU's."""


class Checks(harness.TestCase):
    backend = "auto"

    def setUp(self):
        super().setUp()
        skip_elsewhere(self)
        self.enterContext(jax.enable_x64(False))


class WorkTest(Checks):
    def test_every_version_has_the_same_kinds(self):
        self.assertLen({frozenset(x) for x in figures.XLA.values()}, 1)
        self.assertGreater(min(min(x.values()) for x in (figures.KERNEL, *figures.XLA.values())), 0)

    @parameterized.parameters(((3,), 4000), ((5000,), 1))
    def test_both_sides_grow_with_the_steps(self, shape, items):
        few, many = (price_of(swing(steps), items, shape) for steps in (100, 1000))
        for before, after in zip(few, many, strict=True):
            self.assertBetween(after / before, 7, 10.01)

    def test_both_sides_guess_the_same_length(self):
        def counted(y):
            steps = jnp.clip(y[0].astype(int), 0, 100_000)
            return lax.fori_loop(0, steps, lambda _, y: y + 0.1 * jnp.sin(y[::-1]), y)

        guessed, known = (price_of(x, 1, (5000,)) for x in (counted, swing(8)))
        for a, b in zip(guessed, known, strict=True):
            self.assertBetween(a / b, 0.7, 1.4)

    def test_items_are_priced_as_their_batch_is(self):
        def item(x, w):
            return jnp.tanh(x @ jnp.exp(w)).sum()

        call = call_of(item, 500, array(40), array(40, 30))
        mapped = xla.work_of(call, [array(500, 40), array(1, 40, 30)], xla.OnCpu)
        whole = call_of(jax.vmap(item, (0, None)), 1, array(500, 40), array(40, 30))
        batched = xla.work_of(whole, [array(1, 500, 40), array(1, 40, 30)], xla.OnCpu)
        self.assertGreater(mapped["tile"], 0)
        self.assertAlmostEqual(prices.of_xla(mapped) / prices.of_xla(batched), 1, delta=0.05)

    def test_what_a_loop_does_not_change_is_not_counted_in_each_step(self):
        def work(step):
            loop = call_of(
                lambda y, w: lax.fori_loop(0, 50, lambda _, y: step(y, w), y),
                1,
                array(99),
                array(99),
            )
            return xla.work_of(loop, [array(1, 99)] * 2, xla.OnCpu)["pow"]

        self.assertEqual([work(lambda y, w: y + w**w), work(lambda y, w: y**w)], [0, 50 * 99])


class VmapTest(Checks):
    def test_a_few_tiny_items_in_a_loop_run_in_xla(self):
        def run(vmap, x):
            return lax.fori_loop(0, 100, lambda _, x: vmap(lambda p: p[::-1] / 2 + 1)(x), x)

        x, ours = jnp.arange(12.0).reshape(4, 3), lambda x: run(jk.vmap, x)
        with mock.patch.object(cache, "load", wraps=cache.load) as load:
            self.assertSame(jax.jit(ours)(x), run(jax.vmap, x))
        load.assert_not_called()
        self.assertRegex(
            jk.explain(ours, x), r"XLA runs it as fast \(about [\d.]+ us, and [\d.]+ for"
        )
        self.use("native")
        self.assertEqual(harness.kernel_calls(lambda x: ours(x), x), 1)

    @parameterized.parameters((True, 2), (False, 0))
    def test_a_derivative_has_the_compiler_that_its_function_has(self, wins, kernels):
        """Only the function is priced: it alone may lose."""
        prices_seen, offer = [], route.offer

        def priced(call, *args):
            launch, error = offer(call, *args)
            prices_seen.append(call.program.suffix)
            is_fast = wins != bool(call.program.suffix)
            return dataclasses.replace(launch, price=Price(1 if is_fast else 1e9, 1e6)), error

        def loss(vmap):
            return jax.value_and_grad(lambda x: (vmap(swing(5))(x) ** 2).sum())

        x = self.normal((50, 3))
        with mock.patch.object(route, "offer", priced):
            self.assertEqual(harness.kernel_calls(loss(jk.vmap), x), kernels)
            self.assertClose(jax.jit(loss(jk.vmap))(x), loss(jax.vmap)(x), 64, scale=1)
        self.assertIn("", prices_seen)

    def test_a_half_row_that_loses_still_computes_in_float32(self):
        kernel = jk.rowwise(lambda row: jnp.cumsum((row + 512) - 512))
        x = jnp.linspace(0, 1, 64, dtype=jnp.bfloat16).reshape(2, 32)
        with harness.kernels_win(False):
            value, _ = jax.jit(lambda x: jax.jvp(kernel, [x], [x]))(x)
        self.assertClose(value, harness.exact(x).cumsum(1), 16, scale=1)

    @parameterized.parameters((lambda x, y: x**y, 0), (lambda x, y: swing(30)(x * y[None])[0], 2))
    def test_a_gpu_leaves_a_cheap_formula_and_its_gradient_to_one_kernel_of_xlas(self, f, kernels):
        x, kernel = jnp.linspace(1, 2, 300), jk.elementwise(f)
        with mock.patch.object(jax, "default_backend", lambda: "gpu"):
            jaxpr = jax.make_jaxpr(jax.value_and_grad(lambda x: kernel(x, x).sum()))(x)
        calls = [x.params["call"] for x in jaxprs.equations(jaxpr.jaxpr) if "call" in x.params]
        self.assertEqual([x.is_chosen for x in calls], [bool(kernels)] * 2)

    def test_a_callback_that_only_looks_at_shared_values_lets_it_run(self):
        seen = []

        def item(y, times):
            jax.debug.callback(seen.append, times)
            return swing(20)(y * times[0])

        x, times = self.normal((5000, 3)), jnp.arange(1.0, 4)
        ours = jax.jit(jk.vmap(item, (0, None)))
        self.assertEqual(harness.kernel_calls(ours, x, times), 1)
        self.assertClose(ours(x, times), jax.vmap(swing(20))(x), 2**12, scale=1)
        jax.effects_barrier()
        self.assertSame(seen, [times])


class XlaWorkTest(parameterized.TestCase):
    def work(self, function, *shape):
        jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32))
        return xla.OnCpu(xla.opened(program_of(Origin("f"), jaxpr))).total()

    def test_small_arrays_that_are_many_take_new_pages_once(self):
        def kept(x, count):
            return sum(jnp.sort(jnp.stack([jnp.cumsum(x + k) for k in range(count)])[:, :9]))

        def looped(x):
            return lax.fori_loop(0, 50, lambda _, x: x + kept(x, 40).sum(), x)

        self.assertEqual(self.work(lambda x: kept(x, 20), 2**18)["fresh"], 0)
        for function in (lambda x: kept(x, 40), looped):
            self.assertBetween(self.work(function, 2**18)["fresh"], 40 * 2**20, 50 * 2**20)

    @parameterized.parameters((256, 0, 30), (257, 30, 0))
    def test_a_column_whose_lines_evict_each_other(self, width, plain, aliased):
        work = self.work(lambda x: x[:, x[0, 0].astype(np.int32)], 30, width)
        self.assertEqual((work["column"], work["aliased column"]), (plain, aliased))

    def test_a_move_that_is_repeated_or_moves_nothing_counts_once(self):
        once = self.work(lambda x: jnp.roll(x, 1), 99)["edge"]
        more = self.work(lambda x: jnp.roll(x, 1) * jnp.roll(x, 1) + jnp.roll(x, 0), 99)["edge"]
        self.assertEqual((once, more), (4 * 99, 4 * 99))

    def test_an_update_of_a_computed_array_is_one_loop_over_all_of_it(self):
        self.assertEqual(self.work(lambda x: (x * x).at[1].set(0), 9, 8)["merged update"], 72)
        self.assertEqual(self.work(lambda x: x.at[1].set(0), 9, 8)["merged update"], 0)


class FuseTest(Checks):
    @parameterized.named_parameters(
        ("eigenvalues", jnp.linalg.eigvalsh, [(50, 60, 60)]),
        ("a large product", lambda a: a @ a, [(600, 600)]),
        ("little beside one", lambda a: jnp.sin((a @ a)[:30]), [(2000, 2000)]),
    )
    def test_left_alone_with_nothing_compiled(self, function, shapes):
        with mock.patch.object(cache, "load") as load:
            text = jax.jit(jk.fuse(function)).lower(*(array(*x) for x in shapes)).as_text()
        self.assertNotIn("@jaxkern", text)
        load.assert_not_called()

    def test_nothing_is_scheduled_if_a_library_takes_nearly_all_the_time(self):
        with mock.patch.object(route, "offer") as offer:
            jax.jit(jk.fuse(lambda a: jnp.cumsum((a @ a)[:99], 1))).lower(array(3000, 3000))
        offer.assert_not_called()

    def test_an_operand_with_no_entries_does_not_stop_a_loop(self):
        def driven(push, seen):
            def step(a, pair):
                return jnp.linalg.inv(a + jnp.eye(4) * (3 + pair[0].sum()) + pair[1]), a

            return lax.scan(step, jnp.eye(4), (push, seen))[1]

        args = np.zeros((300, 0), np.float32), self.normal((300, 4, 4)) / 9
        self.assertEqual(harness.kernel_calls(jk.fuse(driven), *args), 1)
        self.assertClose(jax.jit(jk.fuse(driven))(*args), driven(*args), 64, scale=1)

    def test_a_short_function_is_a_kernel_only_if_it_is_the_whole_computation(self):
        fused, x = jk.fuse(lambda a: (a @ a[0]) @ a), array(60, 60)
        for function, count in [
            (fused, 1),
            (jax.jit(fused), 1),
            (lambda a: jax.jit(fused)(a).reshape(6, 10), 1),
            (lambda a: fused(jnp.sort(a)), 0),
            (lambda a: jnp.sort(fused(a)), 0),
            (lambda a: lax.map(fused, a[None].repeat(2, 0)), 0),
        ]:
            self.assertIn(f"It calls {count or 'no'} kernel", jk.explain(function, x))
            self.assertEqual(harness.kernel_calls(function, x), count)

    def test_a_gpu_takes_one_filter_of_six_states(self):
        program = program_of(Origin("kalman", True), jax.make_jaxpr(kalman)(array(5000, 3)))
        plan = fusion.Plan(program, "auto", route.Site("cuda", 1))
        self.assertEqual([x.name for cut in plan.kernels for x in cut.steps], ["scan"])

    @parameterized.parameters((jax.nn.softmax, 0), (lambda x: jnp.cumsum(x * x, 1), 1))
    def test_a_gpu_takes_rows_by_their_price(self, function, kernels):
        program = program_of(Origin("rows", True), jax.make_jaxpr(function)(array(16_384, 1024)))
        self.assertLen(fusion.Plan(program, "auto", route.Site("cuda", 1)).kernels, kernels)


class GpuTest(Checks):
    """The kernels are only scheduled."""

    def price(self, function, items, *shapes):
        call = call_of(function, items, *(array(*x) for x in shapes))
        operands = [jax.typeof(array(items, *x)) for x in shapes]
        return route.offer(call, operands, route.Site("cuda", 1))[0].price

    def test_a_kernel_grows_with_its_steps_and_with_items_that_fill_the_machine(self):
        one = self.price(swing(1000), 1, (3,)).ours
        self.assertBetween(self.price(swing(10_000), 1, (3,)).ours / one, 9, 10)
        self.assertBetween(self.price(swing(1000), 1000, (3,)).ours / one, 1, 1.1)
        full = [self.price(swing(1000), n, (3,)).ours for n in (2**20, 2**22)]
        self.assertBetween(full[1] / full[0], 3.9, 4)

    def test_a_cheap_kernel_takes_as_long_as_its_bytes(self):
        ours, moved = self.price(lambda x: x[::-1] + x, 2**24, (4,)).ours, 2**24 * 32
        self.assertBetween(moved / ours, 2000, 3000)

    @parameterized.named_parameters(
        ("a loop", swing(1000), 4096, (3,), True),
        ("running totals", jnp.cumsum, 16_384, (1024,), True),
        ("one pass that XLA fuses too", lambda x: x[:512] * x[512:], 16_384, (1024,), False),
        ("a loop over one large grid", swing(50), 1, (2**22,), False),
    )
    def test_who_wins(self, function, items, shape, wins):
        self.assertEqual(self.price(function, items, shape).wins, wins)


if __name__ == "__main__":
    absltest.main()
