"""A port joins a tensor of the step to the rows that the kernels read or write."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from backthrough.engine.tracing.calls import Ref
from backthrough.engine.tracing.views import Batch


class Port(NamedTuple):
    """A port turns a tensor of the step into a row for each sequence, and back. A time axis in front is kept.

    A complex tensor's row holds its real part and then its imaginary part.
    """

    ref: Ref
    batch: Batch | None
    shape: tuple[int, ...]  # The tensor is broadcast to this shape along its batch axis.

    def rows(self, tensor: Tensor, sequences: int, dtype: torch.dtype) -> Tensor:
        if tensor.is_complex():
            return torch.cat([self.rows(part, sequences, dtype) for part in (tensor.real, tensor.imag)], -1)
        lead, size = tensor.shape[: tensor.dim() - len(self.shape)], math.prod(self.shape)
        tensor = tensor.to(dtype)
        if self.batch is None:
            return tensor.reshape(*lead, 1, size).expand(*lead, sequences, size)
        if self.shape != self.ref.shape:
            tensor = tensor.expand(*lead, *self.shape)
        if (outer := self._outer(sequences)) > 1:
            tensor = tensor.reshape(*lead, outer, sequences, -1).transpose(-3, -2)
        return _reshaped(tensor, (*lead, sequences, size // sequences))

    def tensor(self, rows: Tensor) -> Tensor:
        if self.ref.dtype.is_complex:
            return torch.complex(*map(self._shaped, rows.chunk(2, -1)))
        return self._shaped(rows).to(self.ref.dtype)

    def _shaped(self, rows: Tensor) -> Tensor:
        *lead, sequences, _ = rows.shape
        if self.batch is None:
            rows = rows[..., 0, :]
        elif (outer := self._outer(sequences)) > 1:
            rows = rows.unflatten(-1, (outer, -1)).transpose(-3, -2)
        return _reshaped(rows, (*lead, *self.shape))

    def _outer(self, sequences: int) -> int:
        assert self.batch
        return math.prod(self.shape[: self.batch.axis + 1]) // (sequences * self.batch.inner)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)
