"""These optimisers cost little beside a small network's update.

PyTorch's own import its compiler, which takes seconds, and sort their tensors at every step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor


class Optimiser(ABC):
    def __init__(self, weights: Iterable[Tensor], rate: float) -> None:
        self.weights, self.rate = [weight for weight in weights if weight.requires_grad], rate

    def gradients(self) -> list[Tensor]:
        """Give the values of the gradients, which the caller may scale in place before `step`."""
        return [gradient for weight in self.weights if (gradient := weight.grad) is not None]

    @abstractmethod
    def step(self, pace: float) -> None:
        """Move the weights at `pace` times the rate. PyTorch's gradient mode must be off."""


class AdamW(Optimiser):
    """This is `torch.optim.AdamW(fused=True)` to the bit, for weights of one type on one device."""

    def __init__(self, weights: Iterable[Tensor], rate: float, weight_decay: float) -> None:
        super().__init__(weights, rate)
        self.weight_decay = weight_decay
        # One addition counts a step for every weight.
        self.counts = torch.zeros(len(self.weights), device=self.weights[0].device if self.weights else None)
        self.states = [
            (weight, torch.zeros_like(weight), torch.zeros_like(weight), count)
            for weight, count in zip(self.weights, self.counts, strict=True)
        ]

    def step(self, pace: float) -> None:
        if not (
            used := [(*each, gradient) for each in self.states if (gradient := each[0].grad) is not None]
        ):
            return
        weights, means, squares, counts, gradients = zip(*used, strict=True)
        torch._foreach_add_([self.counts] if len(used) == len(self.states) else counts, 1)
        torch._fused_adamw_(
            weights,
            gradients,
            means,
            squares,
            [],
            counts,
            lr=self.rate * pace,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class RowAdagrad(Optimiser):
    """This is Adagrad with one sum of squares a row, for `nn.Embedding(sparse=True)`.

    s += mean(g²) and w -= rate · g / √s, on the rows that the batch used. A rare word thus takes large
    steps and a common one small ones, and a step costs as much as the batch, not as much as the vocabulary.
    """

    def __init__(self, table: Tensor, rate: float, floor: float = 1e-10) -> None:
        super().__init__([table], rate)
        self.table, self.squares = table, table.new_full((len(table),), floor)

    def gradients(self) -> list[Tensor]:
        return [] if self.table.grad is None else [self._rows()[1]]

    def step(self, pace: float) -> None:
        if self.table.grad is None:
            return
        rows, values = self._rows()
        squares = self.squares.index_select(0, rows).add_((values * values).sum(1), alpha=1 / values.shape[1])
        self.squares.index_copy_(0, rows, squares)
        moved = self.table.index_select(0, rows)
        moved.addcmul_(values, squares.rsqrt_()[:, None], value=-self.rate * pace)
        self.table.index_copy_(0, rows, moved)

    def _rows(self) -> tuple[Tensor, Tensor]:
        """Return the distinct rows of the sparse gradient, and a view of their values."""
        gradient = self.table.grad
        assert gradient is not None
        rows = gradient._indices()[0]
        # Autograd never knows that the rows are distinct, and to look is quicker than to sort them.
        if not (gradient.is_coalesced() or (rows.is_cpu and ((ids := rows.numpy())[1:] > ids[:-1]).all())):
            gradient = self.table.grad = gradient.coalesce()
            rows = gradient.indices()[0]
        return rows, gradient._values()
