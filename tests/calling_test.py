"""How a mapped or fused function is called: outside jit, with state, and under other tools."""

import collections
import dataclasses
import functools
import gc
import os
import signal
import time
import types

import harness
import jax
import jax.numpy as jnp
import machine
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify, jet
from jax.interpreters import batching

import jaxkern as jk
from jaxkern.primitive import eager

TOOLS = {
    "vmap": jk.vmap,
    "vectorize": jk.vectorize,
    "elementwise": jk.elementwise,
    "rowwise": lambda f: jk.rowwise(jax.vmap(f)),
    "fuse": lambda f: jk.fuse(jax.vmap(f)),
}
HISTORY = []


def unchanged(function):
    return function


class Checks(harness.TestCase):
    def count_compiles(self):
        """Returns a list that grows by one for each of XLA's."""
        seen = []

        def listen(event, seconds, **_):
            seen.extend([event] * event.endswith("backend_compile_duration"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        self.addCleanup(jax.monitoring.unregister_event_duration_listener, listen)
        return seen


@jax.tree_util.register_pytree_node_class
class Layers:
    """A pytree whose copy has a list of its own."""

    def __init__(self, weights):
        self.weights = list(weights)

    def tree_flatten(self):
        return self.weights, None

    @classmethod
    def tree_unflatten(cls, _, weights):
        return cls(weights)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class StateTest(Checks):
    def test_it_sees_todays_self_closure_and_array(self):
        class Model:
            scale = 1.0

            @jk.fuse
            def apply(self, x):
                return x * self.scale + shift + table[0]

        model, x, shift, table = Model(), jnp.ones(2), 0, np.zeros(3)
        self.assertSame(model.apply(x), [1, 1])
        model.scale = 2.0
        self.assertSame(model.apply(x), [2, 2])
        shift = jnp.arange(2.0)
        self.assertSame(model.apply(x), [2, 3])
        table[0] = 10
        self.assertSame(model.apply(x), [12, 13])

    @parameterized.parameters("eager", "jit", "grad")
    def test_what_it_does_to_its_arguments_is_there_afterwards(self, how):
        def change(state, log, box, layers):
            x = state.pop("x")
            state["new"] = {"twice": 2 * x, "pair": (x + 1, "word")}
            state["inner"]["count"] += 1
            log.append(3 * x)
            box.slotted.value, box.queue = 4 * x, collections.deque([5 * x])
            layers.weights[1] = 6 * x
            layers.weights.append(7 * x)
            return state, layers

        def run(wrap, x):
            inner, log, layers = {"count": 1}, [x], Layers([np.ones(2), x])
            state, box = {"x": x, "inner": inner}, types.SimpleNamespace(slotted=Slotted(None))
            results = wrap(change)(state, log, box, layers)
            self.assertEqual(list(map(id, results)), [id(state), id(layers)])
            self.assertEqual((list(state), inner), (["inner", "new"], {"count": 2}))
            self.assertIsInstance(layers.weights[0], np.ndarray)
            new = state["new"]
            left = new["twice"], new["pair"][0], *log, box.slotted.value, *box.queue
            return (jnp.stack([*left, *layers.weights]) ** 2).sum()

        outer = {"eager": unchanged, "jit": jax.jit, "grad": jax.grad}[how]
        got, want = (
            outer(functools.partial(run, f))(jnp.arange(2.0)) for f in (jk.fuse, unchanged)
        )
        self.assertSame(got, want)

    def test_what_it_leaves_in_its_closure_and_globals_is_a_value(self):
        total = 0

        @jk.fuse
        def step(x):
            nonlocal total
            total = total + x.sum()
            HISTORY.append(total)

        self.addCleanup(HISTORY.clear)
        for _ in range(3):
            step(jnp.ones(2))
        self.assertSame([total, *HISTORY], [6, 2, 4, 6])

    def test_a_function_that_needs_values_runs_once_as_it_is(self):
        def halve(x, log):
            log.append(x + 1)
            return x / 2 if x.sum() > 0 else x

        self.assertSame(jk.fuse(halve)(jnp.ones(2), log := []), [0.5, 0.5])
        self.assertSame(log, [[2, 2]])
        with self.assertRaises(jax.errors.TracerBoolConversionError):
            jax.jit(jk.fuse(halve))(jnp.ones(2), [])

    def test_effects_and_refs_outside_jit(self):
        seen = []

        def step(x, _):
            jax.debug.callback(seen.append, x, ordered=True)
            return x + 1, None

        @jk.fuse
        def function(total, x):
            total[...] += lax.scan(step, x, length=2)[0]
            step(total[...], None)

        total = jax.new_ref(jnp.zeros(()))
        function(total, jnp.ones(()))
        compiles = self.count_compiles()
        function(total, jnp.ones(()))
        jax.effects_barrier()
        self.assertSame(seen, [1, 2, 3, 1, 2, 6])
        self.assertEmpty(compiles)


def _decayed(x, rate):
    def step(x, _):
        return lax.cond(x.sum() > 0, lambda: x * (1 - rate), lambda: x + rate), None

    return rate * lax.scan(step, x, length=3)[0] + 1


class EagerTest(Checks):
    @parameterized.named_parameters(
        ("fuse", jk.fuse),
        ("vmap", functools.partial(jk.vmap, in_axes=(0, None))),
        ("nested", lambda f: jk.fuse(lambda *args: jk.vmap(f, (0, None))(*args))),
    )
    def test_a_new_float_costs_no_compile(self, wrap):
        x, rates = jnp.ones((3, 2)), [0.1, 0.2, 1.0, 0.0, -0.0, 0.5, 2.0]
        wrap(_decayed)(x, 0.3)
        compiles = self.count_compiles()
        got = [wrap(_decayed)(x, rate) for rate in rates]
        self.assertEmpty(compiles)
        self.assertClose(got, [_decayed(x, rate) for rate in rates])

    @parameterized.product(tool=["vmap", "fuse"], outer=[jax.jacrev, jax.jacfwd, jax.vmap])
    def test_nor_do_new_shared_values_under_a_transformation(self, tool, outer):
        def call(mapping, rate):
            shift, x = np.full(2, rate), np.ones((3, 3, 2))
            mapped = mapping(lambda x: jax.nn.relu(x * rate + shift) * (1 - rate))
            return outer(mapped)(x)

        for rate in (0.3, 0.4):
            call(TOOLS[tool], rate)
        compiles = self.count_compiles()
        got = [call(TOOLS[tool], rate) for rate in (0.6, -2.0)]
        self.assertEmpty(compiles)
        self.assertClose(got, [call(jax.vmap, rate) for rate in (0.6, -2.0)])

    def test_a_number_in_a_closure_is_an_operand_once_it_has_changed(self):
        x, fused = jnp.ones(2), jk.fuse(lambda x: x * step + 2 * step)
        for step in range(2):  # noqa: B007
            fused(x)
        compiles = self.count_compiles()
        for step in range(2, 6):
            self.assertSame(fused(x), [3 * step] * 2)
        self.assertEmpty(compiles)

    def test_programs_that_differ_in_one_thing_share_nothing(self):
        x = jnp.array([[1.0, 2.0], [3.0, 5.0]])
        functions = [
            *(lambda r, k=k: r.at[5].get(mode="fill", fill_value=k) ** -1 for k in (0.0, -0.0)),
            *(jax.jit(lambda r, k=k: r * np.array([k, 1])) for k in (2, 3)),
            *(
                lambda r, k=k: lax.scan(lambda c, u: (c + u, c), 0.0, r, reverse=k)[1]
                for k in (0, 1)
            ),
            lambda r: r[0] - r[1],
            lambda r: r[1] - r[0],
        ]
        for function in functions:
            want = jax.jit(jax.vmap(function))(x)
            self.assertSame(jk.vmap(function)(x), want)
            self.assertSame(jk.fuse(function)(x[0]), want[0])

    @parameterized.product(tool=["vmap", "vectorize", "fuse"], outer=[unchanged, jax.jacrev])
    def test_calls_compile_and_keep_nothing(self, tool, outer):
        def call():
            return outer(TOOLS[tool](lambda x: jax.nn.relu(jnp.sin(x)) * 2))(x)

        x = jnp.ones(4)
        call()
        compiles = self.count_compiles()
        for _ in range(5):
            call()
        self.assertEmpty(compiles)

    def test_only_so_many_executables_are_kept(self):
        self.enterContext(absltest.mock.patch.object(eager, "_KEPT", 2))
        self.enterContext(absltest.mock.patch.object(eager, "_entries", collections.OrderedDict()))
        for n in range(1, 5):
            self.assertSame(jk.fuse(jnp.sum)(jnp.ones(n)), n)
        self.assertLen(eager._entries, 2)

    @harness.slow
    @parameterized.parameters("vmap", "fuse")
    @machine.needs_proc
    def test_memory_stays_flat(self, tool):
        def resident_after(calls):
            for i in range(calls):
                TOOLS[tool](lambda x, i=i: jnp.sin(x) * (i / 7))(x).block_until_ready()
            gc.collect()
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        x = jnp.ones(64)
        before = resident_after(1000)
        self.assertLess(resident_after(10_000) - before, 8 << 20)


class DispatchTest(machine.TestCase):
    def test_ctrl_c_reaches_a_kernel_that_never_ends(self):
        process = self.start("""
            import os, signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            spin = lambda x: jax.lax.while_loop(lambda y: y > 0, lambda y: abs(jnp.sin(y)) + x, x)
            result = jax.jit(jk.vmap(spin))(jnp.ones(4096))
            try:
                print("dispatched", flush=True)
                result.block_until_ready()
            except KeyboardInterrupt:
                print("interrupted", flush=True)
                os._exit(0)
            """)
        self.assertEqual(process.stdout.readline(), "dispatched\n")
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        self.assertEqual(self.output(process), "interrupted")

    def test_a_loop_changes_threads_only_if_it_has_no_bound(self):
        def flops(count):
            def item(x):
                def inner(i, y):
                    return lax.fori_loop(0, count(i, y), lambda _, z: jnp.sin(z), y)

                return lax.fori_loop(0, 9, inner, x)

            compiled = jax.jit(jk.vmap(item)).lower(jnp.ones(2000)).compile()
            return compiled.cost_analysis().get("flops", 0)

        self.assertLess(flops(lambda i, y: i), 1000)
        self.assertGreaterEqual(flops(lambda i, y: y.astype(int)), 1000)

    def test_only_a_long_kernel_changes_threads(self):
        def flops(steps):
            kernel = jk.vmap(lambda x: lax.fori_loop(0, steps, lambda _, y: jnp.sin(y), x))
            return jax.jit(kernel).lower(jnp.ones(100)).compile().cost_analysis().get("flops", 0)

        self.assertLess(flops(100), 1000)
        self.assertGreater(flops(10**6), 1000)


def _adam(weight, mean, square, slope):
    mean, square = 0.9 * mean + jnp.sin(slope), 0.99 * square + jnp.cos(slope) ** 2
    return weight - mean / jnp.sqrt(square), mean, square


class DonationTest(harness.TestCase):
    @parameterized.parameters(
        (lambda x: jnp.sin(x) * jnp.cos(x), 1, 1),
        (lambda x: jax.nn.softmax(jnp.sin(x)), 1, 1),
        (lambda x, y: ((s := jnp.sin(x)) + y, s * jnp.cos(y))[::-1], 2, 2),
        (lambda x, y: jnp.sin(y) * jnp.cos(x), 2, 1),
        (lambda x: lax.fori_loop(0, 10, lambda _, y: jnp.sin(y), x), 1, 1),
        (_adam, 4, 3),
    )
    @harness.cpu_only
    def test_a_kernel_writes_over_a_donated_argument(self, function, count, donated):
        args = [jnp.asarray(abs(self.normal((256, 1024)))) for _ in range(count)]
        want = function(*args)
        compiled = jax.jit(jk.fuse(function), donate_argnums=range(donated)).lower(*args).compile()
        self.assertIn('custom_call_target="jaxkern', compiled.as_text())
        self.assertEqual(compiled.memory_analysis().temp_size_in_bytes, 0)
        self.assertClose(compiled(*args), want, scale=1)

    @harness.cpu_only
    def test_an_argument_that_is_not_donated_is_not_copied(self):
        text = harness.hlo(jk.fuse(lambda x: jnp.sin(x) * jnp.cos(x)), jnp.ones((256, 1024)))
        self.assertIn('custom_call_target="jaxkern', text)
        self.assertNotIn(" copy(", text)


@parameterized.parameters(*TOOLS)
class OtherTransformationsTest(harness.TestCase):
    def test_checkify_finds_what_it_finds_in_jax(self, tool):
        for function, checks, good, bad, words in [
            (lambda i: jnp.arange(3.0)[i], checkify.index_checks, 1, 7, "out-of-bounds"),
            (lambda x: jnp.where(x > 0, jnp.log(x), 0), checkify.nan_checks, 1.0, -1.0, "nan"),
            (lambda i: 6 // i, checkify.div_checks, 2, 0, "division by zero"),
        ]:
            checked = jax.jit(checkify.checkify(TOOLS[tool](function), checks))
            error, value = checked(jnp.array([good, good]))
            self.assertIsNone(error.get())
            self.assertClose(value, jax.vmap(function)(jnp.array([good, good])))
            self.assertIn(words, checked(jnp.array([good, bad]))[0].get())

    def test_checkify_with_no_automatic_checks_keeps_the_kernel(self, tool):
        checked = checkify.checkify(TOOLS[tool](jnp.sin))
        self.assertEqual(harness.kernel_calls(checked, jnp.ones(2**16)), 1)

    def test_jet(self, tool):
        x = np.arange(3.0)
        _, terms = jet.jet(TOOLS[tool](lambda x: jnp.exp(2 * x)), (x,), ([x * 0 + 1, x * 0],))
        self.assertClose(terms, [2 * np.exp(2 * x), 4 * np.exp(2 * x)])

    def test_sparsify(self, tool):
        from jax.experimental import sparse

        x = np.array([0.0, 2.0, 0.0, 3.0])
        result = sparse.sparsify(TOOLS[tool](lambda x: 2 * jnp.sin(x)))(sparse.BCOO.fromdense(x))
        self.assertClose(result.todense(), 2 * np.sin(x))

    def test_collectives_of_an_outer_vmap(self, tool):
        self.use("auto")
        self.enterContext(harness.ignoring_fallbacks())

        def swap(x):
            return lax.fori_loop(0, 3, lambda _, x: lax.ppermute(x + 1, "i", [(0, 1), (1, 0)]), x)

        x = jnp.arange(6.0).reshape(2, 3)
        self.assertSame(jax.jit(jax.vmap(TOOLS[tool](swap), axis_name="i"))(x), x[::-1] + 3)


@dataclasses.dataclass
class Named:
    """An array whose axes are mapped by name. It is no pytree."""

    names: tuple
    data: object


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str


def _to_item(to_item, _, x, axis):
    d = x.names.index(axis.name)
    return Named(x.names[:d] + x.names[d + 1 :], to_item(x.data, d))


def _from_item(from_item, size, x, axis):
    return Named((axis.name, *x.names), from_item(size, x.data, 0))


class WhatOnlyJaxCanMapTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.use("auto")
        self.enterContext(self.assertWarns(jk.FallbackWarning))

    @parameterized.parameters(unchanged, jax.jit)
    def test_a_ref(self, outer):
        def add(total, x):
            total[...] += x

        outer(jk.vmap(add))(total := jax.new_ref(jnp.ones(4)), jnp.arange(4.0))
        self.assertSame(total[...], [1, 2, 3, 4])

    def test_a_slice_that_a_shared_array_bounds(self):
        first = jk.vmap(lambda x, n: x[: n + 1].sum(), (0, None))
        self.assertSame(first(jnp.ones((4, 5)), jnp.array(2)), [3] * 4)

    @parameterized.parameters("argument", "result")
    def test_a_type_of_the_users_own(self, place):
        batching.register_vmappable(Named, Axis, int, _to_item, _from_item, None)
        self.addCleanup(batching.unregister_vmappable, Named)
        x = np.arange(6.0).reshape(2, 3)
        if place == "argument":
            got = jk.vmap(lambda v: v.data.sum(), Axis("j"), axis_size=3)(Named(("i", "j"), x))
        else:
            got = jk.vmap(lambda v: Named((), v.sum()), 1, Axis("j"))(x).data
        self.assertSame(got, x.sum(0))


if __name__ == "__main__":
    absltest.main()
