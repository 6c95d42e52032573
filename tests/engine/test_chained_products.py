"""A product that reads another waits for it, whichever way the weights are read and however many threads share them."""

import pytest
import torch
from layer_checks import assert_scan_matches, guarded
from torch import nn


class Chained(nn.Module):
    def __init__(self, inputs, hidden, rank):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, rank), nn.Linear(rank, hidden)
        self.down, self.up = nn.Linear(hidden, rank, bias=False), nn.Linear(rank, hidden)

    def forward(self, h, x):
        h = torch.tanh(self.up(self.down(h)) + self.second(self.first(x)))
        return h, h


@pytest.mark.parametrize(
    ("inputs", "hidden", "rank"),
    [(8, 128, 32), (128, 64, 64), pytest.param(128, 512, 256, marks=pytest.mark.slow)],
)
def test_layers_with_nothing_between_them_match_float64(inputs, hidden, rank):
    torch.manual_seed(0)
    with guarded():
        assert_scan_matches(Chained(inputs, hidden, rank), torch.randn(8, hidden), torch.randn(6, 8, inputs))
