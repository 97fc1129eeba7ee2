"""`fuse` finds kernels in unchanged functions, which then mean what they did."""

import dataclasses
import functools
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
import programs
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

F64 = np.float64


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def norm(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return jax.nn.silu(centred * lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5) * w)


def dropout(x, w):
    return jnp.where(jax.random.bernoulli(jax.random.key(3), 0.9, x.shape), x * w, 0)


def likelihood(x, w):
    mean = jnp.exp(w[np.arange(x.size) % 7 * 3] * 0.3 + x.ravel())
    return jnp.sum(lax.lgamma(mean + 1) - mean)


def solves(x, w):
    a = x.reshape(-1, 4, 4)
    return jnp.linalg.solve(a @ a.mT + jnp.eye(4), jnp.broadcast_to(w[:4, None], (len(a), 4, 1)))


def swing(start, w):
    def step(y, _):
        return y + 0.05 * jnp.array([y[1], -w[0] * jnp.sin(y[0])]), y

    return lax.scan(step, start, length=40)[1]


def layers(x, w):
    def layer(x, _):
        return norm(x @ jnp.outer(w, jnp.cos(w)) / len(w) + x, w), None

    return lax.scan(layer, x, length=3)[0]


# Functions of a matrix and a vector as long as its rows, and the kind of region that each has.
FOUND = {
    "chain": (lambda x, w: (y := jnp.tanh(x * w) + 1, jnp.sin(y)), "elements"),
    "sums": (lambda x, w: (jnp.sin(x * w).sum(0), jnp.cos(x).sum()), "elements and sums"),
    "norm": (norm, "rows"),
    "columns": (lambda x, w: jnp.cumsum(jnp.sin(x * w), 0), "rows"),
    "dropout": (dropout, "elements"),
    "likelihood": (likelihood, "tables"),
    "pairwise": (
        lambda x, w: jnp.exp(-distances(x[:, :3], x[:, 3:6] * w[0])) @ x[:, :2],
        "pairwise",
    ),
    "solves": (solves, "small arrays|rows"),
    "loop": (lambda x, w: jax.vmap(swing, (0, None))(x[:, :2], w), "loop"),
    "layers": (layers, "loop"),
}
TRANSFORMS = {
    "inside": lambda fuse, f: fuse(lambda *args: harness.with_gradients(f, args)),
    "outside": lambda fuse, f: lambda *args: harness.with_gradients(fuse(f), args),
    "jvp": lambda fuse, f: lambda *args: jax.jvp(fuse(f), args, args),
    "vmap": lambda fuse, f: lambda x, w: jax.vmap(fuse(f), (None, 1))(x, jnp.stack([w, -w], 1)),
    "second": lambda fuse, f: lambda *args: jax.jvp(TRANSFORMS["outside"](fuse, f), args, args),
}


def unchanged(function):
    return function


@harness.cpu_only
def skip_elsewhere(test):
    """The costs are a CPU's."""


class Checks(harness.TestCase):
    def setUp(self):
        super().setUp()
        skip_elsewhere(self)
        self.args = jax.device_put((self.normal((300, 128), F64), self.normal(128, F64)))

    def assertAlike(self, got, want, eps=4096):
        self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (got, want)))
        self.assertClose(got, want, eps, harness.typical(want))

    def assertFuses(self, make, *args, **options):
        """`make` takes `fuse`, and gives the function to call."""
        ours, theirs = (jax.jit(make(fuse), **options) for fuse in (jk.fuse, unchanged))
        self.assertIn("@jaxkern", ours.lower(*args).as_text())
        self.assertAlike(ours(*args), theirs(*args))


