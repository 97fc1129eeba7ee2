"""Random programs with loops, branches, arrays and tables, against plain JAX."""

import harness
import jax
import numpy as np
import programs
from absl.testing import absltest

import jaxkern as jk

# For each derivative, how many seeds the default run takes, and how many there are.
SEEDS = {
    "value": (1, 10),
    "jvp": (0, 2),
    "grad": (1, 3),
    "jvp_of_grad": (0, 1),
    "grad_of_grad": (0, 1),
}
CASES = [
    case
    for name in programs.DERIVATIVES
    for case in harness.product(kind=programs.KINDS, derivative=[name], seed=range(SEEDS[name][1]))
]

# A carry that gains the same amount in every step can round the same way in each, as it does in
# plain JAX too. Leaving a step out costs thousands of roundings.
EPS = 64 + max(programs.SIZES) / 2


class ProgramsTest(harness.TestCase):
    @harness.sweep(CASES, quick=lambda derivative, seed, **_: seed < SEEDS[derivative][0])
    def test_matches_plain_jax(self, kind, derivative, seed):
        program = programs.Program(kind, derivative, seed, ["float32", "float64"][seed % 2])
        want = program.in_plain_jax()
        # Terms of about 1 cancel, and larger ones in a derivative that is large.
        scale = jax.tree.map(lambda size: max(size, 1), harness.typical(want))
        for backend in harness.BACKENDS:
            with self.subTest(backend), jk.backend(backend):
                try:
                    self.assertClose(program.as_kernel(), want, eps=EPS, scale=scale)
                except Exception as error:
                    error.add_note(str(program))
                    raise

    def test_the_seeds_reach_every_step_and_size(self):
        lines = set()
        for case in CASES:
            program = programs.Program(**case, dtype=np.float32)
            jax.eval_shape(jax.vmap(program.item), program.integers, *program.floats)
            lines.update(map(str.strip, program.log))
        steps = {f.__name__ for f in programs.STEPS}
        self.assertEqual(lines, steps | {f"size {n}" for n in programs.SIZES})


if __name__ == "__main__":
    absltest.main()
