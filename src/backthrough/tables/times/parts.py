"""This module finds the columns that hold a table's time, and which part of it each holds."""

import re
from collections.abc import Collection, Iterable, Sequence
from string import ascii_letters
from typing import Literal

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import mostly
from backthrough.tables.lookup import find_columns, fold
from backthrough.tables.numbers import first_word
from backthrough.tables.table import Table
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.numeric import could_be_times, is_recent_unix, numeric_form
from backthrough.tables.times.periods import WEEK_NAME, parse_number, read_periods
from backthrough.tables.times.stamps import holds_dates
from backthrough.tables.times.written import DOTTED_CLOCK, looks_like_clock, parse_month, parse_zone
from backthrough.wording import listed, quoted

# Column name -> 'date', 'clock', 'zone', 'number', 'hhmm', 'hhmmss', 'period/48' or one of the calendar parts.
TimeParts = dict[str, str]
# A series' rows lie on a grid, a sequence's are steps at any times, and a log's are events that may share one.
Rows = Literal["grid", "steps", "events"]

_CALENDAR_PARTS = {
    "year": "(iso|epi|mmwr|fiscal|financial|water)? ?year|yr|yy|yyyy|fy|jahr|année|año",
    "quarter": "(fiscal )?(quarter|qtr)|quartal",
    "week": WEEK_NAME,
    "month": "month|mon|mo|mm|mnth|monat|mois|mes",
    "day": "day|dy|dd|tag|jour|día|dia",
    "day of year": "doy|yday|jday|day ?of ?year|julian ?day",
    "hour": "hours?|hr|hh|hhmm|he|hour ending|stunde|heure|hora",
    "minute": "minute|min|mn|mi|mm",
    "second": "second|sec|ss",
}
_DATE_NAME = re.compile(r"\b(date|datum|fecha|datetime|timestamp|yyyymm(dd)?(hh)?|unix(time)?|epoch)\b")
_TIME_NAME = re.compile(r"time|time ?(stamp|step|idx|index)|elapsed( time)?|(uhr)?zeit|ds|ts|step")
_MOMENT_NAME = re.compile(r"stamp|ed ?(at|on)\b|\b(when|created|occurred)\b")
_LENGTH_NAME = re.compile("duration|dauer|elapsed|spent|length|dwell|wait|delay|total")
_COUNTER_NAME = re.compile(
    rf"t|index|period|cycle|sample|frame|tick|day|month|year|fy|hour|minute|second|dt|{WEEK_NAME}"
)


def calendar_part(name: str, taken: Collection[str] = ()) -> str | None:
    """Tell the part of a date that a column's name announces. A second 'mm' is the minute."""
    parts = (part for part, names in _CALENDAR_PARTS.items() if re.fullmatch(names, _bare(name)))
    return next((part for part in parts if part not in taken), None)


def is_time_name(name: str) -> bool:
    return bool(_DATE_NAME.search(fold(name)) or _TIME_NAME.fullmatch(_bare(name)))


def names_time_or_counter(name: str) -> bool:
    return is_time_name(name) or bool(_COUNTER_NAME.fullmatch(_bare(name)))


def is_clock_of(date: str, name: str) -> bool:
    """Tell whether a name is that of a date's time of day, as 'Time' or 'Event Time' is for 'Event Date'."""
    own = re.sub("date|datum|day", "time", _bare(date)) == re.sub("(uhr)?zeit|clock", "time", _bare(name))
    return own or _bare(name) in ("time", "zeit", "uhrzeit", "hhmmss", "time of day")


