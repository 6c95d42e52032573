"""Not every row of a log is an event of its own, and not every order of rows is that of the events."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import Table
from backthrough.tables.columns import is_text
from backthrough.tables.lookup import fold, match_column
from backthrough.tables.series.rows import natural
from backthrough.tables.times.durations import DAY
from backthrough.tables.times.timeline import Timeline
from backthrough.tasks.events.corpus import Columns
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.wording import listed, quoted

# These are the transitions of the XES standard, and their everyday forms.
_START = {"start", "started", "begin"}
_UNDER_WAY = _START | {"schedule", "assign", "reassign", "suspend", "resume", "scheduled"}
_OVER = {"complete", "ate abort", "pi abort", "withdraw", "autoskip", "manualskip"}
_OVER |= {"completed", "end", "finish", "ended", "finished", "stop"}
_NAMES_AN_ID = re.compile(r"id$|\b(id|no|nr|number|key|index|row|seq|sequence)\b")
_MOST_ACTIVITIES = 1000
_FEWEST_TIES = 30
_FEWEST_PAIRS = 8  # So many different pairs of events are all in order by chance under 1% of the time.


def find_surplus(table: Table, line: Timeline, columns: Columns) -> Columns:
    """Find the columns that show a row to be no event of its own. A new file may be too short to show them."""
    frame = table.frame
    others = [name for name in frame.columns if name not in (*columns.id, columns.event, *columns.time)]
    others = [name for name in others if frame[name].dtype != object]
    # Two like items on one day are two events. Rows are copies only if an id or a fine time tells the rest apart.
    own = line.select(~_copies(frame, line, columns))
    ids = (name for name in others if _numbers_the_rows(frame[name].iloc[own.rows]))
    fine = line.kind == "number" or (line.kind == "time" and (own.on_wall_clock().at % DAY).any())
    timed = fine and pd.Series(own.at).duplicated().mean() <= 0.1
    lifecycles = (name for name in others if _is_lifecycle(frame[name], frame[columns.event], line))
    copies_by = list(columns.time) if timed else list(islice(ids, 1))
    return replace(columns, copies_by=copies_by or None, lifecycle=next(lifecycles, None))


def drop_surplus(table: Table, line: Timeline, columns: Columns) -> Timeline:
    """Drop the copies of other rows, and all but one row of each activity."""
    frame = table.frame
    if columns.copies_by and all(match_column(frame.columns, name) for name in columns.copies_by):
        copies = _copies(frame, line, columns)
        table.note_rows(np.sort(line.rows[copies]), "Dropped {} (--keep-rows keeps them)", "duplicate row")
        line = line.select(~copies)
    for name in match_column(frame.columns, columns.lifecycle)[:1] if columns.lifecycle else ():
        surplus = _under_way(_stages(frame[name], line), frame[columns.event], line)
        sentence = (
            f"Took each activity at its end, by {quoted(name)}, and dropped {{}} (--keep-rows keeps them)"
        )
        table.note_rows(np.sort(line.rows[surplus]), sentence, "earlier row")
        line = line.select(~surplus)
    return line


def mend_spellings(table: Table, column: str, trained: Sequence[str] | None) -> None:
    """Take a rare 'OPEN' or 'open.' as the usual 'open'. Among many or short names, such a difference may be meant.

    In a new file, the usual names are those that the run was `trained` on.
    """
    counts = table.frame[column].value_counts()
    names = [*map(str, counts.index)] if trained is None else trained
    if len(names) > _MOST_ACTIVITIES:
        return
    usual = {fold(name).rstrip("."): name for name in reversed(names)}
    slips = {}
    for name in map(str, counts.index):
        twin = usual.get(fold(name).rstrip("."), name)
        rare = twin != name and (
            10 * counts[name] <= counts[twin] if trained is None else name not in trained
        )
        if rare and sum(map(str.isalpha, name)) > 2:
            slips[name] = twin
    if slips:
        table.frame[column] = table.frame[column].replace(slips)
        pairs = listed((f"{quoted(name)} as {quoted(twin)}" for name, twin in slips.items()), 3)
        table.notes.append(f"Took {pairs}" + ("; --keep-rows keeps them apart." if trained is None else "."))


def _numbers_the_rows(column: pd.Series) -> bool:
    """A title or a price may be different in every row too, so it takes the name of an id, or a counter."""
    counts = column.dtype.kind in "iu" and column.max() - column.min() < 2 * len(column)
    return bool(counts or _NAMES_AN_ID.search(fold(str(column.name)))) and column.is_unique


def _copies(frame: pd.DataFrame, line: Timeline, columns: Columns) -> Codes:
    copies = np.zeros(len(frame), bool)
    alike = frame.duplicated([*columns.id, columns.event, *columns.time], keep=False).to_numpy()
    lists = dict.fromkeys(frame.columns[frame.dtypes == "object"], str)
    copies[alike] = frame[alike].astype(lists).duplicated()
    return copies[line.rows]


def _stages(column: pd.Series, line: Timeline) -> pd.DataFrame:
    """Mark the rows that start an activity, that come before its end, that end it, and that say nothing."""
    codes, written = pd.factorize(column.iloc[line.rows], use_na_sentinel=False)
    words = ["" if pd.isna(word) else fold(str(word)).rstrip(".") for word in written]
    kinds = {"start": _START, "under_way": _UNDER_WAY, "over": _OVER, "blank": {"", "unknown"}}
    return pd.DataFrame({name: np.isin(words, [*kind])[codes] for name, kind in kinds.items()})


def _activities(events: pd.Series, line: Timeline) -> Indices:
    """Number each pair of a case and an event. As Python's strings, a million names would take 100 MB."""
    codes, names = pd.factorize(events, use_na_sentinel=False)
    return pd.factorize(line.keys * len(names) + codes[line.rows])[0]


