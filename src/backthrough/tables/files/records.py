"""JSON Lines, or a JSON list of records, become a table."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.files.frames import from_frame
from backthrough.tables.limits import check_shape
from backthrough.tables.table import Table
from backthrough.wording import quoted

_NO_RECORD = re.compile(rb"\s*(#|//|```|$)")
_SHAPE = "A JSON table is one record a line, or one list of records."


def is_json(text: bytes) -> bool:
    lines = (line for line in io.BytesIO(text[:65536]) if not _NO_RECORD.match(line))
    return bool(re.match(rb'\s*(\[\s*)?\{\s*["}]', b"".join(islice(lines, 3))))


def read_json(text: bytes, name: str, notes: list[str]) -> Table:
    """Read one record a line, or one list of records. Nested fields become 'outer.inner'."""
    check_shape(text.count(b"\n"), 1, name)
    records = _records(text, name)
    frames, places = [], []
    while batch := list(islice(records, 20_000)):
        numbers, rows = zip(*batch, strict=True)
        places += numbers
        if len(places) == 1 and all(isinstance(value, dict | list) for value in rows[0].values()):
            raise InputError(f"{name} is one nested JSON object. {_SHAPE}")
        check_shape(len(places), len(set().union(*rows)), name)
        nested = any(isinstance(value, dict) for row in rows for value in row.values())
        frames.append(pd.json_normalize(list(rows)) if nested else pd.DataFrame(list(rows)))
    table = from_frame(pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(), name, notes)
    table.lines, table.line_word = np.array(places), "record" if text.lstrip().startswith(b"[") else "line"
    return table


def _records(text: bytes, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    def parse(document: bytes, first_line: int) -> Any:
        try:
            return json.loads(document)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise InputError(
                f"Line {line} of {name} is cut off or is not JSON (column {getattr(error, 'colno', 1)}). "
                + _SHAPE
            ) from None

    if text.lstrip().startswith(b"["):
        values: Iterator[tuple[int, Any]] = enumerate(parse(text, 1), 1)
    else:
        lines = enumerate(io.BytesIO(text), 1)
        values = (
            (number, parse(line.rstrip(), number)) for number, line in lines if not _NO_RECORD.match(line)
        )
    for number, value in values:
        if not isinstance(value, dict):
            raise InputError(f"Record {number} of {name} is {quoted(value)}, not an object of named values.")
        yield number, value
