"""Pointwise operations as C. The common activations have no call and no branch, so that loops over them vectorise."""

import math
from collections.abc import Collection

import numpy as np

from backthrough.engine.ir.operations import Pointwise


def _expressions(real: str, suffix: str) -> dict[Pointwise, str]:
    library = "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "atan", "erf", "tanh"
    return {getattr(Pointwise, name.upper()): name + suffix + "({})" for name in library} | {
        Pointwise.ADD: "{} + {}",
        Pointwise.SUB: "{} - {}",
        Pointwise.MUL: "{} * {}",
        Pointwise.DIV: "{} / {}",
        Pointwise.NEG: "-({})",
        Pointwise.DETACH: "{}",
        Pointwise.WITH_SLOPE: "{}",
        Pointwise.LESS: f"({real})({{}} < {{}})",
        Pointwise.AT_MOST: f"({real})({{}} <= {{}})",
        Pointwise.EQUAL: f"({real})({{}} == {{}})",
        Pointwise.SELECT: "{} != 0 ? {} : {}",
        Pointwise.SIGMOID: "1 / (1 + exp(-({})))",
        Pointwise.ROUND: "rint" + suffix + "({})",
        Pointwise.POW: "pow" + suffix + "({}, {})",
    }


_OWN = {
    Pointwise.SELECT: "$_choose({}, {}, {})",
    Pointwise.SIGMOID: "$_sigmoid({})",
    Pointwise.TANH: "$_tanh({})",
}
EXPRESSIONS = {"float": _expressions("float", "f") | _OWN, "double": _expressions("double", "")}

# Each helper comes after those that it uses. `$` stands for the file's name.
_HELPERS = {
    "$_table": """\
#ifdef __GNUC__
#define $_table static const __attribute__((aligned(32)))
#else
#define $_table static const
#endif
""",
    "$_inline": """\
#ifdef __GNUC__
#define $_inline static inline __attribute__((always_inline))
#else
#define $_inline static inline
#endif
""",
    "$_bits": """\
/* The bits of a float. An int of 16 bits cannot hold them. */
#if defined(__SIZEOF_INT__) && __SIZEOF_INT__ < 4
typedef unsigned long $_word;
typedef long $_whole;
#else
typedef unsigned $_word;
typedef int $_whole;
#endif
typedef char $_word_is_a_float[sizeof($_word) == sizeof(float) ? 1 : -1];
typedef union { float number; $_word word; $_whole whole; } $_bits;
""",
    "$_choose": """\
$_inline float $_choose(float mask, float a, float b)
{
    $_bits x, y;
    const $_word all = mask != 0.0f ? ~($_word)0 : 0;
    x.number = a;
    y.number = b;
    x.word = (x.word & all) | (y.word & ~all);
    return x.number;
}
""",
    "$_exp": """\
/* exp(x) = power (even + odd) / (even - odd), by Pade's approximation of exp(r) with x = n ln 2 + r. */
typedef struct { float power, even, odd; } $_ratio;

$_inline $_ratio $_exp(float x, float limit)
{
    $_bits shifted;
    $_ratio e;
    float r, square;
    x = fabsf(x) > limit ? copysignf(limit, x) : x;
    shifted.number = x * 1.44269504f + 12583039.0f; /* The lowest bits are now n + 127. */
    r = x - (float)(shifted.whole - 0x4B40007F) * 0.693147181f;
    shifted.word <<= 23;
    square = (r + 1e-10f) * (r + 1e-10f); /* The shift keeps it from becoming denormal. */
    e.power = shifted.number;
    e.even = 1.0f + square * 0.1f;
    e.odd = r * (0.5f + square * 0.00833333333f);
    return e;
}
""",
    "$_sigmoid": """\
$_inline float $_sigmoid(float x)
{
    const $_ratio e = $_exp(-x, 87.0f);
    return (e.even - e.odd) / ((e.power + 1.0f) * e.even + (e.power - 1.0f) * e.odd);
}
""",
    "$_tanh": """\
$_inline float $_tanh(float x)
{
    const $_ratio e = $_exp(x + x, 20.0f);
    const float less = e.power - 1.0f, more = e.power + 1.0f;
    return (less * e.even + more * e.odd) / (more * e.even + less * e.odd);
}
""",
    "$_settled": """\
/* A state that fades ends at zero. On the way it would become denormal, which many processors find slow. */
$_inline float $_settled(float x)
{
    return fabsf(x) < 1e-30f ? 0.0f : x;
}
""",
}


def helpers(code: str) -> Collection[str]:
    """List the definitions that this code needs."""
    found: list[str] = []
    for name, definition in reversed(_HELPERS.items()):
        if any(name in each for each in (code, *found)):
            found.append(definition)
    return found[::-1]


def literal(value: float, real: str) -> str:
    """Write a number with the fewest digits that give it back."""
    with np.errstate(over="ignore"):
        number = np.float32(value) if real == "float" else np.float64(value)
    if math.isfinite(number):
        return str(number) + "f" * (real == "float")
    return "(double)" * (real != "float") + (
        "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    )
