"""The column names are found among the titles, export details and units at the top of a table.

The rows further down show which columns hold numbers or dates. The header is the row that has
the most different words, above the first row that looks like those.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.files.cells import Cells
from backthrough.tables.lookup import fold
from backthrough.tables.numbers import MISSING_WORDS
from backthrough.tables.times.written import looks_like_clock, looks_like_date

_HEAD_ROWS = 400
_NUMBER = re.compile(r"[-+−(]?[$€£]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-)%]?")
_UNIT = re.compile(
    r"[(\[].*[)\]]|\d+[sdn]|:?-+:?|[°%µ‰$€].{0,6}|\S{1,5}/\S{1,8}|units?|utc"
    r"|[ymdhs]{2,4}([-/.: ]+[ymdhs]{2,4})+"
    r"|deg ?\w?|[kmgch]?(m|g|l|w|wh|v|pa|bar|hz)|m[23²³]|ft|in|s|min|h|cfs|ppm|ppb|mph|kt|usd|eur|count",
    re.IGNORECASE,
)
_SURVEY_MARK = re.compile(r'\{"ImportId".*|(Open-Ended )?Response')  # Qualtrics, SurveyMonkey


@dataclass(frozen=True)
class Header:
    names: list[str] | None  # None if the table has no header
    row: int  # -1 if the names are not a row of the cells
    body: int  # the first row of data
    kinds: list[str]  # 'number', 'date', 'word' or '' for each column
    doubtful: bool = False  # The row of names could as well be data.


def kind_of(cell: str) -> str:
    """'number', 'date', 'word', or '' for a cell that holds nothing."""
    if cell.lower() in MISSING_WORDS:
        return ""
    if cell.replace(".", "", 1).isdecimal():  # Most cells are plain numbers, and this test is quick.
        return "number"
    if looks_like_date(cell) or looks_like_clock(cell):
        return "date"
    return "number" if _NUMBER.fullmatch(cell) else "word"


def find_header(cells: Cells, line: str | None, expected: Sequence[str]) -> Header:
    """Find the header, unless `line` is --header. A row that has the `expected` names of columns is it."""
    filled = np.flatnonzero(cells.extents)
    if line not in (None, "none"):
        filled = filled[cells.lines[filled] >= int(line)]
        if not len(filled) or cells.lines[filled[0]] != int(line):
            raise InputError(f"Line {line} (--header) holds nothing.")
    else:
        filled = filled[
            _pairs_above(cells, filled, expected) or max(0, _preamble_length(cells, filled) - 20) :
        ]
    places = filled[:_HEAD_ROWS].tolist()
    # A wide table shows its kinds in fewer rows.
    places = places[: max(40, 20_000 // int(cells.extents[places].max()))]
    rows = [cells.row(place)[: cells.extents[place]] for place in places]
    row_kinds = [[kind_of(cell) for cell in row] for row in rows]
    lower = slice(max(len(rows) // 2, min(1, len(rows) - 1)), None)
    kinds = _column_kinds(row_kinds[lower])
    width = Counter(cells.widths[places[lower]].tolist()).most_common(1)[0][0]
    used = sum(map(bool, kinds))
    votes = [count_votes(row, kinds) for row in row_kinds]
    start = _first_data_row(rows, votes, kinds)

    def rank(index: int) -> tuple[int, bool, int]:
        words = {
            fold(cell) for cell, kind in zip(rows[index], row_kinds[index], strict=True) if kind != "date"
        }
        names = sum(not (_UNIT.fullmatch(word) or _NUMBER.fullmatch(word)) for word in words - {""})
        units = len(words - {""}) - names
        overhang = max(0, len(rows[index]) - width)
        dated = any(re.search("date|time", cell, re.IGNORECASE) for cell in rows[index][:2])
        # Of equals, the first in the block of rows nearest the data.
        return 2 * names + units - 4 * overhang, dated, places[index] - index

    def wide(index: int) -> bool:
        filled = sum(map(bool, rows[index]))
        return 2 * filled > used or (2 * filled == used and not rows[index][0])

    def listing(index: int) -> bool:
        return votes[index][0] > votes[index][1] and abs(len(rows[index]) - len(kinds)) > 1

    wanted = set(map(fold, expected)) & {fold(cell) for row in rows[: start or 10] for cell in row}
    named = [i for i, row in enumerate(rows[: start or None]) if wanted and wanted <= set(map(fold, row))]
    # Whoever asks for 'column 2' has seen no name there.
    unnamed = [int(name[7:]) for name in map(fold, expected) if re.fullmatch(r"column [1-9]\d{0,3}", name)]
    if line == "none" or (line is None and start is None and unnamed and not named and all(rows[0])):
        return Header(None, -1, places[0 if all(map(wide, range(start or 0))) else start or 0], kinds)
    if line is not None:
        chosen: int | None = 0
    elif named:
        chosen = max(named, key=rank) if start else named[0]
    elif start is None:  # nothing but words
        chosen = next(filter(wide, range(len(rows))), 0)
    else:
        above = [index for index in range(start) if wide(index) and votes[index][1] and not listing(index)]
        chosen = max(above, key=rank, default=start if _numbered_names(rows[start:]) else None)

    commented = _commented_names(cells, width, places[0], plain=start is None and not named)
    if commented and (chosen is None or start is None):
        return Header(commented, -1, places[start or 0], kinds)
    if chosen is None:
        return Header(None, -1, places[start or 0], kinds)
    below = range(chosen + 1, min(chosen + 4, len(rows) - 1))
    last = max((index for index in below if _is_survey_row(rows[index], rows[chosen])), default=chosen)
    while last + 1 < (start or 0) and _is_annotation(rows[last + 1], votes[last + 1]):
        last += 1
    doubtful = not (named or line or last > chosen) and (start is None or votes[chosen][0] > 0)
    return Header(cells.row(places[chosen]), places[chosen], places[last] + 1, kinds, doubtful)


def _pairs_above(cells: Cells, rows: Integers, expected: Sequence[str]) -> int:
    """Count the settings and their values above a wider table, if they outnumber its rows and so would pass for it."""
    wide = cells.extents[rows] > 2
    start = int(wide.argmax())
    if not 4 <= len(rows) - start <= start + 1 <= _HEAD_ROWS or wide[start:].mean() < 0.8:
        return 0
    above = [cells.row(index) for index in rows[:start]]
    names, first = ({*map(kind_of, cells.row(index))} - {""} for index in rows[start : start + 2])
    keyed = all(kind_of(row[0]) == "word" for row in above) and not {*map(fold, above[0])} & {
        *map(fold, expected)
    }
    return start if keyed and names == {"word"} != first else 0


def _preamble_length(cells: Cells, rows: Integers) -> int:
    """Count the rows of a long preamble, which start with words and are narrower than a table of figures."""
    widths = cells.widths[rows[:100_000]]
    usual = widths == np.bincount(widths, widths - 1).argmax()
    length = int((np.convolve(usual, np.ones(20)) >= 19).argmax()) - 19
    if length < 100:
        return 0
    *above, inside = (kind_of(cells.row(rows[index])[0]) for index in (length // 2, length - 30, length + 15))
    return length if set(above) == {"word"} and inside in ("number", "date") else 0


def _column_kinds(row_kinds: list[list[str]]) -> list[str]:
    kinds = []
    for column in range(max(map(len, row_kinds))):
        seen = Counter(row[column] for row in row_kinds if column < len(row) and row[column])
        kinds.append(max(("number", "date", "word"), key=seen.__getitem__) if seen else "")
    return kinds


def count_votes(row: list[str], kinds: list[str]) -> tuple[int, int]:
    """Count how many of a row's cells in number and date columns are of that kind, and how many are not."""
    agree = [own == kind for own, kind in zip(row, kinds, strict=False) if own and kind in ("number", "date")]
    return sum(agree), len(agree) - sum(agree)


