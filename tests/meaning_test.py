"""`jk.vmap` means `jax.vmap`, and `jk.fuse(f)` means `f`: values, derivatives and batches."""

import dataclasses
import functools
from unittest import mock

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxkern as jk
from jaxkern.errors import Unsupported
from jaxkern.fusion import offers
from jaxkern.primitive import route

BF16, F16, F32, F64 = jnp.bfloat16, jnp.float16, jnp.float32, np.float64


def unchanged(function):
    return function


def fused_vmap(function, *args, **kwargs):
    return jk.fuse(jax.vmap(function, *args, **kwargs))


def _group_softmax(x, g):
    weights = jnp.exp(x - jax.ops.segment_max(x, g, 4)[g])
    return weights / jax.ops.segment_sum(weights, g, 4)[g]


# Each takes a row, and as many ids from 0 to 3.
SCATTERS = {
    "share": lambda x, g: x / jax.ops.segment_sum(x * x, g, 4)[g],
    "softmax": _group_softmax,
    "bincount": lambda x, g: jnp.bincount(g, length=4).max() * x,
    "into_itself": lambda x, g: x.at[len(x) - 1 - jnp.arange(len(x)) + 0 * g].set(x),
    "added_to_itself": lambda x, g: x.at[g].add(x),
    "scanned_and_kept": lambda x, g: lax.scan(lambda c, u: (c / 2 + u * x, None), x, x)[0],
}


class LanesTest(harness.TestCase):
    @harness.sweep(
        harness.product(name=SCATTERS, tool=["vmap", "rowwise", "fuse"], size=[5, 63, 64, 200]),
        quick=lambda name, tool, size: (tool, size) in (("vmap", 64), ("rowwise", 5)),
    )
    def test_entries_that_meet_are_not_lanes(self, name, tool, size):
        self.enterContext(harness.kernels_win())
        wrap = {"vmap": jk.vmap, "rowwise": jk.rowwise, "fuse": fused_vmap}[tool]
        x, g = self.normal((20, size), F64), self.rng.integers(0, 4, (20, size))
        got, want = (
            harness.with_gradients(f(SCATTERS[name]), (x, g), [0]) for f in (wrap, jax.vmap)
        )
        self.assertClose(got, want, 1024, harness.typical(want))

    def test_the_size_of_the_largest_group(self):
        x, g = jnp.ones((8, 64)), jnp.tile(jnp.arange(64) % 4, (8, 1))
        self.assertSame(jk.vmap(lambda x, g: jnp.bincount(g, length=4).max())(x, g), [16] * 8)

    @parameterized.named_parameters(
        ("statistics", lambda r: jnp.stack([r.min(), r.max(), r.mean(), r.sum()]), (3, 4)),
        ("first_four", lambda r: r[:4], (3, 4)),
        ("largest_four", lambda r: lax.top_k(r, 4)[0], (3, 4)),
        ("weighted", lambda r: jnp.stack([(r * np.arange(4)).sum()] * 4), (3, 4)),
        ("projected", lambda r: r @ np.eye(4), (3, 4)),
        ("sorted", jnp.sort, (3, 2, 2)),
        ("one_hot", lambda r: jax.nn.one_hot(r.argmax(), len(r)), (3, 2, 2)),
        ("swapped", lambda r: r.reshape(-1, 2)[:, ::-1].ravel(), (3, 2, 2)),
        ("running", lambda r: jnp.cumsum(r * np.arange(4)), (3, 2, 2)),
    )
    def test_a_result_is_a_row_by_its_meaning(self, function, shape):
        x = self.normal((3, 2, 2), F64)
        want = jax.vmap(function)(x.reshape(3, 4)).reshape(shape)
        self.assertClose(jk.rowwise(function)(x, axis=(1, 2)), want, scale=1)

    def test_static_keywords_that_are_equal_but_not_alike(self):
        box = dataclasses.make_dataclass("Box", ["value"], frozen=True)
        for wrap, unwrap in [
            (unchanged, unchanged),
            (np.float32, float),
            (lambda v: (1, (v,)), lambda v: v[1][0]),
            (box, lambda v: v.value),
            (lambda v: complex(1, v), lambda v: v.imag),
        ]:
            kernel = jk.elementwise(lambda x, *, by, unwrap=unwrap: x / unwrap(by))
            got = [kernel(jnp.ones(()), by=wrap(zero)) for zero in (0.0, -0.0)]
            self.assertSame(got, [np.inf, -np.inf])


