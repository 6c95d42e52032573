"""A table with a row for each event becomes a corpus."""

from dataclasses import replace

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.events import EventsSettings
from backthrough.tables import Data, ReadOptions, Table, find_columns
from backthrough.tables.columns import TEXT, matches
from backthrough.tables.files.opening import open_table
from backthrough.tables.read import convert_cells
from backthrough.tables.series.rows import series_keys
from backthrough.tables.times.assembly import assemble, numbers_of
from backthrough.tables.times.coordinates import NO_TIME, added
from backthrough.tables.times.durations import SECOND
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.parts import find_time, name_time
from backthrough.tables.times.stamps import in_calendar_years
from backthrough.tasks.events.corpus import Columns, Corpus, flags
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.wording import counted, listed, quoted


def read_log(data: Data, settings: EventsSettings, notes: list[str]) -> Corpus:
    """Read a training table, and find its time unless the settings name it."""
    assert settings.event is not None
    table, key, event = _load(data, settings, list(settings.id), settings.event, notes)
    keys, ids = _cases(table, key)
    if settings.time:
        time = name_time(table, settings.time, settings.dates)
    else:
        time = find_time(table, [*key, event], keys, settings.dates)
    if twice := [name for name in time if name in (*key, event)]:
        raise InputError(f"Column {quoted(twice[0])} cannot be --time as well as --id or --event.")
    if settings.sets and not time:
        raise InputError("--sets joins the rows of one time, so name that column with --time.")
    return _corpus(
        table, keys, ids, Columns(key, event, time), DateHints.parse(settings.dates), settings.sets
    )


def read_like(data: Data, options: ReadOptions, trained: Columns, sets: bool, notes: list[str]) -> Corpus:
    """Read a new table by the columns of the training table."""
    table, key, event = _load(data, options, trained.id, trained.event, notes)
    time = {table.column(name, "the run's time"): part for name, part in trained.time.items()}
    hints = DateHints.parse(options.dates).after(DateHints.parse(trained.dates))
    return _corpus(table, *_cases(table, key), Columns(key, event, time), hints, sets)


def _load(
    data: Data, options: ReadOptions, key: list[str], event: str, notes: list[str]
) -> tuple[Table, list[str], str]:
    """Open the table with its cases and events as text, and find their columns."""
    text = [*(part for name in key for part in (name, *name.split(","))), event]
    table = convert_cells(open_table(data, options, text), options, text)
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
    table: Table, keys: Indices, ids: list[str], columns: Columns, hints: DateHints, sets: bool
) -> Corpus:
    cells = table.frame[columns.event]
    unnamed = (cells == "").to_numpy() & (keys >= 0)
    _refuse_many(table, unnamed, columns.event, "event", "Name every row's event, or delete those rows.")
    table.note_rows(np.flatnonzero(unnamed), f"Dropped {{}} with no {quoted(columns.event)}")
    rows = np.flatnonzero((keys >= 0) & ~unnamed)
    rows, times = rows[np.argsort(keys[rows], kind="stable")], None
    if columns.time:
        times, dates = _times(table, columns, hints)
        rows, columns = _in_time_order(table, rows, keys, times, columns), replace(columns, dates=dates)
        times = times[rows]
    else:
        table.notes.append("There is no time column, so each case's rows are taken as oldest first.")
    if not len(rows):
        raise InputError(f"No row of {table.name} has a case, an event and a time.")

    keys, opens = keys[rows], np.ones(len(rows), bool)
    if times is not None:
        tied = (np.diff(keys) == 0) & (np.diff(times) == 0)
        if sets:
            opens[1:] = ~tied
        else:
            _note_ties(table, rows[1:][tied], len(rows))
    codes, events = pd.factorize(cells.iloc[rows])
    _note_spellings(table, list(events))
    cases, lengths = np.unique(keys[opens], return_counts=True)
    return Corpus(
        lengths,
        events=list(events),
        on=flags(np.cumsum(opens) - 1, codes, (int(opens.sum()), len(events))),
        is_log=not sets,
        names=pd.Series(ids).iloc[cases],
        times=None if times is None else times[opens],
        columns=columns,
    )


def _times(table: Table, columns: Columns, hints: DateHints) -> tuple[Floats, str | None]:
    """Give each row's time, or NaN, and the --dates that would read it so."""
    table.notes.append(f"The time is in {listed(map(quoted, columns.time))}.")
    if "number" in columns.time.values():
        name = next(iter(columns.time))
        if table.frame[name].dtype.kind == "M":
            raise InputError(f"Column {quoted(name)} holds dates, where the run was trained on numbers.")
        return numbers_of(table, name), None
    stamps = assemble(table, columns.time, hints)
    at = in_calendar_years(stamps, hints.fiscal)
    at = at if stamps.offsets is None else added(at, -stamps.offsets)
    hints = replace(hints, form=hints.form or stamps.order)
    return np.where(at == NO_TIME, np.nan, at / SECOND), str(hints) or None


def _in_time_order(table: Table, rows: Indices, keys: Indices, times: Floats, columns: Columns) -> Indices:
    """Sort each case's `rows` by time. Those of one time keep the direction in which the file runs."""
    untimed = np.zeros(len(keys), bool)
    untimed[rows] = ~np.isfinite(times[rows])
    remedy = "Write every time in one form, or give that form with --dates."
    _refuse_many(table, untimed, next(iter(columns.time)), "readable time", remedy)
    table.note_rows(np.flatnonzero(untimed), "Dropped {} with no readable time")
    rows = rows[~untimed[rows]]
    changes = np.diff(times[rows])[np.diff(keys[rows]) == 0]
    backwards, forwards = np.count_nonzero(changes < 0), np.count_nonzero(changes > 0)
    if backwards > 9 * forwards:
        table.notes.append("The rows ran newest first, and were reversed.")
        rows = rows[::-1]
    elif backwards:
        table.notes.append(
            f"Sorted the cases by time, which ran backwards in {counted(int(backwards), 'place')}."
        )
    return np.asarray(rows[np.lexsort((times[rows], keys[rows]))])


def _note_ties(table: Table, tied: Indices, total: int) -> None:
    table.note_rows(np.sort(tied), "Kept the file's order for {} at the same time as the one before", "event")
    if len(tied) > total / 4:
        table.notes.append("If events of one time happen together, as in a basket, compare with --sets.")


def _note_spellings(table: Table, events: list[str]) -> None:
    first: dict[str, str] = {}
    pairs = ((first.setdefault(event.casefold(), event), event) for event in events)
    if twins := [f"{quoted(one)} and {quoted(other)}" for one, other in pairs if one != other]:
        table.notes.append(f"Kept apart events that differ only in capitals: {listed(twins, 3)}.")
