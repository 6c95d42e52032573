"""A user's table becomes a forecasting job."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.series import SeriesSettings
from backthrough.stats import Subject
from backthrough.tables import prepare_series
from backthrough.tasks import Preparation, Results, Task
from backthrough.tasks.series import charts, quantiles, sentences
from backthrough.tasks.series.baselines import Job
from backthrough.tasks.series.evidence import training_share
from backthrough.tasks.series.fold import SeriesFold
from backthrough.tasks.series.giveaways import without_giveaways
from backthrough.tasks.series.intermittent import check_zeros_are_given, is_intermittent
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.metrics import METRICS, PINBALL, Main
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.precedents import with_precedents
from backthrough.tasks.series.preparation import SeriesPreparation
from backthrough.tasks.series.pretrained import NAME, Chronos
from backthrough.tasks.series.refit import SeriesRefit
from backthrough.tasks.series.splits import TRAINING, Split, cut
from backthrough.tasks.series.training import weight_decay
from backthrough.wording import quoted

INTERMITTENT = (
    "The target is intermittent: it is often 0, at times that no season foretells. So the models aim at the mean, "
    "which keeps totals right, and not at the median (--loss mae)."
)
TRY_PRETRAINED = (
    "No pretrained forecaster was tried. `--pretrained amazon/chronos-2` adds one as a rival and to the blend, for up "
    "to three more minutes."
)


class SeriesTask(Task[SeriesSettings, Forecaster, Rows]):
    preparation_class = SeriesPreparation
    blends_seeds = True
    groundwork_for = NAME

    def __init__(self, data: Any, settings: SeriesSettings) -> None:
        until = settings.validation_from or settings.test_from or TRAINING
        found = prepare_series(data, settings, train_until=until)
        training = training_share(found, settings)
        if training < TRAINING:  # The columns must be chosen without the rows that are now held out.
            found = prepare_series(data, settings, train_until=training)
        self.layout, self.panel = WindowLayout.of(settings, found), Panel(found.series, found.recipe)
        settings = replace(
            settings, lookback=settings.lookback or found.recipe.grid.span(self.layout.lookback)
        )
        self.settings, self.folds, notes = settings, settings.folds, list(found.notes)
        _check_varies(self.panel)
        self.cuts = cut(self.panel, found.series, settings, training)
        if settings.inputs is None:
            fair = without_giveaways(found, self.panel, self.layout, self.cuts.validation, notes)
            self.panel = self.panel if fair is found else Panel(fair.series, fair.recipe)
        if (season := self.layout.season) and season >= (self.cuts.validation - self.panel.starts).max():
            self.layout = replace(self.layout, season=None)
            notes.append(
                f"The training period does not outlast a season of {found.recipe.grid.span(season)}, so there is no "
                "seasonal baseline. --season sets a shorter one."
            )
        elif season is None and settings.history:
            notes.append("The time gives no season, so there is no seasonal baseline. --season sets one.")
        if settings.absent is None and settings.history:
            check_zeros_are_given(self.panel, self.layout.season, self.cuts.validation)
        self.intermittent = is_intermittent(self.panel, self.layout.season, self.cuts.validation)
        if settings.loss is None:
            self.settings = settings = replace(settings, loss="mse" if self.intermittent else "huber")
            notes += [INTERMITTENT] * self.intermittent
        if not self.intermittent:  # A regression on a few sales would be all noise.
            self.layout = with_precedents(self.layout, self.panel, self.cuts.validation)
        # Folds are cut now so that one with too few windows is refused before any training.
        self.splits = [
            Split.of(self.panel, self.layout, self.cuts.fold(i, self.folds)) for i in range(self.folds)
        ]
        self.pretrained = None
        if settings.pretrained is not None:
            self.pretrained = Chronos.named(settings.pretrained, self.panel, self.layout, self.splits)
            self.splits = self.pretrained.sampled(self.panel, self.layout, self.splits)

        if settings.weight_decay is None:
            decay = weight_decay(len(self.splits[0].parts.training), self.layout, settings.learning_rate)
            self.settings = replace(settings, weight_decay=decay)
        self.main = self._main_metric()
        self.metrics = [
            METRICS[self.main],
            *(metric for key, metric in METRICS.items() if key not in (self.main, "rmsse")),
        ]
        if settings.quantiles:
            self.metrics.insert(1, PINBALL)
        self.loss_name = METRICS[self.main].label
        rows = float(np.median(self.panel.ends - self.panel.starts))
        targets = len(found.recipe.targets)
        job = Job(self.layout, targets, settings.history, self.pretrained, rows, self.intermittent)
        self.offer(SeriesPreparation.baselines, job)
        self.description = sentences.Description(
            self.panel, self.layout, settings, self.splits, training < TRAINING, self.pretrained
        )
        self.notes = [*notes, *self.description.notes()]

    def fold(self, index: int) -> SeriesFold:
        return SeriesFold(
            self.panel, self.layout, self.splits[index], self.settings, self.main, self.pretrained
        )

    def groundwork(self, device: str) -> Iterator[tuple[str, float]]:
        if self.pretrained:
            outputs = len(self.layout.leads) * len(self.panel.recipe.targets)
            origins = np.concatenate([part for split in self.splits for part in split.scored(outputs)])
            yield from self.pretrained.prepare(
                self.panel, self.layout, origins, mean=self.settings.loss == "mse"
            )

    def refit(self, judged: Preparation[SeriesSettings, Forecaster]) -> SeriesRefit:
        assert isinstance(judged, SeriesPreparation)
        return judged.refit(self.panel, [], self.pretrained)

    def title(self) -> str:
        return self.description.title()

    def methods(self, results: Results[Forecaster]) -> str:
        return self.description.methods(results)

    def pooling(self) -> str:
        return self.description.pooling()

    def sections(self, results: Results[Forecaster]) -> list[Section]:
        levels, share = quantiles.levels_of(self.settings), self.settings.interval
        return charts.sections(self.panel, self.layout, levels, share, self.main, results)

    def subject(self, results: Results[Forecaster]) -> Subject:
        target, *others = self.panel.recipe.targets
        if others:  # No unit serves them all.
            return Subject(noun="forecasts")
        plain = METRICS["rmse" if self.settings.loss == "mse" else "mae"]
        return Subject(noun="forecasts", target=target, measure=None if plain.key == self.main else plain)

    def findings(self, results: Results[Forecaster]) -> list[str]:
        return self.description.findings(results)

    def advice(self) -> list[str]:
        return [TRY_PRETRAINED] if self.settings.history and not self.pretrained else []

    def _main_metric(self) -> Main:
        """Errors in different units, or at very different levels, can be pooled only once they are scaled."""
        panel = self.panel
        scorable = all(
            not np.isnan(scale[panel.series_of[origins]]).all()
            for split in self.splits
            for scale, origins in (
                (split.scale, split.parts.validation),
                (split.test_scale, split.parts.test),
            )
        )
        squared = self.settings.loss == "mse"
        if (
            len(panel.ids) > 1 or len(panel.recipe.targets) > 1 or (squared and self.intermittent)
        ) and scorable:
            return "rmsse" if squared else "mase"
        return "rmse" if squared else "mae"


def _check_varies(panel: Panel) -> None:
    low, high = (extreme.reduceat(panel.truth, panel.starts) for extreme in (np.fmin, np.fmax))
    for name, varies in zip(panel.recipe.targets, np.sum(high > low, axis=0), strict=True):
        if not varies:
            where = "within any series" if len(panel.ids) > 1 else "at all"
            raise InputError(
                f"The target {quoted(name)} does not change {where}, so there is nothing to forecast. To predict "
                "one value for each whole series, use `backthrough compare sequences`."
            )
