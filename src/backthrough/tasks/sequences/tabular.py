"""Steps that are the rows of one long table, or of a file for each sequence, are put in order."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import ReadOptions, Table, follow_choices
from backthrough.tables.codes import ByColumn, judge_codes, mask_codes, real_codes
from backthrough.tables.columns import Integers
from backthrough.tables.files.opening import open_table
from backthrough.tables.limits import check_shape
from backthrough.tables.lookup import find_columns, match_column
from backthrough.tables.read import convert_cells
from backthrough.tables.series.rows import series_keys
from backthrough.tables.times.finding import find_time
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.reading import TimeReading, read_timeline
from backthrough.tables.times.timeline import Timeline
from backthrough.tasks.sequences.columns import changes
from backthrough.tasks.sequences.listing import Listing
from backthrough.tasks.sequences.recordings import Recordings
from backthrough.tasks.shared.arrays import Codes
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import counted, listed, quoted

# A later file is first tried with what these options were found to be.
LAYOUT = "delimiter", "header", "decimal", "sheet"


class Known(NamedTuple):
    """The training file has shown which numbers mean missing and which do not, by column, and how dates are written."""

    codes: Mapping[str, Sequence[float]] = {}
    dates: str | None = None
    real: Mapping[str, Sequence[float]] = {}


def words(settings: SequencesSettings) -> list[str]:
    """Name the columns that are kept as they were written, so that 007 is not 7."""
    ids = [part for name in settings.id for part in (name, *name.split(","))]
    return [*ids, *filter(None, [settings.label, settings.group, settings.split_column])]


def marked_test(table: Table, settings: SequencesSettings) -> Codes:
    """Mark the rows that --split-column gives to the test, if this table has that column."""
    names = match_column(table.frame.columns, settings.split_column) if settings.split_column else []
    cells = table.frame[names[0]].astype(str).str.strip().str.casefold() if names else None
    return np.zeros(len(table.frame), bool) if cells is None else np.asarray(cells.map(PART_NAMES) == "test")


def without_codes(table: Table, names: list[str], known: Known, tested: Codes) -> tuple[ByColumn, ByColumn]:
    """Blank the codes, and give them and the real ones. The `tested` rows cannot make a code of the others real."""
    taught = np.flatnonzero(~tested)
    codes = judge_codes(table, names, taught) if tested.any() and known == Known() else known.codes
    return mask_codes(table, names, codes, known.real), real_codes(table, table.frame.columns, taught)


def read_long_table(data: Any, settings: SequencesSettings, known: Known) -> Recordings:
    table = convert_cells(open_table(data, settings, words(settings)), settings, words(settings))
    ids = find_columns(table.frame.columns, settings.id, "--id")
    keys, _ = series_keys(table, ids)
    rows, recordings = _in_order(table, keys, settings, known, marked_test(table, settings))
    first = rows[recordings.starts]
    lines = first + 1 if table.lines is None else table.lines[first]
    about = replace(table, frame=table.frame[ids].iloc[first].reset_index(drop=True), lines=lines)
    return replace(recordings, about=about, ids=ids, steps=recordings.steps.drop(columns=ids))


@dataclass
class _Stacked(Table):
    """The rows of many files lie end to end."""

    files: list[str] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.files[bisect(self.ends, row)]}, {super().where(row)}"


def read_tables(listing: Listing, settings: SequencesSettings, known: Known) -> Recordings:
    """Read every file as the first was read, and make numbers of all their cells at once."""
    tables: list[Table] = []
    total = 0

    def opened(path: Path, options: ReadOptions) -> Table:
        wanted = list(tables[0].frame.columns) if tables else []
        table = open_table(path, options, wanted)
        if tables:
            own = [table.column(name, "as in the first file") for name in wanted]
            if extra := [name for name in table.frame.columns if name not in own]:
                table.notes.append(
                    f"Left out columns that the first file lacks: {listed(map(quoted, extra))}."
                )
            table.frame = table.frame[own].set_axis(wanted, axis=1)
        return table

    for row in range(len(listing.names)):
        if isinstance(path := listing.source(row), bytes):
            raise InputError(f"{listing.describe(row)} is a table in an archive. Unpack the archive.")
        try:
            tables.append(
                follow_choices(settings, tables[0].choices if tables else settings, partial(opened, path))
            )
        except InputError as error:
            raise InputError(f"{listing.describe(row)} cannot be read. {error}") from None
        if not len(tables[-1].frame):
            raise InputError(f"{listing.describe(row)} has no rows.")
        total += len(tables[-1].frame)
        check_shape(total, tables[0].frame.shape[1], "All the files' content")
    first, lengths = tables[0], [len(table.frame) for table in tables]
    stacked = _Stacked(
        pd.concat([table.frame for table in tables], ignore_index=True),
        counted(len(tables), "file"),
        list(dict.fromkeys(note for table in tables for note in table.notes))[:10],
        np.concatenate([np.arange(len(t.frame)) + 1 if t.lines is None else t.lines for t in tables]),
        first.line_word,
        separator=first.separator,
        choices=first.choices,
        files=listing.names,
        ends=np.cumsum(lengths).tolist(),
    )
    convert_cells(stacked, settings, words(settings))
    keys = np.repeat(np.arange(len(tables)), lengths)
    tested = marked_test(listing.table, settings)[keys] | marked_test(stacked, settings)
    rows, recordings = _in_order(stacked, keys, settings, known, tested)
    if len(lost := np.setdiff1d(keys, keys[rows])):
        raise InputError(f"{listing.describe(int(lost[0]))} has no row with a time.")
    listing.table.notes += stacked.notes
    return replace(recordings, about=listing.table, ids=[listing.column])


def _in_order(
    table: Table, keys: Integers, settings: SequencesSettings, known: Known, tested: Codes
) -> tuple[Integers, Recordings]:
    """Sort a table's rows by their sequences, which `keys` numbers, and then by their times."""
    frame, hints = table.frame, DateHints.parse(settings.dates).after(DateHints.parse(known.dates))
    taken = [*words(settings), *filter(None, [settings.target]), *settings.ignore]
    spare = {found for name in taken for found in match_column(frame.columns, name)}
    spare |= {name for name in frame.columns if not (settings.time or changes(frame[name], keys).any())}
    parts = find_time(table, settings.time, spare, keys, settings.dates or known.dates, "steps")
    measured = [name for name in frame.columns if name not in parts]
    found, real = without_codes(table, measured, known, np.isin(keys, keys[tested]))
    line = read_timeline(
        table, TimeReading(parts, hints, settings.timezone, rows="steps"), keys, np.zeros(len(keys), bool)
    )
    if not len(line.rows):
        raise InputError(f"{table.name} has no rows.")
    _check_order(table, keys, line, next(iter(parts), None), guessed=not settings.time)
    gaps = np.diff(line.at, prepend=0) / (1e6 if line.kind == "time" else 10**line.decimals)
    gaps[line.bounds()[:-1]] = np.nan
    chosen = {name: getattr(table.choices, name) for name in LAYOUT}
    file = "" if isinstance(table, _Stacked) else f"{table.name}, "
    return line.rows, Recordings(
        about=table,
        ids=[],
        steps=frame.iloc[line.rows].reset_index(drop=True),
        lengths=np.diff(line.bounds()),
        settings=replace(
            settings, time=tuple(parts) or ("none",), dates=line.dates or settings.dates, **chosen
        ),
        gaps=gaps if parts else None,
        codes=found,
        real=real,
        place=lambda row: file + table.where(int(line.rows[row])),
    )


