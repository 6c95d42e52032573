"""The selective state-space block of Mamba (Gu and Dao 2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from backthrough.cells.base import Cell
from backthrough.errors import InputError

TAPS = 4  # of the convolution along time
FIRST_STEPS = 0.001, 0.1  # Δ starts between these, evenly in its logarithm.


class Mamba(Cell):
    """s' = exp(Δ A) s + Δ u bᵀ and h' = (s'c + D u) · SiLU(z), where u is a short convolution of the inputs.

    Δ, b and c are read from u. The units are the block's inner channels; its last projection is left to the
    layer that follows. `past` holds the convolution's three earlier inputs, oldest first.
    """

    states = ("h", "past", "s")

    def __init__(self, input_size: int, hidden_size: int, *, state_size: int = 16) -> None:
        super().__init__(input_size, hidden_size)
        if state_size < 1:
            raise InputError(f"state_size must be at least 1, not {state_size}.")
        # The paper's rank is a sixteenth of the model's width, which is half its inner width.
        self.state_size, self.rank = state_size, math.ceil(hidden_size / 32)
        self.from_x = nn.Linear(input_size, 2 * hidden_size)
        self.taps = nn.Parameter(torch.empty(TAPS, hidden_size).uniform_(-(TAPS**-0.5), TAPS**-0.5))
        self.taps_bias = nn.Parameter(torch.empty(hidden_size).uniform_(-(TAPS**-0.5), TAPS**-0.5))
        self.select = nn.Linear(hidden_size, self.rank + 2 * state_size, bias=False)
        self.to_step = nn.Linear(self.rank, hidden_size)
        self.log_rates = nn.Parameter(
            torch.arange(1.0, state_size + 1).log().repeat(hidden_size, 1)
        )  # log −A
        self.skip = nn.Parameter(torch.ones(hidden_size))  # D
        steps = torch.empty(hidden_size).uniform_(*map(math.log, FIRST_STEPS)).exp()
        self.set_retention(-steps.expm1().log())

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.hidden_size, (TAPS - 1) * self.hidden_size, self.state_size * self.hidden_size

    @torch.no_grad()
    def set_retention(self, logits: Tensor) -> None:
        """Let each unit's slowest entry keep σ(logits) a step: with A = −1, exp(−softplus(a)) is σ(−a)."""
        self.to_step.bias.copy_(-logits)

    def forward(self, x: Tensor, h: Tensor, past: Tensor, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        now, z = self.from_x(x).chunk(2, dim=-1)
        recent = torch.cat([past, now], dim=-1)
        u = silu((recent.view(-1, TAPS, self.hidden_size) * self.taps).sum(1) + self.taps_bias)
        step, b, c = self.select(u).split([self.rank, self.state_size, self.state_size], dim=-1)
        step = self.gate("delta", softplus(self.to_step(step)))
        s = s.view(-1, self.hidden_size, self.state_size)
        written = (step * self.candidate(u))[:, :, None] * b[:, None, :]
        s = torch.exp(-step[:, :, None] * self.log_rates.exp()) * s + written
        y = (s * c[:, None, :]).sum(-1) + self.skip * u
        return y * silu(z), recent[:, self.hidden_size :], s.flatten(1)
