"""Users' tables are all read here."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables.codes import mask_codes, split_missing
from backthrough.tables.columns import TEXT, as_text, is_text, map_non_ascii, mostly
from backthrough.tables.files.decoding import decode, plain_lines
from backthrough.tables.files.opening import open_table
from backthrough.tables.files.unpacking import read_bytes
from backthrough.tables.lookup import match_column
from backthrough.tables.notes import Repair
from backthrough.tables.numbers import convert_numbers
from backthrough.tables.table import Data, Table
from backthrough.tables.times.hints import DateHints
from backthrough.tables.times.stamps import convert_dates
from backthrough.tables.times.written import looks_like_clock, looks_like_date
from backthrough.wording import counted

Chosen = TypeVar("Chosen", bound=ReadOptions)
Result = TypeVar("Result")


def read_table(path: Data, *, text: Iterable[str] | str = (), **options: Any) -> pd.DataFrame:
    """Read a table as people save it, with numbers as numbers, dates as dates and the rest as text.

    Reads CSV and other text tables (plain, gzip or zip), Excel, Parquet, JSON Lines and SPSS.
    `frame.attrs["notes"]` lists everything that was skipped, guessed or taken as missing, and a
    repair, such as a word among numbers, also gives a warning.

    Args:
        path: the file, or a DataFrame to tidy in the same way.
        text: columns to keep as written, such as postcodes. Their empty cells are ''.
        options: the flags that settle what a file leaves open, as in `backthrough preview --help`:
            `missing`, `dates`, `decimal`, `encoding`, `sheet`, `header` and `delimiter`.

    Raises:
        InputError: with the line and the cause, if the file cannot be read without guessing.
    """
    verbatim = [text] if isinstance(text, str) else list(text)
    reading = ReadOptions.from_dict(options)
    table = load_table(path, reading, text=verbatim)
    kept = {table.column(name, "text") for name in verbatim}
    convert_dates(
        table, [name for name in table.frame.columns if name not in kept], DateHints.parse(reading.dates)
    )
    if repairs := [note for note in table.notes if isinstance(note, Repair)]:
        warnings.warn(f"{table.name}: {' '.join(repairs)}", stacklevel=2)
    for name in [name for name, column in table.frame.items() if is_text(column)]:
        table.frame[name] = table.frame[name].astype(pd.Series([""]).dtype)  # as this pandas holds text
    table.frame.attrs["notes"] = list(map(str, table.notes))
    return table.frame


def load_table(data: Data, options: ReadOptions | None = None, *, text: Iterable[str] = ()) -> Table:
    """Read a table and say how. Columns named in `text` stay text, with '' for an empty cell."""
    options = options or ReadOptions()
    verbatim = list(text)
    table = convert_cells(open_table(data, options, verbatim), options, verbatim)
    mask_codes(table, table.frame.columns)
    return table


def read_text(
    path: str | os.PathLike[str], encoding: str | None = None, notes: list[str] | None = None
) -> str:
    """Read a text file that is not a table, unpacked and decoded as tables are, with plain line ends."""
    file = Path(path).expanduser()
    text, _ = decode(read_bytes(file), file.name, encoding, [] if notes is None else notes)
    return plain_lines(text, file.name).decode()


def follow_choices(options: Chosen, trained: ReadOptions, read: Callable[[Chosen], Result]) -> Result:
    """Read a new file by the training file's choices, under any `options`; or afresh, if it was saved otherwise."""
    names = "delimiter", "header", "decimal", "sheet", "encoding"
    stored = {name: getattr(trained, name) for name in names if getattr(options, name) is None}
    # Nearly any bytes are text in a legacy encoding, but only UTF-8 is valid UTF-8.
    attempts = [stored | {"encoding": "utf-8"}] * bool(stored.get("encoding")) + [stored]
    for attempt in attempts if any(stored.values()) else ():
        with suppress(InputError):
            return read(replace(options, **attempt))
    return read(options)


def convert_cells(table: Table, options: ReadOptions, text: Sequence[str]) -> Table:
    """Make numbers of a table's cells, except in the `text` columns. Codes such as -9999 stay in place."""
    frame = table.frame
    verbatim = {match for name in text for match in match_column(frame.columns, name)}
    free = [name for name in frame.columns if name not in verbatim and is_text(frame[name])]
    words = split_missing(options.missing)[1]
    convert_numbers(table, free, words, options.decimal)
    for name in frame.columns:
        column = frame[name]
        if name in verbatim and column.dtype != object and not is_text(column):
            column = column.map(as_text, na_action="ignore").astype(TEXT).fillna("")
        if is_text(column):
            column = map_non_ascii(column, lambda cell: unicodedata.normalize("NFC", cell))
            frame[name] = column if name in verbatim else _plain_times(column.mask(column.isin(["", *words])))
    pa.default_memory_pool().release_unused()
    size = f"{counted(len(frame), 'row')} and {counted(frame.shape[1], 'column')}"
    table.notes.insert(0, f"Found {size} in {table.name}.")
    return table


def _plain_times(column: pd.Series) -> pd.Series:
    """Give dates and times plain spaces and digits. Many programs write a narrow space before PM."""
    plain = map_non_ascii(column, lambda cell: unicodedata.normalize("NFKC", cell))
    timed = plain is not column and (mostly(plain, looks_like_date) or mostly(plain, looks_like_clock))
    return plain if timed else column