def _check_order(table: Table, keys: Integers, line: Timeline, time: str | None, *, guessed: bool) -> None:
    """Look for signs that the rows of two sequences have been mixed, or that a guessed time is none."""
    if time is None:
        apart = (np.diff(line.rows) != 1) & (np.diff(line.keys) == 0)
        sentence = "Joined {} of rows to an earlier one of the same --id"
        table.note_rows(line.rows[1:][apart], sentence, "run")
        return
    # A coarse clock repeats a time in rows that follow each other. Two sequences of one name do not.
    moves = np.diff(pd.Series(keys).groupby(keys).cumcount().to_numpy()[line.rows], prepend=0)
    if (clashes := line.repeats() & (np.abs(moves) != 1)).any():
        row, earlier = line.rows[clashes.argmax()], line.rows[clashes.argmax() - 1]
        raise InputError(
            f"The time {table.cell(int(row), time)} is also at {table.where(int(earlier))}, in the same sequence. "
            "If those are two sequences, give --id every column that tells them apart. If the rows are in order as "
            "they stand, give --time none."
        )
    if guessed and (back := (moves[1:] < 0) & (np.diff(line.keys) == 0)).any():
        raise InputError(
            f"Column {quoted(time)} looks like the time, but {table.cell(int(line.rows[back.argmax()]), time)} comes "
            "after a later one. To sort the rows by it, name it with --time. If they are in order, give --time none."
        )
