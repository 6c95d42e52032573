"""PyTorch's own code for these functions reads the data, or draws from it. So a step is recorded with ours.

A draw becomes noise that is free of the data, and a formula. The noise is what PyTorch draws within that function, so
a seed gives the plain loop's numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.rewrites.choices import hits

INVALID = "gives a distribution a value outside its range"


def _is_all_true(holds: Tensor) -> Tensor:
    """Every distribution checks its arguments with this, and raises if it is false."""
    require(holds, INVALID)
    return holds.new_ones(())


def _bernoulli(p: Tensor, generator: torch.Generator | None = None) -> Tensor:
    require((p >= 0) & (p <= 1), INVALID)
    return (p.new_empty(p.shape).uniform_(generator=generator) < p).to(p.dtype)


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, generator: torch.Generator | None = None
) -> Tensor:
    if num_samples != 1 or input.dim() not in (1, 2):
        raise Unsupported("draws more than one sample with multinomial")
    p = input.detach()
    require((p >= 0) & (p < math.inf), INVALID)
    require(p.amax(-1) > 0, INVALID)
    return (p / torch.empty_like(p).exponential_(generator=generator)).argmax(-1, keepdim=True)


def _normal(mean: Any, std: Any = 1.0, generator: torch.Generator | None = None) -> Tensor:
    like = torch.broadcast_tensors(*(each for each in (mean, std) if isinstance(each, Tensor)))[0]
    noise = like.new_empty(like.shape)
    if not isinstance(std, Tensor):
        shifted: Tensor = noise.normal_(0, std, generator=generator) + mean.detach()
        return shifted
    require(std >= 0, INVALID)
    return torch.detach(noise.normal_(generator=generator) * std + mean)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype is not torch.int64:
        raise Unsupported("calls one_hot without num_classes, or on another type than int64")
    return hits(tensor, num_classes).long()


DRAWS: dict[Any, Callable[..., Tensor]] = {
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.normal: _normal,
}
# These are left to PyTorch where no argument varies.
READS: dict[str, Callable[..., Tensor]] = {"_is_all_true": _is_all_true, "one_hot": _one_hot}
