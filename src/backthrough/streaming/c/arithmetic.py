"""Pointwise operations as C. The common activations have no call and no branch, so that loops over them vectorise."""

import math
from collections.abc import Collection

import numpy as np

from backthrough.engine.ir.operations import Pointwise

EXPRESSIONS = {
    Pointwise.ADD: "{} + {}",
    Pointwise.SUB: "{} - {}",
    Pointwise.MUL: "{} * {}",
    Pointwise.DIV: "{} / {}",
    Pointwise.NEG: "-({})",
    Pointwise.DETACH: "{}",
    Pointwise.WITH_SLOPE: "{}",
    Pointwise.LESS: "(float)({} < {})",
    Pointwise.AT_MOST: "(float)({} <= {})",
    Pointwise.EQUAL: "(float)({} == {})",
    Pointwise.SELECT: "$_choose({}, {}, {})",
    Pointwise.SIGMOID: "$_sigmoid({})",
    Pointwise.TANH: "$_tanh({})",
    Pointwise.ROUND: "rintf({})",
    Pointwise.POW: "powf({}, {})",
} | {
    getattr(Pointwise, name.upper()): f"{name}f({{}})"
    for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "atan", "erf")
}

SMALLEST_STATE = 1e-30

# Each helper comes after those that it uses. `$` stands for the file's name.
_HELPERS = {
    "$_bits": """\
/* The bits of a float. An int of 16 bits cannot hold them. */
#if defined(__SIZEOF_INT__) && __SIZEOF_INT__ < 4
typedef unsigned long $_word;
#else
typedef unsigned $_word;
#endif
typedef char $_word_is_a_float[sizeof($_word) == sizeof(float) ? 1 : -1];
typedef union { float number; $_word word; } $_bits;
""",
    "$_choose": """\
static inline float $_choose(float mask, float a, float b)
{
    $_bits x, y;
    const $_word all = mask != 0.0f ? ~($_word)0 : 0;
    x.number = a;
    y.number = b;
    x.word = (x.word & all) | (y.word & ~all);
    return x.number;
}
""",
    "$_expm1": """\
/* This is exp(x) - 1 + one, after x is held within the limit. With x = n ln 2 + r, exp(x) = 2^n (1 + r p(r)). */
static inline float $_expm1(float x, float limit, float one)
{
    $_bits power;
    float n, r, p;
    x = fabsf(x) > limit ? copysignf(limit, x) : x;
    power.number = x * 1.44269504f + 12583039.0f; /* The lowest bits are now n + 127. */
    n = (float)((int)(power.word & 255u) - 127);
    power.word <<= 23;
    r = x - n * 0.693359375f + n * 2.12194440e-4f;
    p = 1.0f + r * (0.5f + r * (0.16666573f + r * (0.04166655f + r * (0.008363767f + r * 0.0013926919f))));
    return power.number * r * p + (power.number - (1.0f - one));
}
""",
    "$_sigmoid": """\
static inline float $_sigmoid(float x)
{
    return 1.0f / $_expm1(-x, 87.0f, 2.0f);
}
""",
    "$_tanh": """\
static inline float $_tanh(float x)
{
    const float rise = $_expm1(x + x, 20.0f, 0.0f);
    return rise / (rise + 2.0f);
}
""",
    "$_larger": """\
static inline float $_larger(float a, float b)
{
    return a > b || a != a ? a : b;
}
""",
    "$_settled": f"""\
/* A state that fades ends at zero. On the way it would become denormal, which many processors find slow. */
static inline float $_settled(float x)
{{
    return fabsf(x) < {SMALLEST_STATE}f ? 0.0f : x;
}}
""",
}


def helpers(code: str) -> Collection[str]:
    """List the definitions that this code needs."""
    found: list[str] = []
    for name, definition in reversed(_HELPERS.items()):
        if any(name in each for each in (code, *found)):
            found.append(definition)
    return found[::-1]


def literal(value: float) -> str:
    """Write a float with the fewest digits that give it back."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if math.isnan(single):
        return "NAN"
    if math.isinf(single):
        return "INFINITY" if single > 0 else "-INFINITY"
    return f"{single!s}f"
