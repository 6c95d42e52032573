"""Times are arrays of microseconds since 1970, in which one may be missing."""

from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from backthrough.tables.columns import Integers
from backthrough.tables.times.durations import DAY, SECOND

NO_TIME = np.iinfo(np.int64).min  # NumPy's NaT


def added(first: Integers, second: Integers) -> Integers:
    return np.where((first == NO_TIME) | (second == NO_TIME), NO_TIME, first + second)


def scaled(values: np.ndarray, factor: float) -> Integers:
    usable = np.abs(values * factor) < 2e18
    return np.where(usable, np.round(np.where(usable, values, 0) * factor).astype(np.int64), NO_TIME)


def full_years(years: np.ndarray, first: int | None, notes: list[str]) -> np.ndarray:
    """Put two-digit years in the hundred from `first`, or else together and at most ten years from now."""
    if first is not None:
        return np.where(years < 100, first + (years - first) % 100, years)
    short = np.unique(years[years < 100])
    if not len(short):
        return years
    limit = date.today().year + 10
    ends = np.sort(limit - (limit - short) % 100)[::-1]
    # The years end where the widest stretch of unused ones begins.
    last = ends[(np.append(ends[-1] + 100, ends[:-1]) - ends).argmax()]
    full = np.where(years < 100, last - (last - years) % 100, years)
    if (earliest := full[years < 100].min()) < 1969 or last > date.today().year:
        text = f"Took the two-digit years as {earliest:.0f} to {last:.0f}"
        notes.append(f"{text}; --dates from-YEAR names the earliest.")
    return full


def calendar_days(year: np.ndarray, month: Any, day: Any, later: Any = 0) -> Integers:
    """Find the start of each date, or of the day that is `later` days on within its year."""
    # pandas 2 knows only the years 1678 to 2261, but the calendar repeats every 400 years.
    cycles = np.where((year >= 1) & (year < 1e4), (year - 1800) // 400, np.nan)
    year = year - 400 * cycles
    real = (year % 1 == 0) & np.isin(month, range(1, 13)) & np.isin(day, range(1, 32))
    which, packed = pd.factorize(np.where(real, year * 10**4 + month * 100 + day, 0).astype(np.int64))
    days = pd.to_datetime(packed.astype(str), format="%Y%m%d", errors="coerce")[which]
    days += pd.to_timedelta(later, "D")
    within_cycle = np.asarray(days.where(days.year == year), "M8[us]").view(np.int64)
    return added(within_cycle, scaled(cycles, 146_097 * DAY))


def from_digits(digits: np.ndarray) -> Integers:
    """Read numbers of the form YYYYMMDDhhmmss."""
    month, day, hour, minute, second = (digits // 10**place % 100 for place in (8, 6, 4, 2, 0))
    clock = scaled(3600 * hour + 60 * minute + second, SECOND)
    return added(calendar_days(digits // 10**10, month, day), clock)


def each_distinct(cells: pa.Array, parse: Callable[[str], int | None]) -> Integers:
    """Parse each different cell once: a million times have only thousands of dates and clock times."""
    encoded = cells.dictionary_encode()
    parsed = [parse(cell) for cell in encoded.dictionary.to_pylist()]
    values = np.array([NO_TIME if value is None else value for value in parsed], np.int64)
    return np.asarray(values[encoded.indices.to_numpy()])
