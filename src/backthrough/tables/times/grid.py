"""A series lies on a regular grid, and durations are measured in its steps.

Every kind of time is an integer coordinate: microseconds since 1970, working days since 1970,
months since 1970, the file's own number times a power of ten, or the row number.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.times.durations import DAY, HOUR, LENGTHS, MONTHS, SECOND, WEEK, parse_duration

Unit = Literal["time", "business days", "months", "number", "rows"]


@dataclass(frozen=True)
class Grid:
    """The rows of a grid are `step` coordinates apart.

    `day` is the day of the month that labels monthly rows (31 for the last), and `decimals` the
    power of ten that makes a numeric time whole.
    """

    unit: Unit
    step: int = 1
    day: int = 1
    decimals: int = 0

    @property
    def dated(self) -> bool:
        """Tell whether rows have calendar times rather than bare numbers."""
        return self.unit not in ("number", "rows")

    @property
    def seconds(self) -> float | None:
        """Give the usual length of a step, or None without calendar times."""
        length = {"time": 1, "business days": DAY, "months": 365.25 * DAY / 12}.get(self.unit)
        return None if length is None else self.step * length / SECOND

    @property
    def season(self) -> int | None:
        """Count the steps in the shortest natural period (a day, a week or a year), if there is one."""
        periods = {"time": (DAY, WEEK, 52 * WEEK), "business days": (5,), "months": (12,)}
        for period in periods.get(self.unit, ()):
            if period > self.step and period % self.step == 0:
                return period // self.step
        return None

    @property
    def fill_limit(self) -> int:
        """A value is carried forward this many steps: an hour's worth, but at least 3 and at most 12."""
        return int(np.clip(3600 // (self.seconds or 3600), 3, 12))

    def steps(self, duration: str | int, flag: str = "") -> int:
        """Count the steps in '120h', '1h30min', '6mo' or a bare number. They must be whole."""
        asked = f"{flag} {duration}".strip()
        total = Fraction(0)
        for amount, unit in parse_duration(duration, flag, monthly=self.unit == "months"):
            length = self._length(unit)
            if length is None:
                advice = "such as 12" if not self.dated else f"or a multiple of {self.span(1)}"
                raise InputError(
                    f"{asked} cannot be counted in this data's steps ({self}). "
                    f"Give a number of steps, {advice}."
                )
            total += amount * length / self.step
        if total == 0:
            raise InputError(f"{asked} must be at least one step.")
        if total.denominator != 1:
            raise InputError(
                f"{asked} is not a whole number of steps ({self}). Try {self.span(max(1, round(total)))}."
            )
        return int(total)

    def span(self, steps: int) -> str:
        """Write `steps` as a user would type them, such as '12h'. This is the inverse of `steps`."""
        length = steps * self.step
        if self.unit == "time":
            # Hourly data counts in hours, however many; ten-minute data in hours where it can.
            largest = max(self.step, HOUR)
            unit = next(unit for unit, size in LENGTHS.items() if size <= largest and length % size == 0)
            return f"{length // LENGTHS[unit]}{unit}"
        if self.unit == "months":
            return f"{length // 12}y" if self.step % 12 == 0 else f"{length}mo"
        return f"{length}d" if self.unit == "business days" else f"{steps} step{'s' * (steps != 1)}"

    def labels(self, coordinates: Integers) -> pd.Index:
        """Give the times, or numbers, that the coordinates stand for."""
        if self.unit == "time":
            return pd.DatetimeIndex(coordinates.view("M8[us]"))
        if self.unit == "business days":
            days = np.busday_offset(np.datetime64("1970-01-01"), coordinates)
            return pd.DatetimeIndex(days.astype("M8[us]"))
        if self.unit == "months":
            first = coordinates.view("M8[M]").astype("M8[D]")
            last = (coordinates + 1).view("M8[M]").astype("M8[D]") - 1
            return pd.DatetimeIndex(np.minimum(first + (self.day - 1), last).astype("M8[us]"))
        return pd.Index(coordinates / 10**self.decimals if self.decimals else coordinates)

    def __str__(self) -> str:
        if self.unit == "rows":
            return "one step a row, with no time column"
        if self.unit == "number":
            return f"numbered in steps of {self.step / 10**self.decimals:g}"
        return "every business day" if self.unit == "business days" else f"every {self.span(1)}"

    def _length(self, unit: str) -> int | None:
        if not unit:
            return self.step
        lengths = {"time": LENGTHS, "business days": {"d": 1, "w": 5}, "months": MONTHS}
        return lengths.get(self.unit, {}).get(unit)
