"""A table with a row for each event becomes a corpus."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.events import EventsSettings
from backthrough.tables import Data, ReadOptions, Table, find_columns
from backthrough.tables.columns import TEXT, matches
from backthrough.tables.files import xes
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import fold, match_column
from backthrough.tables.read import convert_cells
from backthrough.tables.series.rows import series_keys
from backthrough.tables.times.durations import SECOND
from backthrough.tables.times.finding import find_time
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.reading import TimeReading, read_timeline
from backthrough.tasks.events.corpus import Columns, Corpus, flags
from backthrough.tasks.events.rows import drop_surplus, find_surplus, mend_spellings, refuse_sorted_ties
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.wording import counted, listed, quoted


def read_log(data: Data, settings: EventsSettings, notes: list[str]) -> Corpus:
    """Read a training table, and find its time unless the settings name it."""
    table, key, event = _load(data, settings, list(settings.id), settings.event, notes)
    keys, ids = _cases(table, key)
    typed = settings.time or match_column(table.frame.columns, xes.TIME)
    time = find_time(table, typed, [*key, event], keys, settings.dates, "events")
    if twice := [name for name in time if name in (*key, event)]:
        raise InputError(f"Column {quoted(twice[0])} cannot be --time as well as --id or --event.")
    if settings.sets and not time:
        raise InputError("--sets joins the rows of one time, so name that column with --time.")
    columns = Columns(key, event, time, timezone=settings.timezone, keep_rows=settings.keep_rows)
    return _corpus(
        table,
        keys,
        ids,
        columns,
        DateHints.parse(settings.dates),
        sets=settings.sets,
        check_order=bool(time or not settings.time),
    )


def read_like(
    data: Data, options: ReadOptions, trained: Columns, events: Sequence[str], sets: bool, notes: list[str]
) -> Corpus:
    """Read a new table by the columns and the events of the training table."""
    table, key, event = _load(data, options, trained.id, trained.event, notes)
    time = {table.column(name, "the run's time"): part for name, part in trained.time.items()}
    hints = DateHints.parse(options.dates).after(DateHints.parse(trained.dates))
    return _corpus(
        table,
        *_cases(table, key),
        replace(trained, id=key, event=event, time=time),
        hints,
        sets=sets,
        trained=events,
    )


def _load(
    data: Data, options: ReadOptions, key: list[str], event: str | None, notes: list[str]
) -> tuple[Table, list[str], str]:
    """Open the table with its cases and events as text, and find their columns. XES has standard names for them."""
    standard = [xes.CASE] * (not key) + [xes.EVENT] * (event is None)
    key, event = key or [xes.CASE], event or xes.EVENT
    text = [*(part for name in key for part in (name, *name.split(","))), event]
    table = convert_cells(open_table(data, options, text), options, text)
    if not all(match_column(table.frame.columns, name) for name in standard):
        raise InputError("A table of events needs both --id and --event.")
    notes += table.notes
    table.notes = notes
    key, event = find_columns(table.frame.columns, key, "--id"), table.column(event, "--event")
    if event in key:
        raise InputError(f"Column {quoted(event)} cannot be both --id and --event.")
    for name in (*key, event):
        column = table.frame[name]
        if column.dtype == object:
            raise InputError(f"Column {quoted(name)} holds lists. Give the table a row for each event.")
        # A column of whole numbers is saved as 1.0, 2.0 once it has a blank.
        if matches(column, r"-?\d+(\.0+)?|").all():
            table.frame[name] = column.str.replace(r"\.0+$", "", regex=True).astype(TEXT)
    return table, key, event


def _cases(table: Table, key: list[str]) -> tuple[Indices, list[str]]:
    _refuse_many(
        table, (table.frame[key] == "").all(axis=1).to_numpy(), key[0], "case", "Fill it in on every row."
    )
    keys, ids = series_keys(table, key, "cases")
    return keys.astype(np.intp), ids or []


def _refuse_many(table: Table, faulty: Codes, column: str, lacking: str, remedy: str) -> None:
    """A few faulty rows are dropped. More would leave cases that did not happen."""
    if (count := int(faulty.sum())) > min(max(1, len(faulty) / 100), len(faulty) / 2):
        row = int(faulty.argmax())
        example = table.cell(row, column)
        if pd.isna(value := table.frame[column].iloc[row]) or value == "":
            example = f"a blank ({table.where(row)}, column {quoted(column)})"
        raise InputError(
            f"{counted(count, 'row has', 'rows have')} no {lacking}, such as {example}. {remedy}"
        )


def _corpus(
    table: Table,
    keys: Indices,
    ids: list[str],
    columns: Columns,
    hints: DateHints,
    *,
    sets: bool,
    check_order: bool = False,
    trained: Sequence[str] | None = None,
) -> Corpus:
    if not columns.keep_rows:
        mend_spellings(table, columns.event, trained)
    cells = table.frame[columns.event]
    unnamed = (cells == "").to_numpy() & (keys >= 0)
    _refuse_many(table, unnamed, columns.event, "event", "Name every row's event, or delete those rows.")
    table.note_rows(np.flatnonzero(unnamed), f"Dropped {{}} with no {quoted(columns.event)}")
    keys = np.where(unnamed, -1, keys)
    reading = TimeReading(columns.time, hints, columns.timezone, rows="events")
    line = read_timeline(table, reading, keys, np.zeros(len(keys), bool))
    if not len(line.rows):
        raise InputError(f"No row of {table.name} has a case, an event and a time.")
    if trained is None:
        moves = np.diff(line.rows)[np.diff(line.keys) == 0]
        columns = replace(columns, newest_first=bool(np.sum(moves < 0) > 0.9 * len(moves)))
        columns = columns if columns.keep_rows else find_surplus(table, line, columns)
    elif columns.newest_first and not len(line.gaps()) and (np.diff(line.at[line.rows.argsort()]) <= 0).all():
        table.notes.append("Took the rows as newest first, as in training.")
        line = line.select(np.lexsort((-line.rows, line.keys)))
    line = drop_surplus(table, line, columns)
    rows = line.rows
    times = line.at / (SECOND if line.kind == "time" else 10**line.decimals) if columns.time else None

    keys, tied = line.keys, line.repeats()
    opens = ~tied if sets else np.ones(len(rows), bool)
    codes, events = pd.factorize(cells.iloc[rows])
    if not sets:
        within = np.diff(keys) == 0
        unordered = tied[1:] if columns.time else within
        if check_order and not columns.keep_rows:
            refuse_sorted_ties(list(events), codes, unordered, within & ~unordered)
        _note_ties(table, rows[tied], len(rows))
    _note_spellings(table, list(events))
    cases, lengths = np.unique(keys[opens], return_counts=True)
    return Corpus(
        lengths,
        events=list(events),
        on=flags(np.cumsum(opens) - 1, codes, (int(opens.sum()), len(events))),
        is_log=not sets,
        others=_of_cases(table.frame.drop(columns=[columns.event, *columns.time]), rows, keys),
        names=pd.Series(ids).iloc[cases],
        times=None if times is None else times[opens],
        columns=replace(columns, dates=line.dates),
    )


def _note_ties(table: Table, tied: Indices, total: int) -> None:
    table.note_rows(np.sort(tied), "Kept the file's order for {} at the same time as the one before", "event")
    if len(tied) > total / 4:
        table.notes.append("If events of one time happen together, as in a basket, compare with --sets.")


def _note_spellings(table: Table, events: list[str]) -> None:
    first: dict[str, str] = {}
    pairs = ((first.setdefault(fold(event).rstrip("."), event), event) for event in events)
    if twins := [f"{quoted(one)} and {quoted(other)}" for one, other in pairs if one != other]:
        table.notes.append(f"Kept apart events that differ only in spelling: {listed(twins, 3)}.")


def _of_cases(frame: pd.DataFrame, rows: Indices, keys: Indices) -> pd.DataFrame:
    """Keep the columns that have one value for each case, with a row for each case."""
    kept = {}
    for name in frame.columns[frame.dtypes != "object"]:  # One at a time, as a log may be large.
        cells = frame[name].iloc[rows].replace("", None).groupby(keys)
        if cells.nunique().max() <= 1:
            kept[name] = cells.first()
    return pd.DataFrame(kept, index=np.unique(keys))
