"""Each rule gives the gradients of a pointwise operation's arguments, or None, from the gradient g of its result y."""

import math
from collections.abc import Callable

from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Pointwise


def _power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    # The slope in a is b·aᵇ⁻¹, which y / a cannot give at zero or infinity. At a = 0, PyTorch takes that in b as zero.
    in_a = b.equals(0).select(0, g * (b * Pointwise.POW(a, b - 1)))
    return in_a, g * a.equals(0).select(b >= 0, 0).select(0, y * Pointwise.LOG(a))


CHAIN_RULES: dict[Pointwise, Callable[..., tuple[Node | None, ...]]] = {
    Pointwise.ADD: lambda g, y, a, b: (g, g),
    Pointwise.SUB: lambda g, y, a, b: (g, -g),
    Pointwise.MUL: lambda g, y, a, b: (g * b, g * a),
    Pointwise.NEG: lambda g, y, a: (-g,),
    Pointwise.DETACH: lambda g, y, a: (None,),
    Pointwise.LESS: lambda g, y, a, b: (None, None),
    Pointwise.AT_MOST: lambda g, y, a, b: (None, None),
    Pointwise.EQUAL: lambda g, y, a, b: (None, None),
    Pointwise.ROUND: lambda g, y, a: (None,),
    Pointwise.WITH_SLOPE: lambda g, y, value, x, slope: (g, g * slope, None),
    Pointwise.SELECT: lambda g, y, c, a, b: (None, c.select(g, 0), c.select(0, g)),
    Pointwise.DIV: lambda g, y, a, b: (g / b, -(g / b) * y),
    Pointwise.SQRT: lambda g, y, a: (g / (2 * y),),
    Pointwise.SIGMOID: lambda g, y, a: (g * (y * (1 - y)),),
    Pointwise.TANH: lambda g, y, a: (g * (1 - y * y),),
    Pointwise.EXP: lambda g, y, a: (g * y,),
    Pointwise.EXPM1: lambda g, y, a: (g * Pointwise.EXP(a),),
    Pointwise.LOG: lambda g, y, a: (g / a,),
    Pointwise.LOG1P: lambda g, y, a: (g / (1 + a),),
    Pointwise.POW: _power,
    Pointwise.SIN: lambda g, y, a: (g * Pointwise.COS(a),),
    Pointwise.COS: lambda g, y, a: (-g * Pointwise.SIN(a),),
    Pointwise.ATAN: lambda g, y, a: (g / (1 + a * a),),
    Pointwise.ERF: lambda g, y, a: (g * Pointwise.EXP(-(a * a)) * (2 / math.sqrt(math.pi)),),
}
assert CHAIN_RULES.keys() == set(Pointwise), "Every pointwise operation needs a chain rule."
