"""Items that run as one: in blocks on a CPU, and with a GPU's whole grid."""

import functools
from unittest import mock

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern import jaxprs
from jaxkern.schedule import groups

ITEMS, WIDTH = 6, 20


def settling(x, w):
    """Each item takes its own number of steps, and writes to its own places."""

    def step(state):
        y, n, seen = state
        return jnp.tanh(w @ y) * 0.6, n + 1, seen.at[n].set(y[0])

    start = x, 0, jnp.zeros(70)
    return lax.while_loop(lambda state: jnp.abs(state[0]).sum() > 0.1, step, start)


def nested(x, w):
    def outer(state):
        y, n = state
        return lax.scan(lambda y, row: (y * 0.9 + row * y[0] / 9, None), y, w)[0], n + 1

    return lax.while_loop(lambda state: state[1] < 3 * x[0] + 2, outer, (x, 0))


def by_own_flag(x, w):
    return lax.cond(x[0] > 0, lambda: jnp.sin(w @ x).at[3].set(x[1]), lambda: x.at[4].add(w[0, 0]))


def by_shared_flag(x, w):
    branches = [lambda: jnp.sin(w @ x), lambda: jnp.cumsum(x) @ w, lambda: x.at[2].set(1.0)]
    return [lax.switch((w[0, 0] > 0) + k, branches) for k in (0, 1)]


def loop_in_a_branch(x, w):
    def step(i, y):
        return jnp.tanh(w @ y).at[i].set(y[0])

    return lax.cond(x[0] > 0, lambda: lax.fori_loop(0, 10, step, x), lambda: x)


def recurrent(x, w):
    def step(h, u):
        return jnp.tanh(w @ h + u), h.sum()

    return lax.scan(step, x * 0, x[:, None] * x)


def scalars(x, w):
    """They are too many to compute again in each nest, and a shared result is written for each."""
    a = functools.reduce(lambda a, k: jnp.sin(a) * x[k] + w[k, 0], range(9), x.max())
    return a, x * a, (x * a).sum() * jnp.cos(a) + x[:3], w.sum(), w[0]


def looked_up(x, w):
    rows = jnp.argsort(x)[:7]
    return w[rows] @ x, w[rows[0], 5]


def in_complex(x, w):
    return jnp.abs((w * (1 + 2j)) @ (x + 1j * x[::-1]))


PROGRAMS = (
    by_own_flag,
    by_shared_flag,
    loop_in_a_branch,
    recurrent,
    scalars,
    looked_up,
    in_complex,
)


class JoiningTest(harness.TestCase):
    def check(self, form, run):
        with (
            forcing.forced(forcing.FORMS[form]),
            mock.patch.object(groups, "joined_item", wraps=groups.joined_item) as joined,
        ):
            got = run(jk.vmap)
        self.assertTrue(joined.called)
        self.assertClose(got, want := run(jax.vmap), 1024, harness.typical(want))

    def operands(self):
        return self.normal((ITEMS, WIDTH), float), self.normal((WIDTH, WIDTH), float) / 5

    @parameterized.product(program=PROGRAMS, form=("joined", "blocks"))
    @harness.cpu_only
    def test_values_and_gradients(self, program, form):
        args = self.operands()
        self.check(form, lambda vmap: harness.with_gradients(vmap(program, (0, None)), args))

    @parameterized.parameters(settling, nested)
    @harness.cpu_only
    def test_items_that_end_at_different_steps(self, program):
        x, w = self.operands()
        x = x * np.array([0, 1e-3, 1e-2, 0.1, 1, 1])[:, None]
        self.assertGreater(len(set(jax.vmap(program, (0, None))(x, w)[1].tolist())), 1)
        self.check("joined", lambda vmap: jax.jit(vmap(program, (0, None)))(x, w))

    @parameterized.parameters(*harness.BACKENDS)
    def test_two_batch_axes_that_each_operand_has_one_of(self, backend):
        self.use(backend)
        args = self.normal((9, 4), float), self.normal((6, 9), float), self.normal(9, float)

        def pair(x, y, w):
            near = jnp.exp(-(((x - y) * w) ** 2).sum())
            return near, near * jnp.sin(x.sum()) * y

        def run(vmap):
            every = vmap(vmap(pair, (None, 0, None), (0, 1)), (1, None, None), (0, 1))
            return harness.with_gradients(every, args)

        self.check("joined", run)

    @harness.cpu_only
    def test_a_shared_gradient_is_one_product_and_nothing_is_traced_for_it(self):
        x, w = self.normal((32, 40)), self.normal((40, 40))
        slope = jax.grad(lambda w: jk.vmap(lambda x: jnp.tanh(w @ x))(x).sum())
        calls = [y.params.get("call") for y in jaxprs.equations(jax.make_jaxpr(slope)(w).jaxpr)]
        call = list(filter(None, calls))[-1]
        operands = [np.zeros((1 if y[1:] else 32, *y)) for y in call.program.input_shapes]
        with mock.patch.object(jaxprs, "trace", side_effect=AssertionError):
            graph = groups.joined_item(call, operands, (32,), "cpu").graph
        self.assertEqual(max(np.prod(y.shape) for y in graph.every), 40 * 40)


if __name__ == "__main__":
    absltest.main()
