"""Real composites: each stated bound, special values, and the operations that are exact."""

import functools

import composite_sweep as sweep
import harness
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from scipy import special

_DTYPES = ("float32", "float64")
_SAMPLES = {4: 2**15, 8: 200}
_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 2.25, -2.75]
_HALF_TURNS = ("sinpi", "cospi", "tanpi")


def _gamma_p(a, x):
    log_density = a * mp.log(x) - x - mp.loggamma(a + 1)
    if log_density < -120 and x > a:
        return mp.mpf(1)
    return mp.exp(log_density) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def _beta(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta(b, a, 1 - x)
    density = mp.exp(a * mp.log(x) + b * mp.log1p(-x)) / (a * mp.beta(a, b))
    return density * mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**7)


def _zeta(s, q):
    """mpmath's own controls only the absolute error, which says nothing of a tiny result."""
    far = q + 40
    corrections = (
        mp.bernoulli(2 * k) / mp.factorial(2 * k) * mp.rf(s, 2 * k - 1) * far ** (1 - 2 * k)
        for k in range(1, 13)
    )
    rest = far**-s * (far / (s - 1) + 0.5 + mp.fsum(corrections))
    return mp.fsum((q + k) ** -s for k in range(40)) + rest


def _gamma_p_slope(a, x):
    step = mp.mpf(2) ** -60
    return (_gamma_p(a + step, x) - _gamma_p(a - step, x)) / (2 * step)


def _bessel(order, x):
    return mp.besseli(order, abs(x)) * mp.exp(-abs(x)) * mp.sign(x) ** order


def _in_half_turns(double, exact):
    return (lambda *xs: double(*xs) / np.pi), (lambda *xs: exact(*xs) / mp.pi)


# For each function, a reference in double precision if SciPy has one, and one in mpmath.
_REFERENCES = {
    "acospi": _in_half_turns(np.arccos, mp.acos),
    "asinpi": _in_half_turns(np.arcsin, mp.asin),
    "atan2pi": _in_half_turns(np.arctan2, mp.atan2),
    "atanpi": _in_half_turns(np.arctan, mp.atan),
    "bessel_i0e": (special.i0e, functools.partial(_bessel, 0)),
    "bessel_i1e": (special.i1e, functools.partial(_bessel, 1)),
    "cospi": (None, mp.cospi),
    "digamma": (special.digamma, lambda x: mp.nan if x < 0 and mp.isint(x) else mp.digamma(x)),
    "erf": (special.erf, mp.erf),
    "erf_inv": (special.erfinv, mp.erfinv),
    "erfc": (special.erfc, lambda x: mp.erfc(max(min(x, 40), -40))),
    "exp2m1": (lambda x: np.expm1(x * np.log(2)), lambda x: mp.expm1(min(x, 2000) * mp.ln2)),
    "fma": (None, lambda a, b, c: a * b + c),
    "igamma": (special.gammainc, _gamma_p),
    "igamma_grad_a": (None, _gamma_p_slope),
    "igammac": (special.gammaincc, lambda a, x: 1 - _gamma_p(a, x)),
    "lgamma": (special.gammaln, lambda x: mp.inf if x < 0 and mp.isint(x) else mp.loggamma(x).real),
    "log2p1": (lambda x: np.log1p(x) / np.log(2), lambda x: mp.log1p(x) / mp.ln2),
    "polygamma": (special.polygamma, lambda n, x: -((-1) ** n) * mp.factorial(n) * _zeta(n + 1, x)),
    "regularized_incomplete_beta": (special.betainc, _beta),
    "sinpi": (None, mp.sinpi),
    "tanpi": (None, lambda x: mp.sinpi(x) / mp.cospi(x) if mp.cospi(x) else mp.sinpi(x) * mp.inf),
    "zeta": (special.zeta, _zeta),
}


