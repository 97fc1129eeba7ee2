"""Keys, bits and samplers inside kernels, beside JAX's own."""

import inspect
import re
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax, random

import jaxkern as jk
from jaxkern.frontend import inline

KEYS = 19
COVARIANCE = np.array([[2, 0.5], [0.5, 1]])

# For each function of jax.random that draws: a call on a key and a number from 0.6 to 3.
SAMPLERS = {
    "ball": lambda k, a: random.ball(k, 3, a),
    "bernoulli": lambda k, a: random.bernoulli(k, a / 4, (3,)),
    "beta": lambda k, a: random.beta(k, a, 2 / a, (2,)),
    "binomial": lambda k, a: random.binomial(k, jnp.array([5.0, 200]), a / 4),
    "bits": lambda k, a: random.bits(k, (3,)),
    "categorical": lambda k, a: random.categorical(k, a * jnp.arange(5) / 5, shape=(2,)),
    "cauchy": lambda k, a: jnp.arctan(a * random.cauchy(k, (3,))),
    "chisquare": lambda k, a: random.chisquare(k, a),
    "choice": lambda k, a: [
        random.choice(k, a * jnp.arange(7), (3,), replace, p)
        for replace in (True, False)
        for p in (None, jnp.arange(7) / 21)
    ],
    "dirichlet": lambda k, a: random.dirichlet(k, jnp.array([a, 1, 4])),
    "double_sided_maxwell": lambda k, a: random.double_sided_maxwell(k, a, 2.0, (2,)),
    "exponential": lambda k, a: a * random.exponential(k, (3,)),
    "f": lambda k, a: random.f(k, a, 5.0),
    "gamma": lambda k, a: random.gamma(k, a, (2,)),
    "generalized_normal": lambda k, a: random.generalized_normal(k, a, (2,)),
    "geometric": lambda k, a: random.geometric(k, a / 4, (3,)),
    "gumbel": lambda k, a: [a + random.gumbel(k, (2,), mode=mode) for mode in ("low", "high")],
    "laplace": lambda k, a: a * random.laplace(k, (3,)),
    "loggamma": lambda k, a: random.loggamma(k, a),
    "logistic": lambda k, a: a * random.logistic(k, (3,)),
    "lognormal": lambda k, a: random.lognormal(k, a, (3,)),
    "maxwell": lambda k, a: a * random.maxwell(k, (2,)),
    "multinomial": lambda k, a: random.multinomial(k, 20, jnp.array([a, 1, 2]) / (a + 3)),
    "multivariate_normal": lambda k, a: random.multivariate_normal(k, jnp.ones(2), a * COVARIANCE),
    "normal": lambda k, a: [a * random.normal(k, (3,), dtype) for dtype in (float, complex)],
    "orthogonal": lambda k, a: random.orthogonal(k, 3),
    "pareto": lambda k, a: random.pareto(k, a, (2,)),
    "permutation": lambda k, a: [random.permutation(k, 9), random.permutation(k, a * jnp.eye(3))],
    # In one array, a small rate has a stand-in of 1e5 in the large one's loop. Rounding decides how
    # long that loop then runs, and so which draw the large one gets.
    "poisson": lambda k, a: [random.poisson(k, a * rate, (2,)) for rate in (1, 30)],
    "rademacher": lambda k, a: random.rademacher(k, (5,)),
    "randint": lambda k, a: random.randint(k, (3,), -5, (100 * a).astype(int)),
    "rayleigh": lambda k, a: random.rayleigh(k, a, (2,)),
    "t": lambda k, a: random.t(k, a + 2, (2,)),
    "triangular": lambda k, a: random.triangular(k, 0.0, a, 4.0, (2,)),
    "truncated_normal": lambda k, a: random.truncated_normal(k, -a, 1.0, (2,)),
    "uniform": lambda k, a: random.uniform(k, (3,), maxval=a),
    "wald": lambda k, a: random.wald(k, a, (2,)),
    "weibull_min": lambda k, a: random.weibull_min(k, a, 2.0, (2,)),
}
# JAX has no reverse derivative of these.
NOT_DIFFERENTIABLE = ("binomial", "multinomial")
QUICK = ("categorical", "gamma", "normal", "permutation", "poisson")


def words(tree):
    def plain(x):
        return random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, tree)


def keys_of(count):
    return random.split(random.key(7), count)


