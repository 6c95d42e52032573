"""A table keeps an account of how it was read."""

import os
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pandas as pd

from backthrough.settings.reading import ReadOptions
from backthrough.tables.columns import Integers
from backthrough.tables.lookup import find_column
from backthrough.wording import counted, quoted

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass
class Table:
    """A table is a frame with unique string names and a plain index, and the notes on reading it."""

    frame: pd.DataFrame
    name: str
    notes: list[str] = field(default_factory=list)
    lines: Integers | None = None  # each row's line in the file, or row in the sheet
    line_word: str = "row"
    ordinals: Integers | None = None  # each row's position if rows of empty cells are counted too
    strays: dict[str, pd.Series] = field(default_factory=dict)  # words found among numbers, by row
    separator: str | None = None  # None unless it was a text table
    choices: ReadOptions = field(default_factory=ReadOptions)  # the options, with each guess filled in

    def record(self, **choices: Any) -> None:
        """Record what was chosen as the options that would choose it, so that another file can follow."""
        self.choices = replace(self.choices, **choices)

    def column(self, name: str, flag: str = "") -> str:
        """Find the table's own spelling of a column's name, or refuse and suggest the nearest."""
        return find_column(self.frame.columns, name, flag)

    def where(self, row: int) -> str:
        """Say where the user finds the frame's `row`, such as 'line 17', for messages."""
        return f"{self.line_word} {row + 1 if self.lines is None else self.lines[row]}"

    def note_rows(self, rows: Integers, sentence: str, noun: str = "row", kind: type[str] = str) -> None:
        """Note what was done to `rows`, if there are any. Their count fills the braces in `sentence`."""
        if len(rows):
            text = sentence.replace("{}", counted(len(rows), noun), 1)
            self.notes.append(kind(f"{text}, first at {self.where(int(rows[0]))}."))

    def cell(self, row: int, column: str) -> str:
        """Quote a cell with its place, such as: 'high' (line 17, column 'level')."""
        value = self.strays.get(column, pd.Series()).get(row, self.frame[column].iloc[row])
        return f"{quoted(value)} ({self.where(row)}, column {quoted(column)})"
