"""The network: a recurrent layer, and a head that reads every lead off its last state."""

from typing import Any

import torch
from torch import Tensor, nn

from backthrough.nn import Recurrent

KNOWN_UNITS = 32


class Forecaster(nn.Module):
    """Windows (B, T, F) to corrections (B, L, K) of the naive forecast, in units of its error."""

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
        last = state if isinstance(state, Tensor) else state[0]
        return self._read(last[-1], known)

    def steps(self, x: Tensor, known: Tensor | None, state: Any) -> tuple[Tensor, Any]:
        """The corrections (B·T, L, K) at every step, going on from `state`."""
        output, state = self.layer(x, state)
        return self._read(output.flatten(0, 1), known), state

    def read_state(self, h: Tensor) -> Tensor:
        """(B, L·K) from one step's output, with known inputs at their means."""
        return self._read(h, None).flatten(1)

    def _read(self, h: Tensor, known: Tensor | None) -> Tensor:
        h = self.dropout(h)
        correction: Tensor = self.head(h).unflatten(1, self.gain.shape)
        if self.known_head is not None:
            correction = correction + self.known_head(h, known)
        return correction * self.gain


class KnownHead(nn.Module):
    """One hidden layer in which the state meets what is known about each lead's time."""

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
