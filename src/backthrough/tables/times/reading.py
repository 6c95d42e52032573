"""The columns that hold the time are read into a timeline, which is then checked."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.table import Table
from backthrough.tables.times.assembly import assemble, numbers_of
from backthrough.tables.times.coordinates import NO_TIME, added, scaled
from backthrough.tables.times.grid import Grid
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.mending import mend
from backthrough.tables.times.parts import Rows, TimeParts
from backthrough.tables.times.summer_time import apply_zone
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import counted, listed, quoted


@dataclass(frozen=True)
class TimeReading:
    """A reading is one way to take a table's time."""

    parts: TimeParts
    hints: DateHints
    timezone: str | None = None  # as --timezone
    decimals: int | None = None  # A numeric time keeps the training file's decimals.
    rows: Rows = "grid"


def read_timeline(table: Table, reading: TimeReading, keys: Integers, empty: np.ndarray) -> Timeline:
    """Give each row its time. `keys` numbers each row's series, with -1 for none.

    A row that is `empty` of values never counts against a zone or a range: if it does not fit, it goes.
    """
    parts, decimals = reading.parts, reading.decimals
    rows: Integers = np.arange(len(keys))
    if not parts:
        table.notes.append("There is no time column, so each row is one step, oldest first.")
        at = rows if table.ordinals is None else table.ordinals
        if keys.any():
            at = np.asarray(pd.Series(keys).groupby(keys).cumcount(), np.int64)
        return Timeline("rows", rows, keys, at).select(keys >= 0).sorted()
    held = listed(quoted(name) + f" ({part})" * (len(parts) > 1) for name, part in parts.items())
    table.notes.append(f"The time is in {held}.")
    if "number" in parts.values():
        if table.frame[name := next(iter(parts))].dtype.kind == "M":
            raise InputError(f"Column {quoted(name)} holds dates, where the run was trained on numbers.")
        values = numbers_of(table, name)
        largest = np.abs(values[np.isfinite(values)]).max(initial=1)
        if decimals is None:
            decimals = int(np.clip(15 - np.ceil(np.log10(largest)), 0, 9)) if np.nansum(values % 1) else 0
        line = Timeline("number", rows, keys, scaled(values, 10**decimals), decimals=decimals)
    else:
        hints = reading.hints
        stamps = assemble(table, parts, hints)
        if "date" in parts.values() or "year" in parts.values():
            # A log's rows may come in any order, which then says nothing against its dates.
            trusted = hints.as_written or (reading.rows == "events" and not stamps.half_swapped)
            stamps.wall, fiscal = mend(stamps, keys, replace(hints, as_written=trusted), table.notes)
            hints = replace(hints, form=hints.form or stamps.order, fiscal=fiscal)
        line = Timeline("time", rows, keys, stamps.wall, dates=str(hints) or None)
        if stamps.offsets is not None:
            at = added(stamps.wall, -stamps.offsets)
            line = replace(line, at=at, offsets=stamps.offsets, zone=stamps.zone, zoned=True)
    line = _drop_untimed(table, parts, line, reading.rows, training=reading.decimals is None)
    if line.kind == "time" and len(line.at):
        gridded = reading.rows == "grid" or (reading.rows == "steps" and _is_even(line.sorted()))
        line = apply_zone(table, parts, line, reading.timezone, empty, gridded=gridded)
    line = _sort(table, line)
    return _drop_stragglers(table, line, next(iter(parts)), empty) if reading.rows == "grid" else line


def _is_even(line: Timeline) -> bool:
    return bool(len(gaps := line.gaps()) and np.mean(gaps == line.usual_gap()) >= 0.8)


def _drop_untimed(table: Table, parts: TimeParts, line: Timeline, rows: Rows, *, training: bool) -> Timeline:
    untimed = (line.at == NO_TIME) & (line.keys >= 0)
    if count := int(untimed.sum()):
        blank = table.frame[list(parts)].isna().all(axis=1).to_numpy()
        unread = untimed & ~blank
        row = int((unread if unread.any() else untimed).argmax())
        written = " ".join(str(table.frame[name].iloc[row]) for name in parts)
        example = (
            f"{quoted(written)} at {table.where(row)}" if unread.any() else f"a blank at {table.where(row)}"
        )
        # A blank row leaves a gap in a grid, but among events it would leave a case that did not happen.
        lost = count if rows == "events" else unread.sum()
        if lost > max(1, len(untimed) / 100) or count > len(untimed) / 2:
            raise InputError(
                f"{counted(count, 'row has', 'rows have')} no readable time in {listed(map(quoted, parts))}, "
                f"such as {example}. Write every time in one form, or give that form with --dates."
                + " If the rows are oldest first, --time none takes one step a row."
                * training
            )
        table.notes.append(f"Dropped {counted(count, 'row')} with no readable time: {example}.")
    return line.select(~untimed & (line.keys >= 0))


def _sort(table: Table, line: Timeline) -> Timeline:
    by_series = line.select(np.argsort(line.keys, kind="stable"))
    changes = np.diff(by_series.at)[np.diff(by_series.keys) == 0]
    if backwards := int((changes < 0).sum()):
        if backwards > 0.9 * np.count_nonzero(changes):
            table.notes.append("The rows ran newest first, and were reversed.")
            by_series = by_series.select(np.arange(len(line.at))[::-1])  # So are the rows of one time.
        else:
            table.notes.append(f"Sorted the rows by time: it ran backwards in {counted(backwards, 'place')}.")
    return by_series.sorted() if backwards else by_series


def _drop_stragglers(table: Table, line: Timeline, column: str, empty: np.ndarray) -> Timeline:
    """One mistyped year would stretch the grid, and the split with it, over decades of nothing."""
    far = np.zeros(len(line.at), bool)
    step, bounds = line.usual_gap(), line.bounds()
    spans = line.at[bounds[1:] - 1] - line.at[bounds[:-1]]
    counts = np.diff(bounds)
    for series in np.flatnonzero((spans / 2 > counts * float(step)) & (counts >= 5)):
        at = line.at[bounds[series] : bounds[series + 1]]
        margin = max(1, len(at) // 100) if len(at) < 20 else max(3, len(at) // 100)
        low, high = int(at[margin]), int(at[-1 - margin])
        reach = max(high - low, 100 * step)
        rows = slice(bounds[series], bounds[series + 1])
        far[rows] = (at < low - reach) | (at > high + reach)
        if len(wrong := line.rows[rows][far[rows] & ~empty[line.rows[rows]]]):
            first, last = Grid(line.kind, decimals=line.decimals).labels(np.array([low, high]))
            raise InputError(
                f"The time {table.cell(int(wrong[0]), column)} lies far from the rest, which run "
                f"from about {first} to {last}. It may be mistyped: correct it or delete the row."
            )
    table.note_rows(line.rows[far], "Dropped {} far from the other times", "empty row")
    return line.select(~far) if far.any() else line