def _distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


EXTREMES = {
    "product": lambda x, y: (x @ y.T).max(),
    "hausdorff": lambda x, y: jnp.sqrt(_distances(x, y)).min(1).max(),
    "chamfer": lambda x, y: (d := _distances(x, y)).min(0).mean() + d.min(1).mean(),
    "relu": lambda x, y: jax.nn.softplus(x @ y.T).max(0).sum(),
}


def _bumps(x):
    return jnp.log1p(jnp.sin(x) ** 2) + jnp.tanh(x)


def _with_rule(wrap):
    """The peak of each row, whose gradient is 1 at the entry that has it."""
    forward = wrap(lambda x: _bumps(x).max(-1))
    backward = wrap(lambda x, y, g: jnp.where(_bumps(x) == y[..., None], g[..., None], 0))
    peaks = jax.custom_vjp(lambda x: forward(x))
    peaks.defvjp(lambda x: (y := forward(x), (x, y)), lambda kept, g: (backward(*kept, g),))
    return peaks


class EqualsItselfTest(harness.TestCase):
    @harness.sweep(
        harness.product(
            name=EXTREMES,
            order=["inside", "outside"],
            features=[3, 16, 40, 70],
            dtype=["float32", "bfloat16"],
        ),
        quick=lambda name, order, features, dtype: (
            (name, features, dtype) in (("product", 16, "float32"), ("chamfer", 3, "bfloat16"))
        ),
    )
    def test_the_gradient_of_an_extreme_over_pairs(self, name, order, features, dtype):
        """Where one pair wins, the gradient of a float32 function is known in float64."""
        slopes = functools.partial(jax.grad, argnums=(0, 1))
        f = EXTREMES[name]
        ours = jax.jit(jk.fuse(slopes(f)) if order == "inside" else slopes(jk.fuse(f)))
        theirs = jax.jit(slopes(f))
        for _ in range(12):
            args = [self.normal((n, features), jnp.dtype(dtype)) for n in (600, 500)]
            for got, want in zip(ours(*args), theirs(*args), strict=True):
                got, want = harness.exact(got), harness.exact(want)
                # In a half type many pairs tie, and rounding says which.
                limit = 1e-3 if dtype == "float32" else 0.5
                self.assertLess(abs(abs(got).sum() / abs(want).sum() - 1), limit)

    @parameterized.parameters("inside", "outside")
    def test_a_refused_kernel_leaves_no_pair_to_xla_alone(self, order):
        compile_kernel = offers.Candidate.compile

        def refuse_comparisons(kernel):
            compile_kernel(kernel)
            if " eq " in str(kernel.call.program.jaxpr):
                kernel.refusal = "planted"

        self.enterContext(mock.patch.object(offers.Candidate, "compile", refuse_comparisons))
        self.enterContext(harness.kernels_win())

        def peak(x, y):
            return jnp.exp(-_distances(x, y) / 7).max(1).sum()

        ours = jax.jit(jk.fuse(jax.grad(peak)) if order == "inside" else jax.grad(jk.fuse(peak)))
        x, y = self.normal((2, 300, 5))
        self.assertClose(ours(x, y), jax.grad(peak)(x, y), 64, scale=1)

    @parameterized.product(
        again=["checkpoint", "in a loop", "rule"], order=["inside", "outside"], rows=[60, 1000]
    )
    def test_a_peak_that_the_user_keeps_is_found_again(self, again, order, rows):
        def kept(x):
            return checkpoint_name(_bumps(x).max(1), "peak")

        # Its gradient reads the peak by its name.
        by_name = jax.custom_jvp(kept)
        by_name.defjvps(lambda t, y, x: jnp.where(_bumps(x) == y[:, None], t, 0).sum(1))
        saved = jax.checkpoint(
            by_name, policy=jax.checkpoint_policies.save_only_these_names("peak")
        )
        peaks = {
            "checkpoint": saved,
            "in a loop": lambda x: lax.map(saved, x[None]),
            "rule": _with_rule(unchanged),
        }[again]

        def total(x):
            return peaks(x).sum()

        self.use("auto")
        ours = jk.fuse(jax.grad(total)) if order == "inside" else jax.grad(jk.fuse(total))
        self.assertSame(jax.jit(ours)(self.normal((rows, 8))).sum(1), np.ones(rows, F32))

    @parameterized.parameters(30, 300, 1000)
    def test_two_calls_of_vmap_agree_on_a_peak(self, rows):
        self.use("auto")
        slopes = jax.jit(jax.grad(lambda x: _with_rule(jk.vmap)(x).sum()))(self.normal((rows, 8)))
        self.assertSame(slopes.sum(1), np.ones(rows, F32))

    def test_a_sum_has_the_same_bits_unrolled_and_in_a_loop(self):
        x, w = self.normal((40, 48)), self.normal((100, 48))
        with forcing.forced(forcing.FORMS["item_64"]):
            one, many = (jax.jit(jk.vmap(lambda x, n=n: w[:n] @ x))(x) for n in (1, 100))
        self.assertSame(one[:, 0], many[:, 0])

    def only_forward_is_native(self):
        native = route._native

        def refuse(call, *args):
            if call.program.suffix:
                raise Unsupported("planted")
            return native(call, *args)

        self.use("auto")
        self.enterContext(harness.kernels_win())
        self.enterContext(mock.patch.object(route, "_native", refuse))
        self.enterContext(self.assertWarnsRegex(jk.FallbackWarning, "planted"))

    @parameterized.product(decomposition=["eigh", "svd", "wide_svd"], place=["top", "loop"])
    def test_a_backward_pass_in_xla_finds_the_same_vectors(self, decomposition, place):
        self.only_forward_is_native()

        def vector(a):
            if decomposition == "eigh":
                return jnp.linalg.eigh(a + a.T)[1][:, 0]
            u, _, vt = jnp.linalg.svd(a[: 2 if decomposition == "wide_svd" else 3], False)
            return vt[1] * u[0, 1] ** 2

        def item(a):
            return vector(a) if place == "top" else lax.map(vector, jnp.stack([a, a.T, -a]))[1]

        got, want = (
            jax.jit(jax.grad(lambda a, v=v: (v(item)(a)[:, 2] ** 2).sum()))
            for v in (jk.vmap, jax.vmap)
        )
        a = self.normal((30, 3, 3), F64)
        self.assertClose(got(a), want(a), 2**16, scale=1)

    def test_a_backward_pass_has_the_basis_of_repeated_eigenvalues(self):
        self.only_forward_is_native()
        basis = np.linalg.qr(self.normal((30, 3, 3), F64))[0]
        matrices, noise = basis * [1, 1, 2] @ basis.mT, self.normal((30, 3), F64)
        rotate = jk.vmap(lambda a, z: jnp.linalg.eigh(a)[1] @ z)
        slopes = jax.jit(jax.grad(lambda z: (rotate(matrices, z) ** 2).sum() / 2))(noise)
        self.assertClose(slopes, noise, 64, scale=1)

    def test_fuse_gives_a_vector_one_sign_whoever_computes_it(self):
        a = self.normal((200, 3, 3), F64)
        vectors = jk.fuse(lambda a: jnp.linalg.eigh(a + a.mT)[1])
        with harness.kernels_win(False):
            by_xla = jax.jit(lambda a: vectors(a))(a)
        with harness.kernels_win():
            self.assertEqual(harness.kernel_calls(lambda a: vectors(a), a), 1)
            self.assertClose(jax.jit(lambda a: vectors(a))(a), by_xla, 2**16, scale=1)


