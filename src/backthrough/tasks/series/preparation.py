"""A series run keeps its framing, and builds, predicts and exports by it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self
from zoneinfo import ZoneInfo

import msgspec
import pandas as pd
import torch

from backthrough.settings import PredictOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tables import Recipe
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.framing import Framing
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.predict import predict
from backthrough.tasks.series.scaling import Scaling
from backthrough.tasks.shared.layers import recurrent_layer


@dataclass(frozen=True)
class SeriesPreparation(Framing, Preparation[SeriesSettings, Forecaster]):
    def build(self, cell: CellClass, hidden: int) -> Forecaster:
        settings = self.settings
        layer = recurrent_layer(cell, len(self.features.names), hidden, settings, batch_first=True)
        gain = torch.tensor(self.scaling.gain, dtype=torch.float32)
        return Forecaster(layer, hidden, gain, len(self.recipe.known), settings.dropout)

    def save(self) -> tuple[Mapping[str, object], Arrays]:
        values = {
            "recipe": self.recipe.to_dict(),
            "layout": asdict(self.layout),
            "periods": self.periods,
            "ids": self.ids,
        }
        return values, self.scaling.arrays()

    @classmethod
    def restore(cls, settings: SeriesSettings, values: Mapping[str, object], arrays: Arrays) -> Self:
        recipe, layout = msgspec.convert(values["recipe"], Recipe), msgspec.convert(values["layout"], Layout)
        periods = msgspec.convert(values["periods"], tuple[str, ...])
        ids = msgspec.convert(values["ids"], tuple[str | None, ...])
        grid, steps = recipe.grid, (layout.lookback, layout.season or 1, *layout.leads)
        if min(grid.step, *steps) < 1 or not 0 <= grid.decimals <= 18:
            raise ValueError("a count of steps or of decimals is out of range")
        if sorted(layout.leads) != list(layout.leads) or len(set(periods) & set(PERIODS)) < len(periods):
            raise ValueError("the leads are out of order, or a period is unknown")
        if recipe.timezone is not None:
            ZoneInfo(recipe.timezone)  # pandas would open any file that is named after "dateutil/".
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
        return predict(self, data, model, options)

    def export(self, model: SavedModel[Forecaster]) -> tuple[bytes, list[str]]:
        from backthrough.tasks.series.export import export  # ONNX is optional.

        return export(self, model)