def _inputs(name, bound, dtype, count):
    """Samples the domain, with half the points moved to where the function is hardest."""
    rng = np.random.default_rng(0)
    operands = [sweep.sample(rng, interval, dtype, count) for interval in bound.domain]
    *first, last = operands
    spread = 3 * rng.standard_normal(count)
    with np.errstate(all="ignore"):
        if name.startswith("igamma"):
            hard = abs(first[0] + spread * np.sqrt(first[0]))
        elif name == "regularized_incomplete_beta":
            a, b = first
            hard = special.expit(np.log(a / b) + spread * np.sqrt(1 / a + 1 / b))
        elif name == "erf_inv":
            hard = special.erf(spread)
        elif name == "fma":
            hard = -first[0] * first[1]
        else:
            return operands
        hard = hard.astype(dtype)
    low, high = bound.domain[-1]
    usable = (hard > low) & (hard < high) & (abs(hard) >= np.finfo(dtype).tiny)
    return [*first, np.where(usable & (np.arange(count) % 2 == 0), hard, last)]


def _scipy(name, operands):
    with np.errstate(all="ignore"):
        return _REFERENCES[name][0](*(x.astype(float) for x in operands))


def sampled(name, bound, dtype):
    """Operands in the bound's domain, and the reference for them."""
    double, exact = _REFERENCES[name]
    if double is not None and dtype == np.float32:
        operands = _inputs(name, bound, dtype, _SAMPLES[4])
        return operands, _scipy(name, operands)
    operands = _inputs(name, bound, dtype, _SAMPLES[8])
    return operands, *sweep.exactly(exact, operands)


class FunctionTest(sweep.TestCase):
    @sweep.each(False, _DTYPES)
    def test_bound(self, entry, dtype):
        for bound in entry.bounds:
            operands, *reference = sampled(entry.name, bound, dtype)
            got = sweep.run(sweep.primitive(entry.name), *operands)
            self.assertEqual(got.dtype, dtype)
            poles = np.isnan(reference[0])
            np.testing.assert_array_equal(np.isnan(got), poles)
            keep = functools.partial(np.compress, ~poles)
            self.assert_within(bound, list(map(keep, operands)), keep(got), *map(keep, reference))

    @sweep.each(False, _DTYPES)
    def test_lanes_are_independent(self, entry, dtype):
        ordinary = _inputs(entry.name, entry.bounds[0], dtype, 4096)
        specials = sweep.grid(_SPECIAL, len(ordinary), dtype)
        self.assert_lanes_are_independent(sweep.primitive(entry.name), ordinary, specials)

    @sweep.each(False, _DTYPES, where=lambda entry: _REFERENCES[entry.name][0])
    def test_special_values_agree_with_scipy(self, entry, dtype):
        operands = sweep.grid(_SPECIAL, sweep.arity(entry), dtype)
        if entry.name in ("zeta", "polygamma"):
            # At an infinite order SciPy gives NaN where there is a limit, and the reverse.
            operands = [x[operands[0] != np.inf] for x in operands]
        self.assert_matches(
            operands,
            sweep.run(sweep.primitive(entry.name), *operands),
            _scipy(entry.name, operands),
            tolerance=64 * np.finfo(dtype).eps,
            # These are odd, but SciPy drops the sign of a zero.
            zero_signs=entry.name not in ("bessel_i1e", "erf_inv"),
        )


