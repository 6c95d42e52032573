"""From a user's table to texts with their codes, groups, strata and parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import flag
from backthrough.settings.text import TextSettings
from backthrough.tables import ReadOptions, Table, load_table
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import fold
from backthrough.tasks.text.labels import read_codes
from backthrough.tasks.text.metrics import Codes
from backthrough.tasks.text.scales import HECKHAUSEN, THEMES
from backthrough.tasks.text.tokens import Indices
from backthrough.wording import counted, quoted

MOST_STRATA = 50
TRAIN, VALIDATION, TEST = range(3)

_MISSING = r"(?:nan|n/a|null|#n/a|#nv|#[a-z/0]+[!?])?"  # not NA, which may be initials
_ROLES = ("text", "group", "stratum", "rater", "split_column")
_PARTS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev", "development"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}


@dataclass(frozen=True)
class Ratings:
    """Every row of a file in which several people coded the same texts."""

    texts: Indices
    raters: list[str]
    codes: Codes


@dataclass(frozen=True, kw_only=True)
class Corpus:
    texts: list[str]
    categories: list[str]
    codes: Codes
    groups: Indices  # numbered from 0; without `--group` each text is its own
    strata: "pd.Categorical | None"
    parts: Indices | None  # from `--split-column`
    ratings: Ratings | None
    columns: dict[str, str]  # the file's own spelling of the column in each role
    notes: list[str]

    @property
    def grouped(self) -> bool:
        return "group" in self.columns


def read_corpus(data: Any, settings: TextSettings) -> Corpus:
    given = {role: name for role in _ROLES if (name := getattr(settings, role)) is not None}
    options = ReadOptions(encoding=settings.encoding, sheet=settings.sheet)
    table = read_as_written(data, options, [*given.values(), *settings.labels])
    columns = {role: table.column(name, flag(role)) for role, name in given.items()}
    cells = {role: plain_cells(table, name, flag(role)) for role, name in columns.items()}
    for role in ("group", "rater", "split_column"):
        if role in columns:
            require_filled(table, columns[role], flag(role))
            cells[role] = cells[role].str.normalize("NFKC")

    themes = {*map(fold, THEMES)} if HECKHAUSEN in map(fold, settings.scales) else set()
    derived = [name for name in table.frame.columns if fold(name) in themes]
    categories, codes = read_codes(table, settings, [*columns.values(), *derived])
    parts = _parts(table, columns["split_column"]) if "split_column" in columns else None
    notes = list(table.notes)

    rows, ratings = np.arange(len(codes)), None
    if "rater" in cells:
        ratings = _ratings(cells, codes)
        rows, codes = _consensus(ratings)
        notes.append(
            f"The rows hold {counted(len(rows), 'text')}. Where raters differ the majority counts, and in a "
            "tie the first row."
        )
    return Corpus(
        texts=cells["text"].iloc[rows].tolist(),
        categories=categories,
        codes=codes,
        groups=pd.factorize(cells["group"].iloc[rows])[0] if "group" in cells else np.arange(len(rows)),
        strata=_strata(cells["stratum"].iloc[rows]) if "stratum" in cells else None,
        parts=None if parts is None else _whole_groups(table, parts, cells.get("group"))[rows],
        ratings=ratings,
        columns=columns,
        notes=notes,
    )


def read_as_written(data: Any, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Every column as text: the codes "1,2" are no decimal, and the person "007" is not 7."""
    table, _ = open_table(data, options, expected)
    table.frame = load_table(table.frame, text=table.frame.columns).frame
    return table


def plain_cells(table: Table, column: str, option: str) -> "pd.Series[str]":
    if table.frame[column].dtype == object:
        raise InputError(f"Column {quoted(column)} ({option}) holds lists, and not text.")
    return table.frame[column]


def require_filled(table: Table, column: str, option: str) -> None:
    if (empty := table.frame[column].str.fullmatch(_MISSING, case=False).to_numpy()).any():
        raise InputError(
            f"Column {quoted(column)} ({option}) is empty in {counted(int(empty.sum()), 'row')}, first at "
            f"{table.where(int(empty.argmax()))}. Fill it in for every row; merged cells count only once."
        )


def _parts(table: Table, column: str) -> Indices:
    parts = table.frame[column].str.casefold().map(_PARTS)
    if parts.isna().any():
        raise InputError(
            f"{table.cell(int(parts.isna().argmax()), column)} is not train, validation or test."
        )
    for part, name in ((TRAIN, "train"), (TEST, "test")):
        if not (parts == part).any():
            raise InputError(f"No row says {name!r} in column {quoted(column)} (--split-column).")
    return np.asarray(parts, np.intp)


def _whole_groups(table: Table, parts: Indices, groups: "pd.Series[str] | None") -> Indices:
    if groups is not None:
        strays = parts != pd.Series(parts).groupby(groups).transform("first").to_numpy()
        if strays.any():
            raise InputError(
                f"--split-column puts the group {table.cell(int(strays.argmax()), str(groups.name))} in two "
                "parts, which would flatter every model. Use --folds, or leave out --group."
            )
    return parts


def _strata(cells: "pd.Series[str]") -> pd.Categorical:
    spelled = cells.groupby(cells.map(fold)).transform("first").replace("", "(blank)")
    names = sorted(spelled.unique(), key=lambda name: name.zfill(20) if name.isdecimal() else name)
    if len(names) > MOST_STRATA:
        raise InputError(
            f"Column {quoted(cells.name)} (--stratum) has {len(names):,} values, and the limit is "
            f"{MOST_STRATA}. If it names persons, give it as --group."
        )
    return pd.Categorical(spelled, names)


def _ratings(cells: dict[str, "pd.Series[str]"], codes: Codes) -> Ratings:
    """Rows are of one text if its words, group and stratum agree. No rater codes a text twice."""
    keys = pd.DataFrame({role: cells[role] for role in ("text", "group", "stratum") if role in cells})
    keys["repeat"] = keys.groupby([*keys.columns, cells["rater"]]).cumcount()
    texts = np.asarray(keys.groupby(list(keys.columns), sort=False).ngroup(), np.intp)
    if texts.max() + 1 == len(texts):
        raise InputError(
            "--rater needs texts that two raters coded, each in a row of their own with the same text, "
            "group and stratum. There are none."
        )
    return Ratings(texts, cells["rater"].tolist(), codes)


def _consensus(ratings: Ratings) -> tuple[Indices, Codes]:
    """Each text's first row, and its codes."""
    _, first = np.unique(ratings.texts, return_index=True)
    share = pd.DataFrame(ratings.codes).groupby(ratings.texts).mean().to_numpy()
    return first, np.where(share == 0.5, ratings.codes[first], share > 0.5)
