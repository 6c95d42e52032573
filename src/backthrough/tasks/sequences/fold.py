"""Training and scoring on one division of the sequences."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backthrough.flow import Probe
from backthrough.settings.sequences import SequencesSettings
from backthrough.tasks import SavedModel
from backthrough.tasks.sequences import baselines
from backthrough.tasks.sequences.baselines import Labelled
from backthrough.tasks.sequences.dataset import MOST_WHOLE_STEPS, Dataset
from backthrough.tasks.sequences.network import SequenceNetwork, errors
from backthrough.tasks.sequences.preparation import SequencesPreparation
from backthrough.tasks.sequences.sound import HOP
from backthrough.tasks.sequences.steps import ColumnLayout, Scaling, Steps, stretches
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.batches import bucketed, by_length
from backthrough.tasks.shared.blending import log_loss
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.target_fold import Part, TargetFold, widened
from backthrough.tasks.shared.targets import Classes, Numbers, Truth
from backthrough.training.problem import device_of
from backthrough.training.truncation import truncated
from backthrough.uses import Sample, Scramble, affordable, blocks_from, donors_among

_PROBE_STEPS, _PROBE_CASES = 256, 16
_SAMPLE_STEPS = 512  # A step's case has so many at most,
_SCRAMBLED_STEPS = 2**14  # and all the cases about so many.
_OUTLYING = (
    4  # All cases are padded to the longest, so those over so many times the mean length are left out.
)


class SequencesFold(
    SequenceFold[SequencesSettings, SequenceNetwork, Indices],
    TargetFold[SequencesSettings, SequenceNetwork, Indices],
):
    preparation: SequencesPreparation
    train: Labelled
    validation: Labelled

    def __init__(self, settings: SequencesSettings, dataset: Dataset, split: Split, blocks: Indices) -> None:
        self.settings, self.dataset, self.split, self.blocks = settings, dataset, split, blocks
        raw, truth = dataset.steps.take(split.train), dataset.truth[dataset.cases(split.train)]
        truth = truth[np.isfinite(truth)]
        self.taught = np.unique(truth).astype(np.intp) if dataset.classes else np.empty(0, np.intp)
        units = (
            {} if dataset.classes else {"centre": float(truth.mean()), "spread": float(truth.std()) or 1.0}
        )
        layout = ColumnLayout(
            inputs=dataset.inputs,
            channels=dataset.channels,
            codes=dataset.codes,
            real=dataset.real,
            target=dataset.target,
            classes=[dataset.classes[at] for at in self.taught],
            **units,
        )
        self.preparation = SequencesPreparation(settings, layout, Scaling.of(raw))
        self.train, self.validation = self._part(split.train), self._part(split.validation)
        self.steps = int(np.median(raw.lengths))
        # Noise is measured against the usual sequence's own spread, which offsets between sequences do not swell.
        within = pd.DataFrame(self.train.steps.values).groupby(raw.owner).std(ddof=0).median()
        self.within = torch.tensor(within.to_numpy(np.float32))

    def _part(self, sequences: Indices) -> Labelled:
        """A class that training lacks has no loss."""
        dataset, layout = self.dataset, self.preparation.layout
        truth = dataset.truth[dataset.cases(sequences)]
        if dataset.classes:
            truth = np.where(np.isin(truth, self.taught), np.searchsorted(self.taught, truth), np.nan)
        standard = ((truth - layout.centre) / layout.spread).astype(np.float32)
        return Labelled(self.preparation.scaling(dataset.steps.take(sequences)), standard)

    def start(self, model: SequenceNetwork) -> None:
        with torch.no_grad():
            model.head.bias.copy_(
                torch.from_numpy(baselines.base_outputs(self.train.truth, self.preparation.target.outputs))
            )

    def batches(self, rng: np.random.Generator) -> Sequence[Indices]:
        """Long sequences go in smaller batches, which bounds the memory."""
        assert self.settings.batch_size is not None
        lengths = self.train.steps.lengths
        room = MOST_WHOLE_STEPS * (10 if self.settings.each_step else 1)
        batches = bucketed(lengths, self.settings.batch_size, rng)
        return [batch[part] for batch in batches for part in by_length(lengths[batch], room)]

    def losses(self, model: SequenceNetwork, batch: Indices) -> Iterator[Tensor]:
        device, (steps, truth) = device_of(model), self.train
        x, lengths = steps.padded(batch)
        if self.settings.noise:
            x.addcmul_(torch.randn_like(x), self.settings.noise * self.within)
        if not self.settings.each_step:
            yield errors(model(x.to(device), lengths), torch.from_numpy(truth[batch]).to(device)).mean()
            return
        y = stretches(truth, steps.starts[batch], steps.lengths[batch], math.nan)
        updates = math.ceil(len(x) / (self.settings.truncate or len(x)))
        # All of a batch's stretches have one divisor, so that every target weighs the same.
        targets = y.isfinite().sum().item() / updates

        def step(state: Any, x: Tensor, y: Tensor, real: Tensor) -> tuple[Tensor, Any]:
            output, state = model.recurrent(x.to(device), state, real.sum(0))
            return errors(model.read_state(output), y.to(device)).sum() / targets, state

        real = torch.arange(len(x))[:, None] < lengths
        yield from truncated(step, x, y, real, every=math.ceil(len(x) / updates), dim=0)

    def validation_loss(self, model: SequenceNetwork) -> float:
        steps, truth = self.validation
        total = errors(torch.from_numpy(model.outputs(steps)), torch.from_numpy(truth)).double().sum().item()
        return total / max(int(np.isfinite(truth).sum()), 1)

    @property
    def target(self) -> Classes | Numbers:
        return Classes(self.dataset.classes) if self.dataset.classes else self.preparation.target

    def truth(self, part: Part) -> Truth:
        dataset, sequences = self.dataset, getattr(self.split, part)
        values = dataset.truth[dataset.cases(sequences)]
        return Truth(values, self.blocks[dataset.owners(sequences)]).take(np.flatnonzero(np.isfinite(values)))

    def answers(self, model: SavedModel[SequenceNetwork], part: Part) -> Floats:
        dataset, sequences = self.dataset, getattr(self.split, part)
        steps = (self.validation if part == "validation" else self._part(sequences)).steps
        found = self.preparation.answers(model, steps)[np.isfinite(dataset.truth[dataset.cases(sequences)])]
        return widened(found, self.taught, len(dataset.classes)) if dataset.classes else found

    def probe(self) -> Probe | None:
        (steps, truth), each_step = self.validation, self.settings.each_step
        cases, ends, spans = self._cases(_PROBE_STEPS)
        if not len(cases) or (usual := np.median(spans)) < 2:
            return None
        long_enough = np.flatnonzero(spans >= (usual if each_step else 2))
        few = np.random.default_rng(0).permutation(long_enough)[:_PROBE_CASES]
        lengths = np.minimum(spans[few], int(usual)) if each_step else spans[few]
        wanted, (step, unit) = torch.from_numpy(truth[cases[few]]), self._time_unit
        return Probe(
            inputs=(stretches(steps.values, ends[few] - lengths, lengths), torch.from_numpy(lengths)),
            loss=lambda outputs: errors(outputs[-1] if each_step else outputs, wanted.to(outputs)).mean(),
            input_names=self.preparation.scaling.names(self.dataset.inputs),
            step=step,
            unit=unit,
        )

    def sample(self, model: SavedModel[SequenceNetwork]) -> Sample | None:
        """Set each case and its donor end to end. A donor that is too short is repeated."""
        (steps, truth), each_step, layout = self.validation, self.settings.each_step, self.preparation.layout
        cases, ends, spans = self._cases(_SAMPLE_STEPS if each_step else steps.size)
        if len(cases) < 2:
            return None
        names = self.preparation.scaling.names(self.dataset.inputs)
        usual = np.flatnonzero(spans <= _OUTLYING * spans.mean())
        at = affordable(usual, _SCRAMBLED_STEPS // int(spans[usual].mean()), len(names))
        lags, lengths, wanted = np.arange(int(spans[at].max()))[::-1], spans[at], truth[cases[at]]
        own, donor = (
            steps.values[ends[each, None] - 1 - lags % spans[each, None]]
            for each in (at, donors_among(np.zeros(len(cases)))[at])
        )

        def scrambled_errors(scramble: Scramble) -> Floats:
            given = Steps(scramble.applied(own, donor)[lags < lengths[:, None]], lengths)
            answers = self.preparation.answers(model, given, lengths.cumsum() - 1 if each_step else None)
            if layout.classes:
                return log_loss(answers[np.arange(len(at)), wanted.astype(np.intp)])
            return np.square(answers[:, 0] - layout.centre - layout.spread * wanted)

        owners, (step, unit) = steps.owner[ends[at] - 1], self._time_unit
        cut = len(usual) < len(cases) or (each_step and steps.lengths.max() > _SAMPLE_STEPS)
        return Sample(
            errors=scrambled_errors,
            error_name="cross-entropy" if layout.classes else "RMSE",
            squared=not layout.classes,
            blocks=blocks_from(self.blocks[self.split.validation[owners]], owners),
            inputs={name: [i for i, other in enumerate(names) if other == name] for name in names},
            gaps=(own - donor).reshape(-1, len(names)),
            length=len(lags),
            lagged=each_step,
            step=step,
            unit=unit,
            caveat=f"History beyond {len(lags):,} steps was not examined." * bool(cut),
        )

    def _cases(self, longest: int) -> tuple[Indices, Indices, Indices]:
        """List the validation cases that have a truth, the row after each, and how many steps lead up to that."""
        steps, cases = self.validation.steps, np.flatnonzero(np.isfinite(self.validation.truth))
        ends = cases + 1 if self.settings.each_step else (steps.starts + steps.lengths)[cases]
        return cases, ends, np.minimum(steps.position[ends - 1] + 1, longest)

    @property
    def _time_unit(self) -> tuple[float, str]:
        return (1, "steps") if self.settings.rate is None else (1000 * HOP, "ms")
