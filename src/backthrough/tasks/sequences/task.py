"""A user's sequences, read and divided."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.sequences import SequencesSettings
from backthrough.stats import Subject
from backthrough.tasks import Results, Task
from backthrough.tasks.sequences import charts, sound
from backthrough.tasks.sequences.dataset import Dataset, read_dataset
from backthrough.tasks.sequences.division import divide_sequences
from backthrough.tasks.sequences.fold import SequencesFold
from backthrough.tasks.sequences.listing import named_files
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.preparation import SequencesPreparation
from backthrough.tasks.sequences.steps import Scaling
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.blending import blend_methods
from backthrough.tasks.shared.targets import MOST_BLENDED
from backthrough.wording import counted, listed, quoted

UPDATES, EPOCHS = 1500, (10, 100)  # The default epochs aim at so many updates, within these bounds.
TRUNCATE = 500
NOISE = 0.5


class SequencesTask(Task[SequencesSettings, SequenceNetwork, Indices]):
    preparation_class = SequencesPreparation

    def __init__(self, data: object, settings: SequencesSettings) -> None:
        self.dataset = dataset = read_dataset(data, settings)
        self.notes = [*dataset.notes, self._what_is_predicted()]
        self.division = divide_sequences(dataset, self.notes)
        self.folds = len(self.division.tests)
        self.blends = len(dataset.truth) * len(dataset.classes) <= MOST_BLENDED
        train = self.division.split(0).train
        group = None if self.division.group is None else str(self.division.group.name)
        self.settings = replace(_with_defaults(dataset, train), group=group)
        fold = self.fold(0)
        self.target, self.metrics, self.loss_name = fold.target, fold.target.metrics, fold.target.loss_name
        self.offer(fold.preparation.baselines, fold.preparation.job)
        self.extra_inputs = _extra_inputs(fold.preparation.scaling, dataset.inputs)
        self.notes += [f"The models read {self._inputs()}.", self.division.sentence, *self.division.warnings]

    @staticmethod
    def named_files(data: object, settings: SequencesSettings) -> list[Path]:
        found = []
        for source in (data, settings.test) if settings.files else ():
            with suppress(InputError):  # Reading the data will say what is wrong.
                found += [] if source is None else named_files(source, settings)
        return found

    def fold(self, index: int) -> SequencesFold:
        return SequencesFold(self.settings, self.dataset, self.division.split(index), self.division.blocks)

    def title(self) -> str:
        dataset = self.dataset
        out_of = f", out of {len(dataset.classes)} classes" if dataset.classes else ""
        return f"Each {self._case}'s {dataset.target}{out_of}"

    @property
    def _case(self) -> str:
        return "step" if self.dataset.settings.each_step else "sequence"

    def _what_is_predicted(self) -> str:
        dataset = self.dataset
        classes = f" The classes are {listed(map(quoted, dataset.classes), 12)}." if dataset.classes else ""
        if not dataset.settings.each_step:
            return f"The target {quoted(dataset.target)} belongs to the whole sequence.{classes}"
        blanks = int(np.isnan(dataset.truth).sum())
        unscored = f" It is blank at {counted(blanks, 'step')}, which count only as inputs." if blanks else ""
        forwards = "belongs to each step, so the models read forwards only"
        return f"The target {quoted(dataset.target)} {forwards}.{unscored}{classes}"

    def _inputs(self) -> str:
        settings, inputs = self.settings, self.dataset.inputs
        if settings.rate is None:
            described = [f"{counted(len(inputs), 'input')} ({listed(inputs, 4)})"]
        else:
            bands = f"log-mel bands of {1000 * sound.WINDOW:g} ms every {1000 * sound.HOP:g} ms at {settings.rate:,} Hz"
            others = [name for name in inputs if not name.startswith("band ")]
            described = [f"{len(inputs) - len(others)} {bands}", *others]
        return ", and ".join([*described, *self.extra_inputs])

    def pooling(self) -> str:
        tested = np.concatenate(self.division.tests)
        count = int(np.isfinite(self.dataset.truth[self.dataset.cases(tested)]).sum())
        if self.folds == 1:
            return f"A fit's scores pool the {counted(count, f'test {self._case}')}."
        return f"A fit's scores pool the {self._case}s of its test fold. The {self.folds} folds hold {count:,} in all."

    def methods(self, results: Results[SequenceNetwork]) -> str:
        settings, dataset, lengths = self.settings, self.dataset, self.dataset.steps.lengths
        span = (f"{lengths.min():,} to " if np.ptp(lengths) else "") + counted(int(lengths.max()), "step")
        target = f"one of {len(dataset.classes)} classes" if dataset.classes else "a number"
        if settings.each_step:
            network = "A recurrent layer read forwards, and a linear head read its output at each step."
        else:
            reading = "from both ends" if settings.bidirectional else "forwards"
            pooled = "last output" if settings.pooling == "last" else f"{settings.pooling} over time"
            network = f"A recurrent layer read each sequence {reading}, and a linear head read its {pooled}."
        interval = f" The {settings.interval:.0%} intervals came from the errors on validation data."
        lone = (
            self.folds > 1 and min(len(set(self.division.blocks[test])) for test in self.division.tests) == 1
        )
        return (
            f"There were {counted(len(lengths), 'sequence')} of {span}, with {target} for each {self._case}. "
            f"{self.division.sentence} The models read {self._inputs()}, in the standard units of the training part. "
            f"{network}"
            f"{blend_methods(results)}{interval * (not dataset.classes)}"
            f" The blocks of test cases were {self.division.unit}s."
            + " As a fold held only one of those, the variance between folds stood in for theirs."
            * lone
        )

    def sections(self, results: Results[SequenceNetwork]) -> list[Section]:
        return charts.sections(results, self.dataset, self.division, self.target)

    def subject(self, results: Results[SequenceNetwork]) -> Subject:
        return Subject(target=self.dataset.target, leak=self.division.leak)

    def findings(self, results: Results[SequenceNetwork]) -> list[str]:
        return [*self.division.warnings, *self.target.findings(results)]


def _extra_inputs(scaling: Scaling, inputs: list[str]) -> list[str]:
    masked = [name for name, has in zip(inputs, scaling.masked, strict=True) if has]
    masks = [f"a mask of the missing values of {listed(masked, 4)}"] * bool(masked)
    return masks + ["the time step, as the times are uneven"] * scaling.timed


def _with_defaults(dataset: Dataset, train: Indices) -> SequencesSettings:
    """Fill in the settings that depend on the data."""
    settings, lengths = dataset.settings, dataset.steps.lengths[train]
    if settings.each_step and settings.bidirectional:
        raise InputError("--bidirectional would let a step's prediction read the steps after it.")
    if settings.truncate and not settings.each_step:
        raise InputError(
            "--truncate is for a target at each step, and this one belongs to the whole sequence."
        )
    truncate = (settings.truncate or TRUNCATE) if settings.each_step else None
    size = settings.batch_size or int(np.clip(len(train) // 12, 4, 32))
    updates = math.ceil(len(train) / size) * (math.ceil(lengths.mean() / truncate) if truncate else 1)
    epochs = settings.epochs or int(np.clip(math.ceil(UPDATES / updates), *EPOCHS))
    return replace(
        settings,
        truncate=truncate,
        init=settings.init or ("chrono" if settings.each_step and not settings.own_cells else "default"),
        noise=NOISE * (bool(dataset.classes) and not settings.each_step)
        if settings.noise is None
        else settings.noise,
        batch_size=size,
        epochs=epochs,
        patience=settings.patience or math.ceil(epochs / 2),
        bidirectional=not settings.each_step if settings.bidirectional is None else settings.bidirectional,
    )
