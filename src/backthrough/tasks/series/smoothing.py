"""The baseline `ets`: exponential smoothing with a damped trend and a season, as Holt and Winters gave it.

With the error e = y − (level + φ·trend + season) of each new value,

    level += φ·trend + α·e        trend = φ·trend + β·e        season += γ·e

The first state is only a guess from two seasons, which small weights would keep for ever. So after n values, or
two seasons of m if that is more, each weight is at least about what a least-squares fit to them all would use:

    α ≥ a = (1 + 3φ)/(n + 1)      β ≥ (α + a/2)/(n + 1)      γ ≥ (1 − α)·m/n

On logarithms, the trend and the season become factors. No one form is chosen, as a short series cannot tell which is
best. All `candidates` run along each series, and a forecast is their mean, weighted by their errors so far:

    log weight = −SHARPNESS·√(rows scored)·log(fading sum of absolute errors one step ahead) − handicap

Where the mean is the aim, the root of the sum of squares takes the place of that sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.shared.arrays import Floats

LONGEST = 500  # The median series has at most this many rows, or `ets` is not run.
MOST_STATES = 500_000  # The candidates of all the series that run at once hold so many numbers.
LARGEST_EXPONENT = 300.0  # An unstable candidate must lose, not overflow.
ALPHAS = 0.05, 0.25, 0.55, 1.0
GAMMAS = 0.02, 0.3  # As shares of 1 − α.
TRENDS = (
    (0.0, 0.0),
    (0.0, 1.0),
    (0.1, 0.9),
)  # These are β as a share of α, and φ: none, a steady and a turning one.
SHARPNESS, FADING = 2.5, 0.99
RULED_OUT = 1e30  # This is the error of a candidate on logarithms, at a value that has none.


def shapes(targets: int) -> Shapes:
    return {
        "smoothing": (targets, None, 4),
        "logged": (targets, None),
        "seasonal": (targets, None),
        "power": (),
    }


def period_of(fitted: Arrays, layout: WindowLayout) -> int:
    return layout.season or 1 if fitted["seasonal"].any() else 1


def handicap(weights: Floats) -> Floats:
    """Count against the candidates (..., 4) that follow noise, which errors one step ahead punish too little."""
    return np.asarray(weights[..., 0] + 2 * (weights[..., 1] > 0))


def trend_reach(phi: Floats, leads: Rows) -> Floats:
    """Give φ + φ² + … + φ^lead."""
    return np.where(phi == 1, leads, phi * (1 - phi**leads) / np.where(phi == 1, 1, 1 - phi))


def candidates(layout: WindowLayout, rows: float, targets: int, *, squared: bool) -> Arrays:
    """List each target's candidates. Some have a season if the `rows` that a series trains on hold over two."""
    gammas = (0.0, *GAMMAS) if layout.season and rows > 2 * layout.season else (0.0,)
    each = [
        (alpha, beta * alpha, gamma * (1 - alpha), phi, logged, gamma > 0)
        for alpha, (beta, phi), gamma, logged in product(ALPHAS, TRENDS, gammas, (False, True))
    ]
    table = np.array([each] * targets)
    forms = {"smoothing": table[..., :4].copy(), "logged": table[..., 4] > 0, "seasonal": table[..., 5] > 0}
    return forms | {"power": np.array(1.0 + squared)}


