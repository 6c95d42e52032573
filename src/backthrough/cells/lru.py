"""The linear recurrent unit (Orvieto et al. 2023, "Resurrecting recurrent neural networks")."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, logsigmoid

from backthrough.cells.base import Cell
from backthrough.errors import InputError


class LRU(Cell):
    """s' = λ s + γ B x and h' = GLU(Re(C s') + D x), with λ = exp(−exp(ν) + i exp(θ)) for each unit.

    The state `s` holds the real parts and then the imaginary ones. λ starts spread evenly over the ring
    between the two `radii`, with a phase up to `max_phase`.
    """

    states = ("h", "s")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        radii: tuple[float, float] = (0.9, 0.999),
        max_phase: float = 2 * math.pi,
    ) -> None:
        super().__init__(input_size, hidden_size)
        if not (0 <= radii[0] <= radii[1] < 1 and radii[1] > 0 and max_phase > 0):
            raise InputError("radii must rise within [0, 1), and max_phase must be positive.")
        self.from_x = nn.Linear(input_size, 2 * hidden_size, bias=False)  # B
        self.from_s = nn.Linear(2 * hidden_size, 2 * hidden_size, bias=False)  # C, with the sign of Im inside
        self.skip = nn.Linear(input_size, 2 * hidden_size)  # D
        nn.init.normal_(self.from_x.weight, std=(2 * input_size) ** -0.5)
        nn.init.normal_(self.from_s.weight, std=hidden_size**-0.5)
        self.log_rate = nn.Parameter(torch.empty(hidden_size))  # ν
        self.log_gain = nn.Parameter(torch.empty(hidden_size))  # log γ
        self.log_phase = nn.Parameter(torch.log(max_phase * (1 - torch.rand(hidden_size))))  # θ
        squares = torch.empty(hidden_size).uniform_(radii[0] ** 2, radii[1] ** 2)
        self.set_retention(squares.sqrt().logit(eps=1e-6))

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.hidden_size, 2 * self.hidden_size

    @torch.no_grad()
    def set_retention(self, logits: Tensor) -> None:
        """Set |λ| to σ(logits), and γ to √(1 − |λ|²), which keeps the state's variance that of B x."""
        rate = -logsigmoid(logits)
        self.log_rate.copy_(rate.log())
        self.log_gain.copy_(torch.log(-torch.expm1(-2 * rate)) / 2)

    def forward(self, x: Tensor, h: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        re, im = s.chunk(2, dim=-1)
        r = self.gate("r", torch.exp(-self.log_rate.exp()).expand_as(re))
        cos, sin, gain = self.log_phase.exp().cos(), self.log_phase.exp().sin(), self.log_gain.exp()
        new_re, new_im = (gain * self.candidate(part) for part in self.from_x(x).chunk(2, dim=-1))
        s = torch.cat([r * (cos * re - sin * im) + new_re, r * (sin * re + cos * im) + new_im], dim=-1)
        return glu(self.from_s(s) + self.skip(x)), s
