"""Writes jaxkern/maths/coefficients.py.

    python -m tools.fit_special

Each fit takes the lowest degree whose error is under a fraction of the type's rounding error.
"""

import dataclasses
import functools
import math
import pathlib
import textwrap
from collections.abc import Callable, Sequence

import mpmath as mp
import numpy as np
from mpmath import mpf

from tools.remez import max_error, remez

Function = Callable[[mpf], mpf]

_OUTPUT = pathlib.Path(__file__).parents[1] / "jaxkern/maths/coefficients.py"
_TOLERANCE = {32: 2.0**-25, 64: 2.0**-54}

# Where the ranges meet. The composites read these from the generated file.
ERF_SATURATES = {32: 4.0, 64: 6.0}
ERFC_VANISHES = {32: 10.25, 64: 27.5}
ERFC_POLE = {32: 2.0, 64: 4.0}
STIRLING_FROM = 8.25
BESSEL_FAR_FROM = 8.0
_SHARED = ("ERF_SATURATES", "ERFC_VANISHES", "ERFC_POLE", "STIRLING_FROM", "BESSEL_FAR_FROM")


@dataclasses.dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    f: Function
    low: float
    high: float
    weight: Function | None = None  # Relative error by default.


def _of_square(f: Function) -> Function:
    return lambda t: f(mp.sqrt(t))


def _erf_fits(bits: int) -> list[Fit]:
    pole, vanishes = ERFC_POLE[bits], ERFC_VANISHES[bits]

    def erfc_root(t: mpf) -> mpf:
        return mp.root(mp.erfc(1 + t), 8)

    def scaled_erfc(t: mpf) -> mpf:
        x = pole * (1 + t) / (1 - t)
        return mp.erfc(x) * mp.exp(x * x) * (x + pole)

    def erf_inv_ratio(w: mpf) -> mpf:
        x = mp.sqrt(-mp.expm1(-w))
        return mp.erfinv(x) / x

    return [
        Fit(
            "ERF_NEAR",
            "erf(x) / x - 1 in x²",
            _of_square(lambda x: mp.erf(x) / x - 1),
            0,
            1,
            lambda t: 1,
        ),
        Fit(
            "ERF_FAR",
            "erfc(x) ** (1/8) in x - 1",
            erfc_root,
            0,
            ERF_SATURATES[bits] - 1,
            lambda t: 8 * erfc_root(t) ** 7,
        ),
        Fit(
            "ERFC",
            "erfc(x) exp(x²) (x + pole) in (x - pole) / (x + pole)",
            scaled_erfc,
            -1,
            (vanishes - pole) / (vanishes + pole),
        ),
        Fit(
            "ERF_INV_CENTRE",
            "erf_inv(x) / x in w - 2, where w = -log(1 - x²)",
            lambda t: erf_inv_ratio(t + 2),
            -2,
            4.25,
        ),
        Fit(
            "ERF_INV_TAIL",
            "erf_inv(x) / x in 1 / sqrt(w) - 1/4, over sqrt(w)",
            lambda t: erf_inv_ratio((t + 0.25) ** -2) * (t + 0.25),
            {32: 1 / 4.01, 64: 1 / 6.01}[bits] - 0.25,
            0.15,
        ),
    ]


def _gamma_fits() -> list[Fit]:
    def stirling(r: mpf) -> mpf:
        x = 1 / r
        return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)

    def digamma_far(r: mpf) -> mpf:
        return (-mp.log(r) - r / 2 - mp.digamma(1 / r)) / r**2

    root = _digamma_root()
    return [
        Fit("LGAMMA_NEAR", "lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, -0.75, 0.25),
        Fit(
            "STIRLING",
            "x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2) in 1 / x²",
            _of_square(stirling),
            0,
            STIRLING_FROM**-2,
            lambda t: 1 / STIRLING_FROM,
        ),
        Fit(
            "STIRLING_FROM_ONE",
            "(x + 1) / x times the function of STIRLING, in 1 / (x + 1) - 1/4",
            lambda t: stirling(1 / (1 / (t + 0.25) - 1)) / (0.75 - t),
            -0.25,
            0.25,
            lambda t: 0.5,
        ),
        Fit(
            "DIGAMMA_NEAR",
            "x digamma(x) / (x - root) in x - 3/2",
            lambda t: (t + 1.5) * mp.digamma(t + 1.5) / (t + 1.5 - root),
            -0.5,
            0.5,
        ),
        Fit(
            "DIGAMMA_FAR",
            "x² (log(x) - 1 / (2x) - digamma(x)) in 1 / x²",
            _of_square(digamma_far),
            0,
            STIRLING_FROM**-2,
            lambda t: STIRLING_FROM**-2,
        ),
        Fit(
            "ATANH_REST",
            "(atanh(v) - v) / v³ in v²",
            _of_square(lambda v: (mp.atanh(v) - v) / v**3),
            0,
            0.25,
        ),
    ]


def _bessel_fits(order: int) -> list[Fit]:
    def far(t: mpf) -> mpf:
        x = 1 / (t + 0.5 / BESSEL_FAR_FROM)
        return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)

    def near(x: mpf) -> mpf:
        return mp.besseli(order, x) / x**order

    name, radius = f"I{order}", 0.5 / BESSEL_FAR_FROM
    return [
        Fit(
            f"{name}_NEAR",
            f"{name}(x){' / x' * order} in x²",
            _of_square(near),
            0,
            BESSEL_FAR_FROM**2,
        ),
        Fit(f"{name}_FAR", f"{name}(x) exp(-x) sqrt(x) in 1 / x - {radius}", far, -radius, radius),
    ]


