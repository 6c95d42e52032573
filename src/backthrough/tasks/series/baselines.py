"""A cell has to beat naive forecasts, exponential smoothing, ridge regression, boosted trees and, if asked, Chronos."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backthrough.tasks import Arrays, Baseline
from backthrough.tasks.series import boosted, intermittent, ridge, smoothing
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.pretrained import NAME, Chronos
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.boosted_trees import BoostedTrees


class Job(NamedTuple):
    layout: WindowLayout
    targets: int
    history: bool  # The models read the targets' past.
    pretrained: Chronos | None
    rows: float = 0  # The median series has so many. Only `suits` is told of this and the next.
    intermittent: bool = False


class Training(NamedTuple):
    windows: Windows
    origins: Rows
    ends: Rows  # Each series' training period ends before this row.

    def by_series(self, values: Floats, statistic: str) -> Floats:
        """Sum up (N, K) values over each series' training rows, in a table like `Scaling`'s. Any other has −∞."""
        panel, rows = self.windows.panel, len(self.windows.preprocessing.ids) + 1
        places = self.windows.places[panel.series_of]
        kept = (np.arange(len(panel)) < self.ends[panel.series_of]) & (places >= 0)
        table = pd.DataFrame(values[kept]).groupby(places[kept]).agg(statistic).reindex(range(rows))
        return np.array(table.fillna(-np.inf), np.float64, order="C")


class Validation(NamedTuple):
    origins: Rows
    error: Callable[[Floats], float]
    """Score the forecasts from `origins`, lower being better."""
    counted: Rows
    """These origins have a value that is scored."""
    chosen: Arrays | None = None
    """A refit trains on these rows too, so it should keep the choices in the judged model's arrays."""


Forecast = Callable[[Windows, Rows], Floats]
"""A model forecasts (B, L, K) values in the data's units, from B origins."""


@dataclass(frozen=True)
class FromView:
    """A model that reads only its window, in PyTorch, can be exported too."""

    of_view: Callable[[View], Tensor]

    def __call__(self, windows: Windows, origins: Rows) -> Floats:
        with torch.no_grad():
            return torch.cat([self.of_view(windows.view(each)) for each in windows.pieces(origins)]).numpy()


def _naive(name: str, phrase: str, suits: Callable[[Job], bool]) -> Baseline[Job, Any, Forecast]:
    return Baseline(
        name=name,
        phrase=phrase,
        fit=lambda job, train, held: {},
        predictor=lambda job, fitted: lambda windows, origins: windows.naive.baseline(name, origins),
        shapes=lambda job: {},
        suits=suits,
        trivial=True,
    )


def _fit_constant(job: Job, train: Training, held: Validation) -> Arrays:
    """Take the one number that suits the loss best, so that no model seems to learn by finding a better one."""
    squared = train.windows.preprocessing.settings.loss == "mse"
    return {"level": train.by_series(train.windows.panel.truth, "mean" if squared else "median")}


def _constant(fitted: Arrays, view: View) -> Tensor:
    level = view.own_rows(torch.from_numpy(fitted["level"])[:, None]) + view.zero
    return level.where(level > -np.inf, view.scale.centre).expand(-1, len(view.layout.leads), -1)


def _fit_tsb(job: Job, train: Training, held: Validation) -> Arrays:
    chance = train.by_series(np.sign(train.windows.panel.truth.clip(0)), "mean")
    if held.chosen:
        return {"chance": chance, "smoothing": held.chosen["smoothing"]}
    return intermittent.fit_tsb(chance, train.windows, held.origins, held.error)


def _fit_ets(job: Job, train: Training, held: Validation) -> Arrays:
    panel = train.windows.panel
    rows = np.median((train.ends - panel.starts)[np.unique(panel.series_of[train.origins])])
    squared = train.windows.preprocessing.settings.loss == "mse"
    return smoothing.candidates(job.layout, float(rows), job.targets, squared=squared)


def _ets(fitted: Arrays, windows: Windows, origins: Rows) -> Floats:
    naive = windows.naive.baseline("seasonal", origins)
    values = smoothing.forecast_smoothing(fitted, windows.panel, windows.layout, origins, naive)
    floor = torch.cat([windows.view(piece).floor for piece in windows.pieces(origins)])
    return np.asarray(np.maximum(values, floor.numpy()))


def _fit_ridge(job: Job, train: Training, held: Validation) -> Arrays:
    return ridge.fit(train.windows, train.origins, held.origins, held.error, held.chosen)


def _fit_boosted(job: Job, train: Training, held: Validation) -> Arrays:
    if held.chosen:
        return boosted.refit_boosted(train.windows, train.origins, held.chosen)
    return boosted.choose_boosted(train.windows, train.origins, held.counted)


def _pretrained(job: Job, fitted: Arrays) -> Forecast:
    if job.pretrained is None:
        raise ValueError("the run names no pretrained model")
    return job.pretrained.forecast


BASELINES: list[Baseline[Job, Any, Forecast]] = [
    _naive("persistence", "the last value", lambda job: job.history),
    _naive(
        "seasonal", "the value a season earlier", lambda job: job.history and job.layout.season is not None
    ),
    Baseline(
        name="constant",
        phrase="each series' training median, or its mean under a squared loss",
        fit=_fit_constant,
        predictor=lambda job, fitted: FromView(partial(_constant, fitted)),
        shapes=lambda job: {"level": (None, job.targets)},
        trivial=True,
    ),
    Baseline(
        name="tsb",
        phrase="the Teunter-Syntetos-Babai method, with its two weights chosen on validation data",
        fit=_fit_tsb,
        predictor=lambda job, fitted: FromView(partial(intermittent.forecast_tsb, fitted)),
        shapes=lambda job: intermittent.shapes(job.targets),
        suits=lambda job: job.history and job.intermittent,
    ),
    Baseline(
        name="ets",
        phrase="a mean of many forms of exponential smoothing, weighted by their errors so far on each series",
        fit=_fit_ets,
        predictor=lambda job, fitted: partial(_ets, fitted),
        shapes=lambda job: smoothing.shapes(job.targets),
        suits=lambda job: job.history and job.rows <= smoothing.LONGEST,
    ),
    Baseline(
        name="ridge",
        phrase="ridge regression on the window, with its penalty chosen on validation data",
        fit=_fit_ridge,
        predictor=lambda job, fitted: FromView(partial(ridge.forecast_ridge, fitted)),
        shapes=lambda job: ridge.shapes(len(job.layout.leads) * job.targets),
    ),
    Baseline(
        name="boosted",
        phrase="gradient-boosted trees on lags and the head's inputs, with their number chosen on validation data",
        fit=_fit_boosted,
        predictor=lambda job, fitted: FromView(
            partial(boosted.forecast_boosted, BoostedTrees.restore(fitted))
        ),
        shapes=lambda job: boosted.shapes(job.targets),
    ),
    Baseline(
        name=NAME,
        phrase="a pretrained forecaster, with no training on these data",
        fit=lambda job, train, held: {},
        predictor=_pretrained,
        shapes=lambda job: {},
        suits=lambda job: job.pretrained is not None,
        exportable=False,
    ),
]
