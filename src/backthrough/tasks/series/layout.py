"""The shape of a forecast, in steps of the data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings, is_zero
from backthrough.tables import Grid, SeriesData

MOST_LEADS = 2_000
MOST_FUTURE_VALUES = 50_000_000
SEASONS, SHORTEST, LONGEST, SIMULATED = 7, 48, 336, 180  # These shape the default lookback.


@dataclass(frozen=True)
class WindowLayout:
    lookback: int
    leads: tuple[int, ...]  # ascending
    season: int | None
    fewest: int | None = None
    """A window needs so many rows of its series, and may span gaps. With None it needs a whole, gapless lookback."""
    precedents: int = 0  # A window consults so many origins that lie whole seasons before it.
    weekly: bool = False  # The season is a day, so every seventh precedent is more alike.

    @classmethod
    def of(cls, settings: SeriesSettings, found: SeriesData) -> "WindowLayout":
        grid = found.recipe.grid
        if settings.horizon is None:
            steps = {0 if is_zero(lead) else grid.steps(lead, "--lead") for lead in settings.lead}
            leads = tuple(sorted(steps))
        elif (horizon := grid.steps(settings.horizon, "--horizon")) <= MOST_LEADS:
            leads = tuple(range(1, horizon + 1))
        else:
            raise InputError(
                f"--horizon {settings.horizon} is {horizon:,} steps, and the limit is {MOST_LEADS:,}. "
                "Resample with --every, or name the times that matter with --lead."
            )
        season = grid.season if settings.season is None else grid.steps(settings.season, "--season")
        season = None if season == 1 else season
        if settings.lookback is None:
            rows = int(np.median([len(one) for one in found.series]))
            lookback = (
                default_lookback(season, leads[-1], rows)
                if settings.history
                else min(SIMULATED, -(-rows // 4))
            )
        else:
            lookback = grid.steps(settings.lookback, "--lookback")
        layout = cls(lookback, leads, season)
        # A simulation lives on the totals of its inputs, for which nothing can stand in.
        fewest = max(-(-lookback // 3), layout.season_in_sight or 1) if settings.history else None
        return replace(layout, fewest=fewest)

    @property
    def season_in_sight(self) -> int | None:
        """Give the season if a window holds a whole one."""
        return self.season if self.season and self.season <= self.lookback else None

    @property
    def reach(self) -> int:
        """Count the rows up to an origin that a forecast reads if they are there."""
        season = self.season or 1
        seasons = self.precedents + math.ceil(self.leads[-1] / season)
        return max(self.lookback, seasons * season + 1 if self.precedents else 0)

    def check_room(self, series: int, columns: int) -> None:
        """Refuse a forecast whose rows, up to the last lead in every series, would crowd memory."""
        if series * self.leads[-1] * (columns + 4) > MOST_FUTURE_VALUES:  # A row has times and indices too.
            raise InputError(
                f"A lead of {self.leads[-1]:,} steps is too far ahead for {series:,} series of {columns:,} "
                "columns. Give fewer series at a time, or compare again with a coarser --every."
            )


def default_lookback(season: int | None, last_lead: int, rows: int) -> int:
    """Ask for seven seasons and two horizons, within a quarter of a series' `rows`, and in whole seasons."""
    wanted = min(max(SEASONS * (season or 0), 2 * last_lead, SHORTEST), LONGEST, -(-rows // 4))
    if season and season <= min(2 * LONGEST, 0.4 * rows):
        return max(wanted // season, 1) * season
    return wanted


def time_unit(grid: Grid) -> tuple[float, str]:
    """One step in the unit that an axis should use, such as (15, "min")."""
    if grid.unit == "time" and grid.seconds is not None:
        for unit, seconds in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
            if grid.seconds % seconds == 0:
                return grid.seconds / seconds, unit
    return 1.0, "steps"
