"""The decorators, the choice of back end, and what bad input is told."""

import collections
import dataclasses
import inspect
import pickle
import pydoc
import re
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk


@jk.elementwise
def huber(pred, target, *, delta=1.0):
    """A loss."""
    d = jnp.abs(pred - target)
    return jnp.where(d < delta, 0.5 * d * d, delta * (d - 0.5 * delta))


@jk.elementwise
def branchy(x):
    return x if x > 0 else -x


@jk.elementwise
def endless(x):
    return lax.while_loop(lambda y: y < 9, lambda y: y * y, x)


def doubled(x):
    return 2 * x


def spectrum(x):
    return abs(jnp.fft.fft(x))


class Scaler:
    fixed = jk.add

    def __init__(self, by):
        self.by = by

    @jk.elementwise
    def scaled(self, x):
        return x * self.by


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Moments:
    mean: jax.Array
    square: jax.Array


@dataclasses.dataclass
class Unregistered:
    mean: jax.Array


X = np.ones((2, 3), np.float32)


class ApiTest(harness.TestCase):
    def test_a_kernel_keeps_its_looks(self):
        self.assertEqual((huber.__name__, huber.__doc__), ("huber", "A loss."))
        self.assertEqual(str(inspect.signature(huber)), "(pred, target, *, delta=1.0)")
        for function in (huber, jk.add, jk.softmax, jk.vmap(huber), jk.fuse(huber)):
            text = pydoc.render_doc(function, renderer=pydoc.plaintext)
            self.assertIn(
                f"{function.__name__}({next(iter(inspect.signature(function).parameters))}", text
            )
        self.assertEqual(list(inspect.signature(jk.softmax).parameters)[:3], ["x", "axis", "where"])

    def test_keywords_are_static_and_values_are_not(self):
        traces = []

        @jk.elementwise
        def scale(x, y, *, by=1):
            traces.append(by)
            return x * y * by

        self.assertSame([scale(2.0, y, by=3) for y in (1.0, 2.0)], [6, 12])
        self.assertSame(scale(np.ones(5), 2.0, by=3.0), np.full(5, 6))
        self.assertEqual(traces, [3, 3.0])

    def test_any_name_and_no_source_file(self):
        function = eval("lambda x: (x + 1, 2.0)")
        function.__name__ = '*/ "; é\n#error $(x) \\'
        self.assertSame(jk.elementwise(function)(np.arange(2.0)), [[1, 2], [2, 2]])

    def test_pickling(self):
        for kernel in (huber, jk.add, jk.softmax):
            self.assertIs(pickle.loads(pickle.dumps(kernel)), kernel)
        self.assertSame(pickle.loads(pickle.dumps(jk.rowwise(doubled)))(np.ones(1)), [2])
        released = b"cjaxkern.kernel\nKernel\n(c_operator\nneg\nI00\ntR."
        self.assertSame(pickle.loads(released)(np.ones(1)), [-1])

    def test_the_backend_is_part_of_the_jit_cache_key(self):
        function = jax.jit(lambda x: huber(x, x))
        self.assertEqual(harness.kernel_calls(function, X), 1)
        with jk.backend("xla"):
            self.assertEqual(harness.kernel_calls(function, X), 0)

    @harness.cpu_only
    def test_explain(self):
        self.assertRegex(huber.explain(X, 1.0, delta=2.0), r"(?s)huber\(.*C\+\+ on CPU.*abs\(")
        self.assertRegex(jk.softmax.explain(X, axis=0), r"(?s)softmax\(.*exp\(")
        self.assertRegex(jk.rowwise(spectrum).explain(X), r"cannot run .*, because it uses fft")
        with jk.backend("xla"):
            self.assertIn('because backend("xla") is set', huber.explain(X, X))

    def test_disable_jit_and_debug_nans(self):
        with jax.disable_jit():
            self.assertSame(endless(np.array([2.0, 3.0])), [16, 9])
        with jax.debug_nans(True), self.assertRaises(FloatingPointError):
            jk.divide(0 * X, 0 * X)

    def test_rank_promotion_is_a_kernels_own_business(self):
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            got = jax.grad(lambda w: jk.softmax_cross_entropy(jk.layer_norm(X, w, w), 0).sum())(
                X[0]
            )
        self.assertClose(got, np.array([-4, 2, 2]) / 3)

    @harness.cpu_only
    def test_the_name_shows_in_the_hlo(self):
        self.assertRegex(harness.hlo(lambda x: huber(x, x) + 1, X), r"%huber\S* = \S+ custom-call")


