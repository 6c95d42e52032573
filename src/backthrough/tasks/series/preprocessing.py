"""The preprocessing says how a file's series are cut into windows and scaled, in training and ever after."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from zoneinfo import ZoneInfo

import numpy as np

from backthrough.settings.series import SeriesSettings
from backthrough.tables import Recipe
from backthrough.tasks import Arrays, Shapes
from backthrough.tasks.series.calendar import PERIODS
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.series.precedents import FARTHEST
from backthrough.tasks.shared.arrays import Floats

UNSEEN = -1  # This is the place of a series that training never saw, and so of each table's last row.


@dataclass(frozen=True)
class Scaling:
    """The training rows gave these. A table has a row for each series, and then one for any other."""

    centre: Floats  # (S + 1, C) The mean.
    spread: Floats  # (S + 1, C) The standard deviation.
    low: Floats  # (S + 1, C) The least value.
    high: Floats  # (S + 1, C) The greatest value.
    step: Floats  # (S + 1, C) The root mean square of the change from row to row.
    change: Floats  # (S + 1, C) The mean absolute change over `Preprocessing.lag` rows.
    trained_until: Floats  # (S + 1,) The moment of the last row that was trained on.
    seen_until: Floats  # (S + 1,) The moment of the last row that was trained or validated on.
    anchors: Rows  # (L, K) The naive forecast that is corrected.
    gain: Floats  # (L, K) That forecast's mean absolute error, in units.
    never_negative: Flags  # (K,)

    def arrays(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def shapes(series: int, recipe: Recipe, layout: WindowLayout) -> Shapes:
        columns, targets = len(recipe.columns), len(recipe.targets)
        shapes: Shapes = dict.fromkeys(SCALES, (series + 1, columns))
        shapes |= dict.fromkeys(("trained_until", "seen_until"), (series + 1,))
        shapes |= dict.fromkeys(("anchors", "gain"), (len(layout.leads), targets))
        return shapes | {"never_negative": (targets,)}


SCALES = "centre", "spread", "low", "high", "step", "change"


@dataclass(frozen=True)
class Preprocessing:
    settings: SeriesSettings
    recipe: Recipe
    layout: WindowLayout
    periods: tuple[str, ...]
    ids: tuple[str | None, ...]  # These series have scales of their own, in this order.
    scaling: Scaling
    marks_gaps: bool = field(default=False, kw_only=True)  # A cell is told which rows hold stand-ins.
    resting: tuple[bool, ...] = field(default=(), kw_only=True)  # These targets are zero where `View.quiet`.

    @cached_property
    def lag(self) -> int:
        return lag_of_change(self.layout, self.scaling.anchors)

    @cached_property
    def seasonal_columns(self) -> list[int]:
        """List the columns whose change over a season a cell reads, by their place in `recipe.read`."""
        recipe, count = self.recipe, len(self.recipe.read)
        if not recipe.history or not (self.scaling.anchors == Anchor.SEASONAL).any():
            return []
        return [*range(len(recipe.targets)), *range(count - len(recipe.known), count)]

    @cached_property
    def moving_columns(self) -> list[int]:
        """List the columns that are not static, by their place in `recipe.read`."""
        return [index for index, name in enumerate(self.recipe.read) if name not in self.recipe.static]

    @property
    def input_names(self) -> tuple[str, ...]:
        """Name what a cell reads. A column's level and change share its name, as a period's waves do."""
        read = self.recipe.read
        over_season = (f"{read[index]}, change over a season" for index in self.seasonal_columns)
        moving = (read[index] for index in self.moving_columns)
        return (*read, *moving, *over_season, *self.periods * 2, *["missing rows"] * self.marks_gaps)

    def places(self, panel: Panel) -> Rows:
        """Give each of a panel's series its row in the tables of `scaling`."""
        place = {name: index for index, name in enumerate(self.ids)}
        return np.array([place.get(name, UNSEEN) for name in panel.ids], np.intp)


def lag_of_change(layout: WindowLayout, anchors: Rows) -> int:
    """Choose the lag over which a window's changes are most like the errors of the naive forecast."""
    season = layout.season
    if season and season < layout.lookback and np.mean(anchors == Anchor.SEASONAL) > 0.5:
        return season
    return max(min(sum(layout.leads) // len(layout.leads), layout.lookback // 2), 1)


def pooled_columns(recipe: Recipe) -> Flags:
    """Mark the columns (C,) that have one scale in all series, so that the differences between series show.

    A simulation needs that of all its inputs, as a wet basin must look wet.
    """
    return np.array([name in recipe.static or not recipe.history for name in recipe.columns])


def check_windows(recipe: Recipe, layout: WindowLayout, periods: tuple[str, ...]) -> None:
    """Refuse a stored recipe, layout or calendar that no run has."""
    grid, first_lead = recipe.grid, layout.leads[0] + (not recipe.history)
    if (
        min(grid.step, layout.lookback, layout.season or 1, layout.fewest or 1, first_lead) < 1
        or not 0 <= grid.decimals <= 18
    ):
        raise ValueError("a count of steps or of decimals is out of range")
    if layout.precedents and not (layout.precedents > 0 and layout.reach <= max(FARTHEST, layout.lookback)):
        raise ValueError("the precedents reach too far")
    if sorted(layout.leads) != list(layout.leads) or len(set(periods) & set(PERIODS)) < len(periods):
        raise ValueError("the leads are out of order, or a period is unknown")
    if recipe.timezone is not None:
        ZoneInfo(recipe.timezone)  # pandas would open any file that is named after "dateutil/".