def time_candidates(
    table: Table, names: list[str], keys: np.ndarray, dates: str | None, rows: Rows
) -> list[TimeParts]:
    """List the ways in which the columns in `names` may hold the time. `keys` numbers the series."""
    frame = table.frame
    numeric = [name for name in names if frame[name].dtype.kind in "iuf"]
    clocks = [name for name in names if _holds_clocks(frame, name)]
    by_name = _named_parts(frame, names)
    time_names = list(filter(is_time_name, names))

    dated = [name for name in names if name not in clocks and holds_dates(frame[name])]
    dated += [name for name in numeric if _is_numeric_date(name, frame[name], beside_dates=bool(dated))]
    if "year" in by_name and rows == "grid":
        dated = [name for name in dated if name not in numeric or names_time_or_counter(name)]
    if not dated and not by_name:  # Numbers such as 199001 count in the first column or an unnamed one.
        free = (n for n in numeric if n == frame.columns[0] or re.fullmatch(r"column \d+", n))
        packed = (n for n in free if numeric_form(frame[n].to_numpy(np.float64)) == "digits")
        dated = [name for name in packed if _is_ordered(frame[name], keys)][:1]
    if not dated and dates is not None and "%" in dates:
        dated = [name for name in time_names or names if name not in numeric][:1]
    # Beside a date of eight digits, 200115 is a time of day and not a month.
    dated = [
        name
        for name in dated
        if not (dated[1:] and name in numeric and _bare(name) == "time" and frame[name].max() < 250_000)
    ]
    days = [{name: "date"} for name in dated]
    if "year" in by_name and {"quarter", "month", "week", "day", "day of year"} & set(by_name):
        days += [_date_parts(frame, by_name)] * (not dated or rows != "grid")
    if clocks and not days:
        return [{clocks[0]: "clock"}]
    if not days:
        return [counter] if (counter := _find_counter(table, names, time_names, numeric, keys)) else []
    zone = {name: "zone" for name in names if _holds_zones(frame[name])}
    numeric = [name for name in numeric if name not in dated]
    for parts in days:
        if not ("date" in parts.values() and _has_time_of_day(frame[next(iter(parts))])):
            parts |= _time_of_day(frame, clocks, by_name, numeric, keys, list(parts), rows)
        parts |= dict([*zone.items()][:1])
    return days


def name_time(table: Table, typed: Sequence[str], dates: str | None) -> TimeParts:
    """Tell the parts held by the columns of --time: by content, then by name, then by position."""
    frame = table.frame
    if [fold(name) for name in typed] == ["none"] and typed[0] not in frame.columns:
        return {}
    names = find_columns(frame.columns, typed, "--time")
    parts: TimeParts = {}
    for name in names:
        column, taken = frame[name], set(parts.values())
        if mostly(column, parse_month):
            part = "month"
        elif names[1:] and not holds_dates(column) and mostly(column, parse_number):
            part = calendar_part(name, taken) or _next_part(taken, table, name)
        elif column.dtype.kind not in "iuf":
            part = "clock" if _holds_clocks(frame, name) else "zone" if _holds_zones(column) else "date"
            if part == "date" and not holds_dates(column) and "%" not in (dates or ""):
                raise _unreadable(table, name)
        elif not taken and (
            _is_numeric_date(name, column)
            or could_be_times(column.to_numpy(float))
            or (names[1:] and numeric_form(column.to_numpy(float)))
        ):
            part = "date"
        elif len(names) == 1:
            part = "year" if _is_year(name, column) else "number"
        else:
            part = calendar_part(name, taken) or _next_part(taken, table, name)
        if part in taken:
            raise InputError(f"--time names two columns that hold the {part}: {listed(map(quoted, names))}.")
        parts[name] = _hour_form(column) if part == "hour" else part
    if len(parts) > 1 and not {"date", "year"} & set(parts.values()):
        raise InputError(
            f"None of the columns of --time holds a date or a year: {listed(map(quoted, names))}."
        )
    zone = next((name for name in frame.columns if _holds_zones(frame[name])), None)
    return parts | {zone: "zone"} if zone and "date" in parts.values() else parts


def _bare(name: str) -> str:
    """Take the unit off a name: 'Time (s)' is 'time'."""
    return re.sub(r" ?[(\[].*| (s|ms|sec|utc|gmt|local)$", "", fold(name))


def _named_parts(frame: pd.DataFrame, names: Iterable[str]) -> dict[str, str]:
    """Find each part's column. 'min' and 'mm' may as well be measurements, so the values must fit."""
    highest = {
        "quarter": 4,
        "month": 12,
        "week": 53,
        "day": 366,
        "day of year": 366,
        "minute": 59,
        "second": 61,
    }
    found: dict[str, str] = {}
    for name in names:
        part = calendar_part(name, found)
        if part and mostly(frame[name], lambda cell: parse_number(cell) or parse_month(cell)):
            found[part] = name
        elif part and frame[name].dtype.kind in "iuf":
            values = frame[name].dropna()
            fitting = values.between(0, highest.get(part, 9999)) & (
                (values % 1 == 0) | (part in ("hour", "second"))
            )
            if fitting.mean() >= 0.95:
                found[part] = name
    return found


def _date_parts(frame: pd.DataFrame, by_name: dict[str, str]) -> TimeParts:
    for parts in (("month", "day"), ("day of year",), ("week",), ("month",), ("quarter",)):
        # Weeks that stop at 6 are those of a month.
        if set(parts) <= set(by_name) and (
            parts != ("week",) or "month" not in by_name or frame[by_name["week"]].nunique() > 6
        ):
            return {by_name[part]: part for part in ("year", *parts)}
    return {by_name["year"]: "year", by_name["day"]: "day of year"}


