"""The elementary functions through a kernel, against the bound that each states in its header.

csrc/tests/math_test.cc sweeps them more densely, on every instruction set.
"""

import functools
import re

import composite_sweep as sweep
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from jaxkern.cpu import compiler
from jaxkern.ir.ops import MATHS
from jaxkern.maths.registry import POSITIVE, REALS, Bound

_UNIT = (-1.0, 1.0)
_DOMAINS = {
    **dict.fromkeys(["log", "log2", "rsqrt", "sqrt"], (POSITIVE,)),
    **dict.fromkeys(["asin", "acos", "atanh"], (_UNIT,)),
    **dict.fromkeys(["atan2", "fmod"], (REALS, REALS)),
    "acosh": ((1.0, np.inf),),
    "log1p": ((-1.0, np.inf),),
    "pow": (POSITIVE, REALS),
}
_REFERENCES = {"logistic": lambda x: 1 / (1 + np.exp(-x)), "rsqrt": lambda x: 1 / np.sqrt(x)}
_PRIMITIVES = {"fmod": lax.rem, "log2": getattr(lax, "log2", jnp.log2)}


@functools.cache
def bounds():
    text = "".join(path.read_text() for path in (compiler.INCLUDE / "kernel/math").glob("*.h"))
    stated = re.findall(r"^// Bound: (\w+) ([\d.]+) ULP\.$", text, re.MULTILINE)
    return {n: Bound(float(u), float(u), _DOMAINS.get(n, (REALS,))) for n, u in sorted(stated)}


def primitive(name):
    return _PRIMITIVES.get(name) or getattr(lax, name)


def sampled(name, dtype, count=2**15):
    """Operands, and the exact results as the nearest doubles and what they leave over."""
    rng = np.random.default_rng(0)
    operands = [sweep.sample(rng, interval, dtype, count) for interval in bounds()[name].domain]
    with np.errstate(all="ignore"):
        exact = _REFERENCES.get(name, getattr(np, name, None))(*np.longdouble(operands))
        head = exact.astype(float)
        return operands, head, np.nan_to_num((exact - head).astype(float), posinf=0, neginf=0)


class ElementaryTest(sweep.TestCase):
    def test_every_function_states_a_bound(self):
        self.assertEqual(set(bounds()), set(MATHS) - {"floor", "ceil", "round", "sqrt"})
        for name, bound in bounds().items():
            self.assertLessEqual(bound.float32, 1.5 if name in ("exp", "log") else 3.5, name)

    @parameterized.product(name=list(bounds()), dtype=["float32", "float64"])
    def test_bound(self, name, dtype):
        if name == "log2" and not hasattr(lax, "log2"):
            self.skipTest("this JAX writes log2 as a quotient of logarithms")
        operands, *exact = sampled(name, np.dtype(dtype))
        self.assert_within(bounds()[name], operands, sweep.run(primitive(name), *operands), *exact)


if __name__ == "__main__":
    absltest.main()
