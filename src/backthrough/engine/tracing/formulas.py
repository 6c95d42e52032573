"""These formulas write PyTorch's pointwise operators in ours, with the same values and gradients at the kinks.

Each takes its operator's arguments, under ATen's names, with a node in place of each tensor.
"""

import math
from collections.abc import Callable

import torch

from backthrough.engine.ir.graph import Node, Operand, Unsupported
from backthrough.engine.ir.operations import Pointwise


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if isinstance(min, Node) and isinstance(
        max, Node
    ):  # PyTorch gives no gradient to a minimum that is the maximum.
        min = min.equals(max).select(Pointwise.DETACH(min), min)
    x = x if min is None else (x < min).select(min, _unless_nan(min, x))
    return x if max is None else (x > max).select(max, _unless_nan(max, x))


def _unless_nan(bound: Operand, x: Node) -> Operand:
    if isinstance(bound, Node):
        return bound.equals(bound).select(x, math.nan)
    return math.nan if math.isnan(bound) else x


def _hardtanh(x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return (x <= min_val).select(min_val, (x >= max_val).select(max_val, x))


def _hardsigmoid(x: Node) -> Node:
    return _hardtanh(x + 3, 0, 6) * (1 / 6)


def _hardswish(x: Node) -> Node:
    inside = _abs(x) < 3
    within = inside.select(x, 0)
    return inside.select(within * (within + 3) * (1 / 6), x * (x > 0))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    linear = x * beta > threshold
    # The branch not taken gets a harmless argument, or its gradient would be 0 · ∞.
    return linear.select(x, Pointwise.LOG1P(Pointwise.EXP(linear.select(0, x * beta))) * (1 / beta))


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return (x <= 0).select(Pointwise.EXPM1((x <= 0).select(x * input_scale, 0)) * alpha, x) * scale


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * Pointwise.SIGMOID((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + Pointwise.ERF(x * math.sqrt(0.5)))


def _power(x: Operand, exponent: Operand) -> Node:
    if isinstance(x, Node) and not isinstance(exponent, Node) and 0 < abs(exponent) <= 8:
        if abs(exponent) == 0.5:
            return Pointwise.SQRT(x) if exponent > 0 else 1 / Pointwise.SQRT(x)
        if exponent < 0 and exponent == int(exponent):
            return _power(1 / x, -exponent)
        if exponent == int(exponent):
            return x if exponent == 1 else _power(x, exponent - 1) * x
    return Pointwise.POW(x, exponent)


def _divide(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Unsupported("calls div with rounding")
    return a / b


def _sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def _abs(x: Node) -> Node:
    return x * _sign(x) + 0  # The sum turns −0 into 0.


def _lerp(a: Node, b: Node, weight: Operand) -> Node:
    # Starting from the nearer end, a weight of 0 or 1 gives that end exactly.
    if not isinstance(weight, Node):
        return a + (b - a) * weight if abs(weight) < 0.5 else b + (b - a) * (weight - 1)
    near = _abs(weight) < 0.5
    return near.select(a, b) + (b - a) * (weight - (1 - near))


def _round(x: Node, decimals: int = 0) -> Node:
    if decimals:
        raise Unsupported("rounds to decimals")
    return Pointwise.ROUND(x)


def _floor(x: Node) -> Node:
    return Pointwise.ROUND(x) - (Pointwise.ROUND(x) > x)


def _nan_to_num(x: Node, nan: float, high: float, low: float) -> Node:
    return x.equals(x).select(x.equals(math.inf).select(high, x.equals(-math.inf).select(low, x)), nan)


def _sinh(x: Node) -> Node:
    # sinh x = 2 sinh(x/2) cosh(x/2) keeps its digits near zero and overflows no sooner than it must.
    return (Pointwise.EXPM1(x * 0.5) - Pointwise.EXPM1(x * -0.5)) * _cosh_of_half(x)


def _cosh_of_half(x: Node) -> Node:
    return (Pointwise.EXP(x * 0.5) + Pointwise.EXP(x * -0.5)) * 0.5


def _logaddexp(a: Node, b: Node) -> Node:
    # Two equal infinities have no difference, and an infinite one would make the chain rule's slopes NaN.
    gap = a.equals(b).select(0, _abs(a - b))
    value = Pointwise.DETACH((a < b).select(b, a) + Pointwise.LOG1P(Pointwise.EXP(-gap)))
    value = Pointwise.WITH_SLOPE(value, a, Pointwise.SIGMOID(a - b))
    return Pointwise.WITH_SLOPE(value, b, Pointwise.SIGMOID(b - a))


def _is_negative(x: Node) -> Node:
    return (x < 0).select(1, 1 / x < 0)  # −0 is negative too.


def _atan2(y: Node, x: Node) -> Node:
    angle = Pointwise.ATAN(_abs(y).equals(_abs(x)).select(y.select(1, 0), _abs(y) / _abs(x)))
    angle = _is_negative(x).select(math.pi - angle, angle)
    square = x * x + y * y
    scale = square.select(1 / square.select(square, 1), 0)  # At the origin, PyTorch passes on no gradient.
    value = Pointwise.DETACH(_is_negative(y).select(-angle, angle))
    return Pointwise.WITH_SLOPE(Pointwise.WITH_SLOPE(value, y, x * scale), x, -y * scale)


def _fill(x: Node, value: Operand = 0) -> Node:
    return value if isinstance(value, Node) else x.graph.const(value, x.width)


def _truth(x: Operand) -> Operand:
    return x.select(1, 0) if isinstance(x, Node) else bool(x)


def _extreme(a: Node, b: Node, if_less: Node, if_greater: Node) -> Node:
    # A tie shares the gradient, and NaN comes through.
    return (a < b).select(if_less, (a > b).select(if_greater, a * 0.5 + b * 0.5))


_SAME_NAME: tuple[str, ...] = (
    "sigmoid",
    "tanh",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "erf",
    "neg",
    "detach",
)
_SAME_NAME += ("sin", "cos", "atan", "with_slope")

_COMPARISONS: dict[str, Callable[..., Node]] = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: 1 - a.equals(b),
    "logical_not": lambda a: a.select(0, 1),
    "logical_and": lambda a, b: a.select(_truth(b), 0),
    "logical_or": lambda a, b: a.select(1, _truth(b)),
    "logical_xor": lambda a, b: a.select(1 - _truth(b), _truth(b)),
}


def rounded_to(dtype: torch.dtype, held_in: torch.dtype, x: Node) -> Node:
    """Round to the nearest number of a narrower type, with ties to even. The gradient passes, as in a cast."""
    limits, value = torch.finfo(dtype), Pointwise.DETACH(x)
    size, spare = _abs(value), limits.eps / torch.finfo(held_in).eps
    # Veltkamp's splitting drops the spare bits. Its product is exact, so fusing that into the sum changes nothing.
    within = value * (size > 1).select(0.5 / spare, 1)
    both = within * spare + within
    nearest = (both - (both - within)) * (size > 1).select(2 * spare, 1)
    if (least := limits.tiny * limits.eps) > torch.finfo(held_in).tiny:
        nearest = (size < limits.tiny).select(Pointwise.ROUND(value * (1 / least)) * least, nearest)
    nearest = (_abs(nearest) <= limits.max).select(nearest, value * math.inf)
    return Pointwise.WITH_SLOPE(nearest, x, 1)


def compared_in_narrow_type(name: str, x: Node, number: float, rounded: float) -> Node:
    """PyTorch rounds a number to the type of x, where −999 may be −1000. Here x may hold either, so both are ties."""
    low, high = sorted((number, rounded))
    if name in ("eq", "ne"):
        tied = (x >= low).select(x <= high, 0)
        return tied if name == "eq" else 1 - tied
    return _COMPARISONS[name](x, low if name in ("lt", "ge") else high)


# These operators give a result of type bool, which is held as 0 or 1. PyTorch adds two masks by OR.
MASK_FORMULAS: dict[str, Callable[..., Node]] = {
    **_COMPARISONS,
    **dict.fromkeys(("add", "bitwise_or", "maximum"), _COMPARISONS["logical_or"]),
    **dict.fromkeys(("mul", "bitwise_and", "minimum"), _COMPARISONS["logical_and"]),
    "bitwise_xor": _COMPARISONS["logical_xor"],
    "bitwise_not": _COMPARISONS["logical_not"],
    "isnan": lambda x: 1 - x.equals(x),
    "isinf": lambda x: x.equals(math.inf) + x.equals(-math.inf),
    "_to_copy": lambda x, **_: x.select(1, 0),
    "where": lambda condition, a, b: condition.select(a, b),
    "detach": lambda a: a,
    "masked_fill": lambda x, mask, value: mask.select(_truth(value), x),
    **dict.fromkeys(("fill", "zero"), lambda x, value=0: _fill(x, _truth(value))),
    "copy": lambda x, source, non_blocking=False: source.select(1, 0),
}

# These operators give a result in float32. A mask among their arguments counts as 0 or 1.
FORMULAS: dict[str, Callable[..., Node]] = {
    **_COMPARISONS,  # in place, as in `x.gt_(0)`
    **{name: Pointwise[name.upper()] for name in _SAME_NAME},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / Pointwise.SQRT(x),
    "pow": _power,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": _lerp,
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "where": lambda condition, a, b: condition.select(a, b),
    "abs": _abs,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "round": _round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: (x < 0).select(-_floor(-x), _floor(x)),
    "nan_to_num": _nan_to_num,
    "tan": lambda x: Pointwise.SIN(x) / Pointwise.COS(x),
    "sinh": _sinh,
    "cosh": lambda x: _cosh_of_half(x) * _cosh_of_half(x) * 2 - 1,
    "exp2": lambda x: Pointwise.POW(2, x),
    "log2": lambda x: Pointwise.LOG(x) * (1 / math.log(2)),
    "log10": lambda x: Pointwise.LOG(x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "atan2": _atan2,
    **dict.fromkeys(("fill", "zero"), _fill),
    "_neg_view": Pointwise.NEG,
    "_prelu_kernel": lambda x, slope: (x > 0).select(x, (x > 0).select(0, x) * slope),
    "maximum": lambda a, b: _extreme(a, b, b, a),
    "minimum": lambda a, b: _extreme(a, b, a, b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x: (x <= 0).select(0, x),
    "leaky_relu": lambda x, negative_slope=0.01: (x > 0).select(x, x * negative_slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
    "silu": lambda x: x * Pointwise.SIGMOID(x),
    "mish": lambda x: x * Pointwise.TANH(_softplus(x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: -_softplus(-x),
    "elu": _elu,
    "gelu": _gelu,
    "_to_copy": lambda x, **_: x,
    "copy": lambda x, source, non_blocking=False: source,
}
