"""Linear attention with the delta rule (Schlag et al. 2021), in the form of Yang et al. 2024."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from backthrough.cells.heads import HeadedCell, outer, read


class DeltaNet(HeadedCell):
    """S' = S + β (v − S k) kᵀ and h' = RMSNorm(S'q), with keys and queries of length 1.

    The inputs here are not embeddings, so the projections have biases; without them a key would be undefined
    at an input of zero. The weights start as `nn.Linear` draws them.
    """

    states = ("h", "s")

    def __init__(self, input_size: int, hidden_size: int, *, head_size: int = 16) -> None:
        super().__init__(input_size, hidden_size, head_size)
        self.to_qk = nn.Linear(input_size, 2 * self.key_size)
        self.to_v = nn.Linear(input_size, hidden_size)
        self.to_beta = nn.Linear(input_size, self.heads)
        self.gain = nn.Parameter(torch.ones(self.head_size))

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.hidden_size, self.key_size * self.head_size

    def forward(self, x: Tensor, h: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (_unit(self.by_head(part)) for part in silu(self.to_qk(x)).chunk(2, dim=-1))
        v = self.by_head(self.candidate(silu(self.to_v(x))))
        beta = self.gate("beta", torch.sigmoid(self.to_beta(x)))
        s = self.as_matrices(s)
        s = s + outer(beta[:, :, None] * (v - read(s, k)), k)
        y = read(s, q)
        # This is `rms_norm`, which on CUDA is one operator that the compiler does not know.
        return self.by_unit(y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gain), s.flatten(1)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt((vectors * vectors).sum(-1, keepdim=True) + 1e-6)
