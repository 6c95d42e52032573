"""These formulas give small convolutions, batch normalisation in evaluation, and the common losses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.rewrites.choices import hits, picked

_MOST_TERMS = 1 << 19  # Past this, for the whole batch, PyTorch's convolutions are the faster.
_NONE, _MEAN = 0, 1  # These are ATen's codes for a loss's reduction.

Sizes = Sequence[int]


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes, *rest: Any
) -> Tensor:
    (transposed, _, groups), axes = rest, x.dim() - 2
    stride, padding, dilation = ([*each] * (axes // len(each)) for each in (stride, padding, dilation))
    if transposed or axes > 2:
        raise Unsupported("has a convolution that is transposed, or in three dimensions")
    windows = pad(x, [side for size in reversed(padding) for side in (size, size)])
    for axis, size in enumerate(weight.shape[2:]):
        reach = (size - 1) * dilation[axis] + 1
        windows = windows.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
    if len(x) * weight.numel() * math.prod(windows.shape[2 : 2 + axes]) > _MOST_TERMS:
        raise Unsupported(f"has a convolution of over {_MOST_TERMS:,} terms, for which PyTorch is the faster")
    at, within = "xy"[:axes], "uv"[:axes]
    grouped = windows.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    y = torch.einsum(f"bgi{at}{within},goi{within}->bgo{at}", *grouped).flatten(1, 2)
    # Whether the padding times an infinity is NaN depends on the routine that PyTorch picks.
    require(y == y, "meets a NaN in a convolution")
    return y if bias is None else y + bias[(..., *[None] * axes)]


def _batch_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    (mean, variance, _, eps), along = rest, (..., *[None] * (x.dim() - 2))
    scale = (variance.detach() + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    shift = -mean.detach() * scale if bias is None else bias - mean.detach() * scale
    return torch.addcmul(shift[along], x, scale[along])


def _reduced(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _huber(x: Tensor, y: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    near = (x - y).abs() < delta
    inside = torch.where(near, x - y, 0)
    return _reduced(
        torch.where(near, 0.5 * inside * inside, delta * ((x - y).abs() - 0.5 * delta)), reduction
    )


def _smooth_l1(x: Tensor, y: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    return _huber(x, y, reduction, beta) / beta if beta else _reduced((x - y).abs(), reduction)


def _binary(p: Tensor, y: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    # Closer to 0 or 1, PyTorch clips the loss and its slope, each in its own way.
    require((p * (1 - p) > 1e-12) & (y >= 0) & (y <= 1), "meets a probability that is not between 0 and 1")
    return _reduced(
        (y - 1) * (-p).log1p() - y * p.log(), reduction, None if weight is None else weight.detach()
    )


def _binary_with_logits(
    x: Tensor, y: Tensor, weight: Tensor | None = None, positive: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    log_p = logsigmoid(x) if positive is None else logsigmoid(x) * ((positive.detach() - 1) * y + 1)
    return _reduced((1 - y) * x - log_p, reduction, None if weight is None else weight.detach())


def _nll(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Tensor:
    target = target.reshape(x.shape[:-1])
    counted = target != ignored
    chosen = hits(target * counted, x.shape[-1]) & counted[..., None]
    shares = counted.to(x.dtype) if weight is None else picked(chosen, weight.detach())
    losses = -picked(chosen, x) * shares
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    require(shares.sum() != 0, "takes the mean loss of no targets")
    return losses.sum() / shares.sum()


REWRITES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "mse_loss": lambda x, y, reduction=_MEAN: _reduced((x - y).square(), reduction),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": _binary_with_logits,
    "nll_loss_forward": _nll,
}
