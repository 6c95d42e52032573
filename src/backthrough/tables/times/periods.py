"""Weeks, quarters, half-years and fiscal years are a year with a number, in many spellings."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.tables.columns import Integers, as_text
from backthrough.tables.lookup import fold
from backthrough.tables.times.coordinates import NO_TIME, calendar_days, full_years
from backthrough.tables.times.durations import DAY, WEEK
from backthrough.tables.times.hints import WEEKS, DateHints

FISCAL_NOTE = (
    "Dated each fiscal year as the calendar year in its name, from January; "
    "--dates fy-from-apr or fy-to-mar, say, gives its true months."
)
WEEK_NAME = (
    r"(?:iso|epi|mmwr|year|[ck]alend[ae]r)? ?(?:week|wk|kw|cw|woche|semaine|semana) ?(?:no|number|of year)?"
)
_UNITS = {"week": "w|wk|week|kw|cw", "quarter": "q|qtr|quarter|t", "half": "h|s"}
_WORD = "|".join(_UNITS.values())
_YEAR = r"(?:1[89]|2[01])\d\d"
# Two digits are a year only after FY or an apostrophe, or beside a quarter.
_MARKED = rf"(?:[fc]y[ -]?|')(?:{_YEAR}|\d\d)|{_YEAR}"
_SPLIT = r"(?:[-/](?:\d\d)?\d\d)?"  # as in 2019/20
_NUMBER = rf"(?P<unit>{_WORD})\.? ?(?P<number>\d\d?)"
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?P<year>{_MARKED}){_SPLIT}[-/:_, ]*{_NUMBER}(?:-[1-7])?",
        rf"{_NUMBER}[-/., ]*(?P<year>{_MARKED}){_SPLIT}",
        rf"(?P<number>[1-4])(?:st|nd|rd|th|\.)? ?(?P<unit>q|qtr|quarter|quartal|h)[-/ ]*(?P<year>{_MARKED}|\d\d)",
        r"(?P<unit>q)(?P<number>[1-4])[-/ ](?P<year>\d\d)",
        r"(?P<year>\d\d)[- ]?(?P<unit>q)(?P<number>[1-4])",
        rf"(?P<year>[fc]y[ -]?(?:{_YEAR}|\d\d)){_SPLIT}",
    )
]
_BARE = rf"({_YEAR})[-/_ ]?(\d\d?)|(\d\d?)[-/]({_YEAR})"


def parse_period(text: str) -> tuple[int, str, int] | None:
    """Give the year, the unit and the number of a cell such as 'Q4 FY20' or '2020-W07'."""
    match = next(filter(None, (form.fullmatch(text.lower()) for form in _FORMS)), None)
    if match is None:
        return None
    found = match.groupdict()
    word = found.get("unit", "")
    unit = next((unit for unit, words in _UNITS.items() if re.fullmatch(words, word)), "quarter")
    return int(re.sub(r"\D", "", found["year"])), unit, int(found.get("number", 1))


def parse_number(text: str) -> int | None:
    """Give the number in a cell such as 'Q3', 'Week 7' or 'FY2020', where other columns hold the rest."""
    match = re.fullmatch(rf"(?:{_WORD}|m|[fc]y)\.? ?(\d{{1,4}})", text.lower())
    return int(match[1]) if match else None


def read_periods(column: pd.Series, hints: DateHints, notes: list[str]) -> tuple[Integers, str | None] | None:
    """Find the start of each row's period, and the kind of any weeks. None if the cells are not periods."""
    first = column.iloc[:1000].dropna().iloc[:3].map(as_text)
    if not any(parse_period(cell) or re.fullmatch(rf"{_BARE}|{_YEAR}{_SPLIT}", cell) for cell in first):
        return None
    codes, distinct = pd.factorize(column)
    cells = [as_text(cell) for cell in distinct]
    weekly = (hints.form or hints.usual) in WEEKS or bool(re.fullmatch(WEEK_NAME, fold(str(column.name))))
    periods = [parse_period(cell) for cell in _spell_out(cells, weekly)]
    if 2 * sum(map(bool, periods)) <= len(distinct):
        return None
    year, unit, number = map(np.array, zip(*(period or (np.nan, "", 1) for period in periods), strict=True))
    year = full_years(year, hints.first_year, notes)
    starts = calendar_days(year, np.where(unit == "half", 6, 3) * (number - 1) + 1, 1)
    fiscal = any(re.search(r"(?i)fy|\d{4}[-/]\d\d", cell) for cell in cells)
    if fiscal and hints.fiscal is None and "week" not in unit:
        notes.append(FISCAL_NOTE)
    weeks, system = week_starts(np.where(unit == "week", year, np.nan), number, hints)
    starts = np.append(np.where(unit == "week", weeks, starts), NO_TIME)
    return starts[codes], system if "week" in unit else None


def _spell_out(cells: Sequence[str], weekly: bool) -> Sequence[str]:
    """2011-12 is a month, unless its name or the other cells make it a week or a split year."""
    split = [re.fullmatch(rf"({_YEAR})[-/](?:\d\d)?(\d\d)", cell) for cell in cells]
    if not weekly and len(cells) > 1 and all(m and (int(m[1]) + 1) % 100 == int(m[2]) for m in split):
        return [f"FY{cell}" for cell in cells]
    bare = [re.fullmatch(_BARE, cell) for cell in cells]
    pairs = [(m[1] or m[4], int(m[2] or m[3])) for m in bare if m]
    late = [number for _, number in pairs if number > 12]
    if weekly or (4 * len(late) > len(cells) and max(late) in (52, 53) and len(dict(pairs)) > 1):
        return [f"{m[1] or m[4]}W{m[2] or m[3]}" if m else cell for m, cell in zip(bare, cells, strict=True)]
    return cells


def week_starts(year: np.ndarray, week: np.ndarray, hints: DateHints) -> tuple[Integers, str]:
    """Week 1 holds 4 January. Weeks start on Monday, unless only Sunday gives the file's years a week 53."""
    readings = {}
    for system, first_day in zip(WEEKS, (4 * DAY, 3 * DAY), strict=True):  # 1970 began on a Thursday.
        fourths = [calendar_days(each, 1, 4) for each in (year, year + 1)]
        first, end = (day - (day - first_day) % WEEK for day in fourths)
        start = first + np.nan_to_num(np.clip(week, 0, 54) - 1, nan=-1).astype(np.int64) * WEEK
        readings[system] = np.where(
            (fourths[0] != NO_TIME) & (start >= first) & (start < end), start, NO_TIME
        )
    given = hints.form or hints.usual
    system = given if given in WEEKS else min(WEEKS, key=lambda name: (readings[name] == NO_TIME).sum())
    return readings[system], system
