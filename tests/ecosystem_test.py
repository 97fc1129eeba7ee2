"""jaxkern beside jax.export, the profiler, Flax and Optax."""

import gzip
import pathlib
import subprocess
import sys
import tempfile

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jaxkern as jk

LOADER = """
import sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
arrays = np.load(sys.argv[2])
np.save(sys.argv[3], exported.call(arrays["x"], arrays["w"]))
assert "jaxkern" not in sys.modules
"""


def model(x, w):
    def loss(w):
        hidden = jk.logaddexp(jk.layer_norm(x, w), w)
        return jk.softmax_cross_entropy(hidden, 1).sum() + jk.logsumexp(jk.softmax(hidden, 0))

    return jax.grad(loss)(w)


class EcosystemTest(harness.TestCase):
    def folder(self):
        return pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    @harness.slow
    def test_an_export_with_symbolic_shapes_loads_without_jaxkern(self):
        self.enterContext(jax.enable_x64(False))
        shape = jax.export.symbolic_shape("rows, columns")
        specs = [jax.ShapeDtypeStruct(s, np.float32) for s in (shape, shape[1:])]
        with jk.backend("auto"):
            exported = jax.export.export(jax.jit(model))(*specs)
        self.assertNotIn("custom_call @jaxkern", exported.mlir_module())
        x, w = self.normal((5, 9)), self.normal(9)
        paths = [self.folder() / name for name in ("model", "inputs.npz", "result.npy")]
        paths[0].write_bytes(exported.serialize())
        np.savez(paths[1], x=x, w=w)
        subprocess.run([sys.executable, "-P", "-c", LOADER, *paths], check=True)
        self.assertClose(np.load(paths[2]), model(x, w))

    def test_other_platforms_get_plain_xla(self):
        self.use("auto")
        traced = jax.jit(model).trace(self.normal((5, 9)), self.normal(9))
        self.assertNotIn("custom_call", traced.lower(lowering_platforms=("tpu",)).as_text())

    @harness.cpu_only
    def test_the_profiler_shows_the_name(self):
        x, folder = jnp.ones(100), self.folder()
        function = jax.jit(lambda x: jk.squared_difference(x, 2 * x)).lower(x).compile()
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            function(x).block_until_ready()
        (trace,) = folder.rglob("perfetto_trace.json.gz")
        self.assertIn(b"squared_difference", gzip.decompress(trace.read_bytes()))

    def test_training_a_flax_model(self):
        import optax
        from flax import linen

        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                weight = self.param("weight", linen.initializers.ones, 32)
                slope = self.param("slope", linen.initializers.constant(0.25), 32)
                return linen.Dense(3)(jk.prelu(jk.layer_norm(linen.Dense(32)(x), weight), slope))

        x = self.normal((96, 3))
        labels, optimiser = x.argmax(1), optax.adam(0.03)

        @jax.jit
        def step(params, state):
            slopes = jax.grad(lambda p: jk.softmax_cross_entropy(Net().apply(p, x), labels).mean())
            updates, state = optimiser.update(slopes(params), state)
            return optax.apply_updates(params, updates), state

        params = jax.jit(Net().init)(jax.random.key(0), x)
        state = optimiser.init(params)
        for _ in range(60):
            params, state = step(params, state)
        self.assertGreater(np.mean(jax.jit(Net().apply)(params, x).argmax(1) == labels), 0.97)
        self.assertGreater(np.ptp(params["params"]["slope"]), 0.01)


if __name__ == "__main__":
    absltest.main()