def _is_lifecycle(column: pd.Series, events: pd.Series, line: Timeline) -> bool:
    if not is_text(column) or column.iloc[:1000].nunique() > 20:
        return False
    stages = _stages(column, line)
    if stages.any(axis=1).mean() < 0.9 or not stages["over"].any():
        return False
    groups = _activities(events, line)
    ended = (np.bincount(groups, stages["over"]) > 0)[groups]
    # A status that only says how far each event has got pairs few rows.
    paired = 2 * (stages["under_way"] & ended).sum() > stages["under_way"].sum()
    return bool(paired) or "lifecycle" in fold(str(column.name))


def _under_way(stages: pd.DataFrame, events: pd.Series, line: Timeline) -> Codes:
    """Mark the rows before an activity's end. One that never ends keeps its start, or else its first row."""
    groups = _activities(events, line)
    starts, ends = (np.bincount(groups, stages[name]) for name in ("start", "over"))
    over, last_end = stages["over"].to_numpy(), np.full(len(ends), np.iinfo(np.int64).min)
    np.maximum.at(last_end, groups[over], line.at[over])
    running = stages["start"].to_numpy() & (line.at > last_end[groups]) & (starts > ends)[groups]
    waiting = (starts + ends == 0)[groups] & stages["under_way"].to_numpy()
    waiting[waiting] = ~pd.Series(groups[waiting]).duplicated()
    return np.asarray(stages["under_way"] & ~running & ~waiting)


def refuse_sorted_ties(events: list[str], codes: Indices, tied: Codes, later: Codes) -> None:
    """Refuse a log in which only a sort can have ordered the events of one time.

    `tied` and `later` mark each step that follows one of its case at the same time, or after it.
    """
    pairs, differ = np.column_stack([codes[:-1], codes[1:]]), np.diff(codes) != 0
    ties, others = pairs[tied & differ], pairs[later & differ]
    if len(ties) < _FEWEST_TIES:
        return
    for key in (natural, str, str.casefold):
        rank = np.argsort(sorted(range(len(events)), key=lambda at: key(events[at])))
        rising, usually = (np.mean(np.diff(rank[each]) > 0) if len(each) else 0.5 for each in (ties, others))
        if abs(rising - 0.5) < 0.49 or abs(rising - usually) < 0.1:
            continue
        # Fewer pairs tell as much if they go against the places that those events have over time.
        frames = pd.Series(np.append(0, later)).groupby(np.append(0, ~tied & ~later).cumsum()).cumsum()
        places = frames.groupby(codes).mean().to_numpy()
        against = np.mean(np.diff(places[ties]) < 0) > 0.1
        # Numbered steps that always follow each other are in order by their nature, and words are not.
        worded = all(len(events[at]) > 2 and not any(map(str.isdigit, events[at])) for at in np.unique(ties))
        skipping = np.mean(np.abs(np.diff(rank[ties])) > 1) > 0.2
        needed = _FEWEST_PAIRS // 2 if against or worded else _FEWEST_PAIRS if skipping else np.inf
        if len(np.unique(ties, axis=0)) >= needed:
            first, second = (quoted(events[at]) for at in ties[0])
            raise InputError(
                f"The events of one time, or of none, are sorted by name, as {first} before {second}, so a model "
                "would learn the sort. If they happen together, give --sets. If a column orders them, name it in "
                "--time. If this is their true order, give --keep-rows."
            )
