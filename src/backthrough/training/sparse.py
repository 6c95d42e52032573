"""An optimiser for embeddings whose step costs as much as the batch, not as much as the vocabulary."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def rows_of(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of a weight's sparse gradient, and a view of their values."""
    gradient = weight.grad
    assert gradient is not None
    rows = gradient._indices()[0]
    # Autograd never knows that the rows are distinct, and to look is quicker than to sort them.
    if not (rows.is_cpu and ((ids := rows.numpy())[1:] > ids[:-1]).all()):
        gradient = weight.grad = gradient.coalesce()
        rows = gradient.indices()[0]
    return rows, gradient._values()


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one sum of squares a row, for `nn.Embedding(sparse=True)`.

    s += mean(g²) and w -= rate · g / √s, on the rows that the batch used. A rare word thus takes large
    steps and a common one small ones.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, floor: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "floor": floor})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state, (rows, values) = self.state[weight], rows_of(weight)
                if not state:
                    state["squares"] = weight.new_full((len(weight),), group["floor"])
                squares = state["squares"].index_select(0, rows)
                squares.add_((values * values).sum(1), alpha=1 / values.shape[1])
                state["squares"].index_copy_(0, rows, squares)
                moved = weight.index_select(0, rows).addcmul_(
                    values, squares.rsqrt_()[:, None], value=-group["lr"]
                )
                weight.index_copy_(0, rows, moved)