class FallbackTest(harness.TestCase):
    def test_one_warning_names_the_cause_and_the_line(self):
        self.use("auto")
        kernel, x = jk.rowwise(spectrum), self.normal((4, 5))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = harness.with_gradients(kernel, [x])
            kernel(x[:2])
        self.assertClose(got, harness.with_gradients(spectrum, [x]), scale=4)
        (warning,) = [w for w in caught if w.category is jk.FallbackWarning]
        line = spectrum.__code__.co_firstlineno + 1
        self.assertRegex(str(warning.message), rf"spectrum\(\).*fft.*api_test.py:{line}")
        self.assertEqual((warning.filename, warning.lineno), (__file__, line))

    def test_each_cause_has_its_warning(self):
        self.use("auto")
        kernel = jk.rowwise(lambda x, *, f: f(x))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in (spectrum, jnp.sort, lambda x: 2 * spectrum(x)):
                kernel(self.normal((2, 2000)), f=function)
        self.assertEqual(
            [re.search("uses (\\w+)", str(w.message))[1] for w in caught], ["fft", "sort"]
        )

    def test_the_line_is_the_users_own_when_a_library_holds_the_cause(self):
        from flax import linen

        one = np.float32(1)

        def first(x):
            return linen.pool(x[None, :, None], one, jnp.multiply, (2,), (1,), "SAME")[0, :, 0]

        def second(x):
            return jax.scipy.signal.fftconvolve(x, x[:3], "same")

        def third(x):
            return 2 * jax.scipy.signal.fftconvolve(x, x[:3], "same")

        for function in (first, second, third):
            line = function.__code__.co_firstlineno + 1
            with self.assertRaisesRegex(NotImplementedError, rf"\(api_test.py:{line}\)"):
                jk.rowwise(function)(self.normal((2, 70)))

    @parameterized.parameters(
        (spectrum, "fft"),
        (lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype), "float8"),
        (lambda x: (jax.debug.callback(lambda _: None, x), x)[1], "side effects"),
    )
    def test_what_has_no_native_form(self, function, cause):
        x = np.abs(self.normal((3, 4)))
        with self.assertRaisesRegex(NotImplementedError, cause):
            jk.rowwise(function)(x)
        with jk.backend("auto"), self.assertWarnsRegex(jk.FallbackWarning, cause):
            self.assertClose(jk.rowwise(function)(x), jax.vmap(function)(x), scale=1)

    def test_more_passes_than_a_row_kernel_takes(self):
        def centred(x):
            for _ in range(64):
                x = x - x.max() / 2
            return x

        self.assertClose(jk.rowwise(centred)(X), centred(X))


class OperandsTest(harness.TestCase):
    def test_pytrees(self):
        Pair = collections.namedtuple("Pair", "x y")

        @jk.elementwise
        def update(state, pair, settings):
            return {
                "new": Moments(state.mean + pair.x * settings["rate"], state.square * pair.y[0])
            }

        got = update(Moments(X, 2 * X[0]), Pair(X[:, :1], [3.0]), {"rate": 0.5, "unused": None})
        self.assertSame([got["new"].mean, got["new"].square], [1.5 * X, 6 * X])

    def test_an_optimisers_whole_state(self):
        import optax

        adam, x = optax.adam(0.1), self.normal((4, 5))
        got, want = jk.elementwise(adam.update)(x, adam.init(x)), adam.update(x, adam.init(x))
        self.assertClose([got[0], got[1][0].nu], [want[0], want[1][0].nu], eps=64)

    @parameterized.parameters(False, True)
    def test_whatever_jax_numpy_takes(self, is_parameter):
        class Wrapped:
            def __jax_array__(self):
                return jnp.asarray(2 * X)

        w = harness.nnx().Param(jnp.asarray(2 * X)) if is_parameter else Wrapped()
        self.assertSame(jk.multiply(X, w), 2 * X)
        self.assertSame(huber(X, target=w), 0.5 * X)
        self.assertClose(jk.rms_norm(X, weight=w), 2 * X)

    def test_an_array_given_by_keyword_is_an_operand(self):
        def loss(delta):
            return huber(pred=3 * X, target=X[0], delta=delta).sum()

        self.assertSame(jax.value_and_grad(loss)(jnp.float32(1)), [9, 6])
        self.assertSame(huber(X, 4.0, delta=np.array([1.0, 2, 9])), [[2.5, 4, 4.5]] * 2)

    def test_a_method_binds_self(self):
        scaler = Scaler(2.0)
        self.assertSame(scaler.scaled(X), 2 * X)
        scaler.by = 3.0
        self.assertSame([scaler.scaled(X), Scaler(4.0).scaled(X)], [3 * X, 4 * X])
        self.assertSame(jax.grad(lambda by: Scaler(by).scaled(X).sum())(1.0), 6)
        self.assertSame(pickle.loads(pickle.dumps(scaler.scaled))(X), 3 * X)
        self.assertSame(scaler.fixed(X, X), 2 * X)
        self.assertSame(Scaler.scaled(scaler, X), 3 * X)

    def test_a_method_sees_every_change_of_its_attributes(self):
        @dataclasses.dataclass(slots=True)
        class Clipper:
            low: float | None
            high: float | None
            inner: Scaler
            unrelated: dict

            @jk.elementwise
            def clipped(self, x):
                return jnp.clip(x, self.low, self.high) * self.inner.by

        clipper = Clipper(None, 2.0, Scaler(1.0), {1: 2, "a": 3})
        self.assertSame(clipper.clipped(X), np.minimum(X, 2))
        clipper.low, clipper.high = clipper.high, None
        self.assertSame(clipper.clipped(X), np.maximum(X, 2))
        clipper.inner.by = 2.0
        self.assertSame(clipper.clipped(X), 2 * np.maximum(X, 2))

    def test_advice_works_when_followed(self):
        kernel = jk.elementwise(lambda x, options, mode="add": x + options["shift"] * len(mode))
        with self.assertRaisesRegex(TypeError, r"operand 2\['mode'\].*by itself, as a keyword"):
            kernel(X, {"shift": 1.0, "mode": "add"})
        self.assertSame(kernel(X, {"shift": 1.0}, mode="add"), 4 * X)
        with self.assertRaisesRegex(TypeError, "unhashable dict.*giving its numbers as arrays"):
            kernel(X, options={"shift": 1.0})
        self.assertSame(kernel(X, options={"shift": np.array(1.0)}), 4 * X)


