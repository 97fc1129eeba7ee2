"""Custom derivatives that need more than their operands: an axis, an array, or JAX's own order."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk

TOOLS = {
    "vmap": jk.vmap,
    "fuse": lambda f, **options: jk.fuse(jax.vmap(f, **options)),
    "fuse_inside": lambda f, **options: jax.vmap(jk.fuse(f), **options),
    "elementwise": jk.elementwise,
}


def slopes(function, x):
    return jax.jit(jax.grad(lambda x: function(x).sum()))(x)


def with_backward_rule(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


class RulesTest(harness.TestCase):
    def may_fall_back(self):
        self.use("auto")
        self.enterContext(harness.ignoring_fallbacks())

    @parameterized.parameters(*TOOLS)
    def test_a_collective_in_a_backward_rule(self, tool):
        self.may_fall_back()
        summed, x = with_backward_rule(lambda g: lax.psum(g, "i")), jnp.arange(6.0).reshape(2, 3)
        outer = jax.vmap(TOOLS[tool](lambda x: summed(x) ** 2), axis_name="i")
        self.assertSame(slopes(outer, x), [[6, 10, 14]] * 2)
        if tool != "elementwise":
            own = TOOLS[tool](lambda x: summed(x) ** 2, axis_name="i")
            self.assertSame(slopes(own, x), [[6, 10, 14]] * 2)

    @parameterized.parameters(*TOOLS)
    def test_a_collective_in_a_rule_under_shard_map(self, tool):
        self.may_fall_back()
        scaled = jax.custom_jvp(lambda x: 2 * x)
        scaled.defjvp(lambda p, t: (2 * p[0], t[0] * lax.pmax(p[0], "i")))
        mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P("i")
        mapped = jax.shard_map(TOOLS[tool](scaled), mesh=mesh, in_specs=spec, out_specs=spec)
        self.assertSame(slopes(mapped, jnp.arange(3.0)), [0, 1, 2])

    def test_a_rule_without_one_stays_native_under_a_named_axis(self):
        mapped = jk.vmap(with_backward_rule(lambda g: 3 * g), axis_name="i")
        self.assertSame(slopes(mapped, jnp.ones(2)), [3, 3])

    def test_a_backward_rule_may_index_a_constant(self):
        """As that of `odeint` does with its times."""
        lookup = jax.custom_vjp(lambda x, table: x * table[0])
        lookup.defvjp(
            lambda x, table: (x * table[0], table),
            lambda table, g: (lax.fori_loop(0, 2, lambda i, g: g * table[i], g), None),
        )
        mapped = jk.vmap(lambda x: jax.jit(lookup)(x, np.array([2.0, 3.0])))
        self.assertSame(slopes(mapped, jnp.ones(2)), [6, 6])

    @parameterized.parameters(*TOOLS)
    def test_the_next_form_of_custom_vjp(self, tool):
        self.may_fall_back()
        setting = functools.partial(jax.config.update, "jax_custom_vjp3")
        self.addCleanup(setting, jax.config.jax_custom_vjp3)
        setting(True)
        tripled = with_backward_rule(lambda g: 3 * g)
        for function in (tripled, lambda x: jax.vmap(tripled)(x[None])[0]):
            self.assertSame(slopes(TOOLS[tool](function), jnp.ones(2)), [3, 3])


if __name__ == "__main__":
    absltest.main()
