"""After judging, a model is fitted to all the rows of a file: the comparison's own, or a newer one.

A cell goes on from its judged weights, and a baseline is fitted anew with the choices that validation made.
No row is left to calibrate on, so the quantiles come from the errors of the judged model on the latest rows,
which it never trained on.
"""

import copy
import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import Arrays, CellClass, Preparation, Refit
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.baselines import Training, Validation
from backthrough.tasks.series.forecasts import Model, forecast
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.oddities import mean_changes, odd_series
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.preprocessing import Preprocessing
from backthrough.tasks.series.pretrained import MOST_WINDOWS, VALIDATION_SHARE, Chronos
from backthrough.tasks.series.splits import FEWEST_WINDOWS, TRAINING, candidates, sample, scored, spread
from backthrough.tasks.series.training import WindowProblem, training_examples
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.training.problem import device_of
from backthrough.wording import counted, listed, quoted

FEWEST_EPOCHS = 0.3  # As a share of those that the judged weights took. More new rows get more.
RATE = 0.5  # As a share of the judged fit's peak learning rate.
WATCHED_WINDOWS = 512


class SeriesRefit(WindowProblem, Refit[SeriesSettings, Forecaster, Rows]):
    def __init__(
        self,
        panel: Panel,
        judged: Preprocessing,
        preprocessing: Preprocessing,
        notes: list[str],
        slow: Chronos | None,
    ) -> None:
        """`preprocessing` is `judged` with its scales taken from all of `panel`."""
        assert isinstance(preprocessing, Preparation)
        self.preparation, self.settings, self.notes = preprocessing, judged.settings, notes
        self.windows, self.judged = Windows(panel, preprocessing), Windows(panel, judged)
        layout, places = judged.layout, self.judged.places
        fresh = panel.rows_after(judged.scaling.trained_until[places])
        if panel.recipe.grid.unit == "rows" and (fresh == panel.ends).all():
            fresh = panel.starts  # Row numbers start anew in a file.
        rows = panel.ends - panel.starts
        last_part = panel.ends - np.maximum(
            np.ceil((1 - TRAINING) * rows).astype(np.intp), 2 * FEWEST_WINDOWS
        )
        middle = np.where(fresh > panel.starts, fresh, last_part)
        earlier = mean_changes(panel, layout, panel.starts, middle)
        odd = odd_series(earlier, mean_changes(panel, layout, middle, panel.ends))

        found = candidates(panel, layout, panel.ends)
        own, first = panel.series_of[found.origins], found.origins + layout.leads[0]
        usable = ~odd[own] & (self.windows.places[own] >= 0)
        self.all, _ = found.among(usable, "training")
        new = self.all[self.all + layout.leads[-1] >= fresh[panel.series_of[self.all]]]
        self.training = np.concatenate([self.all, new])  # The judged weights know the others already.
        self.examples = training_examples(self.windows, self.all)
        self.new_share = len(new) / max(len(self.all), 1)

        unseen = usable & (first >= fresh[own])
        telling = unseen & (first >= last_part[own]) & ~(earlier == 0).all(axis=1)[own]
        held, _ = found.among(telling if telling.sum() >= FEWEST_WINDOWS else unseen, "validation")
        if len(held) < FEWEST_WINDOWS:
            raise InputError(
                f"The file gives {counted(len(held), 'window')} after the rows that the run's models were first "
                f"trained on, and calibrating takes at least {FEWEST_WINDOWS}. Give the whole series, up to now."
            )
        self.held = scored(held, preprocessing.scaling.gain.size)
        if slow:  # A comparison has made its forecasts already, and an update takes under half as long.
            ready = np.intersect1d(held, [*panel.remembered]).astype(np.intp)
            most = int(VALIDATION_SHARE * min(slow.affordable(panel, layout, held), MOST_WINDOWS))
            self.held = (
                ready if len(ready) >= FEWEST_WINDOWS else spread(self.held, max(most, FEWEST_WINDOWS))
            )
        self._truth, self._scale = self.windows.truth(self.held), self.windows.scale(self.held)
        self._forecasts: dict[tuple[str, int | None], Floats] = {}

        known = np.flatnonzero(~np.isnan(panel.truth).all(axis=1) & ~odd[panel.series_of])
        newest = panel.when(known[panel.moments[known].argmax()])
        self.extent = f"all {len(known):,} rows that have a target, up to {newest}"
        if odd.any():
            self.extent += (
                f", but not the odd series {listed(quoted(panel.ids[s]) for s in np.flatnonzero(odd))}"
            )

    def training_of(
        self, judged: Forecaster, cell: CellClass, settings: SeriesSettings, epochs: int
    ) -> tuple[Self, Forecaster]:
        problem, more = copy.copy(self), math.ceil(epochs * max(self.new_share - 0.05, FEWEST_EPOCHS) - 1e-9)
        problem.settings = replace(
            settings, epochs=more, patience=more, learning_rate=RATE * settings.learning_rate
        )
        return problem, judged

    def validation_loss(self, model: Forecaster) -> float:
        """Give the loss on some training windows, which shows only whether the fit is sound."""
        pieces = self.windows.pieces(sample(self.training, WATCHED_WINDOWS))
        x, ahead, wanted, factor = map(torch.cat, zip(*map(self.examples.at, pieces), strict=True))
        device = device_of(model)
        return float(self.loss(wanted, factor, model(x.to(device), ahead.to(device))))

    def fitted(self, judged: Model, refitted: Model) -> Arrays:
        windows, fitted = self.windows, judged.fitted
        made = quantiles.Forecasts(self.held, self._forecast(judged), self._truth, self._scale)
        calibration = quantiles.calibrate(made, windows.panel, windows.preprocessing)
        if judged.kind == "baseline":
            held = Validation(
                self.held, lambda values: float(np.nanmean(np.abs(values - self._truth))), self.held, fitted
            )
            train = Training(windows, self.all, windows.panel.ends)
            fitted = self.preparation.baseline(judged.name).fit(self.preparation.job, train, held)
        return fitted | calibration

    @torch.no_grad()
    def _forecast(self, judged: Model) -> Floats:
        """Forecast the held rows with a judged model. A blend's members have usually done so already."""
        if judged.kind == "blend":
            shares = zip(judged.fitted["shares"], judged.members, strict=True)
            return np.asarray(sum(share * self._forecast(member) for share, member in shares))
        if (key := (judged.name, judged.seed)) not in self._forecasts:
            self._forecasts[key] = forecast(judged, self.judged, self.held)
        return self._forecasts[key]
