"""A country's public holidays become a series' last column, which is known however far ahead."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tables.series.recipe import Recipe
from backthrough.tables.series.regular import Series
from backthrough.wording import listed, quoted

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
        first, end = _days(one)
        years = (day.astype("M8[Y]").astype(int) + 1970 for day in (first.min(), end.max()))
        days, values = _holidays(recipe.holidays, *map(int, years)), one.values.copy()
        values[:, -1] = np.searchsorted(days, end) - np.searchsorted(days, first)
        result.append(replace(one, values=values))
    return result


def _days(series: Series) -> tuple[NDArray[np.datetime64], NDArray[np.datetime64]]:
    """Give each row's first day, and the day after its last. A row of several days starts on its date."""
    grid, days = series.grid, np.asarray(series.clock, "M8[D]")
    if grid.unit == "months":
        months = days.astype("M8[M]") - (grid.step - 1) * (grid.day >= _LATE_IN_MONTH)
        return months.astype("M8[D]"), (months + grid.step).astype("M8[D]")
    return days, days + max(round((grid.seconds or 0) / 86_400), 1)


@lru_cache(maxsize=64)
def _holidays(place: str, first_year: int, last_year: int) -> NDArray[np.datetime64]:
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
    found = holidays.country_holidays(country, subdivision, years=range(first_year, last_year + 1))
    return np.array(sorted(found), "M8[D]")