def _time_of_day(
    frame: pd.DataFrame,
    clocks: list[str],
    by_name: dict[str, str],
    numeric: list[str],
    keys: np.ndarray,
    day: list[str],
    rows: Rows,
) -> TimeParts:
    """Find the columns that tell a day's rows apart. Where no day of a grid repeats, 'hours' is a measurement."""
    parts: TimeParts = {}

    def repeats() -> bool:
        return _repeated(frame[[*day, *parts]], keys) > (0.2 if rows == "grid" else 0)

    def belongs(name: str) -> bool:
        return is_clock_of(day[0], name)

    if clocks := [name for name in clocks if not _LENGTH_NAME.search(fold(name)) or is_time_name(name)]:
        clock = max(clocks, key=belongs)
        named = is_time_name(clock) or (rows != "grid" and (belongs(clock) or "time" in fold(clock)))
        return {clock: "clock"} if named or repeats() else {}
    hour = by_name.get("hour") or next(
        (name for name in numeric if name not in day and (belongs(name) or _is_hhmm(frame[name]))), None
    )
    if hour is not None and (repeats() or (rows != "grid" and _hour_form(frame[hour]) == "hhmmss")):
        parts[hour] = _hour_form(frame[hour])
        for part in ("minute", "second"):
            if part in by_name and (repeats() or frame[by_name[part]].nunique() == 1):
                parts[by_name[part]] = part
    return parts


def _has_time_of_day(column: pd.Series) -> bool:
    if column.dtype.kind == "M":
        return bool((column.dropna() != column.dropna().dt.normalize()).any())
    if column.dtype.kind in "iuf":
        return bool(column.max() > 1e8 or (column.dropna() % 1).any())
    return bool(
        column.str.contains(":", na=False).any() and not column.dropna().str.endswith(" 00:00:00").all()
    )


