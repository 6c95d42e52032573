"""The baseline `boosted` grows regression trees on lags, the calendar and known inputs.

A case is one lead of one window, so one set of trees serves every lead. The trees correct the same naive
forecast as the cells, and get all that a cell's head gets, with a summary of the window in place of the state.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.splits import sample
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.boosted_trees import BoostedTrees, own_threads, tree_outputs

MOST_CASES, MOST_VALUES, MOST_WINDOWS = 80_000, 5_000_000, 40_000
LEADS_FOR_A_CASE = 6  # At most so many are computed for each one that is kept.
MOST_TREES, PATIENCE = 300, 20
MOST_LEAVES, CASES_FOR_A_LEAF = 31, 250
RATE, BINS, FEATURE_SHARE, CLIP = 0.1, 63, 0.5, 3.0
LAGS = 1, 2, 3, 6, 12, 24, 48
# Features are multiples of 1 / GRAIN, so that no rounding error sends a case down another branch.
GRAIN = 4096


def forecast_boosted(trees: BoostedTrees, view: View) -> Tensor:
    """Forecast (B, L, K) in the data's units."""
    return view.forecast(
        tree_outputs(design(view), trees) * torch.from_numpy(view.preprocessing.scaling.gain)
    )


def design(view: View) -> Tensor:
    """Give the features (B, L, features) of every case."""
    values, last = view.values, view.values[:, :, -1:]
    summary = [view.levels(last)]
    if lags := [lag for lag in LAGS if lag < view.length]:
        changes = last - view.at(values, np.array(lags))
        summary.append(changes[:, :, ::2] / view.step)
        if view.preprocessing.recipe.history:
            summary.append(changes[:, : view.targets] / view.unit.transpose(1, 2))
    # A simulation lives on totals, such as the rain of the last week and of the last month.
    base = 4 if view.preprocessing.recipe.history else 2
    spans = [base**n for n in range(1, math.ceil(math.log(view.length, base)) + 1)]
    summary += [view.levels(values[:, :, -span:].mean(2, keepdim=True)) for span in spans]
    window = torch.cat([part.flatten(1) for part in summary], 1)[:, None].expand(
        -1, len(view.layout.leads), -1
    )
    features = torch.cat([view.ahead(), view.scale.level(view.anchor.transpose(1, 2)), window], 2)
    return ((features * GRAIN).round() / GRAIN).float()


def shapes(targets: int) -> Shapes:
    return BoostedTrees.shapes(targets) | {"squared": (targets,)}


def choose_boosted(windows: Windows, training: Rows, validation: Rows) -> Arrays:
    """Let `validation` choose each target's number of trees, and between the absolute and the squared error."""
    cases, held = (
        _cases(windows.for_training(), training, MOST_CASES),
        _cases(windows, validation, MOST_CASES // 5),
    )
    power = 2 if windows.preprocessing.settings.loss == "mse" else 1

    def grow(k: int, squared: bool) -> tuple[float, bool, int, Any]:
        clipped = squared and power == 1
        model = _regressor(squared, MOST_TREES, len(cases.x)).set_params(early_stopping=True)
        x_val, y_val = held.of(k, clipped=clipped)
        model.fit(*cases.of(k, clipped=clipped), X_val=x_val, y_val=y_val)
        errors = ((stage - held.y[:, k]) * held.weight[:, k] for stage in model.staged_predict(held.x))
        losses = [np.nansum(np.abs(error) ** power) for error in errors]
        return min(losses), squared, int(np.argmin(losses)) + 1, model

    with own_threads():
        kinds = (True,) if power == 2 else (False, True)
        best = [min(grow(k, squared) for squared in kinds) for k in range(cases.y.shape[1])]
    _, squared, counts, models = zip(*best, strict=True)
    return BoostedTrees.of(models, counts).arrays() | {"squared": np.array(squared)}


def refit_boosted(windows: Windows, training: Rows, earlier: Arrays) -> Arrays:
    """Grow as many trees for each target, and on the same loss, as were chosen `earlier`."""
    cases, clips = (
        _cases(windows.for_training(), training, MOST_CASES),
        windows.preprocessing.settings.loss != "mse",
    )
    counts = np.minimum(np.bincount(BoostedTrees.restore(earlier).outputs), MOST_TREES).tolist()
    with own_threads():
        models = [
            _regressor(squared, count, len(cases.x)).fit(*cases.of(k, clipped=clips and squared))
            for k, (squared, count) in enumerate(zip(earlier["squared"], counts, strict=True))
        ]
    return BoostedTrees.of(models, counts).arrays() | {"squared": earlier["squared"]}


class _Cases(NamedTuple):
    x: NDArray[np.float32]  # (cases, features)
    y: Floats  # (cases, K) The wanted output, or NaN.
    weight: Floats  # (cases, K) What an error of 1 costs in the score.

    def of(self, target: int, *, clipped: bool) -> tuple[NDArray[np.float32], Floats]:
        """Give the cases that have this target. Clipping keeps a few spikes from ruling the squared error."""
        y = np.clip(self.y[:, target], -CLIP, CLIP) if clipped else self.y[:, target]
        has = ~np.isnan(y)
        return (self.x[has], y[has]) if has.any() else (self.x, np.zeros(len(y)))


def _cases(windows: Windows, origins: Rows, most: int) -> _Cases:
    """Draw a few leads from each of many windows, as the leads of one window are much alike."""
    rng, gain = np.random.default_rng(0), windows.preprocessing.scaling.gain
    most = min(most, MOST_VALUES // design(windows.view(origins[:1])).shape[2])
    origins = sample(origins, min(most, MOST_WINDOWS, LEADS_FOR_A_CASE * most // len(gain) + 1))
    each, parts = min(most // len(origins), len(gain)), []
    for piece in windows.pieces(origins):
        view = windows.view(piece)
        chosen = np.arange(len(piece))[:, None], rng.random((len(piece), len(gain))).argsort(axis=1)[:, :each]
        wanted = windows.corrections(view, piece) / np.maximum(gain, 1e-9)
        arrays = design(view).numpy(), wanted, view.weight.numpy() * gain
        parts.append([array[chosen].reshape(len(piece) * each, -1) for array in arrays])
    return _Cases(*map(np.concatenate, zip(*parts, strict=True)))


def _regressor(squared: bool, trees: int, cases: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingRegressor  # `predict` does without this slow import.

    return HistGradientBoostingRegressor(
        loss="squared_error" if squared else "absolute_error",
        learning_rate=RATE,
        max_iter=trees,
        max_leaf_nodes=min(max(cases // CASES_FOR_A_LEAF, 4), MOST_LEAVES),
        max_bins=BINS,
        max_features=FEATURE_SHARE,
        min_samples_leaf=min(max(cases // 20, 2), 20),
        early_stopping=False,
        n_iter_no_change=PATIENCE,
        random_state=0,
    )
