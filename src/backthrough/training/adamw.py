"""A small network's update is over before PyTorch's AdamW has sorted its tensors, so this one does not sort them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class AdamW(torch.optim.Optimizer):
    """This is `torch.optim.AdamW(fused=True)` to the bit, for weights of one type on one device."""

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, weight_decay: float = 0.01) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            means, squares, steps = zip(*map(self._state_of, weights), strict=True)
            torch._foreach_add_(steps, 1)
            with torch.no_grad():
                torch._fused_adamw_(
                    weights,
                    [weight.grad for weight in weights],
                    means,
                    squares,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=group["weight_decay"],
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )

    def _state_of(self, weight: Tensor) -> Iterable[Tensor]:
        if not (state := self.state[weight]):
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            state["step"] = weight.new_zeros((), dtype=torch.float32)
        values: Iterable[Tensor] = state.values()
        return values
