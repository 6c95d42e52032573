"""An integer is held as a float. That is exact below 2²⁴, or 2⁵³ in float64, so what could pass that is checked."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.nest import Nest
from backthrough.engine.tracing.calls import Call, Ref
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.formulas import FORMULAS
from backthrough.engine.tracing.reductions import REDUCTIONS

INTEGERS = frozenset({torch.int32, torch.int64})
BOUNDS = {torch.float32: 2**24, torch.float64: 2**53}

CASTS = ("_to_copy", "copy")
SUMS = ("sum", "cumsum")
ARITHMETIC = ("add", "sub", "rsub", "mul")
_CHOICES = ("abs", "sign", "relu", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "where")
_CHOICES_TOO = ("neg", "masked_fill", "fill", "zero", "detach")


def _whole(formula: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *args, **options: formula(*args, **options) + 0  # The sum turns −0 into 0.


def _cast(name: str) -> Callable[..., Node]:
    return _whole(lambda *args, **options: FORMULAS["trunc"](FORMULAS[name](*args, **options)))


INTEGER_FORMULAS = {name: _whole(FORMULAS[name]) for name in (*ARITHMETIC, *_CHOICES, *_CHOICES_TOO)}
INTEGER_FORMULAS |= {name: _cast(name) for name in CASTS}
# Below the bound, rounding never carries a quotient past a whole number. Flooring is a formula over this.
INTEGER_FORMULAS["div"] = _whole(lambda a, b, rounding_mode: FORMULAS["trunc"](a / b))
INTEGER_REDUCTIONS = {name: REDUCTIONS[name] for name in (*SUMS, "amax", "amin", "max", "min")}


def bound_for(dtype: torch.dtype, refs: Iterable[Ref]) -> int:
    """An int32 among the step's tensors lowers the bound to where PyTorch would wrap it round."""
    return min(BOUNDS[dtype], 2**31) if any(ref.dtype is torch.int32 for ref in refs) else BOUNDS[dtype]


def too_large(bound: int) -> str:
    return f"meets an integer of {bound:,} or more, which the kernels cannot hold exactly"


def require_exact(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype in INTEGERS:
        require(tensor.double().abs() < BOUNDS[dtype], too_large(BOUNDS[dtype]))


def size_of(node: Node) -> Node:
    return FORMULAS["abs"](node)


def size_of_sums(terms: Node) -> Node:
    """No partial sum is larger than this, in whatever order it is taken."""
    return terms.graph.scatter(1, [(size_of(terms), Nest.of(0, [(terms.width, 0)]))])


def can_grow(call: Call) -> bool:
    return call.name in (*ARITHMETIC, "div") or (
        call.name in CASTS and call.reads[-1].dtype.is_floating_point
    )


def refuse_inexact(call: Call, bound: int) -> None:
    """Refuse a call with an integer result that rounds an operand, or makes a value that no check would see."""
    if call.name in CASTS:
        return
    numbers: Sequence[Any] = call.args[2:] if call.name == "constant_pad_nd" else ()
    if call.name in INTEGER_FORMULAS:
        numbers = [arg for arg in call.args if arg is not None and not isinstance(arg, Ref)]
    scaled = call.kwargs.get("alpha", 1) != 1 or (call.name in ARITHMETIC and len(call.args) > 2)
    if scaled or any(read.dtype.is_floating_point for read in call.reads):
        raise Unsupported(f"rounds or scales an integer in {call.name}")
    if not all(abs(number) < bound and number == int(number) for number in numbers):
        raise Unsupported(too_large(bound))


def needs_exact(call: Call) -> bool:
    """Say whether a call makes or compares integers, and so needs them exact."""
    types = {ref.dtype for ref in call.reads}
    if call.results[0].dtype is torch.bool:
        return not types <= {torch.bool} and not any(dtype.is_floating_point for dtype in types)
    return not call.results[0].dtype.is_floating_point
