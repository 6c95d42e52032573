"""Scores of forecasts, in the data's units. A value that the file lacks counts for nothing."""

from typing import Literal

import numpy as np
import pandas as pd

from backthrough.stats import Metric, Score, score_totals
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

Main = Literal["mae", "rmse", "mase"]
METRICS = {
    "mae": Metric("mae", "MAE"),
    "rmse": Metric("rmse", "RMSE"),
    "mase": Metric("mase", "MASE"),
    "nse": Metric("nse", "NSE", higher_is_better=True),
    "peak_mae": Metric("peak_mae", "MAE on top 5%"),
}
BY_LEAD = ("mae", "mse", "mase", "coverage", "width")
PEAK_QUANTILE = 0.95
EXCERPT_STEPS, EXCERPT_SERIES = 240, 3


class Scorer:
    """The truth for some windows. Forecasts are (B, L, K)."""

    def __init__(self, windows: Windows, origins: Rows, main: Main) -> None:
        self.origins, self.main = origins, main
        self.truth = windows.truth(origins)
        self.observed = ~np.isnan(self.truth)
        self.series = windows.scale_of[origins]
        self.scale = windows.scaling.seasonal[self.series][:, None]

    def totals(self, forecast: Floats) -> Floats:
        """(B, 2): each window's sum of the main metric's terms, and their number."""
        error = np.abs(self._error(forecast))
        terms = error**2 if self.main == "rmse" else error / self.scale if self.main == "mase" else error
        return np.stack([terms.sum(axis=(1, 2)), self.observed.sum(axis=(1, 2))], axis=1)

    def value(self, forecast: Floats) -> float:
        """The main metric."""
        return self._from_totals(self.totals(forecast).sum(axis=0))

    def score(self, forecast: Floats, blocks: Rows) -> Score:
        return score_totals(self.totals(forecast), self._from_totals, blocks)

    def summary(self, forecast: Floats, target: int | None = None) -> dict[str, float]:
        """Every metric, for one target or for all.

        Series and targets differ in level, so each has its own highest values and its own
        Nash-Sutcliffe efficiency, of which the median is given.
        """
        pick = (..., slice(None) if target is None else slice(target, target + 1))
        observed = self.observed[pick]
        groups = self.series[:, None, None] * observed.shape[2] + np.arange(observed.shape[2])
        group = np.broadcast_to(groups, observed.shape)[observed]
        error = pd.Series(np.abs(self._error(forecast))[pick][observed])
        truth = pd.Series(self.truth[pick][observed])
        by_group = truth.groupby(group)
        variance = by_group.var(ddof=0)
        efficiency = 1 - (error**2).groupby(group).mean() / variance.where(variance > 0)
        return {
            "mae": float(error.mean(skipna=False)),
            "rmse": float(np.sqrt((error**2).mean(skipna=False))),
            "mase": float(
                (error / np.broadcast_to(self.scale[pick], observed.shape)[observed]).mean(skipna=False)
            ),
            "nse": float(efficiency.dropna().median()),
            "peak_mae": float(error[truth >= by_group.transform("quantile", PEAK_QUANTILE)].mean()),
        }

    def by_lead(self, forecast: Floats, low: Floats, high: Floats) -> Floats:
        """(6, L, K): the number of values, then the sums of `BY_LEAD` over them."""
        error = np.abs(self._error(forecast))
        slack = 1e-9 * self.scale  # an exact forecast must not miss by rounding
        inside = (low - slack <= self.truth) & (self.truth <= high + slack)
        terms = self.observed, error, error**2, error / self.scale, inside, (high - low) * self.observed
        return np.stack([term.sum(axis=0, dtype=np.float64) for term in terms])

    def by_series(self, forecast: Floats, count: int) -> Floats:
        """(2, S): the number of values, and the sum of their scaled errors."""
        terms = self.observed, np.abs(self._error(forecast)) / self.scale
        return np.array(
            [np.bincount(self.series, term.sum(axis=(1, 2)), count) for term in terms], dtype=float
        )

    def excerpt(self) -> Rows:
        """The windows to draw: in a few series, the stretch around the highest value at the last lead."""
        present, chosen = np.unique(self.series), []
        for series in present[np.unique(np.linspace(0, len(present) - 1, EXCERPT_SERIES).astype(int))]:
            mine = np.flatnonzero(self.series == series)
            origins = self.origins[mine]
            peak = origins[np.nan_to_num(self.truth[mine, -1, 0], nan=-np.inf).argmax()]
            start = max(min(peak - EXCERPT_STEPS // 2, origins[-1] + 1 - EXCERPT_STEPS), origins[0])
            chosen.append(mine[(origins >= start) & (origins < start + EXCERPT_STEPS)])
        return np.concatenate(chosen)

    def _error(self, forecast: Floats) -> Floats:
        return np.where(self.observed, forecast - self.truth, 0.0)

    def _from_totals(self, totals: Floats) -> float:
        mean = float(totals[0] / totals[1])
        return float(np.sqrt(max(mean, 0.0))) if self.main == "rmse" else mean
