"""Prediction intervals from the errors on validation data (split conformal prediction).

Errors often grow with the level: solar power is certain at night. So each is first divided by a
width, a straight line in the forecast's level, and the quantiles are taken of what is left.
"""

import math

import numpy as np

from backthrough.tasks import Arrays
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

NARROWEST = 0.1  # the least width, as a share of the mean


def calibrate(windows: Windows, origins: Rows, forecast: Floats, share: float) -> Arrays:
    """`interval_width` (2, K), an intercept and a slope, and `interval_bounds` (2, L, K)."""
    error = (windows.truth(origins) - forecast) / windows.unit(origins)
    level = _level(windows, origins, forecast)
    line = np.stack([_line(level[..., k], np.abs(error[..., k])) for k in range(error.shape[2])], axis=1)
    bounds = np.apply_along_axis(_bounds, 0, error / _width(line, level), share)
    return {"interval_width": line, "interval_bounds": np.ascontiguousarray(bounds)}


def interval(windows: Windows, origins: Rows, forecast: Floats, fitted: Arrays) -> tuple[Floats, Floats]:
    """The low and high ends (B, L, K), in the data's units."""
    width = _width(fitted["interval_width"], _level(windows, origins, forecast)) * windows.unit(origins)
    low, high = (
        np.maximum(forecast + end * width, windows.scaling.floor) for end in fitted["interval_bounds"]
    )
    return low, high


def _level(windows: Windows, origins: Rows, forecast: Floats) -> Floats:
    scaling = windows.scaling
    at = windows.scale_of[origins][:, None], slice(forecast.shape[2])
    return (np.clip(forecast, scaling.low[at], scaling.high[at]) - scaling.centre[at]) / scaling.spread[at]


def _width(line: Floats, level: Floats) -> Floats:
    return np.asarray(np.maximum(line[0] + line[1] * level, NARROWEST))


def _line(level: Floats, size: Floats) -> Floats:
    """Least squares of relative size on level. The slope shrinks if validation saw few levels."""
    level, size = level[~np.isnan(size)], size[~np.isnan(size)]
    if not size.any():
        return np.array([1.0, 0.0])
    slope = np.mean((level - level.mean()) * size / size.mean()) / (level.var() + 0.1)
    return np.array([1 - slope * level.mean(), slope])


def _bounds(errors: Floats, share: float) -> Floats:
    """The order statistics that leave (1 − share) / 2 of new errors on each side, and hold 0."""
    ordered = np.sort(errors[~np.isnan(errors)])
    if not len(ordered):
        return np.full(2, np.nan)
    rank = max(math.floor((len(ordered) + 1) * (1 - share) / 2 + 1e-9), 1)
    return np.array([min(ordered[rank - 1], 0.0), max(ordered[-rank], 0.0)])
