"""Training and scoring on one split of the pieces."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.flow import Probe
from backthrough.settings.events import EventsSettings
from backthrough.stats import score_losses, time_blocks
from backthrough.tasks import Arrays, Outcome, SavedModel
from backthrough.tasks.events.models import (
    FrameModel,
    Lookup,
    Network,
    count_logits,
    frame_model,
    frame_nll,
    replay,
)
from backthrough.tasks.events.preparation import EventsPreparation
from backthrough.tasks.events.rolls import BLANK, Rolls
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.training.problem import device_of
from backthrough.training.truncation import truncated

ENOUGH_PIECES = 5  # with fewer in the test part, stretches of them are the blocks
_PROBE_FRAMES = 64
_PROBE_CASES = 16
_ABLATION_CASES = 256
_ABLATION_VALUES = 2**23


@dataclass
class EventsFold(SequenceFold[EventsSettings, Network, Indices]):
    settings: EventsSettings
    preparation: EventsPreparation
    train: Rolls
    validation: Rolls
    test: Rolls

    def __post_init__(self) -> None:
        self.steps = int(np.median(self.train.lengths))

    def start(self, model: Network) -> None:
        model.start_from(Lookup(count_logits("persistence", self.train)))

    def batches(self, rng: np.random.Generator) -> Sequence[Indices]:
        return self.train.buckets(self.settings.batch_size, rng)

    def losses(self, model: FrameModel, batch: Indices) -> Iterator[Tensor]:
        device = device_of(model)
        length = int(self.train.lengths[batch].max())
        updates = math.ceil(length / (self.settings.truncate or length))
        every = math.ceil(length / updates)  # equal stretches, and not a stub at the end
        inputs, targets = self.train.rows(batch, updates * every)
        # One divisor for all of a batch's stretches: the last few frames of its longest piece weigh no
        # more than any others, and the mean of the losses is the NLL a frame.
        frames = self.train.lengths[batch].sum() / updates

        def step(state: Any, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
            real = targets != BLANK
            logits, state = model.steps(self.train.dense(inputs).to(device), state, real.sum(1))
            nll = frame_nll(logits, self.train.dense(targets).to(device))
            return (nll * real.to(device)).sum() / frames, state

        return truncated(step, inputs, targets, every=every)

    def validation_loss(self, model: FrameModel) -> float:
        rolls = self.validation
        total = sum(
            frame_nll(logits, rolls.dense(rows)).sum().item() for rows, logits in replay(model, rolls)
        )
        return total / rolls.frames

    def fit_baseline(self, name: str) -> Arrays:
        return {"logits": count_logits(name, self.train)}

    def validate(self, model: SavedModel[Network]) -> Outcome:
        return Outcome(validation=_score(frame_model(model), self.validation)[0], fitted=model.fitted)

    def score_test(self, model: SavedModel[Network], validated: Outcome) -> Outcome:
        test, nll = _score(frame_model(model), self.test)
        enough = len(self.test.lengths) >= ENOUGH_PIECES
        blocks = self.test.piece if enough else time_blocks(np.arange(self.test.frames), _PROBE_FRAMES)
        return replace(validated, test=test, score=score_losses(nll, blocks), arrays={"nll": nll})

    def probe(self) -> Probe | None:
        """Validation frames, each with a window of the frames before it."""
        rolls = self.validation
        span = min(_PROBE_FRAMES, int(np.median(rolls.lengths)) - 1)
        if span < 2:
            return None
        candidates = np.flatnonzero(rolls.position >= span)
        count = min(len(candidates), _ABLATION_CASES, _ABLATION_VALUES // (span * rolls.width))
        rows = torch.from_numpy(candidates[np.linspace(0, len(candidates) - 1, count).astype(np.intp)])
        windows, targets = rolls.dense(rows[:, None] + torch.arange(-span, 0)), rolls.dense(rows)
        few = slice(None, None, math.ceil(count / _PROBE_CASES))

        def ablate(model: FrameModel, frames: int) -> Tensor:
            return frame_nll(model(windows[:, -frames:].to(device_of(model)))[:, -1].cpu(), targets)

        return Probe(
            inputs=(windows[few],),
            loss=lambda logits: frame_nll(logits[:, -1], targets[few].to(logits)).mean(),
            ablate=ablate,
            error_name="NLL (nats a frame)",
            unit="frames",
        )


def _score(model: FrameModel, rolls: Rolls) -> tuple[dict[str, float], NDArray[np.float32]]:
    """The scores, and each frame's NLL. Accuracy is TP / (TP + FP + FN), with the counts expected of
    frames drawn from the model."""
    nll = torch.empty(rolls.frames)
    hits = either = 0.0
    for rows, logits in replay(model, rolls):
        frames, chances = rolls.dense(rows), logits.sigmoid()
        nll[rows] = frame_nll(logits, frames)
        hits += (chances * frames).sum().item()
        either += (chances + frames - chances * frames).sum().item()
    accuracy = hits / either if either else math.nan
    return {"nll": nll.double().mean().item(), "frame_accuracy": accuracy}, nll.numpy()
