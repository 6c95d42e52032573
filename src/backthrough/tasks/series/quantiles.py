"""Quantiles of a forecast, from the errors that the same model made on rows that it had not trained on.

    quantile = forecast + bound · width        width = unit · size[lead] · mix(line(level), signs) · recent

`unit` is how much the window itself moves, and `line` lets errors grow with the level: solar power is certain
at night. The signs say how uncertain this very window is at each lead, and `mix` is a sum with weights of at least 0.
`recent` is how large that series' latest errors were, against those that set the rest. The bounds
are quantiles of error / width. They ascend and the width is positive, so quantiles never cross.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from backthrough.settings.series import SeriesSettings
from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows, mean_of_present
from backthrough.tasks.series.preprocessing import UNSEEN, Preprocessing
from backthrough.tasks.series.splits import sample
from backthrough.tasks.series.view import TargetScale
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted, listed

NARROWEST = 0.1  # The line's least value, as a share of its mean.
FOLLOWING = 0.75  # The share of a change in recent errors that the width takes up.
MIX_ROUNDS, MIX_VALUES = 40, 30_000
MIX_PRIOR, MOST_MIXED = 10, 0.9  # The line alone counts as so many independent errors, and keeps a share.
WILDEST = 10.0  # One error counts for at most this many widths.
PRIOR_ERRORS = 10  # A lead's size leans on the other leads as if they were so many errors of its own.
CHARTED = 0.1, 0.25, 0.5, 0.75, 0.9
FEWEST_APART = 10  # With fewer, even the quartiles would be the most extreme errors.

_Numbers = TypeVar("_Numbers", Floats, Tensor)


@dataclass(frozen=True)
class Forecasts:
    """One model's forecasts from some origins, with what sets their widths."""

    origins: Rows  # (B,), ascending
    values: Floats  # (B, L, K)
    truth: Floats  # (B, L, K), NaN where an error is unknown or must not count
    scale: TargetScale

    @property
    def unit(self) -> Floats:
        return self.scale.unit.numpy()

    @cached_property
    def level(self) -> Floats:
        return self.scale.level(torch.from_numpy(self.values)).numpy()


def shapes(preprocessing: Preprocessing) -> Shapes:
    leads, targets = preprocessing.scaling.gain.shape
    return {
        "width_line": (2, targets),
        "width_mix": (None, targets),
        "width_size": (leads, targets),
        "width_recent": (len(preprocessing.ids) + 1, targets),
        "bounds": (targets, len(levels_of(preprocessing.settings))),
        "errors": (),
    }


def memory(panel: Panel, layout: WindowLayout) -> int:
    """Give the number of rows whose errors count as recent. A simulation never learns of its errors."""
    return min(2 * max(layout.leads[-1], layout.season or 0, 20), 1000) if panel.recipe.history else 0


def levels_of(settings: SeriesSettings) -> tuple[float, ...]:
    """List the levels that are calibrated: those asked for, the interval's ends, and some for the chart."""
    return tuple(sorted({*settings.quantiles, *interval_ends(settings), *CHARTED}))


def interval_ends(settings: SeriesSettings) -> tuple[float, float]:
    return round((1 - settings.interval) / 2, 12), round((1 + settings.interval) / 2, 12)


def rows_needed(level: float) -> int:
    """Give the fewest errors that set a quantile: a new one is the most extreme of n + 1 with chance 1/(n + 1)."""
    return math.ceil(1 / min(level, 1 - level) - 1 - 1e-6)


def too_few_errors(fitted: Arrays, settings: SeriesSettings, result: str) -> list[str]:
    """Say which of the interval and the quantiles that were asked for had too few errors, and with what `result`."""
    wanted = {f"a {100 * settings.interval:g}% interval": interval_ends(settings)[0]}
    wanted |= {f"the quantile {level:g}": level for level in settings.quantiles}
    count = int(fitted["errors"])
    lacking = [f"{name} takes {rows_needed(at):,}" for name, at in wanted.items() if rows_needed(at) > count]
    if not lacking:
        return []
    empty = f", so {result}" * bool(np.isnan(fitted["bounds"]).any())
    return [
        f"The model has the errors of only {counted(count, 'row')} to go by, and {listed(lacking)}{empty}."
    ]


