"""A series run keeps its preprocessing, and builds, predicts, exports and refits by it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch

from backthrough.errors import InputError
from backthrough.settings import PredictOptions, UpdateOptions
from backthrough.settings.series import SeriesSettings
from backthrough.tables import prepare_like
from backthrough.tasks import CellClass, Preparation, Shapes, check_shapes
from backthrough.tasks.series import quantiles
from backthrough.tasks.series.baselines import BASELINES, Job
from backthrough.tasks.series.forecasts import Model
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.series.predict import predict, window_outputs
from backthrough.tasks.series.preprocessing import Preprocessing, Scaling, check_windows
from backthrough.tasks.series.pretrained import NAME, Chronos
from backthrough.tasks.series.refit import SeriesRefit
from backthrough.tasks.series.scaling import rescaled
from backthrough.tasks.series.view import head_widths
from backthrough.tasks.shared.layers import recurrent_layer
from backthrough.wording import listed, quoted

if TYPE_CHECKING:
    from backthrough.streaming import WindowModel


@dataclass(frozen=True)
class SeriesPreparation(Preprocessing, Preparation[SeriesSettings, Forecaster]):
    pretrained: Chronos | None = None

    baselines = BASELINES
    predict_options = ("pretrained",)

    @classmethod
    def of(cls, preprocessing: Preprocessing, pretrained: Chronos | None) -> Self:
        own = {field.name: getattr(preprocessing, field.name) for field in fields(Preprocessing)}
        return cls(**own, pretrained=pretrained)

    def build(self, cell: CellClass, hidden: int) -> Forecaster:
        layer = recurrent_layer(cell, len(self.input_names), hidden, self.settings, batch_first=True)
        gain = torch.tensor(self.scaling.gain, dtype=torch.float32)
        return Forecaster(layer, gain, *self._head_widths, self.settings.dropout)

    @cached_property
    def _head_widths(self) -> tuple[int, int]:
        return head_widths(self)

    def check(self) -> None:
        check_windows(self.recipe, self.layout, self.periods)
        check_shapes(self.scaling.arrays(), Scaling.shapes(len(self.ids), self.recipe, self.layout))

    @property
    def job(self) -> Job:
        return Job(self.layout, len(self.recipe.targets), self.recipe.history, self.pretrained)

    def fitted_shapes(self) -> Shapes:
        return super().fitted_shapes() | quantiles.shapes(self)

    def predict(self, data: object, model: Model, options: PredictOptions) -> pd.DataFrame:
        return predict(self, data, model, options, self._pretrained_of([model], options.pretrained))

    def export(self, model: Model) -> tuple[bytes, list[str]]:
        from backthrough.tasks.series.export import export  # ONNX is optional.

        return export(self, model, partial(window_outputs, self))

    def for_c(self, model: Model) -> "WindowModel":
        from backthrough.tasks.series.c_export import window_model_of  # `predict` does without its compiler.

        return window_model_of(self, model)

    def refit_to(self, data: Any, options: UpdateOptions, models: Sequence[Model]) -> SeriesRefit:
        slow = self._pretrained_of(models, options.pretrained)
        found = prepare_like(data, self.recipe, options, needs_target=True)
        panel, notes = Panel(found.series, self.recipe), list(map(str, found.notes))
        until = self.scaling.trained_until[self.places(panel)]
        if self.recipe.grid.unit != "rows" and (panel.moments[panel.starts] > until).all():
            notes.append(
                "The file holds none of the rows that the run was first trained on. A run keeps no data, so its "
                "baselines learn from this file alone: give the whole series if you have it."
            )
        if missing := set(self.ids) - set(panel.ids):
            names = listed(map(quoted, sorted(map(str, missing))))
            notes.append(f"The file lacks series {names}, which will be forecast as new ones are.")
        return self.refit(panel, notes, slow)

    def refit(self, panel: Panel, notes: list[str], slow: Chronos | None) -> SeriesRefit:
        return SeriesRefit(panel, self, rescaled(self, panel), notes, slow)

    def _pretrained_of(self, models: Sequence[Model], named: str | None) -> Chronos | None:
        """Open the pretrained model if any of `models` needs it. The user may have `named` it for this machine."""
        if named is not None:
            if self.pretrained is None:
                raise InputError("The run was made without --pretrained, so its models cannot use one.")
            self.pretrained.confirm(named)
        parts = (each for model in models for each in (model, *model.members) if each.kind == "baseline")
        if self.pretrained is None or all(each.name != NAME for each in parts):
            return None
        self.pretrained.load()
        return self.pretrained
