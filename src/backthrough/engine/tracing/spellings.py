"""PyTorch's own code for these functions reads the data, draws from it or is sparse. So a step is recorded with ours.

A draw becomes noise that is free of the data, and a formula. The noise is what PyTorch draws within that function, so
a seed gives the plain loop's numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.calls import replaced
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.rewrites.choices import hits

INVALID = "gives a distribution a value outside its range"
_MOST_IN_SPARSE = 1 << 18  # Past this, PyTorch's sparse product is the faster.


def _is_all_true(holds: Tensor) -> Tensor:
    """Every distribution checks its arguments with this, and raises if it is false."""
    require(holds, INVALID)
    return holds.new_ones(())


def _bernoulli(p: Tensor, generator: torch.Generator | None = None) -> Tensor:
    require((p >= 0) & (p <= 1), INVALID)
    noise = p.new_empty(p.shape, dtype=torch.promote_types(p.dtype, torch.float32))
    return (noise.uniform_(generator=generator) < p).to(p.dtype)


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


def with_dense_weight(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Multiply by a small sparse matrix as by a dense one, whose zeros differ only where they meet an infinity."""

    def dense(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            return tensor
        if tensor.requires_grad or tensor.numel() > _MOST_IN_SPARSE:
            raise Unsupported(f"has a sparse weight that is trained, or has over {_MOST_IN_SPARSE:,} places")
        return tensor.to_dense()

    product = torch.mm if func.__name__ == "_sparse_mm" else func
    result = product(*replaced(args, Tensor, dense), **kwargs)
    require(result == result, "multiplies a sparse weight by a number that is not finite")
    return result


PRODUCTS = {"matmul", "mm", "mv", "linear", "_sparse_mm"}
DRAWS: dict[Any, Callable[..., Tensor]] = {
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.normal: _normal,
}
# These are left to PyTorch where no argument varies.
READS: dict[str, Callable[..., Tensor]] = {"_is_all_true": _is_all_true, "one_hot": _one_hot}
