"""A date may be a number: 20240131, Unix time, or a spreadsheet's count of days."""

import numpy as np

from backthrough.tables.columns import Integers
from backthrough.tables.times.coordinates import NO_TIME, from_digits
from backthrough.tables.times.durations import DAY, SECOND

_SERIAL_1970 = 25_569  # spreadsheets count days from 30 December 1899


def numeric_form(values: np.ndarray) -> str | None:
    """Tell how numbers would have to be read to be dates: 'digits' (20240131), 'unix' or 'serial'."""
    present = values[np.isfinite(values)]
    if not len(present):
        return None
    low, high = np.quantile(present, [0.02, 0.98], method="nearest")
    sample = present[:: max(1, len(present) // 50)]
    recent = [cell for cell in sample if cell >= 1e5 and f"{cell:.0f}"[:2] in ("18", "19", "20")]
    dated = np.count_nonzero(_read_digits(np.array(recent)) != NO_TIME) if recent else 0
    if dated >= 0.9 * len(sample) and (present % 1 == 0).all():
        return "digits"
    if any(low / scale >= 3e8 and high / scale < 4.2e9 for scale in (1, 1e3, 1e6, 1e9)):
        return "unix"
    return "serial" if low >= 10_000 and high < 80_000 else None


def is_recent_unix(values: np.ndarray) -> bool:
    """Tell whether numbers could be Unix time from 1995 to 2039, in seconds or a thousandth power of them."""
    if numeric_form(values) != "unix":
        return False
    low, high = np.quantile(values[np.isfinite(values)], [0.02, 0.98])
    return any(low / scale >= 7.9e8 and high / scale < 2.2e9 for scale in (1, 1e3, 1e6, 1e9))


def could_be_times(values: np.ndarray) -> bool:
    """Tell whether numbers look like times even without a name that says so."""
    return is_recent_unix(values) or (numeric_form(values) == "digits" and np.nanmedian(values) > 1e7)


def read_numeric(values: np.ndarray) -> Integers:
    present = np.isfinite(values)
    numbers = np.where(present, values, 0)
    form = numeric_form(values)
    if form == "digits":
        wall = _read_digits(np.clip(numbers, 0, 1e15))
    elif form == "unix":
        scale = 1000 ** int(np.log10(np.median(values[present]) / 3e8) // 3)
        wall = np.round(np.clip(numbers * (SECOND / scale), -1e17, 1e17)).astype(np.int64)
    elif form == "serial":  # a fraction of a day is good to the second
        wall = np.round((np.clip(numbers, 0, 1e6) - _SERIAL_1970) * (DAY / SECOND)).astype(np.int64) * SECOND
    else:
        wall = np.full(len(values), NO_TIME)
    return np.where(present, wall, NO_TIME)


def _read_digits(numbers: np.ndarray) -> Integers:
    """Read YYYYMM, YYYYMMDD and so on to YYYYMMDDhhmmss. 24:00 is the end of the day."""
    length = np.searchsorted(10.0 ** np.arange(15), numbers, side="right")
    digits = numbers * 10 ** np.maximum(14 - length, 0) + 10**6 * (length == 6)
    real_clock = (digits % 10**6 <= 240_000) & (digits % 10**4 < 6000) & (digits % 100 <= 60)
    return from_digits(np.where(np.isin(length, (6, 8, 10, 12, 14)) & real_clock, digits, np.nan))
