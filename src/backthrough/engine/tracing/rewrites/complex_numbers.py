"""A complex tensor is held as a pair of real ones. PyTorch's gradient of it is just the pair of theirs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.contractions import EQUATIONS, WITH_BIAS
from backthrough.engine.tracing.moves import MOVES

_LINEAR = (MOVES.keys() - {"constant_pad_nd"}) | {"expand", "neg", "detach", "sum", "mean", "cumsum"}
_SQUARES = 1e-30, 1e30  # Between these, a square of a magnitude keeps its digits.


class Pair(NamedTuple):
    real: Any  # Each is a tensor, or a number if the operand was one.
    imag: Any


def _pair(value: Any) -> Pair:
    if isinstance(value, Pair):
        return value
    if not isinstance(value, Tensor):
        return Pair(value.real, value.imag)
    if not value.is_complex():
        return Pair(value, torch.zeros_like(value))
    value = value.clone()  # A lazy conjugate has no real view.
    return Pair(value.real, value.imag)


def _each(function: Callable[..., Any], *values: Any) -> Any:
    real, imag = map(function, *map(_pair, values))
    return list(map(Pair, real, imag)) if isinstance(real, list | tuple) else Pair(real, imag)


def _product(times: Callable[[Any, Any], Any], x: Any, y: Any) -> Pair:
    (a, b), (c, d) = _pair(x), _pair(y)
    return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _einsum(equation: str, *operands: Any) -> Any:
    if len(operands) > 2:
        raise Unsupported("multiplies more than two complex tensors in one einsum")
    contract = partial(torch.einsum, equation)
    return _product(contract, *operands) if len(operands) == 2 else _each(contract, *operands)


def _mul(x: Any, y: Any) -> Pair:
    return _product(lambda a, b: a * b, x, y)


def _add(x: Any, y: Any, alpha: complex = 1) -> Any:
    return _each(lambda a, b: a + b, x, y if alpha == 1 else _mul(y, alpha))


def _biased(equation: str, bias: Any, x: Any, y: Any, beta: complex = 1, alpha: complex = 1) -> Any:
    if beta != 1:
        raise Unsupported("scales a complex bias")
    return _add(bias, _einsum(equation, x, y), alpha)


def _square(x: Any, zero: bool = False) -> Any:
    a, b = _pair(x)
    square, (low, high) = a * a + b * b, _SQUARES
    if isinstance(square, Tensor):
        holds = (square > low) & (square < high)
        require(
            holds | (a == 0) & (b == 0) if zero else holds,
            "meets a complex number too large or small to square",
        )
    elif not low < square < high:
        raise Unsupported("divides by a complex number too large or small to square")
    return square


def _div(x: Any, y: Any) -> Pair:
    (c, d), square = _pair(y), _square(y)
    return _mul(x, Pair(c / square, -d / square))


def _abs(x: Any) -> Tensor:
    square = _square(x, zero=True)  # At zero, PyTorch passes on no gradient.
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _checked_polar(size: Tensor, angle: Tensor) -> Pair:
    require(
        size > 0, "calls polar with a magnitude that is not positive"
    )  # PyTorch's slope there is another.
    return _polar(size, angle)


def _exp(x: Pair) -> Pair:
    require(x.real < 88, "takes the exponential of a complex number that overflows")
    return _polar(x.real.exp(), x.imag)


def _cast(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if dtype is None or dtype.is_complex:
        return _each(lambda part: part.to(dtype.to_real()) if dtype else part, x)
    raise Unsupported("casts a complex number to a real type")


def _joined(join: Callable[..., Tensor], parts: list[Any], dim: int = 0) -> Any:
    return _each(lambda *each: join(each, dim), *parts)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: partial(_einsum, equation) for name, equation in EQUATIONS.items()},
    **{name: partial(_biased, EQUATIONS[product]) for name, product in WITH_BIAS.items()},
    "einsum": _einsum,
    "add": _add,
    "sub": lambda x, y, alpha=1: _each(lambda a, b: a - b, x, y if alpha == 1 else _mul(y, alpha)),
    "rsub": lambda x, y, alpha=1: _add(y, x, -alpha),
    "mul": _mul,
    "div": _div,
    "reciprocal": partial(_div, 1),
    "abs": _abs,
    "angle": lambda x: torch.atan2(x.imag, x.real),
    "exp": _exp,
    "polar": _checked_polar,
    "complex": lambda real, imag: Pair(*torch.broadcast_tensors(real, imag)),
    "view_as_real": lambda x: torch.stack(x, -1),
    "view_as_complex": lambda x: Pair(*x.unbind(-1)),
    **dict.fromkeys(("_conj", "conj_physical", "_conj_physical"), lambda x: Pair(x.real, -x.imag)),
    "where": lambda condition, x, y: _each(partial(torch.where, condition), x, y),
    "cat": partial(_joined, torch.cat),
    "stack": partial(_joined, torch.stack),
    "_to_copy": _cast,
}


def formula_for(name: str, op: Any, in_place: bool) -> Callable[..., Any] | None:
    if name not in _LINEAR or in_place or op is torch.ops.aten.view.dtype:
        return _FORMULAS.get(name)

    def on_each_part(x: Any, *args: Any, **options: Any) -> Any:
        if options.get("dtype"):
            raise Unsupported(f"changes the type of a complex tensor in {name}")
        move = Tensor.reshape if name in ("view", "_unsafe_view") else op  # A part has strides of its own.
        return _each(lambda part: move(part, *args, **options), x)

    return on_each_part