def calibrate(made: Forecasts, panel: Panel, preprocessing: Preprocessing) -> Arrays:
    """Fit the width and the bounds, and keep how large each series' last errors were."""
    layout, gain, settings = preprocessing.layout, preprocessing.scaling.gain, preprocessing.settings
    error = (made.truth - made.values) / made.unit
    present = ~np.isnan(error)
    relative = np.abs(error) / np.maximum(gain, 1e-9)
    targets = range(error.shape[2])
    line = np.stack([_line(made.level[..., k], relative[..., k]) for k in targets], axis=1)
    # Forecasts of one row from several origins are much the same error, so rows are what is counted.
    count = len(np.unique((made.origins[:, None] + layout.leads)[present.any(axis=2)]))
    # Errors stay alike for about one horizon, so a short period holds few that are independent.
    apart = count / max(layout.leads[-1], 1)
    terms = _terms(torch.from_numpy(line), torch.from_numpy(made.values), made.scale).numpy()
    mix = np.stack([_mix(terms[:, :, k], relative[..., k], apart) for k in targets], axis=1)
    slope = (terms * mix.T).sum(axis=3)
    prior = gain * np.nan_to_num(mean_of_present((relative / slope).reshape(-1, len(targets))), nan=1.0)
    size = (np.nansum(np.abs(error) / slope, axis=0) + PRIOR_ERRORS * prior) / (present.sum(0) + PRIOR_ERRORS)
    fitted = {"width_line": line, "width_mix": mix, "width_size": size}

    recent, last = _recent(made, panel, layout, fitted, np.ones((len(panel.ids), len(targets))))
    ratios = error / np.maximum(size * slope * _softened(recent), 1e-300)
    apart = max(apart, FEWEST_APART)
    bounds = np.stack([_bounds(ratios[..., k][present[..., k]], apart, settings) for k in targets])
    bounds[:, [rows_needed(level) > count for level in levels_of(settings)]] = np.nan
    kept = np.ones((len(preprocessing.ids) + 1, len(targets)))
    kept[preprocessing.places(panel)], kept[UNSEEN] = last, 1.0
    return fitted | {"width_recent": kept, "bounds": bounds, "errors": np.array(count)}


def following(
    made: Forecasts, panel: Panel, preprocessing: Preprocessing, fitted: Arrays, levels: Sequence[float]
) -> Floats:
    """Give the quantiles (B, L, K, levels) of forecasts that come after those that were calibrated on."""
    recent, _ = _recent(
        made, panel, preprocessing.layout, fitted, fitted["width_recent"][preprocessing.places(panel)]
    )
    bounds = bounds_at(fitted, preprocessing.settings, levels)
    return quantiles(
        fitted, bounds, torch.from_numpy(made.values), made.scale, torch.from_numpy(recent)
    ).numpy()


def _recent(
    made: Forecasts, panel: Panel, layout: WindowLayout, fitted: Arrays, earlier: Floats
) -> tuple[Floats, Floats]:
    """Give the mean size of recent errors at each origin (B, 1, K), and after each series' last (S, K).

    An error counts from the row that it was a forecast of. Rows without one count as `earlier` (S, K).
    """
    series, span = panel.series_of[made.origins], memory(panel, layout)
    if not span:
        return earlier[series, None], earlier
    width = np.maximum(_width(fitted, torch.from_numpy(made.values), made.scale).numpy(), 1e-300)
    sizes = np.minimum(np.abs(made.truth - made.values), WILDEST * width) / width
    due = made.origins[:, None] + layout.leads
    at_origin, at_end = earlier[series], earlier.copy()
    for k in range(sizes.shape[2]):
        has = ~np.isnan(sizes[..., k])
        rows, index = np.unique(due[has], return_inverse=True)
        means = np.bincount(index, sizes[..., k][has]) / np.bincount(index)
        owners = panel.series_of[rows]
        sums = np.append(0, np.cumsum(means - earlier[owners, k]))
        last = panel.starts - 1
        np.maximum.at(last, owners, rows)
        for result, now, starts in (
            (at_origin, made.origins, panel.starts[series]),
            (at_end, last, panel.starts),
        ):
            first, end = np.searchsorted(rows, [np.maximum(now + 1 - span, starts), now + 1])
            result[:, k] += (sums[end] - sums[first]) / span
    return at_origin[:, None], at_end


