"""Some series have no usable scale: one that never moved in training, or one that took off after it."""

import numpy as np

from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.shared.arrays import Floats

ODD = 10  # An odd series moves this many times more than it did, and than the middling series has come to.


def mean_changes(panel: Panel, layout: WindowLayout, starts: Rows, ends: Rows, power: int = 1) -> Floats:
    """Give each series' mean absolute change (S, K) over a season, or else a step, between two of its rows.

    On the training period this is MASE's denominator, or with the `power` 2 RMSSE's. It is 0 for a constant, and
    NaN without two values.
    """
    rows, series, count = np.arange(len(panel)), panel.series_of, len(panel.ids)
    inside = (rows >= starts[series]) & (rows < ends[series])
    result = np.full((count, panel.truth.shape[1]), np.nan)
    for lag in dict.fromkeys((1, layout.season or 1)):
        later = np.flatnonzero(inside & (rows - lag >= panel.starts[series]))
        for k, truth in enumerate(panel.truth.T):
            change = np.abs(truth[later] - truth[later - lag])
            change[change <= 1e-13 * np.abs(truth[later])] = 0  # This is only rounding.
            own, change = series[later][~np.isnan(change)], change[~np.isnan(change)]
            number = np.bincount(own, minlength=count)
            mean = (np.bincount(own, change**power, count) / np.where(number, number, np.nan)) ** (1 / power)
            result[:, k] = np.where((mean > 0) | np.isnan(result[:, k]), mean, result[:, k])
    return result


def odd_series(earlier: Floats, later: Floats) -> Flags:
    """Mark the series (S,) whose changes have grown so that their scaled errors would outweigh all others'."""
    with np.errstate(divide="ignore", invalid="ignore"):
        growth = np.fmax.reduce(later / earlier, axis=1)
    known = np.sort(growth[~np.isnan(growth)])
    return np.asarray(growth > ODD * max(known[(len(known) - 1) // 2] if len(known) else 1, 1))
