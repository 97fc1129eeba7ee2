"""What the test files share."""

import contextlib
import functools
import importlib
import itertools
import math
import os
import re
import unittest
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxkern as jk
from jaxkern.cpu import plans
from jaxkern.schedule.price import Price

# Neither may fall back, so plain XLA cannot pass for a kernel.
BACKENDS = ("native", "interpret")
ALL_BACKENDS = (*BACKENDS, "xla")
# With this set, the tests of "native" run the GPU's code in the interpreter instead.
INTERPRETS = os.getenv("JAXKERN_TEST_INTERPRET") == "1"
# Tests move the thresholds that a plan depends on. tests/warm_test.py puts this back.
name_of_plan, plans.name_of = plans.name_of, lambda *_: None


class TestCase(parameterized.TestCase):
    """Runs with 64-bit types on, and under the class's `backend` unless a test calls `use`."""

    backend = "native"

    def setUp(self):
        super().setUp()
        self.enterContext(jax.enable_x64(True))
        self.enterContext(jax.numpy_rank_promotion("allow"))
        # On a GPU, JAX's own products would have only 10 bits.
        if jax.default_backend() == "gpu":
            self.enterContext(jax.default_matmul_precision("highest"))
        self.enterContext(mock.patch("jaxkern.fusion.offers.FORGIVEN", ()))
        self.use(self.backend)
        self.rng = np.random.default_rng(0)

    def use(self, backend):
        self.enterContext(
            jk.backend("interpret" if INTERPRETS and backend == "native" else backend)
        )

    def normal(self, shape, dtype=np.float32):
        values = self.rng.normal(size=shape)
        if np.dtype(dtype).kind == "c":
            values = values + 1j * self.rng.normal(size=shape)
        return np.asarray(values).astype(dtype)

    def assertSame(self, got, want):
        """Equal values, with zeros compared by sign and NaN equal to NaN."""
        self.assertUlp(got, want, 0)

    def assertUlp(self, got, want, ulp):
        """Within `ulp` of the exact `want`, or for 0, equal to `want` rounded to the dtype."""
        got, want = np.asarray(got), np.asarray(want)
        self.assertEqual(got.shape, want.shape)
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            return np.testing.assert_array_equal(got, want)
        info = jnp.finfo(got.dtype)
        with np.errstate(all="ignore"):
            rounded = exact(want.astype(got.dtype))
            got, want = exact(got), exact(want)
            same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
            if got.dtype.kind == "f":
                same &= (got != 0) | (np.signbit(got) == np.signbit(rounded))
            close = (abs(got - want) <= ulp * last_place(want, info)) & (want != 0) & (ulp > 0)
            # Subnormal results flush on CPU.
            flushed = (abs(want) < float(info.tiny)) & (want != 0) & (got == 0) & (info.bits > 16)
            flushed |= (abs(want) < float(np.finfo(np.float32).tiny)) & (want != 0) & (got == 0)
        wrong = np.flatnonzero(~(same | close | flushed))
        if wrong.size:
            first = wrong[:5]
            self.fail(f"{wrong.size} wrong, at {first}: {got.flat[first]} for {want.flat[first]}")

    def assertClose(self, got, want, eps=16, scale=0):
        """Each element of each array in the trees is within `eps` roundings of its expected value.

        Args:
          scale: where terms cancel, their size; a smaller element is held to `eps` roundings of
            that. It is a number, an array that broadcasts, or a tree like `want` of those. Half
            types compute in float32, so their terms get 16 roundings of float32.
        """
        got, want, scales = map(jax.tree.leaves, (got, want, scale))
        scales = scales * len(want) if len(scales) == 1 else scales
        for leaf, (a, b, terms) in enumerate(zip(got, want, scales, strict=True)):
            self.assertEqual(np.shape(a), np.shape(b))
            if not jnp.issubdtype(a.dtype, jnp.inexact):
                np.testing.assert_array_equal(a, b)
                continue
            dtype, a, b = a.dtype, exact(a), exact(b)
            with np.errstate(invalid="ignore"):
                error, allowed = abs(a - b), _tolerance(dtype, b, eps, terms)
                close = np.isfinite(b) & (error <= allowed)
            wrong = np.flatnonzero(~(close | (a == b) | (np.isnan(a) & np.isnan(b))))
            if wrong.size:
                first = wrong[:5]
                self.fail(
                    f"array {leaf}: {wrong.size} of {a.size} wrong, at {first}: {a.flat[first]} "
                    f"for {b.flat[first]}, off by {np.ravel(error)[first]} where "
                    f"{np.ravel(allowed)[first]} is allowed"
                )


