"""The network of format 1 reads every lead off the recurrent layer's last state."""

import torch
from torch import Tensor, nn

from backthrough.nn import Recurrent

KNOWN_UNITS = 32


class Forecaster(nn.Module):
    """It turns windows (B, T, F) into corrections (B, L, K) of the naive forecast, in units of its error."""

    gain: Tensor

    def __init__(self, layer: Recurrent, hidden: int, gain: Tensor, known: int, dropout: float) -> None:
        super().__init__()
        self.layer = layer
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, gain.numel())
        self.known_head = KnownHead(hidden, known, *gain.shape) if known else None
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, known: Tensor | None = None) -> Tensor:
        _, state = self.layer(x)
        h = self.dropout((state if isinstance(state, Tensor) else state[0])[-1])
        correction: Tensor = self.head(h).unflatten(1, self.gain.shape)
        if self.known_head is not None:
            correction = correction + self.known_head(h, known)
        return correction * self.gain


class KnownHead(nn.Module):
    """In one hidden layer, the state meets what is known about each lead's time."""

    def __init__(self, hidden: int, known: int, leads: int, targets: int) -> None:
        super().__init__()
        self.from_h = nn.Linear(hidden, KNOWN_UNITS, bias=False)
        self.from_known = nn.Linear(known, KNOWN_UNITS, bias=False)
        self.lead_bias = nn.Parameter(torch.zeros(leads, KNOWN_UNITS))
        self.out = nn.Linear(KNOWN_UNITS, targets, bias=False)

    def forward(self, h: Tensor, known: Tensor | None) -> Tensor:
        mixed = self.from_h(h)[:, None] + self.lead_bias
        if known is not None:
            mixed = mixed + self.from_known(known)
        result: Tensor = self.out(torch.relu(mixed))
        return result
