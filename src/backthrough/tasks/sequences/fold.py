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
from backthrough.tasks.sequences.steps import ColumnLayout, Scaling, stretches
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.batches import bucketed, by_length
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.target_fold import Part, TargetFold, widened
from backthrough.tasks.shared.targets import Classes, Numbers, Truth
from backthrough.training.problem import device_of
from backthrough.training.truncation import truncated

_PROBE_STEPS, _PROBE_CASES, _ABLATION_CASES = 256, 16, 256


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
        """Take validation cases, each with the steps that lead up to it."""
        (steps, truth), each_step = self.validation, self.settings.each_step
        cases = np.flatnonzero(np.isfinite(truth))
        ends = cases + 1 if each_step else (steps.starts + steps.lengths)[cases]
        spans = np.minimum(steps.position[ends - 1] + 1, _PROBE_STEPS)
        if not len(cases) or (usual := np.median(spans)) < 2:
            return None
        long_enough = np.flatnonzero(spans >= (usual if each_step else 2))
        chosen = np.random.default_rng(0).permutation(long_enough)[:_ABLATION_CASES]
        few = chosen[:_PROBE_CASES]

        def windows(at: Indices, last: int) -> tuple[Tensor, Tensor]:
            lengths = np.minimum(spans[at], min(last, int(usual)) if each_step else last)
            return stretches(steps.values, ends[at] - lengths, lengths), torch.from_numpy(lengths)

        def losses(outputs: Tensor, at: Indices) -> Tensor:
            return errors(
                outputs[-1] if each_step else outputs, torch.from_numpy(truth[cases[at]]).to(outputs)
            )

        def ablate(model: SequenceNetwork, last: int) -> Tensor:
            x, lengths = windows(chosen, last)
            return losses(model(x.to(device_of(model)), lengths), chosen).cpu()

        sound, names = self.settings.rate is not None, self.preparation.scaling.names(self.dataset.inputs)
        return Probe(
            inputs=windows(few, _PROBE_STEPS),
            loss=lambda outputs: losses(outputs, few).mean(),
            input_names=names,
            ablate=ablate,
            error_name=self.target.loss_name,
            step=1000 * HOP if sound else 1,
            unit="ms" if sound else "steps",
        )
