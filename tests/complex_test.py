"""Complex composites: each stated bound, and NumPy's special values and branch cuts."""

import operator

import composite_sweep as sweep
import harness
import mpmath as mp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

_DTYPES = ["complex64", "complex128"]
_SAMPLES = {"complex64": 2**14, "complex128": 200}
# mpmath's formulas cancel when the parts differ hugely in size, by up to the exponent range.
_MPMATH_BITS = 2200
_PARTS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0]
_SPECIAL = [complex(x, y) for x in _PARTS for y in _PARTS]


def _saturating(function, part):
    """Limits the part in which `function` is exponential, or mpmath builds a huge number."""

    def limited(z):
        size = getattr(z, part)
        size = max(min(size, 3000), -3000)
        return function(mp.mpc(size, z.imag) if part == "real" else mp.mpc(z.real, size))

    return limited


_REFERENCES = {
    "abs": (np.abs, abs),
    "acos": (np.arccos, mp.acos),
    "acosh": (np.arccosh, mp.acosh),
    "asin": (np.arcsin, mp.asin),
    "asinh": (np.arcsinh, mp.asinh),
    "atan": (np.arctan, mp.atan),
    "atanh": (np.arctanh, mp.atanh),
    "cos": (np.cos, _saturating(mp.cos, "imag")),
    "cosh": (np.cosh, _saturating(mp.cosh, "real")),
    "div": (np.divide, operator.truediv),
    "exp": (np.exp, _saturating(mp.exp, "real")),
    "exp2": (np.exp2, lambda z: 2**z),
    "expm1": (np.expm1, _saturating(lambda z: mp.exp(z) - 1, "real")),
    "log": (np.log, mp.log),
    "log1p": (np.log1p, lambda z: mp.log(1 + z)),
    "log2": (np.log2, lambda z: mp.log(z, 2)),
    "logistic": (lambda z: 1 / (1 + np.exp(-z)), lambda z: 1 / (1 + mp.exp(-z))),
    "mul": (np.multiply, operator.mul),
    "pow": (np.power, operator.pow),
    "rsqrt": (lambda z: 1 / np.sqrt(z), lambda z: 1 / mp.sqrt(z)),
    "sign": (np.sign, mp.sign),
    "sin": (np.sin, _saturating(mp.sin, "imag")),
    "sinh": (np.sinh, _saturating(mp.sinh, "real")),
    "sqrt": (np.sqrt, mp.sqrt),
    "square": (np.square, lambda z: z * z),
    "tan": (np.tan, _saturating(mp.tan, "imag")),
    "tanh": (np.tanh, _saturating(mp.tanh, "real")),
}
# NumPy's own formulas for these lose digits near zero, or give NaN for a large finite argument.
_MPMATH_ONLY = ("expm1", "log1p")
# C99 has no rules for these at infinity, and NumPy's results there are accidents of its formulas.
_FINITE_ONLY = ("exp2", "expm1", "logistic", "pow", "rsqrt", "square")


def _inputs(entry, dtype, count):
    rng = np.random.default_rng(0)
    (bound,) = entry.bounds
    return [sweep.sample(rng, interval, dtype, count) for interval in bound.domain]


def _numpy(name, operands):
    with np.errstate(all="ignore"):
        return _REFERENCES[name][0](*(z.astype(complex) for z in operands))


class FunctionTest(sweep.TestCase):
    @sweep.each(True, _DTYPES)
    def test_bound(self, entry, dtype):
        use_numpy = dtype == np.complex64 and entry.name not in _MPMATH_ONLY
        operands = _inputs(entry, dtype, _SAMPLES["complex64" if use_numpy else "complex128"])
        got = sweep.run(sweep.primitive(entry.name, True), *operands)
        if use_numpy:
            reference = (_numpy(entry.name, operands),)
        else:
            reference = sweep.exactly(_REFERENCES[entry.name][1], operands, _MPMATH_BITS)
        self.assert_within(entry.bounds[0], operands, got, *reference)

    @sweep.each(True, _DTYPES)
    def test_special_values(self, entry, dtype):
        function = sweep.primitive(entry.name, True)
        specials = sweep.grid(_SPECIAL, sweep.arity(entry), dtype)
        self.assert_lanes_are_independent(function, _inputs(entry, dtype, 1024), specials)

        finite = np.isfinite(specials).all(axis=0)
        self.assert_like_numpy(entry.name, [z[finite] for z in specials])
        if entry.name not in _FINITE_ONLY:
            self.assert_like_numpy(entry.name, [z[~finite] for z in specials], signs=False)

    def assert_like_numpy(self, name, operands, signs=True):
        got, expected = sweep.run(sweep.primitive(name, True), *operands), _numpy(name, operands)
        if not signs:
            # C99 leaves open the sign of a zero, and of an infinity beside a NaN.
            got, expected = (np.where(np.isnan(z), _unsigned(z), z) for z in (got, expected))
        zero_signs = signs and name not in ("logistic", "pow")
        tolerance = 16 * np.finfo(got.dtype).eps
        self.assert_matches(operands, got, expected, tolerance=tolerance, zero_signs=zero_signs)


def _unsigned(z):
    return abs(z.view(z.real.dtype)).view(z.dtype)


def _exact_operations(z, w):
    ordered = (sweep.composite_named(name, True)(z, w) for name in ("lt", "le", "gt", "ge"))
    return z + w, z - w, -z, lax.conj(z), z == w, z != w, lax.max(z, w), lax.min(z, w), *ordered


def _powers(z, n):
    return lax.pow(z, n), lax.integer_pow(z, 3), lax.integer_pow(z, -2)


@parameterized.parameters(_DTYPES)
class ArithmeticTest(sweep.TestCase):
    def test_exact_operations(self, dtype):
        operands = z, w = sweep.grid(_SPECIAL, 2, dtype)
        with np.errstate(invalid="ignore"):
            expected = [z + w, z - w, -z, z.conj(), z == w, z != w]
            expected += [np.maximum(z, w), np.minimum(z, w), z < w, z <= w, z > w, z >= w]
        for got, want in zip(sweep.run(_exact_operations, z, w), expected, strict=True):
            self.assert_matches(operands, got, want)

    def test_whole_powers_are_multiplied_out(self, dtype):
        z = np.array([1j, 1 + 1j, 2j, -2, 1 - 1j], dtype)
        n = np.array([2, 8, -3, 0, -4], np.int32)
        expected = [[-1, 16, 0.125j, 1, -0.25], z * z * z, 1 / (z * z)]
        np.testing.assert_array_equal(sweep.run(_powers, z, n), expected)
        np.testing.assert_array_equal(sweep.run(lax.pow, z, n.astype(dtype)), expected[0])

    def test_atan2_extends_the_real_function(self, dtype):
        y, x = sweep.grid([-2, -0.5, 1, 3], 2, dtype)
        got = sweep.run(lax.atan2, y, x)
        np.testing.assert_allclose(got, np.arctan2(y.real, x.real), atol=8 * np.finfo(dtype).eps)


@harness.exhaustive
class InterpretedArithmeticTest(ArithmeticTest):
    backend = "interpret"


if __name__ == "__main__":
    absltest.main()
