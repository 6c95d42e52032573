"""A country's public holidays become a series' last column, which is known however far ahead."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.series.regular import Series
from backthrough.wording import listed, quoted

Days = NDArray[np.datetime64]

_LATE_IN_MONTH = 28  # A row that is labelled from this day on closes its months.


def with_holidays(series: Iterable[Series], recipe: Recipe) -> list[Series]:
    """Fill the last column with the number of holidays among each row's days, if the recipe has such a column."""
    if recipe.holidays is None:
        return list(series)
    if not recipe.grid.dated:
        raise InputError(
            f"--holidays needs dates, and the rows are {recipe.grid}. Name their column with --time."
        )
    result = []
    for one in series:
        first, end = _days(one, recipe)
        days, values = _holidays(recipe.holidays, _years(np.append(first, end))), one.values.copy()
        values[:, -1] = np.searchsorted(days, end) - np.searchsorted(days, first)
        result.append(replace(one, values=values))
    return result


def holiday_notes(series: Sequence[Series], recipe: Recipe) -> list[str]:
    """Say which days the rows were taken to hold, where a file cannot show it, and which years have no holidays."""
    if recipe.holidays is None:
        return []
    notes, grid = [], recipe.grid
    if grid.unit == "time" and (grid.seconds or 0) > 86_400 and not recipe.resampled:
        notes.append(
            f"A row counts the holidays of the {grid.span(1)} that start on its date. If your dates close their "
            "periods, move them to the first day."
        )
    if any(
        one.zoned and one.zone is None and (one.offsets is None or not one.offsets.any()) for one in series
    ):
        notes.append(
            "The times are in UTC, and so are the days of the holidays. --timezone makes them local."
        )
    years = _years(np.concatenate([_days(one, recipe)[0][[0, -1]] for one in series]))
    known = _holidays(recipe.holidays, years).astype("M8[Y]").astype(int) + 1970
    if len(lacking := np.setdiff1d(years, known)):
        notes.append(f"No holidays of {recipe.holidays} are known for {listed(map(str, lacking))}.")
    return notes


def _days(series: Series, recipe: Recipe) -> tuple[Days, Days]:
    """Give each row's first day, and the day after its last.

    A row starts on its date, unless it was resampled or is labelled by the end of a month. Then it ends there.
    """
    grid, clock = series.grid, np.asarray(series.clock, "M8[us]")
    days = clock.astype("M8[D]")
    # Resampled readings with a time of day lie before their label, so midnight closes the day before.
    early = recipe.resampled and recipe.timed
    if grid.unit == "months":
        months = days.astype("M8[M]") - (grid.step - 1) * (grid.day >= _LATE_IN_MONTH)
        return months.astype("M8[D]") - int(early), (months + grid.step).astype("M8[D]") - int(early)
    if grid.unit == "month days":
        closes, at = grid.opens[-1] >= _LATE_IN_MONTH, grid.first_from(days.astype("M8[us]").view(np.int64))
        first, end = (np.asarray(grid.labels(at + (n - closes) * grid.step), "M8[D]") for n in (0, 1))
        return first + int(closes), end + int(closes)
    length = max(round((grid.seconds or 0) / 86_400), 1)
    if recipe.resampled:
        days = (clock - int(early)).astype("M8[D]") + 1 - length
    return days, days + length


def _years(days: Days) -> range:
    first, last = (int(day.astype("M8[Y]").astype(int)) + 1970 for day in (days.min(), days.max()))
    return range(first, last + 1)


@lru_cache(maxsize=64)
def _holidays(place: str, years: range) -> Days:
    try:
        import holidays
    except ImportError:
        raise InputError(
            f"--holidays needs the holidays library. Run: {how_to_install('holidays')}"
        ) from None
    country, _, region = place.upper().partition("-")
    if country not in holidays.registry.EntityLoader.get_country_codes():
        raise InputError(
            f"--holidays takes an ISO code, such as DE for a country or DE-BY for a region, and not {quoted(place)}."
        )
    regions = holidays.country_holidays(country).subdivisions
    if region and region not in map(str.upper, regions):
        known = f"Its regions are {listed(regions, 60)}" if regions else "It has none"
        raise InputError(f"--holidays {place} names no region of {country}. {known}.")
    subdivision = next((each for each in regions if each.upper() == region), None)
    found = holidays.country_holidays(country, subdivision, years=years)
    return np.array(sorted(found), "M8[D]")
