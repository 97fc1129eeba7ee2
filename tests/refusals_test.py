"""What has no native form is refused quickly, once, and with its true cause."""

import functools
import warnings
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxkern as jk

E, R = jk.elementwise, jk.rowwise


def doubling_calls(levels):
    function = jax.jit(jnp.sin)
    for _ in range(levels):
        function = jax.jit(lambda x, f=function: f(f(x)))
    return function


class RefusalTest(harness.TestCase):
    @parameterized.parameters(
        (lambda x: jnp.pad(x[None], 200_000_000).sum(), "400,000,001 entries"),
        (lambda x: (x + jnp.arange(10**9, dtype=x.dtype)).sum(), "1,000,000,000 entries"),
        (doubling_calls(25), "more than 1,000,000 operations"),
    )
    def test_what_is_too_large_is_refused_at_once(self, function, cause):
        for wrap in (E, jk.vmap):
            with self.assertRaisesRegex(NotImplementedError, cause):
                jax.jit(wrap(function)).lower(np.ones(30))

    @parameterized.parameters(jnp.float16, jnp.bfloat16)
    def test_integers_that_a_half_type_carries_keep_their_bits(self, half):
        def rolled(x):
            carried = jnp.roll(lax.bitcast_convert_type(x, half), 3)
            return lax.bitcast_convert_type(jnp.concatenate([carried, carried[::-1]]), x.dtype)

        x = np.arange(2**16).astype(np.uint16).reshape(-1, 256)
        with self.assertRaisesRegex(NotImplementedError, "bitcasts to a half type and back"):
            jk.vmap(rolled)(x)
        self.use("auto")
        with harness.kernels_win(pieces=True), harness.ignoring_fallbacks():
            for function in jk.vmap(rolled), jk.fuse(jax.vmap(rolled)):
                self.assertSame(jax.jit(function)(x), jax.jit(jax.vmap(rolled))(x))

    def test_a_large_constant_is_a_loop(self):
        steps = np.arange(1000.0)
        kernel = E(lambda x: x * jnp.outer(steps, steps).sum())
        self.assertSame(kernel(np.array([1.0, 2.0])), steps.sum() ** 2 * np.array([1, 2]))

    def test_a_parameter_that_no_rule_understands(self):
        with self.assertRaisesRegex(NotImplementedError, "sin with novel=1"):
            E(functools.partial(lax.sin_p.bind, accuracy=None, novel=1))(np.ones(3))

    def test_an_accuracy_is_met_or_refused(self):
        for accuracy in (*lax.AccuracyMode, lax.Tolerance(ulps=4), lax.Tolerance(rtol=1e-9)):
            self.assertUlp(E(functools.partial(lax.exp, accuracy=accuracy))(np.ones(1)), [np.e], 2)
        with self.assertRaisesRegex(NotImplementedError, "asks exp for an error under 4 ULP"):
            E(functools.partial(lax.exp, accuracy=lax.Tolerance(ulps=1)))(np.ones(3))

    def test_nested_calls_on_a_closed_over_array_are_refused_at_once(self):
        function, weights = doubling_calls(25), np.ones(3)
        with self.assertRaisesRegex(NotImplementedError, "more than 1,000,000 operations"):
            jax.jit(E(lambda x: function(x * weights))).lower(weights)

    def test_another_size_is_the_same_cause(self):
        self.use("auto")
        kernel = R(jnp.sort)
        with warnings.catch_warnings(record=True, action="always") as caught:
            kernel(np.ones(2000)), kernel(np.ones(2001))
        self.assertLen(caught, 1)

    def test_another_librarys_primitive_of_the_same_name(self):
        impostor = Primitive("sin")
        impostor.def_abstract_eval(lambda x: x)
        mlir.register_lowering(impostor, mlir.lower_fun(jnp.cos, multiple_results=False))
        with self.assertRaisesRegex(NotImplementedError, "sin.*no native form"):
            E(impostor.bind)(np.ones(3))

    @parameterized.parameters(
        "jaxkern.frontend.expand.verify", "jaxkern.cpu.printer.source_of", "jax.ffi.ffi_lowering"
    )
    @harness.cpu_only
    def test_a_fault_of_ours_does_not_stop_a_valid_program(self, place):
        self.use("auto")
        with (
            mock.patch(place, side_effect=KeyError("planted")),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            self.assertSame(E(lambda x: x + 1)(np.ones(2)), [2, 2])
        (warning,) = caught
        self.assertRegex(str(warning.message), "bug in jaxkern.*planted")
        self.assertNotIn("CXX", str(warning.message))

    @harness.cpu_only
    def test_source_that_does_not_compile_is_our_fault(self):
        self.use("auto")
        with (
            mock.patch("jaxkern.cpu.printer.source_of", return_value="no C++\n"),
            self.assertWarnsRegex(jk.FallbackWarning, "bug in jaxkern") as caught,
        ):
            self.assertSame(E(lambda x: x + 1)(np.ones(2)), [2, 2])
        self.assertNotIn("CXX", str(caught.warning))


if __name__ == "__main__":
    absltest.main()
