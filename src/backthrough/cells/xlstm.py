"""LSTMs with an exponential input gate (Beck et al. 2024, "xLSTM").

The memory c and its normaliser n are stored divided by exp(m), so that nothing overflows. The mark `f` is the
forget gate itself, and `i` is the input gate after that division, so both lie in [0, 1].
"""

import torch
from torch import Tensor, nn

from backthrough.cells.base import Cell
from backthrough.cells.heads import HeadedCell, outer, read

FORGET_BIASES = 3.0, 6.0  # The units' or heads' forget gates start evenly spaced between these.


class SLSTM(Cell):
    """c' = f c + i z, n' = f n + i and h' = o c'/n'. The weights are stacked as i, f, z, o."""

    states = ("h", "c", "n", "m")

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.from_x = nn.Linear(input_size, 4 * hidden_size)
        self.from_h = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        _initialise_small(self.from_x)
        nn.init.zeros_(self.from_h.weight)
        self.from_x.bias.detach()[hidden_size : 2 * hidden_size] = torch.linspace(*FORGET_BIASES, hidden_size)

    @property
    def memory(self) -> str:
        return "c"

    def forward(self, x: Tensor, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        log_i, f, z, o = (self.from_x(x) + self.from_h(h)).chunk(4, dim=-1)
        # An empty memory takes the scale of its first input. So n is at least 1 from the first step on.
        log_f = torch.where(n > 0, _log_forget(self, f) + m, log_i)
        m = torch.maximum(log_f, log_i)
        f, i = torch.exp(log_f - m), self.gate("i", torch.exp(log_i - m))
        c = f * c + i * self.candidate(torch.tanh(z))
        n = f * n + i
        # The floor acts only on an initial state that no sequence could have left.
        return self.gate("o", torch.sigmoid(o)) * c / n.clamp(min=0.5), c, n, m


class MLSTM(HeadedCell):
    """C' = f C + i v kᵀ, n' = f n + i k and h' = o C'q / max(|n'·q|, 1), with one f and one i for each head."""

    states = ("h", "c", "n", "m")

    def __init__(self, input_size: int, hidden_size: int, *, head_size: int = 16) -> None:
        super().__init__(input_size, hidden_size, head_size)
        self.to_qk = nn.Linear(input_size, 2 * self.key_size)
        self.to_vo = nn.Linear(input_size, 2 * hidden_size)
        self.to_if = nn.Linear(input_size, 2 * self.heads)
        _initialise_small(self.to_qk)
        _initialise_small(self.to_vo)
        nn.init.zeros_(self.to_if.weight)
        biases = 0.1 * torch.randn(self.heads), torch.linspace(*FORGET_BIASES, self.heads)
        self.to_if.bias.detach().copy_(torch.cat(biases))

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.hidden_size, self.key_size * self.head_size, self.key_size, self.heads

    @property
    def memory(self) -> str:
        return "c"

    def forward(self, x: Tensor, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        q, k = map(self.by_head, self.to_qk(x).chunk(2, dim=-1))
        v, o = self.to_vo(x).chunk(2, dim=-1)
        log_i, f = self.to_if(x).chunk(2, dim=-1)
        log_f = _log_forget(self, f) + m
        m = torch.maximum(log_f, log_i)
        f, i = torch.exp(log_f - m)[:, :, None], self.gate("i", torch.exp(log_i - m))[:, :, None]
        k = i * k * self.head_size**-0.5
        c = f[:, :, :, None] * self.as_matrices(c) + outer(self.by_head(self.candidate(v)), k)
        n = f * self.by_head(n) + k
        # The bound of 1 is divided by exp(m) too. Beyond e^±80 it would leave float32, and it no longer matters.
        scale = torch.maximum((n * q).sum(-1).abs(), torch.exp(-m.clamp(-80, 80)))
        h = self.gate("o", torch.sigmoid(o)) * self.by_unit(read(c, q) / scale[:, :, None])
        return h, c.flatten(1), n.flatten(1), m


def _log_forget(cell: Cell, logit: Tensor) -> Tensor:
    """Mark the forget gate and take its logarithm. Where the sigmoid would underflow, that is the logit."""
    gate = cell.gate("f", torch.sigmoid(logit))
    return torch.where(logit > -40, gate.clamp(min=1e-30).log(), logit)


def _initialise_small(linear: nn.Linear) -> None:
    """Draw the weights as Nguyen and Salazar (2019) do, and the authors after them."""
    nn.init.normal_(linear.weight, std=(0.4 / linear.in_features) ** 0.5)
    nn.init.zeros_(linear.bias)
