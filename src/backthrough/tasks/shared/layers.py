"""A network over time is built, started and pooled in the same way for every task."""

from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from backthrough.cells.loading import load_cell
from backthrough.nn import Recurrent
from backthrough.settings import SequenceSettings
from backthrough.tasks import CellClass, Fold
from backthrough.training.initialisation import initialise
from backthrough.training.problem import B, N

S = TypeVar("S", bound=SequenceSettings)


class SequenceFold(Fold[S, N, B]):
    """This fold's networks run over time, so `--init` applies to them."""

    steps: int
    """A typical sequence is this long, which sets the time scales of `--init chrono`."""

    def new_model(self, cell: CellClass, hidden: int) -> N:
        model = super().new_model(cell, hidden)
        initialise(model, self.settings.init, steps=self.steps)
        return model


def recurrent_layer(
    cell: CellClass,
    inputs: int,
    hidden: int,
    settings: SequenceSettings,
    *,
    batch_first: bool = False,
    bidirectional: bool = False,
) -> Recurrent:
    """Build the layer that the settings ask for."""
    return Recurrent(
        load_cell(cell),
        inputs,
        hidden,
        settings.layers,
        batch_first=batch_first,
        bidirectional=bidirectional,
        dropout=settings.dropout if settings.layers > 1 else 0.0,
        recurrent_dropout=settings.recurrent_dropout,
    )


def pool(output: Tensor, lengths: Tensor, how: Literal["max", "mean", "last"], bidirectional: bool) -> Tensor:
    """Reduce (T, B, H) outputs, which are zero past a sequence's end, to (B, H). An empty one gives zeros."""
    steps, batch, width = output.shape
    if how == "mean":
        return output.sum(0) / lengths.clamp(min=1)[:, None]
    if how == "last":  # The backward direction ends on the first step.
        forward = width // 2 if bidirectional else width
        ends = output[lengths - 1, torch.arange(batch, device=output.device), :forward]
        return torch.cat([ends, output[0, :, forward:]], 1)
    # This is max(0, h₁, …, h_T), so that padding needs no mask. As a channels-last image, the maximum and
    # its position come from vector code, which `Tensor.max` lacks.
    image = output.reshape(1, steps, 1, batch * width).permute(0, 3, 1, 2)
    return nn.functional.max_pool2d(image, (steps, 1)).view(batch, width).relu()
