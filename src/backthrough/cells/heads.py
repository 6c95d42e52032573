"""Cells whose memory is a matrix for each head."""

import math

from torch import Tensor
from torch.nn.functional import pad

from backthrough.cells.base import Cell
from backthrough.errors import InputError


class HeadedCell(Cell):
    """Shares the units evenly among the fewest heads of at most `head_size`.

    The memory then grows with the units and not with their square, and any number of units will do, as equal
    weight counts require. Where they do not divide evenly, the last head's values are padded with zeros.
    """

    def __init__(self, input_size: int, hidden_size: int, head_size: int) -> None:
        super().__init__(input_size, hidden_size)
        if head_size < 1:
            raise InputError(f"head_size must be at least 1, not {head_size}.")
        self.heads = math.ceil(hidden_size / head_size)
        self.head_size = math.ceil(hidden_size / self.heads)
        self.key_size = self.heads * self.head_size  # of all heads together

    def by_head(self, units: Tensor) -> Tensor:
        """Lay (B, units) out as (B, heads, head_size)."""
        if missing := self.key_size - units.shape[-1]:
            units = pad(units, (0, missing))
        return units.view(-1, self.heads, self.head_size)

    def as_matrices(self, state: Tensor) -> Tensor:
        """View a flat state as (B, heads, values, keys)."""
        return state.view(-1, self.heads, self.head_size, self.head_size)

    def by_unit(self, heads: Tensor) -> Tensor:
        """Undo `by_head`."""
        return heads.flatten(1)[:, : self.hidden_size]


def read(matrices: Tensor, keys: Tensor) -> Tensor:
    """Multiply each head's matrix by its key."""
    return (matrices * keys[:, :, None, :]).sum(-1)


def outer(values: Tensor, keys: Tensor) -> Tensor:
    """Form v kᵀ for each head."""
    return values[:, :, :, None] * keys[:, :, None, :]
