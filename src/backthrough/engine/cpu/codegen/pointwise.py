"""Emit pointwise operations as vector code. They keep their relative accuracy near zero and in the tails."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from backthrough.engine.cpu.codegen.builder import DOUBLE, FLOAT, I32, INT, Val
from backthrough.engine.ir.operations import Pointwise

_LN2_HIGH = 355 / 512  # so few bits that n · _LN2_HIGH is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = round(math.pi * 2**21) / 2**21  # n · _PI_HIGH is exact in a double for any n under 2³⁰
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what a double lacks of π.
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127, a float's exponent field, in the lowest bits


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Find the polynomial through `function` at Chebyshev's points, which is close to minimax."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def _horner(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp_remainder(r: float) -> float:
    """(eʳ − 1 − r) / r²"""
    return sum(r**k / math.factorial(k + 2) for k in range(12))


def _split_exp(x: Val) -> tuple[Val, Val]:
    """Return (2ⁿ, eʳ − 1) with x = n ln 2 + r, for x in [−88, 89]. 2ⁿ is 0 at one end and ∞ at the other."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    power = (shifted.cast("bitcast", I32) << 23).cast("bitcast", FLOAT)
    return power, r + r * r * _horner(r, _fit(_exp_remainder, -0.35, 0.35, 4))


def _exp(x: Val) -> Val:
    # Shifted for large x, so that it overflows where eˣ does and not where 2ⁿ does.
    large = x > 64
    power, rest = _split_exp(large.select(x - 64, x).at_least(-88).at_most(88))
    return power * (rest + 1) * large.select(math.exp(64), x.like(1))


def _expm1_within_range(x: Val) -> Val:
    power, rest = _split_exp(x)
    return power * rest + (power - 1)


def _expm1(x: Val) -> Val:
    return (x > 20).select(_exp(x), _expm1_within_range(x.at_least(-20).at_most(20)))


def _sigmoid(x: Val) -> Val:
    power, rest = _split_exp((-x).at_least(-88).at_most(89))
    return 1 / (power * (rest + 1) + 1)


def _tanh(x: Val) -> Val:
    rise = _expm1_within_range((x + x).at_least(-20).at_most(20))
    return rise / (rise + 2)


def _log(x: Val) -> Val:
    # x = 2ⁿ m with m in [√½, √2), and ln m = 2 artanh((m − 1) / (m + 1))
    bits = _size(x).cast("bitcast", I32)  # Without the sign, ln a and a power of a share this work.
    n = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    m = (bits - (n << 23)).cast("bitcast", FLOAT)
    s = (m - 1) / (m + 1)
    finite = s * _horner(s * s, [2 / k for k in (1, 3, 5, 7, 9)]) + n.cast("sitofp", FLOAT) * math.log(2)
    special = (x < 0).select(math.nan, x.equals(0).select(-math.inf, x))
    return ((x > 0) & (x < math.inf)).select(finite, special)


def _log1p(x: Val) -> Val:
    # The ratio undoes the rounding of 1 + x.
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).select(x, _log(u) * (x / (u - 1)))


def _scaled_erfc(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x)


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erf(x: Val) -> Val:
    # In t = 2 / (2 + x), erfc(x) exp(x²) is nearly a low polynomial. Near zero, 1 − erfc(x) would lose its digits.
    size = _size(x).at_most(4)
    result = 1 - _exp(-(size * size)) * _horner(2 / (size + 2), _fit(_scaled_erfc, 1 / 3, 1, 7))
    small = x * _horner(x * x, _fit(_erf_over_root, 0, 0.75**2, 5))
    return (size < 0.75).select(small, _with_sign_of(result, x))


def _size(x: Val) -> Val:
    return (x.cast("bitcast", I32) & 0x7FFFFFFF).cast("bitcast", FLOAT)


def _with_sign_of(size: Val, x: Val) -> Val:
    return (size.cast("bitcast", I32) | (x.cast("bitcast", I32) & -0x80000000)).cast("bitcast", FLOAT)


def _round(x: Val) -> Val:
    # From 2²³ on every float is whole, so adding that much rounds, with ties to even.
    return (_size(x) < 2.0**23).select(_with_sign_of(_size(x) + 2.0**23 - 2.0**23, x), x)


def _power(a: Val, b: Val) -> Val:
    size = _size(a).equals(1).select(1, _exp(b * _log(_size(a))))  # even where b is infinite or NaN
    whole = _round(b * 0.5).equals(b * 0.5).select(size, _with_sign_of(size, a))
    result = _round(b).equals(b).select(whole, ((a < 0) & (a > -math.inf)).select(math.nan, size))
    return b.equals(0).select(1, result)


def _sine_over_root(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _shifted_sine(x: Val, half_turns: float) -> Val:
    """sin(x + half_turns · π) = (−1)ⁿ sin r, with r = x − (n − half_turns) π. Doubles keep r exact up to 1e9."""
    wide = x.cast("fpext", DOUBLE)
    shifted = wide * (1 / math.pi) + half_turns + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52 - half_turns
    r = (wide - turns * _PI_HIGH - turns * _PI_LOW).cast("fptrunc", FLOAT).at_least(-1.6).at_most(1.6)
    sign = shifted.cast("bitcast", INT).cast("trunc", I32) << 31
    sine = r * _horner(r * r, _fit(_sine_over_root, 0, 2.56, 5))
    return (sine.cast("bitcast", I32) ^ sign).cast("bitcast", FLOAT)


def _arctangent_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan(x: Val) -> Val:
    # Above 1, atan x = π/2 − atan(1/x).
    large = _size(x) > 1
    t = large.select(1 / _size(x), _size(x))
    angle = t * _horner(t * t, _fit(_arctangent_over_root, 0, 1, 8))
    return _with_sign_of(large.select(math.pi / 2 - angle, angle), x)


def _sqrt(x: Val) -> Val:
    return x.code.intrinsic(f"llvm.sqrt.v{x.raw.type.count}f32", x.raw.type, x)


EMITTERS: dict[Pointwise, Callable[..., Val]] = {
    Pointwise.ADD: operator.add,
    Pointwise.SUB: operator.sub,
    Pointwise.MUL: operator.mul,
    Pointwise.DIV: operator.truediv,
    Pointwise.NEG: operator.neg,
    Pointwise.DETACH: lambda a: a,
    Pointwise.LESS: lambda a, b: (a < b).select(1, a.like(0)),
    Pointwise.AT_MOST: lambda a, b: (a <= b).select(1, a.like(0)),
    Pointwise.EQUAL: lambda a, b: a.equals(b).select(1, a.like(0)),
    Pointwise.ROUND: _round,
    Pointwise.WITH_SLOPE: lambda value, x, slope: value,
    Pointwise.SELECT: lambda condition, a, b: condition.equals(0).select(b, a),
    Pointwise.SQRT: _sqrt,
    Pointwise.SIGMOID: _sigmoid,
    Pointwise.TANH: _tanh,
    Pointwise.EXP: _exp,
    Pointwise.EXPM1: _expm1,
    Pointwise.LOG: _log,
    Pointwise.LOG1P: _log1p,
    Pointwise.POW: _power,
    Pointwise.SIN: lambda x: _shifted_sine(x, 0),
    Pointwise.COS: lambda x: _shifted_sine(x, 0.5),
    Pointwise.ATAN: _atan,
    Pointwise.ERF: _erf,
}
assert EMITTERS.keys() == set(Pointwise), "Every pointwise operation needs an emitter."
