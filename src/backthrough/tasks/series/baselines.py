"""Persistence, the seasonal naive forecast, and ridge regression on the window."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from backthrough.tasks import Arrays
from backthrough.tasks.series.calendar import waves
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

MOST_RIDGE_WINDOWS = 50_000
MOST_RIDGE_INPUTS = 1_500
VALUES_AT_ONCE = 2_000_000
PENALTIES = np.logspace(-9, 2, 23)  # for inputs of unit variance, and a mean over windows


def forecast_baseline(name: str, fitted: Arrays, windows: Windows, origins: Rows) -> Floats:
    """(B, L, K) in the data's units."""
    if name == "ridge":
        change = np.concatenate([x @ fitted["weights"] for _, x in _designs(windows, origins)])
        return _from_change(windows, origins, change + fitted["intercept"])
    # The seasonal forecast may look further back than the lookback, as far as its series goes.
    seen = origins + 1 - windows.panel.starts[windows.panel.series_of[origins]]
    return windows.naive.forecast(Anchor.SEASONAL if name == "seasonal" else Anchor.LAST, origins, seen)


def fit_ridge(windows: Windows, training: Rows, validation: Rows, error: Callable[[Floats], float]) -> Arrays:
    """Regress the change from the last value on the window.

    The penalty is the one whose forecast for `validation` has the least `error`.
    """
    training = sample(training, MOST_RIDGE_WINDOWS)
    last = windows.naive.values[training][:, None]
    change = ((windows.truth(training) - last) / windows.unit(training)).reshape(len(training), -1)
    observed = ~np.isnan(change)
    # One decomposition serves all outputs, unless few windows have a truth for every one.
    whole = observed.all(axis=1)
    if whole.mean() >= 0.5 or whole.sum() >= 5 * MOST_RIDGE_INPUTS:
        paths = [_ridge_path(windows, training[whole], change[whole])]
    else:
        columns = zip(change.T, observed.T, strict=True)
        paths = [_ridge_path(windows, training[has], column[has, None]) for column, has in columns]
    weights, intercepts = (np.concatenate(part, axis=-1) for part in zip(*paths, strict=True))

    changes = np.concatenate([x @ weights for _, x in _designs(windows, validation)], axis=1)
    trials = zip(changes, intercepts, strict=True)
    best = np.argmin([error(_from_change(windows, validation, change + bias)) for change, bias in trials])
    return {"weights": np.ascontiguousarray(weights[best]), "intercept": intercepts[best]}


def _ridge_path(windows: Windows, origins: Rows, y: Floats) -> tuple[Floats, Floats]:
    """Weights (penalties, inputs, outputs) and intercepts, from sums that are gathered in pieces."""
    width = _design(windows, origins[:0]).shape[1]
    gram, cross, mean = np.zeros((width, width)), np.zeros((width, y.shape[1])), np.zeros(width)
    count = max(len(origins), 1)
    for part, x in _designs(windows, origins):
        gram += x.T @ x / count
        cross += x.T @ y[part] / count
        mean += x.sum(axis=0) / count
    y_mean, power = y.sum(axis=0) / count, np.diag(gram).copy()
    gram -= np.outer(mean, mean)
    cross -= np.outer(mean, y_mean)
    varies = np.diag(gram) > 1e-10 * power
    inverse = np.where(varies, np.diag(gram), np.inf) ** -0.5
    values, vectors = np.linalg.eigh(gram * np.outer(inverse, inverse))
    vectors *= inverse[:, None]
    weights = vectors @ (vectors.T @ cross / (np.maximum(values, 0) + PENALTIES[:, None])[..., None])
    return weights, y_mean - mean @ weights


def _from_change(windows: Windows, origins: Rows, change: Floats) -> Floats:
    change = change.reshape(len(origins), len(windows.layout.leads), -1) * windows.unit(origins)
    return np.maximum(windows.naive.values[origins][:, None] + change, windows.scaling.floor)


def _designs(windows: Windows, origins: Rows) -> Iterator[tuple[slice, Floats]]:
    size = max(VALUES_AT_ONCE // (windows.layout.lookback * windows.panel.values.shape[1]), 1)
    for start in range(0, len(origins), size):
        part = slice(start, start + size)
        yield part, _design(windows, origins[part])


def _design(windows: Windows, origins: Rows) -> Floats:
    """A row a window: its last values, earlier ones less the last, the calendar and what is known."""
    panel, scaling, lookback = windows.panel, windows.scaling, windows.layout.lookback
    own, columns = windows.scale_of[origins], panel.values.shape[1]
    last, scale = panel.values[origins], scaling.spread[own]
    parts = [(last - scaling.centre[own]) / scale]
    if lookback > 1:
        # (B, C, T − 1), newest first
        earlier = sliding_window_view(panel.values, lookback, axis=0)[origins - lookback + 1, :, -2::-1]
        edges = _lag_blocks(lookback - 1, max(MOST_RIDGE_INPUTS // columns, 3) - 1)
        if len(edges) < lookback:
            earlier = np.add.reduceat(earlier, edges[:-1], axis=2) / np.diff(edges)
        scale[:, : scaling.unit.shape[1]] = scaling.unit[own]
        parts.append((earlier - last[..., None]) / scale[..., None])
    if windows.features.periods and panel.clock is not None:
        parts.append(waves(panel.clock[origins], windows.features.periods))
    parts.append(windows.known(origins))
    return np.concatenate([part.reshape(len(origins), np.prod(part.shape[1:])) for part in parts], axis=1)


def _lag_blocks(lags: int, most: int) -> Rows:
    """The edges of at most `most` blocks: recent lags stand alone, and older ones share a mean."""
    if lags <= most:
        return np.arange(lags + 1)
    alone = most // 2
    return np.concatenate([np.arange(alone), np.linspace(alone, lags, most - alone + 1).astype(np.intp)])