def rows(function):
    return jk.rowwise(jax.vmap(function))


MAPS = {
    "vmap": jk.vmap,
    "vectorize": jk.vectorize,
    "elementwise": jk.elementwise,
    "rowwise": rows,
    "fuse": fused_vmap,
}


@parameterized.parameters(*MAPS)
class IndependenceTest(harness.TestCase):
    def test_a_zero_tangent_stays_symbolic(self, tool):
        x, floor = jnp.arange(1.0, 5.0), MAPS[tool](jnp.floor)
        self.assertSame(jax.jvp(lambda x: jnp.sqrt(floor(x / 4)) + x, (x,), (x,))[1], x)
        both = MAPS[tool](lambda a, b: (a * b, b - 1))
        self.assertSame(
            jax.grad(lambda a: sum(map(jnp.sqrt, both(a, x / x))).sum())(x * x), 0.5 / x
        )

    def test_a_zero_cotangent_stays_symbolic(self, tool):
        both, x = MAPS[tool](lambda a, b: (2 * a, 3 * b)), jnp.zeros(4)
        self.assertSame(jax.grad(lambda x: both(x, jnp.sqrt(x))[0].sum())(x), x + 2)

    def test_a_result_that_no_batch_reaches_has_no_axis(self, tool):
        x, both = jnp.arange(4.0), MAPS[tool](lambda a, b: (jnp.sin(a), a * b))
        shared, own = jax.vmap(lambda w: both(x, w), out_axes=(None, 0))(jnp.eye(4))
        self.assertClose((shared, own), (np.sin(np.arange(4.0)), np.diag(x)))

    def test_a_value_beside_its_tangent_is_known_in_the_forward_pass(self, tool):
        both = MAPS[tool](lambda x, t: (jnp.sin(x), jnp.cos(x) * t))
        sine = jax.custom_jvp(jnp.sin)
        sine.defjvp(lambda primals, tangents: both(*primals, *tangents))
        x = np.arange(4.0)
        self.assertClose(jax.grad(lambda x: (sine(x) ** 2).sum())(x), np.sin(2 * x), scale=1)

    def test_a_rule_may_give_a_constant_tangent(self, tool):
        double = jax.custom_jvp(lambda x: 2 * x)
        double.defjvp(lambda p, t: (double(*p), jnp.full_like(p[0], 3)))
        x, function = jnp.arange(4.0), MAPS[tool](lambda x: (double(x), double(x) ** 2 + x))
        self.assertSame(jax.jvp(function, (x,), (jnp.ones(4),))[1], [[3] * 4, 12 * x + 1])


