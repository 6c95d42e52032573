"""Dropout that costs little beside fused kernels."""

import numpy as np
import torch
from torch import Tensor, nn

_STEPS = 2**16


class Dropout(nn.Dropout):
    """On a CPU, PyTorch spends a 64-bit draw on each element. This spends 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * _STEPS)
        if not (self.training and input.is_cpu and 0 < dropped < _STEPS):
            return super().forward(input)
        draws = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        uniform = draws.numpy().view(np.int16)[: input.numel()].reshape(input.shape)
        mask = np.multiply(uniform >= dropped - _STEPS // 2, _STEPS / (_STEPS - dropped), dtype=np.float32)
        return input * torch.from_numpy(mask).to(input.dtype)
