"""The minimal GRU (Feng et al. 2024, "Were RNNs all we needed?")."""

import torch
from torch import Tensor, nn

from backthrough.cells.base import Cell


class MinGRU(Cell):
    """A GRU whose gate and candidate read the input alone. The weights start as `nn.Linear` draws them."""

    def __init__(self, input_size: int, hidden_size: int, *, bias: bool = True) -> None:
        super().__init__(input_size, hidden_size)
        self.from_x = nn.Linear(input_size, 2 * hidden_size, bias)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, new = self.from_x(x).chunk(2, dim=-1)
        z = self.gate("z", torch.sigmoid(z))
        return (1 - z) * h + z * self.candidate(new)
