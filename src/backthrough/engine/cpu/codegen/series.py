"""These polynomials stand for each function on a small range, to the last bit of a float or of a double."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev

Coefficients = list[float]  # from the constant term up


class Series(NamedTuple):
    exp: Coefficients  # (eʳ − 1 − r) / r² in r, for |r| ≤ 0.35
    log: Coefficients  # 2 artanh(s) / s in s², for |s| ≤ 0.18
    sine: Coefficients  # sin(r) / r in r², for |r| ≤ 1.6
    arctangent: Coefficients  # atan(t) / t in t², for |t| ≤ tan(π/8)
    erf: Coefficients  # erf(x) / x in x², for |x| ≤ 1
    erfc: Coefficients  # erfc(x) exp(x²) in 4 / (2 + x) − 1, for x from 1 to `erf_limit`
    erf_limit: float  # From here on erf rounds to 1.


@cache
def series(doubles: bool) -> Series:
    """Doubles take Taylor's series. For floats each is shortened to the polynomial that is nearest to it."""

    def cut(terms: list[float], low: float, high: float, degrees: tuple[int, int]) -> Coefficients:
        if doubles:
            return terms[: degrees[1] + 1]
        return _fit(lambda x: sum(term * x**k for k, term in enumerate(terms)), low, high, degrees[0])

    def scaled_erfc(u: float) -> float:
        x = 4 / (u + 1) - 2
        return math.erfc(x) * math.exp(x * x)

    limit, count, factorial = 6 if doubles else 4, range(24), math.factorial
    return Series(
        cut([1 / factorial(k + 2) for k in count], -0.35, 0.35, (4, 11)),
        [2 / (2 * k + 1) for k in range(11 if doubles else 5)],
        cut([(-1) ** k / factorial(2 * k + 1) for k in count], 0, 1.6**2, (5, 10)),
        cut([(-1) ** k / (2 * k + 1) for k in count], 0, math.tan(math.pi / 8) ** 2, (5, 20)),
        cut(
            [(-1) ** k * 2 / math.sqrt(math.pi) / factorial(k) / (2 * k + 1) for k in count],
            0,
            1,
            (6, 17),
        ),
        _fit(scaled_erfc, 4 / (2 + limit) - 1, 1 / 3, 18 if doubles else 7),
        limit,
    )


def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> Coefficients:
    """Find the polynomial through `function` at Chebyshev's points, which is close to minimax."""
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(coefficient) for coefficient in fitted.convert(kind=np.polynomial.Polynomial).coef]


def split(value: Fraction, bits: int, parts: int) -> list[float]:
    """Write a constant as a sum. All parts but the last have so few bits that a whole multiple of each is exact."""
    found = []
    for k in range(1, parts):
        found.append(round(value * 2 ** (bits * k)) / 2 ** (bits * k))
        value -= Fraction(found[-1])
    return [*found, float(value)]
