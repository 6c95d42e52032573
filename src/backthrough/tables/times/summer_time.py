"""Clock changes are followed, so that a skipped hour is no gap and a repeated one no duplicate."""

from dataclasses import replace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.table import Table
from backthrough.tables.times.coordinates import NO_TIME
from backthrough.tables.times.durations import DAY, HOUR
from backthrough.tables.times.parts import TimeParts
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import quoted

# One zone for each common rule of summer time. Only the hours of the changes matter, not the offset.
_SUMMER_TIME_RULES = {
    "America/New_York": "North America",
    "Europe/Berlin": "central Europe",
    "Europe/London": "Britain",
    "Europe/Helsinki": "eastern Europe",
    "Australia/Sydney": "Australia",
    "Pacific/Auckland": "New Zealand",
}


def apply_zone(
    table: Table, parts: TimeParts, line: Timeline, zone: str | None, empty: np.ndarray, *, gridded: bool
) -> Timeline:
    """Follow the changes of the named zone, the file's own offsets, or a rule that its times show."""
    if zone is None:
        if line.offsets is None:
            return _guess_summer_time(table, line, empty, gridded)
        if (count := len(np.unique(line.offsets))) > 1:
            text = f"The times have {count} different UTC offsets; steps are counted in elapsed time."
            table.notes.append(text)
        return line
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise InputError(f"--timezone {quoted(zone)} is unknown. Use a name such as Europe/Berlin.") from None
    if line.offsets is not None:
        wall = pd.DatetimeIndex(line.at.view("M8[us]"), tz="UTC").tz_convert(zone).tz_localize(None)
        return replace(line, offsets=wall.to_numpy("M8[us]").view(np.int64) - line.at, zone=zone)
    local = _in_zone(line, zone, empty, gridded)
    if (local.at == NO_TIME).any():
        row = int(local.rows[(local.at == NO_TIME).argmax()])
        raise InputError(
            f"The clocks of {zone} skip the time at {table.cell(row, next(iter(parts)))}. "
            "The file does not follow that zone's summer time: leave out --timezone."
        )
    _note_skipped(table, line, local)
    return replace(local, zoned=True)


def _in_zone(line: Timeline, zone: str, empty: np.ndarray, gridded: bool) -> Timeline:
    """The hour that comes twice is summer time until, in the file's direction, its clock repeats or goes back."""
    wall = pd.DatetimeIndex(line.at.view("M8[us]"))
    back, forward = _moves(line)
    again = np.zeros(len(wall), bool)
    twice = np.flatnonzero(wall.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna())
    twice = twice[::-1] if back > forward else twice
    rows = pd.DataFrame({"day": line.at[twice] // DAY, "key": line.keys[twice], "at": line.at[twice]})
    if gridded:
        again[twice] = rows.duplicated()
    elif _in_order(line, len(twice)):
        # If the whole file is in order, it also places the cases whose own clocks did not go back.
        whole = (rows.groupby("day")["at"].diff() < 0).groupby(rows["day"]).sum().eq(1).all()
        whole &= np.mean(np.diff(line.at) * (forward - back) >= 0) > 0.98 if len(wall) > 1 else False
        by = [rows["day"]] if whole else [rows["day"], rows["key"]]
        again[twice] = (rows["at"].groupby(by).diff() < 0).groupby(by).cummax()
    local = wall.tz_localize(zone, ambiguous=~again, nonexistent="NaT")
    at = local.tz_convert(None).to_numpy("M8[us]").view(np.int64)
    return replace(line, at=at, offsets=line.at - at, zone=zone).select((at != NO_TIME) | ~empty[line.rows])


def _moves(line: Timeline) -> tuple[int, int]:
    """Count the places where a series' time goes back from one row to the next, and where it goes on."""
    order = np.argsort(line.keys, kind="stable")
    changes = np.diff(line.at[order])[np.diff(line.keys[order]) == 0]
    return int(np.count_nonzero(changes < 0)), int(np.count_nonzero(changes > 0))


def _in_order(line: Timeline, doubtful: int) -> bool:
    """Tell whether the rows run one way, but for a few slips and the rows in a repeated hour."""
    return min(_moves(line)) <= doubtful / 2 + len(line.at) / 100


def _note_skipped(table: Table, line: Timeline, local: Timeline) -> None:
    if len(local.rows) < len(line.rows):
        table.note_rows(
            np.setdiff1d(line.rows, local.rows), "Dropped {} in the hour that the clocks skip", "empty row"
        )


def _guess_summer_time(table: Table, line: Timeline, empty: np.ndarray, gridded: bool) -> Timeline:
    """Adopt a rule of summer time if it explains a grid's gaps and repeats, or the turns of other rows."""

    def arranged(rows: Timeline) -> Timeline:
        return rows.sorted() if gridded else rows.select(np.argsort(rows.keys, kind="stable"))

    ordered = arranged(line)
    step = ordered.usual_gap() or DAY
    direction = 1 if gridded or np.less(*_moves(line)) else -1

    def faults(rows: Timeline) -> np.ndarray:
        changes = np.diff(rows.at)
        return np.asarray(
            (changes != step if gridded else changes * direction < 0) & (np.diff(rows.keys) == 0)
        )

    # Clocks change on a Sunday before 05:00, and 4 January 1970 was a Sunday.
    suspects = ordered.at[1:][faults(ordered)]
    if not ((suspects - 3 * DAY) % (7 * DAY) <= 5 * HOUR).any():
        return line
    if gridded and (step > HOUR or ordered.repeats().mean() > 0.2):
        return line
    best, fewest = line, len(suspects)
    for zone in _SUMMER_TIME_RULES:
        candidate = _in_zone(line, zone, empty, gridded)
        if (candidate.at != NO_TIME).all() and (count := int(faults(arranged(candidate)).sum())) < fewest:
            best, fewest = candidate, count
    if best.zone is not None:
        region = _SUMMER_TIME_RULES[best.zone]
        text = f"The clock skips or repeats an hour just when summer time changes in {region}, so steps are"
        table.notes.append(f"{text} counted in elapsed time; --timezone names the zone.")
        _note_skipped(table, line, best)
    return best
