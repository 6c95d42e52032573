"""Windows as views of one table of features. Only a batch is ever copied."""

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.series.features import Features, soften
from backthrough.tasks.series.layout import Layout
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.naive import Naive
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.scaling import Scaling
from backthrough.tasks.shared.arrays import Floats
from backthrough.training.problem import device_of

STEPS_AT_ONCE = 65_536  # windows × steps in one pass without gradients
STRETCHES = 8


class Windows:
    """A panel as the models see it. `places` gives each of its series' row in `scaling`."""

    def __init__(
        self, panel: Panel, layout: Layout, features: Features, scaling: Scaling, places: Rows
    ) -> None:
        self.panel, self.layout, self.features, self.scaling = panel, layout, features, scaling
        self.scale_of: Rows = places[panel.series_of]
        self.naive = Naive(panel, layout)
        self.table = torch.from_numpy(features.table(panel, scaling, self.scale_of))
        self.reach = torch.from_numpy(features.reach)

    def inputs(self, origins: Rows, steps: int, earlier: int = 0) -> Tensor:
        """(B, steps, F) up to each origin, for a model that has already read `earlier` rows."""
        rows, width = self.table.shape
        views = self.table.as_strided((rows - steps + 1, steps, width), (width, width, 1))
        batch = views.index_select(0, torch.from_numpy(origins - steps + 1))
        # A change that would reach back before the window is unknown.
        blind = min(max(int(self.reach.max()) - earlier, 0), steps)
        batch[:, :blind].masked_fill_(torch.arange(earlier, earlier + blind)[:, None] < self.reach, 0)
        return batch

    def drift(self, origins: Rows) -> Tensor:
        """(F,): how far each level's mean moves between stretches of these origins; 0 for other features."""
        levels = self.table.numpy()[:, : self.panel.values.shape[1]]
        by_series = np.split(origins, np.flatnonzero(np.diff(self.panel.series_of[origins])) + 1)
        variances = [
            np.var([levels[part].mean(axis=0) for part in np.array_split(own, min(STRETCHES, len(own)))], 0)
            for own in by_series
        ]
        drift = np.sqrt(np.mean(variances, axis=0))
        return torch.from_numpy(np.pad(drift, (0, self.table.shape[1] - len(drift))))

    def known(self, origins: Rows) -> Floats:
        """(B, L, known columns): what is known about each lead's time, scaled."""
        first = len(self.panel.recipe.columns) - len(self.panel.recipe.known)
        own = self.scale_of[origins][:, None]
        values = self.panel.known[origins[:, None] + self.layout.leads]
        return np.asarray((values - self.scaling.centre[own, first:]) / self.scaling.spread[own, first:])

    def known_inputs(self, origins: Rows, device: torch.device) -> Tensor | None:
        if not self.panel.recipe.known:
            return None
        return torch.from_numpy(np.nan_to_num(soften(self.known(origins)))).float().to(device)

    def truth(self, origins: Rows) -> Floats:
        """(B, L, K), NaN where the file has no value."""
        return np.asarray(self.panel.truth[origins[:, None] + self.layout.leads])

    def unit(self, origins: Rows) -> Floats:
        """(B, 1, K): the size of a correction of 1."""
        return self.scaling.unit[self.scale_of[origins]][:, None]

    def corrections(self, origins: Rows, seen: Rows | int) -> Floats:
        """(B, L, K): what a perfect model would give, NaN where there is no truth."""
        anchor = self.naive.mixed(self.scaling.anchors, origins, seen)
        return (self.truth(origins) - anchor) / self.unit(origins)

    def forecast(self, model: Forecaster, origins: Rows, steps: int | None = None) -> Floats:
        """(B, L, K) in the data's units, from the last `steps` rows: by default the lookback."""
        steps, device = steps or self.layout.lookback, device_of(model)
        result = self.naive.mixed(self.scaling.anchors, origins, steps)
        size = max(STEPS_AT_ONCE // max(steps, len(self.layout.leads)), 16)
        for start in range(0, len(origins), size):
            part = origins[start : start + size]
            with torch.no_grad():
                correction = model(self.inputs(part, steps).to(device), self.known_inputs(part, device))
            result[start : start + size] += correction.cpu().numpy() * self.unit(part)
        return np.maximum(result, self.scaling.floor)
