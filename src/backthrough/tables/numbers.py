"""Columns of text become numbers, in whichever way people write them."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from backthrough.errors import InputError
from backthrough.tables.columns import TEXT, as_arrow, from_arrow, map_non_ascii, matches
from backthrough.tables.notes import Repair
from backthrough.tables.table import Table
from backthrough.wording import counted, listed, quoted

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "nil", "missing", "#n/a", "#nv"}
    | {"\\n", "-", "--", "---", "–", "—", ".", "..", "...", "?", ":"}
)
_PLAIN_FORMS = {
    ord(wide): plain
    for wide, plain in zip("０１２３４５６７８９．，－＋−–’", "0123456789.,-+--'", strict=True)
}
_PLAIN_FORMS |= dict.fromkeys(map(ord, "\u00a0\u202f\u2009\u2007"), " ")
_UNIT = r"(?: ?(?:[%‰$€£¥]|°[CF]?)| [A-Za-zµ][A-Za-z/²³]{0,4})"
# Statistical offices flag values as provisional, estimated and so on. Unspaced, 1b could be a code.
_FLAG = r"(?: ?(?:\*+|[†‡]|[(\[][A-Za-z]{1,4}[)\]])| (?:[bcdefnprsuz]{1,3}|[A-FPR]))"
_FLAGGED = rf"^(.*\d){_FLAG}$|^(.*\d[.,]\d+)(?:[bcdefnprsuz]{{1,3}}|[EPR])$"
_POWERS = {"k": 3, "tsd": 3, "m": 6, "mn": 6, "mio": 6, "b": 9, "bn": 9, "mrd": 9, "t": 12}
_POWER = rf" ?(?i:({'|'.join(_POWERS)}))\.?"
_MARKS = {".": "point", ",": "comma"}
_OTHER = {".": ",", ",": "."}


def _pattern(mark: str) -> str:
    group = "[ '" + ("," if mark == "." else ".") + "]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+" + (r"|[1-9]\d?(?:,\d\d)+,\d{3}" if mark == "." else "")
    return rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_EITHER = re.compile(f"{_pattern('.')}|{_pattern(',')}")


def is_number(cell: str) -> bool:
    """Tell whether a cell is a bare number, with either decimal mark."""
    return len(cell) < 100 and bool(_EITHER.fullmatch(cell))


@dataclass
class _Reading:
    """A reading marks which cells are numbers with a decimal point, and which with a decimal comma."""

    cells: pd.Series  # NaN where missing
    fits: dict[str, np.ndarray]
    changes: list[str]  # notes on what was taken off, with braces for the column

    def evidence(self, mark: str) -> int:
        """Count the cells that are numbers only if `mark` is the decimal mark."""
        return int((self.fits[mark] & ~self.fits[_OTHER[mark]]).sum())


def convert_numbers(
    table: Table, names: Collection[str], missing: Collection[str], decimal: str | None
) -> None:
    """Turn those of the named text columns that hold numbers into numbers, in place."""
    blanks = pa.array(sorted(MISSING_WORDS | {word.lower() for word in missing}), pa.large_string())
    readings: dict[str, _Reading] = {}
    marks_seen = set()
    commas = []
    for name in names:
        cells = as_arrow(table.frame[name])
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), blanks), None, cells)
        if plain := _read_plain(cells, decimal):
            table.frame[name], marks = plain
            marks_seen |= marks
            commas += [name] * ("," in marks)
        elif reading := _read(from_arrow(cells)):
            readings[name] = reading
            marks_seen |= {mark for mark in _MARKS if reading.evidence(mark)}

    marks_used = set(marks_seen)
    for name, reading in readings.items():
        mark = decimal or _decide(table, name, reading, marks_seen)
        other = _OTHER[mark]
        if decimal and table.separator and reading.evidence(other) > reading.evidence(mark):
            row = int((reading.fits[other] & ~reading.fits[mark]).argmax())
            raise InputError(f"{table.cell(row, name)} is not a number with --decimal {quoted(decimal)}.")
        commas += [name] * (reading.evidence(",") > 0 or (mark == "," and not reading.evidence(".")))
        _store(table, name, reading, mark)
        if mark not in marks_used and reading.cells.str.contains("[.,]", na=False).any():
            marks_used.add(mark)
    if decimal is None and len(marks_used) == 1:
        table.record(decimal=marks_used.pop())
    if commas:
        text = f"Read decimal commas in {counted(len(commas), 'column')}: {listed(map(quoted, commas), 4)}."
        table.notes.append(text)


def first_word(column: pd.Series) -> int:
    """Find the first row of a text column that is neither a number nor missing."""
    cells = column.astype(TEXT).fillna("")
    fine = cells.str.lower().isin(MISSING_WORDS) | matches(cells, _EITHER.pattern)
    return int((~fine).argmax())


def _read_plain(cells: pa.Array, decimal: str | None) -> tuple[pd.Series, set[str]] | None:
    """Read bare numbers that leave no doubt, which is quick. Also return the decimal mark, if any is used."""
    marks = {mark for mark in _MARKS if pc.any(pc.match_substring(cells, mark)).as_py()}
    for mark in marks:
        # 1.234 alone could be a thousand and more; 1.23 or 0.234 could not.
        telling = pc.match_substring_regex(cells[:1000], rf"[{mark}](\d{{0,2}}|\d{{4,}})$|^-?0[{mark}]")
        if len(marks) > 1 or decimal not in (None, mark) or not pc.any(telling).as_py():
            return None
    values = _cast(pc.replace_substring(cells, ",", ".") if "," in marks else cells)
    return None if values is None else (values, marks)


def _cast(cells: pa.Array) -> pd.Series | None:
    """Convert the column if every cell is written as a program would write it."""
    for dtype in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            cells[:100].cast(dtype)  # a cast that fails is slow, as it words an error for every cell
            values = cells.cast(dtype)
        except pa.ArrowInvalid:
            continue
        if values.null_count:
            values = values.cast(pa.float64(), safe=False)
        return pd.Series(values.to_numpy(zero_copy_only=False, writable=True))
    return None


def _read(cells: pd.Series) -> _Reading | None:
    """Try a column's cells as numbers with either decimal mark. Return None if it is text."""
    present = cells.dropna()
    probe = map_non_ascii(
        present.iloc[:: max(1, len(present) // 500)], lambda cell: cell.translate(_PLAIN_FORMS)
    )
    endings = f"{_UNIT}|{_FLAG}|{_POWER}|[a-zEPR]"
    numeric = rf"[^A-Za-z:/]*\d(?:[eE][-+]?\d+)?[^A-Za-z:/]*(?:{endings})?\)?|[-$€£¥ ]{{2,}}"
    if matches(probe, numeric).mean() < 0.4:
        return None
    cells = map_non_ascii(cells, lambda cell: cell.translate(_PLAIN_FORMS))
    changes: list[str] = []
    if not matches(cells, r"[-+\d.,' ]*")[cells.notna()].all():
        for strip in (_spell_powers, _strip_unit, _strip_flags):
            cells = strip(cells, changes)
    if cells.str.endswith((")", "-"), na=False).any():
        cells = cells.str.replace(r"^\(([\d.,' e]+)\)$|^([\d.,' ]+)-$", r"-\1\2", regex=True)

    fits = {mark: matches(cells, _pattern(mark)) for mark in _MARKS}
    words = cells[cells.notna() & ~fits["."] & ~fits[","]]
    lists = matches(words, r"\d+(?:[,;|] ?\d+)+").sum()  # such as the labels '2,7,11'
    if len(words) > max(1, len(present) / 4) or len(words) >= len(present) - len(words) or lists > 1:
        return None
    return _Reading(cells, fits, changes)


def _spell_powers(cells: pd.Series, changes: list[str]) -> pd.Series:
    """Write 28.41K as 28.41e3. Alone, '5 K' and '5m' have units, and '4K' or '1B' is a name."""
    scaled = cells[matches(cells, rf"[^A-Za-z]*\d{_POWER}\)?")]
    endings = set(scaled.str.replace(r"^.*\d|\)$", "", regex=True).unique())
    powers = {_POWERS[ending.strip(" .").lower()] for ending in endings}
    lone = {ending for ending in endings if len(ending.strip()) > 1 or ending in "KkMB"}
    if not (lone or (len(powers) > 1 and (3 in powers or "".join(endings).isupper()))) or not (
        scaled.nunique() > 24 or scaled.str.contains(r"[.,]\d").any()
    ):
        return cells
    changes.append(
        f"Read {listed(sorted(quoted(ending.strip()) for ending in endings))} in {{}} as powers of 1,000."
    )
    for ending in endings:
        power = _POWERS[ending.strip(" .").lower()]
        cells = cells.str.replace(rf"(\d){re.escape(ending)}(\)?)$", rf"\1e{power}\2", regex=True)
    return cells


def _strip_unit(cells: pd.Series, changes: list[str]) -> pd.Series:
    """A unit or a currency can go only if it is the same throughout: 5 kW and 5 MW differ."""
    present = cells.dropna()
    figures = present[present.str.contains(r"\d")]
    sample = figures.iloc[len(figures) // 2] if len(figures) else ""
    if not (affix := re.fullmatch(rf"[-+(]*([$€£¥] ?).*|.*\d\)?({_UNIT})", sample)):
        return cells
    unit = (affix[1] or affix[2]).strip()
    bare = cells.str.replace(
        rf" *{re.escape(unit)}$" if affix[2] else rf"{re.escape(unit)} *", "", regex=True
    )
    if ((bare != cells) & cells.notna()).sum() <= len(present) / 2:
        return cells
    changes.append(f"Took {quoted(unit)} off the numbers in {{}}.")
    if unit in "$€£¥" and (dashes := bare == "-").any():
        changes.append(
            f"Read the dash beside {quoted(unit)} in {{}} as 0, {counted(int(dashes.sum()), 'time')}."
        )
        return bare.mask(dashes, "0")
    return bare


def _strip_flags(cells: pd.Series, changes: list[str]) -> pd.Series:
    """Take footnote marks off some numbers. If nearly all have letters, those are units or codes."""
    flagged = matches(cells, _FLAGGED)
    if not 0 < flagged.sum() <= 0.75 * cells.count():
        return cells
    count, first = counted(int(flagged.sum()), "number"), quoted(cells[flagged].iloc[0])
    changes.append(f"Took the flags off {count} in {{}}, such as {first}.")
    return cells.str.replace(_FLAGGED, r"\1\2", regex=True)


def _decide(table: Table, name: str, reading: _Reading, marks_seen: set[str]) -> str:
    """Choose the decimal mark, by the column's own cells, then the other columns, then the separator."""
    if reading.evidence(".") or reading.evidence(","):
        return max(_MARKS, key=reading.evidence)
    numbers = reading.cells[reading.fits["."]]
    doubtful = numbers[numbers.str.contains("[.,]")]
    if doubtful.empty:
        return "."
    separator = table.separator
    written = "," if "," in doubtful.iloc[0] else "."
    if marks_seen == {written} or (written == "." and separator != ";" and not marks_seen):
        return written
    example = table.cell(int(doubtful.index[0]), name)
    if separator == "," and "," not in marks_seen:
        mark = "."
    elif separator != "," and len(marks_seen) == 1:
        (mark,) = marks_seen
    elif len(doubtful) == len(numbers) and (separator == ";" or written == "."):
        mark = written
    else:
        raise InputError(
            f"The {_MARKS[written]} in {example} could mark decimals or thousands. "
            "Give the decimal mark with --decimal . or --decimal ,"
        )
    meaning = "decimals" if mark == written else "thousands"
    text = f"Took the {_MARKS[written]} in {example} to mark {meaning}; --decimal says otherwise."
    table.notes.append(text)
    return mark


def _store(table: Table, name: str, reading: _Reading, mark: str) -> None:
    other = _OTHER[mark]
    digits = reading.cells.where(reading.fits[mark]).str.replace(f"[ '{other}]|^[+]", "", regex=True)
    if reading.evidence(other):  # typed by hand, now one way and now the other
        digits = digits.fillna(
            reading.cells.where(reading.fits[other]).str.replace(f"[ '{mark}]", "", regex=True)
        )
    strays = table.frame[name][reading.cells.notna() & digits.isna()]
    values = _cast(as_arrow(digits.str.replace(",", ".")))
    table.frame[name] = np.nan if values is None else values
    table.notes += [change.replace("{}", quoted(name), 1) for change in reading.changes]
    if len(strays):
        table.strays[name] = strays
        count = counted(len(strays), "cell that is not a number", "cells that are not numbers")
        first = f"{'first ' * (len(strays) > 1)}{table.cell(int(strays.index[0]), name)}"
        table.notes.append(Repair(f"Took {count} as missing: {first}."))
