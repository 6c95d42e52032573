"""Pieces are trained on and scored here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.figures import Figure
from backthrough.flow import Probe
from backthrough.settings.events import EventsSettings
from backthrough.stats import Metric
from backthrough.tasks import Arrays, Results
from backthrough.tasks.events.corpus import Corpus, Learned
from backthrough.tasks.events.fold import PROBE_CASES, PROBE_STEPS, Batch, EventsFold
from backthrough.tasks.events.frames.baselines import count_logits
from backthrough.tasks.events.frames.charts import roll_beside_prediction
from backthrough.tasks.events.frames.models import JOINT_UNITS, FrameModel, FrameNetwork, frame_nll
from backthrough.tasks.events.frames.preparation import FramePreparation
from backthrough.tasks.events.frames.rolls import Rolls
from backthrough.tasks.events.midi import PITCHES, pitches_of
from backthrough.tasks.events.predictor import Predictor, replay
from backthrough.tasks.events.steps import Inputs, Steps
from backthrough.tasks.shared.arrays import Indices

MOST_EVENTS = 10_000
MOST_JOINT_EVENTS = 256
UNMOVED = (
    0.25  # This share of the pieces stays where it is, so that the model still learns the data's own keys.
)


@dataclass
class FrameFold(EventsFold):
    preparation: FramePreparation
    train: Rolls
    validation: Rolls
    test: Rolls
    unit = "frames"

    @classmethod
    def of(cls, parts: Sequence[Corpus], settings: EventsSettings) -> Self:
        metre = parts[0].metre
        settings = replace(
            settings,
            epochs=settings.epochs or (120 if settings.transpose else 30),
            patience=settings.patience or (60 if settings.transpose else 15),
            batch_size=settings.batch_size or 8,
            step=metre.step if metre else None,
        )
        learned = Learned(_events(parts[0], settings), columns=parts[0].columns, metre=metre)
        preparation = FramePreparation(settings, learned)
        return cls(settings, preparation, *map(preparation.encode, parts))

    @property
    def metrics(self) -> Sequence[Metric]:
        key, label = ("joint_nll", "joint NLL") if self.settings.joint else ("nll", "NLL")
        return Metric(key, label, "nats a frame"), Metric(
            "frame_accuracy", "frame accuracy", higher_is_better=True
        )

    def start(self, model: Predictor) -> None:
        assert isinstance(model, FrameNetwork)
        model.start_from(count_logits(self.train))

    def batches(self, rng: np.random.Generator) -> Sequence[Batch]:
        assert self.settings.batch_size is not None
        batches, most = self.train.buckets(self.settings.batch_size, rng), self.settings.transpose
        if not most:
            return [Batch(members) for members in batches]
        lowest, highest = self.train.compass
        shifts = rng.integers(-np.minimum(most, lowest), np.minimum(most, self.train.width - 2 - highest) + 1)
        shifts[rng.random(len(shifts)) < UNMOVED] = 0
        return [Batch(members, shifts[members]) for members in batches]

    def examples(self, changes: Indices | None, read: Tensor, wanted: Tensor) -> tuple[Inputs, Tensor]:
        previous, following = self.train.targets(read), self.train.targets(wanted)
        for frames in () if changes is None else (previous, following):
            for piece, shift in zip(frames, np.asarray(changes).tolist(), strict=True):
                piece.copy_(piece.roll(shift, -1))
        return (previous,), following

    def scores(self, model: Predictor, steps: Steps) -> tuple[Sequence[float], Arrays]:
        """Accuracy is TP / (TP + FP + FN), with the counts expected of frames drawn from the model."""
        assert isinstance(model, FrameModel)
        nll = torch.empty(steps.size)
        hits = either = 0.0
        for rows, outputs in replay(model, steps):
            frames, chances = steps.targets(rows).to(outputs.device), model.chances(outputs, pooled=True)
            nll[rows] = model.nll(outputs, frames).cpu()
            hits += (chances * frames).sum().item()
            either += (chances + frames - chances * frames).sum().item()
        return [hits / either if either else math.nan], {"nll": nll.numpy()}

    def probe(self) -> Probe | None:
        """Take validation frames, each with a window of the frames before it."""
        rolls = self.validation
        span = min(PROBE_STEPS, int(np.median(rolls.lengths)) - 1)
        if span < 2:
            return None
        candidates = np.flatnonzero(rolls.position >= span)
        count = min(len(candidates), PROBE_CASES)
        rows = torch.from_numpy(candidates[np.linspace(0, len(candidates) - 1, count).astype(np.intp)])
        windows = rolls.targets(rows[:, None] + torch.arange(-span, 1))
        previous, following, targets = windows[:, :-1], windows[:, 1:], windows[:, -1]
        return Probe(
            inputs=(previous, following),
            loss=lambda logits: frame_nll(logits[:, -1], targets.to(logits)).mean(),
            unit=self.unit,
        )

    def methods(self) -> str:
        settings = self.settings
        midi = f"MIDI was cut into frames of {settings.step} of a whole note, without drums. " * bool(
            settings.step
        )
        moved = (
            f" In each epoch, {1 - UNMOVED:.0%} of the training pieces were transposed by a random "
            f"−{settings.transpose} to {settings.transpose} semitones; validation and test pieces never were."
        )
        chained = (
            f" Each output also read the frame's earlier events, directly and through {JOINT_UNITS} hidden units, so "
            "the score is a joint one, and is not comparable with those of models with independent outputs."
        )
        return (
            f"{midi}Each frame, the first included, was predicted from those before it, by a recurrent layer and one "
            "logistic output an event, which also had a direct weight from that event's last value."
            f"{chained * settings.joint} Batches held pieces of like length.{moved * bool(settings.transpose)}"
        )

    def figures(self, results: Results[Predictor]) -> list[Figure]:
        model = self.preparation.predictor(results.load(results.best))
        return [roll_beside_prediction(model, results.best, self.test, self.preparation.events)]


def _events(train: Corpus, settings: EventsSettings) -> list[str]:
    """List the events that get a column: those of the training part, and all that they may be moved to."""
    events = train.used
    if not events:
        raise InputError("Every training frame is empty, so there is nothing to predict.")
    if len(events) > MOST_EVENTS:
        raise InputError(
            f"The training part has {len(events):,} distinct events, and the limit is {MOST_EVENTS:,}. "
            "Merge the rare ones, and check that no time or ID is among them."
        )
    if settings.joint and len(events) > MOST_JOINT_EVENTS:
        raise InputError(
            f"--joint takes {MOST_JOINT_EVENTS} distinct events at most, and there are {len(events):,}."
        )
    if not settings.transpose:
        return events
    pitches = pitches_of(events, "--transpose")
    return PITCHES[max(0, pitches[0] - settings.transpose) : pitches[-1] + settings.transpose + 1]