class FindsTest(Checks):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch("jaxkern.fusion.pieces.LEVELS", ()))

    @parameterized.parameters(*FOUND)
    @harness.kernels_win()
    def test_regions(self, name):
        function, kind = FOUND[name]
        text = jk.fuse(function).explain(*self.args)
        self.assertRegex(text, rf"\n\d\. ({kind}) in .*fuse_test.py:\d+")
        self.assertNotIn("bug", text)
        self.assertFuses(lambda fuse: fuse(function), *self.args)

    @harness.sweep(
        [
            *harness.product(name=FOUND, transform=["inside", "outside", "vmap"]),
            *harness.product(name=["norm", "pairwise", "loop"], transform=["jvp", "second"]),
        ],
        quick=lambda name, transform: name == "norm" or (name, transform) == ("loop", "outside"),
    )
    @harness.kernels_win()
    def test_transforms(self, name, transform):
        self.assertFuses(functools.partial(TRANSFORMS[transform], f=FOUND[name][0]), *self.args)

    @parameterized.parameters("inside", "outside")
    def test_the_forward_maths_runs_once(self, transform):
        function = TRANSFORMS[transform](jk.fuse, lambda x, w: jnp.tanh(x * w))
        # Otherwise the source has a copy of the body for each of several vectors.
        target = dataclasses.replace(jk.cpu.launcher.TARGET, abreast=1)
        self.enterContext(mock.patch.object(jk.cpu.launcher, "TARGET", target))
        with mock.patch("jaxkern.cpu.cache.load", wraps=jk.cpu.cache.load) as load:
            text = jax.jit(function).lower(*self.args).as_text()
        sources = {call.args[0] for call in load.call_args_list}
        self.assertEqual(sum(x.count("tanh(") for x in sources) + text.count("stablehlo.tanh"), 1)

    @parameterized.parameters("inside", "outside")
    def test_no_array_of_all_pairs_is_built(self, transform):
        def energy(x, y):
            near = jax.vmap(lambda p: jax.vmap(lambda q: jax.nn.relu(2 - (p - q) @ (p - q)))(y))(x)
            return (near * jnp.exp(-distances(x, y))).sum(1)

        args = self.normal((2, 3000, 3), F64)
        compiled = jax.jit(TRANSFORMS[transform](jk.fuse, energy)).lower(*args).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 3000**2 // 4)
        self.assertAlike(compiled(*args), TRANSFORMS[transform](unchanged, energy)(*args))

    @parameterized.parameters(3, np.int32(3))
    def test_a_loop_makes_its_pairs_again(self, steps):
        def smooth(x, steps):
            pairs = distances(x, x)
            return lax.fori_loop(0, steps, lambda _, f: jax.nn.logsumexp(f - pairs, 1), x[:, 0])

        x, options = self.normal((1500, 2), F64), {"static_argnums": [1] * (type(steps) is int)}
        compiled = jax.jit(jk.fuse(smooth), **options).lower(x, steps).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1500**2)
        self.assertFuses(lambda fuse: fuse(smooth), x, steps, **options)

    def test_kernels_merge_with_their_neighbours(self):
        def function(x, w):
            return jk.softmax(jk.multiply(jnp.sin(x), w)) + jk.add(x, 1)

        self.assertEqual(harness.kernel_calls(jk.fuse(function), *self.args), 1)
        self.assertFuses(lambda fuse: fuse(function), *self.args)

    @harness.kernels_win()
    def test_layers_share_a_kernel_and_products_stay(self):
        def function(x, w):
            for k in range(5):
                x = norm(x @ np.roll(np.eye(128), k, 0), w)
            return x

        text = jk.explain(jk.fuse(function), *self.args)
        self.assertRegex(text, r"^It calls 1 kernel.\n1\. rows .* in 5 places\n")
        self.assertRegex(text, r"dot_general \(fuse_test.py:\d+\): it is a large matrix product")

    def test_what_gains_nothing_is_left_alone(self):
        small = jax.tree.map(lambda x: x[..., :8][:8], self.args)
        self.assertEqual(harness.kernel_calls(jk.fuse(norm), *small), 0)

    @harness.exhaustive
    def test_a_few_rows_of_a_large_table_are_left_alone(self):
        gradient = jax.grad(lambda table, rows: jnp.sum(table[rows] ** 2))
        args = jax.ShapeDtypeStruct((50_000, 768), np.float32), jnp.arange(256)
        self.assertNotIn("tables", jk.fuse(gradient).explain(*args))

    def test_50_000_equations(self):
        def function(x, w):
            for _ in range(10_000):
                x = lax.rev(lax.sin(lax.add(lax.mul(x, x), lax.cos(x))), [1])
            return x

        self.assertIn("in 10,000 places", jk.fuse(function).explain(*self.args))


