"""A series lies on a regular grid, and durations are measured in its steps.

Every kind of time is an integer coordinate: microseconds since 1970, the count of open times of the week
or of days of the month since 1970, the file's own number times a power of ten, or the row number.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.times.durations import DAY, HOUR, LENGTHS, MONTHS, SECOND, WEEK, parse_duration

Unit = Literal["time", "business days", "week times", "months", "month days", "number", "rows"]
_WORKING_DAYS = tuple(day * DAY for day in (0, 1, 4, 5, 6))  # 1970 began on a Thursday.


@dataclass(frozen=True)
class Grid:
    """The rows of a grid are `step` coordinates apart.

    `day` is the day of the month that labels monthly rows (31 for the last), and `decimals` the
    power of ten that makes a numeric time whole. `opens` lists the days of the month that have rows, or the
    times of the week, in microseconds from Thursday. Those times are a `tick` apart where none is closed.
    """

    unit: Unit
    step: int = 1
    day: int = 1
    decimals: int = 0
    opens: tuple[int, ...] = ()
    tick: int = DAY

    def __post_init__(self) -> None:
        """A stored grid may be a stranger's."""
        allowed = {"week times": range(WEEK), "month days": range(1, 32)}.get(self.unit, range(0))
        ordered = list(self.opens) == sorted({each for each in self.opens if each in allowed})
        if not (ordered and bool(self.opens) == bool(allowed) and 0 < self.tick <= DAY and 0 < self.day < 32):
            raise ValueError("the open times of a grid are out of order or of range")

    @property
    def week(self) -> Integers:
        """List the open times of the week. There are none unless some are closed."""
        return np.array(
            {"business days": _WORKING_DAYS, "week times": self.opens}.get(self.unit, ()), np.int64
        )

    @property
    def month(self) -> Integers:
        """List the days of the month that have rows. There are none unless the steps follow the months."""
        return np.array({"months": (self.day,), "month days": self.opens}.get(self.unit, ()), np.int64)

    @property
    def dated(self) -> bool:
        """Tell whether rows have calendar times rather than bare numbers."""
        return self.unit not in ("number", "rows")

    @property
    def seconds(self) -> float | None:
        """Give the usual length of a step, or None without calendar times."""
        length = (
            365.25 * DAY / 12 / len(self.month) if len(self.month) else self.tick if len(self.week) else 1
        )
        return self.step * length / SECOND if self.dated else None

    @property
    def season(self) -> int | None:
        """Count the steps in the shortest natural period (a day, a week or a year), if there is one."""
        a_day = np.unique(np.unique(self.week // DAY, return_counts=True)[1]).tolist()
        periods = [*a_day * (len(a_day) == 1), len(self.week), 12 * len(self.month)]
        for period in (DAY, WEEK, 52 * WEEK) if self.unit == "time" else periods:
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
        return Grid("time", self.tick).span(length) if len(self.week) else f"{steps} step{'s' * (steps != 1)}"

    def labels(self, coordinates: Integers) -> pd.Index:
        """Give the times, or numbers, that the coordinates stand for."""
        if self.unit == "time":
            return pd.DatetimeIndex(coordinates.view("M8[us]"))
        if len(self.week):
            weeks, place = np.divmod(coordinates, len(self.week))
            return pd.DatetimeIndex((weeks * WEEK + self.week[place]).view("M8[us]"))
        if len(self.month):
            months, place = np.divmod(coordinates, len(self.month))
            first, following = ((months + later).view("M8[M]").astype("M8[D]") for later in (0, 1))
            return pd.DatetimeIndex((np.minimum(first + self.month[place], following) - 1).astype("M8[us]"))
        return pd.Index(coordinates / 10**self.decimals if self.decimals else coordinates)

    def times(self, coordinates: Integers) -> Integers:
        """Give the labels of a dated grid in microseconds."""
        return self.labels(coordinates).to_numpy("M8[us]").view(np.int64)

    def first_from(self, at: Integers) -> Integers:
        """Find the first coordinate at or after each time, on a dated grid. This is the inverse of `times`."""
        if len(self.week):
            return at // WEEK * len(self.week) + np.searchsorted(self.week, at % WEEK)
        if not len(self.month):
            return at
        first = at.view("M8[us]").astype("M8[M]").view(np.int64) * len(self.month)
        return np.asarray(first + sum(self.times(first + place) < at for place in range(len(self.month))))

    def __str__(self) -> str:
        if self.unit == "rows":
            return "one step a row, with no time column"
        if self.unit == "number":
            return f"numbered in steps of {self.step / 10**self.decimals:g}"
        if self.unit == "month days":
            return f"on days {', '.join(map(str, self.opens)).replace('31', 'last')} of each month"
        if self.unit == "week times":
            return f"every {self.span(1)} at {len(self.opens):,} open times of the week"
        return "every business day" if self.unit == "business days" else f"every {self.span(1)}"

    def _length(self, unit: str) -> Fraction | int | None:
        if not unit:
            return self.step
        if len(self.week):  # Days and weeks are counted in their open times.
            a_day = round(len(self.week) / len(set(self.week // DAY)))
            ticks = {name: Fraction(length, self.tick) for name, length in LENGTHS.items()}
            return (ticks | {"d": a_day, "w": len(self.week)}).get(unit)
        if len(self.month):
            return MONTHS[unit] * len(self.month) if unit in MONTHS else None
        return LENGTHS.get(unit) if self.dated else None
