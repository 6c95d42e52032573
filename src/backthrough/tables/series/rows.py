"""Each row is given to its series, and each series is cut to where it has a target."""

import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables.columns import TEXT, Integers, is_text, matches
from backthrough.tables.lookup import fold
from backthrough.tables.table import Table
from backthrough.tables.times.timeline import Timeline
from backthrough.wording import counted, listed, quoted

_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # from full-width forms to ASCII


def natural(name: str) -> tuple[list[str], str]:
    """Give a key by which names sort as people expect: H2 before H10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)], name


def series_keys(
    table: Table, key: Sequence[str], plural: str = "series"
) -> tuple[Integers, list[str] | None]:
    """Number each row's series (-1 for none), and name them in natural order."""
    if not key:
        return np.zeros(len(table.frame), np.int64), None
    for name in key:
        _join_widths(table, name)
    cells = [table.frame[name].astype(TEXT).fillna("") for name in key]
    column = cells[0]
    if cells[1:]:  # The cells are joined as in a CSV, so that `Recipe.id_cells` can part them again.
        escaped = [
            each.mask(each.str.contains('[/"\r\n]'), '"' + each.str.replace('"', '""') + '"')
            for each in cells
        ]
        column = reduce(lambda left, right: left + "/" + right, escaped).replace("/" * (len(key) - 1), "")

    ids = sorted(set(column.unique()) - {""}, key=natural)
    keys = pd.Index(ids, dtype=TEXT).get_indexer(pd.Index(column)).astype(np.int64)
    if not ids:
        raise InputError(f"Column {quoted(key[0])} (--id) is empty.")
    table.note_rows(np.flatnonzero(keys < 0), f"Dropped {{}} with no {listed(map(quoted, key))}")
    spellings: dict[str, list[str]] = {}
    for name in ids:
        spellings.setdefault(re.sub(r"\.(?!\d)", "", fold(name)), []).append(quoted(name))
    if alike := [" and ".join(names) for names in spellings.values() if names[1:]]:
        table.notes.append(f"Kept apart {plural} whose names differ only in spelling: {listed(alike, 3)}.")
    return keys, ids


def _join_widths(table: Table, name: str) -> None:
    """An East Asian keyboard types an id now in full-width forms and now in ASCII. One that has no twin stays."""
    column = table.frame[name]
    if not is_text(column) or not matches(column, "(?s).*[\uff01-\uff5e].*").any():
        return
    usual: dict[str, str] = {}
    twins = {
        each: usual.setdefault(each.translate(_NARROW), each) for each in sorted(column.dropna().unique())
    }
    joined = column.map(twins).astype(TEXT)
    changed = np.flatnonzero((joined != column) & column.notna())
    table.note_rows(
        changed, f"Took {{}} of {quoted(name)} in full-width characters as the same in ASCII", "cell"
    )
    table.frame[name] = joined


def empty_rows(table: Table, targets: Sequence[str]) -> np.ndarray:
    """Mark the rows without a target or, if none is named, without any measurement."""
    values = table.frame[list(targets)] if targets else table.frame.select_dtypes(["float32", "float64"])
    return values.isna().all(axis=1).to_numpy() & bool(values.shape[1])


def trim(
    table: Table, line: Timeline, targets: Sequence[str], ids: list[str] | None, *, keep_future: bool
) -> tuple[Timeline, np.ndarray]:
    """Cut each series to where it has a target. Also returns which rows of the table have one."""
    if not targets:
        return line, np.ones(len(table.frame), bool)
    present = table.frame[list(targets)].notna()
    for name in targets:
        if not present[name].to_numpy()[line.rows].any():
            raise InputError(f"The target {quoted(name)} has no values in {table.name}.")
    has_target = present.any(axis=1).to_numpy()
    marks = pd.Series(has_target[line.rows])
    kept = marks.groupby(line.keys).cummax().to_numpy()
    if not keep_future:
        kept = kept & marks[::-1].groupby(line.keys[::-1]).cummax().to_numpy()[::-1]
    if count := int((~kept).sum()):
        ends = "before the target's first value" + " or after its last" * (not keep_future)
        table.notes.append(f"Dropped {counted(count, 'row')} {ends}.")
    if ids is not None and len(lost := np.setdiff1d(np.arange(len(ids)), line.keys[kept])):
        text = f"Dropped {len(lost):,} series with no target values: {listed(quoted(ids[i]) for i in lost)}."
        table.notes.append(text)
    return line.select(kept), has_target
