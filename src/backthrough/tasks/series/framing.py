"""A framing says how a file's series are cut into windows and scaled, in training and ever after."""

from dataclasses import dataclass

import numpy as np

from backthrough.settings.series import SeriesSettings
from backthrough.tables import Recipe
from backthrough.tasks.series.features import Features
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.series.scaling import Scaling
from backthrough.tasks.series.windows import Windows


@dataclass(frozen=True)
class Framing:
    settings: SeriesSettings
    recipe: Recipe
    layout: Layout
    periods: tuple[str, ...]
    ids: tuple[str | None, ...]  # These series were trained on, and are in the order of `scaling`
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
