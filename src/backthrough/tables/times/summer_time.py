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
    table: Table, parts: TimeParts, line: Timeline, zone: str | None, empty: np.ndarray
) -> Timeline:
    """Follow the changes of the named zone, the file's own offsets, or a rule that its times show."""
    if zone is None:
        if line.offsets is None:
            return _guess_summer_time(table, line, empty)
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
    local = _in_zone(line, zone, empty)
    if (local.at == NO_TIME).any():
        row = int(local.rows[(local.at == NO_TIME).argmax()])
        raise InputError(
            f"The clocks of {zone} skip the time at {table.cell(row, next(iter(parts)))}. "
            "The file does not follow that zone's summer time: leave out --timezone."
        )
    _note_skipped(table, line, local)
    return replace(local, zoned=True)


def _in_zone(line: Timeline, zone: str, empty: np.ndarray) -> Timeline:
    """Of two rows with one wall-clock time, the earlier in the file's direction is summer time."""
    newest_first = np.mean(np.diff(line.at, prepend=line.at[0]) < 0) > 0.5
    again = pd.DataFrame({"key": line.keys, "at": line.at}).duplicated(
        keep="last" if newest_first else "first"
    )
    local = pd.DatetimeIndex(line.at.view("M8[us]")).tz_localize(
        zone, ambiguous=~again.to_numpy(), nonexistent="NaT"
    )
    at = local.tz_convert(None).to_numpy("M8[us]").view(np.int64)
    return replace(line, at=at, offsets=line.at - at, zone=zone).select((at != NO_TIME) | ~empty[line.rows])


def _note_skipped(table: Table, line: Timeline, local: Timeline) -> None:
    if len(local.rows) < len(line.rows):
        table.note_rows(
            np.setdiff1d(line.rows, local.rows), "Dropped {} in the hour that the clocks skip", "empty row"
        )


def _guess_summer_time(table: Table, line: Timeline, empty: np.ndarray) -> Timeline:
    """Adopt a rule of summer time if it explains the gaps and repeats, and adds none of its own."""
    ordered = line.sorted()
    step = ordered.usual_gap() or DAY

    def faults(candidate: Timeline) -> int:
        return int(np.count_nonzero(np.diff(candidate.at)[np.diff(candidate.keys) == 0] != step))

    # Clocks change on a Sunday before 05:00, and 4 January 1970 was a Sunday.
    irregular = (np.diff(ordered.at) != step) & (np.diff(ordered.keys) == 0)
    suspects = ordered.at[1:][irregular]
    if (
        step > HOUR
        or not ((suspects - 3 * DAY) % (7 * DAY) <= 5 * HOUR).any()
        or ordered.repeats().mean() > 0.2
    ):
        return line
    best, fewest = line, faults(ordered)
    for zone in _SUMMER_TIME_RULES:
        candidate = _in_zone(line, zone, empty)
        if (candidate.at != NO_TIME).all() and (count := faults(candidate.sorted())) < fewest:
            best, fewest = candidate, count
    if best.zone is not None:
        region = _SUMMER_TIME_RULES[best.zone]
        text = f"The clock skips or repeats an hour just when summer time changes in {region}, so steps are"
        table.notes.append(f"{text} counted in elapsed time; --timezone names the zone.")
        _note_skipped(table, line, best)
    return best
