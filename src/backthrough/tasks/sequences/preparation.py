"""A run reads new sequences as it read its own, and predicts for them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.settings.options import declarations
from backthrough.settings.reading import ReadOptions
from backthrough.tables.notes import by_column
from backthrough.tasks import SavedModel
from backthrough.tasks.sequences.baselines import BASELINES
from backthrough.tasks.sequences.models import SequenceModels
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.reading import read
from backthrough.tasks.sequences.recordings import Recordings
from backthrough.tasks.sequences.steps import Steps
from backthrough.tasks.sequences.tabular import Known
from backthrough.wording import counted

if TYPE_CHECKING:
    from backthrough.streaming import Stream
_FAR = 10  # An input so many spreads from the training mean is pointed out, as is a time step off by this factor.


class SequencesPreparation(SequenceModels):
    baselines = BASELINES

    def predict(
        self, data: object, model: SavedModel[SequenceNetwork], options: PredictOptions
    ) -> pd.DataFrame:
        """Give each case its likeliest class and every class's probability, or its number and an interval."""
        layout, settings = self.layout, self.settings
        reading: dict[str, Any] = {name: getattr(options, name) for name in declarations(ReadOptions)}
        reading["missing"], known = settings.missing, Known(layout.codes, settings.dates, layout.real)
        recordings = read(data, replace(settings, **reading), known, labelled=False)
        recordings.check_channels(layout.channels)
        raw = Steps(recordings.values(layout.inputs), recordings.lengths, recordings.gaps)
        if (empty := ~np.logical_or.reduceat(~np.isnan(raw.values).all(1), raw.starts)).any():
            raise InputError(
                f"The sequence {recordings.name_of(int(empty.argmax()))} has no value of any input."
            )
        scaled = self.scaling(raw)
        found = self.target.columns(self.answers(model, scaled), model.fitted)
        cases = self._cases(recordings, raw)
        cases = cases.rename(columns={name: f"{name} (given)" for name in found})
        predictions = pd.concat([cases, pd.DataFrame(found)], axis=1)
        predictions.attrs["notes"] = [*map(str, recordings.about.notes), *self._oddities(raw, scaled)]
        return predictions

    def _cases(self, recordings: Recordings, raw: Steps) -> pd.DataFrame:
        """Name each case by its sequence, and a step by its time or else its number."""
        cases = recordings.about.frame[recordings.ids]
        if not self.settings.each_step:
            return cases
        cases = cases.take(raw.owner).reset_index(drop=True)
        if times := [name for name in recordings.settings.time if name in recordings.steps]:
            return cases.join(recordings.steps[times])
        return cases.join(pd.Series(raw.position + 1, name="step"), rsuffix=" number")

    def _oddities(self, raw: Steps, scaled: Steps) -> list[str]:
        """Point out what training did not prepare the models for."""
        inputs, scaling, notes = self.layout.inputs, self.scaling, []
        holes = np.isnan(raw.values).sum(0) * (~scaling.masked & (scaling.factor > 0))
        if counts := {name: int(count) for name, count in zip(inputs, holes, strict=True) if count}:
            notes.append(
                f"Training had no missing values where these are, so the last value stands in: {by_column(counts)}."
            )
        far = (np.abs(scaled.values[:, : len(inputs)]) > _FAR).sum(0)
        if counts := {name: int(n) for name, n in zip(inputs, far, strict=True) if n > len(raw.values) / 20}:
            notes.append(
                f"Many values lie far from those of training, so check their units: {by_column(counts)}."
            )
        if raw.gaps is not None and scaling.usual_gap and len(gaps := raw.gaps[raw.gaps > 0]):
            usual, here = scaling.usual_gap, np.median(gaps)
            if not scaling.timed and (odd := int(scaling.off_the_usual(gaps).sum())):
                notes.append(
                    f"Training had a time step of {usual:g}, and the models take every step as that long. "
                    f"Here {counted(odd, 'step is', 'steps are')} not."
                )
            elif not 1 / _FAR < here / usual < _FAR:
                notes.append(
                    f"The usual time step is {here:g}, and in training it was {usual:g}. Check its unit."
                )
        return notes

    def stream(self, model: SavedModel[SequenceNetwork]) -> "Stream":
        from backthrough.tasks.sequences.streaming import stream  # `predict` does without its compiler.

        return stream(self, model)

    def export(self, model: SavedModel[SequenceNetwork]) -> tuple[bytes, list[str]]:
        from backthrough.tasks.sequences.export import export  # ONNX is an extra.

        return export(self, model)
