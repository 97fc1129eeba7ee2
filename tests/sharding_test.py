"""Kernels on four CPU devices, and in two processes."""

import collections
import os
import re
import socket
import subprocess
import sys
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk

# The number of devices is fixed when JAX starts, so these tests get a process of their own.
HAS_DEVICES = os.environ.get("JAX_NUM_CPU_DEVICES") == "4"


def plain_norm(x, w):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w


PAIRS = {"element": (jk.atan2, jnp.atan2), "row": (jk.rms_norm, plain_norm)}


def gradient(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


TRANSFORMS = {
    "forward": lambda f: f,
    "grad": gradient,
    "vmap_of_grad": lambda f: jax.vmap(gradient(f), (0, None)),
    "jvp": lambda f: lambda x, w: jax.jvp(lambda w: f(x, w), (w,), (w,)),
}


def collectives(function, *args):
    found = re.findall(
        r" (all-gather|all-reduce|all-to-all|collective-permute)\S*\(", harness.hlo(function, *args)
    )
    return collections.Counter(found)


@absltest.skipUnless(HAS_DEVICES, "runs in a process with four devices")
class FourDevicesTest(harness.TestCase):
    def mesh(self, axis_type):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
        self.enterContext(jax.set_mesh(mesh))
        return mesh

    def placed(self, mesh, *specs):
        arrays = self.normal((8, 6, 32), np.float64), self.normal(32, np.float64)
        return [
            jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)
        ]

    def check(self, ours, theirs, args, native):
        got, want = jax.jit(ours)(*args), jax.jit(theirs)(*args)
        # A weight's gradient sums terms of either sign.
        self.assertClose(got, want, eps=256, scale=harness.typical(want))
        self.assertEqual(*(jax.tree.map(lambda x: jax.typeof(x).sharding, y) for y in (got, want)))
        self.assertEqual(harness.kernel_calls(ours, *args) > 0, native)
        used, needed = collectives(ours, *args), collectives(theirs, *args)
        self.assertLessEqual(used["all-gather"], needed["all-gather"])
        return used

    @parameterized.product(kind=list(PAIRS), transform=list(TRANSFORMS))
    def test_explicit_axes_run_natively(self, kind, transform):
        args = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())
        used = self.check(*map(TRANSFORMS[transform], PAIRS[kind]), args, native=True)
        self.assertEqual(used.total(), int("grad" in transform))

    @parameterized.parameters((P("a", None, "b"), P()), (P("a"), P("b")), (P(("a", "b")), P()))
    def test_operands_sharded_differently(self, *specs):
        args = self.placed(self.mesh(AxisType.Explicit), *specs)
        self.check(*map(gradient, PAIRS["element"]), args, native=True)

    def test_conflicting_shardings_are_an_error(self):
        args = self.placed(self.mesh(AxisType.Explicit), P("a"), P("a"))
        with self.assertRaisesRegex(TypeError, "add.*conflict.*reshard"):
            jk.add(*args)

    @parameterized.parameters(*TRANSFORMS)
    def test_a_sharded_row_runs_as_xla(self, transform):
        args = self.placed(self.mesh(AxisType.Explicit), P("a", None, "b"), P("b"))
        with self.assertRaisesRegex(NotImplementedError, "rows are split"):
            jk.rms_norm(*args)
        self.use("auto")
        self.check(*map(TRANSFORMS[transform], PAIRS["row"]), args, native=False)

    def test_cross_entropy_under_explicit_axes(self):
        x, _ = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())
        labels = jax.device_put(np.ones((8, 6), np.int32), P("a", "b"))
        got = jax.jit(jax.grad(lambda x: jk.softmax_cross_entropy(x, labels).sum()))(x)
        self.assertClose(got, np.asarray(jax.nn.softmax(x)) - (np.arange(32) == 1))

    @parameterized.product(kind=list(PAIRS), transform=list(TRANSFORMS))
    def test_auto_axes_run_as_xla(self, kind, transform):
        self.use("auto")
        args = self.placed(self.mesh(AxisType.Auto), P("a", None, "b"), P())
        self.check(*map(TRANSFORMS[transform], PAIRS[kind]), args, native=False)

    @parameterized.parameters(*PAIRS)
    def test_uneven_shards(self, kind):
        self.use("auto")
        args = self.placed(self.mesh(AxisType.Auto), P(), P())

        def uneven(function):
            constrain = jax.lax.with_sharding_constraint
            return gradient(lambda x, w: function(constrain(x[:7, :5], P("a", "b")), w))

        self.check(*map(uneven, PAIRS[kind]), args, native=False)

    @parameterized.product(kind=list(PAIRS), check_vma=[True, False], backend=harness.BACKENDS)
    def test_shard_map(self, kind, check_vma, backend):
        self.enterContext(jk.backend(backend))
        args = self.placed(self.mesh(AxisType.Auto), P("a", "b"), P())
        specs = {"in_specs": (P("a", "b"), P()), "out_specs": P("a", "b"), "check_vma": check_vma}
        ours, theirs = (gradient(jax.shard_map(f, **specs)) for f in PAIRS[kind])
        used = self.check(ours, theirs, args, native=True)
        self.assertEqual(used, {"all-reduce": 1})

    @parameterized.product(axis_type=[AxisType.Auto, AxisType.Explicit], falls_back=[False, True])
    def test_items_that_are_left_to_fuse_or_to_xla(self, axis_type, falls_back):
        def item(x, w):
            return jnp.fft.fft(x * w).real if falls_back else jnp.tanh(x @ w)

        self.use("auto")
        self.enterContext(warnings.catch_warnings(action="ignore", category=jk.FallbackWarning))
        mesh = self.mesh(axis_type)
        x = jax.device_put(self.normal((4, 210, 210), float), NamedSharding(mesh, P("a")))
        w = jax.device_put(self.normal((210, 210), float) / 15, NamedSharding(mesh, P()))
        twins = [vmap(item, (0, None)) for vmap in (jk.vmap, jax.vmap)]
        if axis_type is AxisType.Auto:
            twins = [jax.shard_map(f, in_specs=(P("a"), P()), out_specs=P("a")) for f in twins]
        got, want = (jax.jit(gradient(f))(x, w) for f in twins)
        self.assertClose(got, want, eps=256, scale=harness.typical(want))

    @parameterized.parameters((AxisType.Auto, False), (AxisType.Explicit, True))
    def test_shard_map_over_some_axes(self, axis_type, native):
        self.use("auto")
        args = self.placed(self.mesh(axis_type), P("a", "b"), P())
        specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "axis_names": {"a"}}
        self.check(*(gradient(jax.shard_map(f, **specs)) for f in PAIRS["row"]), args, native)

    def test_closing_over_a_shards_own_values(self):
        args = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())

        def sharded(wrap):
            def body(x, w):
                total, first = x.mean(), w[0]

                def function(v):
                    looped = jax.lax.fori_loop(0, 5, lambda _, y: jnp.sin(y) * total + first, v)
                    return jax.nn.softplus(looped * total) + jax.lax.cond(
                        v > 0, jnp.cos, jnp.exp, v
                    )

                return wrap(function)(x.ravel()).reshape(x.shape)

            return gradient(jax.shard_map(body, in_specs=(P("a", "b"), P()), out_specs=P("a", "b")))

        for wrap in (jk.elementwise, jk.vmap):
            self.check(sharded(wrap), sharded(jax.vmap), args, native=True)

    def test_a_loop_in_shard_map_starts_from_a_constant(self):
        args = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())

        def sharded(wrap, marks):
            def body(x, w):
                def function(v):
                    start = jax.lax.pcast(0.0, ("a", "b"), to="varying") if marks else 0.0
                    return jax.lax.fori_loop(0, 20, lambda _, y: jnp.sin(y) / 2 + v, start)

                first = x[0, 0]
                rows = jk.rowwise if wrap is jk.elementwise else wrap
                y = wrap(function)((x * w).ravel()).reshape(-1, len(w))
                return rows(lambda row: jax.nn.softmax(row * first))(y).reshape(x.shape)

            return gradient(jax.shard_map(body, in_specs=(P("a", "b"), P()), out_specs=P("a", "b")))

        for wrap, marks in ((jk.elementwise, False), (jk.elementwise, True), (jk.vmap, True)):
            self.check(sharded(wrap, marks), sharded(jax.vmap, True), args, native=True)

    @parameterized.product(
        where=["explicit", "auto", "around shard_map", "in shard_map"],
        transform=["forward", "grad"],
    )
    def test_fuse(self, where, transform):
        mesh = self.mesh(AxisType.Auto if where == "auto" else AxisType.Explicit)
        args = self.placed(mesh, P("a", "b"), P())
        self.enterContext(harness.kernels_win())
        specs = {"in_specs": (P("a", "b"), P()), "out_specs": P("a", "b")}

        def body(x, w):
            y = plain_norm(x, w)
            return jnp.sin(y) * jax.lax.psum(y, "a")

        def made(fuse):
            if where == "around shard_map":
                return TRANSFORMS[transform](fuse(jax.shard_map(body, **specs)))
            in_shards = where == "in shard_map"
            return TRANSFORMS[transform](
                jax.shard_map(fuse(body), **specs) if in_shards else fuse(plain_norm)
            )

        self.check(made(jk.fuse), made(lambda f: f), args, native=where != "auto")

    def test_a_collective_inside_a_kernel_runs_as_xla(self):
        x, _ = self.placed(self.mesh(AxisType.Explicit), P("a"), P())

        def sharded(wrap):
            body = wrap(lambda v: v * jax.lax.psum(v, "a") + jax.lax.axis_index("a"))
            return jax.shard_map(body, in_specs=P("a"), out_specs=P("a"))

        for wrap in (jk.elementwise, jk.rowwise, jk.vmap):
            with self.assertRaisesRegex(NotImplementedError, "collectives"):
                sharded(wrap)(x)
            with jk.backend("auto"), self.assertWarnsRegex(jk.FallbackWarning, "collectives"):
                self.assertClose(sharded(wrap)(x), sharded(lambda f: f)(x), scale=4)

    def test_closing_over_a_sharded_array(self):
        x, _ = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())

        def closing(wrap):
            return gradient(lambda x, w: wrap(lambda v: jax.nn.softplus(v * w) + w)(x))

        self.check(closing(jk.elementwise), closing(lambda f: f), (x, 2 * x), native=True)
        self.use("auto")
        table = jax.device_put(self.normal(8, np.float64), P("a"))
        for wrap in (jk.elementwise, jk.vmap):
            got = jax.jit(lambda x, t, wrap=wrap: wrap(lambda v: (v * t.sum()) * v)(x))(x, table)
            self.assertClose(got, np.asarray(x) ** 2 * np.sum(table))

    def test_unreduced_operands(self):
        x, _ = self.placed(self.mesh(AxisType.Explicit), P("a"), P())

        @jax.jit
        def function(x):
            terms = jnp.einsum("ijk,ijl->kl", x, x, out_sharding=P(unreduced={"a"}))
            return jk.add(terms, terms), jk.multiply(terms, terms)

        product = np.einsum("ijk,ijl->kl", x, x)
        self.assertClose(function(x), (2 * product, product**2), scale=48)

    @parameterized.parameters(*TRANSFORMS)
    def test_vmap_under_explicit_axes(self, transform):
        args = self.placed(self.mesh(AxisType.Explicit), P("a", "b"), P())

        def mapped(vmap):
            item = lambda x, w: jnp.cumsum(jnp.sin(x * w)) * (x @ w)  # noqa: E731
            rows = vmap(item, (0, None))
            return TRANSFORMS[transform](rows if "vmap" in transform else vmap(rows, (0, None)))

        self.check(mapped(jk.vmap), mapped(jax.vmap), args, native=True)

    @parameterized.parameters(*PAIRS)
    def test_pmap(self, kind):
        args = self.normal((4, 6, 32), np.float64), self.normal(32, np.float64)
        got, want = (jax.pmap(gradient(f), in_axes=(0, None))(*args) for f in PAIRS[kind])
        # A weight's gradient sums terms of either sign.
        self.assertClose(got, want, eps=256, scale=harness.typical(want))