class SamplersTest(harness.TestCase):
    def test_every_sampler_is_listed(self):
        def takes_key(function):
            return list(inspect.signature(function).parameters)[:1] == ["key"]

        functions = {n: f for n, f in vars(random).items() if inspect.isfunction(inspect.unwrap(f))}
        found = {name for name, function in functions.items() if takes_key(function)}
        self.assertEqual(found - {"split", "fold_in", "clone"}, set(SAMPLERS))

    @harness.sweep(harness.product(name=SAMPLERS), quick=lambda name: name in QUICK)
    def test_matches_jax(self, name):
        keys, numbers = keys_of(KEYS), self.rng.uniform(0.6, 3, KEYS)

        def run(vmap):
            def total(numbers):
                drawn = jax.tree.leaves(vmap(SAMPLERS[name])(keys, numbers))
                return sum(jnp.sum(x.real * harness.cotangent(x.shape)) for x in drawn), drawn

            both = total if name in NOT_DIFFERENTIABLE else jax.grad(total, has_aux=True)
            return jax.jit(both)(numbers)

        # XLA's inverse of erf, and its derivative of gamma, are off by about this much.
        self.assertClose(run(jk.vmap), run(jax.vmap), eps=2**14, scale=1)

    def test_poisson_at_rates_for_both_of_its_methods(self):
        """A rate under 10 has a stand-in of 1e5 in the rejection loop, where rounding decides."""
        keys, rates = keys_of(512), np.array([3.0, 30.0])

        def draws(vmap, rates):
            return jax.jit(vmap(lambda k, r: random.poisson(k, r, (3, 2)), (0, None)))(keys, rates)

        self.assertSame(*(draws(vmap, rates + 10) for vmap in (jk.vmap, jax.vmap)))
        got, want = (draws(vmap, rates).reshape(-1, 2) for vmap in (jk.vmap, jax.vmap))
        self.assertSame(got[:, 0], want[:, 0])
        self.assertLess(np.mean(got != want), 0.03)
        # Four standard errors of the mean and of the variance.
        np.testing.assert_array_less(abs(got.mean(0) - rates), 4 * np.sqrt(rates / len(got)))
        spread = np.sqrt((rates + 2 * rates**2) / len(got))
        np.testing.assert_array_less(abs(got.var(0) - rates), 4 * spread)


class KeysTest(harness.TestCase):
    def assertSameBits(self, got, want):
        self.assertEqual(*(jax.tree.map(lambda x: (x.shape, x.dtype), y) for y in (got, want)))
        jax.tree.map(self.assertSame, words(got), words(want))

    @harness.sweep(
        [
            *harness.product(backend=["native"], partitionable=[True, False], raw=[False, True]),
            {"backend": "interpret", "partitionable": True, "raw": False},
        ],
        quick=lambda backend, partitionable, raw: backend == "native" and partitionable != raw,
    )
    def test_bits_are_exact(self, backend, partitionable, raw):
        self.use(backend)
        self.enterContext(jax.threefry_partitionable(partitionable))

        def draw(key, seed):
            return [
                random.key(seed),
                random.fold_in(key, seed),
                random.split(key, (3, 1)),
                random.split(key, 67),
                *(random.bits(key, (5,), f"uint{width}") for width in (8, 16, 32, 64)),
                random.bits(key, (7, 11), np.uint32),
            ]

        keys, seeds = keys_of(KEYS), np.arange(KEYS) * 3**30 - 7
        args = words(keys) if raw else keys, seeds
        self.assertSameBits(jax.jit(jk.vmap(draw))(*args), jax.vmap(draw)(*args))

    def test_the_setting_is_that_of_the_trace(self):
        def draw(key):
            with jax.threefry_partitionable(False):
                old = random.bits(key, (4,))
            return old, random.bits(key, (4,))

        keys = keys_of(KEYS)
        self.assertSameBits(jax.jit(jk.vmap(draw))(keys), jax.vmap(draw)(keys))

    @parameterized.parameters(*harness.BACKENDS)
    def test_keys_are_operands_carries_and_results(self, backend):
        self.use(backend)

        def advance(key, count):
            key = lax.fori_loop(0, count, lambda i, key: random.fold_in(key, i), key)
            return key, random.bits(key)

        keys, counts = keys_of(KEYS), np.arange(KEYS) % 4
        want = jax.vmap(advance)(keys, counts)
        self.assertSameBits(jk.elementwise(advance)(keys, counts), want)

    @parameterized.parameters(*harness.BACKENDS)
    def test_a_row_draws_for_each_of_its_elements(self, backend):
        self.use(backend)

        def dropout(row, key):
            return jnp.where(random.bernoulli(key.reshape(()), 0.7, row.shape), row, 0)

        rows, keys = self.normal((5, 300)), keys_of(5)
        self.assertSame(jk.rowwise(dropout)(rows, keys[:, None]), jax.vmap(dropout)(rows, keys))

    def test_another_generator_falls_back_with_its_name(self):
        keys = random.split(random.key(0, impl="rbg"), 4)
        with self.assertRaisesRegex(NotImplementedError, "rbg"):
            jk.vmap(random.normal)(keys)
        with jk.backend("auto"), self.assertWarnsRegex(jk.FallbackWarning, "rbg"):
            self.assertSame(jk.vmap(random.normal)(keys), jax.vmap(random.normal)(keys))

    @harness.cpu_only
    def test_long_draws_are_not_stored(self):
        def path(key):
            def step(x, key):
                return 0.9 * x + random.normal(key), None

            noise = random.uniform(key, (5000,))
            walked = lax.scan(lambda x, u: (0.5 * x + u, None), 0.0, noise)[0]
            total = random.normal(random.fold_in(key, 1), (5000,)).sum()
            return lax.scan(step, 0.0, random.split(key, 5000))[0], walked, total

        keys = keys_of(KEYS)
        scratch = re.search(r"scratch_bytes=\*/i64\((\d+)\)", jk.vmap(path).explain(keys))
        self.assertEqual(scratch[1], "0")
        self.assertClose(jax.jit(jk.vmap(path))(keys), jax.vmap(path)(keys), 2**12, scale=1)


