"""One column of dates and times, written or numeric, becomes coordinates."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta, timezone
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backthrough.errors import InputError
from backthrough.tables.columns import Integers, as_arrow, as_mask, as_text, from_arrow, is_text, mostly
from backthrough.tables.notes import Repair
from backthrough.tables.table import Table
from backthrough.tables.times.coordinates import NO_TIME, added, each_distinct, from_digits, full_years
from backthrough.tables.times.day_order import settle_order
from backthrough.tables.times.hints import ORDERS, DateHints
from backthrough.tables.times.numeric import read_numeric
from backthrough.tables.times.periods import read_periods
from backthrough.tables.times.written import (
    INTERVAL_END,
    STAMP,
    date_digits,
    looks_like_date,
    parse_clock,
    parse_zone,
)
from backthrough.wording import counted, quoted

_DOUBTFUL = re.compile(r"(?<![\d/.-])\d\d?[-/.] ?\d\d?[-/.]")


@dataclass
class Stamps:
    """Each row has wall-clock microseconds since 1970, and a UTC offset if the file gives one."""

    wall: Integers
    offsets: Integers | None = None
    zone: str | None = None  # the name of the offsets' zone, which only a typed column has
    order: str | None = None  # of day and month, or the kind of weeks, if that had to be settled
    half_swapped: bool = False  # A spreadsheet took for dates just the cells that it could misread.
    counted: bool = False  # Its periods are counted from the year's start, and not named as months are.


def holds_dates(column: pd.Series) -> bool:
    return column.dtype.kind == "M" or mostly(column, looks_like_date)


def read_stamps(table: Table, name: str, hints: DateHints, later: Integers | None = None) -> Stamps:
    """Read a column of dates. `later` is the time of day, where other columns hold it."""
    column = table.frame[name]
    later = np.zeros(len(column), np.int64) if later is None else later
    if column.dtype.kind == "M":
        stamps = _typed(column)
    elif hints.format:
        stamps = _formatted(column, hints.format, hints.first_year, table.notes)
    elif periods := read_periods(column, hints, table.notes):
        stamps = Stamps(periods[0], order=periods[1], counted=True)
    elif column.dtype.kind in "iuf":
        stamps = Stamps(read_numeric(column.to_numpy(np.float64)))
    else:
        cells = as_arrow(column)
        try:
            cells[:100].cast(pa.timestamp("us"))
            stamps = Stamps(cells.cast(pa.timestamp("us")).cast(pa.int64()).fill_null(NO_TIME).to_numpy())
        except pa.ArrowInvalid:  # anything but plain ISO 8601
            return _written(table, name, cells.fill_null(""), later, hints)
    stamps.wall = added(stamps.wall, later)
    return stamps


def convert_dates(table: Table, names: Iterable[str], hints: DateHints) -> None:
    """Turn those of the named text columns that hold dates into datetimes, in place."""
    for name in names:
        column = table.frame[name]
        if not ((hints.format and is_text(column)) or mostly(column, looks_like_date)):
            continue
        stamps = read_stamps(table, name, hints)
        unread = np.flatnonzero((stamps.wall == NO_TIME) & column.notna())
        if len(unread) > max(1, len(column) / 20):
            continue
        if len(unread):
            count = counted(len(unread), "cell that is not a date", "cells that are not dates")
            text = f"Took {count} as missing, such as {table.cell(unread[0], name)}."
            table.notes.append(Repair(text))
        times = pd.Series(in_calendar_years(stamps, hints.fiscal).view("M8[us]"))
        if stamps.offsets is not None:
            times = (times - stamps.offsets.view("m8[us]")).dt.tz_localize("UTC")
            if len(offsets := np.unique(stamps.offsets[stamps.wall != NO_TIME])) == 1:
                times = times.dt.tz_convert(timezone(timedelta(microseconds=int(offsets[0]))))
        table.frame[name] = times


def in_calendar_years(stamps: Stamps, fiscal: int | None) -> Integers:
    """Move times from fiscal years, which start `fiscal` months after January of their number, to the calendar's."""
    if not fiscal:
        return stamps.wall
    wall = np.where(stamps.wall == NO_TIME, 0, stamps.wall)
    months = wall.view("M8[us]").astype("M8[M]").view(np.int64)
    within = wall - months.view("M8[M]").astype("M8[us]").view(np.int64)
    if stamps.counted and within.any():
        raise InputError(
            "A fiscal year in --dates can move months, quarters and halves, but not numbered weeks or days. "
            "Without it they are counted from January."
        )
    moved = months + fiscal + (0 if stamps.counted else (months - fiscal) % 12 - months % 12)
    return added(stamps.wall, moved.view("M8[M]").astype("M8[us]").view(np.int64) + within - wall)