def _tolerance(dtype, want, eps, terms):
    info, wide = jnp.finfo(dtype), np.finfo(np.float32)
    size, terms = np.maximum(abs(want), float(info.tiny)), np.broadcast_to(terms, want.shape)
    if info.bits > 16:
        allowed, wide = eps * float(info.eps) * np.maximum(size, terms), info
    else:
        allowed = eps * float(info.eps) * size + 16 * float(wide.eps) * terms
    # Subnormal results flush on CPU.
    return np.maximum(allowed, np.where(abs(want) < float(wide.tiny), abs(want), 0))


def typical(tree):
    """Each array's root mean square: the `scale` of sums whose terms have random signs."""

    def size(x):
        finite = abs(exact(x)[np.isfinite(exact(x))])
        return np.sqrt(np.sum(finite**2.0) / max(finite.size, 1))

    return jax.tree.map(size, tree)


def last_place(x, info):
    """The distance between floats of the type that `info` describes, at the size of finite `x`."""
    return np.ldexp(float(info.eps), np.frexp(np.maximum(abs(x), float(info.tiny)))[1] - 1)


def exact(x):
    """An array in a type that NumPy computes with, at no less than double precision."""
    x = np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype in (np.longdouble, np.clongdouble):
        return x
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def cotangent(shape):
    """The weights of `with_gradients`: multiples of 1/8, which are exact in every float dtype."""
    return np.asarray(np.random.default_rng(1).integers(-16, 17, shape) / 8)


def with_gradients(function, args, argnums=None):
    """The result, and the gradients of a fixed random combination of its elements."""
    argnums = range(len(args)) if argnums is None else argnums

    def partial(*varied):
        given = dict(zip(argnums, varied, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(args)))

    @jax.jit
    def both(*varied):
        result, pullback = jax.vjp(partial, *varied)
        return result, pullback(jax.tree.map(lambda y: cotangent(y.shape).astype(y.dtype), result))

    return both(*(args[i] for i in argnums))


@contextlib.contextmanager
def ignoring_fallbacks():
    with warnings.catch_warnings(action="ignore", category=jk.FallbackWarning):
        yield


def hlo(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile().as_text()


def nnx():
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        raise unittest.SkipTest(f"Flax NNX does not work with this JAX: {error}") from error


@contextlib.contextmanager
def kernels_win(wins=True, pieces=False):
    """So that small arrays, which compile and run quickly, are cut into regions or `pieces` too."""
    with (
        mock.patch.multiple(Price, wins=wins, loses=not wins),
        mock.patch("jaxkern.fusion.choosing.LEAST_SHARE", -math.inf),
        mock.patch("jaxkern.fusion.choosing.beats", lambda x, *_: pieces and not x.refusal),
    ):
        yield


def kernel_calls(function, *args):
    """How many kernels the compiled function launches, compiled or interpreted."""
    targets = r'custom_call_target="(?:jaxkern|mosaic_gpu|.*op_name="[^"]*jaxkern_interpreter)'
    return len(re.findall(targets, hlo(function, *args)))


def exhaustive(test):
    """Leaves a test or a class out of pytest's default run. `-m exhaustive` and absltest run it."""
    test.is_exhaustive = True
    return test


def slow(test):
    """As `exhaustive`, but CI runs every such test, and not a sample."""
    test.is_slow = True
    return test


def product(**axes):
    """Every combination of the values, as keyword arguments for `sweep`."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def sweep(cases, quick):
    """Makes a test of each case, a dict of arguments. Those that `quick` rejects are `exhaustive`.

    `quick` is called as the test is, with the case as keyword arguments.
    """

    class Tests:
        def __init__(self, test):
            self.test = test

        def __set_name__(self, owner, name):
            delattr(owner, name)
            for case in cases:
                words = re.findall(r"[\w-]+", " ".join(map(str, case.values())))
                label = "_".join([name, *words])
                assert not hasattr(owner, label), f"two cases are named {label}"
                setattr(owner, label, self.bound(case))

        def bound(self, case):
            def test(instance):
                self.test(instance, **case)

            return test if quick(**case) else exhaustive(test)

    return Tests


def cpu_only(test):
    @functools.wraps(test)
    def checked(self, *args, **kwargs):
        if jax.default_backend() != "cpu" or INTERPRETS:
            self.skipTest("tests the CPU back end")
        test(self, *args, **kwargs)

    return checked


# For a test of the buffers that XLA holds, to which the interpreter adds its own.
compiled_only = unittest.skipIf(INTERPRETS, "the interpreter copies its results")
