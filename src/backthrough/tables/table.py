"""A table that has been read."""

import os
from dataclasses import dataclass, field
from typing import TypeAlias

import pandas as pd

from backthrough.tables.columns import Integers
from backthrough.tables.lookup import find_column
from backthrough.wording import quoted

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass
class Table:
    """A frame with unique string column names, a plain index, and an account of how it was read."""

    frame: pd.DataFrame
    name: str
    notes: list[str] = field(default_factory=list)
    lines: Integers | None = None  # each row's line in the file, or row in the sheet
    line_word: str = "row"
    ordinals: Integers | None = None  # each row's position if rows of empty cells are counted too
    strays: dict[str, pd.Series] = field(default_factory=dict)  # words found among numbers, by row

    def column(self, name: str, flag: str = "") -> str:
        """The table's own spelling of a column's name, or a refusal that suggests the nearest."""
        return find_column(self.frame.columns, name, flag)

    def where(self, row: int) -> str:
        """Where the user finds the frame's `row`, such as 'line 17', for messages."""
        return f"{self.line_word} {row + 1 if self.lines is None else self.lines[row]}"

    def cell(self, row: int, column: str) -> str:
        """A cell and its place, such as: 'high' (line 17, column 'level')."""
        value = self.strays.get(column, pd.Series()).get(row, self.frame[column].iloc[row])
        return f"{quoted(value)} ({self.where(row)}, column {quoted(column)})"
