"""Emit pointwise operations as vector code. They keep their relative accuracy near zero and in the tails."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from backthrough.engine.cpu.codegen.builder import DOUBLE, FLOAT, I32, INT, Val
from backthrough.engine.cpu.codegen.series import Series, series, split
from backthrough.engine.ir.operations import Pointwise

_LN2 = Fraction("0.693147180559945309417232121458176568")
_PI = Fraction("3.141592653589793238462643383279502884")


class _Format(NamedTuple):
    real: Any
    whole: Any  # It is the integer of the same size.
    mantissa: int  # bits
    bias: int
    limit: int  # e to this power just fits.
    saturated: int  # e to this power is not changed by adding 1.
    ln2: list[float]
    pi: list[float]  # The reduction is done in doubles, and is exact up to 2³⁰ half turns.
    root_of_half: int  # These are its bits.


_FLOATS = _Format(
    FLOAT,
    I32,
    23,
    127,
    88,
    20,
    split(_LN2, 9, 2),
    split(_PI, 21, 2),
    int(np.float32(0.5**0.5).view(np.int32)),
)
_DOUBLES = _Format(
    DOUBLE,
    INT,
    52,
    1023,
    709,
    40,
    split(_LN2, 32, 2),
    split(_PI, 21, 3),
    int(np.float64(0.5**0.5).view(np.int64)),
)


def _format(x: Val) -> _Format:
    return _DOUBLES if x.code.target.doubles else _FLOATS


def _series(x: Val) -> Series:
    return series(x.code.target.doubles)


def _bits(x: Val) -> Val:
    return x.cast("bitcast", _format(x).whole)


def _real(bits: Val) -> Val:
    return bits.cast("bitcast", _format(bits).real)


def _horner(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _reduced(x: Val, multiple: Val, parts: Sequence[float]) -> Val:
    for part in parts:
        x = x - multiple * part
    return x


def _split_exp(x: Val) -> tuple[Val, Val]:
    """Return (2ⁿ, eʳ − 1) with x = n ln 2 + r, for x from −limit to limit + 1. At the ends 2ⁿ is 0 and ∞."""
    own = _format(x)
    rounder = (
        1.5 * 2**own.mantissa + own.bias
    )  # Adding it leaves n + bias, an exponent field, in the lowest bits.
    shifted = x * (1 / math.log(2)) + rounder
    r = _reduced(x, shifted - rounder, own.ln2)
    return _real(_bits(shifted) << own.mantissa), r + r * r * _horner(r, _series(x).exp)


def _exp(x: Val) -> Val:
    # Shifted for large x, so that it overflows where eˣ does and not where 2ⁿ does.
    large, limit = x > 64, _format(x).limit
    power, rest = _split_exp(large.select(x - 64, x).at_least(-limit).at_most(limit))
    return power * (rest + 1) * large.select(math.exp(64), x.like(1))


def _expm1_until_saturated(x: Val) -> Val:
    saturated = _format(x).saturated
    power, rest = _split_exp(x.at_least(-saturated).at_most(saturated))
    return power * rest + (power - 1)


def _expm1(x: Val) -> Val:
    return (x > _format(x).saturated).select(_exp(x), _expm1_until_saturated(x))


def _sigmoid(x: Val) -> Val:
    limit = _format(x).limit
    power, rest = _split_exp((-x).at_least(-limit).at_most(limit + 1))
    return 1 / (power * (rest + 1) + 1)


def _tanh(x: Val) -> Val:
    rise = _expm1_until_saturated(x + x)
    return rise / (rise + 2)


def _log(x: Val) -> Val:
    # x = 2ⁿ m with m in [√½, √2), and ln m = 2 artanh((m − 1) / (m + 1))
    own, bits = _format(x), _bits(_size(x))  # Without the sign, ln a and a power of a share this work.
    n = (bits - own.root_of_half) >> own.mantissa
    m = _real(bits - (n << own.mantissa))
    s = (m - 1) / (m + 1)
    finite = s * _horner(s * s, _series(x).log) + n.cast("sitofp", own.real) * math.log(2)
    special = (x < 0).select(math.nan, x.equals(0).select(-math.inf, x))
    return ((x > 0) & (x < math.inf)).select(finite, special)


def _log1p(x: Val) -> Val:
    # The ratio undoes the rounding of 1 + x.
    u = x + 1
    return (u.equals(1) | u.equals(math.inf)).select(x, _log(u) * (x / (u - 1)))


def _erf(x: Val) -> Val:
    # Near zero, 1 − erfc(x) would lose its digits.
    own = _series(x)
    size = _size(x).at_most(own.erf_limit)
    result = 1 - _exp(-(size * size)) * _horner(4 / (size + 2) - 1, own.erfc)
    return (size < 1).select(x * _horner(x * x, own.erf), _with_sign_of(result, x))


def _sign_bit(x: Val) -> int:
    return 1 << (8 * x.code.target.float_bytes - 1)


def _size(x: Val) -> Val:
    return _real(_bits(x) & (_sign_bit(x) - 1))


def _with_sign_of(size: Val, x: Val) -> Val:
    return _real(_bits(size) | (_bits(x) & -_sign_bit(x)))


def _round(x: Val) -> Val:
    # From this size on every float is whole, so adding that much rounds, with ties to even.
    whole = 2.0 ** _format(x).mantissa
    return (_size(x) < whole).select(_with_sign_of(_size(x) + whole - whole, x), x)


def _power(a: Val, b: Val) -> Val:
    size = _size(a).equals(1).select(1, _exp(b * _log(_size(a))))  # even where b is infinite or NaN
    whole = _round(b * 0.5).equals(b * 0.5).select(size, _with_sign_of(size, a))
    result = _round(b).equals(b).select(whole, ((a < 0) & (a > -math.inf)).select(math.nan, size))
    return b.equals(0).select(1, result)


def _shifted_sine(x: Val, half_turns: float) -> Val:
    """sin(x + half_turns · π) = (−1)ⁿ sin r, with r = x − (n − half_turns) π."""
    own, wide = _format(x), x.cast("fpext", DOUBLE)
    shifted = wide * (1 / math.pi) + half_turns + 1.5 * 2**52
    r = _reduced(wide, shifted - 1.5 * 2**52 - half_turns, own.pi).cast("fptrunc", own.real)
    r = r.at_least(-1.6).at_most(1.6)
    sign = shifted.cast("bitcast", INT).cast("trunc", own.whole) << (_sign_bit(x).bit_length() - 1)
    return _real(_bits(r * _horner(r * r, _series(x).sine)) ^ sign)


def _atan(x: Val) -> Val:
    # atan x = π/4 + atan((x − 1) / (x + 1)) = π/2 + atan(−1 / x)
    size = _size(x)
    middle, large = size > math.tan(math.pi / 8), size > 1 / math.tan(math.pi / 8)
    t = large.select(-1, middle.select(size - 1, size)) / large.select(size, middle.select(size + 1, 1))
    start = large.select(math.pi / 2, middle.select(math.pi / 4, x.like(0)))
    return _with_sign_of(start + t * _horner(t * t, _series(x).arctangent), x)


def _sqrt(x: Val) -> Val:
    return x.code.intrinsic(f"llvm.sqrt.v{x.raw.type.count}{x.code.real_name}", x.raw.type, x)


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