def _half_turn_fits() -> list[Fit]:
    sine = _of_square(lambda x: mp.sinpi(x) / x - 3)
    cosine = _of_square(lambda x: (mp.cospi(x) - 1) / x**2)
    return [
        Fit("SINPI", "sin(pi x) / x - 3 in x²", sine, 0, 1 / 16, lambda t: 1),
        Fit("COSPI", "(cos(pi x) - 1) / x² in x²", cosine, 0, 1 / 16, lambda t: 1 / 8),
    ]


def _fits(bits: int) -> list[Fit]:
    return _erf_fits(bits) + _gamma_fits() + _bessel_fits(0) + _bessel_fits(1) + _half_turn_fits()


def _digamma_root() -> mpf:
    return mp.findroot(mp.digamma, 1.5)


def _euler_maclaurin(count: int) -> list[mpf]:
    return [mp.bernoulli(2 * k) / mp.factorial(2 * k) for k in range(1, count + 1)]


def _temme(count: int) -> list[mpf]:
    """The Taylor series of eta / u, where eta² / 2 = u - log(1 + u)."""
    # Differentiating gives u u' = eta (1 + u), which fixes each coefficient of u from the earlier.
    u = [mpf(0), mpf(1)]
    for n in range(2, count + 1):
        known = mp.fsum(j * u[j] * u[n + 1 - j] for j in range(2, n))
        u.append((u[n - 1] - known) / (n + 1))
    series = [mpf(1)]
    for n in range(1, count):
        series.append(-mp.fsum(u[j + 1] * series[n - j] for j in range(1, n + 1)))
    return series


def _lowest_degree(fit: Fit, tolerance: float) -> list[mpf]:
    f = functools.cache(fit.f)
    degree = 1
    while True:
        coefficients = remez(f, fit.low, fit.high, degree, fit.weight)
        error = max_error(coefficients, f, fit.low, fit.high, fit.weight)
        if error < tolerance:
            return coefficients
        # No fit here gains three digits a degree, so a stride of this length skips no answer.
        degree += max(1, int(math.log10(error / tolerance) / 3))


def _rounded(value: mpf, bits: int) -> np.floating:
    return np.dtype(f"float{bits}").type(float(value))


def _table(name: str, meaning: str, values: dict[int, Sequence[mpf]]) -> str:
    lines = [f"# {meaning}", f"{name} = {{"]
    for bits, row in values.items():
        numbers = ", ".join(str(_rounded(value, bits)) for value in row)
        wrapped = textwrap.wrap(f"{bits}: ({numbers}),", 96, subsequent_indent=" " * 5)
        lines += ["    " + line for line in wrapped]
    return "\n".join([*lines, "}"])


def main() -> None:
    mp.mp.dps = 60
    blocks = [
        '"""Written by tools/fit_special.py: do not edit. Keys are widths; lowest power first."""',
        "# fmt: off\n" + "\n".join(f"{name} = {globals()[name]}" for name in _SHARED),
    ]
    for single, double in zip(_fits(32), _fits(64), strict=True):
        pairs = ((32, single), (64, double))
        rows = {bits: _lowest_degree(fit, _TOLERANCE[bits]) for bits, fit in pairs}
        print(single.name, "degrees", *(len(row) - 1 for row in rows.values()), flush=True)
        blocks.append(_table(single.name, single.meaning, dict(rows)))

    root = _digamma_root()
    heads = {bits: mpf(float(_rounded(root, bits))) for bits in _TOLERANCE}
    blocks += [
        _table(
            "DIGAMMA_ROOT",
            "The positive root of digamma, as a sum",
            {bits: (head, root - head) for bits, head in heads.items()},
        ),
        _table(
            "EULER_MACLAURIN",
            "Bernoulli(2k) / (2k)! from k = 1",
            {32: _euler_maclaurin(5), 64: _euler_maclaurin(12)},
        ),
        _table(
            "TEMME",
            "eta / u in eta, where eta² / 2 = u - log(1 + u)",
            {32: _temme(10), 64: _temme(21)},
        ),
    ]
    _OUTPUT.write_text("\n\n".join(blocks) + "\n")


if __name__ == "__main__":
    main()
