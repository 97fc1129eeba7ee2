"""What the tests of composites share: inputs, the run, and errors in ULP."""

import functools
import inspect
import itertools

import harness
import jax
import mpmath
import numpy as np
from jax import lax

import jaxkern as jk
from jaxkern import maths

# Every call is padded to one length, so each function compiles once.
_LENGTH = 2**15
_LAX_NAMES = {"regularized_incomplete_beta": "betainc"}


def composite_named(name, is_complex):
    return next(
        c.function for c in maths.registered() if (c.name, c.is_complex) == (name, is_complex)
    )


def bounded(is_complex):
    return [c for c in maths.registered() if c.bounds and c.is_complex == is_complex]


def each(is_complex, dtypes, where=lambda entry: True):
    """Makes tests for every composite that states a bound, so that none goes untested."""
    names = [entry.name for entry in bounded(is_complex) if where(entry)]
    cases = harness.product(name=names, dtype=dtypes, backend=harness.BACKENDS)
    usual, *others = itertools.product(dtypes, harness.BACKENDS)

    def quick(name, dtype, backend):
        # The composites take turns with the other dtype and back end.
        turn = [entry.name for entry in bounded(is_complex)].index(name) % (2 * len(others))
        return (dtype, backend) in (usual, *others[turn : turn + 1])

    def decorate(test):
        def on_entry(self, name, dtype, backend):
            self.use(backend)
            (entry,) = (entry for entry in bounded(is_complex) if entry.name == name)
            test(self, entry, np.dtype(dtype))

        return harness.sweep(cases, quick)(on_entry)

    return decorate


def arity(entry):
    parameters = inspect.signature(entry.function).parameters.values()
    return sum(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)


def primitive(name, is_complex=False):
    """The function in `lax`, or the composite itself if this JAX predates the primitive."""
    return getattr(lax, _LAX_NAMES.get(name, name), None) or composite_named(name, is_complex)


@functools.cache
def _kernel(function):
    return jk.elementwise(lambda *xs: function(*xs))


def run(function, *operands):
    """Runs under the strictest promotion, with x64 on only for operands that need it."""
    size = len(operands[0])
    padded = [np.concatenate([x, np.ones(-size % _LENGTH, x.dtype)]) for x in operands]
    with (
        jax.enable_x64(any(x.real.itemsize == 8 for x in operands)),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        return jax.tree.map(lambda y: np.asarray(y)[:size], _kernel(function)(*padded))


def grid(values, count, dtype):
    """Every combination of `count` of the values, as one array for each operand."""
    return list(np.array(list(itertools.product(values, repeat=count)), dtype).T)


def sample(rng, interval, dtype, count):
    """Half by bit pattern, and half at the moderate sizes that bit patterns rarely reach."""
    if isinstance(interval, range):
        return rng.choice(interval, count).astype(dtype)
    if dtype.kind == "c":
        real, imag = (sample(rng, interval, np.finfo(dtype).dtype, count) for _ in range(2))
        return real + 1j * imag
    info, integer = np.finfo(dtype), np.dtype(f"int{8 * dtype.itemsize}")
    low, high = interval
    largest = min(max(-low, high), float(info.max))
    ends = np.array([max(low, float(info.tiny)), largest], dtype).view(integer)
    draws = 16 * count
    patterns = rng.integers(*ends, draws, dtype=integer).view(dtype)
    scales = [rng.random(draws), 2 ** rng.uniform(-3, 6, draws), 2 ** rng.uniform(-60, 60, draws)]
    everyday = np.choose(rng.integers(3, size=draws), scales)
    pools = [
        x * rng.choice([-1, 1], draws).astype(dtype) for x in (patterns, everyday.astype(dtype))
    ]
    chosen = [np.resize(x[(x > low) & (x < high)], (count + 1) // 2) for x in pools]
    return rng.permutation(np.concatenate(chosen))[:count]


def exactly(function, operands, bits=200):
    """Evaluates in mpmath. Returns the nearest doubles and what they leave over."""
    kind = complex if operands[0].dtype.kind == "c" else float
    with mpmath.workprec(bits):
        values = [
            function(*(mpmath.mpmathify(kind(x)) for x in xs)) for xs in zip(*operands, strict=True)
        ]
        heads = np.array([kind(v) for v in values])
        rests = [
            kind(v - h) if abs(v) < 1e308 else 0
            for v, h in zip(values, heads.tolist(), strict=True)
        ]
    return heads, np.array(rests)


def ulps(got, head, rest=0.0, floor=0.0):
    """The error against `head + rest`. What flushing a subnormal can explain is not counted."""
    info = np.finfo(got.dtype)
    # A part of a complex result is often a sum of two products, and each may flush.
    flushed = float(info.tiny) * (2 if got.dtype.kind == "c" else 1)
    with np.errstate(all="ignore"):
        error = 0.0
        for part in (np.real, np.imag):
            miss = abs((part(got).astype(float) - part(head)) - part(rest))
            overflows = np.isinf(part(got)) & (part(got) == part(head).astype(info.dtype))
            error = np.hypot(error, np.where(overflows, 0, np.maximum(miss - flushed, 0)))
        size = np.clip(abs(head), max(floor, float(info.tiny)), float(info.max))
        # Beside an overflowed part, a finite one is measured against the true modulus.
        size = np.where(np.isinf(abs(head)) & (error < np.inf), np.inf, size)
        unit = np.where(np.isinf(size), np.inf, harness.last_place(size, info))
        return np.nan_to_num(error / unit, nan=np.inf, posinf=np.inf)


class TestCase(harness.TestCase):
    def assert_within(self, bound, operands, got, *reference):
        errors = ulps(got, *reference, floor=bound.floor)
        worst = errors.argmax()
        limit = bound.float32 if got.real.itemsize == 4 else bound.float64
        where = f"at {[x[worst] for x in operands]}: {got[worst]} for {reference[0][worst]}"
        self.assertLessEqual(errors[worst], limit, where)

    def assert_matches(self, operands, got, expected, *, tolerance=0.0, zero_signs=True):
        """Each part agrees to `tolerance`, relative above 1; NaN, infinities and zero exactly."""
        with np.errstate(all="ignore"):
            expected = np.asarray(expected).astype(got.dtype)
            size = np.nan_to_num(abs(expected), posinf=0)
            slack = tolerance * np.maximum(size, size != 0)
            wrong = np.zeros(got.shape, bool)
            for part in (np.real, np.imag):
                g, e = part(got), part(expected)
                close = abs(g - e) <= slack if tolerance else False
                wrong |= ~((g == e) | (np.isnan(g) & np.isnan(e)) | close)
                wrong |= zero_signs & (g == 0) & (e == 0) & (np.signbit(g) != np.signbit(e))
        self.assertEmpty(
            [
                f"{[x[i].item() for x in operands]}: {got[i]} for {expected[i]}"
                for i in np.flatnonzero(wrong)[:12]
            ]
        )

    def assert_lanes_are_independent(self, function, ordinary, special):
        """Special values in the neighbouring lanes change no bit."""
        keep = np.arange(len(ordinary[0])) % 3 == 0
        mixed = [
            np.where(keep, x, np.resize(s, len(x))) for x, s in zip(ordinary, special, strict=True)
        ]
        alone, beside = run(function, *ordinary), run(function, *mixed)
        self.assertEqual(alone[keep].tobytes(), beside[keep].tobytes())
