"""A second process skips the expansion of a program, unless anything that it depends on differs."""

import os
import pathlib
import shutil
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import machine
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.extend.core import Primitive

import jaxkern as jk
from jaxkern.cpu import plans
from jaxkern.frontend import expand

X = np.arange(1.0, 25).reshape(8, 3)


def with_slope(slope):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda t, _, x: t * slope)
    return function


def foreign(factor):
    primitive = Primitive("scaled")
    primitive.def_impl(lambda x: x * factor)
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind


def looked_up(table):
    return lambda x: lax.fori_loop(0, 9, lambda _, y: jnp.asarray(table)[y.astype(int)], x)


def changed_entry(value):
    return np.where(np.arange(60) == 2, value, 2.0)


class PlanTest(machine.TestCase):
    """Each function is new, so only the plan on disk can spare its expansion."""

    def setUp(self):
        super().setUp()
        self.enterContext(jk.backend("native"))
        self.enterContext(mock.patch.object(plans, "name_of", harness.name_of_plan))
        self.cache.mkdir(0o700)
        self.expanded = self.enterContext(
            mock.patch.object(expand, "_expanded", wraps=expand._expanded)
        )

    def assertMisses(self, run, values):
        """`run` takes a vmap and a value."""
        for value in values:
            for hits in (False, True):
                self.expanded.reset_mock()
                got = jax.jit(lambda value=value: run(jk.vmap, value))()
                self.assertEqual(not self.expanded.called, hits)
                self.assertClose(got, run(jax.vmap, value), 4)

    @parameterized.named_parameters(
        ("number", lambda c: lambda x: 1 / (x * c), (0.0, -0.0, 2.0)),
        ("table", lambda c: looked_up(changed_entry(c)), (3.0, 4.0)),
        ("parameter", lambda c: lambda x: lax.cumsum(x, reverse=c), (False, True)),
        ("length", lambda c: lambda x: lax.scan(lambda y, _: (y * 2, ()), x, length=c)[0], (9, 10)),
        ("order", lambda c: lambda x: (x[0] - x[1]) if c else (x[1] - x[0]), (0, 1)),
        ("dtype", lambda c: lambda x: (x * 99).astype(c) * 1.0, (jnp.int16, jnp.int32)),
    )
    def test_a_changed_program(self, make, values):
        self.assertMisses(lambda vmap, c: vmap(make(c))(X), values)

    def test_a_changed_derivative_rule(self):
        def run(vmap, slope):
            return jax.jvp(vmap(lambda x: with_slope(slope)(x)), (X,), (X,))

        self.assertMisses(run, (2.0, 3.0))

    def test_another_librarys_changed_primitive(self):
        for factor in 2.0, 3.0:
            self.assertSame(jax.jit(jk.vmap(foreign(factor)))(X), factor * X)

    def test_another_batch_or_layout(self):
        def run(vmap, case):
            x, axes = case
            return vmap(lambda y: y[::-1] * y, *axes)(x)

        square = X[:3]
        self.assertMisses(run, [(X, (0, 0)), (square, (0, 0)), (square, (1, 0)), (square, (0, 1))])

    def test_a_changed_setting(self):
        def run(vmap, partitionable):
            with jax.threefry_partitionable(partitionable):
                keys = jax.random.split(jax.random.key(0), 8)
                return jax.jit(vmap(lambda key: jax.random.bits(key, (3,), np.uint32)))(keys)

        for partitionable in True, False, True:
            self.assertSame(run(jk.vmap, partitionable), run(jax.vmap, partitionable))

    def test_a_constant_that_is_changed_in_place_spoils_no_plan(self):
        def kernel(table):
            return jax.jit(jk.vmap(jax.jit(looked_up(table))))

        kernel(changed_entry(3.0))(X)
        # This one hits for its first shape, and is expanded only after the change.
        spoiled = kernel(table := changed_entry(3.0))
        spoiled(X)
        table[:] = 7
        jax.vmap(spoiled)(np.stack([X, X]))
        got = jax.vmap(kernel(changed_entry(3.0)))(np.stack([X, X]))
        self.assertSame(got[0], jax.vmap(looked_up(changed_entry(3.0)))(X))

    def test_a_damaged_plan_is_made_again(self):
        self.assertMisses(lambda vmap, c: vmap(lambda x: x[::-1] + c)(X), [7.0])
        for plan in self.cache.glob("*.plan"):
            plan.write_bytes(plan.read_bytes()[1:])
        self.assertMisses(lambda vmap, c: vmap(lambda x: x[::-1] + c)(X), [7.0])


@harness.slow
class ProcessTest(machine.TestCase):
    PROGRAM = """
        from unittest import mock
        from jaxkern.frontend import expand
        jax.config.update("jax_compilation_cache_dir", "xla")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        with mock.patch.object(expand, "_expanded", wraps=expand._expanded) as spy:
            y = jax.jit(jk.vmap(lambda x: jnp.sort(x) @ x))(np.ones((8, 3), np.float32))
        print(np.asarray(y).sum(), spy.call_count, any(hits))
    """

    def test_beside_jaxs_own_cache(self):
        self.assertEqual(self.python(self.PROGRAM), "24.0 1 False")
        self.assertEqual(self.python(self.PROGRAM), "24.0 0 True")
        self.assertEqual(self.python(self.PROGRAM, CXX="c++ -O1"), "24.0 1 False")
        for library in self.cache.glob("*.so"):
            library.unlink()
        self.assertEqual(self.python(self.PROGRAM), "24.0 1 True")

    def test_a_change_to_our_own_source(self):
        package = pathlib.Path(jk.__file__).parent
        ignored = shutil.ignore_patterns("prebuilt", "__pycache__", "include")
        copy = shutil.copytree(package, self.folder / "jaxkern", ignore=ignored)
        shutil.copytree(plans.compiler.INCLUDE, copy / "cpu/include")
        # Bazel sets this, and the copy in the current folder would not be imported.
        self.enterContext(mock.patch.dict(os.environ, PYTHONSAFEPATH=""))
        self.assertEqual(self.python(self.PROGRAM), "24.0 1 False")
        with (copy / "frontend/folding.py").open("a") as file:
            file.write("# Another release.\n")
        self.assertEqual(self.python(self.PROGRAM), "24.0 1 True")


if __name__ == "__main__":
    absltest.main()
