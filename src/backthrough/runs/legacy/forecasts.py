"""Format 1 scales every series by its training period, and forecasts with a cell or one of three baselines."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from backthrough.runs.legacy.network import Forecaster
from backthrough.settings.series import SeriesSettings
from backthrough.tables import Recipe
from backthrough.tasks import Arrays, SavedModel
from backthrough.tasks.series.calendar import waves
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.naive import Anchor, Naive
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.shared.arrays import Floats

KNEE = 3.0
NARROWEST = 0.1
MOST_RIDGE_INPUTS = 1_500
STEPS_AT_ONCE, VALUES_AT_ONCE = 65_536, 2_000_000


@dataclass(frozen=True)
class Scaling:
    """Row `s` of an array belongs to the run's series `s`."""

    centre: Floats  # (S, C) mean
    spread: Floats  # (S, C) standard deviation
    low: Floats  # (S, C) least value
    high: Floats  # (S, C) greatest value
    step: Floats  # (S, C) root mean square of the change from row to row
    seasonal: Floats  # (S, K) mean absolute change over a season, or a step
    anchors: Rows  # (L, K) the naive forecast that a cell corrects
    unit: Floats  # (S, K) that forecast's mean absolute error
    gain: Floats  # (L, K) its error at each lead, in units
    floor: Floats  # (K,) 0 for a target that rests on zero; else −∞


@dataclass(frozen=True)
class Framing:
    settings: SeriesSettings
    recipe: Recipe
    layout: Layout
    periods: tuple[str, ...]
    ids: tuple[str | None, ...]  # These series were trained on, and are in the order of `scaling`.
    scaling: Scaling

    @property
    def season(self) -> int:
        """Give the season over which the cell reads the targets' change, or 0 if it does not."""
        return self.layout.season or 0 if (self.scaling.anchors == Anchor.SEASONAL).any() else 0

    @property
    def reach(self) -> Rows:
        """Count the earlier rows that each feature needs: levels, changes, seasonal changes, the calendar."""
        columns, targets = len(self.recipe.columns), len(self.recipe.targets) if self.season else 0
        return np.repeat([0, 1, self.season, 0], [columns, columns, targets, 2 * len(self.periods)])


