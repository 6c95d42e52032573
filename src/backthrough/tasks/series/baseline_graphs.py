"""`seasonal` and `ets` may read more than a window, so their graphs run along all the steps that are given.

Each takes the targets (B, steps, K) and gives (B, L, K), as `naive` and `smoothing` do for a panel.
"""

from typing import Any

import numpy as np

from backthrough.tasks import Arrays
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import seasonal_lags
from backthrough.tasks.series.smoothing import (
    FADING,
    LARGEST_EXPONENT,
    RULED_OUT,
    SHARPNESS,
    handicap,
    period_of,
    trend_reach,
)
from backthrough.tasks.shared.graph import DOUBLE, Graph


def seasonal(g: Graph, y: str, layout: WindowLayout) -> Any:
    last = _last_row(g, y)
    rows = g.Sub(last, seasonal_lags(layout).astype(np.int64))
    earlier = g.Gather(y, g.Where(g.Less(rows, 0), last, rows), axis=1)
    return _present_or(g, earlier, g.Gather(y, [-1], axis=1))


def smoothing(g: Graph, y: str, layout: WindowLayout, fitted: Arrays) -> Any:
    """Each candidate of each target runs as a column of its own."""
    period, leads = period_of(fitted, layout), np.array(layout.leads, np.int64)
    (targets, count), logged, turning = (
        fitted["logged"].shape,
        fitted["logged"].ravel(),
        fitted["seasonal"].ravel(),
    )
    alpha, beta, gamma, phi = fitted["smoothing"].reshape(-1, 4).T
    power = float(fitted["power"])
    y = g.Gather(y, np.arange(targets, dtype=np.int64).repeat(count), axis=2)

    def scaled(s: Graph, real: str) -> Any:
        return s.Where(logged, s.Log(s.Where(s.Greater(real, 0.0), real, np.nan)), real)

    def unscaled(s: Graph, value: str) -> Any:
        return s.Where(logged, s.Exp(s.Min(value, LARGEST_EXPONENT)), value)

    def step(
        s: Graph, level: str, trend: str, season: str, seen: str, errors: str, scored: str, real: str
    ) -> list[str]:
        """Keep the season turned so that the next row's phase comes first."""
        real, scored = s.Unsqueeze(real, [1]), s.Add(scored, 1.0)
        value, trend = scaled(s, real), s.Mul(trend, phi)
        due, expected = s.Slice(season, [0], [1], [1]), s.Add(_present_or(s, level, value), trend)
        error = _present_or(s, s.Sub(s.Sub(value, expected), due), 0.0)
        missed = _present_or(s, s.Abs(s.Sub(unscaled(s, s.Add(expected, due)), real)), 0.0)
        missed = s.Where(s.Greater(scored, 0.0), s.Pow(missed, power), 0.0)
        errors = s.Add(
            s.Mul(errors, FADING), s.Where(s.And(logged, s.LessOrEqual(real, 0.0)), RULED_OUT, missed)
        )
        seen = s.Add(seen, s.Cast(s.Equal(value, value), to=DOUBLE))
        n = s.Max(seen, 2.0 * period)
        least = s.Min(s.Div(1 + 3 * phi, s.Add(n, 1.0)), 1.0)
        gain = s.Max(alpha, least)
        turn = s.Max(beta, s.Div(s.Add(gain, s.Mul(least, 0.5)), s.Add(n, 1.0)))
        shift = s.Max(gamma, s.Div(s.Mul(s.Sub(1.0, gain), turning * float(period)), n))
        turned = s.Concat(s.Slice(season, [1], [period], [1]), s.Add(due, s.Mul(error, shift)), axis=1)
        level, trend = s.Add(expected, s.Mul(error, gain)), s.Add(trend, s.Mul(error, turn))
        return [level, trend, turned, seen, errors, scored]

    level, trend, season = _first_state(g, scaled(g, y), period)
    zero = g.Mul(trend, 0.0)
    first = [level, trend, g.Mul(season, turning * 1.0), zero, zero, g.Sub(zero, 2.0 * period)]
    level, trend, season, _, errors, scored = g.scan(step, first, y)
    line = g.Add(level, g.Mul(trend, trend_reach(phi, leads[:, None])))
    each = unscaled(g, g.Add(line, g.Gather(season, (leads - 1) % period, axis=1)))
    settled = g.And(g.GreaterOrEqual(scored, 0.0), g.Equal(level, level))
    unfollowed = g.And(logged, g.LessOrEqual(g.Gather(y, [-1], axis=1), 0.0))
    each = g.Where(g.And(settled, g.Not(unfollowed)), each, seasonal(g, y, layout))
    evidence = g.Mul(g.Sqrt(g.Max(scored, 0.0)), g.Log(g.Add(errors, 1 / RULED_OUT)))
    merit = g.Sub(g.Mul(evidence, -SHARPNESS / power), handicap(fitted["smoothing"]).ravel())
    merit, each = (g.Reshape(part, [0, 0, targets, count]) for part in (merit, each))
    return g.ReduceSum(g.Mul(g.Softmax(merit, axis=3), each), [3], keepdims=0)


def _first_state(g: Graph, y: str, period: int) -> list[str]:
    """Give the level and the trend (B, 1, K), and the season (B, period, K), as `smoothing.first_state` does."""
    rows = np.arange(2 * period, dtype=np.int64).reshape(2, period)
    first = g.Gather(y, g.Min(rows, _last_row(g, y)), axis=1)  # (B, 2, period, K)
    present, time = g.Cast(g.Equal(first, first), to=DOUBLE), rows[..., None] + 1.0

    def mean(values: Any, *axes: int) -> Any:
        total = g.ReduceSum(_present_or(g, g.Mul(values, present), 0.0), list(axes))
        return g.Div(total, g.ReduceSum(present, list(axes)))

    def rise(values: Any) -> Any:
        means = mean(values, 2)
        return g.Sub(g.Gather(means, [1], axis=1), g.Gather(means, [0], axis=1))

    trend = _present_or(g, g.Div(rise(first), rise(time)), 0.0)
    flat = g.Sub(first, g.Mul(trend, time))
    level = mean(flat, 1, 2)
    season = _present_or(g, mean(g.Sub(flat, level), 1), 0.0)
    return [g.Squeeze(part, [1]) for part in (level, trend, season)]


def _last_row(g: Graph, y: str) -> Any:
    return g.Sub(g.Gather(g.Shape(y), 1), 1)


def _present_or(g: Graph, value: str, other: Any) -> Any:
    return g.Where(g.Equal(value, value), value, other)
