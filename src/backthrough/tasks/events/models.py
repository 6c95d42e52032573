"""Models of the next frame: a logit for each event, which are taken to be independent given the past."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from backthrough.settings.events import EventsSettings
from backthrough.tasks import CellClass, SavedModel
from backthrough.tasks.events.rolls import BLANK, Rolls
from backthrough.tasks.shared.layers import recurrent_layer
from backthrough.training.problem import device_of

BASELINES = ("frequency", "persistence")

_PIECES_AT_ONCE = 32
_VALUES_AT_ONCE = 2**20


class FrameModel(nn.Module):
    def steps(self, previous: Tensor, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        """From (B, T, events) frames to the logits of the frames that follow them, and the last state."""
        raise NotImplementedError

    def forward(self, previous: Tensor) -> Tensor:
        return self.steps(previous)[0]


class Network(FrameModel):
    def __init__(self, cell: CellClass, width: int, hidden: int, settings: EventsSettings) -> None:
        super().__init__()
        self.recurrent = recurrent_layer(cell, width, hidden, settings, batch_first=True)
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(hidden, width)
        # From each event's last value straight to its logit. Dropout hides held events from the cell.
        self.shortcut = nn.Parameter(torch.zeros(width))

    def start_from(self, baseline: "Lookup") -> None:
        """Begin with a baseline's odds, so that training need not find the base rates first."""
        with torch.no_grad():
            self.head.bias.copy_(baseline.logits[0])
            self.shortcut.copy_(baseline.logits[1] - baseline.logits[0])

    def steps(self, previous: Tensor, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        output, state = self.recurrent(self.dropout(previous), state, lengths)
        return self.read_state(self.dropout(output)) + self.shortcut * previous, state

    def read_state(self, output: Tensor) -> Tensor:
        logits: Tensor = self.head(output)
        return logits


class Lookup(FrameModel):
    """A baseline: each event's logit after a frame without it (row 0) and with it (row 1)."""

    def __init__(self, logits: NDArray[np.float32]) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(logits), requires_grad=False)

    def steps(self, previous: Tensor, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        return torch.where(previous > 0, self.logits[1], self.logits[0]), None


def frame_model(model: SavedModel[Network]) -> FrameModel:
    """Make a cell's or a baseline's model ready to run."""
    return model.network or Lookup(model.fitted["logits"])


def count_logits(name: str, train: Rolls) -> NDArray[np.float32]:
    """A baseline's logits, from counts with Jeffreys' half added to each."""
    frames = train.matrix[: train.frames].astype(np.float64)
    previous = train.matrix[np.where(train.position > 0, np.arange(train.frames) - 1, BLANK)].astype(
        np.float64
    )
    on, held, after_on = frames.sum(0), (frames * previous).sum(0), previous.sum(0)
    overall = (on + 0.5) / (train.frames + 1)
    if name == "frequency":
        chance = np.stack([overall, overall])
    else:
        chance = np.stack([(on - held + 0.5) / (train.frames - after_on + 1), (held + 0.5) / (after_on + 1)])
    logits: NDArray[np.float32] = np.log(chance / (1 - chance)).astype(np.float32)
    return logits


def replay(model: FrameModel, rolls: Rolls) -> Iterator[tuple[Tensor, Tensor]]:
    """Run through every piece, yielding frames' rows and their logits a bounded number at a time."""
    device = device_of(model)
    for pieces in rolls.buckets(_PIECES_AT_ONCE):
        span = max(1, _VALUES_AT_ONCE // (len(pieces) * rolls.width))
        state = None
        for inputs, targets in zip(*(rows.split(span, 1) for rows in rolls.rows(pieces)), strict=True):
            real = targets != BLANK
            logits, state = model.steps(rolls.dense(inputs).to(device), state, real.sum(1))
            yield targets[real], logits.cpu()[real]


def frame_nll(logits: Tensor, frames: Tensor) -> Tensor:
    """-log p(frame), in nats: the sum over events."""
    return nn.functional.binary_cross_entropy_with_logits(logits, frames, reduction="none").sum(-1)
