"""A run of format 1 is restored, and predicts and exports, through this preparation."""

from dataclasses import dataclass

import pandas as pd
import torch

from backthrough.runs.legacy.forecasts import Forecasts, Framing
from backthrough.runs.legacy.network import Forecaster
from backthrough.settings import PredictOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.series.framing import check_windows
from backthrough.tasks.series.new_file import choose_origins, forecast_table, read_panel
from backthrough.tasks.shared.layers import recurrent_layer


@dataclass(frozen=True)
class Format1Preparation(Framing, Preparation[SeriesSettings, Forecaster]):
    def build(self, cell: CellClass, hidden: int) -> Forecaster:
        layer = recurrent_layer(cell, len(self.reach), hidden, self.settings, batch_first=True)
        gain = torch.tensor(self.scaling.gain, dtype=torch.float32)
        return Forecaster(layer, hidden, gain, len(self.recipe.known), self.settings.dropout)

    def check(self) -> None:
        recipe, layout, ids = self.recipe, self.layout, self.ids
        check_windows(recipe, layout, self.periods)
        series, leads, targets = len(ids), len(layout.leads), len(recipe.targets)
        shapes: Shapes = dict.fromkeys(
            ("centre", "spread", "low", "high", "step"), (series, len(recipe.columns))
        )
        shapes |= dict.fromkeys(("seasonal", "unit"), (series, targets))
        shapes |= dict.fromkeys(("anchors", "gain"), (leads, targets))
        check_shapes(vars(self.scaling), shapes | {"floor": (targets,)})

    def fitted_shapes(self) -> Shapes:
        leads, targets = self.scaling.anchors.shape
        return {
            "interval_width": (2, targets),
            "interval_bounds": (2, leads, targets),
            "weights": (None, leads * targets),
            "intercept": (leads * targets,),
        }

    def predict(self, data: object, model: SavedModel[Forecaster], options: PredictOptions) -> pd.DataFrame:
        panel, notes = read_panel(data, self.recipe, self.layout, options, only=self.ids)
        origins = choose_origins(panel, self.layout, model.name, options.replay, notes)
        forecasts = Forecasts(panel, self).of(model, origins, self.layout.lookback)
        columns = dict(zip(("", "low", "high"), forecasts, strict=True))
        return forecast_table(panel, self.layout, origins, columns, notes, replay=options.replay)

    def export(self, model: SavedModel[Forecaster]) -> tuple[bytes, list[str]]:
        from backthrough.runs.legacy.export import export  # ONNX is optional.

        return export(self, model)