def _hour_form(column: pd.Series) -> str:
    """Tell hours from clock readings such as 1330 or 133005, and from the numbered periods of a day."""
    highest = column.quantile(0.995, interpolation="higher")
    if _is_hhmm(column):
        return "hhmm"
    if highest <= 25:
        return "hour"
    if highest > 2400:
        values = column.dropna()
        if highest <= 240_000 and ((values % 100 <= 60) & (values // 100 % 100 < 60)).mean() >= 0.98:
            return "hhmmss"
        return "period/86400" if highest <= 86_400 else "period/86400000"  # seconds, or milliseconds
    periods = next((count for count in (48, 96, 144, 288) if count - 1 <= highest <= count + 4), None)
    return "hhmm" if periods is None else f"period/{periods}"


def _is_hhmm(column: pd.Series) -> bool:
    """Tell whether numbers such as 58, 59, 100 are evenly spaced as clock readings, and only so."""
    values = np.unique(column.dropna().iloc[:5000])
    if len(values) < 5 or values[0] < 0 or not 100 <= values[-1] <= 2400 or (values % 100 >= 60).any():
        return False
    gaps = np.diff(values // 100 * 60 + values % 100)
    return bool(np.mean(gaps == gaps.min()) >= 0.95 and gaps.min() < 60 and np.diff(values).max() > 40)


def _next_part(taken: set[str], table: Table, name: str) -> str:
    """Tell what follows the parts so far, in the order year, month, day, hour, minute, second."""
    if not taken:
        return "year"
    if taken == {"year"}:
        numbers = pd.to_numeric(table.frame[name].astype(str).str.strip(ascii_letters + " "), errors="coerce")
        # Only numbers that start again show how many there are in a year.
        by_count = {4: "quarter", 52: "week", 53: "week"} if numbers.duplicated().any() else {}
        return by_count.get(numbers.max(), "month" if numbers.max() <= 12 else "day of year")
    if not taken & {"date", "day", "day of year"}:
        return "day"
    return next((part for part in ("hour", "minute") if part not in taken), "second")


def _holds_clocks(frame: pd.DataFrame, name: str) -> bool:
    """18.00.00 could be a date, so it is a time of day only under such a name, beside the dates."""
    if _TIME_NAME.fullmatch(_bare(name)) and mostly(frame[name], re.compile(DOTTED_CLOCK).match):
        return any(holds_dates(frame[other]) for other in frame.columns if other != name)
    return mostly(frame[name], looks_like_clock)


def _holds_zones(column: pd.Series) -> bool:
    named = re.search(r"\b(tz|time ?zone|zone|offset)\b", fold(str(column.name)))
    return bool(named) and mostly(column, lambda cell: parse_zone(cell) is not None)


def _is_year(name: str, column: pd.Series) -> bool:
    values = column.dropna()
    whole_years = bool(values.between(1000, 9999).all() and (values % 1 == 0).all())
    return whole_years and (calendar_part(name) == "year" or bool(_DATE_NAME.search(fold(name))))


def _is_numeric_date(name: str, column: pd.Series, *, beside_dates: bool = False) -> bool:
    """Numbers are dates only under a name that says so: 45000 may be a step as well as a day."""
    dated = bool(_DATE_NAME.search(fold(name)))
    if beside_dates or not names_time_or_counter(name):
        values = column.to_numpy(np.float64)
        if _MOMENT_NAME.search(fold(name)) and not beside_dates:
            # A whole number of the size of a serial day may well be a count, as of jobs created.
            return could_be_times(values) or (
                numeric_form(values) == "serial" and bool(np.nansum(values % 1))
            )
        timed = dated or _MOMENT_NAME.search(fold(name)) or re.search(r"time|\bts\b", fold(name))
        return bool(timed) and not _LENGTH_NAME.search(fold(name)) and is_recent_unix(values)
    if read_periods(column, DateHints(), []):
        return True
    form = numeric_form(column.to_numpy(np.float64))
    if form == "serial" and not dated:
        fractions = column.dropna() % 1 * 1440  # a time of day is whole minutes
        whole_minutes = bool(fractions.any() and ((fractions - fractions.round()).abs() < 0.05).all())
        return fold(name) in ("time", "ds", "zeit") and whole_minutes
    return form is not None


def _find_counter(
    table: Table, names: list[str], time_names: list[str], numeric: list[str], keys: np.ndarray
) -> TimeParts:
    """Find a column of steps or elapsed time. 'T' may be a temperature, so the values must behave."""
    frame = table.frame
    counters = [name for name in numeric if _COUNTER_NAME.fullmatch(_bare(name))]
    for name in (*time_names, *counters):
        if name not in numeric:
            if mostly(frame[name], lambda cell: re.search(r"\d", cell)):
                raise _unreadable(table, name)
            continue
        values = frame[name].astype(np.float64)
        gaps = np.diff(np.unique(values.dropna())).round(9)
        even = len(gaps) > 0 and np.mean(gaps == np.median(gaps)) >= 0.8
        ordered = _is_ordered(values, keys)
        distinct = len(gaps) + 1 >= 0.9 * np.count_nonzero(keys >= 0) / (keys.max() + 1)
        if (even or ordered) if name in time_names else distinct and (even or ordered):
            return {name: "year" if _is_year(name, frame[name]) else "number"}
    for name in names:  # Without a time the rows are taken as oldest first, so none may be overlooked.
        column = frame[name]
        if name in numeric and column.between(1800, 2100).all() and column.nunique() > 2:
            changes = column.groupby(keys).diff().dropna()
            if name == frame.columns[0] and changes.abs().eq(1).all() and _is_ordered(column, keys):
                return {name: "year"}
            if calendar_part(name) == "year" and (changes <= 0).all():
                raise InputError(
                    f"The years in {quoted(name)} run backwards, and the rest of the time was not found. "
                    "Name its columns with --time, or sort the rows oldest first."
                )
        dated = calendar_part(name) or _bare(name) == "period"
        pattern = r".*\d.*" if dated else r"\D*(\d\d?\D+)?(19|20)\d\d(\D+\d\d?)?\D*"
        timelike = mostly(column, re.compile(rf"(?=.{{2,20}}$){pattern}").fullmatch)
        if timelike and not _repeated(frame[[name]], keys):
            raise _unreadable(table, name)
    return {}


def _repeated(columns: pd.DataFrame, keys: np.ndarray) -> float:
    """Give the share of rows that repeat an earlier one of their series."""
    return float(columns.assign(**{"\0": keys}).duplicated().mean())


def _is_ordered(column: pd.Series, keys: np.ndarray) -> bool:
    changes = column.astype(np.float64).groupby(keys).diff().dropna()
    return bool(max((changes > 0).mean(), (changes < 0).mean()) >= 0.95)


def _unreadable(table: Table, name: str) -> InputError:
    return InputError(
        f"{table.cell(first_word(table.frame[name]), name)} is not a time in a known form. "
        "Give its format, such as --dates '%d/%m/%Y %H:%M'; or name the time with --time; "
        "or, if the rows are oldest first, take one step a row with --time none."
    )