def forecast_smoothing(
    fitted: Arrays, panel: Panel, layout: WindowLayout, origins: Rows, naive: Floats
) -> Floats:
    """Forecast (B, L, K) from all rows up to each origin.

    `naive` stands in for two seasons after a start, and for a candidate on logarithms where the last value has none.
    """
    result, leads, period = naive.copy(), np.array(layout.leads), period_of(fitted, layout)
    place, power = np.full(len(panel), -1), float(fitted["power"])
    place[origins] = np.arange(len(origins))
    ends = panel.starts.copy()
    np.maximum.at(ends, panel.series_of[origins], origins + 1)
    spans = np.stack([panel.starts, ends])[:, ends - panel.starts >= 2 * period]
    size = max(MOST_STATES // (fitted["logged"].shape[1] * max(period, len(leads))), 1)
    for k, first in product(range(naive.shape[2]), range(0, spans.shape[1], size)):
        weights, logged, seasonal = (fitted[name][k] for name in ("smoothing", "logged", "seasonal"))
        y, (starts, ends) = panel.truth[:, k], spans[:, first : first + size]
        for state in _states(y, starts, ends, period, weights, logged[:, None], seasonal[:, None], power):
            rows = starts[state.series] + state.step
            if (scored := state.step + 1 - 2 * period) < 0 or not (wanted := place[rows] >= 0).any():
                continue
            at, each = place[rows[wanted]], state.forecast(leads, wanted)
            each[logged] = np.where(y[rows[wanted], None] <= 0, np.nan, _exponential(each[logged]))
            merit = (
                -SHARPNESS / power * np.sqrt(scored) * np.log(state.errors[:, wanted] + 1 / RULED_OUT)
                - handicap(weights)[:, None]
            )
            share = np.exp(merit - merit.max(axis=0))[..., None]
            each = np.where(np.isnan(each), naive[at, :, k], each)
            result[at, :, k] = (share * each).sum(axis=0) / share.sum(axis=0)
    return result


@dataclass(frozen=True)
class _State:
    """The state after row `step` of those `series` that are so long, for each of P candidates."""

    step: int
    series: Rows
    level: Floats  # (P, series)
    trend: Floats
    errors: Floats
    season: Floats  # (P, series, period)
    damping: Floats  # (P, 1)

    def forecast(self, leads: Rows, wanted: Flags) -> Floats:
        """Give (P, wanted series, leads): level + (φ + φ² + … + φ^lead)·trend + season."""
        reach = trend_reach(self.damping, leads)
        season = self.season[:, wanted][..., (self.step + leads) % self.season.shape[2]]
        return np.asarray(self.level[:, wanted, None] + self.trend[:, wanted, None] * reach[:, None] + season)


def _states(
    y: Floats,
    starts: Rows,
    ends: Rows,
    period: int,
    weights: Floats,
    logged: Flags,
    seasonal: Flags,
    power: float,
) -> Iterator[_State]:
    """Run all series and all candidates side by side. A missing value corrects nothing."""
    order = np.argsort(starts - ends, kind="stable")  # Those still running are then the first.
    starts, lengths = starts[order], (ends - starts)[order]
    alpha, beta, gamma, phi = weights.T[..., None]
    beginnings = [y[start : start + 2 * period] for start in starts]
    plain, logarithms = (
        zip(*(first_state(scale(each), period) for each in beginnings), strict=True)
        for scale in (np.asarray, _logarithm)
    )
    level, trend, season = (np.array(both)[logged[:, 0] * 1] for both in zip(plain, logarithms, strict=True))
    season *= seasonal[..., None]
    seen, errors = np.zeros(level.shape), np.zeros(level.shape)
    for step in range(lengths[0]):
        running = np.count_nonzero(lengths > step)
        level, trend, season = level[:, :running], phi * trend[:, :running], season[:, :running]
        real = y[starts[:running] + step]
        value = np.where(logged, _logarithm(real), real)
        level = np.where(np.isnan(level), value, level)  # The first two seasons had no value.
        expected = level + trend + season[..., step % period]
        missed = np.abs(np.where(logged, _exponential(expected), expected) - real) * (step >= 2 * period)
        errors = FADING * errors[:, :running] + np.fmax(missed**power, RULED_OUT * (logged & (real <= 0)))
        error = np.nan_to_num(value - expected)
        seen = seen[:, :running] + ~np.isnan(value)
        n = np.maximum(seen, 2 * period)
        least = np.minimum((1 + 3 * phi) / (n + 1), 1)
        gain = np.maximum(alpha, least)
        level = level + trend + gain * error
        trend = trend + np.maximum(beta, (gain + least / 2) / (n + 1)) * error
        season[..., step % period] += np.maximum(gamma, (1 - gain) * seasonal * period / n) * error
        yield _State(step, order[:running], level, trend, errors, season, phi)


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
