"""Codes as people keep them: a column a category, one column of separated names, or one of classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.text import TextSettings
from backthrough.tables import Table, find_columns
from backthrough.tables.columns import as_text
from backthrough.tables.lookup import fold
from backthrough.tasks.shared.arrays import Codes
from backthrough.wording import counted, listed, quoted

MOST_CATEGORIES = 200

_NO, _YES, _BLANK, _OTHER = range(4)
_NOTHING = {"", "-", "–", "—", ".", "na", "n/a", "nan", "null", "#n/a", "#null!"}
_MARKS = {
    **dict.fromkeys(_NOTHING, _BLANK),
    **dict.fromkeys(["x", "×", "✓", "✔", "y", "yes", "t", "true", "j", "ja", "wahr"], _YES),
    **dict.fromkeys(["oui", "vrai", "si", "sí", "sì", "sim", "verdadero", "vero"], _YES),
    **dict.fromkeys(["n", "no", "f", "false", "nein", "falsch", "nee", "non", "faux", "não", "falso"], _NO),
}
_SEPARATORS = {";": "semicolons", "|": "bars", "\n": "line breaks", ",": "commas"}
_SHOWN = "A category's column holds 0/1, yes/no or x/blank."


def read_codes(table: Table, settings: TextSettings, taken: Collection[str]) -> tuple[list[str], Codes]:
    """The categories' names and each row's codes. The columns in `taken` have another role."""
    columns = list(table.frame.columns)
    ignored = {fold(part) for name in settings.ignore for part in (name, *name.split(","))}
    named = find_columns(columns, settings.labels, "--labels")
    if both := [name for name in named if name in taken]:
        raise InputError(f"Column {quoted(both[0])} cannot be in --labels and have another role too.")
    free = [name for name in named or columns if name not in taken and fold(name) not in ignored]
    marks = {name: _marks(table.frame[name]) for name in free}

    known = {*map(fold, columns)}
    if len(named) == len(free) == 1 and (marks[free[0]] == _OTHER).any():
        categories, codes, seen = _from_names(table, free[0], settings.separator, ignored)
        known |= seen
    else:
        categories = free if named else _find(table, marks)
        codes = _from_marks(table, {name: marks[name] for name in categories})
    for name in settings.ignore:
        if fold(name) not in known and not known.issuperset(map(fold, name.split(","))):
            raise InputError(f"--ignore names {quoted(name)}, which is neither a column nor a category.")
    if bare := int((~codes.any(1)).sum()):
        table.notes.append(f"Kept {counted(bare, 'row')} with no code, as having none of the categories.")
    return categories, codes


def _marks(column: "pd.Series[Any]") -> np.ndarray:
    if column.dtype == object:  # lists
        return np.full(len(column), _OTHER)
    positions, cells = pd.factorize(column)
    return np.array([_mark(cell) for cell in cells], np.int8)[positions]


def _mark(cell: str) -> int:
    if number := re.fullmatch(r"([01])([.,]0+)?|[.,]0+", cell):
        return _YES if number[1] == "1" else _NO
    return _MARKS.get(cell.casefold().rstrip("\ufe0f"), _OTHER)


def _looks_coded(marks: np.ndarray) -> bool:
    """Whether a column has both answers, and so few other cells that those must be slips."""
    no, yes, blank, other = np.bincount(marks, minlength=4)
    return bool(yes and no + blank and other <= max(yes / 5, (yes + no) / 20))


def _find(table: Table, marks: dict[str, np.ndarray]) -> list[str]:
    found = [name for name, each in marks.items() if _looks_coded(each)]
    if not found:
        raise InputError(
            f"No column of {table.name} holds only 0/1, yes/no or x/blank. If the codes are names or classes, "
            f"give their column with --labels. The columns are {listed(map(quoted, table.frame.columns), 12)}."
        )
    if unused := [name for name in marks if name not in found]:
        table.notes.append(f"Found no codes, or none that vary, in {listed(map(quoted, unused))}.")
    return found


def _from_marks(table: Table, marks: dict[str, np.ndarray]) -> Codes:
    _check_count(len(marks), "There are")
    for name, each in marks.items():
        if (each == _OTHER).any():
            raise InputError(
                f"{table.cell(int((each == _OTHER).argmax()), name)} is not a code. {_SHOWN} "
                "Correct the cell, or leave the column out with --ignore."
            )
    table.notes.append(
        f"Took {counted(len(marks), 'column')} for categories: {listed(map(quoted, marks), 30)}."
    )
    gaps = {name: each == _BLANK for name, each in marks.items() if {_NO, _BLANK} <= set(np.unique(each))}
    if gaps:
        name, count = next(iter(gaps)), sum(int(each.sum()) for each in gaps.values())
        first = f"{table.where(int(gaps[name].argmax()))} of {quoted(name)}"
        table.notes.append(
            f"Took {counted(count, 'blank')} as a no, in columns that also spell it out; see {first}."
        )
    return np.stack([each == _YES for each in marks.values()], axis=1)


def _from_names(
    table: Table, column: str, separator: str | None, ignored: Collection[str]
) -> tuple[list[str], Codes, set[str]]:
    """With the categories and codes come all the names that the column holds, folded."""
    positions, cells = pd.factorize(table.frame[column].map(_hashable))
    separator = separator or _separator([cell for cell in cells if isinstance(cell, str)])
    lists = [_split(cell, separator) for cell in cells]
    spellings: dict[str, Counter[str]] = {}
    for names, rows in zip(lists, np.bincount(positions), strict=True):
        for name in names:
            if fold(name) not in ignored:
                spellings.setdefault(fold(name), Counter())[name] += rows
    _check_count(len(spellings), f"Column {quoted(column)} names")

    keys = sorted(spellings, key=lambda key: (not key.isdecimal(), key.zfill(20) if key.isdecimal() else key))
    categories = [spellings[key].most_common(1)[0][0] for key in keys]
    codes = np.array([[key in held for key in keys] for held in ({*map(fold, names)} for names in lists)])
    split = separator and any(separator in cell for cell in cells)
    how = f", separated by {_SEPARATORS.get(separator or '', quoted(separator))}" if split else ""
    count = counted(len(keys), "category", "categories")
    table.notes.append(f"Found {count} in {quoted(column)}{how}: {listed(map(quoted, categories), 30)}.")
    if merged := [" and ".join(map(quoted, each)) for each in spellings.values() if len(each) > 1]:
        table.notes.append(f"Took as one category {listed(merged, 4)}.")
    return categories, codes[positions], {fold(name) for names in lists for name in names}


def _hashable(cell: Any) -> str | tuple[str, ...]:
    """A cell as text or, if it is a list or was printed from one, as its names."""
    if isinstance(cell, list | tuple | set | np.ndarray):
        return tuple(sorted(map(as_text, cell)))
    text = "" if cell is None else as_text(cell)
    if text.startswith("[") and text.endswith("]"):
        items = re.findall(r"""'([^']*)'|"([^"]*)"|(\d+)\b|([^,\s][^,]*)""", text[1:-1])
        return tuple("".join(item) for item in items)
    return text


def _separator(cells: Sequence[str]) -> str | None:
    """A comma separates only if that makes some name come again: it may be a part of a class's name."""
    for mark in _SEPARATORS:
        if any(mark in cell for cell in cells):
            distinct = {fold(cell) for cell in cells}
            names = Counter(name for cell in distinct for name in {*_split(cell, mark)})
            if mark != "," or max(names.values(), default=0) > 1:
                return mark
    return None


def _split(cell: str | tuple[str, ...], separator: str | None) -> list[str]:
    parts = cell if isinstance(cell, tuple) else cell.split(separator) if separator else [cell]
    names = (re.sub(r"^(\d+)\.0$", r"\1", " ".join(part.split()).rstrip(".")) for part in parts)
    return [name for name in names if name.casefold() not in _NOTHING]


def _check_count(count: int, opening: str) -> None:
    if not count:
        raise InputError(f"{opening} no categories. Check --labels and --ignore.")
    if count > MOST_CATEGORIES:
        raise InputError(
            f"{opening} {count:,} categories, and the limit is {MOST_CATEGORIES}. Check --labels and "
            "--separator, or merge the rare ones."
        )
