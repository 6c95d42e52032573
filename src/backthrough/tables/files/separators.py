"""A sample of lines shows what separates the cells of a text table."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from clevercsv.consistency import ConsistencyDetector
from clevercsv.dialect import SimpleDialect

from backthrough.tables.lookup import match_column

# In order of preference, where they split a table equally well.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
ONE_COLUMN = "\0"  # a separator that decoded text never holds
_SAMPLE_BYTES = 100_000
_SAMPLE_ROWS = 400


def find_separator(body: bytes, expected: Sequence[str]) -> str:
    """Choose one of `SEPARATORS`, or `ONE_COLUMN`. `expected` holds names that are known to be columns."""
    sample = body[:_SAMPLE_BYTES].decode(errors="ignore").split("\n")
    if len(body) > _SAMPLE_BYTES:
        sample = sample[:-1] or sample  # the last line is cut short
    lines = [line + "\n" for line in sample if line.strip()][:_SAMPLE_ROWS]
    if len(lines) == _SAMPLE_ROWS and not any(line[:1].isdigit() for line in lines[-20:]):
        # All these may be a preamble, if rows of figures end the file.
        last = body[-_SAMPLE_BYTES:].decode(errors="ignore").strip().split("\n")[1:][-40:]
        if len(last) > 20 and all(re.match(r'"?\d', line) and not line.count('"') % 2 for line in last[:-10]):
            lines = [line + "\n" for line in last]
    if not lines or _is_lone_column(lines, expected):
        return ONE_COLUMN
    lines = [re.sub(r",\t+|\t+,", ",", line) for line in lines]  # tabs beside commas only align them
    candidates = [mark for mark in SEPARATORS if mark != " " and _splits(lines, mark)]
    if "," in candidates and _has_decimal_commas(lines, candidates):
        candidates.remove(",")
    if not candidates or (candidates == ["\t"] and _mixes_spaces_and_tabs(lines)):
        return " " if _is_spaced(lines) else ONE_COLUMN
    if len(candidates) > 1:
        candidates = [mark for mark in candidates if _shows_a_name(lines, mark, expected)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    dialects = [SimpleDialect(mark, '"', "") for mark in candidates]
    scores = ConsistencyDetector().compute_consistency_scores("".join(lines), dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)


def _splits(lines: list[str], mark: str) -> bool:
    """Tell whether `mark` splits the first row and another, or most of those under any titles."""
    split = [len(row) > 1 for row in csv_rows(lines, mark)]
    lower = split[len(split) // 2 :]
    return sum(split) >= min(2, len(split)) and (split[0] or sum(lower) >= 0.75 * len(lower))


def _shows_a_name(lines: list[str], mark: str, expected: Sequence[str]) -> bool:
    """Tell whether `mark` splits one of the first rows so that a cell is an expected name."""
    cells = [cell for row in csv_rows(lines[:10], mark) if len(row) > 1 for cell in row]
    return any(match_column(expected, cell) for cell in cells)


def _has_decimal_commas(lines: list[str], candidates: list[str]) -> bool:
    """Tell whether, between some other separator, every comma in the lower rows is inside a number."""
    lower = lines[len(lines) // 2 :]
    marks = [mark for mark in candidates if mark != ","]
    if not marks and "," not in lines[0] and len(lines[0].split()) == len(lower[0].split()) > 1:
        marks = [" "]
    cells = re.split("|".join(map(re.escape, ["\n", *marks])), "".join(lower))
    return bool(marks) and all(re.fullmatch(r"\s*[-+]?[\d.]+,\d+\s*", cell) for cell in cells if "," in cell)


def _is_spaced(lines: list[str]) -> bool:
    """Prose has spaces too, so a third of the cells must be numbers."""
    cells = lines[len(lines) * 3 // 4].split()
    numbers = sum(bool(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell)) for cell in cells)
    return len(cells) > 1 and numbers >= len(cells) / 3


def _mixes_spaces_and_tabs(lines: list[str]) -> bool:
    """Tell whether rows of numbers, and their names, have one width only if spaces split them too."""
    lower = lines[len(lines) // 2 :]
    widths = {len(line.split()) for line in lower}
    alike = [line for line in lines if {len(line.split())} == widths]
    if len(alike) < 3 or not _is_spaced(lines) or re.search(r"\t\s*\t|\t\n", "".join(alike)):
        return False
    tabs = Counter(line.count("\t") for line in alike[1:])
    spaced_names = "\t" not in alike[0] and min(widths) > 2 and alike[1].strip()[0].isdigit()
    split_numbers = all(re.search(r"\.\d+ +[-+]?\d|(^|\t)\d{4} +\d", line) for line in lower)
    return spaced_names or split_numbers or max(tabs.values()) < 0.8 * tabs.total()


def _is_lone_column(lines: list[str], expected: Sequence[str]) -> bool:
    """Tell whether one name heads cells that have unquoted commas: texts, terms or decimals."""
    head, *rest = map(str.strip, lines)
    if not re.search("[,;|\t]", head) and all(re.fullmatch(r"[-+]?[\d.]+(,\d+)?", line) for line in rest):
        return True
    name = head.strip('"')
    below = [cell.strip('" ') for line in rest[:10] for cell in re.split("[,;|\t]", line)]
    return bool(match_column(expected, name)) and not match_column(below, name)  # else it is a title


def quote_spaced_cells(body: bytes) -> bytes:
    """Keep 'T (degC)' or '2024-01-31 10:00' in one cell, if more rows then have the same width."""

    def agreeing(pattern: bytes) -> int:
        lines = re.sub(pattern, rb'"\g<0>"', body[:_SAMPLE_BYTES]).decode(errors="ignore").split("\n")
        widths = [len(row) for row in csv_rows(lines[:_SAMPLE_ROWS], " ") if len(row) > 1]
        return max(Counter(widths).values(), default=0)

    never, date_and_time, words = rb"(?!)", rb"(?<!\S)[-/.\d]{8,10} \d\d?:\S+", rb"(?<!\S)\S+(?: \S+)+"
    timed = re.search(date_and_time, body[:_SAMPLE_BYTES])
    best = max((words, never, date_and_time) if timed else (never, words), key=agreeing)
    return body if best is never or b'"' in body else re.sub(best, rb'"\g<0>"', body)


def csv_rows(lines: Any, separator: str, **dialect: Any) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
