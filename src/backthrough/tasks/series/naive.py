"""Forecasts that need no fitting. Two are baselines, and a cell corrects one of the three."""

from enum import IntEnum

import numpy as np

from backthrough.tasks.series.gaps import filled
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.shared.arrays import Floats


class Anchor(IntEnum):
    LAST = 0  # the window's last value
    SEASONAL = 1  # the latest value at the same point of the season
    MEAN = 2  # the window's mean


def seasonal_lags(layout: WindowLayout) -> Rows:
    """(L,): how far before the origin the latest value in the same phase as each lead lies."""
    return np.asarray(-np.array(layout.leads) % (layout.season or 1), np.intp)


class Naive:
    def __init__(self, panel: Panel, layout: WindowLayout) -> None:
        self.panel, self.layout = panel, layout
        self.filled = filled(panel, layout)
        self.values = self.filled[:, : len(panel.recipe.targets)]
        self.sums = np.pad(np.nancumsum(self.values, axis=0), ((1, 0), (0, 0)))

    def forecast(self, anchor: Anchor, origins: Rows, seen: int, *, real: bool = False) -> Floats:
        """(B, L, K) from the last `seen` rows. The last value stands in for one that is out of sight.

        With `real` it also does for one in a gap, as in an exported file.
        """
        rows = np.minimum(origins + 1 - self.panel.starts[self.panel.series_of[origins]], seen)
        value = self.values[origins][:, None]
        if anchor is Anchor.MEAN:
            value = ((self.sums[origins + 1] - self.sums[origins + 1 - rows]) / rows[:, None])[:, None]
        if anchor is Anchor.SEASONAL:
            lags = seasonal_lags(self.layout)
            values = self.panel.values[:, : self.values.shape[1]] if real else self.values
            earlier = values[origins[:, None] - np.where(lags < rows[:, None], lags, 0)]
            return np.where(np.isnan(earlier), value, earlier)
        return np.repeat(value, len(self.layout.leads), axis=1)

    def baseline(self, name: str, origins: Rows) -> Floats:
        """Forecast by `persistence` or `seasonal`, which may look back as far as its series goes."""
        return self.forecast(
            Anchor.SEASONAL if name == "seasonal" else Anchor.LAST, origins, len(self.panel), real=True
        )
