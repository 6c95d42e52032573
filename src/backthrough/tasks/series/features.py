"""What a cell reads at each step: every column's level and change, and the calendar.

A level is held within its training range, so a series that drifts away never shows the cell a
level that it has not seen. The changes still tell it how the series moves out there.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backthrough.tables import Recipe
from backthrough.tasks.series.calendar import waves
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.series.scaling import Scaling
from backthrough.tasks.shared.arrays import Floats

KNEE = 3.0
ROWS_AT_ONCE = 65_536


def soften(z: Floats) -> Floats:
    """Near z within `KNEE` deviations and logarithmic beyond, so that a storm saturates no gate."""
    return KNEE * np.arcsinh(z / KNEE)


@dataclass(frozen=True)
class Features:
    """In order: C levels, C changes, K changes over a season if `season` is set, the calendar."""

    recipe: Recipe
    season: int | None
    periods: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """A column's level and change share its name, as a period's sine and cosine do."""
        over_season = (f"{name}, change over a season" for name in self.recipe.targets if self.season)
        return (*self.recipe.columns * 2, *over_season, *self.periods * 2)

    @property
    def reach(self) -> NDArray[np.intp]:
        """(F,): how many earlier rows each feature needs. It is 0 until a window has that many."""
        columns, targets = len(self.recipe.columns), len(self.recipe.targets) if self.season else 0
        return np.repeat([0, 1, self.season or 0, 0], [columns, columns, targets, 2 * len(self.periods)])

    def table(self, panel: Panel, scaling: Scaling, scale_of: NDArray[np.intp]) -> NDArray[np.float32]:
        """(N, F). `scale_of` gives each row's place in `scaling`. Gaps become 0; no window holds one."""
        result = np.empty((len(panel), len(self.names)), dtype=np.float32)
        targets = len(self.recipe.targets)
        for start in range(0, len(panel), ROWS_AT_ONCE):
            rows = np.arange(start, min(start + ROWS_AT_ONCE, len(panel)))
            values, own = panel.values[rows], scale_of[rows]
            level = np.clip(values, scaling.low[own], scaling.high[own])
            parts = [
                soften((level - scaling.centre[own]) / scaling.spread[own]),
                soften((values - panel.values[np.maximum(rows - 1, 0)]) / scaling.step[own]),
            ]
            if self.season:
                earlier = panel.values[np.maximum(rows - self.season, 0), :targets]
                parts.append(soften((values[:, :targets] - earlier) / scaling.seasonal[own]))
            if self.periods and panel.clock is not None:
                parts.append(waves(panel.clock[rows], self.periods))
            result[rows] = np.nan_to_num(np.concatenate(parts, axis=1), copy=False)
        return result
