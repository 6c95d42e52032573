"""Format 1 scales every series by its training period, and forecasts with a cell or one of three baselines.

Like today's view of a window, this is written in PyTorch, so `predict` and the export both run it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from backthrough.nn import Recurrent
from backthrough.settings import PredictOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.forecasts import far_reading, forecast
from backthrough.tasks.series.model import whole_layer
from backthrough.tasks.series.naive import Anchor, seasonal_lags
from backthrough.tasks.series.new_file import choose_origins, forecast_table, read_panel
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.preprocessing import Preprocessing, check_windows
from backthrough.tasks.series.view import Batch
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.layers import recurrent_layer

KNEE, NARROWEST, KNOWN_UNITS, MOST_RIDGE_INPUTS = 3.0, 0.1, 32, 1_500


@dataclass(frozen=True)
class Scaling:
    """Row `s` of a table belongs to the run's series `s`."""

    centre: Floats  # (S, C) The mean.
    spread: Floats  # (S, C) The standard deviation.
    low: Floats  # (S, C) The least value.
    high: Floats  # (S, C) The greatest value.
    step: Floats  # (S, C) The root mean square of the change from row to row.
    seasonal: Floats  # (S, K) The mean absolute change over a season, or a step.
    unit: Floats  # (S, K) The mean absolute error of the naive forecast that a cell corrects.
    anchors: Rows  # (L, K) That forecast.
    gain: Floats  # (L, K) Its error at each lead, in units.
    floor: Floats  # (K,) This is 0 for a target that rests on zero, and otherwise −∞.


class Forecaster(nn.Module):
    """It reads corrections (B, L, K) off the last state. That meets each lead's known inputs in a hidden layer."""

    gain: Tensor

    def __init__(self, layer: Recurrent, gain: Tensor, known: int) -> None:
        super().__init__()
        (leads, targets), self.layer = gain.shape, layer
        self.head = nn.Linear(layer.hidden_size, leads * targets)
        self.register_buffer("gain", gain)
        if known:
            self.known_head: Any = nn.Module()
            self.known_head.from_h = nn.Linear(layer.hidden_size, KNOWN_UNITS, bias=False)
            self.known_head.from_known = nn.Linear(known, KNOWN_UNITS, bias=False)
            self.known_head.lead_bias = nn.Parameter(torch.zeros(leads, KNOWN_UNITS))
            self.known_head.out = nn.Linear(KNOWN_UNITS, targets, bias=False)

    def forward(self, x: Tensor, known: Tensor | None = None) -> Tensor:
        h = whole_layer(x, self.layer)
        correction: Tensor = self.head(h).unflatten(1, self.gain.shape)
        if known is not None:
            head = self.known_head
            mixed = head.from_h(h)[:, None] + head.lead_bias + head.from_known(known)
            correction = correction + head.out(mixed.relu())
        return correction * self.gain


