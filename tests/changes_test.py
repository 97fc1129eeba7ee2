"""A fused function changes what it can reach as the function does, and sees its arguments whole."""

import collections
import dataclasses
import functools
import types

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkern as jk

LOG = []
settings = types.ModuleType("settings")


def unchanged(function):
    return function


def record(x):
    LOG.append(x)


def through_a_helper(fuse, x):
    fuse(lambda x: record(2 * x))(x)
    return LOG.pop()


def from_an_inner_function(fuse, x):
    fuse(lambda x: jax.tree.map(lambda y: LOG.append(2 * y), x))(x)
    return LOG.pop()


def through_callbacks(fuse, x):
    first, second = [], []
    fuse(lambda x, *calls: [f(2 * x) for f in calls])(x, first.append, lambda y: second.append(y))
    return first, second


def in_a_class_and_a_module(fuse, x):
    class Model:
        last = None

        def __call__(self, x):
            type(self).last, settings.last = 2 * x, 3 * x

    fuse(Model())(x)
    return Model.last, vars(settings).pop("last")


def in_a_decorator(fuse, x):
    results = collections.UserDict()

    @functools.wraps(jnp.sin)
    def remembered(x):
        results["last"] = 2 * x

    fuse(remembered)(x)
    return results["last"]


def in_returned_functions(fuse, x):
    def functions(x):
        y = 2 * x
        return lambda z: y + z, functools.partial(jnp.add, y + 1), jax.linearize(jnp.square, x)[1]

    return [f(x) for f in fuse(functions)(x)]


def in_the_order_of_keys(fuse, x):
    def rotate(table, recent):
        recent.move_to_end("b")
        return jnp.stack(list(table.values())), collections.defaultdict(list, d=2 * x, c=3 * x)

    table, recent = collections.defaultdict(list, b=x, a=np.ones(3)), collections.OrderedDict()
    recent.update(b=np.ones(3), a=x)
    stacked, made = fuse(rotate)(table, recent)
    return stacked, list(made.values()), list(recent.values())


@jax.tree_util.register_pytree_node_class
class Layer:
    """To flatten it and make it again loses an attribute, and doubles the weight."""

    def __init__(self, weight):
        self.weight, self.calls = 2 * weight, 0

    def tree_flatten(self):
        return [self.weight], None

    @classmethod
    def tree_unflatten(cls, _, weights):
        return cls(*weights)


def beside_a_pytrees_leaves(fuse, x):
    def apply(layer):
        layer.calls += 1
        return Layer(layer.weight * layer.calls + x)

    layers = Layer(x), Layer(np.ones(3))
    return [(fuse(apply)(layer).weight, layer.calls) for layer in layers * 2]


def by_two_names(fuse, x):
    box = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Box", ["value", "table"]))
    shared = box(x, np.ones(3))

    def step(argument):
        argument.value += 1
        return 2 * shared.value

    return fuse(step)(shared), shared.value


class ChangesTest(harness.TestCase):
    @parameterized.product(
        program=[
            through_a_helper,
            from_an_inner_function,
            through_callbacks,
            in_a_class_and_a_module,
            in_a_decorator,
            in_returned_functions,
            in_the_order_of_keys,
            beside_a_pytrees_leaves,
            by_two_names,
        ],
        outer=[unchanged, jax.jit],
    )
    def test_it_does_what_the_function_does(self, program, outer):
        self.use("auto")
        fall_back = self.enterContext(absltest.mock.patch("jaxkern.primitive.fall_back"))
        got, want = (
            jax.tree.leaves(outer(functools.partial(program, fuse))(jnp.arange(3.0)))
            for fuse in (jk.fuse, unchanged)
        )
        fall_back.assert_not_called()
        for ours, theirs in zip(got, want, strict=True):
            self.assertSame(ours, theirs)

    def test_a_trace_that_fails_leaves_nothing_behind(self):
        def once(x, seen):
            is_new = "x" not in seen
            seen.add("x")
            record(x + is_new)
            return float(x)

        self.addCleanup(LOG.clear)
        self.assertEqual(jk.fuse(lambda *args: once(args[0] + 1, args[1]))(jnp.ones(()), set()), 2)
        self.assertSame(LOG, [3])


if __name__ == "__main__":
    absltest.main()
