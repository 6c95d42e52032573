"""A user's log or pieces are read, split and described."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings import flag
from backthrough.settings.events import EventsSettings
from backthrough.stats import Subject
from backthrough.tasks import Results, Task
from backthrough.tasks.events import charts
from backthrough.tasks.events.corpus import Corpus
from backthrough.tasks.events.division import DividedCorpus
from backthrough.tasks.events.fold import ENOUGH_SEQUENCES, Batch, EventsFold
from backthrough.tasks.events.frames.fold import FrameFold
from backthrough.tasks.events.frames.preparation import FramePreparation
from backthrough.tasks.events.logs.fold import LogFold
from backthrough.tasks.events.logs.preparation import LogPreparation
from backthrough.tasks.events.predictor import Predictor
from backthrough.tasks.events.preparation import EventsPreparation
from backthrough.tasks.events.reading import read_training
from backthrough.tasks.shared.blending import blend_methods
from backthrough.tasks.shared.division import for_reading
from backthrough.tasks.shared.optimisers import WITH_EMBEDDINGS
from backthrough.wording import counted


class _Stored(FramePreparation):
    """A stored run says which of the two kinds it is."""

    @classmethod
    def stored_as(cls, values: Mapping[str, Any]) -> type[EventsPreparation]:
        return LogPreparation if values["learned"].get("is_log") else FramePreparation


class EventsTask(Task[EventsSettings, Predictor, Batch]):
    preparation_class = _Stored

    def __init__(self, data: object, settings: EventsSettings) -> None:
        self.notes = []
        corpus = read_training(data, for_reading(settings), self.notes)
        _check_options(corpus, settings)
        self.parts = DividedCorpus(corpus, settings, self.notes)
        parts = self.parts.judged
        self.kind = LogFold if corpus.is_log else FrameFold
        self.split: EventsFold = self.kind.of(parts, settings)
        blocks, held = self.parts.division.blocks, self.parts.division.splits[0]
        self.settings, self.split.blocks = self.split.settings, (blocks[held.validation], blocks[held.test])

        self.metrics, self.loss_name = self.split.metrics, self.split.metrics[0].heading
        self.offer(self.split.preparation.baselines, self.split.preparation.job)
        if corpus.is_log:
            self.optimiser = WITH_EMBEDDINGS
        self.noun, self.step_noun, self.distinct = corpus.noun, corpus.step_noun, len(parts[0].used)
        self.is_log, unit = corpus.is_log, "event" if corpus.is_log else "frame"
        train, validation, test = (
            f"{counted(len(part.lengths), self.noun)} ({counted(part.size, unit)})" for part in parts
        )
        self.sizes = f"Training has {train}, validation {validation} and test {test}"
        self.notes.append(f"{self.sizes}.")
        if not corpus.is_log and corpus.metre is None and (np.diff(corpus.on.indptr) == 1).all():
            self.notes.append(
                "Every frame has one event. As a log, with no list around each, they would get a softmax."
            )
        if unknown := self.split.validation.unknown + self.split.test.unknown:
            self.notes.append(
                "Events that the training part does not have are scored as one event, in "
                f"{counted(unknown, f'validation or test {self.step_noun}')}."
            )

    def fold(self, index: int) -> EventsFold:
        return self.split if index < self.folds else self.kind.of(self.parts.final, self.settings)

    def title(self) -> str:
        if self.is_log:
            return f"The next step of a case: its end, or one of {counted(self.distinct, 'event')}"
        return f"The next frame, out of {counted(self.distinct, 'event')}"

    def pooling(self) -> str:
        steps = counted(self.split.test.size, f"test {self.step_noun}")
        ends = ": every event, and the end of every case that had ended" * self.is_log
        return f"A fit's scores pool the {steps}{ends}."

    def methods(self, results: Results[Predictor]) -> str:
        step, enough = self.step_noun, len(self.split.test.lengths) >= ENOUGH_SEQUENCES
        return (
            f"{self.sizes}, {self.parts.how}. There were {counted(self.distinct, 'distinct event')}. "
            f"{self.split.methods()} The score is the negative log-likelihood of a {step}, averaged over all test "
            f"{step}s, with {f'{self.parts.division.unit}s' if enough else f'stretches of {step}s'} as blocks."
            f"{blend_methods(results, 'a weighted mean of the probabilities of whole steps')}"
        )

    def sections(self, results: Results[Predictor]) -> list[Section]:
        position = charts.by_position(results, self.split.test, self.loss_name, self.noun, self.step_noun)
        return [
            Section(title="Convergence", figures=charts.convergence(results, self.loss_name)),
            Section(title="Predictions", figures=[*self.split.figures(results), position]),
        ]

    def subject(self, results: Results[Predictor]) -> Subject:
        return Subject(
            measure=self.metrics[1] if self.is_log else None,
            leak=self.parts.division.leak,
            meanings={"persistence": "going by the last frame"},
        )

    def findings(self, results: Results[Predictor]) -> list[str]:
        joint = (
            "With `--joint`, each event is scored given the frame's earlier ones. So this NLL is not comparable with "
            "that of a run without it, or with published figures for independent notes."
        )
        return self.parts.division.warnings + [joint] * self.settings.joint


def _check_options(corpus: Corpus, settings: EventsSettings) -> None:
    """Refuse an option that this kind of data would ignore."""
    read = "a log" if corpus.is_log else "MIDI" if corpus.metre else "frames"
    suits = {
        "a log": (corpus.is_log, ("top", "embedding")),
        "frames": (not corpus.is_log, ("transpose", "joint")),
        "MIDI": (corpus.metre is not None, ("step",)),
        "a table": (corpus.columns is not None, ("dates", "decimal", "sheet", "group")),
    }
    for kind, (suited, names) in suits.items():
        for name in names:
            if getattr(settings, name) and not suited:
                raise InputError(f"{flag(name)} is for {kind}, and this data was read as {read}.")
