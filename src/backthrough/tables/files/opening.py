"""A path or a DataFrame becomes a table of cells as written. The content decides how, not the name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.options import declarations
from backthrough.settings.reading import ReadOptions
from backthrough.tables.files.body import cut_table
from backthrough.tables.files.decoding import decode, plain_lines
from backthrough.tables.files.delimited import split_cells
from backthrough.tables.files.frames import from_frame, read_parquet, read_spss
from backthrough.tables.files.records import is_json, read_json
from backthrough.tables.files.separators import ONE_COLUMN, SEPARATORS
from backthrough.tables.files.unpacking import read_blocks, read_bytes
from backthrough.tables.files.workbooks import read_sheet
from backthrough.tables.files.xes import is_xes, read_xes
from backthrough.tables.table import Data, Table


def open_table(data: Data, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Open a table and leave its text cells as text. `expected` holds names known to be columns."""
    table = _open(data, options, expected)
    table.record(**{name: value for name in declarations(ReadOptions) if (value := getattr(options, name))})
    return table


def _open(data: Data, options: ReadOptions, expected: Sequence[str]) -> Table:
    if isinstance(data, pd.DataFrame | pd.Series):
        return from_frame(pd.DataFrame(data), "the DataFrame", [])
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"The data must be a file's path or a DataFrame, not {type(data).__name__}.")
    path = Path(data).expanduser()
    if path.is_file() and is_xes(next(read_blocks(path), b"")):  # Such logs are large, and mostly markup.
        return read_xes(read_blocks(path), path.name)
    name, content = path.name, read_bytes(path)
    if not content:
        raise InputError(f"{name} is empty.")
    if is_xes(content):
        return read_xes((content[at : at + 2**20] for at in range(0, len(content), 2**20)), name)
    if content.startswith(b"PAR1\x15"):
        return read_parquet(content, name)
    if content.startswith((b"$FL2", b"$FL3")):
        return read_spss(content, name)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return read_sheet(content, name, options, expected)

    notes: list[str] = []
    text, encoding = decode(content, name, options.encoding, notes)
    content = plain_lines(text, name)
    del text  # A large file is held only once.
    if is_json(content):
        table = read_json(content, name, [f"Read as JSON in {encoding}.", *notes])
    elif re.match(rb"(?i)\s*<(!doctype|html|\?xml)", content):
        raise InputError(f"{name} is a web page or XML, not a table. A failed download often leaves one.")
    else:
        cells = split_cells(content, name, notes, options, expected)
        del content
        mark = cells.separator or ONE_COLUMN
        how = "in one column" if mark == ONE_COLUMN else f"separated by {SEPARATORS.get(mark, repr(mark))}"
        notes.insert(0, f"Read as {encoding} text, {how}.")
        table = cut_table(cells, name, notes, options.header, expected)
        table.record(delimiter="none" if mark == ONE_COLUMN else mark)
    table.record(encoding=encoding)
    return table