def _first_data_row(rows: list[list[str]], votes: list[tuple[int, int]], kinds: list[str]) -> int | None:
    for index, (agree, disagree) in enumerate(votes):
        labelled = kinds[0] in ("number", "date") and kind_of(rows[index][0]) == "word"
        if labelled and abs(len(rows[index]) - len(kinds)) > 1:
            continue  # A label with a list of numbers is an export detail.
        # Numbers just above a new row of names are export details.
        names_follow = any(
            votes[later][0] == 0 and votes[later][1] >= 2 and rows[later] not in rows[:index]
            for later in range(index + 1, min(index + 4, len(rows) - 2))
        )
        if agree > disagree and not names_follow:
            return index
    return None


def _is_annotation(row: list[str], votes: tuple[int, int]) -> bool:
    """Tell whether a row between the names and the data holds units, formats or descriptions."""
    filled = [cell for cell in row if cell]
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in filled)
    return votes[0] == 0 and (votes[1] >= 2 or 2 * units >= len(filled))


def _is_survey_row(row: list[str], names: list[str]) -> bool:
    """Tell whether a row under the names is a survey's questions, which say 'Start Date' for 'StartDate'."""
    filled = [cell for cell in row if cell]
    echoed = any(
        " " in cell and cell.replace(" ", "") == name for cell, name in zip(row, names, strict=False)
    )
    return echoed or 2 * sum(bool(_SURVEY_MARK.fullmatch(cell)) for cell in filled) > len(filled)


def _numbered_names(rows: list[list[str]]) -> bool:
    """Tell whether the first row is names such as 'text, 1, 2, 3' or 'country, 2019, 2020'."""

    def counts_up(row: list[str]) -> bool:
        numbers = [int(cell) for cell in row if cell.isdecimal() and len(cell) < 9]
        others = {kind_of(cell) for cell in row if not cell.isdecimal()}
        enough = len(numbers) > 2 or (len(numbers) == 2 and "word" in others)
        steps = {b - a for a, b in pairwise(numbers)}
        dated = len(numbers) > 4 and all(re.fullmatch(r"(19|20)\d\d(\d\d){0,2}", str(n)) for n in numbers)
        return enough and others <= {"word", ""} and (steps == {1} or (dated and min(steps) * max(steps) > 0))

    return counts_up(rows[0]) and 2 * sum(map(counts_up, rows[1:20])) < len(rows[:20])


def _commented_names(cells: Cells, width: int, first_row: int, *, plain: bool) -> list[str] | None:
    """Find names on a '#' line just above the data, as NumPy and weather buoys write them.

    Above `plain` words, which could be names themselves, only a first column called '#' counts.
    """
    names = None
    for comment in reversed(cells.comments if first_row == 0 else []):
        if cells.separator == " " and comment[0] == "#":
            comment = comment[1:]
        if len(comment) != width or (plain and comment[0] != "#"):
            break
        names = [comment[0].lstrip("# ") or "#", *comment[1:]]
    return names
