"""Rows that share a time are copies, events, or several series in one file."""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import is_text, mostly
from backthrough.tables.notes import Repair
from backthrough.tables.table import Table
from backthrough.tables.times.durations import DAY
from backthrough.tables.times.spacing import OFF_GRID, infer_grid, suggest_every
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import listed, quoted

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


def guess_ids(table: Table, line: Timeline, spare: Sequence[str]) -> list[str]:
    """Find the fewest columns, with the fewest values, that tell apart the rows that share a time."""
    times = np.cumsum(~line.repeats())
    most = 3 * np.bincount(times).max()
    coded = {
        name: pd.factorize(table.frame[name].iloc[line.rows])[0] + 1
        for name in _hashable(table)
        if name not in spare
    }
    names = sorted(
        (name for name in coded if 1 < coded[name].max() + (coded[name].min() == 0) <= most),
        key=lambda name: coded[name].max(),
    )
    labels = [name for name in names if table.frame[name].dtype.kind != "f"][:6]
    for group in (*combinations(names, 1), *combinations(labels, 2), *combinations(labels, 3)):
        series = pd.DataFrame({name: coded[name] for name in group}).groupby(list(group)).ngroup().to_numpy()
        if series.max() < most and pd.Series(times * most + series).duplicated().mean() < 0.01:
            return [name for name in table.frame.columns if name in group]
    return []


def is_time_of_day(table: Table, line: Timeline, name: str) -> bool:
    """Tell whether a column that tells a day's rows apart looks like their clock: 0 to 23, 1 to 48 or 10h30."""
    column = table.frame[name]
    if line.kind != "time" or (line.at % DAY).any():
        return False
    if column.dtype.kind in "iuf":
        return (
            column.nunique() in (24, 25, 48, 96, 144, 288) and column.min() in (0, 1) and column.max() <= 2400
        )
    return mostly(column, re.compile(r"\d\d?[:h]\d\d").match)


def repeats_refusal(table: Table, line: Timeline, key: Sequence[str], advice: str = "") -> InputError:
    second = int(line.repeats().argmax())
    places = " and ".join(table.where(int(row)) for row in line.rows[second - 1 : second + 1])
    within = f" within one {listed(map(quoted, key))}" if key else ""
    count = int(line.repeats().sum())
    return InputError(
        f"{count:,} rows of {table.name} repeat a time{within} with other values, as {places} do. {advice}".strip()
    )


def advise_on_repeats(
    table: Table, line: Timeline, found: Sequence[str], key: Sequence[str], time: Sequence[str]
) -> str:
    """Advise only what would keep different things apart. `found` tells the rows of one time apart."""
    if not found:
        own = infer_grid(line)
        step = (
            own.span(1)
            if own and own.unit in ("time", "months")
            else suggest_every(line)
            if len(line.gaps())
            else ""
        )
        combine = f"If they are parts of one series, average them with --every {step}, or total them with --sum too. "
        return combine * bool(step) + "If the time has more columns, name them all with --time."
    names, ids = listed(map(quoted, found)), " ".join(f"--id {quoted(name)}" for name in (*key, *found))
    if found[1:] or not is_time_of_day(table, line, found[0]):
        return f"If {names} {'name' if found[1:] else 'names'} separate series, add {ids}."
    if is_text(table.frame[found[0]]):
        return f"{names} seems to hold the time of day in an unknown form. Write it as 10:30."
    flags = " ".join(f"--time {quoted(name)}" for name in (*time, *found))
    return f"If {names} is the time of day, add {flags}; if it numbers separate series, name it with --id."


def note_averaged(table: Table, line: Timeline, repeats: np.ndarray, *, totalled: bool = False) -> None:
    sentence = (
        "Averaged {} with another of the same time but other values" + ", except under --sum" * totalled
    )
    table.note_rows(np.sort(line.rows[repeats]), sentence, kind=Repair)
