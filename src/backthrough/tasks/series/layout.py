"""The shape of a forecast, in steps of the data."""

from dataclasses import dataclass

from backthrough.errors import InputError
from backthrough.settings.series import SeriesSettings, is_zero
from backthrough.tables import Grid

MOST_LEADS = 2_000
MOST_FUTURE_VALUES = 50_000_000


@dataclass(frozen=True)
class WindowLayout:
    lookback: int
    leads: tuple[int, ...]  # ascending
    season: int | None

    @classmethod
    def of(cls, settings: SeriesSettings, grid: Grid) -> "WindowLayout":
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
        return cls(grid.steps(settings.lookback, "--lookback"), leads, None if season == 1 else season)

    @property
    def season_in_sight(self) -> int | None:
        """Give the season if a window holds a whole one."""
        return self.season if self.season and self.season <= self.lookback else None

    def check_room(self, series: int, columns: int) -> None:
        """Refuse a forecast whose rows, up to the last lead in every series, would crowd memory."""
        if series * self.leads[-1] * (columns + 4) > MOST_FUTURE_VALUES:  # A row has times and indices too.
            raise InputError(
                f"A lead of {self.leads[-1]:,} steps is too far ahead for {series:,} series of {columns:,} "
                "columns. Give fewer series at a time, or compare again with a coarser --every."
            )


def time_unit(grid: Grid) -> tuple[float, str]:
    """One step in the unit that an axis should use, such as (15, "min")."""
    if grid.unit == "time" and grid.seconds is not None:
        for unit, seconds in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
            if grid.seconds % seconds == 0:
                return grid.seconds / seconds, unit
    return 1.0, "steps"
