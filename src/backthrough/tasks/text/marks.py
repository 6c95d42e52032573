"""A column for one category holds marks: 0/1, yes/no, present/absent or x/blank."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.tables.lookup import fold

Marks = NDArray[np.int8]

NO, YES, BLANK, UNKNOWN, OTHER = range(5)
BLANKS = {"", "-", "–", "—"}
UNKNOWNS = {".", "?", "na", "<na>", "n/a", "nan", "null", "#n/a", "#null!"}

_MARKS = {
    **dict.fromkeys(BLANKS, BLANK),
    **dict.fromkeys(UNKNOWNS, UNKNOWN),
    **dict.fromkeys(["x", "×", "✓", "✔", "y", "yes", "t", "true", "j", "ja", "wahr", "present"], YES),
    **dict.fromkeys(["oui", "vrai", "si", "sí", "sì", "sim", "verdadero", "vero"], YES),
    **dict.fromkeys(["n", "no", "f", "false", "nein", "falsch", "nee", "non", "faux", "não", "falso"], NO),
    **dict.fromkeys(["not present", "not-present", "notpresent", "absent"], NO),
}


def read_marks(column: "pd.Series[Any]", counts: bool = False) -> Marks:
    """Read a column's cells. Among `counts`, any whole number above 0 is a yes."""
    if column.dtype == object:  # These are lists.
        return np.full(len(column), OTHER, np.int8)
    positions, cells = pd.factorize(column)
    return np.array([YES if counts and _count(cell) else mark(cell) for cell in cells], np.int8)[positions]


def mark(cell: str) -> int:
    folded = fold(cell)
    if number := re.fullmatch(r"([01])([.,]0*)?(e[+-]?0+)?|[.,]0+", folded):
        return YES if number[1] == "1" else NO
    return _MARKS.get(folded.rstrip("\ufe0f.") or cell, OTHER)


def _count(cell: str) -> int:
    return int(number[1]) if (number := re.fullmatch(r"([0-9]{1,9})([.,]0*)?", cell)) else 0


def looks_counted(column: "pd.Series[Any]") -> bool:
    """Say whether a column may count a code's segments: it is often 0 or blank, and else most often 1."""
    marks = read_marks(column, counts=True)
    if (marks == OTHER).any() or np.mean(marks != YES) < 0.2:
        return False
    times = column[marks == YES].map(_count).clip(lower=1).value_counts()
    return len(times) > 1 and 2 * times.get(1, 0) >= times.max()


def looks_coded(marks: Marks) -> bool:
    """Say whether a column has both answers, and so few other cells that those must be slips."""
    no, yes, blank, unknown, other = np.bincount(marks, minlength=5)
    return bool(yes and no + blank + unknown and other <= max(yes / 5, (yes + no) / 20))


def are_known(marks: Marks) -> NDArray[np.bool_]:
    """Mark the cells of a column that give an answer. A column has one way to say no, the plainest that it holds.

    So a blank is a no beside `x`, and unknown beside `0`. `NA` is a no only beside `1` alone, which is how R
    writes a column of 1 and blank.
    """
    no = next((way for way in (NO, BLANK, UNKNOWN) if (marks == way).any()), NO)
    return np.asarray((marks == YES) | (marks == no))
