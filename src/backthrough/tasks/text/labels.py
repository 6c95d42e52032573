"""This module finds how a table keeps its codes, and reads them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.text import TextSettings
from backthrough.tables import Table, find_columns
from backthrough.tables.lookup import fold, match_column
from backthrough.tasks.shared.arrays import Codes
from backthrough.tasks.text.exports import Answers
from backthrough.tasks.text.marks import (
    BLANK,
    BLANKS,
    NO,
    OTHER,
    UNKNOWN,
    UNKNOWNS,
    YES,
    Marks,
    are_known,
    looks_coded,
    looks_counted,
    mark,
    read_marks,
)
from backthrough.tasks.text.names import NONE, SEPARATORS, Names, are_slots, plain, read_names
from backthrough.tasks.text.uncoded import uncoded_rows
from backthrough.wording import counted, listed, quoted

MOST_CATEGORIES = 200

_SHOWN = "A category's column holds 0/1, yes/no or x/blank."


class Labels(NamedTuple):
    """The arrays have a row for each row of the table, and that for each rater in turn if they have columns."""

    categories: list[str]
    codes: Codes  # A code that is not known is false.
    known: Codes


def read_codes(
    table: Table, settings: TextSettings, taken: Collection[str], raters: Sequence[str] = ()
) -> Labels:
    """Read the codes. The columns in `taken` have another role, and `raters` have columns of their own."""
    columns = list(table.frame.columns)
    ignored = {fold(part) for name in settings.ignore for part in (name, *name.split(","))}
    named = find_columns(columns, settings.labels, "--labels")
    if both := [name for name in named if name in taken]:
        raise InputError(f"Column {quoted(both[0])} cannot be in --labels and have another role too.")
    free = [name for name in named or columns if name not in taken and fold(name) not in ignored]
    if raters:
        labels = _by_rater(table, free, raters, settings)
    elif named:
        labels = _named(table, free, settings)
    else:
        labels = _from_marks(table, _find(table, free, settings.counts), settings)

    seen = {*map(fold, [*columns, *labels.categories])}
    for name in settings.ignore:
        if fold(name) not in seen and not seen.issuperset(map(fold, name.split(","))):
            raise InputError(f"--ignore names {quoted(name)}, which is neither a column nor a category.")
    kept = [at for at, name in enumerate(labels.categories) if fold(name) not in ignored]
    _check_count(len(kept), "There are")
    labels = Labels([labels.categories[at] for at in kept], labels.codes[:, kept], labels.known[:, kept])
    if bare := int((labels.known.all(1) & ~labels.codes.any(1)).sum()):
        rows = counted(bare, "coding" if raters else "row")
        table.notes.append(f"Kept {rows} with no code, as having none of the categories.")
    return labels


def _named(table: Table, columns: list[str], settings: TextSettings) -> Labels:
    """Read the columns that `--labels` gave."""
    marks = {name: read_marks(table.frame[name], settings.counts) for name in columns}
    cells = [table.frame[name] for name in columns]
    if len(cells) == 1 and isinstance(cells[0].iloc[0], Answers):
        return _from_answers(table, columns, list(cells[0]))
    worded = bool(columns) and (marks[columns[0]] == OTHER).any()
    if worded and len(columns) == 1:
        if labels := _from_lists(table, cells):
            return labels
        slots, met = read_names(cells, settings.separator)
    elif worded and not looks_coded(marks[columns[0]]):
        slots, met = read_names(cells, settings.separator, {*NONE, "0"} if _zero_fills(marks) else NONE)
        if not are_slots(slots):
            return _from_marks(table, marks, settings)
    else:
        return _from_marks(table, marks, settings)
    labels = _from_names(table, columns, _joined(slots), met)
    blank = np.asarray(np.all([each == BLANK for each in marks.values()], axis=0))
    labels.known[uncoded_rows(table, blank, labels.codes, settings.blank_runs)] = False
    return labels


def _zero_fills(marks: Mapping[str, Marks]) -> bool:
    """Say whether 0 stands for "no further code": the last column is then mostly that."""
    return bool(np.mean([*marks.values()][-1] == NO) > 0.5)


def _joined(columns: Sequence[Sequence[Names]]) -> list[Names]:
    """Join each row's names. They are unknown only if the first column says so and no other has any."""
    rows: list[Names] = []
    for row in zip(*columns, strict=True):
        names = tuple(name for each in row for name in each or ())
        rows.append(None if row[0] is None and not names else names)
    return rows


