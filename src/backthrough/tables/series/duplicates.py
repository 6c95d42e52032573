"""Rows that share a time are copies, events, or several series in one file."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.notes import Repair
from backthrough.tables.table import Table
from backthrough.tables.times.spacing import OFF_GRID
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import quoted

EVENTS = 0.2  # the share of rows with a repeated time from which they are events, not readings


def drop_copies(table: Table, line: Timeline, *, totalled: bool) -> Timeline:
    """Drop the rows that repeat another in every cell. Among events to be totalled, they are real."""
    repeats = line.repeats()
    if not repeats.any():
        return line
    involved = repeats | np.append(repeats[1:], False)
    copies = np.zeros(len(repeats), bool)
    copies[involved] = table.frame.iloc[line.rows[involved]][_hashable(table)].duplicated().to_numpy()
    copies &= repeats
    if not copies.any() or (totalled and (repeats & ~copies).mean() > EVENTS):
        return line
    table.note_rows(np.sort(line.rows[copies]), "Dropped {}", "duplicate row")
    return line.select(~copies)


def _hashable(table: Table) -> list[str]:
    return [name for name in table.frame.columns if table.frame[name].dtype != object]


def many_repeats(line: Timeline) -> bool:
    return bool(line.repeats().sum() > max(2, OFF_GRID * len(line.at)))


def guess_id(table: Table, line: Timeline, spare: Sequence[str]) -> str | None:
    """Find the column with the fewest values that tells apart the rows that share a time."""
    times = np.cumsum(~line.repeats())
    options = {}
    for name in _hashable(table):
        codes, levels = pd.factorize(table.frame[name].iloc[line.rows])
        plausible = name not in spare and len(levels) <= 3 * np.bincount(times).max()
        if plausible and pd.Series(times * (len(levels) + 1) + codes).duplicated().mean() < 0.01:
            options[name] = len(levels)
    return min(options, key=options.__getitem__, default=None)


def repeats_refusal(
    table: Table, line: Timeline, found: str | None, key: str | None, *, advise: bool = True
) -> InputError:
    second = int(line.repeats().argmax())
    places = " and ".join(table.where(int(row)) for row in line.rows[second - 1 : second + 1])
    within = f" within one {quoted(key)}" if key else ""
    if found is not None:
        advice = f" If {quoted(found)} names separate series, add --id {quoted(found)}."
    else:
        advice = (
            " Name separate series with --id, or all the columns of the time with --time "
            "(none for the order of the rows), or average with --every."
        )
    count = int(line.repeats().sum())
    return InputError(
        f"{count:,} rows of {table.name} repeat a time{within} with other values, "
        f"as {places} do.{advice * advise}"
    )


def note_averaged(table: Table, line: Timeline, repeats: np.ndarray) -> None:
    sentence = "Averaged {} with another of the same time but other values"
    table.note_rows(np.sort(line.rows[repeats]), sentence, kind=Repair)
