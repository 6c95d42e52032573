"""A written time has up to three pieces: its date, its time of day and its zone."""

import re

from backthrough.tables.times.durations import DAY, HOUR, MINUTE, SECOND
from backthrough.tables.times.periods import parse_period

# The first letters of each month in English, German, French, Spanish, Italian, Dutch and Portuguese.
_MONTH_STARTS = (
    "jan|jän|ene|gen", "feb|f[eé]v", "m[aä]r|mrz|mrt|maa", "a[pvb]r", "ma[yig]|mei", "jun|juin|giu",
    "jul|juil|lug", "aug|ao[uû]|ago", "se[pt]", "o[ckut]t", "nov", "d[eéi][cz]",
)  # fmt: skip
_MONTH = rf"(?:{'|'.join(_MONTH_STARTS)})[a-zäéû]{{0,7}}\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +"
_DAY_NUMBER = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE = re.compile(
    rf"(?:{_WEEKDAY})?(?:"
    r"\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?日?"
    r"|\d\d?(?P<mark>[-/.]) ?\d\d?(?P=mark) ?(?:\d{4}|\d\d)"
    r"|\d{4}(?:[-/]|m)\d\d?|\d\d?[-/]\d{4}"
    rf"|(?:{_DAY_NUMBER}[-/ ]?)?{_MONTH}[-/, ]*(?:\d{{4}}|\d\d)"
    rf"|{_MONTH}[-/ ]+{_DAY_NUMBER}[-/, ]+(?:\d{{4}}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}(?:[-/ ]\d\d?)?)",
    re.IGNORECASE,
)
_PACKED_CLOCK = r"(?:[01]\d|2[0-3])(?:[0-5]\d(?:[0-5]\d|60)?)?|24(?:00){0,2}"

# Written for both Python's engine and Arrow's.
CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp]\.?[Mm]\b\.?)?|\d\d? ?[AaPp][Mm]\b"
DOTTED_CLOCK = r"^(\d\d?)\.(\d\d)\.(\d\d)$"
INTERVAL_END = r"(:\d\d) - \d.*$"  # as in '31.01.2024 10:00 - 31.01.2024 11:00'
ZONE = r"(?:UTC|GMT)? ?[-+]\d\d?(?::?\d\d)?|[A-Z]{1,5}"
STAMP = rf"^(?:(?P<date>.*?)(?:T|,? +|_|:))??(?P<clock>{CLOCK}) ?(?P<zone>{ZONE})?(?P<year> \d{{4}})?$"

# Hours east of UTC. Where an abbreviation has several meanings, the North American or European one.
ZONES = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2,
    "EET": 2, "EEST": 3, "NST": -3.5, "NDT": -2.5, "AST": -4, "ADT": -3, "EST": -5, "EDT": -4, "CST": -6,
    "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10, "JST": 9,
    "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
}  # fmt: skip


def looks_like_date(text: str) -> bool:
    """Tell whether a cell is a date, with or without a time of day."""
    if not 4 <= len(text) <= 60:
        return False
    if stamp := re.match(STAMP, re.sub(INTERVAL_END, r"\1", text)):
        text = (stamp["date"] or "") + (stamp["year"] or "")
        return bool(_DATE.fullmatch(text) or re.fullmatch(r"\d{8}", text) or parse_period(text))
    others = r"\d{4}-\d\d-\d\d[ T]\d\d|\d{8}[T:]\d{4,6}Z?|(19|20)\d\d[-/](19|20)\d\d"
    return bool(_DATE.fullmatch(text) or re.fullmatch(others, text) or parse_period(text))


def looks_like_clock(text: str) -> bool:
    """Tell whether a cell is a time of day alone."""
    return bool(re.fullmatch(rf"(?:{CLOCK}) ?(?:{ZONE})?", text))


def date_digits(text: str, order: str) -> int | None:
    """Rewrite a day, or the start of a month, as the number YYYYMMDDhhmmss. A short year stays short.

    `order` applies only where neither a four-digit year in front nor a month's name settles it.
    """
    text = text.lower()
    digits = re.findall(r"\d+", text)
    if re.fullmatch(rf"\d{{4}}-\d\d-\d\d[ t]\d\d|\d{{8}}(?:[t:]?(?:{_PACKED_CLOCK})z?)?", text):
        return int("".join(digits).ljust(14, "0"))
    if not _DATE.fullmatch(text):
        return None
    text = re.sub(_WEEKDAY, "", text)
    year_first = len(digits[0]) == 4
    year, *rest = digits if year_first or (order == "year-first" and len(digits) == 3) else digits[::-1]
    month, day = int(rest[0]) if rest else 1, 1
    if name := re.search(_MONTH, text):
        month, day = parse_month(name[0]) or 0, month
    elif len(rest) == 2:
        month, day = map(int, rest[::-1] if order == "month-first" and not year_first else rest)
    return (int(year) * 10**4 + month * 100 + day) * 10**6 if day < 100 else None


def parse_month(text: str) -> int | None:
    """Give the number of a month's name."""
    if not re.fullmatch(_MONTH, text.lower()):
        return None
    return next(number for number, start in enumerate(_MONTH_STARTS, 1) if re.match(start, text.lower()))


def parse_clock(text: str) -> int | None:
    """Count the microseconds since midnight. 24:00 is the end of the day."""
    if not text:
        return 0
    hour, minute, second = (*re.findall(r"\d+(?:[.,]\d+)?", text), "0", "0")[:3]
    hours, seconds = int(hour), float(second.replace(",", "."))
    if half := re.search("[ap]", text.lower()):
        hours = hours % 12 + 12 * (half[0] == "p") if hours <= 12 else hours
    clock = hours * HOUR + int(minute) * MINUTE + round(seconds * SECOND)
    return clock if clock <= DAY and int(minute) < 60 and seconds < 61 else None


def parse_zone(text: str) -> int | None:
    """Count the microseconds east of UTC."""
    if text in ZONES:
        return round(ZONES[text] * HOUR)
    offset = re.fullmatch(r"(?:UTC|GMT)? ?([-+])(\d\d?)(?::?(\d\d))?", text)
    if offset is None or int(offset[2]) > 14:
        return None
    return (int(offset[2]) * HOUR + int(offset[3] or 0) * MINUTE) * (-1 if offset[1] == "-" else 1)
