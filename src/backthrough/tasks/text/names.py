"""Cells may name their categories: a class, a list of names, or one name in each of several columns."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import as_text
from backthrough.tables.lookup import fold
from backthrough.tasks.text.marks import BLANKS, UNKNOWNS
from backthrough.wording import quoted

Cell = str | tuple[str, ...]
Names = tuple[str, ...] | None
"""A cell names these categories. It is None if it says that they are unknown."""

NONE = frozenset({"none", "no code", "keine", "kein"})
SEPARATORS = {";": "semicolons", "|": "bars", "\n": "line breaks", ",": "commas"}

_SLIPS = 0.05  # Of the rows, so many may break a pattern.


def _unwrapped(cell: Any) -> Any:
    """Take the names out of Label Studio's {"choices": [...]}, and refuse any other nested cell."""
    if isinstance(cell, str) and re.match(r"\{|\[\s*[\[{]", cell):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell if '"' in cell else cell.replace("'", '"'))
    if isinstance(cell, dict) and [*cell] == ["choices"]:
        cell = cell["choices"]
    if any(
        isinstance(item, dict | list | np.ndarray) for item in (cell if isinstance(cell, list) else ())
    ) or isinstance(cell, dict):
        raise InputError(
            f"The codes {quoted(cell)} (--labels) are nested, as those of spans are. Export a list of names for each "
            "whole text, such as Label Studio's CSV of choices."
        )
    return cell


def plain(cell: Any) -> Cell:
    """Give a cell as text or, if it is a list or was printed from one, as its items."""
    cell = _unwrapped(cell)
    if isinstance(cell, list | tuple | set | np.ndarray):
        items = [
            "" if item is None else as_text(item)
            for item in (cell.tolist() if isinstance(cell, np.ndarray) else cell)
        ]
        return tuple(sorted(items) if isinstance(cell, set) else items)
    text = "" if cell is None else as_text(cell)
    if text.startswith("[") and text.endswith("]"):
        found = re.findall(
            r"""'([^']*)'|"([^"]*)"|None\b|(\d+(?:\.0*)?)(?![^,\s])|([^,\s][^,]*)""", text[1:-1]
        )
        return tuple("".join(item) for item in found)
    return text


def read_names(
    columns: Sequence["pd.Series[Any]"], separator: str | None, nothing: Collection[str] = ()
) -> tuple[list[list[Names]], str | None]:
    """Return each column's names row by row, and the separator if one was met. `nothing` holds fillers."""
    cells = [[plain(cell) for cell in column] for column in columns]
    distinct = dict.fromkeys(cell for column in cells for cell in column)
    texts = [cell for cell in distinct if isinstance(cell, str)]
    separator = separator or _separator(texts)
    names: dict[Cell, Names] = {
        cell: None
        if isinstance(cell, str) and cell.casefold() in UNKNOWNS
        else tuple(name for name in _split(cell, separator) if fold(name) not in nothing)
        for cell in distinct
    }
    met = separator if separator and any(separator in cell for cell in texts) else None
    return [[names[cell] for cell in column] for column in cells], met


def are_slots(columns: Sequence[Sequence[Names]]) -> bool:
    """Say whether columns hold a first code, a second and so on, and are not raters or ratings.

    Such columns draw on one set of names, are filled from the left, and do not repeat a name within a row.
    """
    rows = [[{*map(fold, names or ())} for names in row] for row in zip(*columns, strict=True)]
    first, *later = (set[str]().union(*column) for column in zip(*rows, strict=True))
    used = sum(any(row[1:]) for row in rows)
    gaps = sum(any(row[1:]) and not row[0] for row in rows)
    repeats = sum(sum(map(len, row)) > len(set[str]().union(*row)) for row in rows)
    others = set[str]().union(*later)
    shared = not others or len(others & first) >= len(others) / 2
    only_two = first | others == {"1", "2"} and used == len(rows)  # SPSS often codes yes and no so.
    return shared and max(gaps, repeats) <= _SLIPS * used and not only_two


def _separator(cells: Sequence[str]) -> str | None:
    """Find the separator. A comma may be part of a name, so it must make some name come again."""
    for mark in SEPARATORS:
        if any(mark in cell for cell in cells):
            distinct = {fold(cell) for cell in cells}
            names = Counter(name for cell in distinct for name in {*_split(cell, mark)})
            if mark != "," or max(names.values(), default=0) > 1:
                return mark
    # These are more often part of a name, so most of what they separate must also come alone.
    alone = {fold(cell) for cell in cells if cell}
    for mark in "#+/":
        parts = {fold(part) for cell in alone - UNKNOWNS if mark in cell for part in cell.split(mark)}
        if "" not in parts and len(parts & alone) > max(1, len(parts) / 2):
            return mark
    return None


def _split(cell: Cell, separator: str | None) -> list[str]:
    parts = cell if isinstance(cell, tuple) else cell.split(separator) if separator else [cell]
    names = (re.sub(r"^(\d+)\.0$", r"\1", " ".join(part.split()).rstrip(".")) for part in parts)
    return [name for name in names if name.casefold() not in BLANKS | UNKNOWNS]