def _find(table: Table, columns: Sequence[str], counts: bool) -> dict[str, Marks]:
    tallies = [name for name in columns if looks_counted(table.frame[name])]
    if tallies and not counts:
        raise InputError(
            f"There seem to be counts in {listed(map(quoted, tallies))}. If they count codes, add --counts, and any "
            "above 0 is a yes. If they are no categories, name them with --ignore."
        )
    every = {name: read_marks(table.frame[name], name in tallies) for name in columns}
    found = {name: each for name, each in every.items() if looks_coded(each)}
    if not found:
        raise InputError(
            f"No column of {table.name} holds only 0/1, yes/no or x/blank. If the codes are names or classes, "
            f"give their column with --labels. The columns are {listed(map(quoted, table.frame.columns), 12)}."
        )
    if unused := [name for name in columns if name not in found]:
        table.notes.append(f"Found no codes, or none that vary, in {listed(map(quoted, unused))}.")
    return found


def _from_marks(table: Table, marks: Mapping[str, Marks], settings: TextSettings) -> Labels:
    _check_count(len(marks), "There are", most=None)
    for name, each in marks.items():
        if (each == OTHER).any():
            raise InputError(
                f"{table.cell(int((each == OTHER).argmax()), name)} is not a code. {_SHOWN} Correct the cell, or "
                "leave the column out with --ignore. If it holds counts, add --counts. If each column is one rater's, "
                "give them as --rater A,B."
            )
    table.notes.append(
        f"Took {counted(len(marks), 'column')} for categories: {listed(map(quoted, marks), 30)}."
    )
    cells = np.stack([*marks.values()], axis=1)
    known = np.stack([are_known(each) for each in marks.values()], axis=1)
    # A row that nobody has coded says nothing in a column of x and blank either.
    spelled = (cells == NO).any(0)
    known[(cells >= BLANK).all(1) & (spelled.sum() > len(marks) / 2)] = False
    if as_no := [name for name, each in marks.items() if (are_known(each) & (each == UNKNOWN)).any()]:
        table.notes.append(
            f"Took NA for a no where a column has no other way to say it: {listed(map(quoted, as_no))}."
        )
    if not known.all():
        row, at = np.argwhere(~known)[0]
        table.notes.append(
            f"Took {counted(int((~known).sum()), 'NA or blank', 'NAs or blanks')} as unknown, and left that out of "
            f"training and scores; see {table.where(int(row))} of {quoted([*marks][at])}. Write 0 for a no."
        )
    blank = np.asarray((cells >= BLANK).all(1) & known.any(1))
    known[uncoded_rows(table, blank, cells == YES, settings.blank_runs)] = False
    return Labels([*marks], cells == YES, known)


def _from_lists(table: Table, columns: Sequence["pd.Series[Any]"]) -> Labels | None:
    """Read lists such as [0, 1, 0], which have a place for each category. Return None for any other cells."""
    cells = [plain(cell) for column in columns for cell in column]
    lists = {
        cell: [*map(mark, cell if isinstance(cell, tuple) else re.split(r"\s*[,;|\s]\s*", cell.strip("() ")))]
        for cell in dict.fromkeys(cells)
        if isinstance(cell, tuple) or cell.casefold() not in BLANKS | UNKNOWNS
    }
    # A list of class numbers holds none twice. One with other items is of names, unless those are rare slips.
    repeats = any(max(each.count(NO), each.count(YES)) > 1 for each in lists.values())
    given = [lists[cell] for cell in cells if cell in lists]
    slips = sum(OTHER in each for each in given)
    if slips > len(given) / 5 or not (repeats or ({*map(len, given)} == {2} and not slips)):
        return None
    usual, name = Counter(map(len, given)).most_common(1)[0][0], columns[0].name
    for at, cell in enumerate(cells):
        if cell in lists and (len(lists[cell]) != usual or OTHER in lists[cell]):
            column, row = divmod(at, len(table.frame))
            raise InputError(
                f"{table.cell(row, str(columns[column].name))} is not a list of {usual} codes that are each "
                "0, 1 or NA, as the others are."
            )
    marks = np.array([lists.get(cell, [UNKNOWN] * usual) for cell in cells], np.int8)
    categories = [f"{name if len(columns) == 1 else 'code'}[{place}]" for place in range(usual)]
    table.notes.append(
        f"Took each place in the lists of {quoted(name)} for a category: {listed(map(quoted, categories), 30)}."
    )
    return Labels(categories, marks == YES, marks <= YES)


