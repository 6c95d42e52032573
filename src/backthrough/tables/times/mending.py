"""A reading of the time is checked against the order of the rows, and mended where that shows a fault."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from backthrough.tables.columns import Integers
from backthrough.tables.times.coordinates import NO_TIME, added, calendar_days
from backthrough.tables.times.durations import DAY
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.stamps import Stamps, in_calendar_years

# Another calendar changes the year of at least one month in twelve. Fewer odd years than this share are slips.
_SLIPS = 0.05


@dataclass(frozen=True)
class _Fit:
    """A fit measures how well times suit a file, in whole days so that clock changes do not count."""

    turns: int  # places where the rows run against their main direction
    filled: float  # the share of the span that the usual step covers

    @classmethod
    def of(cls, wall: Integers, same_series: np.ndarray) -> "_Fit":
        if (wall == NO_TIME).any():
            return cls(len(wall), 0)
        days = wall // DAY
        changes = np.diff(days)[same_series]
        back, forward = np.count_nonzero(changes < 0), np.count_nonzero(changes > 0)
        gaps = np.diff(np.unique(days[np.diff(days, prepend=NO_TIME // 2) != 0]))
        filled = min(1.0, float(np.median(gaps) / gaps.mean())) if len(gaps) else 1.0
        return cls(int(min(back, forward)), filled)


def mend(stamps: Stamps, keys: Integers, hints: DateHints, notes: list[str]) -> tuple[Integers, int | None]:
    """Return the wall-clock times, or another reading that puts the rows in order; and any fiscal year's start."""
    if hints.as_written or hints.fiscal is not None:
        return in_calendar_years(stamps, hints.fiscal), hints.fiscal
    rows = np.flatnonzero(stamps.wall != NO_TIME)
    rows = rows[np.argsort(keys[rows], kind="stable")]
    wall, same = stamps.wall[rows], np.diff(keys[rows]) == 0
    fit = _Fit.of(wall, same)
    if len(rows) < 5 or not (fit.turns or fit.filled < 0.2 or stamps.half_swapped):
        return stamps.wall, None
    times = pd.DatetimeIndex(wall.view("M8[us]"))
    year, month, day = (np.asarray(part, np.int64) for part in (times.year, times.month, times.day))

    def adopt(times: Integers, note: str, fiscal: int | None = None) -> tuple[Integers, int | None]:
        notes.append(f"{note}; --dates as-written keeps the dates as they are.")
        mended = stamps.wall.copy()
        mended[rows] = times
        repeatable = not stamps.counted and (in_calendar_years(stamps, fiscal) == mended).all()
        return mended, fiscal if repeatable else None

    swapped = np.where(day <= 12, added(calendar_days(year, day, month), wall % DAY), wall)
    other = _Fit.of(swapped, same)
    better = 4 * other.turns < fit.turns or (not other.turns and other.filled > max(0.6, 2 * fit.filled))
    misread = (better and other.filled >= 0.9 * fit.filled) or (stamps.half_swapped and fit.turns)
    if misread and hints.form is None:
        text = "Swapped day and month wherever both are 12 or less"
        return adopt(swapped, f"{text}, as a spreadsheet seems to have misread those dates")
    if not fit.turns:
        return stamps.wall, None

    # The years are counted from the rows' order instead: one passes each time that the date falls back.
    direction = -1 if np.median(np.diff(wall)[np.diff(wall) != 0]) < 0 else 1
    wraps = np.append(0, (direction * np.diff(32 * month + day) < 0) & same)
    passed = pd.Series(direction * wraps).groupby(keys[rows]).cumsum().to_numpy()
    passed = passed - pd.Series(passed).groupby(keys[rows]).transform("min").to_numpy()
    within_month = (day - 1) * DAY + wall % DAY
    lag = pd.Series(year - passed).groupby(keys[rows])
    if np.mean(year - passed != lag.transform("median").to_numpy()) < _SLIPS:
        return stamps.wall, None
    if fit.filled < 0.75 and passed.max() <= 1:
        for typical in (2001, 2000, 1999):  # 29 February may need a leap year.
            run = added(calendar_days(typical + passed, month, 1), within_month)
            other = _Fit.of(run, same)
            distinct = len(np.unique(run)) == len(np.unique(wall))
            if distinct and not other.turns and other.filled >= 0.9 and np.ptp(run) <= 366 * DAY:
                text = "The months come from different years, as in a typical year, so they keep the file's order"
                return adopt(run, f"{text} and are dated from {typical}")
    elif fit.turns >= 2 and (lag.max() - lag.min()).max() == 1:
        named = lag.transform("min").to_numpy() + passed
        run = added(calendar_days(named, month, 1), within_month)
        if not (other := _Fit.of(run, same)).turns and other.filled >= 0.9 * fit.filled:
            fiscal = int(month[named < year].min()) - 13
            text = (
                "The year's number does not change in January, so each is taken as a fiscal year that ends in"
            )
            other_way = f"--dates {DateHints(fiscal=fiscal + 12)} starts it then"
            return adopt(run, f"{text} the year that names it ({other_way})", fiscal)
    return stamps.wall, None
