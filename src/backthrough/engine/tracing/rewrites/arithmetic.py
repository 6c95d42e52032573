"""These formulas give remainders, products along an axis, and the gamma function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require

_TURNS = 2**11  # A quotient of so many bits, times half of a divisor's, is exact.
_SHIFT = 6  # From here on, Stirling's series is good to ten digits and more.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _whole_quotient(a: Tensor, b: Tensor | int, floor: bool) -> Tensor:
    if isinstance(b, Tensor):
        require(b != 0, "divides an integer by zero")
        b = torch.where(b == 0, 1, b)
    quotient = torch.div(a, b, rounding_mode="trunc")
    return quotient - ((a != quotient * b) & ((a < 0) != (b < 0))).to(quotient.dtype) if floor else quotient


def _floor_divide(a: Tensor, b: Tensor | int, **_: Any) -> Tensor:
    if torch.result_type(a, b).is_floating_point:
        raise Unsupported("divides floats with rounding")
    return _whole_quotient(a, b, floor=True)


def _fmod(a: Tensor, b: Any) -> Tensor:
    if not torch.result_type(a, b).is_floating_point:
        return torch.sub(a, _whole_quotient(a, b, floor=False) * b)
    if isinstance(b, Tensor) or not 1e-30 < abs(b) < 1e30 or a.dtype not in (torch.float32, torch.float64):
        raise Unsupported("takes a remainder of floats by something other than a plain number")
    # The divisor is cut in two, so that each product is exact and the remainder has every digit.
    b = abs(float(np.float32(b)) if a.dtype is torch.float32 else b)
    fraction, exponent = math.frexp(b)
    bits = 12 if a.dtype is torch.float32 else 26
    high = math.ldexp(math.floor(math.ldexp(fraction, bits)), exponent - bits)
    size = a.abs().detach()
    turns = (size / b).floor()
    require(
        turns < (2**23 if fraction == 0.5 else _TURNS), "takes a remainder of a number far above its divisor"
    )
    rest = size - turns * high - turns * (b - high)
    rest = torch.where(rest < 0, rest + b, rest)
    return torch.where(a < 0, -rest, rest) + (a - a.detach())


def _remainder(a: Any, b: Any) -> Tensor:
    if not isinstance(a, Tensor):
        raise Unsupported("takes the remainder of a number by a tensor")
    rest = _fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    # Multiplying copies that are shifted by 1, 2, 4 and so on divides nothing, so a zero keeps its gradient.
    x = _widened(x, dtype).movedim(dim, -1)
    for power in range((x.shape[-1] - 1).bit_length()):
        x = x * pad(x, (1 << power, -(1 << power)), value=1)
    return _finite(x).movedim(-1, dim)


def _prod(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = _widened(x, dtype)
    x = x.flatten() if dim is None else x.movedim(dim, -1)
    while (size := x.shape[-1]) > 1:
        x = x[..., : (size + 1) // 2] * pad(x[..., (size + 1) // 2 :], (0, size % 2), value=1)
    return _finite(x)


def _widened(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _finite(product: Tensor) -> Tensor:
    require(product.abs() < math.inf, "meets a product that is not finite, which depends on its order")
    return product


def _shifted(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return where x is small, x there and 1 elsewhere, and an argument that is large enough for the series."""
    require((x > 0) & (x < math.inf), "takes lgamma or digamma of a number that is not positive and finite")
    small = x < _SHIFT
    return small, torch.where(small, x, 1), torch.where(small, x + _SHIFT, x)


def _series(z: Tensor, terms: list[float]) -> Tensor:
    """Add up terms[k] / z²ᵏ."""
    step = z.reciprocal().square()
    total = step * terms[-1]
    for term in terms[-2:0:-1]:
        total = (total + term) * step
    return total + terms[0]


def _lgamma(x: Tensor) -> Tensor:
    # ln Γ(x) = ln Γ(x + n) − ln x(x + 1)…(x + n − 1). Dividing each factor by x + n leaves less to cancel.
    small, low, z = _shifted(x)
    rising = math.prod([(low + k) / (low + _SHIFT) for k in range(1, _SHIFT)], start=low / (low + _SHIFT))
    series = _series(z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    value = (x - 0.5) * z.log() - z + (0.5 * math.log(2 * math.pi) + series)
    return value - torch.where(small, rising.log(), 0)


def _digamma(x: Tensor) -> Tensor:
    small, low, z = _shifted(x)
    series = _series(z, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) / z / z
    steps = sum([1 / (low + k) for k in range(1, _SHIFT)], start=1 / low)
    return z.log() - 0.5 / z - series - torch.where(small, steps, 0)


def _xlogy(x: Any, y: Any) -> Tensor:
    if not isinstance(y, Tensor):
        raise Unsupported("calls xlogy on a number")
    require((y > 0) & (y < math.inf) | (y == 0) & (x == 0), "calls xlogy outside its domain")
    product: Tensor = x * torch.where(y == 0, 1, y).log()
    return product


REWRITES: dict[str, Callable[..., Any]] = {
    "div": _floor_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "cumprod": _cumprod,
    "prod": _prod,
    "lgamma": _lgamma,
    "digamma": _digamma,
    "xlogy": _xlogy,
}
