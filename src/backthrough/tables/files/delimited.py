"""A text table is split into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from backthrough.errors import InputError
from backthrough.settings.reading import ReadOptions
from backthrough.tables.files.cells import Batch, Cells, batched
from backthrough.tables.files.separators import ONE_COLUMN, csv_rows, find_separator, quote_spaced_cells
from backthrough.tables.limits import MAX_BYTES, check_shape
from backthrough.tables.lookup import match_column
from backthrough.wording import counted

_BLOCK_BYTES = 2**20
_STAND_IN = "\x02"  # for a separator of several marks, as `csv` takes only one
_PREAMBLE = re.compile(rb"(?:(?:(?:#|```)[^\n]*|\"?sep=.\"?|[ \t]*)\n)*+")


def split_cells(
    text: bytes, name: str, notes: list[str], options: ReadOptions, expected: Sequence[str]
) -> Cells:
    """Split a text table at its separator. `expected` holds names that are known to be columns."""
    lines = text.count(b"\n") + 1
    check_shape(lines - 1, 1, name)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    numbered = options.header not in (None, "none")  # What stands above the names need not be a table.
    top = re.match(rb"(?:[^\n]*\n){0,%d}+" % (int(options.header or 1) - 1) if numbered else _PREAMBLE, text)
    preamble = top.group() if top else b""
    body = text[len(preamble) :]
    separator = options.cell_mark or find_separator(body, expected)
    if separator == ONE_COLUMN != options.cell_mark and (unwrapped := _unwrap_lines(body, expected)):
        notes.append("Each line was wrapped in quotation marks, which were taken off.")
        body, separator = unwrapped, find_separator(unwrapped, expected)
    if separator == "," and re.match(rb"[^\n]*;\n", body):  # empty columns added by a spreadsheet
        body = re.sub(rb";+(?=\n|\Z)", b"", body)
    whole = separator
    if len(whole) > 1:
        body, separator = body.replace(whole.encode(), _STAND_IN.encode()), _STAND_IN
    if separator == " ":
        body = quote_spaced_cells(re.sub(rb"(?m)^ +| +$", b"", body.replace(b"\t", b"  ")))
    else:  # a table past the limits is refused before it is split
        first_row: list[str] = next(csv_rows(io.TextIOWrapper(io.BytesIO(body), "utf-8"), separator), [])
        check_shape(lines - 1, sum(map(bool, first_row)), name)

    cells = _split(body, separator, preamble.count(b"\n"), name, notes)
    if separator != whole:
        cells.flat = pc.replace_substring(cells.flat, separator, whole)
    cells.separator = whole
    cells.terminated = text.endswith(b"\n")
    cells.comments = [
        [cell.strip() for cell in next(csv_rows([line.strip().replace(whole, separator)], separator))]
        for line in preamble.decode().split("\n")
        if line.startswith("#") and not numbered
    ]
    return cells


def _unwrap_lines(body: bytes, expected: Sequence[str]) -> bytes | None:
    """A spreadsheet that opened a CSV as one column saves each of its lines as a quoted cell."""
    header = re.match(rb'"([^\n]*([,;])[^\n]*)"\n', body)
    if header is None or match_column(expected, header[1].decode()):
        return None
    lines = [line for line in body.split(b"\n") if line]
    if not all(line[:1] == line[-1:] == b'"' and header[2] in line for line in lines):
        return None
    return b"".join(line[1:-1].replace(b'""', b'"') + b"\n" for line in lines)


class _BadQuotes(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def _split(body: bytes, separator: str, skipped: int, name: str, notes: list[str]) -> Cells:
    """Try standard quoting, then the three common departures from it."""

    def split(text: bytes, **dialect: Any) -> Cells:
        return Cells.gather(_batches(text, separator, skipped, **dialect), name)

    def split_unquoted() -> Cells | None:
        cells = split(body, quoting=csv.QUOTE_NONE)
        if len(np.unique(cells.widths[cells.extents > 0])) > 1 or body.startswith(b'"'):
            return None
        notes.append("The quotation marks do not pair up, so they were read as plain text.")
        return cells

    last_line = skipped + body.count(b"\n") + (not body.endswith(b"\n"))
    try:
        cells = split(body)
    except _BadQuotes as error:
        bad_line = error.line
    else:
        joined = np.flatnonzero(np.diff(cells.lines, append=last_line + 1) > 1)
        # In a file that never quotes, two stray marks can swallow the lines between them.
        if len(joined) and separator == "\t" and (unquoted := split_unquoted()):
            return unquoted
        if len(joined):
            text = f"A quoted cell runs over several lines in {counted(len(joined), 'row')}"
            notes.append(f"{text}, first at line {cells.lines[joined[0]]}.")
        return cells

    unpadded = re.sub(rb'" +(?=' + re.escape(separator.encode()) + rb"|\n|\Z)", b'"', body)
    for variant, dialect in ((unpadded, {}), (body, {"escapechar": "\\"})):
        if b'\\"' in body if dialect else len(unpadded) < len(body):
            with suppress(_BadQuotes):
                return split(variant, **dialect)
    cut_off = bad_line == last_line and not body.endswith(b"\n")
    if not cut_off and (unquoted := split_unquoted()):
        return unquoted
    raise InputError(
        f"Line {bad_line} of {name} opens a quotation that does not close at the end of its cell. "
        'The file may be cut off; otherwise, write a quotation mark inside a cell as "". '
        "If that line is above the table, give the line of the column names with --header."
    )


def _batches(body: bytes, separator: str, skipped: int, **dialect: Any) -> Iterator[Batch]:
    """Past the last quotation mark every separator counts, and Arrow splits at them much faster."""
    start = len(body)
    if separator != " " and not dialect:
        start = (body.find(b"\n", body.rfind(b'"') + 1) + 1) or len(body)
    yield from batched(_numbered_rows(body[:start], separator, skipped, **dialect))
    line = skipped + body.count(b"\n", 0, start) + 1
    while start < len(body):
        end = (body.find(b"\n", start + _BLOCK_BYTES) + 1) or len(body)
        lines = pa.array(body[start:end].removesuffix(b"\n").split(b"\n"), pa.string())
        yield line + np.arange(len(lines)), pc.split_pattern(lines, separator)
        start, line = end, line + len(lines)


def _numbered_rows(
    body: bytes, separator: str, skipped: int, **dialect: Any
) -> Iterator[tuple[int, list[str]]]:
    reader = csv_rows(io.TextIOWrapper(io.BytesIO(body), "utf-8"), separator, strict=True, **dialect)
    line = skipped + 1
    try:
        for row in reader:
            yield line, row
            line = skipped + 1 + reader.line_num
    except csv.Error:
        raise _BadQuotes(line) from None