class PromisesTest(Checks):
    def test_pytrees_statics_and_weak_types(self):
        def function(tree, mode, *, scale):
            y = norm(tree["x"], tree["w"]) if mode == "norm" else tree["x"]
            return {"y": y, "weak": scale * jnp.sin(jnp.full(y.shape, 2.0)), "none": None, "n": 3}

        tree = dict(zip("xw", self.args, strict=True))
        ours, theirs = (jax.jit(f(function), static_argnums=1) for f in (jk.fuse, unchanged))
        self.assertAlike(ours(tree, "norm", scale=2.0), theirs(tree, "norm", scale=2.0))

    def test_outside_jit_python_sees_its_numbers_at_each_call(self):
        traces = []

        def function(x, w, power):
            traces.append(power)
            return norm(x, w) ** (power if power > 0 else 1)

        fused = jk.fuse(function)
        for power in (2, 2, -1):
            self.assertAlike(fused(*self.args, power), norm(*self.args) ** abs(power))
        self.assertEqual(traces, [2, 2, -1])

    def test_numbers_that_are_equal_but_not_alike(self):
        quotient = jk.fuse(lambda x, by: x / by)
        self.assertSame([quotient(jnp.ones(()), by) for by in (0.0, -0.0)], [np.inf, -np.inf])

    def test_what_is_no_array_comes_back_as_it_is(self):
        for wrap in (unchanged, lambda f: lambda x: jax.vjp(f, x, has_aux=True)[::2]):
            _, rest = wrap(jk.fuse(lambda x: (jnp.sin(x), (0.5, "mode", jnp.sin))))(self.args[0])
            self.assertEqual(rest, (0.5, "mode", jnp.sin))

    @parameterized.parameters("eager", "jit")
    def test_a_flax_model_that_changes_itself(self, how):
        nnx = harness.nnx()

        def trained(fuse):
            rngs = nnx.Rngs(0)
            model = nnx.Sequential(nnx.BatchNorm(128, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

            def step(model, x):
                slopes = nnx.grad(lambda model: jnp.sum(jnp.sin(model(x))))(model)
                model.layers[0].scale[...] -= 0.01 * slopes.layers[0].scale[...]

            step = nnx.jit(fuse(step)) if how == "jit" else fuse(step)
            for _ in range(2):
                step(model, self.args[0].astype(np.float32))
            return jax.tree.leaves(nnx.state(model, (nnx.Param, nnx.BatchStat, nnx.RngCount)))

        self.assertAlike(trained(jk.fuse), trained(unchanged))

    @harness.kernels_win()
    def test_effects_in_a_custom_rule(self):
        seen = []

        def noted(word, x):
            jax.debug.callback(lambda: seen.append(word), ordered=True)
            return x

        tap = jax.custom_vjp(lambda x: x)
        tap.defvjp(lambda x: (noted("forward", x), None), lambda _, g: (noted("backward", g),))
        self.assertFuses(
            functools.partial(TRANSFORMS["outside"], f=lambda x, w: norm(tap(x), w)), *self.args
        )
        jax.effects_barrier()
        self.assertEqual(seen, ["forward", "backward"] * 2)

    def test_memory_is_about_xlas(self):
        def recurrent(fuse):
            cell = fuse(lambda x, w: jnp.tanh(x @ jnp.sin(w).T))
            return jax.grad(
                lambda w: lax.scan(lambda x, _: (cell(x, w), None), w[:8], length=200)[0].sum()
            )

        def counting(fuse):
            def step(carry, _):
                return (lax.lgamma(jnp.sin(carry[0]) + 2) + carry[1], carry[1] + 0.1), carry[1]

            return fuse(lambda x: lax.scan(step, (x, 0.0), length=1000))

        def shifted(fuse):
            return fuse(lambda x: jnp.sin(x[1:] - x[:-1]) * jnp.cos(x[1:] + x[:-1]))

        def peak(function, x):
            memory = jax.jit(function).lower(x).compile().memory_analysis()
            return (
                memory.temp_size_in_bytes
                + memory.argument_size_in_bytes
                + memory.output_size_in_bytes
            )

        for make, size in ((recurrent, 256), (counting, 128), (shifted, 2048)):
            x = self.normal((size, size), F64) / size
            self.assertLess(peak(make(jk.fuse), x), 1.1 * peak(make(unchanged), x) + 2**20)
        x = self.normal((64, 64), F64) / 8
        self.assertAlike(*(jax.jit(recurrent(fuse))(x) for fuse in (jk.fuse, unchanged)))

    def test_a_closed_over_tracer(self):
        x, w = self.args

        def loss(fuse):
            return jax.grad(lambda w: fuse(lambda: norm(x, w).sum())())

        self.assertAlike(loss(jk.fuse)(w), loss(unchanged)(w))

    def test_donation(self):
        x, w = self.args
        given = x + 0
        self.assertAlike(jax.jit(jk.fuse(norm), donate_argnums=0)(given, w), norm(x, w))
        self.assertTrue(given.is_deleted())

    @harness.kernels_win()
    def test_effects_keep_their_order(self):
        seen = []

        def function(x, w):
            def step(x, i):
                jax.debug.callback(lambda i, y: seen.append((int(i), y)), i, x[0, 0], ordered=True)
                return norm(x, w), None

            total = jax.new_ref(jnp.zeros(()))
            x = lax.scan(step, norm(x, w), jnp.arange(3))[0]
            total[...] += jax.pure_callback(
                lambda b: b.sum(dtype=np.int32), jax.typeof(np.int32(0)), x > 0
            )
            return step(x, 3)[0], total[...]

        self.assertFuses(lambda fuse: fuse(function), *self.args)
        jax.effects_barrier()
        self.assertEqual([i for i, _ in seen], [0, 1, 2, 3] * 2)
        np.testing.assert_allclose(seen[:4], seen[4:], rtol=1e-6)

    @parameterized.parameters("inside", "outside")
    def test_custom_derivatives_and_checkpoints(self, transform):
        clipped = jax.custom_vjp(lambda x: x)
        clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
        straight = jax.custom_jvp(lambda x: jnp.round(x))
        straight.defjvps(lambda t, y, x: t)

        def function(x, w):
            return jax.checkpoint(norm)(clipped(jnp.sin(x)) * straight(x), clipped(w))

        self.assertFuses(functools.partial(TRANSFORMS[transform], f=function), *self.args)

    def test_a_result_that_vmap_does_not_reach(self):
        def mapped(fuse):
            return jax.vmap(fuse(lambda x, w: (norm(x, w), jnp.sin(x))), (None, 0), (0, None))

        self.assertFuses(mapped, self.args[0], self.args[0][:2])

    def test_it_nests_with_itself_and_with_vmap(self):
        def nested(fuse):
            vmap = jk.vmap if fuse is jk.fuse else jax.vmap
            return fuse(lambda x, w: fuse(norm)(vmap(fuse(norm), (0, None))(x, w), w))

        self.assertFuses(nested, *self.args)

    def test_it_never_refuses_or_warns(self):
        def function(x, w):
            return jnp.fft.fft(norm(x, w)).real + x.astype(jnp.float8_e4m3fn).astype(F64)

        want = jax.jit(function)(*self.args)
        self.enterContext(harness.kernels_win())
        self.enterContext(mock.patch("jaxkern.fusion.offers.FORGIVEN", (Exception,)))
        for place in ("jaxkern.cpu.printer.source_of", "jaxkern.fusion.choosing.regions_of"):
            with mock.patch(place, side_effect=KeyError("planted")):
                self.assertAlike(jax.jit(jk.fuse(function))(*self.args), want)
                self.assertIn("planted", jk.fuse(function).explain(*self.args))

    def test_an_export_is_plain(self):
        shape = jax.export.symbolic_shape("n, 128")
        exported = jax.export.export(jax.jit(jk.fuse(norm)))(
            jax.ShapeDtypeStruct(shape, F64), self.args[1]
        )
        self.assertAlike(exported.call(*self.args), norm(*self.args))

    def test_interpreted(self):
        self.use("interpret")
        self.assertIn("It calls 1 kernel.", jk.fuse(norm).explain(*self.args))
        self.assertAlike(jk.fuse(norm)(*self.args), norm(*self.args))


# Functions of a square matrix and a vector, in which axes of one size play different parts.
TRAPS = {
    "transposed": lambda x, w: jnp.sin(x) + jnp.sin(x).T * w[:, None],
    "both_sums": lambda x, w: (y := jnp.sin(x)) / (y * y).sum(0) + y.max(1) * y.sum(),
    "self_product": lambda x, w: (y := jnp.sin(w))[:, None] * y + (y @ y) * x,
    "own_index": lambda x, w: jnp.sin(x)[jnp.argmax(x, 0), jnp.argmin(x, 1)] * w,
    "draws": lambda x, w: [
        jax.random.gamma(jax.random.key(0), 1 + x * x) * w,
        jax.vmap(jax.random.gamma)(jax.random.split(jax.random.key(0), len(x)), 1 + x * x),
    ],
    "positions": lambda x, w: jnp.tril(jnp.sin(x)) + jnp.diag(w) * jnp.arange(len(w)),
    "scatter": lambda x, w: (jnp.zeros_like(x).at[x.argmax(1)].add(x), x.at[x.argmin(0)].add(w)),
    "counter": lambda x, w: lax.scan(lambda c, r: ((c[0] + 1, c[1] * 0.5 + r), c[0]), (0.0, w), x),
    "coupled": lambda x, w: lax.scan(lambda c, r: (jnp.sin(c - c.mean() + r), c[::-1]), w, x),
    "counting": lambda x, w: lax.fori_loop(0, 5, lambda i, c: jnp.sin(c) + jnp.arange(len(c)), w),
    "until": lambda x, w: jax.vmap(
        lambda r: lax.while_loop(lambda c: c @ c > 1, lambda c: c / 2, r)
    )(x),
    "branch": lambda x, w: lax.cond(w[0] > 0, lambda: jnp.sort(x, 0) * w, lambda: x.T),
    "small_products": lambda x, w: jnp.einsum("nij,nkj->nik", y := x.reshape(-1, 3, 2), jnp.sin(y)),
}


class EveryRegionTest(Checks):
    pieces = False

    def setUp(self):
        super().setUp()
        self.enterContext(harness.kernels_win(pieces=self.pieces))

    @harness.sweep(
        harness.product(name=TRAPS, size=[18, 72]),
        quick=lambda name, size: (
            size == 18 and name not in ("scatter", "own_index", "branch", "draws")
        ),
    )
    def test_equal_sizes_are_not_one_axis(self, name, size):
        args = self.normal((size, size), F64), self.normal(size, F64)
        transform = TRANSFORMS[
            "inside" if size == 72 and name not in ("until", "draws") else "vmap"
        ]
        self.assertFuses(functools.partial(transform, f=TRAPS[name]), *args)
        self.assertNotRegex(
            jk.explain(transform(jk.fuse, TRAPS[name]), *jax.device_put(args)), "bug|cut out"
        )

    @harness.sweep(
        harness.product(kind=programs.KINDS, derivative=["value", "grad"], seed=range(2)),
        quick=lambda kind, derivative, seed: (kind, derivative, seed) == ("vmap", "value", 0),
    )
    def test_random_programs_on_whole_arrays(self, kind, derivative, seed):
        program = programs.Program(kind, derivative, seed, "float64")
        want = program.in_plain_jax()
        scale = jax.tree.map(lambda size: max(size, 1), harness.typical(want))
        self.assertClose(program.fused(), want, eps=64 + max(programs.SIZES) / 2, scale=scale)


class EveryPieceTest(EveryRegionTest):
    pieces = True

    def test_no_path_leaves_a_piece_and_returns(self):
        def function(x, w):
            early = jnp.sin(x) * w
            middle = jnp.cumsum(jnp.fft.fft(early).real + early, 0)
            return early.T, jnp.fft.fft(middle).imag * jnp.cos(w) + early.sum() * middle

        self.assertEqual(harness.kernel_calls(jk.fuse(function), *self.args), 3)
        self.assertFuses(lambda fuse: fuse(function), *self.args)

    def test_a_mask_is_made_where_it_is_used(self):
        def function(x):
            mask = jnp.tri(len(x), dtype=bool)
            return jnp.where(mask, jnp.fft.fft(jnp.where(mask, x, 0)).real, x)

        text = jax.jit(jk.fuse(function)).lower(self.args[0][:128]).as_text()
        self.assertNotIn("xi1>", text)
        self.assertFuses(lambda fuse: fuse(function), self.args[0][:128])

    def test_keys_and_weak_types_cross_its_edges(self):
        def function(key, x):
            first, second = jax.random.split(key)
            noise = jnp.fft.fft(jax.random.normal(first, x.shape)).real
            return second, jax.random.uniform(second, x.shape) + noise, jnp.sin(jnp.full(9, 2.0))

        ours, theirs = (
            jax.jit(f(function))(jax.random.key(1), self.args[1]) for f in (jk.fuse, unchanged)
        )
        self.assertEqual(ours[0], theirs[0])
        self.assertAlike(ours[1:], theirs[1:])


if __name__ == "__main__":
    absltest.main()