@jax.custom_vjp
def clip(tree):
    return tree


clip.defvjp(lambda x: (x, None), lambda _, g: (jax.tree.map(lambda g: jnp.clip(g, -1, 1), g),))


def _nested(vmap, function):
    return lambda x, w: vmap(lambda a: vmap(lambda w: function(a, w))(w))(x[:, 0])


# Each maps a function over a column and a row.
OUTER = {
    "nested": (functools.partial(_nested, jk.vmap), functools.partial(_nested, jax.vmap)),
    "vectorize": (jk.vectorize, jnp.vectorize),
    "elementwise": (jk.elementwise, jnp.vectorize),
    "rowwise": (
        lambda f: lambda x, w: jk.rowwise(lambda x, w: f(x[0], w))(x, w),
        lambda f: jax.vmap(lambda x, w: f(x[0], w), (0, None)),
    ),
}
SHARED = {
    "one": lambda a, w: clip(w) * a,
    "both": lambda a, w: clip(jnp.sin(w)) * clip(2 * a),
    "twice": lambda a, w: clip(3 * clip(w) * a),
    "jitted": jax.jit(lambda a, w: clip(w) * a),
    "checkpoint": jax.checkpoint(lambda a, w: clip(w) * a),
    "own_loop": lambda a, w: a * lax.fori_loop(0, 3, lambda _, w: 2 * clip(w), w),
}
STUCK = {
    "loop": lambda a, w: lax.fori_loop(0, 3, lambda _, c: c + a * clip(w), a * w),
    "pair": lambda a, w: jnp.multiply(*clip((a, w))),
}