@dataclass(frozen=True)
class Format1Preparation(Preprocessing, Preparation[SeriesSettings, Any]):
    scaling: Scaling  # type: ignore[assignment]

    def check(self) -> None:
        check_windows(self.recipe, self.layout, self.periods)
        series, leads, targets = len(self.ids), len(self.layout.leads), len(self.recipe.targets)
        shapes: Shapes = dict.fromkeys(vars(self.scaling), (series, len(self.recipe.columns)))
        shapes |= dict.fromkeys(("seasonal", "unit"), (series, targets))
        shapes |= dict.fromkeys(("anchors", "gain"), (leads, targets))
        check_shapes(vars(self.scaling), shapes | {"floor": (targets,)})

    def fitted_shapes(self) -> Shapes:
        leads, targets = self.scaling.gain.shape
        interval: Shapes = {"interval_width": (2, targets), "interval_bounds": (2, leads, targets)}
        return interval | {"weights": (None, leads * targets), "intercept": (leads * targets,)}

    @property
    def season(self) -> int:
        """Give the season over which the cell reads the targets' change, or 0 if it does not."""
        return self.layout.season or 0 if (self.scaling.anchors == Anchor.SEASONAL).any() else 0

    def build(self, cell: CellClass, hidden: int) -> Forecaster:
        recipe = self.recipe
        inputs = 2 * len(recipe.columns) + bool(self.season) * len(recipe.targets) + 2 * len(self.periods)
        layer = recurrent_layer(cell, inputs, hidden, self.settings, batch_first=True)
        return Forecaster(layer, torch.tensor(self.scaling.gain, dtype=torch.float32), len(recipe.known))

    def predict(self, data: object, model: SavedModel[Any], options: PredictOptions) -> pd.DataFrame:
        panel, notes = read_panel(data, self.recipe, self.layout, options, only=self.ids)
        origins = choose_origins(panel, self.layout, model.name, options.replay, notes)
        windows, pieces = Windows(panel, self), []
        for piece in windows.pieces(origins):
            given = {
                each.name: torch.from_numpy(forecast(each, windows, piece)) for each in far_reading(model)
            }
            pieces.append(self._outputs(model, windows.batch(piece), given).values())
        values = (torch.cat(parts).numpy() for parts in zip(*pieces, strict=True))
        columns = dict(zip(("", "low", "high"), values, strict=True))
        return forecast_table(panel, self.layout, origins, columns, notes, replay=options.replay)

    def export(self, model: SavedModel[Any]) -> tuple[bytes, list[str]]:
        from backthrough.tasks.series.export import export  # ONNX is optional.

        return export(self, model, self._outputs, new_series=False)

    def _outputs(
        self, model: SavedModel[Any], batch: Batch, given: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        window, floor = _Window(self, batch), torch.from_numpy(self.scaling.floor)
        if model.network is not None:
            values = window.from_cell(model.network).maximum(floor)
        elif model.name == "ridge":
            values = window.from_ridge(model.fitted).maximum(floor)
        else:
            values = given.get(model.name, window.past[:, -1:].expand(-1, len(self.layout.leads), -1))
        line, ends = (torch.from_numpy(model.fitted[f"interval_{name}"]) for name in ("width", "bounds"))
        width = (window.level(values) * line[1] + line[0]).clamp_min(NARROWEST) * window.own("unit")
        low, high = ((values + width * end).maximum(floor) for end in ends)
        return {"forecast": values, "low": low, "high": high}


class _Window:
    """Values are (B, T, columns), and forecasts (B, L, K)."""

    def __init__(self, preprocessing: Format1Preparation, batch: Batch) -> None:
        self.preprocessing, self.batch, self.values = preprocessing, batch, batch.history
        self.length, self.targets = batch.history.shape[1], len(preprocessing.recipe.targets)
        self.past = self.values[:, :, : self.targets]

    def own(self, name: str, columns: slice = slice(None)) -> Tensor:
        """Take each window's row of a table, shaped to broadcast over steps or leads."""
        table = torch.from_numpy(getattr(self.preprocessing.scaling, name)[:, None, columns])
        return table if self.batch.series is None else table.index_select(0, self.batch.series)

    def standard(self, values: Tensor, columns: slice = slice(None)) -> Tensor:
        return (values - self.own("centre", columns)) / self.own("spread", columns)

    def level(self, values: Tensor) -> Tensor:
        first = slice(values.shape[2])
        return self.standard(values.maximum(self.own("low", first)).minimum(self.own("high", first)), first)

    def from_cell(self, network: Forecaster) -> Tensor:
        parts = [self.level(self.values), _change(self.values, 1) / self.own("step")]
        if season := self.preprocessing.season:
            parts.append(_change(self.past, season) / self.own("seasonal"))
        x = torch.cat([_soften(torch.cat(parts, 2)), *(wave.float() for wave in self._waves())], 2)
        correction: Tensor = network(x, *map(_soften, self._known()))

        anchors, lags = self.preprocessing.scaling.anchors, seasonal_lags(self.preprocessing.layout)
        rows = torch.from_numpy(self.length - 1 - np.where(lags < self.length, lags, 0))
        naive = self.past.mean(1, keepdim=True).where(
            torch.from_numpy(anchors == Anchor.MEAN), self.past[:, -1:]
        )
        naive = self.past.index_select(1, rows).where(torch.from_numpy(anchors == Anchor.SEASONAL), naive)
        return naive + correction.double() * self.own("unit")

    def from_ridge(self, fitted: Arrays) -> Tensor:
        last, lags = self.values[:, -1:], self.length - 1
        most = max(MOST_RIDGE_INPUTS // self.values.shape[2], 3) - 1
        edges = np.arange(min(lags, most) + 1)
        if lags > most:  # Recent lags stand alone, and older ones share a mean.
            edges[most // 2 :] = np.linspace(most // 2, lags, most - most // 2 + 1)
        sums = (self.values - last).index_select(1, torch.arange(lags, -1, -1)).cumsum(1)
        sums = sums.index_select(1, torch.from_numpy(edges))
        scale = torch.cat([self.own("unit"), self.own("spread", slice(self.targets, None))], 2)
        earlier = (sums[:, 1:] - sums[:, :-1]) / torch.from_numpy(np.diff(edges))[:, None] / scale
        parts = [self.standard(last), *[earlier.transpose(1, 2)] * bool(lags)]
        parts += [*(wave[:, -1:] for wave in self._waves()), *self._known()]
        weights, intercept = torch.from_numpy(fitted["weights"]), torch.from_numpy(fitted["intercept"])
        change = torch.cat([part.flatten(1) for part in parts], 1).matmul(weights) + intercept
        return self.past[:, -1:] + torch.unflatten(change, 1, (-1, self.targets)) * self.own("unit")

    def _waves(self) -> list[Tensor]:
        if self.batch.clock is None:
            return []
        lengths = torch.tensor([PERIODS[name] for name in self.preprocessing.periods])
        phase = self.batch.clock[:, :, None].remainder(lengths).double() * (2 * np.pi / lengths.double())
        return [phase.sin(), (phase + np.pi / 2).sin()]

    def _known(self) -> list[Tensor]:
        known = self.batch.known
        return [] if known is None else [self.standard(known, slice(-known.shape[2], None))]


def _change(values: Tensor, lag: int) -> Tensor:
    """Give the change over `lag` rows, or 0 where that reaches back before the window."""
    return values - torch.cat([values[:, :lag], values[:, :-lag]], 1)


def _soften(z: Tensor) -> Tensor:
    return (z / KNEE).float().asinh() * KNEE
