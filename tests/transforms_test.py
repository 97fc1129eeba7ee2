"""Kernels under JAX's transformations, beside the same function in plain JAX."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk


def plain(x, y):
    return jnp.where(x > y, jnp.tanh(x * y), x - y) * jnp.exp(y)


def plain_row(x, y):
    return jax.nn.softmax(x * y) * jnp.mean(y, -1, keepdims=True)


KERNELS = {"element": (jk.elementwise(plain), plain), "row": (jk.rowwise(plain_row), plain_row)}


def total(f):
    return lambda x, y: jnp.sin(f(x, y)).sum()


def scanned(f):
    return lambda x, y: lax.scan(lambda c, _: (jax.checkpoint(f)(c, y), None), x, length=3)[0]


def branched(f):
    return lambda x, y: lax.cond(x.sum() > 0, f, lambda x, y: f(y, x), x, y)


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "value_and_grad": lambda f: jax.value_and_grad(total(f), 1),
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (x, y)),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "jacrev": lambda f: jax.jacrev(f, 1),
    "hessian": lambda f: jax.hessian(total(f), 1),
    "third_order": lambda f: jax.jacrev(jax.hessian(total(f), 1), 1),
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "vmap_of_grad": lambda f: jax.vmap(jax.grad(total(f), 1), (0, None)),
    "nested_vmap": lambda f: (
        lambda x, y: jax.vmap(jax.vmap(f, (1, None), 1), (None, 0))(x.T, jnp.stack([y, -y]))
    ),
    "grad_of_scan": lambda f: jax.grad(total(scanned(f)), (0, 1)),
    "grad_of_cond": lambda f: jax.grad(total(branched(f)), (0, 1)),
    "linear_transpose": lambda f: (
        lambda x, y: jax.linear_transpose(jax.linearize(f, x, y)[1], x, y)(x)
    ),
}


class TransformsTest(harness.TestCase):
    # A transformation acts on the primitive, before a back end is chosen.
    @harness.sweep(
        harness.product(transform=TRANSFORMS, kind=KERNELS, backend=harness.BACKENDS),
        quick=lambda transform, backend, **_: backend == "native" or transform == "vmap_of_grad",
    )
    def test_matches_plain_jax(self, transform, kind, backend):
        self.use(backend)
        args = self.normal((3, 4), np.float64), self.normal(4, np.float64)
        got, want = (jax.jit(TRANSFORMS[transform](f))(*args) for f in KERNELS[kind])
        # The terms of the product rule cancel.
        self.assertClose(got, want, eps=256, scale=harness.typical(want))

    @parameterized.parameters(*KERNELS)
    def test_eager_gradient(self, kind):
        args = self.normal((3, 4), np.float64), self.normal(4, np.float64)
        got, want = (TRANSFORMS["grad"](f)(*args) for f in KERNELS[kind])
        # The terms of the product rule cancel.
        self.assertClose(got, want, eps=64, scale=harness.typical(want))

    def test_a_backward_pass_is_one_kernel(self):
        kernel, args = KERNELS["element"][0], (jnp.ones((30, 40)), jnp.ones(40))
        gradient = jax.grad(lambda *a: kernel(*a).sum(), (0, 1))
        self.assertEqual(harness.kernel_calls(gradient, *args), 1)
        if jax.default_backend() == "cpu" and not harness.INTERPRETS:
            self.assertNotIn(" reduce(", harness.hlo(gradient, *args))

    def test_unused_results_are_dropped(self):
        kernel = jk.elementwise(lambda x, y: (x + 1, jnp.exp(y)))
        lowered = jax.jit(lambda x, y: kernel(x, y)[0]).lower(jnp.ones(3), jnp.ones(3))
        self.assertNotIn("%arg1", lowered.as_text())

    def test_integers_pass_through_derivatives(self):
        kernel = jk.elementwise(lambda x, n: (x * n, x > 0, n + 1))
        x, n = np.array([1.0, -2.0]), np.array([3, 4])
        value, slope = jax.value_and_grad(lambda x: kernel(x, n)[0].sum())(x)
        self.assertSame([value, *slope], [-5, 3, 4])

    @parameterized.parameters(*harness.BACKENDS)
    def test_custom_derivatives_are_honoured(self, backend):
        self.use(backend)
        forward, reverse = jax.custom_jvp(lambda x: jnp.round(x)), jax.custom_vjp(lambda x: 2 * x)
        forward.defjvp(lambda primals, tangents: (forward(*primals), tangents[0]))
        reverse.defvjp(lambda x: (2 * x, x), lambda x, ct: (jnp.clip(ct * x, -1, 1),))
        x = np.array([0.3, -2.6, 0.7])
        self.assertSame(jax.grad(lambda x: jk.elementwise(forward)(x).sum())(x), np.ones(3))
        self.assertSame(jax.grad(lambda x: jk.elementwise(reverse)(x).sum())(x), [0.3, -1, 0.7])

    def test_a_kernel_inside_a_kernel_is_inlined(self):
        kernel = jk.elementwise(lambda x, y: jk.hypot(jk.subtract(x, y), jk.pow(y, 2)))
        x, y = self.normal(40, np.float64), self.normal(40, np.float64)
        self.assertEqual(harness.kernel_calls(kernel, x, y), 1)
        want = harness.with_gradients(lambda x, y: jnp.hypot(x - y, y**2), [x, y])
        self.assertClose(harness.with_gradients(kernel, [x, y]), want)

    @parameterized.parameters(
        (lambda x, w: x * w, ()),
        (lambda x, w: jax.nn.relu(x * w) + jnp.exp(w), (5,)),
        (lambda x, w: jk.hypot(x, w), (4, 1, 1)),
        (lambda x, w: jnp.polyval(w, x), (4,)),
        (lambda x, w: w[jnp.int32(x > 0) + 1] * x + w.sum(), (3,)),
    )
    def test_closed_over_arrays(self, function, shape):
        x, w = self.normal((3, 5), np.float64), self.normal(shape, np.float64)

        def closing(x, w):
            return jk.elementwise(lambda x: function(x, w))(x)

        want = harness.with_gradients(function, [x, w])
        self.assertClose(harness.with_gradients(closing, [x, w]), want, eps=64)
        self.assertClose(closing(x, jnp.asarray(w)), want[0], eps=64)


each_donor = harness.sweep(
    harness.product(name=["subtract", "softmax", "layer_norm"], backend=harness.BACKENDS),
    quick=lambda name, backend: backend == "native" or name == "subtract",
)


class DonateTest(harness.TestCase):
    def function(self, name, donate):
        if name == "softmax":
            return lambda x, w: jk.softmax(x, where=w > -1, donate=donate)
        return lambda x, w: getattr(jk, name)(x, w, donate=donate)

    @each_donor
    def test_an_operand_that_is_still_needed_survives(self, name, backend):
        self.use(backend)
        for shape in [(40, 70), (70, 5)]:
            args = self.normal(shape), self.normal(shape[1])
            got, want = (
                harness.with_gradients(
                    lambda x, w, d=donate: self.function(name, d)(x, w) * x, args
                )
                for donate in (True, False)
            )
            jax.tree.map(self.assertSame, got, want)

    @each_donor
    def test_no_copy_and_no_second_buffer(self, name, backend):
        self.use(backend)
        x, w = self.normal((64, 512)), self.normal(512)
        step = self.function(name, True)

        def loop(x, w):
            return lax.fori_loop(0, 3, lambda _, x: step(x, w), x)

        for function in (step, loop):
            compiled = jax.jit(function, donate_argnums=0).lower(x, w).compile()
            self.assertSame(compiled(jnp.array(x), w), jax.jit(function)(x, w))
            if backend == "native" and not harness.INTERPRETS:
                self.assertNotRegex(compiled.as_text(), r"f32\[64,512\]\S* copy\(")
                self.assertLess(compiled.memory_analysis().temp_size_in_bytes, x.nbytes // 8)


if __name__ == "__main__":
    absltest.main()
