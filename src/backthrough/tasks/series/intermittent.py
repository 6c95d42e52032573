"""Intermittent demand is often nothing, at times that no season foretells. Its median says little of its total.

The baseline `tsb` is the method of Teunter, Syntetos and Babai. It smooths the chance p of a sale at every row, and
the size z of a sale at every sale, and forecasts p·z:

    p += β·(1[y > 0] − p)        z += α·(y − z), where y > 0

It runs along the window, from the chance and the size that its series had in training.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import quoted

AFTER_NOTHING = 0.25  # In an intermittent series, at least this share of the sales follow a row without one.
MOST_RETURNS = 0.25  # It has at most so many negative values for each sale.
SHARE_OF_SERIES = 1 / 3  # A file with so many such series is treated as intermittent.
WEIGHTS = np.array([*product((0.01, 0.05, 0.15, 0.3), (0.003, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3))])  # α and β


def is_intermittent(panel: Panel, season: int | None, ends: Rows) -> bool:
    """Judge by the rows before `ends`."""
    return _sells_seldom(_before(ends, panel, panel.truth), panel, season)


def check_zeros_are_given(panel: Panel, season: int | None, ends: Rows) -> None:
    """Refuse what may be a list of sales. Were its gaps bridged, every day would seem to sell."""
    trained, zeroed = (_before(ends, panel, y) for y in (panel.truth, np.nan_to_num(panel.truth)))
    for k, name in enumerate(panel.recipe.targets):
        sales = trained[trained[:, k] > 0, k]
        if (trained[:, k] == 0).any() or not len(sales):
            continue
        # A level, such as a price or a temperature, keeps far from 0.
        near_zero = sales.min() == 1 or sales.min() <= np.median(sales) / 2
        if near_zero and _sells_seldom(zeroed[:, [k]], panel, season):
            raise InputError(
                f"The target {quoted(name)} is never 0, but has no value at {np.isnan(panel.truth[:, k]).mean():.0%} "
                "of its steps, as in a list of sales. If nothing happened then, give --absent zero, and write 0 in "
                "any empty cells. If the values are unknown, give --absent missing."
            )


def _before(ends: Rows, panel: Panel, values: Floats) -> Floats:
    return np.where((np.arange(len(panel)) < ends[panel.series_of])[:, None], values, np.nan)


def _sells_seldom(y: Floats, panel: Panel, season: int | None) -> bool:
    """Solar power is 0 half of the time, but seldom where it was not a day earlier."""
    rows, series, shares = np.arange(len(panel)), panel.series_of, []
    for lag in {1, season or 1}:
        earlier = np.where((rows - lag >= panel.starts[series])[:, None], y[(rows - lag).clip(0)], np.nan)
        sales, surprises = (
            np.add.reduceat((y > 0) & each, panel.starts) for each in (earlier >= 0, earlier == 0)
        )
        shares.append(surprises / np.where(sales > 0, sales, np.nan))
    share = np.fmin.reduce(shares)
    sales, returns = (np.add.reduceat(each, panel.starts) for each in (y > 0, y < 0))
    found = (share >= AFTER_NOTHING) & (returns <= MOST_RETURNS * sales)
    return bool(found.any() and found.sum() >= SHARE_OF_SERIES * np.count_nonzero(~np.isnan(share)))


def shapes(targets: int) -> Shapes:
    return {"chance": (None, targets), "smoothing": (2,)}


def fit_tsb(chance: Floats, windows: Windows, validation: Rows, error: Callable[[Floats], float]) -> Arrays:
    """Choose the α and β whose forecasts for `validation` have the least `error`."""
    models = [{"chance": chance, "smoothing": each.copy()} for each in WEIGHTS]
    views = [windows.view(piece) for piece in windows.pieces(validation)]
    errors = [error(torch.cat([forecast_tsb(model, view) for view in views]).numpy()) for model in models]
    return models[int(np.argmin(errors))]


def forecast_tsb(fitted: Arrays, view: View) -> Tensor:
    """Forecast (B, L, K). A series that training never saw starts from its window's own chance and size."""
    (alpha, beta), y = fitted["smoothing"].tolist(), view.values[:, : view.targets]
    sold = (y > 0).double()
    trained = view.own_rows(torch.from_numpy(fitted["chance"])[..., None]) + view.zero
    first = trained.where(trained >= 0, sold.mean(2, keepdim=True))
    fading = (1 - beta) ** torch.arange(view.length - 1, -1, -1, dtype=torch.float64)
    chance = (sold * fading).sum(2, keepdim=True) * beta + first * (1 - beta) ** view.length
    # A size fades with each later sale.
    sales = sold.sum(2, keepdim=True)
    later, kept = (((sales - n) * math.log(1 - alpha)).exp() for n in (sold.cumsum(2), 0))
    size = (y * sold * later).sum(2, keepdim=True) * alpha
    size = size + kept * view.of_targets["centre"] / first.clamp_min(1e-9)
    return torch.mul(chance, size).expand(-1, -1, len(view.layout.leads)).transpose(1, 2)
