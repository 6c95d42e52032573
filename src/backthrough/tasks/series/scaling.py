"""Every scale and choice that is taken from the training period, for each series apart."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.tasks.series.anchors import choose_anchors
from backthrough.tasks.series.calendar import waves
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.naive import Naive
from backthrough.tasks.series.panel import Panel, Rows, mean_of_present
from backthrough.tasks.series.splits import sample
from backthrough.tasks.shared.arrays import Floats

MOST_WINDOWS, MOST_VALUES = 100_000, 2_000_000  # on which the naive forecasts are compared
EARLY_SHARE = 0.7
FLOOR_SHARE = 0.02


@dataclass(frozen=True)
class Scaling:
    """Row `s` of an array belongs to the run's series `s`."""

    centre: Floats  # (S, C) mean
    spread: Floats  # (S, C) standard deviation
    low: Floats  # (S, C) least value
    high: Floats  # (S, C) greatest value
    step: Floats  # (S, C) root mean square of the change from row to row
    seasonal: Floats  # (S, K) mean absolute change over a season, or a step: MASE's denominator
    anchors: Rows  # (L, K) the naive forecast that a cell corrects
    unit: Floats  # (S, K) that forecast's mean absolute error
    gain: Floats  # (L, K) its error at each lead, in units
    floor: Floats  # (K,) 0 for a target that rests on zero, as power or rain do; else −∞

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: np.ascontiguousarray(getattr(self, field.name)) for field in fields(self)}


def fit_scaling(panel: Panel, layout: Layout, ends: Rows, origins: Rows, periods: tuple[str, ...]) -> Scaling:
    """From the rows before `ends`, for each series that has one of the training `origins`."""
    series = np.unique(panel.series_of[origins])
    spans = [slice(panel.starts[s], ends[s]) for s in series]
    centre, spread, low, high, step = np.stack([_describe(panel.values[span]) for span in spans], axis=1)
    truths = [panel.truth[span] for span in spans]
    targets = panel.truth.shape[1]
    spread = _positive(spread, np.ones_like(spread), centre)
    step = _positive(step, spread, centre)
    seasonal = step[:, :targets]
    for lag in (1, layout.season or 1):
        change = np.stack([mean_of_present(np.abs(truth[lag:] - truth[:-lag])) for truth in truths])
        seasonal = _positive(change, seasonal, centre[:, :targets])

    origins = sample(origins, min(MOST_VALUES // (len(layout.leads) * targets) + 1, MOST_WINDOWS))
    own = np.searchsorted(series, panel.series_of[origins])
    present = [np.ones((len(origins), 1)), ((panel.values[origins] - centre[own]) / spread[own])[:, :targets]]
    if panel.clock is not None:
        present += [waves(panel.clock[origins] * harmonic, periods) for harmonic in (1, 2, 3)]
    starts = panel.starts[series][own]
    early = origins - starts < EARLY_SHARE * (ends[series][own] - starts)
    anchors = choose_anchors(panel, layout, origins, seasonal[own], np.hstack(present), early)
    truth = panel.truth[origins[:, None] + layout.leads]
    error = np.abs(Naive(panel, layout).mixed(anchors, origins, layout.lookback) - truth)
    by_series = pd.DataFrame(mean_of_present(error, axis=1)).groupby(own).mean().reindex(range(len(series)))
    unit = _positive(by_series.to_numpy(), seasonal, centre[:, :targets])
    gain = np.nan_to_num(mean_of_present(error / unit[own, None]), nan=1.0)

    values = np.concatenate(truths)
    rests = ~(values < 0).any(axis=0) & ((values == 0).mean(axis=0) >= FLOOR_SHARE)
    return Scaling(
        centre, spread, low, high, step, seasonal, anchors, unit, gain, np.where(rests, 0.0, -np.inf)
    )


def _describe(values: Floats) -> Floats:
    """(5, C). A column at a time, so that a large file is never copied whole."""
    return np.array(
        [
            (
                np.nanmean(c),
                np.nanstd(c),
                np.nanmin(c),
                np.nanmax(c),
                np.sqrt(mean_of_present(np.diff(c) ** 2)),
            )
            for c in map(np.ascontiguousarray, values.T)
        ]
    ).T


def _positive(scale: Floats, otherwise: Floats, level: Floats) -> Floats:
    """`scale`, unless it is undefined or mere rounding error at this level."""
    return np.where(scale > 1e-13 * np.abs(level), scale, otherwise)
