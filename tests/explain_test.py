"""What `explain` says of `vmap` and `fuse`."""

import functools
import re

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import jaxkern as jk

F64 = np.float64
# Either side of the size up to which an array is unrolled.
SHAPES = [(4, 5), (9, 10)]


class ExplainTest(harness.TestCase):
    def test_each_kernel_of_any_function(self):
        def smooth(x, w):
            return jnp.tanh(x.reshape(20, 2) @ w).cumsum(0).ravel()

        mapped = functools.partial(jk.vmap(smooth, (0, None)), jnp.ones((5, 40)))
        text = jk.explain(jax.grad(lambda w: jk.softmax(mapped(w))[0, 0]), jnp.eye(2))
        self.assertEqual(
            re.findall(r"^\d\. (\w+)\(float.* \(explain_test.py:\d+\)$", text, re.MULTILINE),
            ["smooth", "softmax", "softmax_vjp", "smooth_vjp"],
        )
        self.assertEqual(jk.explain(jnp.sin, 1.0), "It calls no kernel.")

    def test_a_kernel_that_is_called_again_has_each_line(self):
        def function(x):
            x = jk.softmax(x)
            return jk.softmax(jk.softmax(x))

        line = function.__code__.co_firstlineno
        self.assertRegex(
            jk.explain(function, jnp.ones(9)),
            rf"^It calls 1 kernel.\n.*py:{line + 1}, explain_test.py:{line + 2}\), in 3 places\n",
        )

    def test_a_kernel_that_only_jax_calls_has_a_line(self):
        kernel, x = jk.elementwise(lambda x: x * x), jnp.ones((5, 3))
        for function in (
            jk.vmap(lambda x: x * x),
            jax.checkpoint(kernel),
            lambda x: lax.cond(x[0, 0] > 0, kernel, jnp.sin, x),
            lambda x: lax.platform_dependent(x, tpu=jk.softmax, default=kernel),
        ):
            self.assertRegex(jk.explain(function, x), r"^It calls 1 kernel.\n.*\(explain_test.py:")

    def test_an_error_names_the_users_function_and_argument(self):
        def branchy(name, values):
            return values if values.sum() > 0 else name

        with self.assertRaisesRegex(
            TypeError, r"(?s)branchy at \S*explain_test.py.*argument values"
        ):
            jk.explain(branchy, "static", jnp.ones(3))

    def test_it_says_what_a_setting_does(self):
        x = jnp.ones((2, 8))
        self.assertIn("cannot run under backend", jk.explain(jk.vmap(jnp.fft.fft), x))
        with jk.backend("xla"):
            self.assertIn('backend("xla") is set', jk.explain(jk.fuse(jnp.sin), x))

    def test_the_summary_counts_kernels_inside_a_loop_and_comes_before_any_source(self):
        def function(x):
            return lax.fori_loop(0, 3, lambda _, x: lax.lgamma(2 + jnp.fft.fft(x).real ** 2), x)

        summary, source = jk.fuse(function).explain(jnp.ones(9999)).split("\n\n", 1)
        self.assertRegex(
            summary,
            r"^It calls 1 kernel.\n1\. elements in function\(\) \(explain_test.py:\d+\).*\n"
            r"   It runs as .*\nWith XLA:\n- scan \(explain_test.py:\d+\): it uses fft",
        )
        self.assertStartsWith(source, "The source of kernel 1:")


if __name__ == "__main__":
    absltest.main()
