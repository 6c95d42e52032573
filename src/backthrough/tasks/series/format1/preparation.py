"""A run of format 1 is restored, and predicts and exports, through this preparation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

import pandas as pd
import torch

from backthrough.settings import PredictOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.series.format1.forecasts import Forecasts, Framing, Scaling
from backthrough.tasks.series.format1.network import Forecaster
from backthrough.tasks.series.framing import restore_outline
from backthrough.tasks.series.new_file import choose_origins, forecast_table, read_panel
from backthrough.tasks.shared.layers import recurrent_layer


@dataclass(frozen=True)
class Format1Preparation(Framing, Preparation[SeriesSettings, Forecaster]):
    def build(self, cell: CellClass, hidden: int) -> Forecaster:
        layer = recurrent_layer(cell, len(self.reach), hidden, self.settings, batch_first=True)
        gain = torch.tensor(self.scaling.gain, dtype=torch.float32)
        return Forecaster(layer, hidden, gain, len(self.recipe.known), self.settings.dropout)

    def save(self) -> NoReturn:
        raise TypeError("Format 1 is read, and never written.")

    @classmethod
    def restore(cls, settings: SeriesSettings, values: Mapping[str, object], arrays: Arrays) -> Self:
        recipe, layout, periods, ids = restore_outline(values)
        series, leads, targets = len(ids), len(layout.leads), len(recipe.targets)
        shapes: Shapes = dict.fromkeys(
            ("centre", "spread", "low", "high", "step"), (series, len(recipe.columns))
        )
        shapes |= dict.fromkeys(("seasonal", "unit"), (series, targets))
        shapes |= dict.fromkeys(("anchors", "gain"), (leads, targets))
        check_shapes(arrays, shapes | {"floor": (targets,)})
        return cls(settings, recipe, layout, periods, ids, Scaling(**arrays))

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
        from backthrough.tasks.series.format1.export import export  # ONNX is optional.

        return export(self, model)