class Forecasts:
    """This forecasts a panel of series that the run was trained on."""

    def __init__(self, panel: Panel, framing: Framing) -> None:
        self.panel, self.framing, self.layout, self.scaling = panel, framing, framing.layout, framing.scaling
        place = {name: index for index, name in enumerate(framing.ids)}
        self.scale_of: Rows = np.array([place[name] for name in panel.ids])[panel.series_of]
        self.naive = Naive(panel, self.layout)

    def of(self, model: SavedModel[Forecaster], origins: Rows, steps: int) -> tuple[Floats, Floats, Floats]:
        """Give the forecast (B, L, K) and the ends of its interval. A cell reads `steps` rows."""
        if model.network is not None:
            forecast = self._from_cell(model.network, origins, steps)
        elif model.name == "ridge":
            forecast = self._from_ridge(model.fitted, origins)
        else:
            forecast = self.naive.baseline(model.name, origins)
        scaling, line = self.scaling, model.fitted["interval_width"]
        at = self.scale_of[origins][:, None], slice(forecast.shape[2])
        level = (np.clip(forecast, scaling.low[at], scaling.high[at]) - scaling.centre[at]) / scaling.spread[
            at
        ]
        width = np.maximum(line[0] + line[1] * level, NARROWEST) * self._unit(origins)
        low, high = (
            np.maximum(forecast + end * width, scaling.floor) for end in model.fitted["interval_bounds"]
        )
        return forecast, low, high

    def _from_cell(self, network: Forecaster, origins: Rows, steps: int) -> Floats:
        naive = [self.naive.forecast(anchor, origins, steps) for anchor in Anchor]
        result, table = np.choose(self.scaling.anchors, naive), self._features()
        size = max(STEPS_AT_ONCE // max(steps, len(self.layout.leads)), 16)
        for start in range(0, len(origins), size):
            part = origins[start : start + size]
            x = table[part[:, None] + np.arange(1 - steps, 1)]
            x[:, np.arange(steps)[:, None] < self.framing.reach] = 0  # These reach back before the window.
            known = torch.from_numpy(np.nan_to_num(_soften(self._known(part)))).float()
            with torch.no_grad():
                correction = network(torch.from_numpy(x), known)
            result[start : start + size] += correction.numpy() * self._unit(part)
        return np.maximum(result, self.scaling.floor)

    def _features(self) -> np.ndarray:
        panel, scaling, season = self.panel, self.scaling, self.framing.season
        result = np.empty((len(panel), len(self.framing.reach)), dtype=np.float32)
        targets = len(panel.recipe.targets)
        for start in range(0, len(panel), STEPS_AT_ONCE):
            rows = np.arange(start, min(start + STEPS_AT_ONCE, len(panel)))
            values, own = panel.values[rows], self.scale_of[rows]
            level = np.clip(values, scaling.low[own], scaling.high[own])
            parts = [
                _soften((level - scaling.centre[own]) / scaling.spread[own]),
                _soften((values - panel.values[np.maximum(rows - 1, 0)]) / scaling.step[own]),
            ]
            if season:
                earlier = panel.values[np.maximum(rows - season, 0), :targets]
                parts.append(_soften((values[:, :targets] - earlier) / scaling.seasonal[own]))
            if self.framing.periods and panel.clock is not None:
                parts.append(waves(panel.clock[rows], self.framing.periods))
            result[rows] = np.nan_to_num(np.concatenate(parts, axis=1), copy=False)
        return result

    def _from_ridge(self, fitted: Arrays, origins: Rows) -> Floats:
        size = max(VALUES_AT_ONCE // (self.layout.lookback * self.panel.values.shape[1]), 1)
        parts = (origins[start : start + size] for start in range(0, len(origins), size))
        change = (
            np.concatenate([self._design(part) @ fitted["weights"] for part in parts]) + fitted["intercept"]
        )
        change = change.reshape(len(origins), len(self.layout.leads), -1) * self._unit(origins)
        return np.asarray(np.maximum(self.naive.values[origins][:, None] + change, self.scaling.floor))

    def _design(self, origins: Rows) -> Floats:
        panel, scaling, lags = self.panel, self.scaling, self.layout.lookback - 1
        own, most = self.scale_of[origins], max(MOST_RIDGE_INPUTS // panel.values.shape[1], 3) - 1
        last, scale = panel.values[origins], scaling.spread[own]
        parts = [(last - scaling.centre[own]) / scale]
        if lags:
            earlier = sliding_window_view(panel.values, lags + 1, axis=0)[origins - lags, :, -2::-1]
            if lags > most:  # Recent lags stand alone, and older ones share a mean.
                alone = most // 2
                edges = np.append(
                    np.arange(alone), np.linspace(alone, lags, most - alone + 1).astype(np.intp)
                )
                earlier = np.add.reduceat(earlier, edges[:-1], axis=2) / np.diff(edges)
            scale[:, : scaling.unit.shape[1]] = scaling.unit[own]
            parts.append((earlier - last[..., None]) / scale[..., None])
        if self.framing.periods and panel.clock is not None:
            parts.append(waves(panel.clock[origins], self.framing.periods))
        parts.append(self._known(origins))
        return np.concatenate([part.reshape(len(origins), np.prod(part.shape[1:])) for part in parts], axis=1)

    def _known(self, origins: Rows) -> Floats:
        recipe, own = self.panel.recipe, self.scale_of[origins][:, None]
        first = len(recipe.columns) - len(recipe.known)
        values = self.panel.known[origins[:, None] + self.layout.leads]
        return np.asarray((values - self.scaling.centre[own, first:]) / self.scaling.spread[own, first:])

    def _unit(self, origins: Rows) -> Floats:
        return self.scaling.unit[self.scale_of[origins]][:, None]


def _soften(z: Floats) -> Floats:
    return KNEE * np.arcsinh(z / KNEE)
