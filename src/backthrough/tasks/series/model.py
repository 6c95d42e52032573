"""The network is a recurrent layer over the window, and a head that sets its state against each lead."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from backthrough.nn import Recurrent
from backthrough.tasks.series.view import View, soften

HEAD_UNITS = 32
WEIGHING = 0.2  # The weights of the guesses move this much more slowly than the rest.


def last_output(x: Tensor, layer: Recurrent) -> Tensor:
    """Run a layer along (B, T, F) and give its last output (B, H)."""
    _, state = layer(x)
    return (state if isinstance(state, Tensor) else state[0])[-1]


@wrap_torch_function(lambda x, layer: (x,))
def whole_layer(x: Tensor, layer: Recurrent) -> Tensor:
    """Do the same as one call, which an export records as one operator for each cell."""
    return last_output(x, layer)


class Forecaster(nn.Module):
    """It turns `View.steps` and `View.ahead` into corrections (B, L, K) of the naive forecast, in units.

    A correction has three parts. One is linear in the state. The others come from a hidden layer in which the
    state meets what bears on that lead: a number, and weights for the guesses that the target's past suggests.
    """

    gain: Tensor

    def __init__(self, layer: Recurrent, gain: Tensor, ahead: int, guesses: int, dropout: float) -> None:
        super().__init__()
        (leads, targets), self.guesses = gain.shape, guesses
        self.layer = layer
        self.dropout = nn.Dropout(dropout)
        self.direct = nn.Linear(layer.hidden_size, leads * targets)
        self.from_state = nn.Linear(layer.hidden_size, HEAD_UNITS, bias=False)
        self.from_ahead = nn.Linear(ahead, HEAD_UNITS, bias=False)
        self.lead_bias = nn.Parameter(torch.zeros(leads, HEAD_UNITS))
        self.out = nn.Linear(HEAD_UNITS, targets, bias=False)
        self.weigh = nn.Parameter(torch.zeros(guesses * targets, HEAD_UNITS))
        self.register_buffer("gain", gain)

    def forward(self, x: Tensor, ahead: Tensor) -> Tensor:
        return self.read(last_output(x, self.layer), ahead)

    def steps(self, x: Tensor, ahead: Tensor, chosen: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Go on from `state`, and give the corrections (B·chosen, L, K) after each of the `chosen` steps."""
        output, state = self.layer(x, state)
        return self.read(output[:, chosen].flatten(0, 1), ahead), state

    def read_state(self, h: Tensor) -> Tensor:
        """Give (B, L·K) from one step's output alone."""
        return self.read(h, h.new_zeros(len(h), len(self.gain), self.from_ahead.in_features)).flatten(1)

    def read(self, h: Tensor, ahead: Tensor) -> Tensor:
        h = self.dropout(h)
        mixed = (self.from_state(h)[:, None] + self.from_ahead(ahead) + self.lead_bias).relu()
        correction: Tensor = self.direct(h).unflatten(1, self.gain.shape) + self.out(mixed)
        if self.guesses:
            weighed = nn.functional.linear(mixed, self.weigh) * ahead[:, :, : len(self.weigh)]
            correction = correction + weighed.unflatten(2, (self.guesses, -1)).sum(2) * WEIGHING
        return correction * self.gain


def inputs_of(view: View, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Give a network its two arguments."""
    return view.steps().to(device), soften(view.ahead().float()).to(device)
