"""Runs on logs and on frames keep the same things, and read and sample in the same way."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from backthrough.errors import InputError
from backthrough.settings.events import EventsSettings, SampleOptions
from backthrough.tables import ReadOptions
from backthrough.tasks import Preparation, Samples, SavedModel
from backthrough.tasks.events.corpus import Corpus, Learned, Metre
from backthrough.tasks.events.midi import USUAL, pitches_of
from backthrough.tasks.events.predictor import Mixture, Predictor
from backthrough.tasks.events.reading import read_new
from backthrough.tasks.events.sampling import continuations, midi_files_of, sample_table
from backthrough.tasks.events.steps import Steps
from backthrough.wording import counted


@dataclass(frozen=True)
class EventsPreparation(Preparation[EventsSettings, Predictor]):
    mixture: ClassVar[type[Mixture]]

    learned: Learned

    @property
    def events(self) -> list[str]:
        return self.learned.events

    @abstractmethod
    def encode(self, corpus: Corpus, *, open_ended: bool = False) -> Steps:
        """Put a corpus in the run's codes. If it is `open_ended`, each sequence ends in a row for the step to come."""

    def predictor(self, model: SavedModel[Predictor]) -> Any:
        """Make a model of any kind ready to run."""
        if model.kind == "blend":
            return self.mixture([*map(self.predictor, model.members)], model.fitted["shares"])
        return model.network or self.baseline(model.name).predictor(self.job, model.fitted)

    def read(self, data: object, options: ReadOptions, notes: list[str]) -> tuple[Corpus, Steps]:
        """Read sequences that are to be continued."""
        corpus = read_new(data, options, self.learned, notes)
        steps = self.encode(corpus, open_ended=True)
        if steps.unknown:
            notes.append(
                f"{counted(steps.unknown, corpus.step_noun)} held an event that the training data did not have."
            )
        if self.learned.gap_scale and corpus.times is None and corpus.size:
            notes.append("These cases have no times, so the model does without them.")
        return corpus, steps

    def sample(self, data: object, model: SavedModel[Predictor], options: SampleOptions) -> Samples:
        """Continue each sequence of `data`, or start a new one."""
        notes: list[str] = []
        corpus, beginnings = self.read([[]] if data is None else data, options, notes)
        metre = self._metre(corpus, options)
        drawn = list(continuations(self.predictor(model), beginnings, options))
        table = sample_table(corpus, drawn, self.events)
        table.attrs["notes"] = notes
        return Samples(table, partial(midi_files_of, table, metre) if metre else None)

    def _metre(self, corpus: Corpus, options: SampleOptions) -> Metre | None:
        """Say how the samples would be written as MIDI, if they can be."""
        metre = corpus.metre or self.learned.metre
        if options.step is None:
            return metre
        if self.learned.is_log:
            raise InputError("--step is for music, and this run is of a log.")
        pitches_of(self.events, "--step")
        return replace(metre or USUAL, step=options.step)
