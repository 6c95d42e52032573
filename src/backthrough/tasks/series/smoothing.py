"""The baseline `ets`: exponential smoothing with a damped trend and a season, as Holt and Winters gave it.

With the error e = y − (level + φ·trend + season) of each new value,

    level += φ·trend + α·e        trend = φ·trend + β·e        season += γ·e

The first state is only a guess from two seasons, which small weights would keep for ever. So after n values, or
two seasons of m if that is more, each weight is at least about what a least-squares fit to them all would use:

    α ≥ a = (1 + 3φ)/(n + 1)      β ≥ (α + a/2)/(n + 1)      γ ≥ (1 − α)·m/n

On logarithms, the trend and the season become factors. All series of a panel share α, β, γ and φ.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.shared.arrays import Floats

LONGEST = 500  # The median series has at most this many rows, or `ets` is not run.
MOST_STATES = 2_000_000  # The numbers that all candidates hold at once, which limits the series fitted on.
LARGEST_EXPONENT = 300.0  # An unstable candidate must lose, not overflow.
ALPHAS = 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0
GAMMAS = 0.02, 0.1, 0.25, 0.5, 0.8  # As shares of 1 − α.
TRENDS = (0.0, 0.0), *product((0.0, 0.03, 0.15), (0.85, 0.97, 1.0))  # β as a share of α, and φ.


def shapes(targets: int) -> Shapes:
    return {"smoothing": (targets, 4), "logged": (targets,), "seasonal": ()}


def period_of(fitted: Arrays, layout: WindowLayout) -> int:
    return layout.season or 1 if fitted["seasonal"] else 1


def trend_reach(phi: Floats, leads: Rows) -> Floats:
    """Give φ + φ² + … + φ^lead."""
    return np.where(phi == 1, leads, phi * (1 - phi**leads) / np.where(phi == 1, 1, 1 - phi))


def fit_smoothing(panel: Panel, layout: WindowLayout, series: Rows, ends: Rows, scale: Floats) -> Arrays:
    """Choose the weights that would have forecast the rows before `ends` best, in units of `scale` (S, K).

    The first two seasons count too, as a short series has few other origins by which to judge so many candidates.
    """
    seasonal = bool(layout.season and np.median((ends - panel.starts)[series]) > 2 * layout.season)
    period = layout.season or 1 if seasonal else 1
    candidates = np.array(
        [
            (alpha, beta * alpha, gamma * (1 - alpha), phi)
            for alpha, (beta, phi), gamma in product(ALPHAS, TRENDS, GAMMAS if seasonal else [0.0])
        ]
    )
    fitted_on = np.isin(panel.series_of, series) & (np.arange(len(panel)) < ends[panel.series_of])
    positive = np.count_nonzero(panel.truth[fitted_on] <= 0, axis=0) == 0
    series = sample(series, max(MOST_STATES // (len(candidates) * max(period, 20)), 1))
    ends = ends[series]
    starts = np.maximum(panel.starts[series], ends - 2 * LONGEST)
    leads = np.unique([1, layout.leads[0], layout.leads[len(layout.leads) // 2], layout.leads[-1]])

    def errors(target: int, logged: bool) -> Floats:
        y, total = panel.truth[:, target], np.zeros(len(candidates))
        if logged and not positive[target]:
            return total + np.inf
        for state in _states(_logarithm(y) if logged else y, starts, ends, period, candidates):
            rows, last = starts[state.series, None] + state.step + leads, ends[state.series, None] - 1
            truth = np.where(rows <= last, y[np.minimum(rows, last)], np.nan)
            forecast = _exponential(state.forecast(leads)) if logged else state.forecast(leads)
            missed = np.abs(forecast - truth) / scale[series[state.series], target, None]
            total += np.nansum(missed, axis=(1, 2))
        return total

    tried = np.array([[errors(k, False), errors(k, True)] for k in range(panel.truth.shape[1])])
    logged, best = np.divmod(tried.reshape(len(tried), -1).argmin(axis=1), len(candidates))
    return {"smoothing": candidates[best], "logged": logged.astype(bool), "seasonal": np.array(seasonal)}


def forecast_smoothing(
    fitted: Arrays, panel: Panel, layout: WindowLayout, origins: Rows, naive: Floats
) -> Floats:
    """Forecast (B, L, K) from all rows up to each origin.

    `naive` stands in for two seasons after a start, and where the last value has no logarithm.
    """
    result, leads, period = naive.copy(), np.array(layout.leads), period_of(fitted, layout)
    place = np.full(len(panel), -1)
    place[origins] = np.arange(len(origins))
    ends = panel.starts.copy()
    np.maximum.at(ends, panel.series_of[origins], origins + 1)
    starts, ends = (rows[ends - panel.starts >= 2 * period] for rows in (panel.starts, ends))
    for k, (weights, logged) in enumerate(zip(fitted["smoothing"], fitted["logged"], strict=True)):
        y = panel.truth[:, k]
        for state in _states(_logarithm(y) if logged else y, starts, ends, period, weights[None]):
            places = place[starts[state.series] + state.step]
            if state.step + 1 >= 2 * period and (wanted := places >= 0).any():
                forecast = state.forecast(leads)[0, wanted]
                result[places[wanted], :, k] = _exponential(forecast) if logged else forecast
    unfollowed = fitted["logged"] & (panel.truth[origins, None] <= 0)
    return np.where(np.isnan(result) | unfollowed, naive, result)


@dataclass(frozen=True)
class _State:
    """The state after row `step` of those `series` that are so long, for each of P sets of weights."""

    step: int
    series: Rows
    level: Floats  # (P, series)
    trend: Floats
    season: Floats  # (P, series, period)
    damping: Floats  # (P, 1)

    def forecast(self, leads: Rows) -> Floats:
        """Give (P, series, leads): level + (φ + φ² + … + φ^lead)·trend + season."""
        reach = trend_reach(self.damping, leads)
        season = self.season[..., (self.step + leads) % self.season.shape[2]]
        return np.asarray(self.level[..., None] + self.trend[..., None] * reach[:, None] + season)


def _states(y: Floats, starts: Rows, ends: Rows, period: int, weights: Floats) -> Iterator[_State]:
    """Run all series and all sets of weights side by side. A missing value corrects nothing."""
    if not len(starts):
        return
    order = np.argsort(starts - ends, kind="stable")  # Those still running are then the first.
    starts, lengths = starts[order], (ends - starts)[order]
    alpha, beta, gamma, phi = weights.T[..., None]
    seen = np.zeros(len(starts))
    first = [first_state(y[start : start + n], period) for start, n in zip(starts, lengths, strict=True)]
    level, trend, season = (np.repeat([part], len(weights), axis=0) for part in zip(*first, strict=True))
    for step in range(lengths[0]):
        running = np.count_nonzero(lengths > step)
        level, trend, season = level[:, :running], phi * trend[:, :running], season[:, :running]
        value = y[starts[:running] + step]
        level = np.where(np.isnan(level), value, level)  # The first two seasons had no value.
        error = np.nan_to_num(value - level - trend - season[..., step % period])
        seen = seen[:running] + ~np.isnan(value)
        n = np.maximum(seen, 2 * period)
        least = np.minimum((1 + 3 * phi) / (n + 1), 1)
        gain = np.maximum(alpha, least)
        level = level + trend + gain * error
        trend = trend + np.maximum(beta, (gain + least / 2) / (n + 1)) * error
        season[..., step % period] += np.maximum(gamma, (1 - gain) * (period > 1) * period / n) * error
        yield _State(step, order[:running], level, trend, season, phi)


def first_state(y: Floats, period: int) -> tuple[float, float, Floats]:
    """Estimate the level, trend and season before the first row from the first two seasons."""
    rows = np.flatnonzero(~np.isnan(y[: 2 * period]))
    if not len(rows):
        return np.nan, 0.0, np.zeros(period)
    early, late = rows[rows < period], rows[rows >= period]
    both = len(early) > 0 and len(late) > 0
    trend = float((y[late].mean() - y[early].mean()) / (late.mean() - early.mean())) if both else 0.0
    flat = y[rows] - trend * (rows + 1)
    counts = np.maximum(np.bincount(rows % period, minlength=period), 1)
    return float(flat.mean()), trend, np.bincount(rows % period, flat - flat.mean(), period) / counts


def _logarithm(y: Floats) -> Floats:
    """Take the logarithm, and treat a value that has none as missing."""
    return np.log(np.where(y > 0, y, np.nan))


def _exponential(x: Floats) -> Floats:
    return np.exp(np.minimum(x, LARGEST_EXPONENT))
