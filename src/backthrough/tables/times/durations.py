"""Lengths of time are read as users type them."""

import re
from fractions import Fraction

from backthrough.errors import InputError
from backthrough.wording import quoted

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY

LENGTHS = {"w": WEEK, "d": DAY, "h": HOUR, "min": MINUTE, "s": SECOND, "ms": 1000, "us": 1}
MONTHS = {"y": 12, "q": 3, "mo": 1}
_SPELLINGS = {
    "": "step row",
    "us": "µs microsecond",
    "ms": "millisecond",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
    "w": "wk week",
    "mo": "mon month",
    "q": "quarter",
    "y": "yr year",
}
_UNITS = {
    spelling: unit
    for unit, words in _SPELLINGS.items()
    for spelling in (unit, *words.split(), *(word + "s" for word in words.split()))
}
_TERM = r"\s*(\d{1,12}(?:\.\d{1,9})?|\.\d{1,9})\s*([a-zµ]*)\s*"


def parse_duration(
    duration: str | int, flag: str = "", *, monthly: bool = False
) -> list[tuple[Fraction, str]]:
    """Split a duration into (amount, unit) terms. A lone 'm' is minutes, or months if `monthly`."""
    text = str(duration).strip().lower()
    units = _UNITS | {"m": "mo" if monthly else "min"}
    terms = re.findall(_TERM, text)
    names = [unit for _, unit in terms]
    if (
        not terms
        or re.sub(_TERM, "", text)
        or any(unit not in units for unit in names)
        or (len(terms) > 1 and "" in names)
    ):
        raise InputError(
            f"{flag} {quoted(duration)} is not a duration. Write a number of steps, or a time "
            "such as 30min, 12h, 7d, 2w, 6mo or 1y.".strip()
        )
    return [(Fraction(amount), units[unit]) for amount, unit in terms]
