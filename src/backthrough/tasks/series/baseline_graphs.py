"""`seasonal` and `ets` may read more than a window, so their graphs run along all the steps that are given.

Each takes the targets (B, steps, K) and gives (B, L, K), as `naive` and `smoothing` do for a panel.
"""

from typing import Any

import numpy as np

from backthrough.tasks import Arrays
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import seasonal_lags
from backthrough.tasks.series.smoothing import LARGEST_EXPONENT, period_of, trend_reach
from backthrough.tasks.shared.graph import DOUBLE, Graph


def seasonal(g: Graph, y: str, layout: WindowLayout) -> Any:
    last = _last_row(g, y)
    rows = g.Sub(last, seasonal_lags(layout).astype(np.int64))
    earlier = g.Gather(y, g.Where(g.Less(rows, 0), last, rows), axis=1)
    return _present_or(g, earlier, g.Gather(y, [-1], axis=1))


def smoothing(g: Graph, y: str, layout: WindowLayout, fitted: Arrays) -> Any:
    period, leads, logged = period_of(fitted, layout), np.array(layout.leads, np.int64), fitted["logged"]
    alpha, beta, gamma, phi = fitted["smoothing"].T
    values = g.Where(logged, g.Log(g.Where(g.Greater(y, 0.0), y, np.nan)), y)

    def step(s: Graph, level: str, trend: str, season: str, seen: str, value: str) -> list[str]:
        """Keep the season turned so that the next row's phase comes first."""
        value, trend = s.Unsqueeze(value, [1]), s.Mul(trend, phi)
        due, expected = s.Slice(season, [0], [1], [1]), s.Add(_present_or(s, level, value), trend)
        error = _present_or(s, s.Sub(s.Sub(value, expected), due), 0.0)
        seen = s.Add(seen, s.Cast(s.Equal(value, value), to=DOUBLE))
        n = s.Max(seen, 2.0 * period)
        least = s.Min(s.Div(1 + 3 * phi, s.Add(n, 1.0)), 1.0)
        gain = s.Max(alpha, least)
        turn = s.Max(beta, s.Div(s.Add(gain, s.Mul(least, 0.5)), s.Add(n, 1.0)))
        shift = s.Max(gamma, s.Div(s.Mul(s.Sub(1.0, gain), float((period > 1) * period)), n))
        turned = s.Concat(s.Slice(season, [1], [period], [1]), s.Add(due, s.Mul(error, shift)), axis=1)
        return [s.Add(expected, s.Mul(error, gain)), s.Add(trend, s.Mul(error, turn)), turned, seen]

    first = _first_state(g, values, period)
    level, trend, season, _ = g.scan(step, [*first, g.Mul(first[1], 0.0)], values)
    line = g.Add(level, g.Mul(trend, trend_reach(phi, leads[:, None])))
    forecast = g.Add(line, g.Gather(season, (leads - 1) % period, axis=1))
    forecast = g.Where(logged, g.Exp(g.Min(forecast, LARGEST_EXPONENT)), forecast)
    settled = g.And(g.GreaterOrEqual(_last_row(g, y), 2 * period - 1), g.Equal(level, level))
    unfollowed = g.And(logged, g.LessOrEqual(g.Gather(y, [-1], axis=1), 0.0))
    return g.Where(g.And(settled, g.Not(unfollowed)), forecast, seasonal(g, y, layout))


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
