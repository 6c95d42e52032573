"""A text table is split by the mark under which a sample of its lines looks most like a table."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from backthrough.tables.lookup import fold
from backthrough.tables.numbers import is_number
from backthrough.tables.times.written import looks_like_clock, looks_like_date

# In order of preference, where they split a table equally well.
SEPARATORS = {
    "\t": "tabs",
    ";": "semicolons",
    ",": "commas",
    "|": "bars",
    "::": "double colons",
    " ": "spaces",
}
ONE_COLUMN = "\0"  # a separator that decoded text never holds
_SAMPLE_BYTES = 100_000
_SAMPLE_ROWS, _LAST_ROWS = 200, 40

# A cell is worth this much as a sign that it was cut out whole.
_VALUE, _SPACED_NUMBER, _WORDS, _WORD_AND_NUMBER, _SEVERAL_VALUES = 1, 0.85, 0.8, 0.72, 0.2
# The fit is multiplied by these for each flaw. Spaces are a flaw in themselves, as they also occur in cells.
_OTHER_MARK, _OTHER_WIDTH, _NO_NAMES, _PUNCTUATION, _BY_SPACES = 0.3, 0.5, 0.85, 0.95, 0.9


def find_separator(body: bytes, expected: Sequence[str]) -> str:
    """Choose one of `SEPARATORS`, or `ONE_COLUMN`. `expected` holds names that are known to be columns."""
    sample = _sample(body)
    marks = [*(mark for mark in SEPARATORS if mark in sample), ONE_COLUMN]
    return max(marks, key=lambda mark: _fit(_rows(sample, mark), mark, {*map(fold, expected)}))


def _sample(body: bytes) -> str:
    """Take the first lines and the last, as all of the first may be a preamble."""
    lines = body[:_SAMPLE_BYTES].split(b"\n")
    lines = lines[:-1] or lines if len(body) > _SAMPLE_BYTES else lines
    # Neither part is cut inside a quoted cell of several lines.
    first = lines[: next((count for count in _paired(lines) if count >= _SAMPLE_ROWS), _SAMPLE_ROWS)]
    rest = body[max(sum(map(len, first)) + len(first) - 1, len(body) - _SAMPLE_BYTES) :]
    last = rest.rstrip().split(b"\n")[1:][-_LAST_ROWS:]
    last = last[len(last) - max(_paired(last[::-1]), default=0) :]
    return b"\n".join(first + last).decode(errors="ignore")


def _paired(lines: list[bytes]) -> list[int]:
    """List the numbers of lines after which the quotation marks pair up."""
    totals = accumulate(line.count(b'"') for line in lines)
    return [count for count, total in enumerate(totals, 1) if total % 2 == 0]


def _rows(sample: str, mark: str) -> list[list[str]]:
    """Split the lines. What a cell holds between quotation marks says nothing about the separator."""
    edge = "[ \t]" if mark == " " else re.escape(mark)
    in_quotes = rf'(?m)(?:^|(?<={edge})) {{0,40}}+"((?:[^"]|"")*+)"(?= {{0,40}}(?:{edge}|$))'
    sample = re.sub(in_quotes, lambda cell: re.sub(r"[\t;,|: \n]", "_", cell[1]) or "_", sample)
    # A spreadsheet pads each line with its own separator.
    lines = (line if mark == ";" else line.rstrip(";") for line in sample.split("\n") if line.strip())
    return [[cell.strip() for cell in line.split(None if mark == " " else mark)] for line in lines]


def _fit(rows: list[list[str]], mark: str, expected: set[str]) -> tuple[bool, bool, float]:
    """Say whether the rows show an expected name, and whether they are names with rows of that width and nothing else.
    Then give their mean worth from the table's first row on.

    Lines above the table cost nothing, but those below it do. So a short table beats a long preamble.
    """
    widths = Counter(len(row) for row in rows if len(row) > 1 or mark == ONE_COLUMN)
    if not widths:
        return False, False, 0
    usual = max(widths, key=lambda width: (widths[width] * (width - 1), width))
    whole = mark not in (" ", ONE_COLUMN) and widths[usual] == len(rows) > 1 and _are_names(rows[0])
    rows = rows[next(at for at, row in enumerate(rows) if len(row) in widths) :]
    total, has_names = 0.0, any(len(row) == usual and _are_names(row) for row in rows)
    for row in rows:
        worths, marks = zip(*map(_judge, [cell for cell in row if cell] or [""]), strict=True)
        left = frozenset[str]().union(*marks)
        worth = (sum(worths) / len(worths) + min(worths)) / 2 * _OTHER_MARK ** len(left - {""})
        worth *= (_PUNCTUATION if "" in left else 1) * (1 if len(row) == usual else _OTHER_WIDTH)
        total += worth * (len(row) in widths)
    heads = (row for row in rows if len(row) in widths and (mark != " " or len(row) == usual))
    named = bool(expected) and any(
        fold(cell) in expected for row in heads for cell in row if not is_number(cell)
    )
    # Two rows that are worth nothing are added, so that a line or two do not make a table.
    return (
        named,
        whole,
        total / (len(rows) + 2) * (1 if has_names else _NO_NAMES) * (_BY_SPACES if mark == " " else 1),
    )


def _are_names(row: list[str]) -> bool:
    judged = map(_judge, [cell for cell in row if cell] or [""])
    return all(worth == _WORDS and left <= {""} for worth, left in judged)


def _judge(cell: str) -> tuple[float, frozenset[str]]:
    """Give a cell's worth, and the separators left in it, with '' for those that may be punctuation."""
    if _is_value(cell):
        return _SPACED_NUMBER if " " in cell and is_number(cell) else _VALUE, frozenset()
    words = cell[:200].split(" ")
    values, count = sum(map(_is_value, words)) if words[1:] else 0, sum(map(bool, words))
    worth = _WORDS if 3 * values < max(count, 1) else _SEVERAL_VALUES if values > 1 else _WORD_AND_NUMBER
    return worth, frozenset(re.findall(r"[,;] |(\t|::|[,;|])", cell))


def _is_value(cell: str) -> bool:
    return is_number(cell) or looks_like_date(cell) or looks_like_clock(cell)


def quote_spaced_cells(body: bytes) -> bytes:
    """Keep 'T (degC)' or '2024-01-31 10:00' in one cell, if more rows then have the same width."""

    def agreeing(pattern: bytes) -> int:
        lines = re.sub(pattern, rb'"\g<0>"', body[:_SAMPLE_BYTES]).decode(errors="ignore").split("\n")
        widths = [len(row) for row in csv_rows(lines[: 2 * _SAMPLE_ROWS], " ") if len(row) > 1]
        return max(Counter(widths).values(), default=0)

    never, date_and_time, words = rb"(?!)", rb"(?<!\S)[-/.\d]{8,10} \d\d?:\S+", rb"(?<!\S)\S+(?: \S+)+"
    timed = re.search(date_and_time, body[:_SAMPLE_BYTES])
    best = max((words, never, date_and_time) if timed else (never, words), key=agreeing)
    return body if best is never or b'"' in body else re.sub(best, rb'"\g<0>"', body)


def csv_rows(lines: Any, separator: str, **dialect: Any) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
