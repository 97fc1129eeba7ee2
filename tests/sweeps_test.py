"""A loop that updates a row or a column does work in step with what it updates."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern.frontend.expand import graph_of
from jaxkern.ir.graph import cost
from jaxkern.ir.memory import Memory
from jaxkern.ir.ops import Op
from jaxkern.primitive.core import kernel_p


def _lu(a):
    def step(k, a):
        below = jnp.where(jnp.arange(len(a)) > k, a[:, k] / a[k, k], 0)
        row = a[k]
        return a.at[:, k].set(below).at[k].set(row * 2 + below)

    return lax.fori_loop(0, len(a), step, a)


def _columns(a):
    return lax.fori_loop(1, len(a), lambda j, a: a.at[:, j].set(1 / (a[:, j - 1] ** 2 + 2)), a)


def _scanned(a):
    def step(a, j):
        old = a[j - 1]
        return lax.dynamic_update_index_in_dim(a, jnp.sin(old) + a[j], j, 0), 2 * old

    return sum(lax.scan(step, a, jnp.arange(len(a))))


def _until(a):
    def step(state):
        j, a = state
        return j + 1, lax.cond(a[j, 0] > 0, lambda: a.at[j].add(a[j - 1] / 2), lambda: a)

    return lax.while_loop(lambda state: state[0] < len(a), step, (1, a))[1]


SWEEPS = {
    "columns": _columns,
    "read_after_the_write": _lu,
    "scan": _scanned,
    "branch": _until,
    "gradient": jax.grad(lambda a: _columns(a).sum()),
}


class SweepsTest(harness.TestCase):
    @parameterized.parameters(*SWEEPS)
    def test_a_step_does_not_go_through_the_whole_array(self, name):
        def work(n):
            jaxpr = jax.make_jaxpr(jk.vmap(SWEEPS[name]))(jnp.ones((2, n, n)))
            (call,) = (x.params["call"] for x in jaxpr.eqns if x.primitive is kernel_p)
            graph = graph_of(call, "cpu")
            return _operations(graph.nodes(), Memory(graph))

        self.assertLess(work(320) / work(80), 17)
        a = self.normal((2, 70, 70), np.float64)
        got, want = (jax.jit(v(SWEEPS[name]))(a) for v in (jk.vmap, jax.vmap))
        self.assertClose(got, want, 2**12, harness.typical(want))


def _operations(nodes, memory):
    """As `cost`, but with the entries that are copied. A while loop takes a step for each row."""
    total = 0
    for node in nodes:
        total += sum(x.to.size for x in memory.opening.get(node, ()) if x.source is not Op.EMPTY)
        if not node.region:
            total += cost([node])
            continue
        step = _operations(node.region.nodes, memory)
        step += sum(x.to.size for x in memory.closing.get(node, ()))
        rows = max([x.shape[0] for x in node.region.carries if x.shape], default=1)
        total += step * (int(node.args[0].attr) if node.op is Op.FOR else rows)
    return total


if __name__ == "__main__":
    absltest.main()