def train(norm, x):
    """The losses of a few steps of gradient descent."""
    step = jax.jit(jax.value_and_grad(lambda w, x: jnp.mean((norm(x, w) - x) ** 2)))
    weight, losses = jnp.zeros(x.shape[-1]), []
    for _ in range(4):
        loss, slope = step(weight, x)
        weight, losses = weight - 4 * slope, [*losses, float(loss)]
    return losses


def train_in_one_of_two_processes(address, rank):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    data = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    want = train(plain_norm, data)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))), jk.backend("native"):
        got = train(jk.rms_norm, jax.device_put(data, P("data")))
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert got[-1] < got[0] / 4
    for wrap in (jk.vmap, lambda f: jk.fuse(jax.vmap(f))):
        simulate_on_each_shard(wrap)


def simulate_on_each_shard(wrap):
    """Each process has one plate, which runs alone. The gradient is summed over both."""

    def heat(rate, plate):
        def step(_, u):
            return u + rate * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1) - 2 * u)

        return (jax.lax.fori_loop(0, 20, step, plate) ** 2).mean()

    def loss(wrap, rate, plates):
        return wrap(lambda plate: heat(rate, plate))(plates).sum()

    plates = np.random.default_rng(0).normal(size=(2, 150, 161)).astype(np.float32)
    want = jax.value_and_grad(lambda rate: loss(jax.vmap, rate, plates))(0.1)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))), jk.backend("native"):
        shard = jax.shard_map(
            lambda *args: jax.lax.psum(loss(wrap, *args), "data"),
            in_specs=(P(), P("data")),
            out_specs=P(),
        )
        args = jnp.float32(0.1), jax.device_put(plates, P("data"))
        assert "for each item" in jk.explain(jax.value_and_grad(shard), *args)
        np.testing.assert_allclose(jax.jit(jax.value_and_grad(shard))(*args), want, rtol=1e-4)


@absltest.skipIf(HAS_DEVICES, "starts the other processes")
class ProcessesTest(absltest.TestCase):
    def start(self, *args, **env):
        process = subprocess.Popen(
            [sys.executable, __file__, *args],
            env={**os.environ, "JAX_PLATFORMS": "cpu", **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.addCleanup(process.kill)
        return process

    def finish(self, process):
        output, _ = process.communicate(timeout=400)
        self.assertEqual(process.returncode, 0, output)

    @harness.slow
    def test_four_devices(self):
        self.finish(self.start(JAX_NUM_CPU_DEVICES="4"))

    @harness.slow
    def test_training_in_two_processes(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        for process in [self.start("--join", address, str(rank)) for rank in range(2)]:
            self.finish(process)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--join"]:
        train_in_one_of_two_processes(sys.argv[2], int(sys.argv[3]))
    else:
        absltest.main()
