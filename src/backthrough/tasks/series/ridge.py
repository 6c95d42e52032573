"""The baseline `ridge` regresses the change from the last value, or the precedents' error, on the whole window."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats

MOST_WINDOWS, MOST_PLAIN = 50_000, 8_000
PLAIN, FULL_TRUST = "plain_", 0.9
MOST_INPUTS = 1_500
SUMMED_AT_ONCE = 1_500  # Adding to the Gram matrix has a cost of its own, which so many windows share.
PENALTIES = np.logspace(-9, 2, 23)  # These suit inputs of unit variance, and a mean over windows.


def shapes(outputs: int) -> Shapes:
    own: Shapes = {"weights": (None, outputs), "intercept": (outputs,), "penalty": ()}
    return own | {PLAIN + name: shape for name, shape in own.items()}


def forecast_ridge(fitted: Arrays, view: View) -> Tensor:
    """Forecast (B, L, K) in the data's units."""
    weights, intercept = torch.from_numpy(fitted["weights"]), torch.from_numpy(fitted["intercept"])
    forecast = _from_change(view, design(view).matmul(weights) + intercept)
    if view.lessons is None:
        return forecast
    plain = forecast_ridge({name: fitted[PLAIN + name] for name in ("weights", "intercept")}, view.plain())
    share = (view.lessons.trust / FULL_TRUST).clamp_max(1.0).transpose(1, 2)
    return plain + (forecast - plain) * share * share


def fit(
    windows: Windows,
    training: Rows,
    validation: Rows,
    error: Callable[[Floats], float],
    chosen: Arrays | None,
) -> Arrays:
    """Fit a model with the penalty that `validation` prefers, or that was `chosen` earlier.

    A linear model cannot heed how many precedents a window has. So a plain one takes over where they are few.
    """

    def one(windows: Windows, training: Rows, prefix: str) -> Arrays:
        if chosen:
            model = fit_ridge(windows, training, chosen[prefix + "penalty"].reshape(1))[0]
        else:
            model = choose_ridge(windows, training, validation, error)
        return {prefix + name: array for name, array in model.items()}

    if not windows.layout.precedents:
        return one(windows, training, "")
    plain = replace(windows.preprocessing, layout=replace(windows.layout, precedents=0))
    return one(windows, training, "") | one(
        Windows(windows.panel, plain, windows.boundaries), sample(training, MOST_PLAIN), PLAIN
    )


def fit_ridge(windows: Windows, training: Rows, penalties: Floats) -> list[Arrays]:
    """Fit a model for each penalty."""
    training = sample(training, MOST_WINDOWS)
    changes = []
    for piece in windows.pieces(training):
        start, unit = _start_and_unit(windows.view(piece))
        changes.append(((windows.truth(piece) - start.numpy()) / unit.numpy()).reshape(len(piece), -1))
    change, width = np.concatenate(changes), design(windows.view(training[:1])).shape[1]
    observed = ~np.isnan(change)
    # One decomposition serves all outputs, unless few windows have a truth for every one.
    whole = observed.all(axis=1)
    if whole.mean() >= 0.5 or whole.sum() >= 5 * MOST_INPUTS:
        paths = [_path(windows, training[whole], change[whole], penalties, width)]
    else:
        columns = zip(change.T, observed.T, strict=True)
        paths = [_path(windows, training[has], y[has, None], penalties, width) for y, has in columns]
    weights, intercepts = (np.concatenate(part, axis=-1) for part in zip(*paths, strict=True))
    models = zip(weights, intercepts, penalties, strict=True)
    return [{"weights": w.copy(), "intercept": bias.copy(), "penalty": np.array(p)} for w, bias, p in models]


def choose_ridge(
    windows: Windows, training: Rows, validation: Rows, error: Callable[[Floats], float]
) -> Arrays:
    """Fit the model whose forecast for `validation` has the least `error`."""
    models, forecasts = fit_ridge(windows, training, PENALTIES), []
    for view in map(windows.view, windows.pieces(validation)):
        x = design(view).numpy()
        changes = (torch.from_numpy(x @ model["weights"] + model["intercept"]) for model in models)
        forecasts.append([_from_change(view, change).numpy() for change in changes])
    return models[np.argmin([error(np.concatenate(pieces)) for pieces in zip(*forecasts, strict=True)])]


def _path(windows: Windows, origins: Rows, y: Floats, penalties: Floats, width: int) -> tuple[Floats, Floats]:
    """Give weights (penalties, inputs, outputs) and intercepts, from sums that are gathered in pieces."""
    gram, cross, mean = np.zeros((width, width)), np.zeros((width, y.shape[1])), np.zeros(width)
    count = max(len(origins), 1)
    for start in range(0, len(origins), SUMMED_AT_ONCE):
        part = slice(start, start + SUMMED_AT_ONCE)
        x = np.concatenate([design(windows.view(piece)).numpy() for piece in windows.pieces(origins[part])])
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
    weights = vectors @ (vectors.T @ cross / (np.maximum(values, 0) + penalties[:, None])[..., None])
    return weights, y_mean - mean @ weights


def _start_and_unit(view: View) -> tuple[Tensor, Tensor]:
    """A linear model needs no window's unit: a window that moves twice as much gets twice the change."""
    start = view.naive(Anchor.LAST) if view.lessons is None else view.anchor
    return start.transpose(1, 2), view.series_unit


def _from_change(view: View, change: Tensor) -> Tensor:
    start, unit = _start_and_unit(view)
    return view.base.held(start + change.unflatten(1, start.shape[1:]) * unit)


def design(view: View) -> Tensor:
    """Make a row a window: its last values, earlier ones less the last, the calendar and what is known."""
    batch, last = view.batch, view.values[:, :, -1:]
    parts = [(last - view.centre) / view.spread]
    if (lags := view.length - 1) and (moving := view.preprocessing.moving_columns):
        targets = view.targets if view.preprocessing.recipe.history else 0
        scale = torch.cat([view.change[:, :targets], view.spread[:, targets:]], 1) if targets else view.spread
        earlier = view.at((view.values - last) / scale, np.arange(view.length)).index_select(
            1, torch.tensor(moving)
        )
        edges = torch.from_numpy(_lag_blocks(lags, max(MOST_INPUTS // len(moving), 3) - 1))
        sums = earlier.cumsum(2).index_select(2, edges)
        parts.append((sums[:, :, 1:] - sums[:, :, :-1]) / edges.diff().double())
    if batch.clock is not None:
        parts.append(view.waves(batch.clock[:, -1:]))
    if batch.known is not None:
        count = batch.known.shape[2]
        parts.append((batch.known.transpose(1, 2) - view.centre[:, -count:]) / view.spread[:, -count:])
    if view.lessons is not None:
        parts.append((view.anchor - last[:, : view.targets]) / view.change[:, : view.targets])
    return torch.cat([part.flatten(1) for part in parts], 1)


def _lag_blocks(lags: int, most: int) -> Rows:
    """Give the edges of at most `most` blocks: recent lags stand alone, and older ones share a mean."""
    if lags <= most:
        return np.arange(lags + 1)
    alone = most // 2
    return np.concatenate([np.arange(alone), np.linspace(alone, lags, most - alone + 1).astype(np.intp)])
