"""Random programs, shapes, broadcast patterns and dtypes, against plain JAX."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from programs import FORMULAS

import jaxkern as jk

# The dtype follows from the seed, so the default run has each.
seeded = harness.sweep(
    harness.product(seed=range(12), backend=harness.BACKENDS),
    quick=lambda seed, backend: seed < (4 if backend == "native" else 1),
)

INTEGER_STEPS = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.floor_divide,
    jnp.remainder,
    jnp.bitwise_xor,
    jnp.minimum,
    jnp.left_shift,
    jnp.right_shift,
    lambda a, b: jnp.where(a < b, ~a, jnp.abs(b)),
    lambda a, b: (a.astype(jnp.float32) / 4).astype(b.dtype),
]
ROW_STEPS = [
    lambda a, b: a - jnp.mean(b),
    lambda a, b: a * jnp.tanh(jnp.mean(a * b)),
    lambda a, b: a + jnp.max(b),
    lambda a, b: jnp.min(a) - b,
    lambda a, b: a / (1 + jnp.var(b)),
    lambda a, b: jax.nn.softmax(jnp.atleast_1d(a)) + b,
    lambda a, b: jnp.mean(jnp.exp(-a * a)),
    lambda a, b: a + jnp.arange(b.size, dtype=b.dtype) / b.size,
]


def random_function(rng, steps, operands):
    plan = [
        (rng.choice(steps), *rng.integers(operands + i, size=2)) for i in range(rng.integers(3, 9))
    ]

    def function(*args):
        values = list(args)
        for step, a, b in plan:
            values.append(step(values[a], values[b]))
        return tuple(values[-2:])

    return function


def random_shapes(rng, count, least_rank=0):
    """A domain, and operands that broadcast to it."""
    sizes = [1, 2, 3, 5, 16, 17, 33, 130]
    while np.prod(shape := rng.choice(sizes, rng.integers(least_rank, 5))) > 50000:
        pass
    shapes = [np.where(rng.random(len(shape)) < 0.3, 1, shape) for _ in range(count)]
    return np.broadcast_shapes(*map(tuple, shapes)), [tuple(s) for s in shapes]


class PropertyTest(harness.TestCase):
    def check(self, kernel, plain, args):
        got = harness.with_gradients(kernel, args)
        want = harness.with_gradients(plain, list(map(harness.exact, args)))
        size = np.broadcast(*args, 0).size
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            self.assertEqual((a.shape, a.dtype), (b.shape, args[0].dtype))
            # Terms of about 1 may cancel, in the formula and in a sum over broadcast axes.
            scale = harness.typical(b) + np.sqrt(size / b.size)
            self.assertClose(a, b, eps=1 if a.dtype.itemsize == 2 else 64, scale=scale)

    @seeded
    def test_float_expressions(self, seed, backend):
        self.use(backend)
        rng = self.rng = np.random.default_rng(seed)
        dtype = jnp.dtype(["float32", "float64", "bfloat16", "float16"][seed % 4])
        function, (_, shapes) = random_function(rng, FORMULAS, 3), random_shapes(rng, 3)
        args = [self.normal(shape[rng.integers(2) :], dtype) for shape in shapes]
        self.check(jk.elementwise(function), lambda *a: function(*jnp.broadcast_arrays(*a)), args)

    @seeded
    def test_integer_expressions(self, seed, backend):
        self.use(backend)
        rng = np.random.default_rng(seed)
        function, (_, shapes) = random_function(rng, INTEGER_STEPS, 3), random_shapes(rng, 3)
        dtypes = [f"{'u' * (seed % 2)}int{bits}" for bits in rng.choice([8, 16, 32, 64], 3)]
        args = [rng.integers(-40, 40, s).astype(d) for s, d in zip(shapes, dtypes, strict=True)]
        want = jax.jit(lambda *a: function(*jnp.broadcast_arrays(*a)))(*args)
        jax.tree.map(self.assertSame, jk.elementwise(function)(*args), want)

    @seeded
    def test_row_programs(self, seed, backend):
        self.use(backend)
        rng = self.rng = np.random.default_rng(seed)
        function = random_function(rng, 2 * ROW_STEPS + FORMULAS, 2)
        shape, shapes = random_shapes(rng, 2, least_rank=1)
        axis = int(rng.integers(len(shape)))

        def plain(*args):
            batch = np.delete(shape, axis)
            rows = (jnp.moveaxis(x, axis, -1) for x in args)
            rows = [
                jnp.broadcast_to(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1]) for x in rows
            ]
            results = [y.reshape((*batch, *y.shape[1:])) for y in jax.vmap(function)(*rows)]
            return tuple(jnp.moveaxis(y, -1, axis) if y.ndim > len(batch) else y for y in results)

        args = [self.normal(s, [np.float32, np.float64][seed % 2]) for s in shapes]
        self.check(lambda *a: jk.rowwise(function)(*a, axis=axis), plain, args)


if __name__ == "__main__":
    absltest.main()
