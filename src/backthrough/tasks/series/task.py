"""A user's table as a forecasting job."""

from typing import Any

import numpy as np

from backthrough.figures import Section
from backthrough.settings.series import SeriesSettings
from backthrough.tables import prepare_series
from backthrough.tasks import Results, Task
from backthrough.tasks.series import charts
from backthrough.tasks.series.fold import SeriesFold, epoch_windows
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.metrics import METRICS, Main
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.preparation import SeriesPreparation
from backthrough.tasks.series.splits import TRAINING, cut, divide, scored
from backthrough.wording import counted, listed, quoted

LOSS_NAMES = {"mae": "absolute error", "mse": "squared error", "huber": "Huber loss"}


class SeriesTask(Task[SeriesSettings, Forecaster, Rows]):
    preparation_class = SeriesPreparation

    def __init__(self, data: Any, settings: SeriesSettings) -> None:
        found = prepare_series(
            data, settings, train_until=settings.validation_from or settings.test_from or TRAINING
        )
        self.settings, self.folds = settings, settings.folds
        self.layout = Layout.of(settings, found.recipe.grid)
        self.panel = Panel(found.series, found.recipe)
        self.cuts = cut(self.panel, found.series, settings)
        # Folds are cut now so that one with too few windows is refused before any training.
        self.parts = [
            divide(self.panel, self.layout, self.cuts.fold(i, self.folds)) for i in range(self.folds)
        ]

        # Errors in different units, or at very different levels, can only be pooled once scaled.
        mixed = len(self.panel.ids) > 1 or len(found.recipe.targets) > 1
        self.main: Main = "mase" if mixed else "rmse" if settings.loss == "mse" else "mae"
        self.metrics = [METRICS[self.main], *(metric for key, metric in METRICS.items() if key != self.main)]
        self.loss_name = METRICS[self.main].label
        self.baselines = (
            ("persistence", "seasonal", "ridge") if self.layout.season else ("persistence", "ridge")
        )
        self.notes = [*found.notes, *self._window_notes()]

    def fold(self, index: int) -> SeriesFold:
        cuts = self.cuts.fold(index, self.folds)
        return SeriesFold(self.panel, self.layout, cuts, self.parts[index], self.settings, self.main)

    def title(self) -> str:
        recipe, series = self.panel.recipe, len(self.panel.ids)
        many = f" of {series:,} series" if series > 1 else ""
        lookback = recipe.grid.span(self.layout.lookback)
        return f"{listed(recipe.targets, 3)}{many}, {self._ahead()} from {lookback}"

    def methods(self) -> str:
        recipe, layout, settings = self.panel.recipe, self.layout, self.settings
        span = recipe.grid.span
        known = f", with the future values of {listed(recipe.known)}" if recipe.known else ""
        seasonal = f", the value a season ({span(layout.season)}) earlier" if layout.season else ""
        jitter = (
            f" In training, each window's levels were shifted by normal noise with {settings.jitter:g} times "
            "the deviation of their means over eighths of the training period."
        )
        return (
            f"We forecast {listed(recipe.targets)} {self._ahead()} from the last {span(layout.lookback)} of "
            f"{listed(recipe.columns)}{known}. {self._split()} No window spanned a gap or had targets in two "
            "periods. Each column entered as its level, held within the training range, and as its change "
            "from step to step, both scaled on the training period of its own series."
            f"{jitter if settings.jitter else ''} A linear head on the last recurrent state corrected a "
            "naive forecast (last value, seasonal value or window mean), chosen for each lead on training "
            f"data, and was trained on the {LOSS_NAMES[settings.loss]}. The baselines were the last "
            f"value{seasonal} and ridge regression on the window, with its penalty chosen on validation "
            f"data. The {settings.interval:.0%} prediction intervals came from quantiles of the validation "
            "errors."
        )

    def sections(self, results: Results[Forecaster]) -> list[Section]:
        return charts.sections(
            self.panel, self.layout, self.parts, self.settings.interval, self.main, results
        )

    def findings(self, results: Results[Forecaster]) -> list[str]:
        fits = results.of(results.best)
        coverage = np.mean([fit.outcome.test["coverage"] for fit in fits if fit.outcome is not None])
        wanted = self.settings.interval
        sentence = (
            f"The {wanted:.0%} prediction intervals of {results.best} held {coverage:.0%} of the test values."
        )
        if 1 - coverage > 1.5 * (1 - wanted):
            sentence += (
                " The test period was harder than the validation period that set them: they are too narrow."
            )
        return [sentence]

    def _ahead(self) -> str:
        span, leads = self.panel.recipe.grid.span, self.layout.leads
        if self.settings.horizon is not None and len(leads) > 1:
            return f"up to {span(leads[-1])} ahead"
        return f"{listed(map(span, leads), 4)} ahead"

    def _split(self) -> str:
        first, cuts = self.parts[0], self.cuts
        counts = len(first.training), len(first.validation), sum(len(parts.test) for parts in self.parts)
        if cuts.shared or len(self.panel.ids) == 1:
            validation, test = (f" from {self._earliest(rows)}" for rows in (cuts.validation, cuts.test))
            subject = "The data was split"
        else:
            subject, validation, test = "Each series was split", "", ""
        text = (
            f"{subject} in time order: {counts[0]:,} windows for training, "
            f"{counts[1]:,} for validation{validation} and {counts[2]:,} for the test{test}."
        )
        if self.folds > 1:
            text += (
                f" The test was cut into {self.folds} folds, and training and validation moved up to each."
            )
        return text

    def _earliest(self, rows: Rows) -> str:
        inside = rows[rows < self.panel.ends]
        return self.panel.when(inside[self.panel.times[inside].argmin()])

    def _window_notes(self) -> list[str]:
        panel, last, notes = self.panel, self.parts[-1], [self._split()]
        if last.in_gaps:
            notes.append(f"Left out {counted(last.in_gaps, 'window')} that would have spanned a gap.")
        if last.unobserved:
            notes.append(
                f"Left out {counted(last.unobserved, 'window')} with no real value of the target "
                "in the last input row, or none to forecast."
            )
        untrained = np.setdiff1d(np.arange(len(panel.ids)), panel.series_of[self.parts[0].training])
        if len(untrained):
            names = listed(quoted(panel.ids[s]) for s in untrained)
            notes.append(
                f"Left out {counted(len(untrained), 'series', 'series')} with no training window: {names}."
            )
        if (drawn := epoch_windows(len(last.training), self.settings)) != len(last.training):
            notes.append(f"An epoch draws {counted(drawn, 'window')} from the training period (--windows).")
        used = len(scored(last.test, len(self.layout.leads) * len(panel.recipe.targets)))
        if used < len(last.test):
            notes.append(
                f"Every model is scored on the same {used:,} of the {len(last.test):,} test windows."
            )
        if self.layout.season is None:
            notes.append("The time gives no season, so there is no seasonal baseline. --season sets one.")
        return notes
