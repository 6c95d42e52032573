"""Logs and frames are trained and scored by the same loops."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.figures import Figure
from backthrough.settings.events import EventsSettings
from backthrough.stats import Metric, score_losses, time_blocks
from backthrough.tasks import Arrays, Fit, Outcome, Results, SavedModel
from backthrough.tasks.events.predictor import Predictor, moved, replay
from backthrough.tasks.events.preparation import EventsPreparation
from backthrough.tasks.events.steps import BLANK, Inputs, Steps
from backthrough.tasks.shared.arrays import Indices, Logits
from backthrough.tasks.shared.blending import choose_shares, cross_fit, log_loss, of_used
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.training.problem import device_of
from backthrough.training.truncation import truncated
from backthrough.uses import Sample, Scramble, affordable, blocks_from, donors_among

ENOUGH_SEQUENCES = 5  # With fewer in the test part, stretches of them are the blocks.
PROBE_STEPS = 64
PROBE_CASES = 16

_SCRAMBLED_STEPS, _SCRAMBLED_CHANCES = 2**14, 2**22  # A scramble has about so many, at most.
_VALIDATION_CHANCES = 2**29  # An epoch is judged on about this many probabilities at most.


class Batch(NamedTuple):
    members: Indices
    changes: Indices | None = None
    """Each member has a row that says how it is varied in this epoch."""


@dataclass
class EventsFold(SequenceFold[EventsSettings, Predictor, Batch]):
    settings: EventsSettings
    preparation: EventsPreparation
    train: Steps
    validation: Steps
    test: Steps
    blocks: tuple[Indices, Indices] | None = field(default=None, init=False)
    """Each validation and test sequence has its group or set of copies. A fold with no test part needs none."""
    unit: ClassVar[str] = "steps"

    def __post_init__(self) -> None:
        self.steps = int(np.median(self.train.lengths))

    @property
    @abstractmethod
    def metrics(self) -> Sequence[Metric]:
        """Name the scores. The first is the mean of `Predictor.nll`."""

    @abstractmethod
    def examples(self, changes: Indices | None, read: Tensor, wanted: Tensor) -> tuple[Inputs, Tensor]:
        """Give the training inputs at the rows `read`, and the targets at `wanted`, varied by `changes`."""

    @abstractmethod
    def scores(self, model: Predictor, steps: Steps) -> tuple[Sequence[float], Arrays]:
        """Give the values of the metrics after the first, and each step's "nll" among other arrays."""

    @abstractmethod
    def methods(self) -> str:
        """Describe the network and the scores."""

    @abstractmethod
    def figures(self, results: Results[Predictor]) -> list[Figure]:
        """Draw what the best model predicted."""

    def losses(self, model: Predictor, batch: Batch) -> Iterator[Tensor]:
        device, lengths = device_of(model), self.train.lengths[batch.members]
        length = int(lengths.max())
        updates = math.ceil(length / (self.settings.truncate or length))
        every = math.ceil(length / updates)  # The stretches are equal, with no stub at the end.
        # All of a batch's stretches have one divisor. So the last few steps of its longest sequence weigh no
        # more than any others, and the mean of the losses is the NLL a step.
        divisor = lengths.sum() / updates

        def step(state: Any, times: Tensor) -> tuple[Tensor, Any]:
            read, wanted = self.train.stretch(batch.members, times[0].numpy())
            (inputs, targets), real = self.examples(batch.changes, read, wanted), wanted != BLANK
            outputs, state = model.steps(moved(inputs, device), state, real.sum(1))
            return model.nll(outputs[real], targets[real].to(device)).sum() / divisor, state

        return truncated(step, torch.arange(updates * every)[None], every=every)

    def validation_loss(self, model: Predictor) -> float:
        steps = self.validation
        members = np.arange(0, len(steps.lengths), math.ceil(steps.size * steps.width / _VALIDATION_CHANCES))
        total = sum(
            model.nll(outputs, steps.targets(rows).to(outputs.device)).sum().item()
            for rows, outputs in replay(model, steps, members)
        )
        return total / int(steps.lengths[members].sum())

    def validate(self, model: SavedModel[Predictor]) -> Outcome:
        if not self.test.size:  # Nothing is calibrated, so a final model needs no pass.
            return Outcome(validation={}, fitted=model.fitted)
        scores, arrays = self._judged(model, self.validation)
        return Outcome(validation=scores, fitted=model.fitted, arrays={"validation": arrays["nll"]})

    def score_test(self, model: SavedModel[Predictor], validated: Outcome) -> Outcome:
        test, arrays = self._judged(model, self.test)
        enough = len(self.test.lengths) >= ENOUGH_SEQUENCES
        assert self.blocks is not None
        blocks = (
            self.blocks[1][self.test.owner] if enough else time_blocks(np.arange(self.test.size), PROBE_STEPS)
        )
        score = score_losses(arrays["nll"], blocks)
        return replace(validated, test=test, score=score, arrays=validated.arrays | arrays)

    def blend(self, members: Sequence[Fit], load: Callable[[Fit], SavedModel[Predictor]]) -> Outcome:
        assert self.blocks is not None
        members, blocks = self.informed(members), self.blocks[0][self.validation.owner]
        nll = np.stack([fit.outcome.arrays["validation"] for fit in members if fit.outcome], dtype=np.float64)
        # Each step's probabilities are relative to the best member's, so that none underflows.
        least, chances = nll.min(0), np.exp(nll.min(0) - nll)
        shares, mixed = cross_fit(
            lambda steps: choose_shares(chances[:, steps], blocks[steps], log_loss),
            lambda shares, steps: shares @ chances[:, steps],
            blocks,
        )
        validation = {self.metrics[0].key: float(np.mean(least + log_loss(mixed)))}
        outcome = of_used(Outcome(validation=validation, fitted={"shares": shares}), members)
        used = [fit for fit in members if (fit.name, fit.seed) in outcome.members]
        if not used[1:] and used[0].outcome:
            return replace(used[0].outcome, fitted=outcome.fitted, members=outcome.members)
        blend = SavedModel(name="", kind="blend", fitted=outcome.fitted, members=tuple(map(load, used)))
        return self.score_test(blend, outcome)

    def sample(self, model: SavedModel[Predictor]) -> Sample:
        """Take validation steps, each with the rows before it. A donor is as far from the start of its sequence."""
        assert self.blocks is not None
        steps, predictor = self.validation, self.preparation.predictor(model)
        spans = np.minimum(steps.position + 1, PROBE_STEPS)
        room = min(_SCRAMBLED_STEPS // int(spans.max()), _SCRAMBLED_CHANCES // steps.width)
        rows = affordable(np.arange(steps.size), room)
        lengths, lags = spans[rows, None], np.arange(spans[rows].max(), 0, -1)
        # A column for each of a step's inputs holds the row that it is read from.
        own, donor = (
            np.dstack([np.where(lags <= steps.position[each, None], each[:, None] - lags, BLANK)] * 2)
            for each in (rows, donors_among(np.minimum(steps.position, PROBE_STEPS))[rows])
        )
        from_start = np.arange(len(rows))[:, None], (np.arange(len(lags)) - lengths) % len(lags)

        @torch.no_grad()
        def errors(scramble: Scramble) -> Logits:
            read, times = torch.from_numpy(scramble.applied(own, donor, joined=False)[from_start]).unbind(2)
            events, *gaps = steps.inputs(read)
            inputs = events, *(steps.inputs(times)[1:] if gaps else ())
            outputs = predictor.steps(inputs, None, torch.from_numpy(lengths[:, 0]))[0]
            last = outputs[np.arange(len(rows)), lengths[:, 0] - 1]
            return np.asarray(predictor.nll(last, steps.targets(torch.from_numpy(rows))))

        return Sample(
            errors=errors,
            error_name=self.metrics[0].label,
            blocks=blocks_from(self.blocks[0][steps.owner[rows]], steps.owner[rows]),
            inputs={"the time between events": [1]} if self.preparation.learned.gap_scale else {},
            length=len(lags),
            unit=self.unit,
            caveat=f"History beyond {PROBE_STEPS} {self.unit} was not examined."
            * bool(steps.lengths.max() > PROBE_STEPS),
        )

    def _judged(self, model: SavedModel[Predictor], steps: Steps) -> tuple[dict[str, float], Arrays]:
        others, arrays = self.scores(self.preparation.predictor(model), steps)
        values = float(arrays["nll"].mean(dtype=np.float64)), *others
        return {metric.key: value for metric, value in zip(self.metrics, values, strict=True)}, arrays
