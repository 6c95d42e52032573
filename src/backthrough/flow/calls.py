"""A place at which the model's graph is cut, so that the gradient can be taken across it with its own scale."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from backthrough.cells import Cell

if TYPE_CHECKING:
    from backthrough.flow.scans import Scan


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a recurrent layer. The model goes on from `output` and `final`.

    A cut between two steps of a scan has no cells. It passes `x` on as `output`, and `initial` as `final`.
    """

    name: str  # of the layer in the model
    cells: list[Cell]  # float64 copies, level by level and forward before reverse
    directions: int
    x: Tensor  # (T, B, I), still part of the model's graph
    initial: Tensor  # (cells, B, D) with the states side by side, likewise
    lengths: Tensor
    output: Tensor  # (T, B, H·directions), a leaf
    final: Tensor  # (cells, B, D), a leaf
    resets: Tensor | None = None  # (T, B, 2): whether each direction clears its state before a step
    scan: Scan | None = None

    def of_sequences(self, chosen: Tensor) -> Call:
        """Keep only some of the batch, for a replay."""
        tensors = {name: getattr(self, name)[:, chosen] for name in ("x", "initial", "output", "final")}
        resets = None if self.resets is None else self.resets[:, chosen]
        return replace(self, lengths=self.lengths[chosen], resets=resets, **tensors)


def as_leaf(tensor: Tensor) -> Tensor:
    """Copy a tensor out of its graph."""
    return tensor.detach().clone().requires_grad_()


def precise(tensor: Tensor) -> Tensor:
    """Convert a tensor to what the replay works with."""
    return tensor.detach().to("cpu", torch.float64)


def describe(name: str) -> str:
    """Name a layer at the start of a sentence."""
    return f"The layer {name!r}" if name else "The layer"