def _from_names(table: Table, columns: Sequence[str], rows: Sequence[Names], separator: str | None) -> Labels:
    counts = Counter(rows)
    spellings: dict[str, Counter[str]] = {}
    for names, count in counts.items():
        for name in names or ():
            spellings.setdefault(fold(name), Counter())[name] += count
    source = listed(map(quoted, columns))
    _check_count(len(spellings), f"Column {source} names", most=MOST_CATEGORIES + 50)  # Some may be ignored.

    keys = sorted(spellings, key=lambda key: (not key.isdecimal(), key.zfill(20) if key.isdecimal() else key))
    categories = [spellings[key].most_common(1)[0][0] for key in keys]
    codes = {names: np.isin(keys, [*map(fold, names or ())]) for names in counts}
    how = f", separated by {SEPARATORS.get(separator, quoted(separator))}" if separator else ""
    found = counted(len(keys), "category", "categories")
    table.notes.append(f"Found {found} in {source}{how}: {listed(map(quoted, categories), 30)}.")
    if merged := [" and ".join(map(quoted, each)) for each in spellings.values() if len(each) > 1]:
        table.notes.append(f"Took as one category {listed(merged, 4)}.")
    known = np.array([[names is not None] for names in rows]).repeat(len(keys), axis=1)
    return Labels(categories, np.array([codes[names] for names in rows]), known)


def _from_answers(table: Table, columns: Sequence[str], rows: Sequence[Answers]) -> Labels:
    """A text's code is known only for the categories that it was asked about."""
    asked = _from_names(table, columns, [row.accepted + row.rejected for row in rows], None)
    keys = [*map(fold, asked.categories)]
    codes = np.array([np.isin(keys, [*map(fold, row.accepted)]) for row in rows])
    return Labels(asked.categories, codes, asked.codes)


def _by_rater(table: Table, columns: Sequence[str], raters: Sequence[str], settings: TextSettings) -> Labels:
    """Read a column for each rater, or one for each rater and category, such as `hope_anna`."""
    if all(match_column(columns, rater) for rater in raters):
        own = [table.column(rater, "--rater") for rater in raters]
        cells = [table.frame[name] for name in own]
        marks = [read_marks(each, settings.counts) for each in cells]
        if not any((each == OTHER).any() and not looks_coded(each) for each in marks):
            return _stacked(table, {"code": own}, settings)
        if labels := _from_lists(table, cells):
            return labels
        names, met = read_names(cells, settings.separator, NONE)
        blank = [isinstance(cell, str) and not cell for column in cells for cell in column]
        if any(blank):
            table.notes.append(
                f"Took {counted(sum(blank), 'blank')} in the raters' columns as not coded. Write 'none' for no code."
            )
        rows = zip((row for column in names for row in column), blank, strict=True)
        return _from_names(table, own, [None if unseen else row for row, unseen in rows], met)

    found: dict[str, dict[str, tuple[str, str]]] = {}  # A category and a rater lead to its name and column.
    for rater in raters:
        name = r"[\W_]*".join(map(re.escape, fold(rater).split()))
        for column in columns:
            if match := re.fullmatch(rf"(?i)\W*{name}[\W_]+(.+)|(.+?)[\s_.:(\[-]+{name}\W*", column):
                category = match[1] or match[2]
                found.setdefault(fold(category), {})[rater] = category, column
    if not found or any(len(each) < len(raters) for each in found.values()):
        lacking = (
            f"{quoted(r)} has none for {quoted(c)}" for c in found for r in raters if r not in found[c]
        )
        raise InputError(
            f"Each rater in --rater needs a column, or one for each category such as 'hope_{raters[0]}', but "
            f"{next(lacking, 'not all have one')}. The columns are {listed(map(quoted, table.frame.columns), 12)}."
        )
    return _stacked(
        table, {each[raters[0]][0]: [each[rater][1] for rater in raters] for each in found.values()}, settings
    )


def _stacked(table: Table, columns: Mapping[str, Sequence[str]], settings: TextSettings) -> Labels:
    """Read each category's columns of marks, which are in the order of the raters."""
    by_rater = zip(*columns.values(), strict=True)
    parts = [
        _from_marks(table, {name: read_marks(table.frame[name], settings.counts) for name in own}, settings)
        for own in by_rater
    ]
    codes = np.concatenate([part.codes for part in parts])
    known = np.concatenate([part.known for part in parts])
    return Labels([*columns], codes, known)


def _check_count(count: int, opening: str, most: int | None = MOST_CATEGORIES) -> None:
    if not count:
        raise InputError(f"{opening} no categories. Check --labels and --ignore.")
    if most and count > most:
        raise InputError(
            f"{opening} {count:,} categories, and the limit is {MOST_CATEGORIES}. Check --labels and "
            "--separator, or merge the rare ones."
        )
