"""Each row's time is put together from the columns that hold its parts."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backthrough.tables.columns import Integers, as_arrow, mostly
from backthrough.tables.table import Table
from backthrough.tables.times.coordinates import (
    NO_TIME,
    added,
    calendar_days,
    each_distinct,
    full_years,
    scaled,
)
from backthrough.tables.times.durations import DAY, HOUR, MINUTE, SECOND
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.parts import TimeParts
from backthrough.tables.times.periods import FISCAL_NOTE, parse_number, week_starts
from backthrough.tables.times.stamps import Stamps, read_offsets, read_stamps
from backthrough.tables.times.written import DOTTED_CLOCK, STAMP, parse_clock, parse_month


def assemble(table: Table, parts: TimeParts, hints: DateHints) -> Stamps:
    column = {part: name for name, part in parts.items()}

    def text(part: str) -> pa.Array:
        return as_arrow(table.frame[column[part]]).fill_null("")

    within_day = np.zeros(len(table.frame), np.int64)
    zones = None
    for part, name in column.items():
        if part == "clock":
            pieces = pc.extract_regex(
                pc.replace_substring_regex(text(part), DOTTED_CLOCK, r"\1:\2:\3"), STAMP
            )
            clocks = pc.struct_field(pieces, "clock").fill_null("99:99")
            within_day = added(within_day, each_distinct(clocks, parse_clock))
            zones = pc.struct_field(pieces, "zone").fill_null("")
        elif part in ("hour", "hhmm", "hhmmss", "minute", "second") or part.startswith("period/"):
            within_day = added(within_day, _within_day(part, numbers_of(table, name)))

    if "date" in column:
        stamps = read_stamps(table, column["date"], hints, within_day)
    elif "year" in column:
        numbers = {
            part: numbers_of(table, name) for part, name in column.items() if part not in ("clock", "zone")
        }
        year = full_years(numbers["year"], hints.first_year, table.notes)
        if "week" in numbers:
            days, system = week_starts(year, numbers["week"], hints)
        else:
            month = numbers.get("month", 3 * numbers.get("quarter", 1) - 2)
            later = np.clip(numbers.get("day of year", 1), 0, 367) - 1
            days, system = calendar_days(year, month, numbers.get("day", 1), later), None
        stamps = Stamps(added(days, within_day), order=system, counted="month" not in numbers)
        if stamps.counted and hints.fiscal is None and re.match("(?i)fy|fiscal|financial", column["year"]):
            table.notes.append(FISCAL_NOTE)
    else:
        # A clock alone: the day moves on whenever it passes midnight.
        known = pd.Series(within_day).where(within_day != NO_TIME).ffill()
        midnights = (known.diff() < -DAY / 2).astype(np.int64) - (known.diff() > DAY / 2)
        return Stamps(added(within_day, np.asarray(midnights.cumsum(), np.int64) * DAY))
    if stamps.offsets is None and "zone" in column:
        stamps.offsets = read_offsets(table, column["zone"], text("zone"), stamps.wall)
    elif stamps.offsets is None and zones is not None:
        stamps.offsets = read_offsets(table, column["clock"], zones, stamps.wall)
    return stamps


def numbers_of(table: Table, name: str) -> np.ndarray:
    column = table.frame[name]
    for parse in (parse_month, parse_number):
        if mostly(column, parse):
            column = column.map({cell: parse(cell) for cell in column.dropna().unique()})
    return pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)


def _within_day(part: str, values: np.ndarray) -> Integers:
    if part == "hhmm":
        values = np.where(values % 100 < 60, values // 100 * 60 + values % 100, np.nan)
    if part == "hhmmss":
        hours, minutes, seconds = values // 10**4, values // 100 % 100, values % 100
        values = np.where((minutes < 60) & (seconds < 61), 3600 * hours + 60 * minutes + seconds, np.nan)
    lengths = {"hour": HOUR, "hhmm": MINUTE, "hhmmss": SECOND, "minute": MINUTE, "second": SECOND}
    length = lengths.get(part) or DAY // int(part.removeprefix("period/"))
    return scaled(np.where((values >= 0) & (values * length <= DAY + HOUR), values, np.nan), length)
