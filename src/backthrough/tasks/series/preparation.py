"""All that a run keeps besides weights: how to read a file, and how to scale it."""

from dataclasses import asdict, dataclass
from typing import Any, Self
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pandas as pd
import torch

from backthrough.nn import Recurrent
from backthrough.settings import PredictOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tables import Recipe
from backthrough.tasks.protocol import Preparation
from backthrough.tasks.records import Arrays, SavedModel, Shapes, check_shapes
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.features import Features
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.series.scaling import Scaling
from backthrough.tasks.series.windows import Windows


@dataclass(frozen=True)
class SeriesPreparation(Preparation):
    settings: SeriesSettings
    recipe: Recipe
    layout: Layout
    periods: tuple[str, ...]
    ids: tuple[str | None, ...]  # of the series that were trained on, in the order of `scaling`
    scaling: Scaling

    @property
    def features(self) -> Features:
        seasonal = (self.scaling.anchors == Anchor.SEASONAL).any()
        return Features(self.recipe, self.layout.season if seasonal else None, self.periods)

    def windows(self, panel: Panel) -> Windows:
        """A series that is not among `ids` gets the first one's scale: cut no window from it."""
        place = {name: index for index, name in enumerate(self.ids)}
        places = np.array([place.get(name, 0) for name in panel.ids])
        return Windows(panel, self.layout, self.features, self.scaling, places)

    def build(self, cell: Any, hidden: int) -> Forecaster:
        settings = self.settings
        layer = Recurrent(
            cell,
            len(self.features.names),
            hidden,
            settings.layers,
            batch_first=True,
            dropout=settings.dropout if settings.layers > 1 else 0.0,
            recurrent_dropout=settings.recurrent_dropout,
        )
        gain = torch.tensor(self.scaling.gain, dtype=torch.float32)
        return Forecaster(layer, hidden, gain, len(self.recipe.known), settings.dropout)

    def save(self) -> tuple[dict[str, Any], Arrays]:
        values = {
            "recipe": self.recipe.to_dict(),
            "layout": asdict(self.layout),
            "periods": self.periods,
            "ids": self.ids,
        }
        return values, self.scaling.arrays()

    @classmethod
    def restore(cls, settings: Any, values: dict[str, Any], arrays: Arrays) -> Self:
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

    def predict(self, data: Any, model: SavedModel, options: PredictOptions) -> pd.DataFrame:
        from backthrough.tasks.series.predict import predict

        return predict(self, data, model, options)

    def export(self, model: SavedModel) -> tuple[bytes, list[str]]:
        from backthrough.tasks.series.export import export

        return export(self, model)