def bounds_at(fitted: Arrays, settings: SeriesSettings, levels: Sequence[float]) -> Tensor:
    """Pick the bounds (K, levels) of some of the calibrated levels."""
    return torch.from_numpy(fitted["bounds"][:, [*map(levels_of(settings).index, levels)]])


def quantiles(fitted: Arrays, bounds: Tensor, forecast: Tensor, scale: TargetScale, recent: Tensor) -> Tensor:
    """Give (B, L, K, levels) in the data's units. It is written in PyTorch, so that it can be exported."""
    width, floor = _width(fitted, forecast, scale) * _softened(recent), scale.floor.minimum(forecast)
    return (forecast[:, :, :, None] + width[:, :, :, None] * bounds).maximum(floor[:, :, :, None])


def _width(fitted: Arrays, forecast: Tensor, scale: TargetScale) -> Tensor:
    line, mix, size = (torch.from_numpy(fitted[f"width_{name}"]) for name in ("line", "mix", "size"))
    return scale.unit * size * (_terms(line, forecast, scale)[:, :, :, : len(mix)] * mix.T).sum(3)


def _terms(line: Tensor, forecast: Tensor, scale: TargetScale) -> Tensor:
    """Give what a width mixes (B, L, K, 1 + J)."""
    slope = (scale.level(forecast) * line[1] + line[0]).clamp_min(NARROWEST)
    return torch.cat([slope[:, :, :, None], scale.signs.double()], 3)


def _softened(recent: _Numbers) -> _Numbers:
    return recent * FOLLOWING + (1 - FOLLOWING)


def _line(level: Floats, size: Floats) -> Floats:
    """Fit relative size to level by least squares. The slope shrinks if few levels were seen."""
    level, size = level[~np.isnan(size)], size[~np.isnan(size)]
    if not size.any():
        return np.array([1.0, 0.0])
    slope = np.mean((level - level.mean()) * size / size.mean()) / (level.var() + 0.1)
    return np.array([1 - slope * level.mean(), slope])


def _mix(terms: Floats, size: Floats, apart: float) -> Floats:
    """Weigh the terms so that their sum follows the errors' size, by Lee and Seung's updates, which keep signs."""
    alone, has = np.eye(terms.shape[-1])[0], np.flatnonzero(~np.isnan(size))
    has = sample(has, MIX_VALUES)
    terms, size = terms.reshape(-1, len(alone))[has], size.ravel()[has]
    if not size.any():
        return np.asarray(alone)
    totals = np.where(terms.any(axis=0), terms.sum(axis=0), np.inf)
    weights = 1 / totals
    for _ in range(MIX_ROUNDS):
        weights *= size / size.mean() / np.maximum(terms @ weights, 1e-300) @ terms / totals
    share = min(apart / (apart + MIX_PRIOR), MOST_MIXED)
    return np.asarray(share * weights + (1 - share) * alone)


def _bounds(ratios: Floats, count: float, settings: SeriesSettings) -> Floats:
    """Take quantiles at the ranks that hold for a new value after `count` independent ones. The interval holds 0."""
    wanted = np.array(levels_of(settings))
    if not len(ratios):
        return np.full(len(wanted), np.nan)
    bounds = np.quantile(ratios, np.clip((wanted * (count + 1) - 1) / (count - 1), 0, 1))
    outside = np.abs(wanted - 0.5) >= settings.interval / 2 - 1e-9
    away = np.sign(wanted - 0.5)
    return np.sort(np.where(outside & (bounds * away < 0), 0.0, bounds))