class CallbacksTest(harness.TestCase):
    def checked_root(self, x):
        def complain(x):
            raise ValueError("negative")

        def fail():
            return jax.pure_callback(complain, jax.typeof(x), x, vmap_method="sequential")

        return lax.cond(x < 0, fail, lambda: jnp.sqrt(x))

    @parameterized.parameters(*harness.BACKENDS)
    def test_a_callback_in_a_branch_runs_only_if_an_item_takes_it(self, backend):
        self.use(backend)
        root = jax.jit(jk.vmap(self.checked_root))
        self.assertUlp(root(np.arange(KEYS, dtype=float)), np.sqrt(np.arange(KEYS)), 1)
        with self.assertRaisesRegex(Exception, "negative"):
            root(np.arange(KEYS, dtype=float)[::-1] - 1).block_until_ready()

    def test_an_item_that_has_stopped_keeps_no_loop_going(self):
        def grow(x):
            return lax.while_loop(lambda x: x < 20, lambda x: 2 * x, x)

        for function in (
            lambda x: lax.cond(x < 9, grow, lambda x: x, self.checked_root(x)),
            lambda x: lax.fori_loop(0, 5, lambda _, x: grow(x) / 7, self.checked_root(x)),
            lambda x: lax.fori_loop(0, 5, lambda _, y: self.checked_root(grow(y) * x), abs(x)),
        ):
            with self.assertRaisesRegex(Exception, "negative"):
                jax.jit(jk.vmap(function))(np.array([1.0, -1, 3])).block_until_ready()

    def test_a_callback_that_returns_gives_its_value(self):
        def halve_large(x):
            def by_numpy():
                return jax.pure_callback(
                    lambda x: x / 2, jax.typeof(x), x, vmap_method="expand_dims"
                )

            return lax.cond(x > 10, by_numpy, lambda: x)

        x = np.arange(KEYS, dtype=float)
        self.assertSame(jax.jit(jk.vmap(halve_large))(x), np.where(x > 10, x / 2, x))

    def test_a_check_that_fires_leaves_an_infinity_to_the_caller(self):
        def item(x):
            def passed():
                return jax.pure_callback(np.asarray, x, x, vmap_method="sequential")

            return jnp.log(lax.cond(x > 2, passed, lambda: x))

        x = jnp.arange(8.0)
        with jax.debug_infs(True):
            self.assertClose(jax.jit(lambda x: jnp.exp(jk.vmap(item)(x)))(x), x, 8)

    def test_the_checked_version_is_compiled_only_when_a_check_fires(self):
        root, x = jax.jit(jk.vmap(self.checked_root)), np.arange(KEYS, dtype=float)
        mesh = jax.make_mesh((1,), ("a",))
        with mock.patch.object(inline, "run", wraps=inline.run) as plain, jax.set_mesh(mesh):
            root(x).block_until_ready()
            self.assertEqual(plain.call_count, 0)
            for _ in range(2):
                with self.assertRaisesRegex(Exception, "negative"):
                    root(-x).block_until_ready()
        self.assertEqual(plain.call_count, 1)

    def test_a_callback_that_always_runs_falls_back(self):
        def always(x):
            return jax.pure_callback(np.exp, jax.typeof(x), x, vmap_method="expand_dims")

        def prints(x):
            return lax.cond(x < 0, lambda: jax.debug.print("negative"), lambda: None), x

        for function, cause in ((always, "calls back"), (prints, "side effects")):
            with self.assertRaisesRegex(NotImplementedError, cause):
                jk.vmap(function)(jnp.ones(4))


if __name__ == "__main__":
    absltest.main()
