"""The network is a recurrent layer, and a linear head on each of its outputs or on their pool."""

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.settings.sequences import SequencesSettings
from backthrough.tasks import CellClass
from backthrough.tasks.sequences.steps import Steps
from backthrough.tasks.shared.arrays import Logits
from backthrough.tasks.shared.batches import by_length
from backthrough.tasks.shared.layers import pool, recurrent_layer
from backthrough.training.problem import device_of

_STEPS_AT_ONCE = 2**15


class SequenceNetwork(nn.Module):
    """Its outputs are a logit for each class, or one number in standard units."""

    def __init__(
        self, cell: CellClass, inputs: int, hidden: int, outputs: int, settings: SequencesSettings
    ) -> None:
        super().__init__()
        self.pooling = None if settings.each_step else settings.pooling
        both = bool(settings.bidirectional) and not settings.each_step
        self.recurrent = recurrent_layer(cell, inputs, hidden, settings, bidirectional=both)
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(self.recurrent.cells[0].state_sizes[0] * (2 if both else 1), outputs)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Turn (T, B, inputs) into (B, outputs), or with a target at each step into (T, B, outputs)."""
        output, _ = self.recurrent(x, None, lengths)
        if self.pooling is not None:
            output = pool(output, lengths.to(output.device), self.pooling, self.recurrent.bidirectional)
        return self.read_state(output)

    def read_state(self, output: Tensor) -> Tensor:
        result: Tensor = self.head(self.dropout(output))
        return result

    @torch.no_grad()
    def outputs(self, steps: Steps) -> Logits:
        """Give the outputs of every case, a bounded number of steps at a time."""
        cases = len(steps.values if self.pooling is None else steps.lengths)
        found = np.empty((cases, self.head.out_features), np.float32)
        for batch in by_length(steps.lengths, _STEPS_AT_ONCE):
            x, lengths = steps.padded(batch)
            result = self(x.to(device_of(self)), lengths).cpu()
            if self.pooling is None:
                found[steps.rows_of(batch)] = result.transpose(0, 1)[
                    torch.arange(len(x)) < lengths[:, None]
                ].numpy()
            else:
                found[batch] = result.numpy()
        return found


def errors(outputs: Tensor, truth: Tensor) -> Tensor:
    """Give each case's cross-entropy, or with one output its squared error. A blank truth gives 0."""
    known = truth.nan_to_num()
    if outputs.shape[-1] == 1:
        return (outputs[..., 0] - known).square() * truth.isfinite()
    return -outputs.log_softmax(-1).gather(-1, known.long()[..., None])[..., 0] * truth.isfinite()
