"""From a path or a DataFrame to a table whose cells are still as written. Content decides, not the name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables.files.body import cut_table
from backthrough.tables.files.decoding import decode
from backthrough.tables.files.delimited import split_cells
from backthrough.tables.files.frames import from_frame, read_parquet, read_spss
from backthrough.tables.files.records import is_json, read_json
from backthrough.tables.files.separators import SEPARATORS
from backthrough.tables.files.unpacking import read_bytes
from backthrough.tables.files.workbooks import read_sheet
from backthrough.tables.table import Data, Table


def open_table(data: Data, options: ReadOptions, expected: Sequence[str]) -> tuple[Table, str | None]:
    """The table with its text cells still text, and the separator if it had one."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return from_frame(pd.DataFrame(data), "the DataFrame", []), None
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"The data must be a file's path or a DataFrame, not {type(data).__name__}.")
    path = Path(data).expanduser()
    name, notes = path.name, list[str]()
    content = read_bytes(path)
    if not content:
        raise InputError(f"{name} is empty.")
    if content.startswith(b"PAR1\x15"):
        return read_parquet(content, name), None
    if content.startswith((b"$FL2", b"$FL3")):
        return read_spss(content, name), None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return cut_table(read_sheet(content, name, options.sheet, notes), name, notes, expected), None

    content, encoding = decode(content, name, options.encoding)
    if is_json(content):
        return read_json(content, name, [f"Read as JSON in {encoding}."]), None
    if re.match(rb"(?i)\s*<(!doctype|html|\?xml)", content):
        raise InputError(f"{name} is a web page or XML, not a table. A failed download often leaves one.")
    cells = split_cells(content, name, notes, expected)
    del content
    layout = (
        f"separated by {SEPARATORS[cells.separator]}" if cells.separator in SEPARATORS else "in one column"
    )
    notes.insert(0, f"Read as {encoding} text, {layout}.")
    return cut_table(cells, name, notes, expected), cells.separator