@parameterized.parameters(np.float32, np.float64)
class SpecialValueTest(sweep.TestCase):
    def test_half_turns_are_exact_at_the_axes(self, dtype):
        x = np.array([0.0, -0.0, 0.5, 1, -1, 1.5, 2, 1e30, np.inf, np.nan], dtype)
        sine = np.array([0.0, -0.0, 1, 0.0, -0.0, -1, 0.0, 0.0, np.nan, np.nan])
        cosine = np.array([1, 1, 0.0, -1, -1, 0.0, 1, 1, np.nan, np.nan])
        with np.errstate(divide="ignore"):
            for name, expected in zip(_HALF_TURNS, (sine, cosine, sine / cosine), strict=True):
                self.assert_matches([x], sweep.run(sweep.primitive(name), x), expected)

    def test_fma(self, dtype):
        operands = a, b, c = sweep.grid(_SPECIAL, 3, dtype)
        with np.errstate(invalid="ignore"):
            self.assert_matches(operands, sweep.run(sweep.primitive("fma"), *operands), a * b + c)

    def test_igamma_grad_a_is_zero_at_the_limits(self, dtype):
        a = np.array([1, 1, np.inf, 0, -1, 1, np.nan, 1], dtype)
        x = np.array([0, np.inf, 1, 1, 1, -1, 1, np.nan], dtype)
        self.assert_matches([a, x], sweep.run(lax.igamma_grad_a, a, x), [0] * 4 + [np.nan] * 4)

    def test_huge_parameters(self, dtype):
        a = np.array([1e5, 1e6, 1e9, 1e10, 1e12], dtype)
        beside = {
            "igamma": [a, a + np.sqrt(a)],
            "regularized_incomplete_beta": [a, 3 * a, np.full_like(a, 0.25)],
        }
        for name, operands in beside.items():
            got = sweep.run(sweep.primitive(name), *operands)
            np.testing.assert_allclose(got, _scipy(name, operands), rtol=np.finfo(dtype).eps ** 0.6)

    def test_zeta_far_to_the_left(self, dtype):
        s, q = np.array([2, 3], dtype), np.array([-1e6 - 0.25, -1e6 - 0.25], dtype)
        got = sweep.run(lax.zeta, s, q)
        expected = special.zeta(s, 0.75) + (-1) ** s * (
            special.zeta(s, 0.25) - special.zeta(s, 1 - q)
        )
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def _float_operations(x, y):
    return (
        lax.sign(x),
        lax.square(x),
        lax.is_finite(x),
        lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
        lax.clamp(-jnp.ones_like(x), x, y),
        *(lax.integer_pow(x, n) for n in (0, 1, 3, -2)),
        *(lax.reduce_precision(x, *bits) for bits in ((5, 10), (8, 7), (4, 1), (11, 52))),
        *(p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)),
    )


def _integer_operations(x, y):
    return lax.sign(x), lax.clz(x), lax.population_count(x), lax.mulhi(x, y), lax.integer_pow(x, 5)


class ExactTest(sweep.TestCase):
    def assert_agrees_with_xla(self, function, *operands):
        with jax.enable_x64(True):
            expected = jax.jit(function)(*operands)
        for i, got in enumerate(sweep.run(function, *operands)):
            with self.subTest(output=i):
                self.assertEqual(got.dtype, expected[i].dtype)
                self.assert_matches(operands, got, expected[i])

    @parameterized.parameters("float32", "float64")
    def test_floats(self, dtype):
        under_half = np.nextafter(np.array(0.5, dtype), 0, dtype=dtype)
        values = [*_SPECIAL, under_half, 2.5, -1.5, 65519, 65520, 6e-5, 2.0**23 + 1, 1 + 2.0**-8]
        self.assert_agrees_with_xla(_float_operations, *sweep.grid(values, 2, dtype))

    @parameterized.parameters("int8", "uint16", "int32", "uint32", "int64", "uint64")
    def test_integers(self, dtype):
        info, rng = np.iinfo(dtype), np.random.default_rng(0)
        drawn = rng.integers(info.min, info.max, 64, dtype) >> rng.integers(0, info.bits, 64, dtype)
        values = [info.min, info.max, 0, 1, *drawn.tolist()]
        self.assert_agrees_with_xla(_integer_operations, *sweep.grid(values, 2, dtype))

    @parameterized.parameters(np.float16, jnp.bfloat16, np.float32, np.float64)
    def test_nextafter(self, dtype):
        info = jnp.finfo(dtype)
        edges = [info.max, info.tiny, info.smallest_subnormal, -info.smallest_subnormal]
        x, y = sweep.grid([*_SPECIAL, *edges], 2, dtype)
        with np.errstate(all="ignore"):
            # NumPy's float16 returns x, against C, when the two are zeros of opposite sign.
            expected = np.where(x == y, y, np.nextafter(x, y))
        got = sweep.run(lax.nextafter, x, y)
        self.assert_matches([x, y], got.astype(float), expected.astype(float))

    def test_polynomials(self):
        def both(x):
            cubic = sweep.composite_named("polynomial", False)(x, *np.float32([1, 5, 0, 2]))
            return cubic, sweep.primitive("one_minus_square")(x)

        x = np.arange(-8, 8, dtype=np.float32)
        np.testing.assert_array_equal(sweep.run(both, x), [1 + 5 * x + 2 * x**3, 1 - x * x])


@harness.exhaustive
class InterpretedSpecialValueTest(SpecialValueTest):
    backend = "interpret"


@harness.exhaustive
class InterpretedExactTest(ExactTest):
    backend = "interpret"


if __name__ == "__main__":
    absltest.main()
