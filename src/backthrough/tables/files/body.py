"""This module decides which rows under the header are data, and which columns are real."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.tables.columns import TEXT, Integers, as_mask
from backthrough.tables.files.cells import Cells
from backthrough.tables.files.header import Header, count_votes, find_header, kind_of
from backthrough.tables.limits import check_shape
from backthrough.tables.lookup import fold, unique_names
from backthrough.tables.notes import Repair
from backthrough.tables.table import Table
from backthrough.wording import counted, quoted

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_PACKED_TIME = re.compile(r"(19|20)\d\d(-?\d\d){0,2}(?![-/.\d])")
_RARE = 0.05


def cut_table(cells: Cells, name: str, notes: list[str], line: str | None, expected: Sequence[str]) -> Table:
    """Cut out the table of text cells that lies between the header and any footer. `line` is --header."""
    if not cells.extents.any():
        raise InputError(f"{name} is empty." if not cells.comments else f"{name} holds only comment lines.")
    header = find_header(cells, line, expected)
    body = _Body(cells, header, name, notes)
    body.report_top()
    body.drop_further_tables()
    body.drop_footer()
    body.drop_interruptions()
    body.settle_ragged_rows()
    if not len(body.rows):
        raise InputError(f"{name} has column names but no rows of data.")
    return body.table()


class _Body:
    def __init__(self, cells: Cells, header: Header, name: str, notes: list[str]) -> None:
        self.cells, self.header, self.name, self.notes = cells, header, name, notes
        self.word = "row" if cells.separator is None else "line"
        filled = np.flatnonzero(cells.extents)
        self.rows: Integers = filled[filled >= header.body]
        self.names = header.names or [""] * int(np.median(cells.widths[self.rows]))
        if self._has_row_names():
            self.names = ["row", *self.names]
            notes.append("Took the unnamed first cell of each line as its number, as R writes tables.")
        self.kinds = (header.kinds + [""] * len(self.names))[: len(self.names)]
        self.measured = "date" in self.kinds or "word" not in self.kinds
        check_shape(len(self.rows), int(cells.extents.max()), name)

    def report_top(self) -> None:
        cells, header = self.cells, self.header
        above = len(cells.comments) + np.count_nonzero(cells.extents[: max(header.row, 0)])
        if header.row < 0:
            above += np.count_nonzero(cells.extents[: header.body]) - (header.names is not None)
        if header.doubtful:
            place = f"{self.word} {cells.lines[header.row]}"
            self.notes.append(f"Took {place} as the column names; if it is data, add --header none.")
        if above:
            self.notes.append(f"Skipped {counted(int(above), self.word)} above the table.")
        if header.names is None:
            self.notes.append("No row holds column names, so they are 'column 1', 'column 2' and so on.")
        elif header.row >= 0 and (under := cells.extents[header.row + 1 : header.body]).any():
            count = counted(int(np.count_nonzero(under)), self.word)
            self.notes.append(f"Skipped {count} of units or formats under the column names.")

    def drop_further_tables(self) -> None:
        """End the table where another starts: at other names, or at the same over another kind of row."""
        cells, rows = self.cells, self.rows
        if "number" not in self.kinds or len(self.names) < 2:
            return
        # Letters sort after digits, which finds the words in a column of numbers quickly.
        column = min(
            index
            for index, kind in enumerate(self.kinds)
            if kind == "number" and (index or "number" not in self.kinds[1:])
        )
        worded = as_mask(pc.greater_equal(cells.column(column, rows), "A"))
        own = [
            list(map(fold, cells.row(index))) for index in range(max(self.header.row, 0), self.header.body)
        ]
        found: dict[bool, list[int]] = {True: [], False: []}
        for position in (np.flatnonzero(worded[2:-1] & ~worded[3:]) + 2)[:200]:
            index, names = rows[position], cells.row(rows[position])
            agree, disagree = count_votes(list(map(kind_of, names)), self.kinds)
            apart = cells.extents[index - 1] <= 1 and kind_of(names[column]) == "word"
            if not agree and (apart or (disagree >= 2 and len(set(names)) == len(names))):
                found[list(map(fold, names)) in own].append(position)

        def digits(position: int) -> int:
            """In the first column or an unnamed one, a year has 4 digits, a month 6 and a day 8. Else it is 0."""
            row = zip(["", *self.names[1:]], cells.row(rows[position]), strict=False)
            times = (_PACKED_TIME.match(cell) for name, cell in row if not name)
            return next((len(time[0].replace("-", "")) for time in times if time), 0)

        changed = [
            at for at in found[True] if 0 != digits(at + 1) != digits(0) != 0 and self.kinds[0] != "word"
        ]
        if starts := changed if found[True] else found[False]:
            end, line = starts[0], cells.lines[rows[starts[0]]]
            while (
                end > 1
                and cells.extents[rows[end - 1]] == 1
                and kind_of(cells.row(rows[end - 1])[0]) == "word"
            ):
                end -= 1  # its title
            text = f"Left out a second table and all below it, {counted(len(rows) - end, self.word)}"
            self.notes.append(Repair(f"{text}; --header {line} reads that table instead."))
            self.rows = rows[:end]

    def drop_footer(self) -> None:
        end = len(self.rows)
        while end > max(1, len(self.rows) - 30) and self._is_footer(end - 1):
            end -= 1
        self._drop(np.arange(len(self.rows)) >= end, "of totals or remarks under the table")

    def drop_interruptions(self) -> None:
        """Drop comments, and the header where it comes again in files that were joined."""
        first = self.cells.column(0, self.rows)
        comment = as_mask(pc.starts_with(first, "#"))
        if self.kinds[0] not in ("number", "date"):  # a text may start with '#'
            comment &= self.measured & (self.cells.extents[self.rows] == 1) & (len(self.names) > 1)
        elif comment.any():
            comment &= ~as_mask(pc.match_substring_regex(first, r"^#(N/A|[A-Z/0]+[!?]|#+)$"))
        repeated = np.zeros(len(self.rows), bool)
        if len(self.names) > 1 or self.measured:
            for row in map(self.cells.row, range(max(self.header.row, 0), self.header.body)):
                same = np.arange(len(self.rows) if any(row) else 0)
                for column, cell in enumerate(row):
                    same = same[as_mask(pc.equal(self.cells.column(column, self.rows[same]), cell))]
                repeated[same] = True
        self._drop(comment | repeated, "of comments or repeated column names")

    def settle_ragged_rows(self) -> None:
        cells, width = self.cells, len(self.names)
        if not len(self.rows):
            return
        named = max((index + 1 for index, name in enumerate(self.names) if name), default=width)
        usual = min(width, max(named, int(np.median(cells.widths[self.rows]))))
        if not cells.terminated and self.rows[-1] == len(cells) - 1 and len(self.rows) > 1:
            self._check_last_line(usual)
        short, long = cells.widths[self.rows] < usual, cells.extents[self.rows] > width
        if self.measured and np.mean(short | long) <= _RARE:
            # Unless only a remark is absent, nothing says which cell is absent or extra.
            short[short] = [not self._lacks_only_words(index) for index in self.rows[short]]
            self._drop(short | long, f"with more or fewer cells than the {usual} columns", Repair)
        elif (wrong := long | (short & (cells.separator == " "))).any():
            row = self.rows[wrong.argmax()]
            raise InputError(
                f"Line {cells.lines[row]} of {self.name} has {counted(int(cells.extents[row]), 'cell')}, but "
                f"there are {counted(width, 'column')}. Put quotes round a cell that holds the separator, "
                "or name the right one with --delimiter, or the line of the column names with --header."
            )
        elif count := int(short.sum()):
            first = cells.lines[self.rows[short.argmax()]]
            text = f"Took the cells that are absent from the end of {counted(count, 'line')} as empty"
            self.notes.append(Repair(f"{text}, first at line {first}."))

    def table(self) -> Table:
        cells, rows = self.cells, self.rows
        between = np.arange(rows[0], rows[-1] + 1)
        blank = between[cells.extents[between] == 0]
        if len(self.names) == 1 and self.measured:
            rows = np.union1d(rows, blank)  # in a lone column of numbers, an empty line is a missing value
        elif len(blank):
            self.notes.append(f"Skipped {counted(len(blank), 'empty ' + self.word)}.")
        # Only a truly empty line takes up no step of a series that has no time column.
        void = blank[(cells.widths[blank] < len(self.names)) & (len(self.names) > 1)]

        extent = int(cells.extents[rows].max())
        real, columns = [], []
        for index, name in enumerate(self.names):
            if name or index < extent:
                column = cells.column(index, rows)
                if name or pc.max(pc.binary_length(column)).as_py():
                    real.append(name)
                    columns.append(pd.array(column, dtype=TEXT))
        frame = pd.DataFrame(dict(zip(unique_names(real, self.notes), columns, strict=True)), copy=False)
        ordinals = rows - np.searchsorted(void, rows) - rows[0]
        return Table(
            frame, self.name, self.notes, cells.lines[rows], self.word, ordinals, {}, cells.separator
        )

    def _has_row_names(self) -> bool:
        """Tell whether every row has one cell more than there are names, and the first cells count from 1."""
        if len(self.rows) < 2 or (self.cells.extents[self.rows] != len(self.names) + 1).any():
            return False
        first = self.rows[:100]
        counting = self.cells.column(0, first).to_pylist() == [str(n + 1) for n in range(len(first))]
        return bool(counting) and self.cells.separator != ","  # there, a decimal comma adds a cell too

    def _lacks_only_words(self, index: int) -> bool:
        own = list(map(kind_of, self.cells.row(index)))
        return set(self.kinds[len(own) :]) <= {"word", ""} and not count_votes(own, self.kinds)[1]

    def _is_footer(self, position: int) -> bool:
        index = self.rows[position]
        row = self.cells.row(index)
        filled = [(cell, kind) for cell, kind in zip(row, self.kinds, strict=False) if cell]
        if not filled or filled[0][0].startswith("```"):
            return bool(filled)
        own = [kind_of(cell) for cell, _ in filled]
        if "date" in own and "date" in self.kinds and own[0] != "word":
            return False
        # Further along a row, a word such as 'average' is a class or an event.
        if "number" in own and "date" not in own and _TOTAL.fullmatch(label := filled[0][0]):
            earlier = (self.cells.row(other) for other in self.rows[:position][-50:])
            return not any(label in other for other in earlier)
        if own[0] != "word" or len(self.names) == 1:
            return False
        if filled[0][1] in ("number", "date"):
            return len(filled) == 1 or (len(filled) == 2 and len(row) < len(self.names))
        after_gap = index > self.rows[position - 1] + 1
        return len(filled) == 1 and ("date" in self.kinds or bool(after_gap and len(row) < len(self.names)))

    def _check_last_line(self, width: int) -> None:
        """A last line without a line end is common, but so is a download that stopped halfway."""
        recent = self.rows[-50:]
        cells = self.cells.column(width - 1, recent).to_pylist()
        decimals = [len(match[1]) if (match := re.search(r"\d[.,](\d+)$", cell)) else 0 for cell in cells]
        widths, last = self.cells.widths[recent], f"line {self.cells.lines[recent[-1]]}"
        if widths[-1] < min(width, widths[:-1].min()):
            self._drop(self.rows == self.rows[-1], "that is cut off at the end of the file", Repair)
        elif (
            len(cells) > 10 and len(set(decimals[:-1])) == 1 and decimals[0] > 0 == decimals[-1] and cells[-1]
        ):
            # 12.5 is close to whatever it was cut from, but 1 may have been 125.75.
            raise InputError(
                f"{self.name} may be cut off: it ends in {quoted(cells[-1])} ({last}), without a line end or the "
                "decimals of the rows above. If that value is whole, add a line end. Otherwise delete the line."
            )
        else:
            text = f"The last line has no line end. If the file was cut off, {quoted(cells[-1])} ({last})"
            self.notes.append(f"{text} may be incomplete.")

    def _drop(self, unwanted: NDArray[np.bool_], why: str, kind: type[str] = str) -> None:
        if count := int(unwanted.sum()):
            place = f"{'first ' * (count > 1)}at {self.word} {self.cells.lines[self.rows[unwanted.argmax()]]}"
            self.notes.append(kind(f"Dropped {counted(count, self.word)} {why}, {place}."))
            self.rows = self.rows[~unwanted]
