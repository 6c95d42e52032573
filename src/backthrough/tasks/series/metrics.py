"""Scores of forecasts, in the data's units. A value that the file lacks counts for nothing."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.stats import Blocks, Metric, Score, score_totals
from backthrough.tasks.series.panel import Rows, mean_of_present
from backthrough.tasks.series.quantiles import Forecasts
from backthrough.tasks.series.view import TargetScale
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

Main = Literal["mae", "rmse", "mase", "rmsse"]
METRICS = {
    "mae": Metric("mae", "MAE"),
    "rmse": Metric("rmse", "RMSE"),
    "mase": Metric("mase", "MASE"),
    "nse": Metric("nse", "NSE", higher_is_better=True),
    "peak_mae": Metric("peak_mae", "MAE on top 5%"),
    "smape": Metric("smape", "sMAPE", "%"),
    "bias": Metric("bias", "bias", "%"),
    "kge": Metric("kge", "KGE", higher_is_better=True),
    "rmsse": Metric("rmsse", "RMSSE"),  # It is shown only where it decides.
}
PINBALL = Metric("pinball", "pinball loss")
BY_LEAD = ("mae", "mse", "mase", "rmsse", "coverage", "width")
PEAK_QUANTILE = 0.95
EXCERPT_STEPS, EXCERPT_SERIES = 240, 3
THIN = 2  # Scored windows that lie further apart than so many rows are a thin sample.


class Scorer:
    """A scorer holds the truth for some windows. Forecasts are (B, L, K).

    `scale` and `rms` (S, K) are each series' denominators for MASE and RMSSE, which leave out those with NaN.
    With `rolling` origins, few windows reach the far leads, so errors are weighted to give each lead an equal say.
    """

    def __init__(
        self,
        windows: Windows,
        origins: Rows,
        main: Main,
        scale: Floats,
        rms: Floats,
        *,
        rolling: bool = False,
    ) -> None:
        self.windows, self.origins, self.main = windows, origins, main
        self.truth = windows.truth(origins)
        self.observed = ~np.isnan(self.truth)
        self.series = windows.panel.series_of[origins]
        self.scale, self.rms = scale[self.series][:, None], rms[self.series][:, None]
        self.squared, self.unit = main in ("rmse", "rmsse"), {"mase": self.scale, "rmsse": self.rms}.get(main)
        self.scaled = self.observed & ~np.isnan(self.scale)
        self.counted = self.observed if self.unit is None else self.scaled
        reaching = np.maximum(self.observed.any(axis=2).sum(axis=0), 1)[:, None]
        self.weights = np.broadcast_to(reaching.max() / reaching if rolling else 1.0, self.truth.shape)

    @cached_property
    def target_scale(self) -> TargetScale:
        return self.windows.scale(self.origins)

    def with_truth(self, forecast: Floats) -> Forecasts:
        """Pair forecasts with the values that count, for calibration."""
        return Forecasts(
            self.origins, forecast, np.where(self.counted, self.truth, np.nan), self.target_scale
        )

    def residuals(self, forecast: Floats) -> Floats:
        """Give signed errors in the main metric's units, with 0 for a value that does not count."""
        error = forecast - self.truth
        return np.where(self.counted, error if self.unit is None else error / self.unit, 0.0)

    def totals(self, forecast: Floats) -> Floats:
        """Give (B, 2): each window's sum of the main metric's terms, and their number."""
        terms = np.abs(self.residuals(forecast)) ** (2 if self.squared else 1)
        return np.stack([(each * self.weights).sum(axis=(1, 2)) for each in (terms, self.counted)], axis=1)

    def value(self, forecast: Floats) -> float:
        """The main metric."""
        return self._from_totals(self.totals(forecast).sum(axis=0))

    def score(self, forecast: Floats, blocks: Blocks) -> Score:
        return score_totals(self.totals(forecast), self._from_totals, blocks)

    def summary(self, forecast: Floats, target: int | None = None) -> dict[str, float]:
        """Compute every one of `METRICS`, for one target or for all.

        Series and targets differ in level, so each has its own highest values and its own efficiencies, of
        which the median is given.
        """
        pick = (..., slice(None) if target is None else slice(target, target + 1))
        observed = self.observed[pick]
        groups = self.series[:, None, None] * observed.shape[2] + np.arange(observed.shape[2])
        _, group = np.unique(np.broadcast_to(groups, observed.shape)[observed], return_inverse=True)
        truth, values = self.truth[pick][observed], forecast[pick][observed]
        if not len(truth):
            return dict.fromkeys(METRICS, np.nan)
        error, size = np.abs(values - truth), np.abs(values) + np.abs(truth)
        weights, scaled = self.weights[pick][observed], self.scaled[pick][observed]

        def scaled_mean(scale: Floats, power: int) -> float:
            terms = (error / np.broadcast_to(scale[pick], observed.shape)[observed])[scaled] ** power
            return (
                float(np.average(terms, weights=weights[scaled]) ** (1 / power)) if scaled.any() else np.nan
            )

        peaks = truth >= pd.Series(truth).groupby(group).quantile(PEAK_QUANTILE).to_numpy()[group]
        nse, kge = _efficiencies(truth, values, group)
        return {
            "mae": float(np.average(error, weights=weights)),
            "rmse": float(np.sqrt(np.average(error**2, weights=weights))),
            "mase": scaled_mean(self.scale, 1),
            "nse": nse,
            "peak_mae": float(error[peaks].mean()),
            "smape": float(200 * np.average(error / np.where(size > 0, size, 1), weights=weights)),
            "bias": float(100 * (values - truth).sum() / np.abs(truth).sum()) if truth.any() else np.nan,
            "kge": kge,
            "rmsse": scaled_mean(self.rms, 2),
        }

    def pinball(self, quantiles: Floats, levels: Sequence[float]) -> float:
        """Average the pinball loss over the values and the levels of `quantiles` (B, L, K, levels)."""
        over = (self.truth[..., None] - quantiles)[self.observed]
        return float(np.maximum(over * levels, over * (np.array(levels) - 1)).mean())

    def below(self, quantiles: Floats) -> Floats:
        """Count (3, levels) the values, those under each quantile and those up to it, less any that all hit."""
        over = (quantiles - self.truth[..., None])[self.observed]
        over = over[over.any(axis=1) & ~np.isnan(over).any(axis=1)]
        return np.array([np.isfinite(over).sum(0), (over > 0).sum(0), (over >= 0).sum(0)], np.float64)

    def by_lead(self, forecast: Floats, low: Floats, high: Floats) -> Floats:
        """Give (7, L, K): the number of values, and then that number times each of `BY_LEAD`, or RMSSE's square."""
        error, count = np.abs(np.where(self.observed, forecast - self.truth, 0.0)), self.observed.sum(axis=0)
        slack = 1e-9 * self.target_scale.unit.numpy()  # An exact forecast must not miss by rounding.
        inside = np.where(np.isnan(low), np.nan, (low - slack <= self.truth) & (self.truth <= high + slack))
        scaled = (
            np.where(count > 0, mean_of_present(np.where(self.scaled, terms, np.nan)) * count, 0)
            for terms in (error / self.scale, (error / self.rms) ** 2)
        )
        sums = (term.sum(axis=0) for term in (error, error**2, inside, (high - low) * self.observed))
        mae, mse, coverage, width = sums
        return np.stack([count, mae, mse, *scaled, coverage, width])

    def by_series(self, forecast: Floats) -> Floats:
        """Give (2, S): the number of values, and that number times their MASE or, where it decides, RMSSE's square."""
        error = np.abs(forecast - self.truth)
        relative = (error / self.rms) ** 2 if self.main == "rmsse" else error / self.scale
        terms = self.scaled, np.where(self.scaled, relative, 0.0)
        values, (weight, errors) = (
            self._per_series(terms[0]),
            (self._per_series(each * self.weights) for each in terms),
        )
        return np.array([values, errors * values / np.maximum(weight, 1)])

    def _per_series(self, terms: NDArray[np.bool_] | Floats) -> Floats:
        return np.bincount(self.series, terms.sum(axis=(1, 2)), len(self.windows.panel.ids)).astype(float)

    def excerpt(self) -> tuple[Rows, Rows]:
        """Choose windows, and a lead's place in each, to draw: in a few series, the stretch round the highest value.

        Neighbouring windows show one lead. Those of a thin sample show all of theirs.
        """
        drawn, apart = self.observed.any(axis=2), np.diff(self.origins)[np.diff(self.series) == 0]
        if not (thin := len(apart) == 0 or bool(np.median(apart) > THIN)):
            counts = drawn.sum(axis=0)  # In a short period, few reach far.
            drawn &= np.arange(len(counts)) == np.flatnonzero(counts >= 0.5 * counts.max())[-1]
        windows, leads = np.nonzero(drawn)
        rows, first = np.unique(
            self.origins[windows] + np.array(self.windows.layout.leads)[leads], return_index=True
        )
        windows, leads, chosen = windows[first], leads[first], []
        present, size = np.unique(self.series[windows]), EXCERPT_STEPS // (1 + thin)
        for series in present[np.unique(np.linspace(0, len(present) - 1, EXCERPT_SERIES).astype(int))]:
            mine = np.flatnonzero(self.series[windows] == series)
            steps = mine if thin else rows[mine]
            peak = steps[np.nan_to_num(self.truth[windows[mine], leads[mine], 0], nan=-np.inf).argmax()]
            start = max(min(peak - size // 2, steps[-1] + 1 - size), steps[0])
            chosen.extend(mine[(steps >= start) & (steps < start + size)])
        return windows[chosen], leads[chosen]

    def _from_totals(self, totals: Floats) -> float:
        mean = float(totals[0] / totals[1]) if totals[1] else np.nan
        return float(np.sqrt(max(mean, 0.0))) if self.squared else mean


def _efficiencies(truth: Floats, forecast: Floats, group: Rows) -> tuple[float, float]:
    """Give the medians over groups of the Nash-Sutcliffe and the Kling-Gupta efficiency.

    KGE = 1 − √((r − 1)² + (σ ratio − 1)² + (mean ratio − 1)²). A flat forecast has r = 0.
    """
    count = np.bincount(group)

    def mean(values: Floats) -> Floats:
        return np.bincount(group, values) / count

    x, y = truth - mean(truth)[group], forecast - mean(forecast)[group]
    spread, own_spread = np.sqrt(mean(x**2)), np.sqrt(mean(y**2))
    spread[spread <= 1e-13 * np.abs(mean(truth))] = np.nan
    r = mean(x * y) / (spread * np.where(own_spread > 0, own_spread, np.inf))
    ratio = mean(forecast) / np.where(mean(truth) != 0, mean(truth), np.nan)
    nse = 1 - mean((forecast - truth) ** 2) / spread**2
    kge = 1 - np.sqrt((r - 1) ** 2 + (own_spread / spread - 1) ** 2 + (ratio - 1) ** 2)
    return float(pd.Series(nse).dropna().median()), float(pd.Series(kge).dropna().median())