def read_offsets(table: Table, name: str, zones: pa.Array, wall: Integers) -> Integers | None:
    """Read UTC offsets from abbreviations or figures. One unknown zone throughout is as good as none."""
    offsets = each_distinct(zones, parse_zone)
    timed = wall != NO_TIME
    unknown = (offsets == NO_TIME) & timed
    if not timed.any() or (unknown[timed].all() and len(zones.filter(pa.array(timed)).unique()) == 1):
        return None
    if unknown.any():
        raise InputError(
            f"{table.cell(int(unknown.argmax()), name)} has no known UTC offset, unlike other rows. "
            "Write offsets such as +02:00 in every row, or in none."
        )
    return np.where(timed, offsets, 0)


def _typed(column: pd.Series) -> Stamps:
    wall = column.dt.tz_localize(None).to_numpy("M8[us]").view(np.int64)
    if column.dt.tz is None:
        return Stamps(wall)
    utc = column.dt.tz_convert(None).to_numpy("M8[us]").view(np.int64)
    # The zone's name is `key` in zoneinfo, and `zone` in pytz, which pandas 2 uses.
    name = getattr(column.dt.tz, "key", None) or getattr(column.dt.tz, "zone", None)
    return Stamps(wall, wall - utc, zone=name)


def _formatted(column: pd.Series, form: str, first_year: int | None, notes: list[str]) -> Stamps:
    try:
        text = column.map(as_text, na_action="ignore")
        times = pd.to_datetime(text, format=form, errors="coerce", utc="%z" in form)
        if "%y" in form:  # strptime starts its century in 1969.
            years = times.dt.year.to_numpy(np.float64)
            moves = full_years(years % 100, first_year, notes) - years
            for move in np.unique(moves[np.abs(moves) > 0]):
                times = times.mask(moves == move, times + pd.DateOffset(years=int(move)))
        return _typed(times)
    except (ValueError, re.error) as error:
        raise InputError(f"--dates {quoted(form)} is not a usable format: {error}.") from None


def _written(table: Table, name: str, cells: pa.Array, later: Integers, hints: DateHints) -> Stamps:
    if pc.any(pc.match_substring_regex(cells[:100], INTERVAL_END)).as_py():
        cells = pc.replace_substring_regex(cells, INTERVAL_END, r"\1")
        table.notes.append(f"Took the start of each interval in {quoted(name)} as its time.")
    parts = pc.extract_regex(cells, STAMP)
    day, clock, zone, year = (pc.struct_field(parts, key) for key in ("date", "clock", "zone", "year"))
    days = pc.binary_join_element_wise(day, year, pa.scalar("", cells.type)).fill_null(cells)
    clocks = added(each_distinct(clock.fill_null(""), parse_clock), later)

    if periods := read_periods(from_arrow(days), hints, table.notes):  # with a time of day
        wall = added(periods[0], clocks)
        return Stamps(
            wall, read_offsets(table, name, zone.fill_null(""), wall), order=periods[1], counted=True
        )
    encoded = days.dictionary_encode()
    distinct = encoded.dictionary.to_pylist()

    centuries: dict[str, list[str]] = {}

    @cache
    def read(order: str) -> Integers:
        digits = np.array([date_digits(text, order) for text in distinct], np.float64)
        years = digits // 10**10
        digits += (full_years(years, hints.first_year, centuries.setdefault(order, [])) - years) * 10**10
        return added(from_digits(digits)[encoded.indices.to_numpy()], clocks)

    order, doubtful = hints.form, next(filter(_DOUBTFUL.search, distinct), None)
    if order is None and doubtful is not None:
        example = table.cell(pc.index(days, doubtful).as_py(), name)
        readings = {order: read(order) for order in ORDERS}
        order = settle_order(readings, hints.usual, example, "." in doubtful, table.notes)
    wall = read(order or ORDERS[0])
    table.notes += centuries[order or ORDERS[0]]
    stamps = Stamps(wall, read_offsets(table, name, zone.fill_null(""), wall), order=order)
    if doubtful is not None and (typed := as_mask(pc.match_substring_regex(days, r"^\d{4}-"))).sum() > 2:
        early = pd.DatetimeIndex(wall.view("M8[us]")).day <= 12
        stamps.half_swapped = bool((early == typed)[wall != NO_TIME].all())
    return stamps