class CustomRulesTest(harness.TestCase):
    def assertAsJax(self, tool, function):
        args = self.normal((8, 1), F64) + 1, self.normal(5, F64)
        got, want = (harness.with_gradients(f(function), args) for f in OUTER[tool])
        self.assertClose(got, want, 64, scale=1)

    @harness.sweep(
        harness.product(tool=OUTER, name=SHARED),
        quick=lambda tool, name: name == "both" or tool == "elementwise",
    )
    def test_a_shared_values_rule_runs_on_the_sum(self, tool, name):
        self.assertAsJax(tool, SHARED[name])

    @parameterized.product(tool=["nested", "elementwise"], name=list(STUCK))
    def test_one_that_cannot_be_taken_out_falls_back(self, tool, name):
        self.use("auto")
        with self.assertWarnsRegex(jk.FallbackWarning, "custom_vjp of a shared value"):
            self.assertAsJax(tool, STUCK[name])

    def test_an_unbatched_result_of_a_rule_has_one_cotangent(self):
        def loss(vmap, w):
            item = vmap(lambda w, a: (y := clip(w), y * a), (0, None))
            shared, own = jax.vmap(item, (None, 0), (None, 0))(w, jnp.arange(3.0))
            return shared.sum() + own.sum()

        self.assertSame(jax.grad(functools.partial(loss, jk.vmap))(jnp.ones(2)), [1, 1])

    @parameterized.product(
        tool=["vmap", "elementwise", "fuse"], rule=["jvp", "forward", "backward"]
    )
    def test_effects_run_as_often_as_in_jax(self, tool, rule):
        calls = []

        def noted(x, word):
            if word == rule:
                jax.debug.callback(calls.append, x)
            return x

        tap = jax.custom_vjp(unchanged)
        tap.defvjp(lambda x: (noted(x, "forward"), None), lambda _, g: (noted(g, "backward"),))
        tip = jax.custom_jvp(unchanged)
        tip.defjvp(lambda p, t: (noted(*p, "jvp"), *t))
        self.use("auto")
        self.enterContext(harness.ignoring_fallbacks())
        function = MAPS[tool](lambda x: tap(tip(x)) ** 2)
        slopes = jax.jit(jax.value_and_grad(lambda x: function(x).sum()))(jnp.arange(4.0))[1]
        self.assertSame(slopes, [0, 2, 4, 6])
        jax.effects_barrier()
        self.assertLen(calls, 4)


@parameterized.parameters("vmap", "vectorize", "fuse")
class HalvesTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(harness.kernels_win())

    def test_each_operation_rounds(self, tool):
        def function(a, b, c):
            return jnp.isfinite(a * 300 * 300), (a * b + c) / b - a, (a * b).astype(F32)

        for dtype in (F16, BF16):
            args = [self.normal(200, dtype) for _ in range(3)]
            a, b, c = args
            with np.errstate(over="ignore"):
                want = np.isfinite(a * dtype(300) * dtype(300)), (a * b + c) / b - a, a * b
            for got, expected in zip(jax.jit(MAPS[tool](function))(*args), want, strict=True):
                self.assertSame(got, expected)

    def test_a_kernel_inside_still_rounds_once(self, tool):
        once = jk.elementwise(lambda a, b: a * b - a)
        a, b = (self.normal(200, BF16) for _ in range(2))
        want = (F32(a) * F32(b) - F32(a)).astype(BF16) * b
        self.assertSame(jax.jit(MAPS[tool](lambda a, b: once(a, b) * b))(a, b), want)

    def test_samplers_agree(self, tool):
        def draw(seed):
            key = jax.random.key(seed)
            return jax.random.gumbel(key, (), F16), jax.random.uniform(key, (), F16, -3, 7)

        seeds = jnp.arange(2000)
        # XLA would add up the constants of `u - 1 + tiny` first.
        with jax.disable_jit():
            want = jax.vmap(draw)(seeds)
        self.assertClose(jax.jit(MAPS[tool](draw))(seeds), want, eps=1)


if __name__ == "__main__":
    absltest.main()