class BadInputTest(harness.TestCase):
    @parameterized.parameters(
        (lambda: huber(X, np.ones(2)), ValueError, r"huber.*\(2, 3\), \(2,\).*must be equal or 1"),
        (lambda: jk.bitwise_and(X, X), TypeError, r"bitwise_and.*float32, float32.*astype"),
        (lambda: jk.softmax(1j * X), TypeError, r"softmax.*complex64.*real"),
        (lambda: huber([1.0], 1.0), TypeError, r"huber.*list as operand 1.*jnp.asarray"),
        (lambda: huber(X, Unregistered(X)), TypeError, r"huber.*Unregistered.*register_dataclass"),
        (lambda: huber(X, "a"), TypeError, r"huber.*str as operand 2.*keyword"),
        (lambda: huber(X, np.array(["a"])), TypeError, r"huber.*dtype <U1 as operand 2"),
        (lambda: jk.softmax([1.0]), TypeError, r"softmax.*list.*jnp.asarray"),
        (lambda: jk.layer_norm("a"), TypeError, r"layer_norm.*str"),
        (lambda: huber(X), TypeError, r"huber.*missing.*target"),
        (lambda: branchy(X), TypeError, r"branchy.*traced value \(api_test.py:\d+\).*jnp.where"),
        (lambda: jk.elementwise(np.sin)(X), TypeError, r"sin.*concrete.*jax.numpy"),
        (lambda: jk.elementwise(lambda x: x * jnp.ones(4))(X), TypeError, r"shape \(4,\).*scalars"),
        (lambda: jk.elementwise(lambda x: None)(X), TypeError, r"returned no array"),
        (lambda: jk.rowwise(jnp.diag)(X), TypeError, r"shape \(3, 3\).*scalars or vectors"),
        (lambda: huber(X, X, delta=[1]), TypeError, r"huber.*unhashable list.*'delta'.*tuple"),
        (lambda: jk.softmax(X, axis=[0]), TypeError, r"softmax.*unhashable list.*'axis'"),
        (lambda: jk.softmax(X, axis=2), ValueError, r"softmax.*axis=2.*\(2, 3\).*-2 to 1"),
        (lambda: jk.rms_norm(X, axis=(1, -1)), ValueError, r"rms_norm.*repeats"),
        (lambda: jk.softmax(X, axis=0.5), TypeError, r"softmax.*axis=0.5.*int"),
        (lambda: jk.layer_norm(X, np.ones(2)), ValueError, r"weight of shape \(2,\).*\(3,\)"),
        (lambda: jk.layer_norm(X, bias=np.ones(1)), ValueError, r"bias of shape \(1,\)"),
        (lambda: jk.softmax_cross_entropy(X, X[:, 0]), TypeError, r"labels of dtype float32"),
        (lambda: jk.softmax_cross_entropy(X, np.arange(3)), ValueError, r"one label for each row"),
        (lambda: jk.backend("fast"), ValueError, r"auto, native, xla, interpret; got 'fast'"),
        (lambda: jax.grad(endless)(2.0), ValueError, r"(?s)endless.*while_loop.*custom_jvp"),
    )
    def test_errors(self, call, kind, pattern):
        with self.assertRaisesRegex(kind, pattern):
            call()


if __name__ == "__main__":
    absltest.main()
